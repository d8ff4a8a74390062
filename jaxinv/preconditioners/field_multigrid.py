"""Reduce the latent precision `A = 1 + J^T J` of a field on a grid to a problem for multigrid.

For a field with modes `T xi` under the weight `W`, add white noise of variance `1 / c` to the field and
subtract as much from the noise. The posterior is unchanged, but the field's precision `P = (T T^T + 1/c)^-1`
is now bounded, whatever the spectrum:

    A^-1 = (1 + c T^T T)^-1 + T^T P (P + W')^-1 P T,        1 / W' = 1 / W - 1 / c

A V-cycle approximates `(P + W')^-1`. Where `W` is nearly uniform, its mean makes `A^-1` diagonal instead.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import compute_scale, matmul
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.preconditioners.base import PROBED_SAFETY_FACTOR, PROVEN_SAFETY_FACTOR, Preconditioner
from jaxinv.preconditioners.low_mode_block import LowModeBlock
from jaxinv.preconditioners.normal_form import NormalForm
from jaxinv.preconditioners.readout import Readout, StdTerm
from jaxinv.preconditioners.v_cycle import Multigrid, build_multigrid, needs_multigrid
from jaxinv.preconditioners.v_cycle_root import VCycleRoot
from jaxinv.spaces.embedding import DenseGrid, embed_grid
from jaxinv.transforms.hartley import convolve_modes, hartley

WEIGHT_CAP_FACTOR = 1.1  # `c` over the largest weight, which bounds `W'` by 10 c


class FieldMultigrid(Preconditioner):
    """The formula above, in units where `c = 1`."""

    prior_part: BlockDiagonal
    prior_roots: tuple[Array, ...]
    """Square roots of the blocks of `prior_part`."""
    prolongation: BlockDiagonal
    phase: Array | None
    """The orthogonal part of a convolution that was folded into the field."""
    multigrid: Multigrid | None
    """None is the identity."""

    def __call__(self, r: Array, /) -> Array:
        r = r.reshape(self.prior_part.diagonal.shape)
        modes = self.prolongation.T @ r
        if self.multigrid is not None:
            modes = self.multigrid(modes if self.phase is None else convolve_modes(self.phase, modes))
        return (self.prior_part @ r + self._prolongate(modes)).ravel()

    def _prolongate(self, modes: Array) -> Array:
        return self.prolongation @ (modes if self.phase is None else convolve_modes(self.phase.conj(), modes))

    def measure_std(self, readout: Readout) -> StdTerm:
        if self.multigrid is None:
            return readout.probe_root(self.prolongation)
        prior = self.prior_part
        prior_root = BlockDiagonal(jnp.sqrt(prior.diagonal), prior.rows, prior.columns, self.prior_roots)
        root = VCycleRoot(self.multigrid, prior.diagonal.shape, len(prior.blocks), readout.seed)
        return readout.probe_groups(
            lambda *indices: self._prolongate(root.compute_column(*indices)),
            (root.group_count, root.colour_count),
            readout.measure_stationary_root(prior_root),
        )


class WeightedField(eqx.Module):
    """A field under a normal form, in units where `c = 1`."""

    root: BlockDiagonal
    weight: Array
    phase: Array | None
    counts: tuple[int, ...] = eqx.field(static=True)
    is_dense: bool = eqx.field(static=True)
    safety_factor: float = eqx.field(static=True)

    def __init__(self, field: GridField, form: NormalForm) -> None:
        cap = WEIGHT_CAP_FACTOR * form.weight.max()
        gain, self.phase = 1 if form.gain is None else form.gain, None
        if field.transfer is not None:
            size = jnp.sqrt(field.transfer.real**2 + field.transfer.imag**2)
            gain, self.phase = gain * size, jnp.where(size > 0, field.transfer * (1 / size), 1)
        self.root = field.root.scale_rows(jnp.sqrt(cap) / field.unit * gain)
        self.weight = form.weight / compute_scale(cap)
        self.counts = tuple(len(axis.low) or 1 for axis in embed_grid(field.grid))
        self.is_dense = isinstance(field.grid, DenseGrid)
        self.safety_factor = PROVEN_SAFETY_FACTOR if form.is_proven else PROBED_SAFETY_FACTOR

    @property
    def is_padded(self) -> bool:
        """Whether any axis is not periodic."""
        return bool(self.root.blocks)

    @property
    def is_uniform(self) -> Array:
        """Whether all weights are equal, so that `invert_uniform` is exact on a periodic grid."""
        return self.weight.min() >= (1 - 8 * jnp.finfo(self.weight.dtype).eps) * self.weight.max()

    def invert_uniform(self, weight: Array | float) -> Array:
        """Return the diagonal of `A^-1` for this `weight` at every pixel."""
        return 1 / (1 + self.root.diagonal.ravel() ** 2 * weight)

    @property
    def needs_multigrid(self) -> Array:
        """Whether multigrid is faster than preconditioning with `invert_uniform`."""
        return needs_multigrid(1 / (self.root.diagonal**2 + jnp.finfo(self.weight.dtype).eps), self.weight)

    def build_multigrid(self) -> FieldMultigrid:
        """Return the multigrid preconditioner, or the exact inverse for a dense root."""
        traits: dict[str, Any] = {"route": "multigrid-cg", "safety_factor": self.safety_factor}
        if self.is_dense:
            zero, root = _invert_dense(self.root, self.weight)
            return FieldMultigrid(zero, (), root, None, None, **traits)
        prior_part, prior_roots, prolongation, precision = _compute_capped_factors(self.root)
        main, low_modes = precision.diagonal, None
        for frame, blocks in zip(precision.rows, precision.blocks, strict=True):
            main = frame.scatter_coordinates(main, jnp.diagonal(blocks, axis1=1, axis2=2), 2)
        if self.is_padded:  # the last group holds the modes that are low along every padded axis
            frame, blocks = precision.rows[-1], precision.blocks[-1]
            blocks -= frame.gather_coordinates(main, 2)[..., None] * jnp.eye(blocks.shape[-1])
            low_modes = LowModeBlock(blocks[: len(blocks) // len(frame.index)], self.counts, frame.split)
        return FieldMultigrid(
            prior_part,
            prior_roots,
            prolongation,
            self.phase,
            build_multigrid(main, low_modes, self.weight / (1 - self.weight)),
            **traits,
        )


def _invert_dense(root: BlockDiagonal, weight: Array) -> tuple[BlockDiagonal, BlockDiagonal]:
    """Return `A^-1 = R^-1 R^-T` from `[sqrt(W) H T; 1] = QR`, for a root `T` that is one block."""
    size, identity = weight.size, jnp.eye(weight.size)
    pixels = hartley(root.blocks[0].reshape(*weight.shape, size), range(weight.ndim)).reshape(size, size)
    triangle = jnp.linalg.qr(
        jnp.vstack([jnp.sqrt(weight.reshape(size, 1) / size) * pixels, identity]), mode="r"
    )
    inverse, zero = jax.scipy.linalg.solve_triangular(triangle, identity), jnp.zeros_like(weight)
    return BlockDiagonal(zero), BlockDiagonal(zero, root.columns, root.columns, (inverse[None],))


def _compute_capped_factors(
    root: BlockDiagonal,
) -> tuple[BlockDiagonal, tuple[Array, ...], BlockDiagonal, BlockDiagonal]:
    """Return `(1 + T^T T)^-1` and the roots of its blocks, `T^T (1 + T T^T)^-1` and `(1 + T T^T)^-1`."""
    prior_roots, prolongations, precisions = [], [], []
    for block in root.blocks:
        # All three are products of the quarters of an orthogonal matrix, with no cancellation.
        size = block.shape[-1]
        stacked = jnp.concatenate([block, jnp.broadcast_to(jnp.eye(size), block.shape)], axis=-2)
        top, bottom = jnp.split(_compute_orthogonal_factor(stacked), 2, axis=-2)
        (signal, complement), inverse = jnp.split(top, 2, axis=-1), bottom[..., :size]
        prior_roots.append(inverse)
        prolongations.append(matmul(inverse, signal.mT))
        precisions.append(matmul(complement, complement.mT))
    diagonal = 1 / (1 + root.diagonal**2)
    return (
        BlockDiagonal(diagonal, root.columns, root.columns, tuple(matmul(x, x.mT) for x in prior_roots)),
        tuple(prior_roots),
        BlockDiagonal(root.diagonal * diagonal, root.columns, root.rows, tuple(prolongations)),
        BlockDiagonal(diagonal, root.rows, root.rows, tuple(precisions)),
    )


def _compute_orthogonal_factor(matrix: Array) -> Array:
    """Return the complete `Q` of a tall matrix. Matrix products form it several times faster than `qr`."""
    rows, columns = matrix.shape[-2:]
    reflectors = jnp.tril(jnp.linalg.qr(matrix, mode="raw")[0].mT, -1) + jnp.eye(rows, columns)
    triangle = matmul(reflectors.mT, reflectors) * (1 - jnp.eye(columns) / 2)
    return jnp.eye(rows) - matmul(reflectors, jax.scipy.linalg.solve_triangular(triangle, reflectors.mT))
