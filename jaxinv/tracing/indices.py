"""Indexing operations, and how to perturb their results where an index is out of range.

JAX clamps such a read but drops it from the adjoint, fills it with NaN, or drops a write, with no error.
`checkify` finds these, but also those that the function discards, as `map_coordinates` does, or requests
with `mode=`. So the test here is whether a result changes with what they return.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.lax import GatherScatterMode
from jaxtyping import Array, Bool

from jaxinv.tracing.sources import find_index_call

# Times `1 + |value|`, the replacement for a value read out of range. It is a chosen margin above the rounding
# of any offset that does not also erase the signal.
PERTURBATION_FACTOR = 1e3


def is_unchecked_index(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` indexes an array without an explicit mode for indices out of range."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("gather", "dynamic_slice") and not name.startswith("scatter"):
        return False
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.number):  # pyright: ignore
        return False
    method, has_mode = find_index_call(eqn) or ("get", False)
    if params.get("mode") == GatherScatterMode.PROMISE_IN_BOUNDS:
        return name == "gather" or method != "get"
    if has_mode:
        return False
    if name.startswith("scatter"):
        return method != "get"  # JAX's own writes, as in `segment_sum`, are documented to drop
    if name == "gather" and params["mode"] == GatherScatterMode.FILL_OR_DROP:
        fill_value = params["fill_value"]  # NaN or the least integer, unless the user chose it
        return fill_value is None or not abs(fill_value) < 2**31 - 1
    # Under `vmap` a `dynamic_slice` becomes a gather that clips and collapses no axis.
    is_slice = name == "dynamic_slice" or not params["dimension_numbers"].collapsed_slice_dims
    return is_slice and 1 in params["slice_sizes"]


def perturb_result(
    primitive: core.Primitive, params: dict[str, Any], operands: Sequence[Array], perturbed: Bool[Array, ""]
) -> Array:
    """Evaluate an indexing operation so that, if `perturbed`, only what is out of range changes."""
    if primitive.name.startswith("scatter"):
        clipped, dropped = (
            primitive.bind(*operands, **params | {"mode": mode, "unique_indices": False})
            for mode in (GatherScatterMode.CLIP, GatherScatterMode.FILL_OR_DROP)
        )
        return jnp.where(perturbed, clipped, dropped)
    array, *indices = operands
    sizes = params["slice_sizes"]
    if primitive.name == "gather":
        value = primitive.bind(*operands, **params | {"mode": GatherScatterMode.CLIP})
        all_false, axes = jnp.zeros(array.shape, bool), params["dimension_numbers"]
        is_out_of_range = jax.lax.gather(all_false, indices[0], axes, sizes, mode="fill", fill_value=True)
    else:
        value, axes = primitive.bind(*operands, **params), zip(indices, array.shape, sizes, strict=True)
        is_out_of_range = jnp.any(jnp.array([(i < 0) | (i >= n) for i, n, size in axes if size == 1]))
    if jnp.issubdtype(value.dtype, jnp.integer):  # it may be an index itself
        return jnp.where(perturbed & is_out_of_range, jnp.where(value > 0, value - 1, value + 1), value)
    return jnp.where(perturbed & is_out_of_range, PERTURBATION_FACTOR * (1 + jnp.abs(value)), value).astype(
        value.dtype
    )
