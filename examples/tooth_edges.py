"""Sample a tooth from every twelfth angle of a real scan, with Student-t differences or a Gaussian prior."""

import jax
import numpy as np
import panels
import scans

import jaxinv as ji

options = panels.parse_options(__doc__, "tooth_edges.png", 40, "data")
n, angles = options.size, np.deg2rad(np.load(options.data)["angles_degrees"])
grid, is_hidden = ji.Grid((n, n)), np.arange(len(angles)) % 12 > 0
scanner, hidden_scanner = ji.Radon(grid, angles[~is_hidden]), ji.Radon(grid, angles[is_hidden])
sinogram = scans.read_sinogram(options.data, scanner.detectors, n)
likelihood = ji.Gaussian(sinogram[~is_hidden], std=0.015).amend(scanner)  # the noise, and the pixels' error

edges = ji.TotalVariation(grid.shape, scale=0.2 / n, dof=3)
posterior = ji.sample_posterior(edges, likelihood, key=jax.random.key(0), n_samples=32)
gaussian = ji.wiener_filter(ji.CorrelatedField(grid, ji.Matern(1.3 / n, n / 6, 0.5)), likelihood)

means, hidden = (
    {"Gaussian prior": gaussian.mean, "Student-t differences": posterior.mean},
    sinogram[is_hidden],
)
errors = {name: np.std(hidden_scanner(mean) - hidden) / np.std(hidden) for name, mean in means.items()}
print(
    posterior.info,
    *(f"{name}: rms error at the hidden angles {x:.1%}" for name, x in errors.items()),
    sep="\n",
)
images = means | {"σ": posterior.std, "a sample": posterior.samples[0]}
panels.save_figure(options.out, images, limits=(0, posterior.mean.max()))
