"""The spectrum on a grid of any covariance function, and the check of its embedding."""

import functools
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale, is_traced, safe_sqrt
from jaxinv.core.compilation import jit
from jaxinv.priors.model import Model
from jaxinv.spaces.accuracy import Accuracy
from jaxinv.spaces.embedding import RefinedGrid, get_padded_axes, get_padding
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import (
    CANDIDATE_PADDINGS,
    get_next_padding,
    get_smooth_padding,
    is_dense_possible,
    rebuild_grid,
)
from jaxinv.spectra.base import KernelSpectrum, compute_pixel_variance
from jaxinv.spectra.covariance_error import estimate_error
from jaxinv.spectra.covariance_transform import (
    choose_lags,
    compute_fourier_sum,
    get_integer_lags,
    is_smooth,
    sum_images,
)

# Bounds the grid size for which a failed check recommends a dense root. A chosen limit: its
# eigendecomposition costs 1/64 of that at MAX_DENSE_PIXELS.
MAX_CHEAP_DENSE_PIXELS = 1024
# The padding that is recommended for a kernel of any range whose tail can be integrated. A chosen margin.
SMOOTH_TAIL_PADDING = 4
# The lowest relative noise for which a padding is selected, in units of sqrt(eps): 0.07 in float32. Below it,
# the rounding error of `fn` dominates at any padding. The factor is a chosen margin.
MIN_SELECTION_NOISE = 200


class LagSpectrum(KernelSpectrum):
    """A spectrum that is the Fourier sum of its covariance function over the pixel lags."""

    @property
    def is_mirrored(self) -> bool:
        return False

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return the square root of the Fourier sum of the covariance over the pixel lags."""
        values, scale = self._evaluate_scaled(grid)
        return jnp.sqrt(scale) * safe_sqrt(_compute_power(grid, values) * _get_zero_lag(grid, values))

    def has_kernel(self, grid: Grid) -> bool:
        return True

    def compute_kernel(self, grid: Grid) -> tuple[Float[Array, ""], Float[Array, "*lag"]]:
        values, scale = self._evaluate_scaled(grid)
        return safe_sqrt(scale * _get_zero_lag(grid, values)), _compute_correlation(grid, values)

    def needs_check(self, grid: Grid) -> bool:
        return True

    def check_padding(self, grid: Grid, accuracy: Accuracy) -> Float[Array, " ndim"]:
        required = _check_padding(self, grid, accuracy)
        # A dense root does not depend on the estimated range, so it is recommended for a small grid.
        if is_dense_possible(grid) and grid.size <= MAX_CHEAP_DENSE_PIXELS:
            return jnp.where(required > 0, jnp.maximum(required, CANDIDATE_PADDINGS[-1]), 0)
        return required

    def select_padding(self, grid: Grid, accuracy: Accuracy) -> Float[np.ndarray, " ndim"]:
        leaves = jax.tree.leaves(self, is_leaf=lambda x: isinstance(x, Model))
        if any(isinstance(leaf, Model) for leaf in leaves):  # a distribution has no value to call `fn` with
            return np.zeros(grid.ndim)
        min_noise = MIN_SELECTION_NOISE * float(jnp.finfo(jax.dtypes.canonicalize_dtype(float)).eps) ** 0.5
        accuracy = accuracy._replace(relative_noise=max(accuracy.relative_noise, min_noise))
        with jax.core.eval_context():  # within a user's jit, a function of Python numbers is still concrete
            arrays, structure = jax.tree.flatten(self.convert_closures(grid))
            if is_traced(arrays):
                return np.zeros(grid.ndim)
            contents = tuple((x.tobytes(), x.dtype, x.shape) for x in map(np.asarray, arrays))
            required = _check_concrete_padding(structure, contents, grid, accuracy)
        if grid.ndim <= 2 and not isinstance(grid, RefinedGrid):  # integrating the tail may suffice
            return np.where(
                (required > 0) & (required <= SMOOTH_TAIL_PADDING), CANDIDATE_PADDINGS[0], required / 4
            )
        # `required` is conservative, so selection tries a quarter of it first.
        return np.where(required > 0, np.maximum(required / 4, get_next_padding(grid)), 0)

    def _evaluate_scaled(self, grid: Grid) -> tuple[Float[Array, "*offset"], Float[Array, ""]]:
        """Return the covariance at `compute_lag_offsets`, divided by a scale, and that scale."""
        values = self.build_covariance(grid)(compute_lag_offsets(grid))
        scale = compute_scale(get_integer_lags(grid, values))
        return values / scale, scale


def compute_lag_offsets(grid: Grid) -> Float[Array, "*offset ndim"]:
    """Return the offsets of `choose_lags`, in the grid's units."""
    pairs = zip(choose_lags(grid), grid.spacing, strict=True)
    offsets = (jnp.asarray(lags.values * spacing) for lags, spacing in pairs)
    return jnp.stack(jnp.meshgrid(*offsets, indexing="ij"), axis=-1)


def _get_zero_lag(grid: Grid, values: Float[Array, "*offset"]) -> Float[Array, ""]:
    """Return the entry of `values` at lag 0."""
    return values[tuple(lags.reach for lags in choose_lags(grid))]


def _compute_power(grid: Grid, values: Float[Array, "*offset"]) -> Float[Array, "*frequency"]:
    """Return the spectrum at the frequencies of `embed_grid(grid)`, clipped at zero, for a unit variance."""
    power = jnp.maximum(compute_fourier_sum(grid, values), 0)
    return power / compute_pixel_variance(grid, power)


def _compute_correlation(
    grid: Grid, values: Float[Array, "*offset"], halved_axis: int | None = None
) -> Float[Array, "*lag"]:
    """Return the correlation at the lags `-(n - 1)..n - 1`, with half the images along `halved_axis`."""
    for dim, (n, lags) in enumerate(zip(grid.shape, choose_lags(grid), strict=True)):
        if dim in get_padded_axes(grid):
            values = jax.lax.slice_in_dim(values, lags.reach + 1 - n, lags.reach + n, axis=dim)
            continue
        if dim == halved_axis:
            is_near = np.abs(lags.values + 0.5) < lags.reach / 2
            values = jnp.where(
                np.expand_dims(is_near, [other_dim for other_dim in range(grid.ndim) if other_dim != dim]),
                values,
                0,
            )
        values = sum_images(values, dim, n, lags, isinstance(grid, RefinedGrid))
        values = jnp.concatenate([jax.lax.slice_in_dim(values, 1, n, axis=dim), values], dim)
    return values / values[tuple(n - 1 for n in grid.shape)]


@jit(static_argnums=1)
def _check_padding(spectrum: LagSpectrum, grid: Grid, accuracy: Accuracy) -> Float[Array, " ndim"]:
    """Return 0 along each axis if the embedding is accurate, or else a padding for the kernel's range."""
    values, scale = spectrum._evaluate_scaled(grid)
    noise = accuracy.compute_relative_noise(jnp, jnp.sqrt(scale))
    correlation, paddings = _compute_correlation(grid, values), np.array(get_padding(grid))
    error, is_indefinite = estimate_error(grid, _compute_power(grid, values), correlation, noise)

    threshold = jnp.clip(0.02 * noise, 10 * jnp.finfo(values.dtype).eps, 1e-3)
    ranges = jnp.stack([_estimate_range(grid, values, dim, threshold) for dim in range(grid.ndim)])
    too_long = ranges > paddings
    smooth_padding = get_smooth_padding(rebuild_grid(grid, Grid, None)).max()
    too_narrow = np.isin(range(grid.ndim), get_padded_axes(grid)) & (paddings < smooth_padding)
    failed = (error > accuracy.tolerance) & (too_long | too_narrow | ~too_long.any())
    for dim in sorted(set(range(grid.ndim)) - set(get_padded_axes(grid))):
        # The images beyond the reach are about the square of those in its outer half.
        change = jnp.abs(_compute_correlation(grid, values, dim) - correlation).max()
        failed = failed.at[dim].max(change**2 > accuracy.tolerance / 10)
    is_exhausted = ~too_long.any() & (paddings.max() > smooth_padding)
    required = jnp.maximum(ranges, get_smooth_padding(grid))
    required = jnp.where(is_indefinite | is_exhausted, jnp.inf, required)
    return jnp.where(failed & jnp.isfinite(correlation).all() & ~jnp.isnan(noise), required, 0)


def _estimate_range(
    grid: Grid, values: Float[Array, "*offset"], dim: int, threshold: Float[Array, ""]
) -> Float[Array, ""]:
    """Return the padding along `dim` that covers the lags at which `|values|` exceeds `threshold`."""
    reach, values = choose_lags(grid)[dim].reach, get_integer_lags(grid, values)
    envelope = jnp.abs(values).max([other_dim for other_dim in range(grid.ndim) if other_dim != dim])[reach:]
    last_lag = jnp.max(jnp.where(envelope > threshold, jnp.arange(reach, dtype=values.dtype), 0))
    outer_max = jnp.minimum(envelope[3 * reach // 4 :].max(), 1 - 1e-6)
    extrapolated = 0.75 * reach * jnp.log(threshold) / jnp.log(outer_max)  # as if it decayed exponentially
    padding = (
        2 * jnp.where(outer_max > threshold, extrapolated, last_lag) / grid.shape[dim]
    )  # the taper takes half
    if grid.ndim > 2 or dim not in get_padded_axes(grid) or get_padding(grid)[dim] >= SMOOTH_TAIL_PADDING:
        return padding
    start, stride = reach + reach // 2, max(reach // 64, 1)
    samples = (jax.lax.slice_in_dim(values, start, None, step, dim) for step in (1, stride))
    has_smooth_tail = jnp.stack([is_smooth(x, dim) for x in samples]).all()
    return jnp.where(
        (outer_max > threshold) & has_smooth_tail, jnp.minimum(padding, SMOOTH_TAIL_PADDING), padding
    )


@functools.lru_cache(maxsize=64)
def _check_concrete_padding(
    structure: Any,
    contents: tuple[tuple[bytes, np.dtype, tuple[int, ...]], ...],
    grid: Grid,
    accuracy: Accuracy,
) -> Float[np.ndarray, " ndim"]:
    """Return `_check_padding`, cached by the values of the function's arrays."""
    arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in contents]
    return np.asarray(_check_padding(structure.unflatten(arrays), grid, accuracy), float)
