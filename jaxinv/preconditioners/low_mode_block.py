"""The one dense block that multigrid carries from level to level."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import matmul
from jaxinv.linalg.frames import AxisSplit, Frame, gather_entries, get_lowest_modes, mix_rows
from jaxinv.preconditioners.grid_transfers import compute_axis_symbol, compute_symbol, get_coarse_shape

SIGNIFICANT_SHARE = 0.3  # of the modes along an axis, above which a smoother includes the block


class LowModeBlock(eqx.Module):
    """A symmetric dense block on the lowest `counts` modes along each axis, split into symmetry classes."""

    blocks: Array
    counts: tuple[int, ...] = eqx.field(static=True)
    split: AxisSplit = eqx.field(static=True)

    def get_frame(self, shape: tuple[int, ...]) -> Frame:
        """Return this block's indices in a mode array of `shape`."""
        index = np.ravel_multi_index(np.ix_(*map(get_lowest_modes, self.counts)), shape, mode="wrap")
        return Frame(jnp.asarray(index.reshape(1, -1)), self.counts, self.split)

    def is_significant(self, shape: tuple[int, ...]) -> bool:
        """Return whether it holds a large share of the frequencies along some axis of `shape`."""
        return any(
            count > 1 and count > SIGNIFICANT_SHARE * n for count, n in zip(self.counts, shape, strict=True)
        )

    def subtract_product(self, y: Array, x: Array) -> Array:
        """Return `y - self @ x`."""
        frame = self.get_frame(x.shape)
        # XLA would take `block @ x` of gathered entries as a product of matrices, which is slower.
        product = jnp.sum(self.blocks * frame.gather_coordinates(x)[:, None], axis=2)
        indexer = y.ravel().at[frame.index]
        options = {"unique_indices": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}
        return indexer.add(-frame.compute_entries(product), **options).reshape(y.shape)

    def bound_eigenvalues(self, diagonal: Array) -> Array:
        """Return an upper bound on the eigenvalues of its sum with `diagonal`, by Gershgorin's theorem."""
        frame = self.get_frame(diagonal.shape)
        occupancy = frame.occupancy.reshape(self.blocks.shape[:2])
        return jnp.max(occupancy * jnp.abs(self.blocks).sum(2)) + gather_entries(diagonal, frame.index).max()

    def coarsen(self, shape: tuple[int, ...], is_smoothed: Array) -> "LowModeBlock":
        """Return its Galerkin product on the next level after one of `shape`."""
        counts, restrictions = tuple(map(min, self.counts, get_coarse_shape(shape))), []
        if counts == self.counts:  # no mode is aliased, so the restriction is diagonal
            symbol = self.get_frame(shape).gather_coordinates(compute_symbol(shape, is_smoothed), 2)
            return LowModeBlock(symbol[:, :, None] * self.blocks * symbol[:, None], counts, self.split)
        for old, new, n, m in zip(self.counts, counts, shape, get_coarse_shape(shape), strict=True):
            is_aliased = (get_lowest_modes(new)[:, None] - get_lowest_modes(old)) % m == 0
            restriction = is_aliased * compute_axis_symbol(n, m, is_smoothed)[get_lowest_modes(old)]
            restrictions.append(matmul(matmul(self.split(new), restriction), self.split(old).mT))
        return LowModeBlock(
            mix_rows(mix_rows(self.blocks, restrictions).mT, restrictions), counts, self.split
        )
