"""An estimate of the posterior error that an embedding causes for any kernel, from subsets of the pixels.

On each subset it compares the embedding's covariance `K'` with the kernel's `K`, in the norm that bounds the
posterior's error:

    error = |C^-1/2 (K' - K) C^-1/2|,    C = K + noise²
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Inexact, Int

from jaxinv.core.arrays import matmul, reshape_along_axis
from jaxinv.linalg.frames import get_lowest_modes
from jaxinv.spaces.accuracy import MAX_NEGATIVE_EIGENVALUE
from jaxinv.spaces.embedding import EmbeddingAxis, embed_grid
from jaxinv.spaces.grid import Grid

# Bounds the pixels in a subset, whose factorisation has cubic cost. A chosen limit.
MAX_SUBSET_POINTS = 256
# Bounds the pixels of a subset along one axis. A chosen limit.
MAX_POINTS_PER_AXIS = 96
# The largest error of a pixel, in posterior σ, per unit of the norm. Calibrated against dense algebra.
ERROR_PER_NORM = 1.0
# The noise variance, in eps per point, below which the comparison would measure its own rounding error. A
# chosen margin.
ROUNDING_FACTOR = 4


def estimate_error(
    grid: Grid, power: Float[Array, "*frequency"], correlation: Float[Array, "*lag"], noise: Float[Array, ""]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Return the error in posterior σ, and whether the kernel is certainly not positive definite.

    Args:
        grid: The embedding.
        power: The squared amplitude at its frequencies, for a unit variance.
        correlation: The kernel at the lags `-(n - 1)..n - 1` along each axis, for a unit variance.
        noise: The noise std of each pixel, relative to the field's std.
    """
    positions, cell_sizes = _choose_subsets(grid.shape)
    embedded, point_count = power[None], math.prod(x.shape[1] for x in positions)
    for axis, x in zip(embed_grid(grid), positions, strict=True):
        embedded = _evaluate_along_axis(embedded, axis, x)
    order = [0, *range(1, embedded.ndim, 2), *range(2, embedded.ndim, 2)]
    embedded = embedded.real.transpose(order).reshape(-1, point_count, point_count)

    subsets = (np.ix_(*(x[i] for x in positions)) for i in range(len(cell_sizes)))
    index = jnp.asarray(np.array([np.ravel_multi_index(x, correlation.shape).ravel() for x in subsets]))
    exact = correlation.ravel()[index[:, :, None] - index[:, None] + correlation.size // 2]

    # A pixel of a sparse subset represents the data of its whole cell.
    variances = jnp.maximum(
        noise**2 / cell_sizes,
        jnp.minimum(noise**2, ROUNDING_FACTOR * point_count * jnp.finfo(power.dtype).eps),
    )
    jitter = (
        jnp.append(variances, jnp.full(len(cell_sizes), MAX_NEGATIVE_EIGENVALUE))[:, None, None]
        * jnp.eye(point_count)[None]
    )
    factor, definiteness_factor = jnp.split(jnp.linalg.cholesky(jnp.concatenate([exact, exact]) + jitter), 2)
    half_whitened = jax.scipy.linalg.solve_triangular(factor, embedded - exact, lower=True)
    whitened = jax.scipy.linalg.solve_triangular(factor, half_whitened.mT, lower=True)
    # The Schatten 8-norm is near the spectral norm, and takes only two products. Overflow means failure.
    square = matmul(whitened, whitened)
    error = ERROR_PER_NORM * jnp.sum(matmul(square, square) ** 2, axis=(1, 2)) ** (1 / 8)
    return jnp.where(jnp.isnan(error), jnp.inf, error).max(), jnp.isnan(definiteness_factor).any()


def _choose_subsets(
    shape: tuple[int, ...],
) -> tuple[list[Int[np.ndarray, "subset _point"]], Float[np.ndarray, " subset"]]:
    """Return each axis's pixels, `(subsets, points)`, and the pixel count of a cell in each subset.

    A subset has half of its points at each edge, since wrap-around couples opposite edges. The strides range
    from 1 to the one that covers the grid.
    """
    counts, budget = list(shape), MAX_SUBSET_POINTS
    for assigned_count, dim in enumerate(np.argsort(shape)):
        counts[dim] = min(
            shape[dim], MAX_POINTS_PER_AXIS, int(budget ** (1 / (len(shape) - assigned_count)) + 1e-9)
        )
        budget //= counts[dim]
    max_strides = [(size - 1) / max(count - 1, 1) or 1 for size, count in zip(shape, counts, strict=True)]
    exponents = np.linspace(1, 0, min(3, math.ceil(max(max_strides))))
    positions = []
    for size, count, max_stride in zip(shape, counts, max_strides, strict=True):
        j, strides = np.arange(count), max_stride ** exponents[:, None]
        x = np.where(j < count / 2, j * strides, size - 1 - (count - 1 - j) * strides)
        positions.append(np.floor(x + 0.5).astype(int))
    return positions, math.prod(max_strides) ** exponents


def _evaluate_along_axis(
    power: Inexact[Array, "subset frequency ..."],
    axis: EmbeddingAxis,
    positions: Int[np.ndarray, "subset point"],
) -> Complex[Array, "subset ... point point"]:
    """Replace dimension 1 of `power`, the frequency, by two last dimensions for the pairs of `positions`."""
    power = power * reshape_along_axis(jnp.asarray(axis.weights), 0, power.ndim - 1)[None]
    lattice, nodes = jnp.split(jnp.moveaxis(power, 1, -1), [axis.size], axis=-1)
    indices = jnp.asarray(positions)
    lags = ((indices[:, :, None] - indices[:, None]) % axis.size).reshape(
        len(indices), *[1] * (power.ndim - 2), -1
    )
    result = jnp.take_along_axis(
        jnp.fft.ifft(lattice, norm="forward"), lags, axis=-1, mode="promise_in_bounds"
    )
    result = result.reshape(*result.shape[:-1], indices.shape[1], indices.shape[1])
    if not len(axis.low):
        return result
    phases = ((positions + axis.start) / axis.size - 0.5)[..., None] * get_lowest_modes(len(axis.low))
    waves = jnp.asarray(np.exp(2j * np.pi * phases) @ axis.waves)
    nodes = jnp.broadcast_to(nodes, (len(indices), *nodes.shape[1:])).astype(waves.dtype)
    return result + jnp.einsum("s...f,sif,sjf->s...ij", nodes, waves, waves.conj(), precision="highest")
