"""The Hartley transform: a real Fourier transform that is its own adjoint."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Complex, Float, Inexact, Shaped
from numpy.lib.array_utils import normalize_axis_tuple

from jaxinv.core.arrays import as_array, join_arrays
from jaxinv.core.compilation import jit
from jaxinv.core.sharding import GRID_AXIS, count_devices, map_shards

# A transform of at most this many points is replicated rather than sharded. A chosen threshold: for small
# arrays, communication outweighs the FFT.
MAX_UNSHARDED_SIZE = 1024


def hartley(
    x: Shaped[ArrayLike, "*shape"], axes: int | Sequence[int] | None = None
) -> Inexact[Array, "*shape"]:
    """Return the unnormalised discrete Hartley transform, `Re(fftn(x)) + Im(fftn(x))`.

    Along one axis, `H[k] = sum_j x[j] (cos(2π j k / n) - sin(2π j k / n))`, so `[0, 1, 0, 0]` maps to `[1,
    -1, -1, 1]`. The transform is self-adjoint, and applying it twice multiplies by the number of points.

    Args:
        x: An array of any shape. Real and imaginary parts are transformed separately.
        axes: The axis or axes to transform. Defaults to all.

    Returns:
        An array of the shape of `x`, real unless `x` is complex.

    Raises:
        ValueError: If `axes` has a repeated or out-of-range entry.
    """
    x = as_array(x)
    if jnp.iscomplexobj(x):
        return jax.lax.complex(hartley(x.real, axes), hartley(x.imag, axes))
    axes = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim)
    return _transform_self_adjoint(x, axes) if axes else x


def mirror_frequencies(x: Inexact[Array, "*grid"], axes: Sequence[int]) -> Inexact[Array, "*grid"]:
    """Return `x`, which is in FFT order, at the negated frequencies along `axes`."""
    for axis in axes:
        zero, nonzero = jnp.split(x, [1], axis)
        x = join_arrays(zero, jax.lax.rev(nonzero, (axis,)), axis)
    return x


def compute_fft(x: Inexact[Array, "*grid"]) -> Complex[Array, "*grid"]:
    """Return `fftn(x)`, at half the cost for a real `x`."""
    modes = hartley(x)
    mirrored = mirror_frequencies(modes, range(x.ndim))
    return (modes + mirrored) / 2 + 0.5j * (modes - mirrored)


def convolve_modes(transfer: Complex[Array, "*grid"], modes: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
    """Return the Hartley `modes` after convolution with the real kernel whose `fftn` is `transfer`."""
    return transfer.real * modes + transfer.imag * mirror_frequencies(modes, range(modes.ndim))


@jit(static_argnums=1)
def _transform_self_adjoint(x: Float[Array, "*shape"], axes: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Return `_compute_hartley(x, axes)`, with the same transform as its transpose."""
    # Expressed as a symmetric solve so that autodiff transposes it to the same real FFT, not a complex one.
    size = math.prod(x.shape[axis] for axis in axes)
    return jax.lax.custom_linear_solve(
        lambda y: _compute_hartley(y, axes) / size, x, lambda _, y: _compute_hartley(y, axes), symmetric=True
    )


@jit(static_argnums=1)
def _compute_hartley(x: Float[Array, "*shape"], axes: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Return the Hartley transform of a real `x`, computed with a real FFT."""
    if count_devices(GRID_AXIS) > 1:
        if 1 < len(axes) <= 4 and math.prod(x.shape[axis] for axis in axes) > MAX_UNSHARDED_SIZE:
            return _transform_sharded(x, axes)
        return map_shards(lambda replica: _compute_hartley(replica, axes), GRID_AXIS, jax.P())(x)
    last_axis, n = axes[-1], x.shape[axes[-1]]
    half_spectrum = jnp.fft.rfftn(x, axes=axes[-3:])
    if axes[:-3]:  # XLA transforms three axes at most
        half_spectrum = functools.reduce(lambda y, axis: jnp.fft.fft(y, axis=axis), axes[:-3], half_spectrum)
    real, imaginary = jax.lax.real(half_spectrum), jax.lax.imag(half_spectrum)
    negative_part = jax.lax.slice_in_dim(real - imaginary, 1, (n + 1) // 2, axis=last_axis)
    mirrored_part = mirror_frequencies(jax.lax.rev(negative_part, (last_axis,)), axes[:-1])
    return join_arrays(real + imaginary, mirrored_part, last_axis)


def _transform_sharded(x: Float[Array, "*shape"], axes: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Return the transform sharded along `axes[0]`, with an all-to-all exchange to `axes[1]` and back."""
    (first, second), device_count = axes[:2], count_devices(GRID_AXIS)

    def pad_axis(y: Array, axis: int) -> Array:
        return jnp.pad(y, [(0, (dim == axis) * (-n % device_count)) for dim, n in enumerate(y.shape)])

    def crop_axis(y: Array, axis: int) -> Array:
        return jax.lax.slice_in_dim(y, 0, x.shape[axis], axis=axis)

    def transform_shard(shard: Array) -> Array:
        y = jax.lax.all_to_all(
            pad_axis(jnp.fft.fftn(shard, axes=axes[1:]), second), GRID_AXIS, second, first, tiled=True
        )
        y = jnp.fft.fft(crop_axis(y, first), axis=first)
        return crop_axis(
            jax.lax.all_to_all(pad_axis(y.real + y.imag, first), GRID_AXIS, first, second, tiled=True), second
        )

    return crop_axis(
        map_shards(transform_shard, GRID_AXIS, jax.P(*[None] * first, GRID_AXIS))(pad_axis(x, first)), first
    )
