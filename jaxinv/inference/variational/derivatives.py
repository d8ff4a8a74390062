"""Implicit derivatives of the fixed point of variational inference.

The hyperparameters, the centre and the residuals are the root of the equations in `equations`, so their
tangents solve one linear system with the true Jacobian of those equations. With hyperparameters, a second
system gives the tangents of the residuals that are solved once the centre is fixed.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, matmul
from jaxinv.core.compilation import allow_promotion
from jaxinv.inference.variational.equations import Linearisation, evaluate_sample_equations
from jaxinv.inference.variational.inner_solves import solve_subproblems
from jaxinv.inference.variational.metric import approximate_metric_inverse, solve_jacobian
from jaxinv.inference.variational.parameter_posterior import draw_theta_residuals
from jaxinv.inference.variational.scoring import compute_state_root
from jaxinv.inference.variational.state import VariationalState
from jaxinv.inference.variational.step import compute_mean_gradient
from jaxinv.linalg.cg import Operator
from jaxinv.problem.family import ProblemFamily
from jaxinv.solvers.selection import invert_for_newton
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.batching import map_sequentially, map_solves


@eqx.filter_custom_jvp
def attach_derivative(
    family: ProblemFamily, settings: Settings, is_geometric: bool, state: VariationalState
) -> VariationalState:
    """Return the converged `state`, with the derivatives that it has as a function of `family`."""
    return state


@attach_derivative.def_jvp
@allow_promotion()
def _differentiate_fixed_point(primals: Any, tangents: Any) -> Any:
    (family, settings, is_geometric, _), state = primals, attach_derivative(*primals)
    settings, tangent = jax.lax.stop_gradient(settings), jax.tree.map(lambda _: None, state)
    if not jax.tree.leaves(tangents[0]):
        return state, tangent
    fixed = Linearisation.build(family, state)
    solve_metric = approximate_metric_inverse(fixed.system, settings)

    def solve_rows(rows: Array) -> Array:
        return map_solves(solve_metric, rows, state.centre.size)

    first = _recover_first_stage(family, settings, is_geometric, state) if family.parameter_count else state
    theta, centre, residuals = _differentiate_first_stage(
        fixed._replace(state=first), tangents[0], settings, is_geometric, solve_rows
    )
    tangent = tangent._replace(theta=theta, centre=centre, residuals=residuals)
    if not family.parameter_count:
        return state, tangent

    def draw_residuals(family: ProblemFamily, theta: Array, centre: Array) -> Array:
        fixed = Linearisation.build(family, state._replace(theta=theta, centre=centre))
        return state.is_centre_fixed * draw_theta_residuals(*fixed, compute_state_root(*fixed))[0]

    def evaluate(inputs: tuple[Any, ...], residuals: Array) -> Array:
        family, theta, centre, theta_residuals = inputs
        moved = state._replace(
            theta=theta, centre=centre, theta_residuals=theta_residuals, residuals=residuals
        )
        return -evaluate_sample_equations(Linearisation.build(family, moved), True)

    inputs, changes = (family, state.theta, state.centre), (tangents[0], theta, centre)
    theta_residuals = eqx.filter_jvp(draw_residuals, inputs, changes)[1]
    residuals = _solve_tangent(
        evaluate,
        (*inputs, state.theta_residuals),
        (*changes, theta_residuals),
        state.residuals,
        solve_rows,
        settings,
    )
    return state, tangent._replace(theta_residuals=theta_residuals, residuals=residuals)


def _recover_first_stage(
    family: ProblemFamily, settings: Settings, is_geometric: bool, state: VariationalState
) -> VariationalState:
    """Return `state` with the residuals that it had before the hyperparameters got theirs."""
    start = state._replace(
        theta_residuals=0 * state.theta_residuals, has_no_root=jnp.zeros_like(state.has_no_root)
    )

    def solve_samples(family: ProblemFamily, settings: Settings, start: VariationalState) -> VariationalState:
        fixed = Linearisation.build(family, start)
        inverse = invert_for_newton(fixed.system, settings)

        def improve(_: int, state: VariationalState) -> VariationalState:
            inner = solve_subproblems(fixed._replace(state=state), inverse, is_geometric)
            return state._replace(residuals=inner.residuals, has_no_root=inner.has_no_root)

        return jax.lax.fori_loop(0, 2, improve, start)  # the second pass solves the samples with no root

    solved = map_sequentially(solve_samples)(*jax.lax.stop_gradient((family, settings, start)))
    return start._replace(residuals=solved.residuals, has_no_root=solved.has_no_root)


def _differentiate_first_stage(
    fixed: Linearisation, change: PyTree, settings: Settings, is_geometric: bool, solve_rows: Operator
) -> tuple[Array, Array, Array]:
    """Return the tangents of `theta`, `centre` and `residuals`, for the tangent `change` of the family."""
    (family, _, state), count = fixed, fixed.family.parameter_count
    compensations, sample_count = jax.lax.stop_gradient(state.compensations), len(state.residuals)
    weights = jnp.array([1] + [1 / max(sample_count, 1)] * sample_count)[:, None]
    root = jax.lax.stop_gradient(compute_state_root(*fixed)) if count else None

    def split(y: Array) -> tuple[Array, Float[Array, "row latent"]]:
        return y[:count], y[count:].reshape(1 + sample_count, -1)

    def convert_coordinates(y: Array) -> tuple[Array, Array, Array]:
        """In the coordinates `y`, the Jacobian of a linear model is nearly block diagonal."""
        theta, rows = split(y)
        return theta, rows[0] - (weights * rows)[1:].sum(0) - matmul(theta, compensations), rows[1:]

    def evaluate(family: ProblemFamily, y: Array) -> Array:
        theta, centre, residuals = convert_coordinates(y)
        moved = state._replace(
            theta=state.theta + theta, centre=state.centre + centre, residuals=state.residuals + residuals
        )
        fixed = Linearisation.build(family, moved)
        gradient = compute_mean_gradient(fixed, moved.centre, moved.residuals, is_geometric)
        rows = weights * jnp.vstack([gradient[count:], -evaluate_sample_equations(fixed, is_geometric)])
        return jnp.concatenate([gradient[:count] - matmul(compensations, gradient[count:]), rows.ravel()])

    def precondition(y: Array) -> Array:
        theta, rows = split(y)
        theta = theta if root is None else jax.scipy.linalg.cho_solve((root, False), theta)
        return jnp.concatenate([theta, (solve_rows(rows) / weights).ravel()])

    origin = jnp.zeros(count + weights.size * state.centre.size)
    return convert_coordinates(_solve_tangent(evaluate, family, change, origin, precondition, settings))


def _solve_tangent(
    evaluate: Callable[[Any, Array], Array],
    inputs: PyTree,
    changes: PyTree,
    root: Array,
    precondition: Operator,
    settings: Settings,
) -> Array:
    """Return the tangent of the `root` of `evaluate(inputs, ·)`, for the tangents `changes` of `inputs`."""
    b = eqx.filter_jvp(lambda inputs: -evaluate(inputs, root), (inputs,), (changes,))[1]
    if b is None:
        return jnp.zeros_like(root)
    return solve_jacobian(jax.linearize(lambda y: evaluate(inputs, y), root)[1], b, precondition, settings)
