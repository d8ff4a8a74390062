"""The angular power spectrum of a field on the sphere."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import as_array, is_traced
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import RandomVariable, convert_parameter, get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import Spectrum
from jaxinv.spectra.functions import mark_distributions

INVALID_POWER = Fault(Status.invalid_prior, "cl must be finite and not negative at each ℓ, at ℓ = 0 too.")


class AngularPowerSpectrum(Spectrum):
    """The covariance `Σ (2ℓ + 1) / 4π cl[ℓ] P_ℓ(cos θ)` at the angle `θ`, summed up to the sphere's `lmax`.

    Args:
        cl: A vector from ℓ = 0, a distribution of one, or a function of an array of ℓ. Distributions that a
            `Partial` or a module holds are learnt. It is `C_ℓ` itself, not `ℓ (ℓ + 1) C_ℓ / 2π`.

    Raises:
        ValueError: If `cl` is not a real vector or is negative or, in a field, is shorter than `lmax + 1`.
        TypeError: On evaluation, if the space is not a sphere.
    """

    cl: Any

    def __init__(self, cl: Any) -> None:
        if callable(cl) and not isinstance(cl, RandomVariable):
            self.cl = mark_distributions(cl)
            return
        self.cl = convert_parameter(cl, "cl")
        if (struct := get_parameter_struct(self.cl)).ndim != 1 or jnp.iscomplexobj(struct):
            raise ValueError(
                f"cl must be a real vector from ℓ = 0, got {struct.dtype} of shape {struct.shape}."
            )
        if (
            isinstance(self.cl, Array)
            and not is_traced(self.cl)
            and len(bad := np.flatnonzero(np.asarray(self.cl) < 0))
        ):
            raise ValueError(f"cl is negative at ℓ = {bad[0]}. Clip an estimated spectrum at zero.")

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Raise `TypeError`, since a Cartesian grid has no degrees."""
        raise TypeError(
            "AngularPowerSpectrum needs a HealpixGrid or a LatLonGrid. On a Grid, use PowerSpectrum."
        )

    def compute_angular_power(self, lmax: int) -> Float[Array, " degree"]:
        if callable(self.cl):
            return jnp.broadcast_to(as_array(self.cl(np.arange(lmax + 1.0)), "cl"), lmax + 1)
        if len(self.cl) <= lmax:
            raise ValueError(
                f"cl ends at ℓ = {len(self.cl) - 1}, but lmax is {lmax}. "
                "Pad it with zeros, or pass a smaller lmax."
            )
        return self.cl[: lmax + 1]

    def convert_closures(self, grid: Any) -> Spectrum:
        return AngularPowerSpectrum(self.compute_angular_power(grid.lmax)) if hasattr(grid, "lmax") else self

    def faults(self, grid: Any) -> Faults:
        cl = self.compute_angular_power(grid.lmax)
        return {INVALID_POWER: ~jnp.all((cl >= 0) & (cl < jnp.inf))}
