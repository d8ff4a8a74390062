"""Matrices that are diagonal except for some small dense blocks."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul
from jaxinv.linalg.frames import Frame


class BlockDiagonal(eqx.Module):
    """A linear operator on arrays of the shape of `diagonal`.

    Instead of the diagonal, `blocks[g]` maps the coordinates in `columns[g]` to those in `rows[g]`. Both
    frames span the same indices. Groups are ordered by size, and no index is in two boxes.
    """

    diagonal: Float[Array, " *shape"]
    rows: tuple[Frame, ...] = ()
    columns: tuple[Frame, ...] = ()
    blocks: tuple[Float[Array, "block row column"], ...] = ()

    def __matmul__(self, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        y = self.diagonal * x
        for rows, columns, block in zip(self.rows, self.columns, self.blocks, strict=True):
            y = rows.scatter_coordinates(y, matmul(block, columns.gather_coordinates(x)[..., None])[..., 0])
        return y

    @property
    def T(self) -> "BlockDiagonal":
        """The transposed operator."""
        return BlockDiagonal(self.diagonal, self.columns, self.rows, tuple(block.mT for block in self.blocks))

    def compose(self, inner: "BlockDiagonal") -> "BlockDiagonal":
        """Return `self @ inner`, for an `inner` whose rows are in the frames `self.columns`."""
        diagonal = self.diagonal * inner.diagonal.reshape(self.diagonal.shape)
        blocks = (matmul(a, b) for a, b in zip(self.blocks, inner.blocks, strict=True))
        return BlockDiagonal(diagonal, self.rows, inner.columns, tuple(blocks))

    def scale_rows(self, factors: Float[Array, " *#shape"]) -> "BlockDiagonal":
        """Return `diag(factors) @ self`. Rows that a frame mixes are scaled by their mean factor."""
        factors = jnp.broadcast_to(factors, self.diagonal.shape)
        blocks = (
            rows.gather_coordinates(factors, 2)[..., None] * block
            for rows, block in zip(self.rows, self.blocks, strict=True)
        )
        return BlockDiagonal(factors * self.diagonal, self.rows, self.columns, tuple(blocks))
