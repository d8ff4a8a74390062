"""Iterative refinement: correct a solution from its residual until it is accurate or rounding dominates."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

# A pass that leaves more than this share of the error has reached the rounding floor. It is a chosen margin:
# above that floor, a pass gains several digits.
STALL_RATIO = 0.5


class SolveReport(NamedTuple):
    """How a solve of `A x = b` ended. `error` and `size` are `sqrt(v A v)` of the error and of `x`."""

    steps: Int[Array, ""]
    error: Float[Array, ""]
    size: Float[Array, ""]
    converged: Bool[Array, ""]
    """The error is within the target."""
    stalled: Bool[Array, ""]
    """Rounding keeps the error above the target."""


class Correction[T](NamedTuple):
    """The result of one pass of refinement."""

    state: T
    error: Float[Array, ""]
    size: Float[Array, ""]
    target: Float[Array, ""] | float
    """The error at which the solve has converged."""
    steps: Int[Array, ""] | int = 0
    """Iterations in all passes so far."""
    is_exhausted: Bool[Array, ""] | bool = False
    """Whether no further pass is allowed."""


def refine_solution[T](
    correct: Callable[[T, SolveReport, Bool[Array, ""]], Correction[T]],
    state: T,
    dtype: DTypeLike,
    stall_ratio: float = STALL_RATIO,
) -> tuple[T, SolveReport]:
    """Apply `correct` until the error reaches its target, stops falling, or is not finite.

    Args:
        correct: Takes the state, the previous pass's report (zeros at first), and whether it is the first.
        state: The initial solution, with anything else that a pass carries.
        dtype: Of the error.
        stall_ratio: The largest ratio of consecutive errors that counts as progress.

    Returns:
        The last state and its report.
    """

    def run_pass(carry: tuple[T, SolveReport, Array, Array]) -> tuple[T, SolveReport, Array, Array]:
        state, previous, is_first, _ = carry
        new = correct(state, previous, is_first)
        is_exhausted = jnp.asarray(new.is_exhausted)
        converged = new.error <= new.target
        stalled = ~converged & ~is_first & (new.error > stall_ratio * previous.error) & ~is_exhausted
        report = SolveReport(jnp.asarray(new.steps, int), new.error, new.size, converged, stalled)
        return new.state, report, false, converged | stalled | is_exhausted | ~jnp.isfinite(new.error)

    zero, false = jnp.zeros((), dtype), jnp.asarray(False)
    start = state, SolveReport(jnp.zeros((), int), zero, zero, false, false), jnp.asarray(True), false
    return jax.lax.while_loop(lambda carry: ~carry[-1], run_pass, start)[:2]
