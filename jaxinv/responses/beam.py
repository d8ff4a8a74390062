"""A Gaussian beam on the sphere."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import convert_parameter, get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import convert_grid_signal
from jaxinv.spaces.sphere import Sphere
from jaxinv.tracing.adjoints import build_adjoint
from jaxinv.transforms.spherical import load_synthesis

REFINEMENT_COUNT = 3  # of the quadrature that finds a map's harmonics, as in HEALPix


class Beam(Response):
    """Smoothing by a Gaussian beam: each harmonic is multiplied by `exp(-ℓ (ℓ + 1) fwhm² / (16 log 2))`.

    Applied first to a field of harmonics, under one likelihood, the linear estimators use its exact
    coefficients. Otherwise they come from quadrature over the pixels.

    Args:
        space: The `HealpixGrid` or `LatLonGrid` of the signal and the result.
        fwhm: The full width at half maximum, in radians, or a distribution to learn it.

    Raises:
        TypeError: If `space` is not a sphere.
        ValueError: If `fwhm` is not a scalar or, in a call, the signal has another shape than `space`.
    """

    space: Sphere = eqx.field(static=True)
    fwhm: Float[Array, ""]

    def __init__(self, space: Sphere, fwhm: Any) -> None:
        if not isinstance(space, Sphere):
            raise TypeError(
                f"Beam needs a HealpixGrid or a LatLonGrid, got {type(space).__name__}. "
                "On a Grid, use Convolution."
            )
        self.space, self.fwhm = space, convert_parameter(fwhm, "Beam's fwhm")
        if shape := get_parameter_struct(self.fwhm).shape:
            raise ValueError(f"Beam's fwhm must be a scalar, got shape {shape}.")

    def __call__(self, signal: Inexact[Array, "*pixel"]) -> Inexact[Array, "*pixel"]:
        """Return the smoothed `signal`."""
        signal = convert_grid_signal("Beam", self.space, signal)  # pyright: ignore
        if jnp.iscomplexobj(signal):
            return jax.lax.complex(_smooth_map(self, signal.real), _smooth_map(self, signal.imag))
        return _smooth_map(self, signal)

    def compute_gains(self, lmax: int) -> Float[Array, " degree"]:
        """Return the factor on each degree up to `lmax`."""
        degrees = np.arange(lmax + 1.0)
        return jnp.exp(-degrees * (degrees + 1) * self.fwhm**2 / (16 * math.log(2)))

    def faults(self) -> Faults:
        message = "Beam's fwhm must be from 0 to π radians. Convert degrees with np.deg2rad."
        return {Fault(Status.invalid_response, message): ~((self.fwhm >= 0) & (self.fwhm <= np.pi))}


def repeat_over_orders(values: Float[Array, " degree"]) -> Float[Array, " coefficient"]:
    """Return the value of each degree for each of its coefficients."""
    return values[jnp.sqrt(jnp.arange(len(values) ** 2) + 0.5).astype(jnp.int32)]


@jit
def _smooth_map(beam: Beam, signal: Float[Array, "*pixel"]) -> Float[Array, "*pixel"]:
    lmax = min(beam.space.lmax, beam.space.resolved_degree)
    synthesise, coefficients = load_synthesis(beam.space, lmax), jnp.zeros((lmax + 1) ** 2)
    areas, apply_adjoint = as_array(beam.space.areas), build_adjoint(synthesise, coefficients)

    coefficients = apply_adjoint(areas * signal.ravel())
    for _ in range(REFINEMENT_COUNT):
        coefficients += apply_adjoint(areas * (signal.ravel() - synthesise(coefficients)))
    return synthesise(repeat_over_orders(beam.compute_gains(lmax)) * coefficients).reshape(signal.shape)
