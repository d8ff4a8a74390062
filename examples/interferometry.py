"""A synthetic ring, observed with the real (u, v) coverage and noise of an Event Horizon Telescope night.

The table is the collaboration's data product 2019-D01-01 (ODC-PDDL), in its CSV form.
"""

import jax
import numpy as np
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "interferometry.png", 64, "table")
n, microarcsecond = options.size, np.pi / 180 / 3600e6
# Only header lines are skipped. A row of totals, or one that begins with "#N/A", has no time and is an error.
_, u, v, sigma = np.loadtxt(
    options.table, comments=("#SRC", "#time", "# "), delimiter=",", usecols=(0, 3, 4, 7), encoding="utf-8-sig"
).T

grid = ji.Grid((n, n), spacing=128 / n, origin=-64)  # microarcseconds
radius = np.linalg.norm(grid.points, axis=-1)
truth = np.exp(-0.5 * ((radius - 21) / 4.5) ** 2) * (1 + 0.5 * grid.points[..., 0] / 21).clip(0)
true_flux = 0.6  # jansky
truth *= true_flux / truth.sum()  # jansky per pixel

# The table gives the error of each of the real and imaginary parts.
telescope = ji.Gaussian(np.zeros(len(u), complex), std=2**0.5 * sigma).amend(
    ji.Fourier(grid, np.c_[v, u] * microarcsecond)
)
likelihood = ji.Gaussian(telescope.sample(jax.random.key(1), truth), std=telescope.std).amend(
    telescope.response
)

envelope = np.exp(-0.5 * (radius / 28) ** 4)
prior = ji.CorrelatedField(grid, ji.Matern(0.5 * truth.max(), 8, 1.5)).map(lambda s: envelope * s)
posterior = ji.wiener_filter(prior, likelihood, key=jax.random.key(0), n_samples=2)

flux = posterior.summary(lambda s: s.sum())
visibility_count = len(u)
print(f"{visibility_count} visibilities, {posterior.info.steps} steps")
print(f"total flux {flux.mean:.4f} ± {flux.std:.4f} Jy, true value {true_flux}")
panels.save_figure(
    options.out,
    {"truth": truth, "mean": posterior.mean, "a sample": posterior.samples[0]},
    (0, truth.max()),
    "afmhot",
)
