"""Reconstruct a tooth from every sixth angle of a real X-ray scan, and predict the other angles."""

import numpy as np
import panels
import scans

import jaxinv as ji

options = panels.parse_options(__doc__, "tooth.png", 128, "data")
n, angles = options.size, np.deg2rad(np.load(options.data)["angles_degrees"])
grid, is_hidden = ji.Grid((n, n)), np.arange(len(angles)) % 6 > 0
scanner = ji.Radon(grid, angles[~is_hidden])
sinogram = scans.read_sinogram(options.data, scanner.detectors, n)

prior = ji.CorrelatedField(grid, ji.Matern(std=1.3 / n, length=n / 6, smoothness=0.5))
posterior = ji.wiener_filter(prior, ji.Gaussian(sinogram[~is_hidden], std=0.008).amend(scanner))
std, std_error = posterior.error_bars(32)  # `.std` would take minutes to reach 3%

hidden = sinogram[is_hidden]
relative_error = np.std(ji.Radon(grid, angles[is_hidden])(posterior.mean) - hidden) / np.std(hidden)
print(f"{posterior.info.steps} steps; rms error at the hidden angles: {relative_error:.1%} of their spread")
images = {"sinogram": sinogram[~is_hidden], "mean": posterior.mean, f"σ, to {std_error:.0%}": std}
panels.save_figure(options.out, images, limits=(0, posterior.mean.max()))
