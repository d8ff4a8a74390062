"""Fourier modes of a signal: interferometers and magnetic resonance."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, strip_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import convert_grid_signal, convert_vectors, convert_weight, describe_nonfinite
from jaxinv.responses.row_labels import align_rows, get_row_labels
from jaxinv.spaces.grid import Grid
from jaxinv.transforms.circulant import build_toeplitz
from jaxinv.transforms.nufft import compute_nufft

_FREQUENCIES_NAME = "Fourier's frequencies"


class Fourier(Response):
    """The non-uniform Fourier transform: `d[j] = sum_x s(x) exp(-2πi f[j]·x)`.

    The pixel positions `x` include the grid's origin, and there is no volume factor. The data are complex, of
    shape `(m,)`.

    Args:
        grid: The grid of the signal.
        frequencies: `(m, ndim)`, or `(m,)` in one dimension, in cycles per unit length. They may lie on or
            off the FFT lattice, and beyond the Nyquist frequency.

    Raises:
        ValueError: If `frequencies` is complex, not finite or of the wrong shape. In a call, if the signal
            does not have the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    frequencies: Float[Array, "data ndim"]
    rounding: Float[Array, "data ndim"]
    """The error of rounding `frequencies` to float32, which would shift the phase over many cycles."""
    labels: Labels | None

    def __init__(self, grid: Grid, frequencies: Any) -> None:
        exact = convert_vectors(_FREQUENCIES_NAME, grid, frequencies)
        self.grid, self.frequencies = grid, as_array(exact)
        self.labels = get_row_labels(_FREQUENCIES_NAME, frequencies)
        is_concrete = isinstance(exact, np.ndarray)
        self.rounding = as_array(
            exact - exact.astype(self.frequencies.dtype) if is_concrete else jnp.zeros_like(exact)
        )

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Complex[Array, " data"]:
        """Return the Fourier sum of `signal` at each frequency."""
        return _apply_fourier(strip_labels(self), convert_grid_signal("Fourier", self.grid, signal))

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        return align_rows(self, ("frequencies", "rounding"), target), self.grid.get_labels()

    def faults(self) -> Faults:
        return {
            Fault(Status.invalid_response, describe_nonfinite(_FREQUENCIES_NAME)): ~jnp.isfinite(
                self.frequencies
            ).all()
        }

    def normal(
        self, weight: Float[Array, " data"]
    ) -> Callable[[Inexact[Array, "*grid"]], Inexact[Array, "*grid"]]:
        """Return `s -> R^H (weight * R s)` as a convolution, whose cost does not depend on `m`.

        Args:
            weight: Real weights of shape `(m,)`.

        Returns:
            The convolution with the kernel `K(dx) = sum_j weight[j] exp(2πi f[j]·dx)`.

        Raises:
            ValueError: If `weight` does not have shape `(m,)`.
        """
        return _build_normal_operator(self, convert_weight("Fourier", self.frequencies.shape[:1], weight))


@jit
def _apply_fourier(response: Fourier, signal: Inexact[Array, "*grid"]) -> Complex[Array, " data"]:
    """Return the NUFFT of a validated `signal`."""
    return compute_nufft(
        signal, response.frequencies, response.rounding, response.grid.spacing, response.grid.origin
    )


@jit
def _build_normal_operator(response: Fourier, weight: Float[Array, " data"]) -> Callable[[Array], Array]:
    """Return the Toeplitz operator whose kernel is the adjoint NUFFT of `weight`."""
    grid = response.grid
    min_lags = np.array([0, *(1 - n for n in grid.shape[1:])])
    origin = (min_lags * grid.spacing).tolist()
    kernel_struct = jax.ShapeDtypeStruct((grid.shape - min_lags).tolist(), jnp.result_type(weight, 1j))
    transpose = jax.linear_transpose(
        lambda x: compute_nufft(x, response.frequencies, response.rounding, grid.spacing, origin),
        kernel_struct,
    )
    return build_toeplitz(transpose(weight.astype(kernel_struct.dtype))[0].conj(), grid.shape)
