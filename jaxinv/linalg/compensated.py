"""Sums and products in twice the precision of float32, by error-free transformations.

Every product that enters a compensated sum is exact, so the result does not depend on whether the
compiler contracts it into a fused multiply-add.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import is_traced
from jaxinv.core.containers.values import as_numpy
from jaxinv.linalg.small_matrices import MAX_UNROLLED_SIZE

EPSILON = float(np.finfo(np.float32).eps)


class Pair(NamedTuple):
    """The unevaluated sum `high + low`."""

    high: Float[Array, " *shape"]
    low: Float[Array, " *shape"]

    def add(self, term: Float[Array, "..."]) -> "Pair":
        """Return `self + term`, with the rounding error of the addition accumulated in `low`."""
        high, error = add_exactly(self.high, term)
        return Pair(high, self.low + error)

    def add_pair(self, term: "Pair") -> "Pair":
        """Return `self + term`."""
        high, low = self.add(term.high)
        return Pair(high, low + term.low)

    def add_product(self, matrix: "Pair", vector: "Pair") -> "Pair":
        """Return `self + matrix @ vector` for float32 shapes `(..., m, k)` and `(..., k)`."""

        def add_column(total: Pair, factors: tuple[Pair, Pair]) -> tuple[Pair, None]:
            a, b = factors[0], Pair(*(x[..., None] for x in factors[1]))
            (a_head, a_tail), (b_head, b_tail) = _split_mantissa(a.high), _split_mantissa(b.high)
            high, low = total.add(a_head * b_head).add(a_head * b_tail + a_tail * b_head)
            return Pair(high, low + (a_tail * b_tail + a.low * b.high + a.high * b.low)), None

        shape = jnp.broadcast_shapes(self.high.shape, matrix.high.shape[:-1], (*vector.high.shape[:-1], 1))
        total = Pair(*(jnp.broadcast_to(x, shape) for x in self))
        column_count = vector.high.shape[-1]
        if column_count > MAX_UNROLLED_SIZE:
            columns = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), (matrix, vector))
            return jax.lax.scan(add_column, total, columns)[0]
        for index in range(column_count):
            total, _ = add_column(total, jax.tree.map(lambda x, i=index: x[..., i], (matrix, vector)))
        return total

    def evaluate(self) -> Float[Array, "..."]:
        """Return the sum, rounded once."""
        return self.high + self.low


def add_exactly(a: Float[Array, " *#shape"], b: Float[Array, " *#shape"]) -> Pair:
    """Return `a + b` rounded, and its exact rounding error (Knuth's two-sum)."""
    high = a + b
    b_part = high - a
    return Pair(high, (a - (high - b_part)) + (b - b_part))


def make_pair(high: Float[Array, " *shape"], low: Float[Array, "..."] | None = None) -> Pair:
    """Pair `high` with its stored rounding error `low`, which has no derivative.

    A `low` whose shape or magnitude shows that `high` has since been replaced is discarded.
    """
    if low is None or low.shape != high.shape:
        return Pair(high, jnp.zeros_like(high))
    return Pair(high, jax.lax.stop_gradient(jnp.where(jnp.abs(low) <= EPSILON * jnp.abs(high), low, 0)))


def compute_conversion_error(
    original: Any, converted: Float[Array, " *shape"]
) -> Float[Array, " *shape"] | None:
    """Return `original - converted` where `converted` is `as_array(original)` in float32, else None."""
    if converted.dtype != jnp.float32:
        return None
    if isinstance(original, jax.Array) or is_traced(original):
        return jnp.zeros_like(converted)
    values = as_numpy(original).reshape(converted.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        error = (values - values.astype(np.float32)).astype(np.float32)
    return cast("Array", np.where(np.isfinite(error), error, np.float32(0)))


def compute_conversion_errors(originals: dict[str, Any], converted: dict[str, Any]) -> dict[str, Array]:
    """Apply `compute_conversion_error` to each entry of `originals` that was converted to float32."""
    errors = {
        name: compute_conversion_error(x, converted[name]) for name, x in originals.items() if x is not None
    }
    return jax.device_put({name: error for name, error in errors.items() if error is not None})


def _split_mantissa(x: Float[Array, " *shape"]) -> tuple[Float[Array, " *shape"], Float[Array, " *shape"]]:
    """Return `x` rounded to 12 significant bits, and the remainder, which has at most 11."""
    head = jax.lax.reduce_precision(jax.lax.stop_gradient(x), exponent_bits=8, mantissa_bits=11)
    return head, x - head
