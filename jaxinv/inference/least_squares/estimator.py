"""Least squares: the maximum-likelihood signal, with no prior."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import PyTree, count_reals, flatten, get_shape_tuples, make_zeros, unflatten
from jaxinv.core.compilation import allow_promotion, jit, match_precision
from jaxinv.core.containers.labels import Labels
from jaxinv.core.faults import (
    Fault,
    Faults,
    has_fault,
    mask_faults,
    merge_faults,
    propagate_failure,
    raise_on_fault,
)
from jaxinv.core.info import Info
from jaxinv.core.status import Status
from jaxinv.inference.least_squares.levenberg_marquardt import run_levenberg_marquardt
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.linalg.complex_matrices import as_complex
from jaxinv.linalg.dense import check_dense_size
from jaxinv.problem.checks import NONLINEAR, check_solution, find_input_faults
from jaxinv.problem.flat_prior import FlatPrior, as_domain, compute_flat_energy, recentre_problem
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import convert_signal
from jaxinv.solvers.base import RightHandSide, Solution, StoppingCriteria
from jaxinv.solvers.convergence import check_convergence
from jaxinv.solvers.least_squares.base import LeastSquaresSolver
from jaxinv.solvers.least_squares.rounding import find_rounding_faults
from jaxinv.solvers.selection import select_flat_solver
from jaxinv.solvers.settings import Method, Settings
from jaxinv.tracing.adjoints import linearise
from jaxinv.tracing.checks import WRONG_ADJOINT

NONLINEAR_RESPONSE = Fault(
    Status.nonlinear_model,
    "The response is not linear in the signal. "
    "Pass a starting point as least_squares(..., position=) for nonlinear least squares.",
)
MAX_STEPS_REACHED = Fault(
    Status.max_steps_reached,
    "Nonlinear least squares did not converge to a minimum within max_steps. "
    "Start from a better position, or raise max_steps or tol.",
)
NO_MINIMUM = Fault(
    Status.no_optimum,
    "Nonlinear least squares did not converge to a minimum. "
    "Start from a better position, raise max_steps or tol, or enable float64 if it is off.",
)


class LeastSquaresEstimate(eqx.Module):
    """The least-squares signal. Its covariance `(R^H N^-1 R)^-1` is computed only on request.

    Attributes:
        mean: The estimate, with the shape of `domain`.
        info: The solver's route, steps and error; `info.status` holds the cause of a failure.
        problem: Internal: the problem, centred at the point where the response is linearised.
        settings: Internal: the solver options.
        labels: The labels of the signal's axes if the data or a design matrix had any, otherwise None.
    """

    mean: PyTree
    info: Info
    problem: Problem
    settings: Settings
    labels: Labels | None

    @property
    def std(self) -> PyTree:
        """`sqrt(E|error|²)`, with the signal's shape and the relative error `info.std_error`."""
        return self._compute(_compute_std)

    @property
    def cov(self) -> Inexact[Array, "entry entry"]:
        """`E[error error^H]`, of shape `(n, n)` for the `n` entries of the flattened signal.

        The entries of a dict signal are in the order of their sorted keys.

        Raises:
            ValueError: If the matrix is too large. `std` and `apply_cov` are matrix-free.
        """
        size = count_reals(self.problem.prior.domain)
        check_dense_size("The covariance", "Use .std or .apply_cov(v), which are matrix-free.", (size, size))
        return self._compute(_compute_cov)

    def apply_cov(self, v: PyTree) -> PyTree:
        """Multiply a vector by the covariance.

        Args:
            v: An array or pytree with the signal's shape.

        Returns:
            `(R^H N^-1 R)^-1 v`, with the signal's shape.

        Raises:
            ValueError: If `v` has another shape than the signal, or is complex while the signal is real.
        """
        with match_precision(self.info.error):
            return self._compute(_apply_cov, _convert_signal(v, self.problem.prior.domain, "v", self.labels))

    def _compute(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        with match_precision(self.info.error):
            return propagate_failure(function(self.problem, self.settings, *arguments), self.info.error)


def least_squares(
    likelihood: Likelihood,
    domain: Any,
    *,
    position: PyTree = None,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> LeastSquaresEstimate:
    """Find the `s` that minimises `(d - R s)^H N^-1 (d - R s)`, with the covariance `(R^H N^-1 R)^-1`.

    The noise level is taken as given: the covariance is not rescaled by the residuals.

    Args:
        likelihood: The data `d`, noise `N` and response `R`. Without `position`, it must be Gaussian with
            linear responses.
        domain: The signal's shape, or for a complex or dict signal a pytree of `jax.ShapeDtypeStruct`.
        position: The starting signal of Levenberg–Marquardt, for a nonlinear response or a non-Gaussian
            likelihood. The descent continues from a maximum or a saddle to a local minimum, and the
            covariance is that of the linearisation there. The default, None, solves a linear problem.
        tol: The error allowed in the mean, in standard deviations of any entry or linear summary; 0.01 by
            default.
        method: `"auto"` (the default), `"dense"` for a QR factorisation, `"cg"` for a matrix-free solve, or a
            `CG` with a preconditioner.
        max_steps: The maximum number of steps of each CG solve and of the descent. The default, None, is
            5,000.
        throw: If True, the default, a failure raises an error. If False, it clears `.info.converged` and
            leaves the cause in `.info.status`.

    Returns:
        A `LeastSquaresEstimate`, whose `mean` and `std` have the shape of `domain`.

    Raises:
        TypeError: If `domain` is not a shape or a pytree of shapes.
        ValueError: If an option or a shape is invalid, a dense matrix would be too large, or `likelihood` is
            not Gaussian and `position` is None.
        InferenceError: If `throw` is True and a value is invalid, the problem is rank-deficient, the response
            is nonlinear and `position` is None, or the solve does not reach `tol`.
    """
    shapes = as_domain(domain)
    settings = Settings(tol, max_steps, method, throw, lambda: shapes)
    is_linear, labels = position is None, as_sensors(likelihood).get_signal_labels()
    if is_linear and not as_sensors(likelihood).is_gaussian:
        raise ValueError(
            "likelihood is not Gaussian and position is None. Pass a starting point as position=."
        )
    problem = Problem.build(
        FlatPrior(make_zeros(shapes) if is_linear else _convert_signal(position, shapes, "position", labels)),
        likelihood,
    )
    result, faults = _compute_estimate(problem, settings, is_linear)
    mean, info = raise_on_fault(result, faults, throw)
    return LeastSquaresEstimate(
        mean,
        info,
        problem if is_linear else Problem(FlatPrior(mean), problem.likelihood, None),
        settings,
        labels,
    )


def _convert_signal(signal: PyTree, domain: PyTree, name: str, labels: Labels | None) -> PyTree:
    signal = convert_signal(signal, name, labels)
    if get_shape_tuples(signal) != get_shape_tuples(domain):
        raise ValueError(
            f"{name} has shape {get_shape_tuples(signal)}, but domain has shape "
            f"{get_shape_tuples(domain)}. Pass {name} in the shape of domain."
        )

    def convert_leaf(x: Array, template: jax.ShapeDtypeStruct) -> Array:
        if jnp.iscomplexobj(x) and not jnp.iscomplexobj(template):
            raise ValueError(
                f"{name} is complex, but the domain is real. Use jax.ShapeDtypeStruct(shape, complex)."
            )
        return x.astype(template.dtype)

    return jax.tree.map(convert_leaf, signal, domain)


@jit(static_argnums=2)
def _compute_estimate(
    problem: Problem, settings: Settings, is_linear: bool
) -> tuple[tuple[PyTree, Info], Faults]:
    constant_problem, settings = jax.lax.stop_gradient((problem, settings))
    (x, report, route_code, _), solver, faults = (_solve_linear if is_linear else _solve_nonlinear)(
        constant_problem, settings
    )
    std_error = jnp.asarray(solver.std_error, float)
    info = Info.from_faults(
        faults, report.steps, report.error, route_code=route_code, std_error_source=std_error
    )
    return (
        unflatten(problem.prior.domain, _attach_derivatives(problem, x, solver, settings, is_linear)),
        info,
    ), faults


@eqx.filter_custom_jvp
def _attach_derivatives(
    problem: Problem,
    x: Float[Array, " unknown"],
    solver: LeastSquaresSolver,
    settings: Settings,
    is_linear: bool,
) -> Float[Array, " unknown"]:
    """Return `x`, with the implicit derivatives that keep the energy's gradient at zero."""
    return x


@_attach_derivatives.def_jvp
@allow_promotion()
def _differentiate_estimate(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[Array, Array]:
    problem, _, solver, settings, is_linear = primals
    x = _attach_derivatives(*primals)
    compute_gradient = jax.grad(
        lambda x, problem: compute_flat_energy(problem.likelihood, problem.prior.domain, x)
    )
    _, gradient_tangent = eqx.filter_jvp(
        lambda problem: -compute_gradient(x, problem), primals[:1], tangents[:1]
    )
    if gradient_tangent is None:
        return x, jnp.zeros_like(x)
    hessian = linearise(lambda x: compute_gradient(x, problem), x)[1]
    return x, solver.solve_hessian(hessian, gradient_tangent, settings, is_normal=is_linear)


def _solve_linear(problem: Problem, settings: Settings) -> tuple[Solution, LeastSquaresSolver, Faults]:
    system, solver = select_flat_solver(problem, settings)
    criteria = StoppingCriteria(settings.tol, settings.tol / 100, settings.max_steps)
    x, report, *_ = solution = solver.solve(system, RightHandSide(gain=jnp.ones(())), criteria)
    has_full_rank = any(getattr(part.likelihood, "has_full_rank", False) for part in problem.likelihood.parts)
    rank_faults = {} if has_full_rank else solver.find_rank_faults(settings.max_steps)
    failures = merge_faults(
        rank_faults, mask_faults(check_convergence(report, x.size, False, settings), ~has_fault(rank_faults))
    )
    faults = check_solution(problem, system, jnp.where(has_fault(rank_faults), 0, x), failures)
    # A nonlinear response is often NaN or singular at zero, and a wrong adjoint looks nonlinear.
    adjoint_faults = {WRONG_ADJOINT: faults.pop(WRONG_ADJOINT)} if WRONG_ADJOINT in faults else {}
    linearity_faults = {NONLINEAR_RESPONSE: faults.pop(NONLINEAR)}
    return (
        solution,
        solver,
        merge_faults(adjoint_faults, linearity_faults, faults, find_rounding_faults(system, solver, x)),
    )


def _solve_nonlinear(problem: Problem, settings: Settings) -> tuple[Solution, LeastSquaresSolver, Faults]:
    x, steps = run_levenberg_marquardt(problem, settings)
    problem = recentre_problem(problem, x)
    system, solver = select_flat_solver(problem, settings)
    # The length of the remaining Gauss–Newton step measures the error.
    criteria = StoppingCriteria(settings.tol, jnp.asarray(0.1), settings.max_steps)
    _, report, route_code, _ = solver.solve(system, RightHandSide(gain=jnp.ones(())), criteria)
    error, is_exhausted = jnp.hypot(report.size, report.error), steps >= settings.max_steps
    converged = error <= settings.tol
    report = report._replace(
        steps=steps, error=error, converged=converged, stalled=~converged & ~is_exhausted
    )
    failures = merge_faults(
        mask_faults(solver.find_rank_faults(settings.max_steps), ~is_exhausted),
        {
            MAX_STEPS_REACHED: is_exhausted,
            NO_MINIMUM: has_fault(check_convergence(report, x.size, False, settings)),
        },
    )
    input_faults = find_input_faults(problem, system, has_fault(failures))
    faults = merge_faults(input_faults, failures, find_rounding_faults(system, solver, x))
    return Solution(x, report, route_code), solver, faults


@jit
def _compute_std(problem: Problem, settings: Settings) -> PyTree:
    system, solver = select_flat_solver(problem, settings, needs_mean=False)
    return solver.compute_variance(system, settings, jax.random.key(5), None).std


@jit
def _apply_cov(problem: Problem, settings: Settings, v: PyTree) -> PyTree:
    _, solver = select_flat_solver(problem, settings, needs_mean=False)
    return unflatten(problem.prior.domain, solver.apply_covariance(flatten(v), settings))


@jit
def _compute_cov(problem: Problem, settings: Settings) -> Inexact[Array, "entry entry"]:
    _, solver = select_flat_solver(problem, settings, needs_mean=False)
    cov = as_complex(solver.compute_covariance(settings), problem.prior.domain, problem.prior.domain)
    return (cov + cov.conj().T) / 2
