"""A multigrid V-cycle for `P + W`, with `P` diagonal in Hartley modes and `W` diagonal in pixels.

Everything is held as orthonormal Hartley modes. There a cubic B-spline transfer between levels is a
filter and a fold, for any size, and a Jacobi sweep costs one pair of transforms. A level on whose own
frequencies the prior dominates, or the weights are uniform, is not smoothed: it passes the lower half of
its band on unchanged. `P` is the precision of a field plus unit white noise, and may hold one dense
block, on the lowest modes.
"""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import matmul
from jaxinv.preconditioners.grid_transfers import (
    compute_symbol,
    fold_modes,
    get_coarse_shape,
    restrict_weights,
    unfold_modes,
)
from jaxinv.preconditioners.low_mode_block import LowModeBlock
from jaxinv.transforms.hartley import hartley

# The thresholds and weights were tuned empirically, for the time of a solve under gaps and masks.
# A contrast is the ratio of the largest to the least value of `P + W` across pixels.
MAX_COARSEST_UNKNOWNS = 256  # of the level that a dense inverse solves
MULTIGRID_CONTRAST_THRESHOLD = 8.0  # above which multigrid is faster than a diagonal preconditioner
SMOOTHING_CONTRAST_THRESHOLD = 2.0  # above which a level is smoothed
MAX_SINGLE_SWEEP_CONTRAST = 30.0  # above which the finest level takes two sweeps
MIN_SMOOTHING_SNR = 1e-3  # below which the finest levels hold only white noise, and are not smoothed
COARSE_WEIGHT_CAP = 2.5  # the largest weight that a pixel passes to the next level, over `max_eigenvalue`
# Jacobi weights for one, two and three sweeps. The cheaper levels below the finest take three. Together they
# damp the eigenvalues from about 0.1 to 1, and 1 itself exactly, which is where the data dominate.
JACOBI_WEIGHTS = ((1.5, 0, 0), (1.0, 3.5, 0), (1.0, 1.7, 6.0))


class Level(eqx.Module):
    """One grid of the hierarchy, split as `P + W = (max_eigenvalue + W) - (max_eigenvalue - P)`."""

    diagonal: Array
    low_modes: LowModeBlock | None
    max_eigenvalue: Array
    jacobi: Array
    mean_weight: Array
    sweep_count: Array
    max_sweep_count: int = eqx.field(static=True)

    def apply_complement(self, x: Array) -> Array:
        """Return `(max_eigenvalue - P) x`."""
        y = (self.max_eigenvalue - self.diagonal) * x
        return y if self.low_modes is None else self.low_modes.subtract_product(y, x)

    def apply_jacobi(self, x: Array) -> Array:
        """Return `(max_eigenvalue + W)^-1 x`."""
        return hartley(self.jacobi * hartley(x))

    def run_sweeps[T](self, step: Callable[[Array, T], T], state: T) -> T:
        """Apply `state = step(weight, state)` for each of this level's Jacobi weights."""
        weights = jnp.array([(0, 0, 0), *JACOBI_WEIGHTS])[self.sweep_count]
        step = jax.jit(step)  # so that it is traced once

        def run_unrolled(state: T) -> T:
            # Each iteration of a loop of traced length would wait for the host. A zero weight does nothing.
            return functools.reduce(lambda s, weight: step(weight, s), weights[: self.max_sweep_count], state)

        def run_loop(state: T) -> T:
            return jax.lax.fori_loop(0, self.sweep_count, lambda i, s: step(weights[i], s), state)

        return jax.lax.platform_dependent(state, cpu=run_loop, default=run_unrolled)


class Multigrid(eqx.Module):
    """A symmetric positive definite approximation of `(P + W)^-1`."""

    levels: tuple[Level, ...]
    coarsest: Array

    def __call__(self, b: Array) -> Array:
        if not self.levels:
            return matmul(self.coarsest.T, matmul(self.coarsest, b.ravel())).reshape(b.shape)
        level, coarser = self.levels[0], Multigrid(self.levels[1:], self.coarsest)
        symbol = compute_symbol(b.shape, is_smoothed := level.sweep_count > 0)

        def pre_smooth(weight: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, r = state
            change = weight * level.apply_jacobi(r)
            return x + change, (1 - weight) * r + level.apply_complement(change)

        def post_smooth(weight: Array, x: Array) -> Array:
            return (1 - weight) * x + weight * level.apply_jacobi(b + level.apply_complement(x))

        x = jnp.where(is_smoothed | (symbol > 0), 0, b / (level.diagonal + level.mean_weight))
        x, r = level.run_sweeps(pre_smooth, (x, b))
        return level.run_sweeps(
            post_smooth, x + symbol * unfold_modes(coarser(fold_modes(symbol * r)), b.shape)
        )


def needs_multigrid(precision: Array, weight: Array) -> Array:
    """Return whether the contrast on some level is too high for a diagonal preconditioner."""
    weight_range = weight.min(), weight.max()
    if _is_coarsest(weight.shape):
        return _compute_contrast(precision.min(), *weight_range) > MULTIGRID_CONTRAST_THRESHOLD
    band = compute_symbol(weight.shape, False)
    min_precision = jnp.where(band, jnp.inf, precision).min()
    is_needed = _compute_contrast(min_precision, *weight_range) > MULTIGRID_CONTRAST_THRESHOLD
    return is_needed | needs_multigrid(fold_modes(band * precision), restrict_weights(weight))


def build_multigrid(diagonal: Array, low_modes: LowModeBlock | None, weight: Array) -> Multigrid:
    """Return the hierarchy for the `P` that is the sum of `diagonal` and the block `low_modes`."""
    levels, is_white = [], jnp.asarray(True)
    while not _is_coarsest(shape := weight.shape):
        max_eigenvalue = diagonal.max()
        band_precision = jnp.where(compute_symbol(shape, False), jnp.inf, diagonal)
        low_weight, high_weight, weight_with_noise = weight.min(), weight.max(), weight / (1 + weight)
        spread = high_weight / (1 + high_weight) - low_weight / (1 + low_weight)
        min_precision = band_precision.min()
        contrast = _compute_contrast(min_precision, low_weight, high_weight)
        is_white &= (1 - min_precision) * spread < MIN_SMOOTHING_SNR * min_precision
        # A smoother needs `P` only to a share of `max_eigenvalue`, which the block reaches on coarse levels.
        block = low_modes if low_modes is not None and low_modes.is_significant(shape) else None
        if block is not None:
            max_eigenvalue = jnp.maximum(max_eigenvalue, block.bound_eigenvalues(diagonal))
            if any(
                low >= m < n for low, n, m in zip(block.counts, shape, get_coarse_shape(shape), strict=True)
            ):
                contrast, is_white = jnp.asarray(jnp.inf), jnp.asarray(False)  # it reaches this level's band
        is_smoothed = (contrast > SMOOTHING_CONTRAST_THRESHOLD) & ~is_white
        sweep_count = is_smoothed * (3 if levels else 1 + (contrast > MAX_SINGLE_SWEEP_CONTRAST))
        jacobi = 1 / ((max_eigenvalue + weight) * weight.size)
        levels.append(
            Level(diagonal, block, max_eigenvalue, jacobi, weight.mean(), sweep_count, 3 if levels else 2)
        )
        diagonal = fold_modes(compute_symbol(shape, is_smoothed) ** 2 * diagonal)
        # The smoother solves for a heavily weighted pixel, so its effect on the coarse level saturates.
        # On a white level, the field's white noise is added to the data's while the weights are averaged.
        weight = restrict_weights(
            jnp.where(
                is_white,
                weight_with_noise,
                weight / (1 + is_smoothed * weight / (COARSE_WEIGHT_CAP * max_eigenvalue)),
            )
        )
        weight /= 1 - is_white * weight
        low_modes = None if low_modes is None else low_modes.coarsen(shape, is_smoothed)
    return Multigrid(tuple(levels), _compute_inverse_root(diagonal, low_modes, weight))


def _is_coarsest(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= MAX_COARSEST_UNKNOWNS or get_coarse_shape(shape) == shape


def _compute_contrast(min_precision: Array, low_weight: Array, high_weight: Array) -> Array:
    return 1 + (high_weight - low_weight) / (min_precision + low_weight)


def _compute_inverse_root(diagonal: Array, low_modes: LowModeBlock | None, weight: Array) -> Array:
    shape, size = weight.shape, weight.size
    eye = jnp.eye(size)
    basis = hartley(eye.reshape(size, *shape), range(1, len(shape) + 1)).reshape(size, size)
    matrix = matmul(basis * (weight.ravel() / size), basis) + diagonal.ravel() * eye
    if low_modes is not None:
        matrix = jax.vmap(lambda y, x: low_modes.subtract_product(y, -x.reshape(shape)))(matrix, eye)
    matrix *= 1 + 4 * math.sqrt(size) * jnp.finfo(matrix.dtype).eps * eye  # stays definite under rounding
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), eye, lower=True)
