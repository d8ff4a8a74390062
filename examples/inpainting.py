"""Inpaint large gaps in a photograph, with error bars."""

import jax
import numpy as np
import panels
import skimage.data

import jaxinv as ji

options = panels.parse_options(__doc__, "inpainting.png", 256)
n, rng = options.size, np.random.default_rng(4)
truth = panels.resize_image(skimage.data.camera(), n)
grid = ji.Grid((n, n), spacing=1 / n)

data = truth + 0.02 * rng.normal(size=(n, n))
data[rng.random((n, n)) < 0.3] = np.nan
for centre in rng.uniform(0.05, 0.95, (14, 2)):
    data[np.linalg.norm(grid.points - centre, axis=-1) < rng.uniform(0.04, 0.08)] = np.nan

prior = ji.CorrelatedField(grid, ji.Matern(std=0.28, length=0.25, smoothness=0.5), mean=0.5)
posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.02), key=jax.random.key(0), n_samples=2)

error, is_masked = posterior.mean - truth, np.isnan(data)
print(f"{is_masked.mean():.0%} of the pixels masked; {posterior.info.steps} steps of {posterior.info.route}")
rms_error = np.sqrt(np.mean(error[is_masked] ** 2))
coverage = np.mean((abs(error) < 2 * posterior.std)[is_masked])
print(f"at the masked pixels: rms error {rms_error:.3f}, {coverage:.0%} within 2σ")
panels.save_figure(
    options.out, {"data": data, "mean": posterior.mean, "σ": posterior.std, "a sample": posterior.samples[0]}
)
