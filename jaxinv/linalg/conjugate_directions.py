"""Semi-conjugate directions: a Galerkin method for a matrix that is near a symmetric positive definite one.

Each step takes one product and one application of the preconditioner, which may be an inexact solve. For a
symmetric matrix it is flexible CG.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale
from jaxinv.linalg.cg import Operator
from jaxinv.linalg.refinement import SolveReport

MAX_HISTORY_ENTRIES = 2**26  # of the stored directions: with their images, 1 GB in float64
MIN_DEPTH, MAX_DEPTH = 8, 100  # the number of stored directions


class _State(NamedTuple):
    x: Array
    residual: Array
    directions: Float[Array, " depth *shape"]
    images: Float[Array, " depth *shape"]
    pivots: Float[Array, " depth"]
    error: Array
    size: Array
    steps: Array


def solve_nonsymmetric(
    apply: Operator, b: Array, precondition: Operator, rtol: Array | float, max_steps: int
) -> tuple[Array, SolveReport]:
    """Solve `apply(x) = b`, until the residual's norm `sqrt(r · precondition(r))` has fallen by `rtol`."""
    depth, unit = min(max(MAX_HISTORY_ENTRIES // b.size, MIN_DEPTH), MAX_DEPTH), compute_scale(b)

    def take_step(s: _State) -> _State:
        def remove_earlier(step: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            direction, image = s.directions[step % depth], s.images[step % depth]
            factor = jnp.sum(direction * pair[1]) / s.pivots[step % depth]
            return pair[0] - factor * direction, pair[1] - factor * image

        z = precondition(s.residual)
        error = jnp.sqrt(jnp.abs(jnp.sum(z * s.residual)))
        p, q = jax.lax.fori_loop(jnp.maximum(s.steps - depth, 0), s.steps, remove_earlier, (z, apply(z)))
        pivot, index = jnp.sum(p * q), s.steps % depth
        pivot = jnp.where(pivot == 0, jnp.inf, pivot)
        length = jnp.sum(p * s.residual) / pivot
        return _State(
            s.x + length * p,
            s.residual - length * q,
            s.directions.at[index].set(p),
            s.images.at[index].set(q),
            s.pivots.at[index].set(pivot),
            error,
            jnp.where(s.steps == 0, error, s.size),
            s.steps + 1,
        )

    def is_running(s: _State) -> Array:
        return (s.error > rtol * s.size) & (s.steps < max_steps)

    history, one = jnp.zeros((depth, *b.shape), b.dtype), jnp.ones((), b.dtype)
    start = _State(0 * b, b / unit, history, history, jnp.ones(depth, b.dtype), one, 0 * one, jnp.asarray(0))
    end = jax.lax.while_loop(is_running, take_step, start)
    converged = end.error <= rtol * end.size
    return end.x * unit, SolveReport(
        end.steps, end.error * unit, end.size * unit, converged, jnp.asarray(False)
    )
