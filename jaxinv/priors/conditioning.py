"""Condition a prior on a whitened linear measurement."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import count_reals, matmul, norm, unflatten
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.linalg.dense import MAX_DENSE_ENTRIES, DenseFactor, check_dense_size
from jaxinv.priors.base import Measurement

check_result_size = functools.partial(check_dense_size, limit=MAX_DENSE_ENTRIES // 4)
"""Rejects a dense result that is too large. A factorisation holds about four matrices of its size."""

# The error of a diagonal approximation of `J^T J` that counts as rounding, in eps per element. A chosen
# margin for the rounding of an orthogonal transform and its adjoint.
MAX_COUPLING_ERROR = 1e3


def apply_gain(factor: DenseFactor, data: Float[Array, "*batch data"]) -> Float[Array, "*batch unknown"]:
    """Apply `(1 + J^T J)^-1 J^T` to the last axis of `data`, as a product of the two blocks of `Q`."""
    top, bottom = jnp.split(factor.q, [max(factor.matrix.shape)])
    data_block, latent_block = (bottom, top) if factor.is_wide else (top, bottom)
    return matmul(matmul(data, data_block), latent_block.T)


def reduce_to_elements(
    measurement: Measurement, signal: jax.ShapeDtypeStruct
) -> tuple[Inexact[Array, "*signal"], Float[Array, "*signal"], Float[Array, ""], Faults]:
    """Reduce `measurement` to one datum and one inverse variance for each element of `signal`.

    Also return the term of `log p(d)` that does not depend on the signal, and a fault that applies unless
    `J^T J` is diagonal.
    """
    data, jacobian, adjoint = measurement.whitened_data, measurement.apply_jacobian, measurement.apply_adjoint
    weights = adjoint(jacobian(jnp.ones(count_reals(signal))))
    estimate = adjoint(data) / jnp.where(weights > 0, weights, 1)
    weight, faults = weights[: signal.size], {}
    if not measurement.is_pointwise():  # `J^T J` may still be diagonal, as for an orthogonal transform
        diagonal = jnp.tile(weight, len(weights) // signal.size)
        scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
        probe = jax.random.normal(jax.random.key(0), weights.shape) / scale
        error = norm((adjoint(jacobian(probe)) - diagonal * probe) / scale)
        tolerance = MAX_COUPLING_ERROR * jnp.finfo(probe.dtype).eps * math.sqrt(probe.size)
        message = (
            "The response or the noise of `likelihood` couples the independent elements of `prior`, and "
            "there are too many combinations for an exact posterior. Use lmmse."
        )
        faults = {Fault(Status.invalid_response, message): error > tolerance}
    log_constant = -jnp.sum((data - jacobian(estimate)) ** 2) / 2
    return unflatten(signal, estimate), weight.reshape(signal.shape), log_constant, faults
