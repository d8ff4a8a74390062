"""Fuse a low-resolution sensor that covers the image with a high-resolution one that covers stripes."""

import numpy as np
import panels
import skimage.data

import jaxinv as ji

options = panels.parse_options(__doc__, "fusion.png", 256)
n, rng = options.size, np.random.default_rng(0)
truth = panels.resize_image(skimage.data.camera(), n)
grid = ji.Grid((n, n), 1 / n)

coarse = ji.Bin(8)(truth) + 0.01 * rng.normal(size=(n // 8, n // 8))
sharp = np.where(grid.points @ [2, 6] % 1 < 0.55, truth + 0.02 * rng.normal(size=(n, n)), np.nan)
sensors = {"coarse": ji.Gaussian(coarse, std=0.01).amend(ji.Bin(8)), "sharp": ji.Gaussian(sharp, std=0.02)}
sensors["both"] = sensors["coarse"] + sensors["sharp"]

prior = ji.CorrelatedField(grid, ji.Matern(0.28, 0.25, 0.5), mean=0.5)
means = {name: ji.wiener_filter(prior, likelihood).mean for name, likelihood in sensors.items()}
rms_errors = {name: np.sqrt(np.mean((mean - truth) ** 2)) for name, mean in means.items()}
for name, rms_error in rms_errors.items():
    print(f"{name}: rms error {rms_error:.3f}")
panels.save_figure(
    options.out,
    {
        "coarse data": coarse,
        "sharp data": sharp,
        "mean from sharp": means["sharp"],
        "mean from both": means["both"],
    },
)
