"""A stochastic estimate of the diagonal of a normal matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, infer_shapes
from jaxinv.tracing.adjoints import build_adjoint


def estimate_diagonal(
    forward: Callable[[Array], Array], shapes: PyTree, probes: int
) -> Float[Array, " *shape"]:
    """Estimate `diag(J^T J)` as the mean of `(J^T z)²` over `probes` Rademacher vectors `z`.

    `J` is the matrix of `forward`, for inputs like `shapes`. The estimate is never negative.
    """
    data_shape, apply_adjoint = infer_shapes(forward, shapes), build_adjoint(forward, shapes)

    def add_probe(total: Array, key: Array) -> tuple[Array, None]:
        return total + apply_adjoint(
            jax.random.rademacher(key, data_shape.shape, data_shape.dtype)
        ) ** 2, None

    keys = jax.random.split(jax.random.key(2), probes)
    return jax.lax.scan(add_probe, jnp.zeros(shapes.shape), keys)[0] / probes
