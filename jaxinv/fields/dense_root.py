"""The square root of a field's covariance on a `DenseGrid`: one block that holds every mode."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import norm
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.frames import Frame, split_trivially
from jaxinv.linalg.psd_root import compute_hermitian_root
from jaxinv.spaces.accuracy import MAX_NEGATIVE_EIGENVALUE
from jaxinv.spaces.embedding import compute_latent_shape
from jaxinv.spaces.grid import Grid
from jaxinv.transforms.hartley import hartley

# The posterior error, in σ, per relative change of the posterior variance. Calibrated against dense algebra.
ERROR_PER_VARIANCE_CHANGE = 4.0


def compute_dense_root(grid: Grid, std: Float[Array, ""], correlation: Float[Array, "*lag"]) -> BlockDiagonal:
    """Return the map from latents to orthonormal Hartley modes for the covariance `std² correlation`.

    `correlation` is given at the lags `-(n - 1)..n - 1` along each axis.
    """
    shape = compute_latent_shape(grid)
    size = math.prod(shape)
    pad_widths = [
        (0, padded_size - pixel_count) for padded_size, pixel_count in zip(shape, grid.shape, strict=True)
    ]
    root = std * compute_hermitian_root(_build_correlation_matrix(grid, correlation), _truncate_eigenvalues)
    root = jnp.pad(root.reshape(grid.shape * 2), pad_widths * 2).reshape(*shape, size)
    block = hartley(root, range(grid.ndim)).reshape(1, size, size) / math.sqrt(size)
    frame = Frame(jnp.arange(size)[None], shape, split_trivially)
    return BlockDiagonal(norm(block, axis=2).reshape(shape), (frame,), (frame,), (block,))


def estimate_dense_error(
    grid: Grid, correlation: Float[Array, "*lag"], noise: Float[Array, ""]
) -> Float[Array, ""]:
    """Return the posterior's error, in σ, from rounding or negative eigenvalues, at this relative `noise`."""
    eigenvalues = jnp.linalg.eigh(_build_correlation_matrix(grid, correlation))[0]
    rounding = _estimate_rounding(eigenvalues)
    is_retained = eigenvalues > rounding
    shrinkage = jnp.where(is_retained, noise**2 / (eigenvalues + noise**2), 0)
    # The relative change of the total posterior variance, and of the weakest mode's. Dropped eigenvalues that
    # are mere rounding errors cancel in their sum, up to a few times that rounding.
    dropped = jnp.maximum(jnp.abs(jnp.sum(eigenvalues, where=~is_retained)) - 10 * rounding, 0)
    total = (rounding * jnp.sum(shrinkage**2) + dropped) / jnp.sum(eigenvalues * shrinkage)
    error = ERROR_PER_VARIANCE_CHANGE * jnp.maximum(total, rounding * shrinkage.max() / noise**2)
    return jnp.where(eigenvalues[0] < -MAX_NEGATIVE_EIGENVALUE, jnp.inf, error)


def _build_correlation_matrix(grid: Grid, correlation: Float[Array, "*lag"]) -> Float[Array, "pixel pixel"]:
    """Return the matrix whose entry `(i, j)` is `correlation` at the lag between pixels `i` and `j`."""
    index = jnp.asarray(np.ravel_multi_index(tuple(np.indices(grid.shape)), correlation.shape).ravel())
    return correlation.ravel()[index[:, None] - index[None] + correlation.size // 2]


def _truncate_eigenvalues(eigenvalues: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.where(eigenvalues <= _estimate_rounding(eigenvalues), 0, eigenvalues)


def _estimate_rounding(eigenvalues: Float[Array, " n"]) -> Float[Array, ""]:
    """Return a bound on the rounding error of ascending `eigenvalues`, using the most negative one."""
    return jnp.maximum(jnp.finfo(eigenvalues.dtype).eps * eigenvalues[-1], -2 * eigenvalues[0])
