"""Photon-count imaging: a positive sky from few counts, under non-uniform exposure and a masked strip."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm

import jaxinv as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="photon_counts.png")
parser.add_argument("--size", type=int, default=128)
options = parser.parse_args()
size = options.size

grid = ji.Grid((size, size), spacing=1 / size, periodic=True)
sky = ji.CorrelatedField(grid, ji.Matern(std=1, length=0.1, smoothness=1.5)).map(jnp.exp)
truth, exposure = sky.sample(jax.random.key(1)), np.geomspace(0.1, 10, size)
counts = np.random.default_rng(0).poisson(exposure * truth).astype(float)
counts[size // 2 : size // 2 + size // 10] = np.nan

likelihood = ji.Poisson(counts).amend(lambda s: exposure * s)
posterior = ji.optimize_kl(sky, likelihood, key=jax.random.key(0), n_samples=32)
coverage = np.mean(np.abs(posterior.mean - truth) < 2 * posterior.std)
print(f"{posterior.info.steps} steps; the truth is within 2 σ at {coverage:.0%} of the pixels")

brightness = {"norm": LogNorm(*np.quantile(truth, [0.001, 0.999])), "cmap": "magma"}
panels = {
    "counts: exposure grows 100× to the right": (counts, {"norm": "asinh", "cmap": "magma"}),
    "true sky": (truth, brightness),
    "posterior mean": (posterior.mean, brightness),
    "posterior σ / mean": (posterior.std / posterior.mean, {"vmin": 0}),
}
figure, axes = plt.subplots(2, 2, figsize=(9, 7.4), layout="constrained")
for axis, (title, (image, style)) in zip(axes.flat, panels.items(), strict=True):
    figure.colorbar(axis.imshow(image, **style), format="%g")
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig(options.out, dpi=90)
