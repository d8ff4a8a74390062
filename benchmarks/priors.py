"""The Wiener filter against a dense Gaussian process with the documented kernel, on random problems.

    python -m benchmarks.priors --cases 100 [--traced] [--float32]

It prints the largest error of the mean, in σ, or the largest relative error of σ, for each family of kernels.
With --traced the field is constructed from traced parameters, and the padding that an error suggests is used.
"""

import argparse
import collections
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats

import jaxinv as ji

GRIDS = [
    ji.Grid(500),
    ji.Grid((24, 22)),
    ji.Grid((100, 4)),
    ji.Grid((26, 20), periodic=(False, True)),
    ji.Grid((12, 12, 3)),
]
# Each takes NumPy or jax.numpy, the offsets in units of the length, and the phase of a period along axis 0.
KERNELS = {
    "rational quadratic": lambda xp, u, phase: (1 + xp.sum(u**2, -1)) ** -0.5,
    "constant plus exponential": lambda xp, u, phase: (1 + xp.exp(-xp.linalg.norm(u, axis=-1))) / 2,
    "cosine": lambda xp, u, phase: xp.cos(phase),
    "quasi-periodic": lambda xp, u, phase: xp.exp(-xp.sum(u**2, -1) / 2 - xp.sin(phase / 2) ** 2),
    "damped cosine": lambda xp, u, phase: xp.exp(-xp.linalg.norm(u, axis=-1)) * xp.cos(phase),
    "separable exponential": lambda xp, u, phase: xp.exp(-xp.sum(xp.abs(u), -1)),
    "Wendland": lambda xp, u, phase: xp.maximum(1 - (r := xp.linalg.norm(u, axis=-1)), 0) ** 4 * (4 * r + 1),
}
NOT_SUMMABLE = list(KERNELS)[:3]
FAMILIES = [*["aligned Matern", "rotated Matern"] * 3, "sum of Materns", *KERNELS]


def evaluate_kernel(index, lengths, period, dx):
    """One function for all kernels, so that they share compiled programs."""
    branches = [lambda *args, kernel=kernel: kernel(jnp, *args) for kernel in KERNELS.values()]
    return jax.lax.switch(index, branches, dx / lengths, 2 * np.pi * dx[..., 0] / period)


def draw_matern(rng, lengths, rotated, std=1.0):
    smoothness, matrix = rng.choice([0.5, 1.5, 2.5, 6, np.inf, np.inf]), np.diag(lengths)
    if rotated:
        matrix = scipy.stats.special_ortho_group.rvs(len(lengths), random_state=rng) @ matrix

    def kernel(dx):
        r = np.linalg.norm(dx @ np.linalg.inv(matrix).T, axis=-1)
        if smoothness == np.inf:
            return std**2 * np.exp(-(r**2) / 2)
        z = np.sqrt(2 * smoothness) * np.maximum(r, 1e-30)
        scale = 2 ** (1 - smoothness) / scipy.special.gamma(smoothness)
        return std**2 * scale * z**smoothness * scipy.special.kv(smoothness, z)

    return ji.Matern(std, matrix if rotated else lengths, smoothness), kernel


def build_matrix(grid, kernel):
    """Return the covariance of the pixels: summed over any periodic images, and rescaled."""
    lags = np.stack(np.meshgrid(*(np.arange(1.0 - n, n) for n in grid.shape), indexing="ij"), -1)
    images = itertools.product(*(range(-40, 41) if periodic else [0] for periodic in grid.periodic))
    table = sum(kernel(lags + np.multiply(image, grid.shape)) for image in images)
    index = np.indices(grid.shape).reshape(grid.ndim, -1)
    matrix = table[tuple(i[:, None] - i + n - 1 for i, n in zip(index, grid.shape, strict=True))]
    return matrix * kernel(np.zeros(grid.ndim)) / matrix[0, 0]


def draw_prior(rng, grid, family):
    """Return a spectrum and its covariance matrix, with lengths from below a pixel to 10 sides."""
    longest = max(grid.shape) * (1 if any(grid.periodic) else 10)
    ratios = np.r_[1, (30 if grid.ndim == 2 else 9) ** (rng.random(grid.ndim - 1) * rng.integers(2))]
    lengths = np.exp(rng.uniform(np.log(0.7), np.log(longest))) / rng.permutation(ratios)
    if family in KERNELS:
        period = rng.uniform(3, grid.shape[0])
        spectrum = ji.Covariance(
            jax.tree_util.Partial(
                evaluate_kernel, np.int32(list(KERNELS).index(family)), lengths, np.float64(period)
            )
        )
        return spectrum, build_matrix(
            grid, lambda dx: KERNELS[family](np, dx / lengths, 2 * np.pi * dx[..., 0] / period)
        )
    if family == "rotated Matern":
        lengths = lengths.max() / (30 if grid.ndim == 2 else 9) ** np.r_[0, rng.random(grid.ndim - 1)]
    spectrum, kernel = draw_matern(rng, lengths, family == "rotated Matern")
    if family != "sum of Materns":
        return spectrum, build_matrix(grid, kernel)
    other, other_kernel = draw_matern(rng, lengths * rng.uniform(0.05, 1), False, 10 ** rng.uniform(-3, 0))
    return spectrum + other, build_matrix(grid, kernel) + build_matrix(grid, other_kernel)


def draw_data(rng, grid, covariance, noise):
    """Return data with a gap, a missing half or scattered pixels, and the dense posterior's mean and std."""
    x = np.indices(grid.shape)[0].ravel() / grid.shape[0]
    masks = [(x < 0.42) | (x > 0.7), x < 0.5, rng.random(grid.size) < 0.1, rng.random(grid.size) < 0.7]
    is_observed, (values, vectors) = masks[rng.integers(4)], np.linalg.eigh(covariance)
    data = vectors @ (np.sqrt(values.clip(0)) * rng.normal(size=grid.size)) + noise * rng.normal(
        size=grid.size
    )
    # The square-root form keeps the digits of a posterior variance far below the prior's.
    root = vectors * np.sqrt(np.where(values > np.finfo(float).eps * values[-1], values, 0))
    q, r = np.linalg.qr(np.vstack([root[is_observed] / noise, np.eye(grid.size)]))
    half = scipy.linalg.solve_triangular(r, root.T, trans=1).T
    mean = half @ (q[: is_observed.sum()].T @ data[is_observed] / noise)
    return np.where(is_observed, data, np.nan).reshape(grid.shape), mean, np.linalg.norm(half, axis=1)


def compute_posterior(grid, spectrum, likelihood, traced):
    """Return the posterior, and whether it used the padding that an error suggested."""
    construct = jax.jit(ji.CorrelatedField) if traced else ji.CorrelatedField
    try:
        return ji.wiener_filter(construct(grid, spectrum), likelihood, method="dense"), False
    except ji.InferenceError as error:
        if not (suggestion := re.search(r"padding=([\d.]*\d)", str(error))):
            raise
    padded = ji.Grid(grid.shape, periodic=grid.periodic, padding=float(suggestion[1]))
    return ji.wiener_filter(construct(padded, spectrum), likelihood, method="dense"), True


def draw_case(seed, lowest_noise):
    rng = np.random.default_rng(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    grids = [grid for grid in GRIDS if not (family in NOT_SUMMABLE and any(grid.periodic))]
    grid = grids[rng.integers(family == "rotated Matern", len(grids))]
    spectrum, covariance = draw_prior(rng, grid, family)
    noise = lowest_noise ** (rng.integers(6) / 5)
    return family, grid, spectrum, noise, *draw_data(rng, grid, covariance, noise)


def measure_error(posterior, mean, std):
    mean_error = np.abs(np.ravel(posterior.mean) - mean) / std
    return max(mean_error.max(), np.abs(np.ravel(posterior.std) / std - 1).max())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--traced", action="store_true")
    parser.add_argument("--float32", action="store_true", help="with noise from 1 to 1e-3, not to 1e-5")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", not args.float32)
    results = collections.defaultdict(list)
    for seed in range(args.cases):
        family, grid, spectrum, noise, data, *expected = draw_case(seed, 1e-3 if args.float32 else 1e-5)
        try:
            posterior, used_suggestion = compute_posterior(
                grid, spectrum, ji.Gaussian(data, std=noise), args.traced
            )
            results[family].append((measure_error(posterior, *expected), used_suggestion, False))
        except ValueError as error:
            print(f"seed {seed}, {family}, {grid.shape}, noise {noise:.0e}: {error}", flush=True)
            results[family].append((0, False, True))
    print("| Family | Cases | Largest error | Used suggested padding | Raised |")
    print("|---|---|---|---|---|")
    for family, rows in results.items():
        errors, repadded, raised = np.transpose(rows)
        print(f"| {family} | {len(rows)} | {errors.max():.2g} | {repadded.sum():.0f} | {raised.sum():.0f} |")
