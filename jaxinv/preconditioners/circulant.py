"""The periodic convolution that is nearest to a symmetric operator on an image."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale, reshape_along_axis
from jaxinv.linalg.cg import Operator

SYMBOL_FLOOR = 1e-6  # of a symbol, over its mean, which keeps a sum of two invertible


def estimate_symbol(apply: Operator, diagonal: Float[Array, "*grid"]) -> Float[Array, "*frequency"]:
    """Return the `rfftn` of the kernel of `apply` at a central pixel with a large `diagonal`."""
    shape, ndim = diagonal.shape, diagonal.ndim
    window = math.prod(
        reshape_along_axis(jnp.hanning(n + 2)[1:-1], axis, ndim) for axis, n in enumerate(shape)
    )
    index = jnp.argmax(diagonal * window)
    response = apply((jnp.arange(diagonal.size) == index).astype(diagonal.dtype))
    kernel = jnp.roll(response.reshape(shape), -jnp.stack(jnp.unravel_index(index, shape)), range(ndim))
    # Chan's triangular weights keep the symbol positive, and smooth where the kernel is cut off.
    taper = math.prod(
        reshape_along_axis(1 - 2 * jnp.abs(jnp.fft.fftfreq(n)), axis, ndim) for axis, n in enumerate(shape)
    )
    symbol = jnp.abs(jnp.fft.rfftn(kernel * taper)) * (diagonal.mean() / compute_scale(response[index]))
    return symbol + SYMBOL_FLOOR * symbol.mean()


def divide_by_symbol(
    x: Float[Array, " size"], symbol: Array, shape: tuple[int, ...]
) -> Float[Array, " size"]:
    """Apply the inverse of the convolution with this `symbol` to a flat image."""
    return jnp.fft.irfftn(jnp.fft.rfftn(x.reshape(shape)) / symbol, shape).ravel()
