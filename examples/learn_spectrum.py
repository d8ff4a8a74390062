"""Learn a field and its spectrum together, from noisy data with gaps."""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxinv as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="learn_spectrum.png")
parser.add_argument("--size", type=int, default=64)
options = parser.parse_args()
size = options.size

grid, spectrum = ji.Grid((size, size), spacing=1 / size, periodic=True), ji.Matern(1, 0.08, 1.5)
truth, cloud = (ji.CorrelatedField(grid, spectrum).sample(jax.random.key(seed)) for seed in (1, 2))
data = np.where(cloud > 0.7, np.nan, truth + 0.2 * np.random.default_rng(0).normal(size=grid.shape))

prior = ji.CorrelatedField(grid, ji.Flexible(std=ji.LogNormal(1, 1)))
posterior = ji.optimize_kl(prior, ji.Gaussian(data, std=0.2), key=jax.random.key(0), n_samples=48)
coverage = np.mean(np.abs(posterior.mean - truth) < 2 * posterior.std)
print(f"{posterior.info.steps} steps; the truth is within 2 σ at {coverage:.0%} of the pixels")

k = np.arange(1, size // 2)
learnt = (posterior.parameters[f"prior.spectrum.{name}"] for name in ("std", "slope", "deviations"))
powers = jax.vmap(lambda *values: ji.Flexible(*values).amplitude(grid)[0, k] ** 2)(*learnt)

figure, (*images, plot) = plt.subplots(1, 4, figsize=(14, 3.5), layout="constrained")
panels = {"data": data, "truth": truth, "posterior mean": posterior.mean}
for axis, (title, image) in zip(images, panels.items(), strict=True):
    axis.imshow(image, vmin=truth.min(), vmax=truth.max())
    axis.set(title=title, xticks=[], yticks=[])
plot.fill_between(k, *np.quantile(powers, [0.025, 0.975], axis=0), alpha=0.4, label="posterior, 95%")
plot.loglog(k, spectrum.amplitude(grid)[0, k] ** 2, "k--", label="truth")
plot.axhline(0.2**2, color="0.6", linewidth=1, label="noise")
plot.set(title="power spectrum", xlabel="cycles per side")
plot.legend()
figure.savefig(options.out, dpi=90)
