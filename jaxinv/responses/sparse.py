"""A common coordinate format for the sparse matrices of SciPy and JAX."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Inexact, Int, Shaped

from jaxinv.core.arrays import as_array


class Sparse(eqx.Module):
    """A matrix with `values` at the in-range indices `(rows, columns)`. Duplicate entries are summed."""

    values: Inexact[Array, " entry"]
    rows: Int[Array, " entry"]
    columns: Int[Array, " entry"]
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, matrix: Any) -> None:
        self.shape = tuple(map(int, matrix.shape))
        values, rows, columns = _extract_coo_entries(matrix)
        # JAX pads its matrices with entries that are out of range.
        in_range = (rows < self.shape[0]) & (columns < self.shape[1])
        self.values = jnp.where(in_range, as_array(values), 0)
        self.rows, self.columns = (jnp.where(in_range, index, 0) for index in (rows, columns))

    def __matmul__(self, x: Inexact[Array, " unknown"]) -> Inexact[Array, " data"]:
        terms = self.values * x.at[self.columns].get(mode="promise_in_bounds", wrap_negative_indices=False)
        result = jnp.zeros(self.shape[0], terms.dtype).at[self.rows]
        return result.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def is_sparse(matrix: object) -> bool:
    """Return whether `matrix` is from `scipy.sparse` or `jax.experimental.sparse`, importing neither."""
    return hasattr(matrix, "todense")


def _extract_coo_entries(matrix: Any) -> tuple[Shaped[Any, " entry"], Int[Any, " entry"], Int[Any, " entry"]]:
    """Return the values, row indices and column indices of a sparse `matrix`."""
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
        return matrix.data, matrix.row, matrix.col
    from jax.experimental import sparse

    if isinstance(matrix, sparse.COO):
        return matrix.data, matrix.row, matrix.col
    if isinstance(matrix, sparse.CSR | sparse.CSC):
        major = jnp.searchsorted(matrix.indptr, jnp.arange(matrix.nse), side="right") - 1
        return (
            (matrix.data, major, matrix.indices)
            if isinstance(matrix, sparse.CSR)
            else (matrix.data, matrix.indices, major)
        )
    matrix = matrix.to_bcoo() if isinstance(matrix, sparse.BCSR) else matrix
    matrix = matrix.update_layout(n_batch=0, n_dense=0)
    return matrix.data, matrix.indices[:, 0], matrix.indices[:, 1]
