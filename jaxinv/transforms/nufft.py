"""The Fourier sum of a gridded signal at arbitrary frequencies.

The signal is divided by the transform of a Kaiser-Bessel window, padded to twice its size and
transformed; the window then interpolates between the modes.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Complex, Float, Inexact, Int
from numpy.polynomial import chebyshev

from jaxinv.transforms.circulant import find_fast_length, wrap_kernel
from jaxinv.transforms.stencils import sum_windows

# Bounds the total tap count, `m * 16**ndim`, for which float64 uses the 16-mode window (relative error below
# 1e-11) rather than the 10-mode window (below 3e-8). A chosen limit on cost.
MAX_WIDE_WINDOW_TAPS = 2**19


def compute_nufft(
    signal: Inexact[Array, "*grid"],
    frequencies: Float[Array, "data ndim"],
    rounding: Float[Array, "data ndim"],
    spacing: Sequence[float],
    origin: Sequence[float],
) -> Complex[Array, " data"]:
    """Return `sum_i signal[i] exp(-2πi f·(origin + i spacing))` at `f = frequencies + rounding`."""
    width = _select_window_width(frequencies)
    oversampled_shape = [find_fast_length(max(2 * n, width)) for n in signal.shape]
    corners, weights, phase_cycles = [], [], jnp.zeros(len(frequencies), frequencies.dtype)
    for axis, (n, size) in enumerate(zip(signal.shape, oversampled_shape, strict=True)):
        taper = _compute_window_transform((np.arange(n) - n // 2) / size, width).astype(frequencies.dtype)
        signal *= (1 / taper).reshape(n, *[1] * (signal.ndim - axis - 1))
        frequency_parts = frequencies[:, axis], rounding[:, axis]
        mode, fraction = _multiply_compensated(*frequency_parts, spacing[axis] * size, size)
        corners.append((mode - (width // 2 - 1)) % size)
        weights.append(_evaluate_window(fraction, width))
        phase_cycles += _multiply_compensated(*frequency_parts, origin[axis] + n // 2 * spacing[axis], 1)[1]
    modes = jnp.pad(jnp.fft.fftn(wrap_kernel(signal, oversampled_shape)), (0, width - 1), "wrap")
    return jnp.exp(-2j * jnp.pi * (phase_cycles - jnp.round(phase_cycles))) * sum_windows(
        modes, corners, weights
    )


def _select_window_width(frequencies: Float[Array, "data ndim"]) -> int:
    """Return the window's width in modes. Each mode adds about one digit of accuracy."""
    frequency_count, ndim = frequencies.shape
    if frequencies.dtype == jnp.float32:
        return 8
    return 16 if frequency_count * 16**ndim <= MAX_WIDE_WINDOW_TAPS else 10


def _multiply_compensated(
    high: Float[Array, " data"], low: Float[Array, " data"], factor: float, period: int
) -> tuple[Int[Array, " data"], Float[Array, " data"]]:
    """Return the integer part, modulo `period`, and the fractional part of `(high + low) * factor`.

    The factors are split into 12-bit parts, whose products are exact in float32, so the accuracy of the
    fractional part does not depend on the size of the integer part.
    """
    head = jax.lax.reduce_precision(jax.lax.stop_gradient(high), jnp.finfo(high.dtype).nexp, 11)
    factor_high = _round_to_12_bits(factor)
    factor_middle = _round_to_12_bits(factor - factor_high)
    terms = [x * y for x in (head, high - head) for y in (factor_high, factor_middle)]
    terms = jnp.stack(
        [*terms, high * (factor - factor_high - factor_middle) + jax.lax.stop_gradient(low) * factor]
    )
    integer_parts = jnp.round(terms)
    fraction = jnp.sum(terms - integer_parts, axis=0)
    carry = jnp.floor(fraction)
    integer_part = jnp.sum(jnp.fmod(integer_parts, period).astype(jnp.int32), axis=0) + carry.astype(
        jnp.int32
    )
    return integer_part % period, fraction - carry


def _round_to_12_bits(x: float) -> float:
    """Return `x` rounded to 12 significant bits."""
    mantissa, exponent = math.frexp(x)
    return math.ldexp(round(mantissa * 2**12), exponent - 12)


def _compute_beta(width: int) -> float:
    """Return the Kaiser-Bessel shape parameter for an oversampling factor of 2."""
    return math.pi * math.sqrt((0.75 * width) ** 2 - 0.8)


def _evaluate_window(fraction: Float[Array, " data"], width: int) -> Float[Array, "data width"]:
    """Return the weights of the modes around a frequency that is `fraction` above the central mode."""
    x = 2 * fraction[:, None] - 1
    return functools.reduce(
        lambda y, coefficient: y * x + coefficient, _fit_window_polynomials(width).astype(x.dtype)[::-1]
    )


@functools.cache
def _fit_window_polynomials(width: int) -> Float[np.ndarray, "power width"]:
    """Return polynomials for the window between adjacent modes, which are smooth at its endpoints too."""
    x, beta = chebyshev.chebpts1(width + 3), _compute_beta(width)
    distance = (x[:, None] + 1) / 2 + (width // 2 - 1) - np.arange(width)
    values = scipy.special.i0(beta * np.sqrt(1 - (2 * distance / width) ** 2)) / scipy.special.i0(beta)
    return np.linalg.solve(np.vander(x, increasing=True), values)


def _compute_window_transform(
    cycles_per_mode: Float[np.ndarray, " pixel"], width: int
) -> Float[np.ndarray, " pixel"]:
    """Return the Fourier transform of the Kaiser-Bessel window."""
    beta = _compute_beta(width)
    root = np.sqrt(beta**2 - (np.pi * width * cycles_per_mode) ** 2)
    return width * np.sinh(root) / root / scipy.special.i0(beta)
