"""Solves with the true Jacobians of the variational equations, preconditioned by the Fisher metric."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.faults import Fault, mask_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.linalg.cg import Operator
from jaxinv.linalg.conjugate_directions import solve_nonsymmetric
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import RightHandSide, StoppingCriteria
from jaxinv.solvers.selection import invert_for_newton
from jaxinv.solvers.settings import DEFAULT_MAX_STEPS, Settings

FORCING_TERM = 0.3  # the relative error of each inexact solve with the metric
RTOL_PER_TOL = 0.01  # of a solve with a true Jacobian: 1e-3 at the default tol of `optimize_kl`
MAX_JACOBIAN_STEPS = 500  # a chosen limit
SINGULAR_JACOBIAN = Fault(
    Status.max_steps_reached,
    "The solve with the Jacobian of the fixed point did not converge, so that point is not isolated or not "
    "reached. Lower tol, raise n_samples, or give a better position.",
)


def approximate_metric_inverse(system: LinearSystem, settings: Settings) -> Operator:
    """Return an inexact solve with the metric `A` of `system`. It has no derivative."""
    system, settings = jax.lax.stop_gradient((system, settings))
    solver = invert_for_newton(system, settings).solver.specialise_for_newton()[0]
    criteria = StoppingCriteria.from_rtol(FORCING_TERM, DEFAULT_MAX_STEPS)
    return lambda residual: solver.solve(system, RightHandSide(residual), criteria).x


def solve_jacobian(
    apply: Callable[[Array], Array], b: Array, precondition: Operator, settings: Settings
) -> Array:
    """Solve `apply(x) = b` differentiably. A failure raises or, without `throw`, gives NaN."""
    rtol = jnp.clip(settings.tol * RTOL_PER_TOL, jnp.finfo(b.dtype).eps ** 0.5, RTOL_PER_TOL)

    def solve(apply: Operator, b: Array) -> Array:
        x, report = solve_nonsymmetric(apply, b, precondition, rtol, MAX_JACOBIAN_STEPS)
        # NaN in a cotangent gives NaN and no error, as it does everywhere in JAX.
        faults = mask_faults({SINGULAR_JACOBIAN: ~report.converged}, jnp.isfinite(b).all())
        return raise_on_fault(jnp.where(report.converged, x, jnp.nan), faults, settings.throw)

    return jax.lax.custom_linear_solve(apply, b, solve, solve)
