"""The Fourier sum of a covariance function, one axis at a time.

The sum runs over a few periods of integer lags, under a taper. On a `RefinedGrid` of one or two dimensions
the tail beyond that taper is integrated too, on geometrically spaced lags. So a kernel whose tail is smooth
needs no more padding for a longer range.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Complex, Float, Inexact

from jaxinv.core.arrays import contract_axis, norm, reshape_along_axis
from jaxinv.spaces.embedding import (
    EmbeddingAxis,
    RefinedGrid,
    compute_latent_shape,
    embed_grid,
    get_padded_axes,
    get_padding,
)
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.low_band import REFINED_QUADRATURE

# Bounds the number of offsets at which the function is evaluated, unless the grid itself needs more. A chosen
# limit: 32 MiB of float64 values.
EVALUATION_BUDGET = 2**22
# Bounds the periods on each side that a padding adds along a periodic axis. A chosen limit on cost.
MAX_IMAGES = 16
# The length of the erfc taper in standard deviations. It falls from 1 to 0 within ndtr(-8) < 1e-15.
TAPER_WIDTHS = 16
# The cycles across the taper above which a wave's leakage, exp(-2 (π cycles / 16)²), is below 1e-14.
TAPER_CYCLES = 21
# Longer Fourier sums are split into blocks that share their waves. A chosen limit on the width of the matrix
# of waves.
BLOCK_SIZE = 4096
# The rounding error of the spectrum, in units of eps times the norm of the function's values. A chosen
# margin.
ROUNDING_FACTOR = 4
# Bounds the fourth difference, relative to the variance, of a tail that counts as resolved. A chosen
# threshold.
MAX_TAIL_ROUGHNESS = 1e-3
# A sum is not split into blocks shorter than this, which would share few waves. A chosen threshold.
MIN_BLOCK_SIZE = 256
# Bounds the periods on each side that EVALUATION_BUDGET allows on a small grid. A chosen limit.
MAX_PERIODS = 64


class Lags(NamedTuple):
    """The offsets along one axis, in pixels, at which the function is evaluated."""

    reach: int
    """The integer lags are `-reach..reach - 1`. `reach` is a multiple of the period."""
    taper_start: int
    """The lag up to which the taper is 1."""
    tail: Float[np.ndarray, " tail"]
    """The geometrically spaced lags, which follow the integers with a minus and then a plus sign."""

    @property
    def values(self) -> Float[np.ndarray, " offset"]:
        """The integer lags, then the negative tail, then the positive tail."""
        return np.r_[np.arange(-self.reach, self.reach), -self.tail, self.tail]

    @property
    def taper_start_cycles(self) -> float:
        """The cycles of each wave for which the tail's taper is 1, so that the integer taper ends first."""
        return TAPER_CYCLES * min(self.reach / (self.reach - self.taper_start), 2)


@functools.cache
def choose_lags(grid: Grid) -> tuple[Lags, ...]:
    """Return the offsets along each axis."""
    sizes, is_refined = compute_latent_shape(grid), isinstance(grid, RefinedGrid)
    period_count = int(np.clip((EVALUATION_BUDGET / math.prod(sizes)) ** (1 / grid.ndim) / 2, 1, MAX_PERIODS))
    result = []
    for dim, (pixel_count, size, padding) in enumerate(
        zip(grid.shape, sizes, get_padding(grid), strict=True)
    ):
        if dim not in get_padded_axes(grid):
            reach = size * max(period_count, is_refined * min(math.ceil(padding), MAX_IMAGES))
            result.append(Lags(reach, reach - size, np.zeros(0)))
        elif is_refined and grid.ndim <= 2:
            lags = Lags(size * min(period_count, 2), pixel_count, np.zeros(0))
            step = 1 / (2 * lags.taper_start_cycles + 2 * TAPER_CYCLES)
            lowest_frequency = REFINED_QUADRATURE.min_frequency * REFINED_QUADRATURE.max_step / size
            end = (lags.taper_start_cycles + TAPER_CYCLES) / lowest_frequency
            result.append(lags._replace(tail=np.exp(np.arange(math.log(pixel_count), math.log(end), step))))
        else:
            result.append(Lags(size * period_count, pixel_count, np.zeros(0)))
    return tuple(result)


def compute_fourier_sum(grid: Grid, values: Float[Array, "*offset"]) -> Float[Array, "*frequency"]:
    """Return the spectrum at the embedding's frequencies, for `values` of order 1 at `choose_lags`."""
    is_refined, spectrum = isinstance(grid, RefinedGrid), values
    for dim, (axis, lags) in enumerate(zip(embed_grid(grid), choose_lags(grid), strict=True)):
        integer_part, tail = jnp.split(spectrum, [2 * lags.reach], dim)
        tapered = _apply_taper(integer_part, dim, lags, is_refined)
        lattice = jnp.fft.fft(_sum_periods(tapered, dim, axis.size), axis=dim)
        spectrum = jnp.concatenate([lattice, _sum_at_nodes(tapered, dim, axis.frequencies[axis.size :])], dim)
        if len(lags.tail):
            samples = jax.lax.slice_in_dim(values, 2 * lags.reach, None, axis=dim)
            is_resolved = is_smooth(
                samples.reshape(*samples.shape[:dim], 2, -1, *samples.shape[dim + 1 :]), dim + 1
            )
            spectrum = jnp.where(
                is_resolved,
                _add_tail(spectrum, jnp.take(integer_part, lags.reach, dim), tail, dim, axis, lags),
                spectrum,
            )
    if not is_refined:
        return spectrum.real
    # Rounding errors of either sign would otherwise become white noise, which no data average away.
    rounding = ROUNDING_FACTOR * jnp.finfo(values.dtype).eps * norm(get_integer_lags(grid, values))
    return jnp.where(spectrum.real <= rounding, 0, spectrum.real)


def get_integer_lags(grid: Grid, values: Float[Array, "*offset"]) -> Float[Array, "*integer_offset"]:
    """Return `values` without the tails."""
    return values[tuple(slice(2 * lags.reach) for lags in choose_lags(grid))]


def sum_images(
    x: Float[Array, "*offset"], dim: int, period: int, lags: Lags, is_refined: bool
) -> Float[Array, "*lag"]:
    """Return the sum over the periodic images along `dim`, at the lags `0..period - 1`."""
    return _sum_periods(_apply_taper(x, dim, lags, is_refined), dim, period)


def is_smooth(samples: Float[Array, "*sample"], dim: int) -> Bool[Array, ""]:
    """Return whether the `samples` along `dim` resolve a function of order 1."""
    return jnp.abs(jnp.diff(samples, 4, dim)).max(initial=0) < MAX_TAIL_ROUGHNESS


def _sum_at_nodes(
    x: Inexact[Array, "*offset"], dim: int, frequencies: Float[np.ndarray, " node"]
) -> Complex[Array, "*frequency"]:
    """Return the Fourier sum over `dim`, whose middle entry is lag 0, at arbitrary frequencies."""
    length = x.shape[dim]

    def compute_waves(start: int, stop: int, step: int) -> Array:
        phases = jnp.asarray(frequencies[:, None]) * jnp.arange(start, stop, step, dtype=float)[None]
        return jnp.exp(-2j * np.pi * phases)

    if length <= BLOCK_SIZE or (size := math.gcd(length, BLOCK_SIZE)) < MIN_BLOCK_SIZE:
        return contract_axis(x, compute_waves(-length // 2, length // 2, 1), dim)
    blocks = jnp.moveaxis(x, dim, -1).reshape(-1, length // size, size)
    block_sums = contract_axis(blocks, compute_waves(0, size, 1), 2)
    sums = jnp.sum(block_sums * compute_waves(-length // 2, length // 2, size).T[None], axis=1)
    return jnp.moveaxis(sums.reshape(*x.shape[:dim], *x.shape[dim + 1 :], len(frequencies)), -1, dim)


def _sum_periods(x: Inexact[Array, "*offset"], dim: int, period: int) -> Inexact[Array, "*lag"]:
    """Return the sum of the consecutive segments of length `period` along `dim`."""
    return x.reshape(*x.shape[:dim], -1, period, *x.shape[dim + 1 :]).sum(dim)


def _apply_taper(
    x: Inexact[Array, "*offset"], dim: int, lags: Lags, is_refined: bool
) -> Inexact[Array, "*offset"]:
    """Return `x` tapered along `dim`, from 1 at `lags.taper_start` to 0 at `lags.reach`."""
    if not lags.taper_start:
        return x
    fraction = (np.abs(np.arange(-lags.reach, lags.reach)) - lags.taper_start) / (
        lags.reach - lags.taper_start
    )
    if is_refined:
        return x * reshape_along_axis(_compute_taper(fraction), dim, x.ndim)
    fraction = np.clip(fraction, 1e-9, 1 - 1e-9)
    return x * reshape_along_axis(
        (1 - np.tanh((2 * fraction - 1) / (fraction * (1 - fraction)) / 2)) / 2, dim, x.ndim
    )


def _compute_taper(fraction: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Return the erfc taper, which is 1 at `fraction <= 0` and 0 at `fraction >= 1`, to rounding."""
    return scipy.special.ndtr(TAPER_WIDTHS * (0.5 - fraction))


def _add_tail(
    spectrum: Complex[Array, "*frequency"],
    zero_lag: Inexact[Array, "..."],
    tail: Inexact[Array, "*tail"],
    dim: int,
    axis: EmbeddingAxis,
    lags: Lags,
) -> Complex[Array, "*frequency"]:
    """Add the integral of what the taper removed along `dim`."""
    width = lags.reach - lags.taper_start
    (rows,) = np.nonzero(np.abs(axis.frequencies) * width < TAPER_CYCLES)
    cycles = axis.frequencies[rows, None] * lags.tail
    weights = (
        lags.tail
        * math.log(lags.tail[1] / lags.tail[0])
        * (1 - _compute_taper((lags.tail - lags.taper_start) / width))
    )
    weights = weights * _compute_taper((np.abs(cycles) - lags.taper_start_cycles) / TAPER_CYCLES)
    matrix = weights * np.exp(2j * np.pi * cycles) * (axis.frequencies[rows, None] != 0)
    leading_slices = (slice(None),) * dim
    extended = spectrum.at[(*leading_slices, rows)].add(
        contract_axis(tail, np.hstack([matrix, matrix.conj()]), dim)
    )

    # The node at zero takes the remaining variance, which includes any constant term.
    zero_index = axis.size + (len(axis.frequencies) - axis.size) // 2
    remainder = zero_lag - jnp.squeeze(contract_axis(extended, axis.weights[None], dim), dim)
    return extended.at[(*leading_slices, zero_index)].add(remainder / axis.weights[zero_index])
