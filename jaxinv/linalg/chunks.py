"""Map a function of small matrices over many members, in chunks that stay in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.arrays import PyTree

ENTRIES_PER_CHUNK = 2**18  # of the matrices that are factorised at once


def split_into_chunks(members: PyTree, width: int, fill_value: int = 0) -> PyTree:
    """Split the leading axis in two, for matrices of `width` rows. The last chunk is padded."""

    def split(x: Array) -> Array:
        size = min(max(ENTRIES_PER_CHUNK // width**2, 1), max(len(x), 1))
        widths = [(0, -len(x) % size), *[(0, 0)] * (x.ndim - 1)]
        return jnp.pad(x, widths, constant_values=fill_value).reshape(-(-len(x) // size), size, *x.shape[1:])

    return jax.tree.map(split, members)


def map_chunks(function: Callable[[PyTree], PyTree], members: PyTree, width: int) -> PyTree:
    """Return `vmap(function)(members)`. A backward pass recomputes each chunk's matrices."""
    count = len(jax.tree.leaves(members)[0])
    results = jax.lax.map(jax.checkpoint(jax.vmap(function)), split_into_chunks(members, width))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], results)
