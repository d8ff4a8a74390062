"""Rebuild the sea-surface temperatures of 1997 and 1998 in space and time from 2% of the pixels."""

import jax
import numpy as np
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "el_nino.png", None, "data")
archive = np.load(options.data)
anomaly, space = archive["anomaly"], ji.LatLonGrid(archive["lat"], archive["lon"])
is_measured = np.isfinite(anomaly) & (np.random.default_rng(0).random(anomaly.shape) < 0.02)
index, is_hidden = np.nonzero(is_measured), np.isfinite(anomaly) & ~is_measured

months = ji.CorrelatedField(ji.Grid(len(anomaly)), ji.Matern(1, ji.LogNormal(5, 3), 0.5))
pattern = ji.Flexible(ji.LogNormal(0.7, 0.5), ji.Normal(-2.5, 1), ji.Normal(np.zeros(3), 3))
prior = ji.ProductField(months, ji.CorrelatedField(space, pattern))
likelihood = ji.Gaussian(anomaly[index], std=ji.Uniform(0.05, 0.5)).amend(lambda s: s[index])
fit = ji.fit(prior, likelihood, key=jax.random.key(0), tol=0.3)
posterior = ji.wiener_filter(fit.prior, fit.likelihood, key=jax.random.key(1), n_samples=24, tol=0.3)

std = np.std(posterior.samples, 0)
errors = (posterior.mean - anomaly)[is_hidden]
relative_error = np.sqrt(np.mean(errors**2) / np.mean(anomaly[is_hidden] ** 2))
coverage = np.mean(np.abs(errors) < 1.96 * np.hypot(std[is_hidden], fit.likelihood.std))
print(f"{fit}\nhidden rms error {relative_error:.0%} of the anomaly; {coverage:.0%} within 95% intervals")
maps = {"November 1997": anomaly, "rebuilt": posterior.mean, "σ": std}
maps = {title: np.where(np.isfinite(anomaly), x, np.nan)[10] for title, x in maps.items()}
panels.save_figure(options.out, maps, limits=(-4, 4), cmap="RdBu_r", aspect=0.5)
