"""The Matérn family, as a mixture of Gaussians: `C(r) = E[exp(-r² / 2t)]` with `t ~ Gamma(ν, rate ν)`.

Each Gaussian's aliased spectrum is a quickly converging series, so the mixture needs no Bessel
function, keeps its relative accuracy at high frequencies, and is differentiable in the smoothness.
"""

import itertools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import contract_axis, matmul, reshape_along_axis
from jaxinv.spaces.embedding import RefinedGrid, embed_grid
from jaxinv.spaces.grid import Grid

# The number of Gaussians in the mixture. A chosen resolution; tests/spectra/test_matern.py compares the
# result with the Bessel form.
COMPONENT_COUNT = 64
# The nodes of a one-dimensional function that is interpolated rather than evaluated at every frequency. A
# chosen resolution.
TABLE_SIZE = 4096
# A rotated Gaussian narrower than this many pixels is transformed from real space, since its spectrum would
# need more than the nearest aliases. A chosen crossover.
MAX_NARROW_WIDTH = 0.8
# Bounds the radius in pixels of that real-space sum, by dimension, and so the aspect ratio of a rotated
# kernel. Chosen limits on the cost, which grows as radius^ndim.
STENCIL_RADII = {2: 96, 3: 32}
# The same two limits on a RefinedGrid, where both the omitted aliases and the truncated stencil are below
# 1e-12 of the peak: exp(-2 π² 1.2²) and, for a radius of 7.5 lengths, exp(-7.5² / 2).
REFINED_MAX_NARROW_WIDTH = 1.2
REFINED_STENCIL_RADII = {2: 288, 3: 90}
# Bounds the stencil radius in other dimensions. A chosen limit on cost.
DEFAULT_STENCIL_RADIUS = 12
# The lengths of a narrow Gaussian that its stencil must cover. Chosen so that it is truncated below 5e-5.
TRUNCATION_LENGTHS = 4.5
# The same on a RefinedGrid, where the truncation is below 1e-12.
REFINED_TRUNCATION_LENGTHS = 7.5
# The width in pixels above which an aligned Gaussian is summed over four aliases rather than three lags. At
# this width the first omitted term of either series is below 1e-10.
MIN_ALIAS_SUM_WIDTH = 0.55


def compute_mixture(
    xp: ModuleType, smoothness: Float[Any, ""], max_length: Float[Any, ""], count: int = COMPONENT_COUNT
) -> tuple[Float[Any, " component"], Float[Any, " component"]]:
    """Return the variances `t` and their weights: a trapezoid rule in `log t`, to far below one pixel."""
    nu = xp.minimum(smoothness, 1e14)
    constant_nu, max_length = (nu, max_length) if xp is np else jax.lax.stop_gradient((nu, max_length))
    log_min = xp.maximum(
        xp.minimum(2 * xp.log(0.1 / max_length), -14), -70 / constant_nu - xp.sqrt(140 / constant_nu)
    )
    log_max = xp.log1p(30 / constant_nu + xp.sqrt(60 / constant_nu))
    step = (log_max - log_min) / (count - 1)
    log_variances = log_min + step * xp.arange(count, dtype=float)
    excess = xp.where(
        xp.abs(log_variances) < 0.01,
        log_variances**2 / 2 * (1 + log_variances / 3 + log_variances**2 / 12),
        xp.expm1(log_variances) - log_variances,
    )
    # The first node represents all narrower Gaussians, which are white too.
    weights = xp.exp(-nu * excess) / xp.where(xp.arange(count) == 0, -xp.expm1(-nu * step), 1)
    return xp.exp(log_variances), weights / weights.sum()


def compute_aligned_power(
    grid: Grid, lengths: Float[Array, " ndim"], smoothness: Float[Array, ""]
) -> Float[Array, "*frequency"]:
    """Return the aliased spectrum for one length per axis, in pixels, at the embedding's frequencies."""
    variances, weights = compute_mixture(jnp, smoothness, lengths.max())
    frequencies = [np.abs(axis.frequencies) for axis in embed_grid(grid)]
    if grid.ndim == 1 and len(frequencies[0]) > TABLE_SIZE:
        min_frequency = 1e-3 * np.min(frequencies[0], where=frequencies[0] > 0, initial=1)
        table = matmul(
            weights,
            _compute_aliased_spectrum(
                jnp.sqrt(variances) * lengths, np.geomspace(min_frequency, 0.5, TABLE_SIZE)
            ),
        )
        return _interpolate_table(table, min_frequency, 0.5, jnp.asarray(frequencies[0]))
    *leading_factors, last_factor = (
        _compute_aliased_spectrum(jnp.sqrt(variances) * lengths[dim], f) for dim, f in enumerate(frequencies)
    )
    for factor in leading_factors:
        weights = weights[..., None, :] * factor.T
    return matmul(weights, last_factor)


def _compute_aliased_spectrum(
    width: Float[Array, " component"], f: Float[np.ndarray, " frequency"]
) -> Float[Array, "component frequency"]:
    """Return the spectrum of `exp(-m² / (2 width²))` on the integers `m`, at the frequencies `f`."""
    width, frequency = width[:, None], jnp.asarray(f)
    alias_sum = sum(jnp.exp(-2 * (np.pi * width * (frequency + n)) ** 2) for n in (-2, -1, 0, 1))
    lags = np.arange(1, 4)
    lag_sum = matmul(
        jnp.exp(-0.5 * (lags / jnp.maximum(width, 0.05)) ** 2), np.cos(2 * np.pi * lags[:, None] * f)
    )
    return jnp.where(width > MIN_ALIAS_SUM_WIDTH, math.sqrt(2 * np.pi) * width * alias_sum, 1 + 2 * lag_sum)


def _interpolate_table(
    table: Float[Array, " node"], low: float, high: float, x: Float[Array, "*shape"], cubic: bool = False
) -> Float[Array, "*shape"]:
    """Interpolate a positive function given at `geomspace(low, high)`, as a local power law.

    With `cubic`, its logarithm is a local cubic in `x`, which is exact for one Gaussian.
    """
    log_table = jnp.log(jnp.maximum(table, jnp.finfo(table.dtype).tiny ** 0.9))
    position = jnp.log(jnp.clip(x, low, high) / low) * ((len(table) - 1) / math.log(high / low))
    if cubic:
        step, taps = math.log(high / low) / (len(table) - 1), range(-1, 3)
        index = jnp.clip(position.astype(int), 1, len(table) - 3)
        offset = jnp.expm1((position - index.astype(x.dtype)) * step)
        nodes = [math.expm1(j * step) for j in taps]
        weights = (
            math.prod(
                (offset - other_node) / (node - other_node) for other_node in nodes if other_node != node
            )
            for node in nodes
        )
        change = sum(
            weight * (log_table[index + j] - log_table[index])
            for j, weight in zip(taps, weights, strict=True)
        )
        return jnp.exp(log_table[index] + change)
    index = jnp.minimum(position.astype(int), len(table) - 2)
    return jnp.exp(log_table[index] + (position - index) * (log_table[index + 1] - log_table[index]))


def compute_widths(matrix: Float[Array, "ndim ndim"]) -> Float[Array, " ndim"]:
    """Return the lengths along the kernel's principal axes, with no derivative."""
    return jnp.linalg.svdvals(jax.lax.stop_gradient(matrix))


def get_max_aspect_ratio(ndim: int) -> int:
    """Return the largest ratio of a rotated kernel's lengths whose narrow Gaussians fit the stencil."""
    return STENCIL_RADII.get(ndim, DEFAULT_STENCIL_RADIUS) // 3


def split_mixture(
    grid: Grid, variances: Float[Any, " component"], widths: Float[Any, " ndim"]
) -> tuple[Bool[Any, " component"], int, bool]:
    """Return a mask of the Gaussians to sum in real space, the stencil radius, and whether it is refined."""
    is_refined = isinstance(grid, RefinedGrid) and grid.ndim in REFINED_STENCIL_RADII
    stencil_radius = (
        REFINED_STENCIL_RADII[grid.ndim]
        if is_refined
        else STENCIL_RADII.get(grid.ndim, DEFAULT_STENCIL_RADIUS)
    )
    max_width, max_length = (
        (REFINED_MAX_NARROW_WIDTH, stencil_radius / REFINED_TRUNCATION_LENGTHS)
        if is_refined
        else (MAX_NARROW_WIDTH, stencil_radius / TRUNCATION_LENGTHS)
    )
    is_narrow = (variances * widths.min() ** 2 < max_width**2) & (
        variances * widths.max() ** 2 < max_length**2
    )
    return is_narrow, stencil_radius, is_refined


def compute_rotated_power(
    grid: Grid, matrix: Float[Array, "ndim ndim"], smoothness: Float[Array, ""]
) -> Float[Array, "*frequency"]:
    """Return the aliased spectrum for a matrix of lengths, in pixels, at the embedding's frequencies."""
    axes, ndim, widths = embed_grid(grid), grid.ndim, compute_widths(matrix)
    variances, weights = compute_mixture(jnp, smoothness, widths.max())
    is_narrow, stencil_radius, is_refined = split_mixture(grid, variances, widths)

    def compute_squared_norm(transform: Array, vectors: list[Any]) -> Array:
        rows = (
            sum(
                row[dim] * reshape_along_axis(jnp.asarray(vector), dim, ndim)
                for dim, vector in enumerate(vectors)
            )
            for row in transform
        )
        return jnp.asarray(sum(row**2 for row in rows))

    # Wide Gaussians: their spectrum at each frequency and at its nearest aliases.
    peaks = (
        jnp.where(is_narrow, 0, weights)
        * (2 * np.pi * variances) ** (ndim / 2)
        * jnp.abs(jnp.linalg.det(matrix))
    )
    table = matmul(jnp.exp(-0.5 * variances * np.geomspace(1e-7, 1e13, 4 * TABLE_SIZE)[:, None]), peaks)
    aliases = ((axis.frequencies, axis.frequencies - np.copysign(1, axis.frequencies)) for axis in axes)
    power = sum(
        _interpolate_table(table, 1e-7, 1e13, compute_squared_norm(2 * np.pi * matrix.T, list(f)))
        for f in itertools.product(*aliases)
    )

    # Narrow Gaussians: the Fourier sum of their covariance.
    lags = np.arange(-stencil_radius, stencil_radius + 1)
    table = matmul(
        jnp.exp(-0.5 / variances * np.geomspace(1e-14, 1e4, 4 * TABLE_SIZE)[:, None]),
        jnp.where(is_narrow, weights, 0),
    )
    squared_distance = compute_squared_norm(jnp.linalg.inv(matrix), [lags] * ndim)
    narrow_power = _interpolate_table(table, 1e-14, 1e4, squared_distance, cubic=is_refined)
    narrow_power = jnp.where(squared_distance > 0, narrow_power, jnp.sum(weights, where=is_narrow))
    for dim, axis in enumerate(axes):
        narrow_power = contract_axis(narrow_power, np.exp(2j * np.pi * axis.frequencies[:, None] * lags), dim)
    return power + jnp.maximum(narrow_power.real, 0)


def compute_correlation(
    grid: Grid, matrix: Float[Array, "ndim ndim"], smoothness: Float[Array, ""]
) -> Float[Array, "*lag"]:
    """Return the correlation for a matrix of lengths, in pixels, at the lags `-(n - 1)..n - 1`."""
    variances, weights = compute_mixture(jnp, smoothness, compute_widths(matrix).max())
    lags = np.stack(np.meshgrid(*(np.arange(1.0 - n, n) for n in grid.shape), indexing="ij"), axis=-1)
    squares = jnp.sum(matmul(lags.reshape(-1, grid.ndim), jnp.linalg.inv(matrix).T) ** 2, axis=1)
    return matmul(jnp.exp(-0.5 * squares[:, None] / variances[None]), weights).reshape(lags.shape[:-1])
