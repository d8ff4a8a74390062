"""Find a direction of negative curvature at a stationary point, and descend along it.

Hessian products are central differences of gradients, so a response needs only reverse mode.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import flatten, norm, select_tree, unflatten
from jaxinv.problem.flat_prior import compute_flat_energy
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.least_squares.base import LeastSquaresSolver

# The largest final CG residual for a standard normal probe. It is about the probability of missing a
# direction of negative curvature, and is a chosen risk.
MAX_PROBE_RESIDUAL = 1e-3
# A stricter chosen limit on that residual for small problems, where more steps cost little.
MAX_RESIDUAL_PER_UNKNOWN = 1e-6
# The target length of a difference, relative to the largest whitened residual. It is chosen to make the
# truncation error of a central difference about 1e-6.
RELATIVE_DIFFERENCE_STEP = 1e-3
# The factor by which a difference may miss its target length; a chosen margin.
STEP_LENGTH_TOLERANCE = 10
# The magnitude above which a row of the preconditioned Hessian is equilibrated. That Hessian is the identity
# for a linear response, so this is a chosen margin above 1.
MAX_ROW_MAGNITUDE = 30
# The maximum number of rescalings of one difference, each by up to 1e3; a chosen limit.
MAX_STEP_TRIALS = 16
# The maximum number of CG restarts from a curvature that is within rounding of zero; a chosen limit.
MAX_RESTARTS = 3
# The maximum number of doublings of the escape step. 2**12 times RELATIVE_DIFFERENCE_STEP is about 4 times
# the largest residual.
MAX_DOUBLINGS = 12


class SaddleEscape(NamedTuple):
    """The outcome of `escape_saddle`."""

    step: Float[Array, " unknown"]
    """Zero unless the point is a maximum or a saddle."""
    is_undecided: Bool[Array, ""]
    """Whether the search for negative curvature reached `max_steps`."""


class _CentralDifference(NamedTuple):
    """The gradients at `x ± factor * direction`."""

    factor: Float[Array, ""]
    gradients: Float[Array, "2 unknown"]
    distance: Float[Array, ""]
    """The norm of the change in the whitened prediction."""
    trial_count: Int[Array, ""]


class _SearchState(NamedTuple):
    residual: Float[Array, " unknown"]
    direction: Float[Array, " unknown"]
    weights: Float[Array, " unknown"]
    """A diagonal preconditioner, in addition to the solver's."""
    step: Float[Array, " unknown"]
    """The last step that had negative curvature, with the sign that has the lower slope; otherwise zero."""
    restart_count: Int[Array, ""]
    """The number of such steps, or `MAX_RESTARTS` once a negative curvature exceeds rounding."""
    step_count: Int[Array, ""]


def escape_saddle(
    problem: Problem,
    system: LinearSystem,
    solver: LeastSquaresSolver,
    x: Float[Array, " unknown"],
    rounding: Float[Array, ""],
    max_steps: Int[Array, ""],
) -> SaddleEscape:
    """Return a step that lowers the energy if the stationary point `x` is not a minimum.

    CG on a random right-hand side cannot converge while the Hessian has a negative eigenvalue, unless it
    encounters a direction of negative curvature. So it either finds one or shows that there is none.

    Args:
        problem: The problem whose likelihood defines the energy.
        system: The linearisation at or very near `x`.
        solver: The Jacobian of `system`, which preconditions the Hessian.
        x: The flattened signal.
        rounding: The rounding error of the whitened prediction.
        max_steps: The maximum number of CG steps. Zero skips the search.
    """
    eps, residual_norm = float(jnp.finfo(x.dtype).eps), norm(system.whitened_data)
    # Differences are sized by the change of the whitened prediction, which has no units.
    max_residual = jnp.abs(system.whitened_data).max()
    max_residual = max_residual if problem.likelihood.is_gaussian else jnp.maximum(max_residual, 1)
    target = jnp.maximum(RELATIVE_DIFFERENCE_STEP * max_residual, 100 * (rounding + eps * residual_norm))
    is_active = (max_steps > 0) & (
        jnp.maximum(residual_norm, max_residual) > 10 * rounding
    )  # an exact fit is a minimum
    tolerance = min(MAX_PROBE_RESIDUAL, MAX_RESIDUAL_PER_UNKNOWN * x.size)
    apply_root = _make_preconditioner(solver)

    @jax.jit
    def evaluate_step(
        step: Float[Array, " unknown"],
    ) -> tuple[Float[Array, ""], Float[Array, " unknown"], Float[Array, ""]]:
        """Return the energy, its gradient and the distance of the prediction, at `x + step`."""
        value, gradient = jax.value_and_grad(compute_flat_energy, 2)(
            problem.likelihood, problem.prior.domain, x + step
        )
        predictions = problem.likelihood.predict(unflatten(problem.prior.domain, x + step))
        pairs = zip(system.terms, predictions, strict=True)
        changes = [term.noise.whiten_measured(y - term.prediction) for term, y in pairs]
        return value, gradient, norm(flatten(changes))

    def bound_slope_error(step: Float[Array, " unknown"], distance: Float[Array, ""]) -> Float[Array, ""]:
        """Return the rounding error of `gradient · step`, with a margin."""
        return 3 * (rounding * distance + eps * residual_norm * norm(solver.column_norms * step))

    def take_cg_step(search: _SearchState) -> _SearchState:
        residual, direction, weights = search.residual, search.direction, search.weights
        direction_norm = norm(direction)
        tangent = apply_root(weights * direction / direction_norm, False)
        factor, gradients, distance, _ = _take_difference(evaluate_step, tangent, target)
        product = direction_norm * weights * apply_root((gradients[0] - gradients[1]) / (2 * factor), True)
        curvature, squared_residual = jnp.sum(direction * product), jnp.sum(residual**2)
        residual -= squared_residual / curvature * product
        direction = residual + jnp.sum(residual**2) / squared_residual * direction
        next_search = search._replace(
            residual=residual, direction=direction, step_count=search.step_count + 1
        )

        # A direction of CG can have a curvature near zero although an eigenvalue is far below zero. Then
        # the product is dominated by that eigenvector, and the search restarts from it.
        step = factor * tangent
        forward_slope, backward_slope = jnp.sum(gradients[0] * step), -jnp.sum(gradients[1] * step)
        is_within_rounding = (forward_slope + backward_slope) / 2 > -bound_slope_error(step, distance)
        start = product / norm(product) * math.sqrt(x.size)
        restart_count = jnp.where(
            is_within_rounding & jnp.isfinite(start).all(), search.restart_count + 1, MAX_RESTARTS
        )
        descent_step = jnp.where(forward_slope > backward_slope, -step, step)
        restarted_search = _SearchState(
            start, start, weights, descent_step, restart_count, next_search.step_count
        )

        # In rows where the residuals' curvature dominates, the errors of the differences would hide the
        # other directions. So the first product equilibrates such rows, and is then repeated.
        is_large = jnp.abs(product) > MAX_ROW_MAGNITUDE
        weights = weights * jnp.where(is_large, jax.lax.rsqrt(jnp.abs(product)), 1)
        needs_repeat = (search.step_count == 0) & is_large.any() & jnp.all(weights > eps**2)
        return select_tree(
            curvature > 0,
            select_tree(needs_repeat, search._replace(weights=weights), next_search),
            restarted_search,
        )

    def is_unfinished(search: _SearchState) -> Array:
        return is_active & (search.restart_count < MAX_RESTARTS) & (norm(search.residual) > tolerance)

    probe, zero = jax.random.normal(jax.random.key(7), x.shape, x.dtype), jnp.asarray(0)
    start = _SearchState(probe, probe, jnp.ones_like(x), jnp.zeros_like(x), zero, zero)
    search = jax.lax.while_loop(lambda s: is_unfinished(s) & (s.step_count < max_steps), take_cg_step, start)

    def double_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Double the step until the slope rises. Unlike energies, slopes are resolved with many data."""
        accepted, doubling_count, _ = state
        trial = 2.0**doubling_count * search.step
        value, gradient, distance = evaluate_step(trial)
        slope = jnp.where(jnp.isfinite(value), jnp.sum(gradient * trial), jnp.nan)
        error = bound_slope_error(trial, distance)
        return jnp.where(slope < -error, trial, accepted), doubling_count + 1, slope < error

    initial_state = jnp.zeros_like(x), zero, search.restart_count > 0
    accepted, *_ = jax.lax.while_loop(
        lambda state: state[2] & (state[1] < MAX_DOUBLINGS), double_step, initial_state
    )
    return SaddleEscape(accepted, is_unfinished(search))


def _make_preconditioner(solver: LeastSquaresSolver) -> Callable[[Array, bool], Array]:
    """Return `solver.apply_root`, or a scaling of the columns where the Jacobian is singular."""
    is_finite = jnp.isfinite(solver.apply_root(jnp.ones_like(solver.column_norms))).all()
    scale = jnp.where(solver.column_norms > 0, solver.column_norms, 1)
    return lambda u, transpose: jnp.where(is_finite, solver.apply_root(u, transpose), u / scale)


def _take_difference(
    evaluate_step: Callable[[Array], tuple[Array, Array, Array]],
    direction: Float[Array, " unknown"],
    target: Float[Array, ""],
) -> _CentralDifference:
    """Scale `direction` until it moves the prediction by about `target`, linearly or quadratically."""

    def try_factor(last: _CentralDifference) -> _CentralDifference:
        ratio = jnp.clip(jnp.sqrt(target / last.distance), 1e-3, 1e3)
        factor = last.factor * jnp.where(last.trial_count == 0, 1, jnp.nan_to_num(ratio, nan=1e-2))
        _, gradients, distances = jax.lax.map(
            lambda sign: evaluate_step(sign * factor * direction), jnp.array([1.0, -1.0])
        )
        distance = jnp.where(jnp.isfinite(gradients).all(), distances.max(), jnp.nan)
        return _CentralDifference(factor, gradients, distance, last.trial_count + 1)

    def needs_trial(last: _CentralDifference) -> Array:
        is_near_target = (last.distance < STEP_LENGTH_TOLERANCE * target) & (
            STEP_LENGTH_TOLERANCE * last.distance > target
        )
        return ~is_near_target & (last.trial_count < MAX_STEP_TRIALS)

    start = _CentralDifference(
        target, jnp.stack([direction, direction]), jnp.zeros_like(target), jnp.asarray(0)
    )
    return jax.lax.while_loop(needs_trial, try_factor, start)
