"""Recover a log-permeability field from pressures at wells, and compare two priors by their ELBO.

The response solves the steady Darcy flow `-div(exp(s) grad p) = q` by finite volumes, with `p = 0` outside.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from panels import parse_options, save_figure

import jaxinv as ji

options = parse_options(__doc__, "darcy_flow.png", 16)
size = options.size
grid = ji.Grid((size, size), 1 / size)
step, identity = (
    scipy.sparse.eye(size + 1, size) - scipy.sparse.eye(size + 1, size, k=-1),
    scipy.sparse.eye(size),
)
gradient = scipy.sparse.vstack(
    [scipy.sparse.kron(step, identity), scipy.sparse.kron(identity, step)]
).toarray()
face_mean = np.abs(gradient) / np.abs(gradient).sum(1, keepdims=True)
pumps = np.ravel_multi_index(np.array([[1, 1, 3, 3], [1, 3, 1, 3]]) * size // 4, grid.shape)


def compute_pressures(log_permeability):
    """Return the pressure at every third cell, for each of four pumping tests."""
    conductance = jnp.exp(face_mean @ log_permeability.ravel())
    pressures = jnp.linalg.solve(gradient.T @ (conductance[:, None] * gradient), np.eye(grid.size)[:, pumps])
    return pressures.reshape(size, size, -1)[1::3, 1::3]


priors = {length: ji.CorrelatedField(grid, ji.Matern(1, length, 1.5)) for length in (0.3, 0.05)}
truth = priors[0.3].sample(jax.random.key(3))
clean = compute_pressures(truth)
data = clean + 0.01 * np.random.default_rng(0).normal(size=clean.shape)
likelihood = ji.Gaussian(data, std=0.01).amend(compute_pressures)

posteriors, bounds = {}, {}
for length, prior in priors.items():
    posteriors[length] = ji.optimize_kl(prior, likelihood, key=jax.random.key(0), n_samples=32)
    bounds[length], error = ji.estimate_elbo(posteriors[length])
    print(f"correlation length {length}: ELBO {bounds[length]:.1f} ± {error:.1f}")

best = posteriors[max(bounds, key=bounds.get)]
coverage = np.mean(np.abs(best.mean - truth) < 2 * best.std)
print(f"the truth, of length 0.3, is within 2 σ of the better model at {coverage:.0%} of the cells")
means = {f"length {length}: ELBO {bounds[length]:.0f}": x.mean for length, x in posteriors.items()}
images = {"true log-permeability": truth, **means, "σ of the better model": best.std}
save_figure(options.out, images, (-2.5, 2.5), "RdBu_r")
