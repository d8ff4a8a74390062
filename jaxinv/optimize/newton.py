"""Inexact Newton's method for a nonlinear equation, given an approximate inverse of its Jacobian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinv.optimize.line_search import Equation, Vector, search_line

MIN_ROOT_STEP = 0.02  # in Newton steps: after a shorter one, an equation is taken to have no root nearby


class NewtonState(NamedTuple):
    """The state of `solve_newton`. The size of a step is `sqrt(f A^-1 f)` for the residual `f`."""

    x: Vector
    residual: Vector
    energy: Float[Array, ""]
    newton_step: Vector
    direction: Vector
    first_step_size: Float[Array, ""]
    step_size: Float[Array, ""]
    steps: Int[Array, ""]
    is_stuck: Bool[Array, ""]
    is_truncated: Bool[Array, ""]
    """Whether any solve ended before its tolerance, so that `step_size` may be too small."""


def solve_newton(
    equation: Equation,
    solve: Callable[[Vector], tuple[Vector, Bool[Array, ""]]],
    x: Vector,
    *,
    atol: Array,
    rtol: float,
    max_steps: Array,
    is_minimisation: Array,
) -> NewtonState:
    """Take steps `solve(residual)` from `x` until one is below `atol`, or below `rtol` of the first.

    `solve` returns the step, and whether it was truncated.
    If `is_minimisation`, the steps are made conjugate by the formula of Polak and Ribière. Otherwise the
    equation may have no root, and the result `is_stuck` where the residual stops falling.
    """

    def is_running(s: NewtonState) -> Array:
        is_large = s.step_size > jnp.maximum(atol, rtol * s.first_step_size)
        return (s.steps == 0) | (~s.is_stuck & (s.steps < max_steps) & is_large)

    def take_step(s: NewtonState) -> NewtonState:
        newton_step, is_truncated = solve(s.residual)
        size = jnp.sqrt(jnp.abs(jnp.sum(s.residual * newton_step))) + 0 * s.energy  # NaN if the energy is
        beta = is_minimisation * jnp.clip(
            jnp.sum(s.residual * (newton_step - s.newton_step)) / s.step_size**2, 0, 1
        )
        direction = newton_step + beta * s.direction
        direction = jnp.where(jnp.sum(s.residual * direction) > 0.5 * size**2, direction, newton_step)
        length, residual, energy = search_line(
            equation, s.x, s.residual, s.energy, direction, is_minimisation
        )
        x = jnp.where(length > 0, s.x + length * direction, s.x)
        first_size = jnp.where(s.steps == 0, size, s.first_step_size)
        is_stuck = ~is_minimisation & (length < MIN_ROOT_STEP) & (size > atol) & ~is_truncated
        return NewtonState(
            x,
            residual,
            energy,
            newton_step,
            direction,
            first_size,
            size,
            s.steps + 1,
            is_stuck,
            s.is_truncated | is_truncated,
        )

    zero, infinity = jnp.zeros_like(x), jnp.full((), jnp.inf, x.dtype)
    false = jnp.asarray(False)
    start = NewtonState(x, *equation(x), zero, zero, infinity, infinity, jnp.asarray(0), false, false)
    return jax.lax.while_loop(is_running, take_step, start)
