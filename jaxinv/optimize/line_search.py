"""A line search that is steered by the directional derivative, and uses the energy only to reject a point.

geoVI's equation has no energy, and float32 resolves few differences of one. The line searches of optax and
optimistix need a sufficient decrease of the energy, so they do not apply.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

type Vector = Float[Array, " n"]
type Equation = Callable[[Vector], tuple[Vector, Float[Array, ""]]]
"""Returns the residual at a point, and the energy whose negative gradient it is, or zero if none."""

MAX_TRIALS = 20  # each shrinks the bracket to at most 0.8 of its length, and usually to 0.2
SLOPE_TOLERANCE = 0.3  # of the initial slope: the curvature condition of Wolfe, as usual for nonlinear CG
MAX_ROOT_STEP = 4  # in Newton steps, for an equation with no energy that could reject a longer one


class _Bracket(NamedTuple):
    low: Float[Array, "2"]  # a length and the slope there
    high: Float[Array, "2"]
    residual: Vector  # at `low`
    energy: Float[Array, ""]
    trial: Float[Array, ""]
    is_done: Bool[Array, ""]
    trial_count: Int[Array, ""]


def search_line(
    equation: Equation, x: Vector, residual: Vector, energy: Array, direction: Vector, is_minimisation: Array
) -> tuple[Float[Array, ""], Vector, Float[Array, ""]]:
    """From `x`, with its `residual` and `energy`, find where the residual is orthogonal to `direction`.

    Returns:
        The step length, which is zero if no trial was accepted, and the residual and the energy there.
    """
    initial_slope, max_length = (
        jnp.sum(residual * direction),
        jnp.where(is_minimisation, jnp.inf, MAX_ROOT_STEP),
    )
    max_energy = energy + jnp.finfo(x.dtype).eps ** 0.5 * (1 + jnp.abs(energy))

    def evaluate_trial(bracket: _Bracket) -> _Bracket:
        length = bracket.trial
        residual, energy = equation(x + length * direction)
        slope = jnp.sum(residual * direction)
        is_allowed = (
            (energy <= max_energy) & jnp.isfinite(slope) & (is_minimisation | (slope < bracket.low[1]))
        )
        slope = jnp.where(is_allowed, slope, -jnp.inf)
        is_low = slope >= -SLOPE_TOLERANCE * initial_slope
        point = jnp.stack([length, slope])
        low, high = jnp.where(is_low, point, bracket.low), jnp.where(is_low, bracket.high, point)
        interpolated = low[0] + jnp.clip(low[1] / (low[1] - high[1]), 0.2, 0.8) * (high[0] - low[0])
        extrapolated = jnp.minimum(length / jnp.maximum(1 - slope / initial_slope, 0.25), max_length)
        return _Bracket(
            low,
            high,
            jnp.where(is_low, residual, bracket.residual),
            jnp.where(is_low, energy, bracket.energy),
            jnp.where(high[0] < jnp.inf, interpolated, extrapolated),
            is_low & ((slope <= SLOPE_TOLERANCE * initial_slope) | (length >= max_length)),
            bracket.trial_count + 1,
        )

    ends = jnp.stack([0 * initial_slope, initial_slope]), jnp.full(2, jnp.inf, x.dtype)
    start = _Bracket(*ends, residual, energy, jnp.ones((), x.dtype), ~(initial_slope > 0), jnp.asarray(0))
    end = jax.lax.while_loop(lambda b: ~b.is_done & (b.trial_count < MAX_TRIALS), evaluate_trial, start)
    return end.low[0], end.residual, end.energy
