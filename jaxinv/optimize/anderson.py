"""Anderson acceleration of a fixed-point iteration."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import matmul

HISTORY_LENGTH = 5  # earlier steps that an extrapolation uses, the usual depth; each holds two vectors
MAX_EXTRAPOLATION = 5  # in lengths of the last step


class AndersonHistory(NamedTuple):
    """The latest results of a fixed-point iteration and the steps that led to them, newest first."""

    results: Float[Array, "history n"]
    steps: Float[Array, "history n"]
    length: Int[Array, ""]
    """The number of valid rows."""

    @classmethod
    def make_empty(cls, size: int) -> "AndersonHistory":
        """Return a history for vectors of length `size`."""
        return cls(jnp.zeros((HISTORY_LENGTH, size)), jnp.zeros((HISTORY_LENGTH, size)), jnp.zeros((), int))

    def extrapolate(
        self, result: Float[Array, " n"], step: Float[Array, " n"]
    ) -> tuple[Array, "AndersonHistory"]:
        """Return the offset to the combination of results whose steps cancel, and the new history."""
        is_valid = (jnp.arange(HISTORY_LENGTH) < self.length)[:, None]
        differences = is_valid * (step - self.steps)
        gram = matmul(differences, differences.T)
        ridge = 1e-3 * (jnp.diagonal(gram) + jnp.sum(step**2)) + jnp.finfo(gram.dtype).tiny
        weights = jnp.linalg.solve(gram + jnp.diag(ridge), matmul(differences, step))
        offset = -matmul(weights, is_valid * (result - self.results))
        # An offset that more than reverses the step leads to an unstable fixed point.
        is_useful = jnp.sum((offset + step) * step) > 0
        offset *= jnp.minimum(1, MAX_EXTRAPOLATION * jnp.linalg.norm(step) / jnp.linalg.norm(offset))
        results, steps = (
            jnp.vstack([new, old[:-1]]) for new, old in [(result, self.results), (step, self.steps)]
        )
        history = AndersonHistory(results, steps, jnp.where(is_useful, self.length + 1, 1))
        return jnp.where(is_useful, jnp.nan_to_num(offset), 0), history
