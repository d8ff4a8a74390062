"""Convolution with a point-spread function."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import convert_parameter, get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.transforms.circulant import find_fast_length, wrap_kernel
from jaxinv.transforms.hartley import compute_fft

# Bounds the PSF size that is applied as a sum of shifted signals rather than by FFT. A chosen limit that
# includes 3 x 3; each tap adds one term to the compiled program.
MAX_DIRECT_TAPS = 9

type Mode = Literal["wrap", "same", "valid"]


class Convolution(Response):
    """Convolution with a point-spread function: `d[i] = sum_k psf[k] s[i - k + size // 2]`.

    The convention is that of `scipy.ndimage.convolve`, where `size` is the shape of `psf`.

    Args:
        psf: A real or complex array with as many axes as the signal, or a distribution to learn it. It is not
            normalised.
        mode: `"wrap"` for a periodic signal, or `"same"` for zeros outside it; both keep the signal's shape.
            `"valid"` gives only the `n - size + 1` data along each axis that do not depend on the boundary.

    Raises:
        ValueError: If `mode` is unknown, or `psf` is a scalar or empty. In a call, if the signal has another
            rank or, in mode `"valid"`, is smaller than `psf`.
    """

    psf: Inexact[Array, "*psf"]
    mode: Mode = eqx.field(static=True)

    def __init__(self, psf: Any, mode: Mode) -> None:
        if mode not in ("wrap", "same", "valid"):
            raise ValueError(f'mode must be "wrap", "same" or "valid", got {mode!r}.')
        self.psf, self.mode = convert_parameter(psf, "psf"), mode
        shape = get_parameter_struct(self.psf).shape
        if not shape or 0 in shape:
            raise ValueError(f"psf must have at least one axis and no empty axis, got shape {shape}.")

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*data"]:
        """Return the convolution of `signal` with `psf`."""
        signal = as_array(signal, "signal")
        self._check_signal_shape(signal.shape)
        return (_convolve_directly if self.psf.size <= MAX_DIRECT_TAPS else _convolve_by_fft)(self, signal)

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        if target is None or self.mode == "valid":
            return super().align_labels(target)
        return self, dataclasses.replace(target, unit=None)

    def faults(self) -> Faults:
        return {
            Fault(
                Status.invalid_response,
                "Convolution's psf contains NaN or infinity. Set those pixels to zero.",
            ): ~jnp.isfinite(self.psf).all()
        }

    def transfer(self, shape: tuple[int, ...]) -> Complex[Array, "*grid"] | None:
        """Return the `fftn` of `psf` on a periodic grid of `shape` in mode `"wrap"`, and otherwise None."""
        self._check_signal_shape(shape)
        return compute_fft(wrap_kernel(self.psf, shape)) if self.mode == "wrap" else None

    def _check_signal_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` unless `psf` is compatible with a signal of `shape`."""
        mismatch = f"Convolution has a psf of shape {self.psf.shape} but a signal of shape {shape}."
        if len(shape) != self.psf.ndim:
            raise ValueError(f"{mismatch} Give the psf a length of 1 along axes that it does not blur.")
        if self.mode == "valid" and np.greater(self.psf.shape, shape).any():
            raise ValueError(f'{mismatch} In mode "valid" the psf must fit inside the signal.')


@jit
def _convolve_directly(response: Convolution, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*data"]:
    """Return the convolution as a weighted sum of shifted signals."""
    psf_shape = response.psf.shape
    if response.mode != "valid":
        widths = [((size - 1) // 2, size // 2) for size in psf_shape]
        signal = jnp.pad(signal, widths, "wrap" if response.mode == "wrap" else "constant")
    shape = np.subtract(signal.shape, psf_shape) + 1
    flipped = jnp.flip(response.psf)
    terms = [
        flipped[offset] * jax.lax.slice(signal, offset, (shape + offset).tolist())
        for offset in np.ndindex(psf_shape)
    ]
    return sum(terms[1:], terms[0])


@jit
def _convolve_by_fft(response: Convolution, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*data"]:
    """Return the convolution as a cropped product of FFTs."""
    shape, psf_shape = np.array(signal.shape), np.array(response.psf.shape)
    start, stop, period = 0 * shape, shape, signal.shape
    if response.mode == "same":
        period = tuple(map(find_fast_length, (shape + psf_shape // 2).tolist()))
    if response.mode == "valid":  # Wrap-around affects only the margin that is cropped.
        start = (psf_shape - 1) // 2
        stop = shape - psf_shape // 2
        period = tuple(map(find_fast_length, signal.shape))
    kernel = wrap_kernel(response.psf, period)
    if jnp.iscomplexobj(signal) or jnp.iscomplexobj(kernel):
        result = jnp.fft.ifftn(jnp.fft.fftn(kernel) * jnp.fft.fftn(signal, period))
    else:
        result = jnp.fft.irfftn(jnp.fft.rfftn(kernel) * jnp.fft.rfftn(signal, period), period)
    return jax.lax.slice(result, start.tolist(), stop.tolist())
