"""The periodic kernel on a line."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import convert_parameter
from jaxinv.core.status import Status
from jaxinv.spaces.base import Space
from jaxinv.spectra.base import CovarianceFunction
from jaxinv.spectra.lag_spectrum import LagSpectrum


class Periodic(LagSpectrum):
    """The correlation `exp(-2 sin²(π r / period) / length²)` at the distance `r` on a line.

    Multiply it by a `Matern` for another variance, and for cycles that change slowly. Each argument may be a
    distribution, which `fit` or `optimize_kl` learns.

    Args:
        period: A positive scalar, in the unit of the coordinates.
        length: A positive scalar with no unit. A smaller one allows more detail within a period.

    Raises:
        ValueError: On evaluation, if an argument is not a scalar or the space is not a line.
        InferenceError: In an estimator or `sample`, if an argument is not positive.
    """

    period: Float[Array, ""]
    length: Float[Array, ""]

    def __init__(self, period: Any, length: Any) -> None:
        with jax.ensure_compile_time_eval():  # as for `Matern`
            self.period = convert_parameter(period, "Periodic's period")
            self.length = convert_parameter(length, "Periodic's length")

    def build_covariance(self, space: Space) -> CovarianceFunction:
        if len(space.coordinate_axes) != 1 or self.period.shape or self.length.shape:
            raise ValueError(
                f"Periodic takes scalars and one coordinate, got shapes {self.period.shape} and "
                f"{self.length.shape}, and {len(space.coordinate_axes)} coordinates. For cycles along one of "
                "several axes, use it in a factor of a ProductField."
            )
        return jax.tree_util.Partial(_compute_correlation, self.period, self.length)

    def faults(self, grid: Space) -> Faults:
        is_valid = (self.period > 0) & (self.length > 0)
        return {Fault(Status.invalid_prior, "Periodic's period and length must be positive."): ~is_valid}


def _compute_correlation(period: Array, length: Array, offsets: Array) -> Array:
    return jnp.exp(-2 * (jnp.sin(jnp.pi * offsets[..., 0] / period) / length) ** 2)
