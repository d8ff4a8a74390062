"""A sparse inverse Cholesky factor of a covariance matrix `C` (Vecchia 1988).

Row `i` of `U` regresses variable `i` on its nearest predecessors, so `U^T U` approximates `C^-1`, and its
determinant is known. A group of rows shares one small factorisation (Schäfer, Katzfuss and Owhadi 2021). It
needs only distances and entries of `C`, so it serves any space.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.linalg.chunks import ENTRIES_PER_CHUNK
from jaxinv.linalg.neighbours import Groups

JITTER = 2  # times eps and the block's size is added to the diagonal, relative to it


class SparseInverseCholesky(eqx.Module):
    """`U`, whose rows are indexed by group and member. Rows of unused slots are zero."""

    columns: Int[Array, "group column"]
    rows: Float[Array, "group member column"]
    log_determinant: Float[Array, ""]
    """Of `(U^T U)^-1`."""
    trace: Float[Array, ""]
    """Of `U C U^T`, which is the number of rows but for the jitter."""
    trace_error: Float[Array, ""]
    """An estimate of the rounding error of `trace`."""
    size: int = eqx.field(static=True)

    def __init__(self, groups: Groups, size: int, compute_block: Callable[[Array], Array]) -> None:
        """`compute_block(i)` returns `C[i][:, i]`, with any values where `i` is `size`."""
        self.columns, self.size = groups.columns, size
        (group_count, width), member_count = self.columns.shape, groups.members.shape[1]
        eye, jitter = jnp.eye(width), JITTER * width * jnp.finfo(jnp.zeros(()).dtype).eps

        def factorise_group(columns: Array) -> tuple[Array, Array]:
            is_used = columns < size
            block = jnp.where(is_used & is_used[:, None], compute_block(columns), eye)
            root = jnp.linalg.cholesky(block * (1 + jitter * eye), symmetrize_input=False)
            rows = jax.lax.linalg.triangular_solve(root, eye[-member_count:] * is_used, lower=True)
            log_determinant = 2 * jnp.sum(
                is_used[-member_count:] * jnp.log(jnp.diagonal(root)[-member_count:])
            )
            return rows, jnp.stack([log_determinant, jnp.sum(rows**2 * jnp.diagonal(block))])

        chunk_size = min(max(ENTRIES_PER_CHUNK // width**2, 1), group_count)

        def factorise_chunk(i: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
            start = jnp.minimum(i * chunk_size, group_count - chunk_size)
            new = jax.vmap(factorise_group)(jax.lax.dynamic_slice_in_dim(self.columns, start, chunk_size))
            return jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), results, new
            )

        zeros = jnp.zeros((group_count, member_count, width)), jnp.zeros((group_count, 2))
        used_count = jnp.max(jnp.arange(1, group_count + 1) * (groups.members < size).any(1))
        self.rows, sums = jax.lax.fori_loop(0, -(-used_count // chunk_size), factorise_chunk, zeros)
        self.log_determinant, sensitivity = sums.sum(0)
        self.trace = jnp.sum(groups.members < size) - jitter * sensitivity
        self.trace_error = jnp.finfo(sums.dtype).eps * sensitivity

    @property
    def is_row_used(self) -> Array:
        """A mask with the shape of `apply`'s result."""
        return self.columns[:, -self.rows.shape[1] :] < self.size

    def apply(self, x: Float[Array, " size"]) -> Float[Array, "group member"]:
        """Return `U x`."""
        return jnp.sum(
            self.rows * x.at[self.columns].get(mode="clip", wrap_negative_indices=False)[:, None], 2
        )

    def apply_transpose(self, y: Float[Array, "group member"]) -> Float[Array, " size"]:
        """Return `U^T y`."""
        indexer = jnp.zeros(self.size, y.dtype).at[self.columns]
        return indexer.add(jnp.sum(self.rows * y[:, :, None], 1), mode="drop", wrap_negative_indices=False)
