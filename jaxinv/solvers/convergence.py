"""The faults that a solver's report implies."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.faults import Fault, Faults, has_fault, mask_faults, merge_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.linalg.refinement import SolveReport
from jaxinv.problem.checks import NOT_FINITE
from jaxinv.solvers.base import StoppingCriteria
from jaxinv.solvers.settings import Settings

# Gives 1e-6 at the default tol, which is below the error of finite differences.
DERIVATIVE_RTOL_PER_TOL = 1e-4


def check_convergence(
    report: SolveReport, unknown_count: int, is_relative: bool, settings: Settings
) -> Faults:
    """Return the faults of the solves in `report`, which may be a batch.

    `is_relative` says that their target was relative to the solution, and not in posterior σ.
    """
    is_float32 = report.error.dtype == jnp.float32
    # Rounding errors spread over the modes, so on a large grid a larger total keeps each pixel within 0.1 σ.
    absolute_limit = np.clip(0.02 * unknown_count**0.25, 0.1, 0.5) * is_float32
    limit = 0.01 * report.size if is_relative else absolute_limit
    remedy = 'Enable float64 with jax.config.update("jax_enable_x64", True)' if is_float32 else "Raise tol"
    stalled = Fault(
        Status.insufficient_precision,
        "The solver did not converge: rounding errors exceed the posterior's error bars. "
        f"{remedy}, or raise the noise level.",
    )
    suffix = f" If it is finite, the problem is beyond float32. {remedy}." if is_float32 else ""
    if settings.preconditioner is not None:
        suffix += " Check too that the preconditioner is linear, symmetric and positive definite."
    unfinished = Fault(
        Status.max_steps_reached,
        "The solver did not converge within max_steps. Raise max_steps or tol"
        + (", or enable float64." if is_float32 else "."),
    )
    return merge_faults(
        {
            Fault(Status.not_finite, NOT_FINITE + suffix): jnp.any(~jnp.isfinite(report.error)),
            stalled: jnp.any(report.stalled & ~(report.error <= limit)),
            unfinished: jnp.any(~report.converged & ~report.stalled),
        }
    )


def make_derivative_criteria(settings: Settings, rhs: Float[Array, " latent"]) -> StoppingCriteria:
    """Return the criteria for a tangent or a cotangent, which has no error bar to compare with."""
    rtol = jnp.maximum(settings.tol * DERIVATIVE_RTOL_PER_TOL, 100 * jnp.finfo(rhs.dtype).eps)
    return StoppingCriteria.from_rtol(rtol, settings.max_steps)


def check_derivative(x: Array, report: SolveReport, rhs: Array, settings: Settings) -> Array:
    """Return the solution `x` of a derivative's solve.

    If that failed, raise, or without `throw` return NaN.
    """
    # NaN in a cotangent gives NaN and no error, as it does everywhere in JAX.
    faults = mask_faults(check_convergence(report, rhs.size, True, settings), jnp.isfinite(rhs).all())
    return raise_on_fault(x, faults) if settings.throw else jnp.where(has_fault(faults), jnp.nan, x)
