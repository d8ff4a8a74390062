"""Ridge regression: least squares with a penalty on the signal's norm."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import (
    PyTree,
    as_array,
    count_reals,
    flatten,
    infer_shapes,
    is_traced,
    make_zeros,
    safe_sqrt,
)
from jaxinv.core.containers.values import as_numpy
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.info import Info, prepend_faults
from jaxinv.core.status import Status
from jaxinv.inference.least_squares.estimator import least_squares
from jaxinv.inference.wiener import wiener_filter
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.problem.flat_prior import FlatPrior, as_domain
from jaxinv.solvers.least_squares.base import RANK_DEFICIENT
from jaxinv.solvers.settings import Method

UNDERDETERMINED = Fault(
    Status.rank_deficient, f"With fewer data than unknowns, strength must be positive. {RANK_DEFICIENT}"
)


class RidgeEstimate(eqx.Module):
    """The penalised signal. It is biased, so it has no error bars; `wiener_filter` gives them from a prior.

    Attributes:
        mean: The estimate, with the shape of `domain`.
        info: The solver's route, steps and error; `info.status` holds the cause of a failure.
    """

    mean: PyTree
    info: Info


class RidgePenalty(Likelihood):
    """Zero-valued pseudo-data of precision `strength`, which unlike a `std` is differentiable at zero."""

    strength: Float[Array, ""]
    has_full_rank: bool = eqx.field(static=True, default=False)
    """Whether `strength` is known to be positive, so that no rank check need be compiled."""

    def log_prob(self, signal: Float[Array, " unknown"], /) -> Float[Array, ""]:
        return -jnp.sum(self.strength * signal * signal) / 2

    def approximate_gaussian(
        self, prediction: Float[Array, " unknown"], /
    ) -> tuple[Noise, Float[Array, " unknown"]]:
        return DiagonalNoise(jnp.broadcast_to(safe_sqrt(self.strength), prediction.shape)), -prediction

    @property
    def is_gaussian(self) -> bool:
        return True

    def faults(self, prediction: Array, /) -> Faults:
        return {
            Fault(Status.invalid_prior, "strength must be finite and not negative."): ~(
                (self.strength >= 0) & (self.strength < jnp.inf)
            )
        }

    def convert_closures(self, signal: PyTree, /) -> Likelihood:
        return self


def ridge(
    likelihood: Likelihood,
    domain: Any,
    strength: Any,
    *,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> RidgeEstimate:
    """Find the `s` that minimises `norm((d - R s) / std)² + strength * norm(s)²`.

    This is the Wiener mean under the prior `Normal(0, 1 / sqrt(strength))`. As in that prior, a complex
    number counts as two real numbers of half its variance.

    Args:
        likelihood: The data `d`, noise `std` and response `R`. It must be Gaussian with linear responses.
        domain: The signal's shape, or for a complex or dict signal a pytree of `jax.ShapeDtypeStruct`.
        strength: A non-negative scalar, in the signal's units to the power -2. Zero gives least squares.
        tol: The error allowed in the mean, in posterior standard deviations; 0.01 by default.
        method: `"auto"` (the default), `"dense"`, `"cg"`, or a `CG` with a preconditioner.
        max_steps: The maximum number of steps of each CG solve. The default, None, is 5,000.
        throw: If True, the default, a failure raises an error. If False, it clears `.info.converged` and
            leaves the cause in `.info.status`.

    Returns:
        A `RidgeEstimate`, whose `mean` has the shape of `domain`.

    Raises:
        TypeError: If `domain` is not a shape or a pytree of shapes.
        ValueError: If `likelihood` is not Gaussian, `strength` is not a real scalar, or an option or a shape
            is invalid.
        InferenceError: If `throw` is True and `strength` is negative or not finite, another value is invalid,
            the problem is rank-deficient or nonlinear, or the solve does not reach `tol`.
    """
    shapes, sensors = as_domain(domain), as_sensors(likelihood)
    if not sensors.is_gaussian:
        raise ValueError(
            "ridge needs a Gaussian likelihood. For others, use optimize_kl with a Normal prior."
        )
    value = as_array(strength, "strength")
    if value.shape or jnp.iscomplexobj(value):
        raise ValueError(
            f"strength must be one real number, not {value.dtype} of shape {value.shape}. "
            "For a strength per unknown, use wiener_filter with Normal(0, 1 / sqrt(strength))."
        )
    options: dict[str, Any] = {"tol": tol, "method": method, "max_steps": max_steps, "throw": throw}
    # With at least as many data as unknowns, the normal equations are the smaller system, and the penalty is
    # one more sensor. Otherwise the Wiener filter can solve in data space.
    if count_reals(infer_shapes(sensors.convert_closures(shapes).predict, shapes)) >= count_reals(shapes):
        penalty = RidgePenalty(value, not is_traced(strength) and bool(as_numpy(strength) > 0))
        estimate = least_squares(penalty.amend(flatten) + sensors, shapes, **options)
        return RidgeEstimate(estimate.mean, dataclasses.replace(estimate.info, std_error_source=None))
    faults = merge_faults(RidgePenalty(value).faults(value), {UNDERDETERMINED: value == 0})
    std = 1 / jnp.sqrt(raise_on_fault(value, faults, throw))
    prior = FlatPrior(make_zeros(shapes)).map(lambda xi: jax.tree.map(lambda x: std * x, xi))
    posterior = wiener_filter(prior, sensors, **options)
    return RidgeEstimate(
        posterior.mean, posterior.convergence if throw else prepend_faults(faults, posterior.convergence)
    )
