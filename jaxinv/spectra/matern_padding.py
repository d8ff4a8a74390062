"""The padding that a Matérn kernel needs. Lengths are in pixels, and noise levels relative to its std.

`select_padding` runs in NumPy when a field is constructed, and `check_padding` in JAX with each solve. Both
use the same estimates, which take `numpy` or `jax.numpy` as `xp`.
"""

import functools
import itertools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinv.core.compilation import jit
from jaxinv.spaces.accuracy import SELECTION_TOLERANCE, is_single_precision
from jaxinv.spaces.embedding import RefinedGrid, get_default_padding, get_padded_axes, get_padding
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import CANDIDATE_PADDINGS, get_next_padding, get_smooth_padding, rebuild_grid
from jaxinv.spectra.matern_error import AxisRules, Slices, estimate_errors, get_axis_rules
from jaxinv.spectra.matern_power import compute_mixture, get_max_aspect_ratio, split_mixture

# Pairs of a smoothness and a length, as a fraction of the grid's side, up to which the default embedding is
# accepted at any noise level without an estimate. The derivation of these limits is not recorded; `python -m
# benchmarks.priors` tests them against dense algebra.
SAFE_LENGTHS = ((1.5, 1.0), (2.5, 0.4), (np.inf, 0.04))
# The error of the interpolated correlation of narrow Gaussians, on a grid that is not refined. An
# order-of-magnitude estimate.
TABLE_ERROR = 1e-7
# A sentinel above every candidate padding, which only a dense root satisfies.
DENSE_ONLY_PADDING = 2 * CANDIDATE_PADDINGS[-1]


def is_certainly_accurate(grid: Grid, lengths: Float[np.ndarray, " ndim"], smoothness: float) -> bool:
    """Return whether an aligned kernel of at most these `lengths` and `smoothness` needs no estimate."""
    paddings, default = get_padding(grid), get_default_padding(grid.ndim)
    limit = next(limit for max_smoothness, limit in SAFE_LENGTHS if smoothness <= max_smoothness)
    if grid.ndim == 1 and smoothness <= SAFE_LENGTHS[0][0] and not is_single_precision():
        limit = np.inf
    return all(
        grid.ndim <= 3 and paddings[dim] >= default and lengths[dim] <= limit * grid.shape[dim]
        for dim in get_padded_axes(grid)
    )


def exceeds_aspect_ratio(xp: ModuleType, widths: Float[Any, " ndim"]) -> Bool[Any, ""]:
    """Return whether a rotated kernel with these principal lengths has no spectrum on a padded grid."""
    return widths.max() > get_max_aspect_ratio(len(widths)) * xp.maximum(widths.min(), 0.3)


def select_padding(
    grid: Grid, lengths: Float[np.ndarray, "ndim ..."], smoothness: float, noise: float, tolerance: float
) -> Float[np.ndarray, " ndim"]:
    """Return 0 for each axis whose padding is sufficient, and the next padding for the others."""
    required, rotated = np.zeros(grid.ndim), lengths.ndim == 2
    with np.errstate(all="ignore"):
        if rotated:
            required += _compute_sampling_padding(np, grid, lengths, smoothness, noise, tolerance)
            if required.max() >= DENSE_ONLY_PADDING:
                return required
            noise = np.hypot(noise, estimate_white_std(np, lengths, smoothness))
        if axes := get_padded_axes(grid):
            slices = _compute_slices(np, lengths, axes)
            rounded = tuple(tuple(_round_logarithm(x).ravel().tolist()) for x in slices)
            errors = _estimate_concrete_errors(
                grid, rounded, smoothness, _round_logarithm(noise).item(), rotated, is_single_precision()
            )
            required[axes] = np.maximum(
                required[axes], np.where(errors > tolerance, get_next_padding(grid)[axes], 0)
            )
    return required


@jit(static_argnums=0)
def check_padding(
    grid: Grid,
    lengths: Float[Array, "ndim ..."],
    smoothness: Float[Array, ""],
    noise: Float[Array, ""],
    tolerance: Float[Array, ""],
) -> Float[Array, " ndim"]:
    """Return 0 for each axis whose padding is sufficient, and a sufficient padding for the others."""
    required, axes = jnp.zeros(grid.ndim), get_padded_axes(grid)
    if lengths.ndim == 2:
        required += _compute_sampling_padding(jnp, grid, lengths, smoothness, noise, tolerance)
        noise = jnp.hypot(noise, estimate_white_std(jnp, lengths, smoothness))
    if not axes:
        return required
    slices = _compute_slices(jnp, lengths, axes)
    if lengths.ndim == 2:
        paddings = _search_paddings(grid, slices, smoothness, noise, tolerance)
    else:
        errors = estimate_errors(
            jnp, grid.shape, axes, get_axis_rules(grid, False), slices, smoothness, noise, False
        )
        paddings = jnp.where(errors > tolerance, get_smooth_padding(grid)[axes], 0)
    return required.at[np.array(axes)].max(paddings)


def _search_paddings(
    grid: Grid,
    slices: Slices,
    smoothness: Float[Array, ""],
    noise: Float[Array, ""],
    tolerance: Float[Array, ""],
) -> Float[Array, " axis"]:
    """Return 0 for each padded axis that passes, and else the least padding at which all of them do."""
    axes = get_padded_axes(grid)
    candidates = [p for p in CANDIDATE_PADDINGS if p >= get_next_padding(grid).min()]
    grids = [grid, *(rebuild_grid(grid, RefinedGrid, padding) for padding in candidates)]
    rules = AxisRules(
        *(
            jnp.asarray(np.stack(x))
            for x in zip(*(get_axis_rules(candidate, True) for candidate in grids), strict=True)
        )
    )

    def try_candidate(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Test one candidate on all axes at once, since an error message gives one padding for all."""
        index, failed, _ = state
        candidate_rules = jax.tree.map(lambda x: x[index], rules)
        errors = estimate_errors(jnp, grid.shape, axes, candidate_rules, slices, smoothness, noise, True)
        exceeded = errors > jnp.where(index == 0, tolerance, SELECTION_TOLERANCE)
        return index + 1, jnp.where(index == 0, exceeded, failed), ~exceeded.any()

    initial_state = jnp.asarray(0), jnp.zeros(len(axes), bool), jnp.asarray(False)
    count, failed, passed = jax.lax.while_loop(
        lambda state: ~state[2] & (state[0] < len(grids)), try_candidate, initial_state
    )
    padding = jnp.where(passed, jnp.array([0.0, *candidates])[count - 1], DENSE_ONLY_PADDING)
    return jnp.where(failed, padding, 0)


def estimate_white_std(
    xp: ModuleType, lengths: Float[Any, "ndim ..."], smoothness: Float[Any, ""]
) -> Float[Any, ""]:
    """Return an estimate of the minimum of the aliased amplitude, for a unit std."""
    if lengths.ndim == 1:  # at the highest frequency, which has 2^d nearest aliases
        peak = xp.prod(np.sqrt(2 * np.pi) * lengths)
        return xp.sqrt(
            2 ** len(lengths) * peak * _compute_falloff(xp, xp.sum(lengths**2) / 4, smoothness, len(lengths))
        )
    return xp.sqrt(_sample_power(xp, lengths, smoothness).min())


def _compute_slices(xp: ModuleType, lengths: Float[Any, "ndim ..."], axes: list[int]) -> Slices:
    """Return the one-dimensional kernels along the padded `axes`."""
    index = np.array(axes)
    if lengths.ndim == 1:
        return Slices(lengths[index], xp.zeros(len(axes)), xp.tile(lengths[None], (len(axes), 1)))
    gram = xp.sum(lengths[:, None] * lengths[None], axis=2)
    squares = xp.diagonal(gram)
    tilt = xp.sqrt(xp.maximum(squares * xp.sum(xp.linalg.inv(lengths) ** 2, axis=0) - 1, 0))
    cross_lengths = xp.sqrt(xp.maximum(squares[None] - gram**2 / squares[:, None], 1e-6))
    return Slices(xp.sqrt(squares)[index], tilt[index], cross_lengths[index])


def _round_logarithm(x: Float[Any, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Round to steps of 4%, so that similar kernels share a cached estimate."""
    return np.exp2(np.round(16 * np.log2(np.asarray(x, float))) / 16)


@functools.lru_cache(maxsize=4096)
def _estimate_concrete_errors(
    grid: Grid,
    slices: tuple[tuple[float, ...], ...],
    smoothness: float,
    noise: float,
    rotated: bool,
    is_float32: bool,
) -> Float[np.ndarray, " axis"]:
    """Return `estimate_errors` in NumPy, cached by `is_float32` too, since the jitter depends on it."""
    axes, (length, tilt, cross_lengths) = get_padded_axes(grid), map(np.array, slices)
    arrays = Slices(length, tilt, cross_lengths.reshape(len(axes), -1))
    return estimate_errors(
        np, grid.shape, axes, get_axis_rules(grid, rotated), arrays, smoothness, noise, rotated
    )


def _compute_falloff(
    xp: ModuleType, squares: Float[Any, "*shape"], smoothness: Float[Any, ""], ndim: int
) -> Float[Any, "*shape"]:
    """Return the spectrum, relative to its peak, at the frequencies `f` with `|Lᵀ f|² = squares`."""
    nu = xp.minimum(smoothness, 1e8)
    return xp.exp(-(nu + ndim / 2) * xp.log1p(2 * np.pi**2 * squares / nu))


@functools.cache
def _build_sample_frequencies(ndim: int) -> Float[np.ndarray, "frequency alias ndim"]:
    """Return quasi-random frequencies with their nearest aliases."""
    frequencies = np.arange(1, 17)[:, None] * np.sqrt([2, 3, 5, 7, 11, 13, 17, 19][:ndim]) % 1
    reach = {2: 4, 3: 2}.get(ndim, 1)
    return frequencies[:, None] + np.array(list(itertools.product(range(-reach, reach), repeat=ndim)))


def _sample_power(
    xp: ModuleType, matrix: Float[Any, "ndim ndim"], smoothness: Float[Any, ""]
) -> Float[Any, " frequency"]:
    """Return the aliased spectrum at a few frequencies, for a unit std."""
    ndim = len(matrix)
    squares = xp.sum((_build_sample_frequencies(ndim) @ matrix[None]) ** 2, axis=2)
    peak = (2 * np.pi) ** (ndim / 2) * xp.prod(xp.linalg.svdvals(matrix))
    return peak * xp.sum(_compute_falloff(xp, squares, smoothness, ndim), axis=1)


def _estimate_sampling_error(
    xp: ModuleType,
    grid: Grid,
    matrix: Float[Any, "ndim ndim"],
    smoothness: Float[Any, ""],
    noise: Float[Any, ""],
) -> Float[Any, ""]:
    """Return the error, in posterior σ, of `compute_rotated_power`'s table, stencil and omitted aliases."""
    widths = xp.linalg.svdvals(matrix)
    variances, weights = compute_mixture(xp, smoothness, widths.max())
    is_narrow, stencil_radius, is_refined = split_mixture(grid, variances, widths)
    areas = xp.prod(xp.maximum(xp.sqrt(2 * np.pi * variances)[:, None] * widths[None], 1), axis=1)
    table_error = (
        5 * float(jnp.finfo(jax.dtypes.canonicalize_dtype(float)).eps) + (not is_refined) * TABLE_ERROR
    )
    truncation = xp.exp(-(stencil_radius**2) / (2 * variances * xp.sum(matrix**2, axis=1).max())) * areas / 10
    error_floor = xp.sum(xp.where(is_narrow, weights * (table_error * xp.sqrt(areas) + truncation), 0))
    power = _sample_power(xp, matrix, smoothness) + noise**2
    far_aliases = weights * areas * xp.exp(-2 * np.pi**2 * variances * widths.min() ** 2)
    omitted = xp.sum(xp.where(is_narrow, 0, far_aliases)) / (xp.sum(far_aliases) + power.min())
    return error_floor / power.min() + omitted / 5


def _compute_sampling_padding(
    xp: ModuleType,
    grid: Grid,
    matrix: Float[Any, "ndim ndim"],
    smoothness: Float[Any, ""],
    noise: Float[Any, ""],
    tolerance: Float[Any, ""],
) -> Float[Any, ""]:
    """Return 0 if the spectrum is evaluated accurately, or else the padding that it needs, or infinity."""
    error = _estimate_sampling_error(xp, grid, matrix, smoothness, noise)
    padding = xp.where(
        error > tolerance, np.inf if isinstance(grid, RefinedGrid) else CANDIDATE_PADDINGS[0], 0
    )
    return xp.where(exceeds_aspect_ratio(xp, xp.linalg.svdvals(matrix)), DENSE_ONLY_PADDING, padding)
