"""Solve for the samples, then the centre, then each hyperparameter's compensation, at a fixed metric.

All their equations have a Jacobian near `A`. XLA compiles a solver once for each call site, so the three
kinds are `Subproblem`s, and one loop passes each of them to the same Newton solver.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

from jaxinv.core.arrays import norm, select_tree
from jaxinv.inference.variational.equations import (
    Latent,
    Linearisation,
    build_centre_equation,
    build_geometric_equation,
    build_linear_equation,
)
from jaxinv.inference.variational.metric import FORCING_TERM
from jaxinv.inference.variational.scoring import compute_sensitivities
from jaxinv.inference.variational.state import draw_normals
from jaxinv.optimize.newton import NewtonState, solve_newton
from jaxinv.solvers.base import RightHandSide, StoppingCriteria
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.settings import DEFAULT_MAX_STEPS

MAX_NEWTON_STEPS = 10  # for one subproblem, before the metric is renewed
FIRST_CG_LIMIT, CG_LIMIT_GROWTH = 4, 1.25  # of the steps of each solve; chosen by the time of benchmarks
VERIFIED_TOL_FACTOR = 1.5  # times tol is the least error that a step with a truncated solve reports
CENTRE, LINEAR, GEOMETRIC = range(3)  # the equations


class Subproblem(NamedTuple):
    """Which equation a row solves, and how accurately."""

    equation: Array | int
    data_rhs: Float[Array, " data"]
    """With `latent_rhs`, the right-hand side `latent_rhs + J^T data_rhs`."""
    latent_rhs: Latent
    tol_factor: Array | float
    """The allowed error over `tol`."""
    cg_rtol: Array | float
    is_minimisation: Array | bool


class InnerSolution(NamedTuple):
    """The result of all the subproblems of one step."""

    residuals: Float[Array, "sample latent"]
    has_no_root: Bool[Array, " sample"]
    centre: Latent
    compensations: Float[Array, "parameter latent"]
    sensitivities: Float[Array, "parameter data"]
    error: Float[Array, ""]
    route_code: UInt8[Array, " length"]


class _Rows(NamedTuple):
    """The loop's state. Rows are the samples' residuals, the centre and the compensations, in that order."""

    values: Float[Array, "row latent"]
    has_no_root: Bool[Array, " row"]
    errors: Float[Array, " row"]
    sensitivities: Float[Array, "parameter data"]
    is_truncated: Bool[Array, ""]


def solve_subproblems(fixed: Linearisation, inverse: Inverse, is_geometric: bool) -> InnerSolution:
    """Solve the subproblems that are due at `fixed.state`, and keep the other rows as they are."""
    (family, system, state), (solver, rtol_factor) = fixed, inverse.solver.specialise_for_newton()
    sample_count, parameter_count = len(state.residuals), family.parameter_count
    stride = 1 if is_geometric or parameter_count else 2  # linear residuals are antithetic, so half suffice
    cg_limit = _select_cg_limit(fixed, inverse.settings.tol)

    def solve_row(count: Array, rows: _Rows) -> _Rows:
        index = count * stride
        sample = _describe_sample(fixed, index, is_geometric, rows.has_no_root[index])
        others = _describe_centre(fixed, rtol_factor)
        if parameter_count:
            sensitivity = rows.sensitivities[index - sample_count - 1]
            compensation = _describe_compensation(fixed, sensitivity, inverse.settings.tol)
            others = select_tree(index == sample_count, others, compensation)
        subproblem = select_tree(index < sample_count, sample, others)
        end = run_newton(subproblem, index, rows)
        values = rows.values.at[index].set(end.x)
        values = values.at[index + 1].set(-end.x, mode="drop") if stride == 2 else values
        sensitivities = rows.sensitivities
        if parameter_count:
            sensitivities = jax.lax.cond(
                index == sample_count,
                lambda: compute_sensitivities(family, system, state.theta, end.x),
                lambda: rows.sensitivities,
            )
        error = jnp.where(state.is_centre_fixed, end.step_size, end.first_step_size) / subproblem.tol_factor
        return _Rows(
            values,
            rows.has_no_root.at[index].max(end.is_stuck),
            rows.errors.at[index].set(error),
            sensitivities,
            rows.is_truncated | end.is_truncated,
        )

    def run_newton(subproblem: Subproblem, index: Array, rows: _Rows) -> NewtonState:
        # Only the equations that this model can need are compiled.
        equations = {CENTRE: build_centre_equation(fixed, rows.values)}
        if sample_count and (parameter_count or not is_geometric):
            equations[LINEAR] = build_linear_equation(
                system, subproblem.latent_rhs + system.apply_adjoint(subproblem.data_rhs)
            )
        if sample_count and (parameter_count or is_geometric):
            normals = subproblem.latent_rhs, subproblem.data_rhs
            equations[GEOMETRIC] = build_geometric_equation(fixed, index, normals, rows.has_no_root[index])
        branch = jnp.argmax(jnp.array(list(equations)) == subproblem.equation)
        criteria = StoppingCriteria.from_rtol(subproblem.cg_rtol, cg_limit)

        def solve_metric(residual: Latent) -> tuple[Latent, Array]:
            x, report, *_ = solver.solve(system, RightHandSide(residual), criteria)
            return x, (report.steps >= cg_limit) & ~report.converged & (cg_limit < DEFAULT_MAX_STEPS)

        return solve_newton(
            lambda x: jax.lax.switch(branch, list(equations.values()), x),
            solve_metric,
            rows.values[index],
            atol=subproblem.tol_factor * inverse.settings.tol,
            rtol=0 if parameter_count else FORCING_TERM,  # a hyperparameter's gradient magnifies errors
            max_steps=jnp.where(state.is_warming_up, 1, MAX_NEWTON_STEPS),
            is_minimisation=jnp.asarray(subproblem.is_minimisation),
        )

    values = jnp.vstack([state.residuals, state.centre, state.compensations])
    has_no_root = jnp.pad(state.has_no_root, (0, 1 + parameter_count))
    start = _Rows(
        values,
        has_no_root,
        jnp.zeros(len(values)),
        jnp.zeros((parameter_count, system.data_size)),
        jnp.asarray(False),
    )
    first = jnp.where(state.is_warming_up, sample_count, 0) // stride
    after_samples = jnp.where(
        state.is_centre_fixed, 0, jnp.where(state.is_warming_up, 1, 1 + parameter_count)
    )
    rows = jax.lax.fori_loop(first, sample_count // stride + after_samples, solve_row, start)
    # Only the solver's name is used, so the compiler removes this solve.
    unused = solver.solve(
        system, RightHandSide(state.centre), StoppingCriteria(state.error, state.error, state.steps)
    )
    sample_error = norm(rows.errors[:sample_count]) * (stride / max(sample_count, 1)) ** 0.5
    least_error = rows.is_truncated * VERIFIED_TOL_FACTOR * inverse.settings.tol
    return InnerSolution(
        residuals=rows.values[:sample_count],
        has_no_root=rows.has_no_root[:sample_count],
        centre=rows.values[sample_count],
        compensations=rows.values[sample_count + 1 :],
        sensitivities=rows.sensitivities,
        error=jnp.max(jnp.stack([rows.errors[sample_count], sample_error, least_error])),
        route_code=unused.route_code,
    )


def _select_cg_limit(fixed: Linearisation, tol: Array) -> Array:
    """Far from the fixed point, renewing the metric gains more than accurate solves do.

    The limit grows with each step, and is lifted near convergence, which only complete solves can show.
    """
    state = fixed.state
    if fixed.family.parameter_count or not len(state.residuals):  # their gradient needs accurate samples
        return jnp.asarray(DEFAULT_MAX_STEPS)
    limit = jnp.minimum(FIRST_CG_LIMIT * CG_LIMIT_GROWTH ** state.steps.astype(float), DEFAULT_MAX_STEPS)
    return jnp.where(state.error <= 2 * VERIFIED_TOL_FACTOR * tol, DEFAULT_MAX_STEPS, limit.astype(int))


def _describe_sample(
    fixed: Linearisation, index: Array, is_geometric: bool, has_no_root: Array
) -> Subproblem:
    latent, noise = draw_normals(fixed.system, fixed.state.seed, index)
    is_nonlinear = is_geometric | fixed.state.is_centre_fixed
    # A sample's error spreads over the modes, and its own size is the root of their number.
    tol_factor = latent.size**0.25
    equation = jnp.where(is_nonlinear, GEOMETRIC, LINEAR)
    return Subproblem(equation, noise, latent, tol_factor, FORCING_TERM, ~is_nonlinear | has_no_root)


def _describe_centre(fixed: Linearisation, rtol_factor: float) -> Subproblem:
    # These solves decide when to stop, so they allow for a poor preconditioner.
    no_data, no_latent = jnp.zeros(fixed.system.data_size), jnp.zeros_like(fixed.state.centre)
    return Subproblem(CENTRE, no_data, no_latent, 1.0, FORCING_TERM * rtol_factor, True)


def _describe_compensation(
    fixed: Linearisation, sensitivity: Float[Array, " data"], tol: Array
) -> Subproblem:
    # An error of one posterior σ changes the information by less than the hyperprior's own.
    return Subproblem(LINEAR, sensitivity, jnp.zeros_like(fixed.state.centre), 1 / tol, FORCING_TERM, True)
