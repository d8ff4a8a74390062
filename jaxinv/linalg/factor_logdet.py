"""The part of `log det C` that an approximate inverse root `U` leaves: `tr log B`, for `B = U C U^T`.

Where the trace of `B` is known, each probe's `z B z` is a control variate for its `z log(B) z`. It removes
the error of first order in `B - 1`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.random import Seed, draw_signs
from jaxinv.linalg.cg import Operator
from jaxinv.linalg.lanczos import probe_logarithm

MIN_PROBE_COUNT, MAX_PROBE_COUNT = 8, 256  # by default; fewer estimate their own error too poorly
TARGET_ERROR = 1.5  # of the determinant up to `TARGET_SIZE` variables, and so half of that in an evidence
TARGET_SIZE = 20_000  # beyond it the target grows as the root of the size
TRUNCATION_SHARE = 0.3  # of the target error, for the Lanczos quadrature


class WhitenedMatrix(NamedTuple):
    """`B`, with what is known of it."""

    apply: Operator
    is_row_used: Array
    """False for rows that are only padding."""
    size: int
    trace: Array | float
    trace_error: Array | float


def estimate_remainder(matrix: WhitenedMatrix, seed: Seed, probe_count: int | None) -> tuple[Array, Array]:
    """Return `tr log B` and its standard error, by default from as many probes as `TARGET_ERROR` needs."""
    target = TARGET_ERROR * max(matrix.size / TARGET_SIZE, 1) ** 0.5
    least, most = (MIN_PROBE_COUNT, MAX_PROBE_COUNT) if probe_count is None else (max(probe_count, 4),) * 2

    def add_probe(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, table = state
        z = matrix.is_row_used * draw_signs(seed, count, matrix.is_row_used.shape, float)
        estimate = probe_logarithm(matrix.apply, z, TRUNCATION_SHARE * target / matrix.size)
        control = jnp.sum(z * (matrix.apply(z) - z)) + (matrix.is_row_used.sum() - matrix.trace)
        return count + 1, table.at[count].set(jnp.stack([estimate.value, control, estimate.bias]))

    def summarise_probes(count: Array, table: Array) -> tuple[Array, Array]:
        means = table.sum(0) / count
        values, controls, _ = jnp.where(jnp.arange(most)[:, None] < count, table - means, 0).T
        spread = jnp.sum(controls**2) + (count * matrix.trace_error) ** 2
        slope = jnp.clip(jnp.sum(values * controls) / jnp.where(spread > 0, spread, 1), 0, 1)
        # The factor is the variance of Student's t, with a slope that is itself estimated.
        variance = jnp.sum((values - slope * controls) ** 2) / (count * (count - 3))
        return means[0] - slope * means[1], jnp.sqrt(
            variance + (slope * matrix.trace_error) ** 2 + means[2] ** 2
        )

    def is_running(state: tuple[Array, Array]) -> Array:
        count, table = state
        floor = 2 * table[:, 2].sum() / count  # more probes cannot remove the bias
        return (count < least) | ((count < most) & (summarise_probes(*state)[1] > jnp.maximum(target, floor)))

    return summarise_probes(
        *jax.lax.while_loop(is_running, add_probe, (jnp.asarray(0), jnp.zeros((most, 3))))
    )
