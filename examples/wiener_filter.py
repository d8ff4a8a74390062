"""A one-dimensional Wiener filter: first with every pixel observed, then across a gap."""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxinv as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="wiener_filter.png")
options = parser.parse_args()

grid = ji.Grid(100, spacing=0.01, periodic=True)
prior = ji.CorrelatedField(grid, ji.Amplitude(lambda k: 2.5 / (5 + k**2)))
signal_key, noise_key = jax.random.split(jax.random.key(3))
truth, (x,) = prior.sample(signal_key), grid.axes

gap = np.ones(100)
gap[25:80] = 0
centre_stds = []
figure, panels = plt.subplots(2, sharex=True, figsize=(8, 6), layout="constrained")
for ax, sensitivity, noise in zip(panels, [np.ones(100), gap], [0.3, 0.1], strict=True):
    data = sensitivity * truth + noise * jax.random.normal(noise_key, (100,))
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=noise).amend(ji.Diagonal(sensitivity)))
    mean, std, is_observed = posterior.mean, posterior.std, sensitivity > 0
    coverage = np.mean(abs(mean - truth) < std)
    centre_stds.append(float(std[50]))
    print(f"noise {noise}: σ at pixel 50 is {std[50]:.4f}; truth within 1σ at {coverage:.0%}")

    ax.plot(x[is_observed], data[is_observed], "k.", markersize=4, label="data")
    ax.plot(x, truth, "C1", label="truth")
    ax.plot(x, mean, "C0", label="mean")
    ax.fill_between(x, mean - std, mean + std, color="C0", alpha=0.25, linewidth=0, label="1σ")
    ax.fill_between(
        x, 0, 1, where=~is_observed, color="0.92", transform=ax.get_xaxis_transform(), zorder=0, label="gap"
    )
    ax.set_title(f"noise {noise}")
panels[1].legend(ncols=5)
figure.savefig(options.out, dpi=90)
