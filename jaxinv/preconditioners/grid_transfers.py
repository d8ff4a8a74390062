"""Between a grid and one of half its size: modes are filtered and folded, and weights are averaged."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import join_arrays, reshape_along_axis

# Added to each tap of a local mean. With more, weights leak into gaps; with none, corrections overshoot.
SPLINE_TAIL = 0.01


def get_coarse_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the next level's shape."""
    return tuple((n + 1) // 2 if n > 4 else n for n in shape)


def compute_axis_symbol(n: int, m: int, is_smoothed: Array | bool) -> Array:
    """Return the cubic B-spline's frequency response from `n` to `m` points, or an ideal low-pass filter."""
    k = np.fft.fftfreq(n, 1 / n).round()
    spline = np.cos(np.pi * k / (2 * m)) ** 4 if m < n else np.ones(n)
    band = (-m <= 2 * k) & (2 * k < m)
    return (
        jnp.asarray(band, float) if is_smoothed is False else jax.lax.select(is_smoothed, spline, 1.0 * band)
    )


def compute_symbol(shape: tuple[int, ...], is_smoothed: Array | bool) -> Array:
    """Return the transfer's frequency response at every mode of `shape`."""
    sizes = enumerate(zip(shape, get_coarse_shape(shape), strict=True))
    factors = (
        reshape_along_axis(compute_axis_symbol(n, m, is_smoothed), axis, len(shape)) for axis, (n, m) in sizes
    )
    return jnp.asarray(math.prod(factors))


def fold_modes(x: Array) -> Array:
    """Sum the modes that are aliases of each other on the next level."""
    for axis, (n, m) in enumerate(zip(x.shape, get_coarse_shape(x.shape), strict=True)):
        if m < n:
            positive, negative = jnp.split(x, [m], axis)
            x = positive + jnp.pad(negative, [(2 * m - n if a == axis else 0, 0) for a in range(x.ndim)])
    return x


def unfold_modes(x: Array, shape: tuple[int, ...]) -> Array:
    """Apply the adjoint of `fold_modes`."""
    for axis, (n, m) in enumerate(zip(shape, x.shape, strict=True)):
        if m < n:
            x = join_arrays(x, jax.lax.slice_in_dim(x, 2 * m - n, m, axis=axis), axis)
    return x


def restrict_weights(weight: Array) -> Array:
    """Return `W` on the next level: local means, which approximate the Galerkin product."""
    for axis, (n, m) in enumerate(zip(weight.shape, get_coarse_shape(weight.shape), strict=True)):
        if m < n:
            weight = _average_axis(weight, axis, n, m)
    return weight


def _average_axis(x: Array, axis: int, n: int, m: int) -> Array:
    """Return local means at `m` equally spaced points.

    They are taken in pixels, so gaps stay exactly zero.
    """
    x = jnp.concatenate(
        [jax.lax.slice_in_dim(x, n - 2, n, axis=axis), x, jax.lax.slice_in_dim(x, 0, 2, axis=axis)], axis
    )
    lag = (
        reshape_along_axis(jnp.arange(m) * (2 - n / m), axis, x.ndim) if n % 2 else 0
    )  # of point j behind pixel 2j
    taps = [jax.lax.slice_in_dim(x, j, j + 2 * m - 1, 2, axis) for j in range(5)]
    coefficients = [jnp.maximum(1 - jnp.abs(j - 2 + lag) / 2, 0) + SPLINE_TAIL for j in range(5)]
    mean = sum(coefficient * tap for coefficient, tap in zip(coefficients, taps, strict=True)) / sum(
        coefficients
    )
    return jax.lax.optimization_barrier(mean)
