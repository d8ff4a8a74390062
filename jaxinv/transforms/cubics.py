"""A smooth function of one variable, as a table of Hermite's cubics on equal intervals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def fit_cubics(
    values: Float[Array, " node"], rises: Float[Array, " interval"], slopes: Float[Array, " node"]
) -> Float[Array, "interval 4"]:
    """Return the coefficients. `rises` are the differences of the `values`, and `slopes` are per interval."""
    start, end = slopes[:-1], slopes[1:]
    table = jnp.stack([values[:-1], start, 3 * rises - 2 * start - end, start + end - 2 * rises], 1)
    return jax.lax.optimization_barrier(table)  # or XLA might recompute an entry at each use


def evaluate_cubics(table: Float[Array, "interval 4"], x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the function at `x`, which runs from 0 to 1 over the table and is clipped to that."""
    position = jnp.clip(x, 0, 1) * len(table)
    index = jnp.minimum(position.astype(jnp.int32), len(table) - 1)
    t, rows = position - index, table.at[index].get(mode="clip", wrap_negative_indices=False)
    return rows[..., 0] + t * (rows[..., 1] + t * (rows[..., 2] + t * rows[..., 3]))
