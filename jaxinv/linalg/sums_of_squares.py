"""Roots of long sums of squares, without overflow and in bounded memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jaxinv.core.arrays import PyTree, infer_shapes, make_zeros, norm
from jaxinv.linalg.dense import MAX_BATCH_ENTRIES


def compute_batched_norm(compute_term: Callable[[Array], PyTree], count: int, width: int) -> PyTree:
    """Return the elementwise `sqrt(sum(|compute_term(j)|²))` over `j < count`.

    `width` is the number of array entries that one term allocates, which sets the batch size.
    """

    def compute_batch(batch: Array) -> PyTree:
        terms = jax.vmap(lambda j: jax.tree.map(lambda x: (j < count) * x, compute_term(j)))(batch)
        return jax.tree.map(lambda x: norm(x, axis=0), terms)

    return accumulate_norm(compute_batch, split_into_batches(count, width))


def split_into_batches(count: int, width: int) -> Int[Array, "batch index"]:
    """Return equal batches of indices, for terms of `width` entries each. The last may run beyond `count`."""
    batch_count = math.ceil(count / max(MAX_BATCH_ENTRIES // width, 1))
    return jnp.arange(batch_count * math.ceil(count / batch_count)).reshape(batch_count, -1)


def accumulate_norm(function: Callable[[Array], PyTree], inputs: Shaped[Any, "term ..."]) -> PyTree:
    """Return the elementwise norm of `function(x)` over the `x` in `inputs`, evaluated in sequence."""

    def add_term(total: PyTree, x: Array) -> tuple[PyTree, None]:
        return jax.tree.map(lambda a, b: norm(jnp.stack([a, b]), axis=0), total, function(x)), None

    return jax.lax.scan(jax.checkpoint(add_term), make_zeros(infer_shapes(function, inputs[0])), inputs)[0]
