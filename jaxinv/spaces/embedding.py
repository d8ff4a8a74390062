"""The embedding of a non-periodic stationary field in the centre of a periodic field on a padded grid.

A covariance is the Fourier integral of its spectrum. Summing over the frequency lattice of the padded grid
adds periodic images, which no fixed padding removes for long correlations. A smooth window therefore splits
the integral along each axis. The high frequencies have a short range and stay on the lattice. The low
frequencies are summed over nodes whose spacing decreases towards zero, and the wave of each node is expanded
in the lowest lattice modes so that the two agree on the unpadded pixels. The covariance of the lattice modes
is then positive by construction, and diagonal except for small blocks.

The type of a field's grid selects the embedding. Saved latents depend on it, so the numerical constants of an
existing type must not change.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Float, Int

from jaxinv.linalg.frames import get_lowest_modes
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.low_band import (
    REFINED_QUADRATURE,
    STANDARD_QUADRATURE,
    LowBand,
    Quadrature,
    compute_low_band,
)


class RefinedGrid(Grid):
    """A grid whose embedding has finer nodes and whose spectra are evaluated to a higher accuracy."""


class DenseGrid(Grid):
    """A grid whose field is the symmetric square root of the dense covariance matrix, with no padding."""


class EmbeddingAxis(NamedTuple):
    """One axis of the padded grid, and the frequencies at which its spectrum is needed."""

    size: int
    start: int
    """The index of the first unpadded pixel."""
    frequencies: Float[np.ndarray, " frequency"]
    """The lattice frequencies in FFT order, then the extra nodes, in cycles per pixel."""
    weights: Float[np.ndarray, " frequency"]
    """The weight of each frequency in the Fourier integral. The weights sum to one."""
    low: Int[np.ndarray, " mode"]
    """The indices of the lattice modes that belong to dense blocks."""
    basis: Float[np.ndarray, "mode vector"]
    """Orthogonal combinations of those modes, smoothest first, which keep a Cholesky factor accurate."""
    mixing: Float[np.ndarray, "vector wave"]
    """The weighted waves of the low lattice modes and the extra nodes, expanded in `basis`."""
    waves: Float[np.ndarray, "mode node"]
    """As in `LowBand`."""


def embed_grid(grid: Grid) -> tuple[EmbeddingAxis, ...]:
    """Return the axes of the padded grid."""
    return _build_axes(grid, jax.dtypes.canonicalize_dtype(float))


def get_default_padding(ndim: int) -> float:
    """Return the smallest padding that is chosen automatically."""
    return 0.5 if ndim == 2 else 1.0


def get_padding(grid: Grid) -> tuple[float, ...]:
    """Return `grid.padding`, or the default for its number of axes."""
    return grid.padding or (get_default_padding(grid.ndim),) * grid.ndim


def get_padded_axes(grid: Grid) -> list[int]:
    """Return the indices of the axes along which the field does not wrap."""
    return [dim for dim, padding in enumerate(get_padding(grid)) if padding > 0 and not grid.periodic[dim]]


def get_pair_rotation(grid: Grid, count: int) -> Float[np.ndarray, "vector vector"]:
    """Return the rotation of an axis's `count` basis vectors for a spectrum that is not mirrored.

    Its peak lies at a positive or a negative frequency, so on a `RefinedGrid` each pair of an odd and an even
    vector, after the first, becomes one vector for each sign.
    """
    if not isinstance(grid, RefinedGrid) or grid.ndim == 1 or count <= 3:
        return np.eye(count)
    pair = np.array([[1, 1], [1, -1]]) / math.sqrt(2)
    return np.asarray(scipy.linalg.block_diag(np.eye(3), *[pair] * (count // 2 - 1)))


def get_quadrature(grid: Grid) -> Quadrature:
    """Return the constants that the type of `grid` selects."""
    return REFINED_QUADRATURE if isinstance(grid, RefinedGrid) else STANDARD_QUADRATURE


def compute_latent_shape(grid: Grid) -> tuple[int, ...]:
    """Return the sizes of `embed_grid(grid)` without allocating its arrays."""
    padded_axes = get_padded_axes(grid)
    if isinstance(grid, DenseGrid):  # one extra row, so that a signal is never accepted as latents
        longest = max(padded_axes, key=lambda dim: grid.shape[dim])
        return tuple(pixel_count + (dim == longest) for dim, pixel_count in enumerate(grid.shape))
    band = get_quadrature(grid).get_band(len(padded_axes))
    return tuple(
        compute_padded_size(pixel_count, padding, band) if dim in padded_axes else pixel_count
        for dim, (pixel_count, padding) in enumerate(zip(grid.shape, get_padding(grid), strict=True))
    )


def compute_padded_size(pixel_count: int, padding: float, band: int) -> int:
    """Return the size of one padded axis."""
    return _find_fast_size(max(math.ceil(pixel_count * (1 + padding)), pixel_count + 2, 2 * band + 2))


@functools.cache
def _build_axes(grid: Grid, dtype: np.dtype) -> tuple[EmbeddingAxis, ...]:
    """Return the axes, cached by `dtype` too, since JAX caches its conversion of each NumPy array."""
    sizes, quadrature = compute_latent_shape(grid), get_quadrature(grid)
    if isinstance(grid, DenseGrid):
        return tuple(map(_build_periodic_axis, sizes))
    padded_axes = get_padded_axes(grid)
    band = quadrature.get_band(len(padded_axes))
    return tuple(
        _build_padded_axis(pixel_count, size, compute_low_band(pixel_count, size, band, quadrature))
        if dim in padded_axes
        else _build_periodic_axis(pixel_count)
        for dim, (pixel_count, size) in enumerate(zip(grid.shape, sizes, strict=True))
    )


def _build_periodic_axis(pixel_count: int) -> EmbeddingAxis:
    """Return an axis with no padding and no extra nodes."""
    return EmbeddingAxis(
        pixel_count,
        0,
        np.fft.fftfreq(pixel_count),
        np.full(pixel_count, 1 / pixel_count),
        np.arange(0),
        *[np.eye(0)] * 3,
    )


def _build_padded_axis(pixel_count: int, size: int, low_band: LowBand) -> EmbeddingAxis:
    """Return an axis of `pixel_count` pixels that is padded to `size`."""
    low = get_lowest_modes(len(low_band.mode_weights)) % size
    weights = np.concatenate([np.ones(size), low_band.node_weights])
    weights[low] = low_band.mode_weights
    frequencies = np.concatenate([np.fft.fftfreq(size, 1 / size), low_band.nodes]) / size
    basis, mixing, waves = low_band.basis, low_band.basis.T @ low_band.mixing, low_band.waves
    return EmbeddingAxis(
        size, size // 2 - pixel_count // 2, frequencies, weights / size, low, basis, mixing, waves
    )


def _find_fast_size(min_size: int) -> int:
    """Return the smallest even size `>= min_size` that is a power of two times a small odd factor."""
    return min(
        odd_factor * 2 ** max(math.ceil(math.log2(min_size / odd_factor)), 1)
        for odd_factor in (1, 3, 5, 7, 9, 15, 25)
    )
