"""Reconstruct a head phantom from 24 projections."""

import jax
import numpy as np
import panels
import skimage.data

import jaxinv as ji

options = panels.parse_options(__doc__, "tomography.png", 128)
n, rng = options.size, np.random.default_rng(0)
truth = panels.resize_image(skimage.data.shepp_logan_phantom(), n)
grid = ji.Grid((n, n), 1 / n)

radon = ji.Radon(grid, np.arange(24) * np.pi / 24)
data = radon(truth) + 0.002 * rng.normal(size=(24, len(radon.detectors)))

support = np.linalg.norm((grid.points - 0.5) / [0.48, 0.37], axis=-1) < 1
prior = ji.CorrelatedField(grid, ji.Matern(0.25, 0.1, 0.5), mean=0.25).map(lambda s: support * s)
posterior = ji.wiener_filter(
    prior, ji.Gaussian(data, std=0.002).amend(radon), key=jax.random.key(0), n_samples=2
)

region = np.s_[n // 4 : n // 2, n // 3 : -n // 3]
summary = posterior.summary(lambda s: s[region].mean())
rms_error = np.sqrt(np.mean((posterior.mean - truth) ** 2))
print(f"rms error {rms_error:.3f} after {posterior.info.steps} steps")
print(f"a region's mean is {summary.mean:.4f} ± {summary.std:.4f}; true value {truth[region].mean():.4f}")
panels.save_figure(
    options.out, {"truth": truth, "sinogram": data, "mean": posterior.mean, "a sample": posterior.samples[0]}
)
