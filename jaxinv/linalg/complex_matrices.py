"""Convert matrices over the real system to matrices over the user's real or complex arrays."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import PyTree, unflatten


def ravel_tree(tree: PyTree) -> Inexact[Array, " size"]:
    """Concatenate all entries of `tree` into one real or complex vector."""
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(tree)])


def as_complex(
    matrix: Float[Array, "real_row real_column"], rows: PyTree, columns: PyTree
) -> Inexact[Array, "row column"]:
    """Return the complex-linear part of `matrix`, which maps `flatten(columns)` to `flatten(rows)`."""
    matrix = jax.vmap(lambda x: ravel_tree(unflatten(rows, x)), 1, 1)(matrix)
    convert_rows = jax.vmap(lambda x: ravel_tree(unflatten(columns, x)).conj())
    return (
        convert_rows(matrix.real) + 1j * convert_rows(matrix.imag)
        if jnp.iscomplexobj(matrix)
        else convert_rows(matrix)
    )
