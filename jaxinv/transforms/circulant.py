"""Convolutions as products of FFTs."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import scipy.fft
from jaxtyping import Array, Complex, Float, Inexact

from jaxinv.core.arrays import as_array


def find_fast_length(min_length: int) -> int:
    """Return the smallest length of at least `min_length` whose only prime factors are 2, 3 and 5."""
    return scipy.fft.next_fast_len(min_length, real=True) or min_length


def wrap_kernel(kernel: Inexact[Array, "*kernel"], shape: Sequence[int]) -> Inexact[Array, "*grid"]:
    """Return `kernel` on a periodic grid of `shape`, with index `size // 2` at 0 and overlaps summed."""
    for axis, (size, period) in enumerate(zip(kernel.shape, shape, strict=True)):
        widths = [(0, -size % period if dim == axis else 0) for dim in range(kernel.ndim)]
        periods = jnp.pad(kernel, widths).reshape(*kernel.shape[:axis], -1, period, *kernel.shape[axis + 1 :])
        kernel = jnp.roll(periods.sum(axis), -(size // 2), axis)
    return kernel


def build_toeplitz(
    half_kernel: Complex[Array, "*lag"], shape: tuple[int, ...]
) -> Callable[[Inexact[Array, "*grid"]], Inexact[Array, "*grid"]]:
    """Return the map `s -> sum_j K[i - j] s[j]` for `K[-d] = conj(K[d])`, evaluated on a doubled grid.

    For a real `s` the map returns the real part, using real FFTs.

    Args:
        half_kernel: `K` at the lags `0 <= d < n` along the first axis and `-n < d < n` along the others.
        shape: The signal's shape `n`.
    """
    # K is the sum of this half and its mirror image, which share the plane d = 0.
    half_kernel = jnp.concatenate([jnp.zeros_like(half_kernel[1:]), half_kernel[:1], 2 * half_kernel[1:]])
    half_kernel = wrap_kernel(half_kernel, [find_fast_length(2 * n - 1) for n in shape])
    return jax.tree_util.Partial(
        _apply_toeplitz, jnp.fft.fftn(half_kernel).real, jnp.fft.rfftn(half_kernel.real).real
    )


def _apply_toeplitz(
    spectrum: Float[Array, "*doubled"], real_spectrum: Float[Array, "*half"], signal: Inexact[Array, "*grid"]
) -> Inexact[Array, "*grid"]:
    """Return the zero-padded convolution of `signal` with the kernel whose `fftn` is `spectrum`."""
    signal, doubled_shape = as_array(signal), spectrum.shape
    if jnp.iscomplexobj(signal):
        result = jnp.fft.ifftn(spectrum * jnp.fft.fftn(signal, doubled_shape))
    else:
        result = jnp.fft.irfftn(real_spectrum * jnp.fft.rfftn(signal, doubled_shape), doubled_shape)
    return jax.lax.slice(result, (0,) * signal.ndim, signal.shape)
