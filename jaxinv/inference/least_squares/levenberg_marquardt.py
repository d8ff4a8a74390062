"""Levenberg–Marquardt descent, with Moré's scaling of the unknowns and Nielsen's rule for the damping."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import flatten, norm, select_tree
from jaxinv.inference.least_squares.saddle import escape_saddle
from jaxinv.optimize.trust_region import compute_gain_ratio
from jaxinv.problem.flat_prior import compute_flat_energy, recentre_problem
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.least_squares.base import LeastSquaresSolver
from jaxinv.solvers.selection import select_flat_solver
from jaxinv.solvers.settings import Settings

# Times `tol`, the largest final step relative to the residual norm. It is a chosen margin, far below `tol`
# because implicit derivatives assume an exact minimum.
FINAL_STEP_FACTOR = 1e-6
# The ratio of actual to predicted decrease above which a short step is overdamped. The ratio is 1/2 at the
# best damping and tends to 1 as the damping grows; the value is a chosen margin between them.
OVERDAMPED_RATIO = 0.7


# The first damping, relative to the squared column norms. It is the customary value.
INITIAL_DAMPING = 1e-3


class _DescentState(NamedTuple):
    x: Float[Array, " unknown"]
    energy: Float[Array, ""]
    gradient: Float[Array, " unknown"]
    scale: Float[Array, " unknown"]
    """The running maximum of each column norm of the Jacobian."""
    damping: Float[Array, ""]
    damping_growth: Float[Array, ""]
    steps: Int[Array, ""]
    had_short_step: Bool[Array, ""]
    """Whether a step has been short since the last undamped one that was accepted."""
    is_done: Bool[Array, ""]


def run_levenberg_marquardt(
    problem: Problem, settings: Settings
) -> tuple[Float[Array, " unknown"], Int[Array, ""]]:
    """Return the flattened signal at a local maximum of the likelihood, and the number of steps.

    The descent starts at the problem's centre, and restarts at any stationary point that is not a maximum.
    """
    start = flatten(problem.prior.compute_centre())
    eps, one = float(jnp.finfo(start.dtype).eps), jnp.ones((), start.dtype)
    compute_energy_and_gradient = jax.value_and_grad(
        lambda x: compute_flat_energy(problem.likelihood, problem.prior.domain, x)
    )

    def take_step(state: _DescentState) -> _DescentState:
        system, solver = select_flat_solver(recentre_problem(problem, state.x), settings)
        scale = jnp.maximum(state.scale, solver.column_norms)
        weights = jnp.sqrt(state.damping) * jnp.where(scale > 0, scale, 1)
        step = solver.solve_damped(weights, settings.max_steps)
        value, gradient = compute_energy_and_gradient(state.x + step)

        residual_norm = norm(system.whitened_data)
        predictions = [term.noise.whiten_measured(term.prediction) for term in system.terms]
        rounding = eps * (norm(flatten(predictions)) + norm(solver.column_norms * state.x))
        descent = -jnp.sum(state.gradient * step)
        predicted_decrease = (descent + norm(weights * step) ** 2) / 2
        energy_rounding = 100 * (eps * jnp.abs(state.energy) + rounding * residual_norm)
        ratio = compute_gain_ratio(
            predicted_decrease, state.energy - value, (-state.gradient, -gradient), step, energy_rounding
        )
        is_accepted = (ratio > 0) & jnp.isfinite(value) & jnp.isfinite(gradient).all()

        # A step may be short only because it is damped, so the last one is tried with no damping.
        is_short = ~(
            descent
            > jnp.maximum(settings.tol * jnp.minimum(0.1, FINAL_STEP_FACTOR * residual_norm), rounding) ** 2
        )
        # If that fails, large residuals make damping necessary, and it is lowered only until it matters.
        reduced_damping = jnp.where(
            is_short & ~state.had_short_step, 0, state.damping * jnp.maximum(1 / 3, 1 - (2 * ratio - 1) ** 3)
        )
        new_state = _DescentState(
            *select_tree(is_accepted, (state.x + step, value, gradient), state[:3]),
            scale=scale,
            damping=jnp.where(
                is_accepted, jnp.maximum(reduced_damping, eps**2), state.damping * state.damping_growth
            ),
            damping_growth=jnp.where(is_accepted, 2, 2 * state.damping_growth),
            steps=state.steps + 1,
            had_short_step=is_short | (state.had_short_step & ~(is_accepted & (state.damping <= eps**2))),
            is_done=is_short
            & (
                ~is_accepted | (state.damping <= eps**2) | (state.had_short_step & (ratio < OVERDAMPED_RATIO))
            ),
        )
        return jax.lax.cond(
            new_state.is_done, lambda: check_minimum(new_state, system, solver, rounding), lambda: new_state
        )

    def check_minimum(
        state: _DescentState, system: LinearSystem, solver: LeastSquaresSolver, rounding: Array
    ) -> _DescentState:
        """Restart from a maximum or a saddle of the energy. An undecided check exhausts `max_steps`."""
        # Under `vmap` this runs at every step, and must then take no steps of its own.
        max_steps = jnp.where(state.is_done & jnp.isfinite(state.energy), settings.max_steps, 0)
        escape, is_undecided = escape_saddle(problem, system, solver, state.x, rounding, max_steps)
        state = state._replace(
            steps=jnp.where(is_undecided, settings.max_steps, state.steps).astype(state.steps.dtype)
        )
        restarted = make_state(state.x + escape, state.steps)
        return select_tree(jnp.any(escape != 0), restarted, state)

    def make_state(x: Float[Array, " unknown"], steps: Int[Array, ""]) -> _DescentState:
        value, gradient = compute_energy_and_gradient(x)
        return _DescentState(
            x,
            value,
            gradient,
            0 * x,
            INITIAL_DAMPING * one,
            2 * one,
            steps,
            jnp.asarray(False),
            jnp.asarray(False),
        )

    initial_state = make_state(start, jnp.asarray(0))
    final_state = jax.lax.while_loop(
        lambda state: ~state.is_done & (state.steps < settings.max_steps), take_step, initial_state
    )
    return final_state.x, final_state.steps
