"""The square root of a field's covariance on its padded grid: a diagonal, with blocks on the low modes."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import compute_scale, contract_axis, matmul, reshape_along_axis
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.frames import (
    AxisSplit,
    Frame,
    get_lowest_modes,
    mix_rows,
    scatter_entries,
    split_by_parity,
    split_by_side,
    split_trivially,
)
from jaxinv.spaces.accuracy import compute_jitter
from jaxinv.spaces.embedding import EmbeddingAxis, embed_grid, get_pair_rotation
from jaxinv.spaces.grid import Grid
from jaxinv.transforms.hartley import hartley


def compute_field_root(
    axes: tuple[EmbeddingAxis, ...], amplitude: Float[Array, "*frequency"], mirrored: bool
) -> BlockDiagonal:
    """Return a square root of the covariance of the padded grid's orthonormal Hartley modes.

    If the amplitude is `is_mirrored` along each axis, the same root is stored as smaller blocks.
    """
    padded_axes = [dim for dim, axis in enumerate(axes) if len(axis.low)]
    rows, columns, blocks = [], [], []
    for count in range(1, len(padded_axes) + 1):
        splits = (
            (split_by_parity, split_by_side) if mirrored and count > 1 else (split_trivially, split_trivially)
        )
        axis_subsets = list(itertools.combinations(padded_axes, count))
        shape = (len(axes[padded_axes[0]].low),) * count
        classes = {dim: _split_into_classes(axes[dim], *splits) for dim in padded_axes}
        scaled_covariances = [
            _compute_block_covariances(axes, amplitude, {dim: classes[dim].mixing for dim in low_axes})
            for low_axes in axis_subsets
        ]
        scale, covariance = map(jnp.concatenate, zip(*scaled_covariances, strict=True))
        roots = jnp.split(
            _compute_jittered_cholesky(covariance, math.prod(shape)),
            np.cumsum([len(scales) for scales, _ in scaled_covariances])[:-1],
        )
        rotated = [
            mix_rows(root, [classes[dim].basis for dim in low_axes])
            for root, low_axes in zip(roots, axis_subsets, strict=True)
        ]
        blocks.append(scale[..., None] * jnp.concatenate(rotated))
        rows.append(
            Frame(
                _build_block_indices(axes, axis_subsets, {dim: axes[dim].low for dim in padded_axes}),
                shape,
                splits[0],
            )
        )
        columns.append(
            Frame(
                _build_block_indices(axes, axis_subsets, {dim: classes[dim].latents for dim in padded_axes}),
                shape,
                splits[1],
            )
        )
    lattice = amplitude[tuple(slice(axis.size) for axis in axes)]
    return BlockDiagonal(lattice, tuple(rows), tuple(columns), tuple(blocks))


def rotate_bases(grid: Grid) -> tuple[EmbeddingAxis, ...]:
    """Return `embed_grid(grid)` with the bases for a spectrum that is not mirrored."""
    axes, rotations = embed_grid(grid), [get_pair_rotation(grid, len(axis.low)) for axis in embed_grid(grid)]
    return tuple(
        axis._replace(basis=axis.basis @ rotation, mixing=rotation.T @ axis.mixing)
        for axis, rotation in zip(axes, rotations, strict=True)
    )


class _SymmetryClasses(NamedTuple):
    """An axis's `basis` and `mixing` by symmetry class, and the latent index of each basis vector."""

    basis: Float[np.ndarray, "symmetry mode vector"]
    mixing: Float[np.ndarray, "symmetry vector wave"]
    latents: Int[np.ndarray, " mode"]


def _split_into_classes(axis: EmbeddingAxis, rows: AxisSplit, columns: AxisSplit) -> _SymmetryClasses:
    """Return the basis of `axis`, divided into the symmetry classes of `rows` and `columns`."""
    order, mode_count = np.arange(len(axis.low)), len(axis.low)
    if columns is split_by_side:  # even vectors ascend from the centre, and odd vectors descend
        is_even = np.sum(axis.basis * axis.basis[::-1], 0) > 0
        order = np.r_[order[~is_even][::-1], order[is_even]]
    basis = rows(mode_count) @ axis.basis[:, order] @ columns(mode_count).mT
    return _SymmetryClasses(basis, columns(mode_count) @ axis.mixing[order], axis.low[order])


def _get_high_mode_slice(axis: EmbeddingAxis) -> slice:
    """Return the slice of the lattice modes that belong to no block along `axis`."""
    band = len(axis.low) // 2
    return slice(len(axis.low) - band, axis.size - band)


def _build_block_indices(
    axes: tuple[EmbeddingAxis, ...],
    axis_subsets: list[tuple[int, ...]],
    low_modes: dict[int, Int[np.ndarray, " mode"]],
) -> Int[Array, "block entry"]:
    """Return the flat indices of the modes that are low along exactly the axes of each subset."""
    shape, blocks = tuple(axis.size for axis in axes), []
    for low_axes in axis_subsets:
        index = jnp.zeros((), int)
        for dim, axis in enumerate(axes):
            modes = (
                jnp.asarray(low_modes[dim])
                if dim in low_axes
                else jnp.arange(axis.size)[_get_high_mode_slice(axis)]
            )
            index = index + reshape_along_axis(modes, dim, len(axes)) * math.prod(shape[dim + 1 :])
        index = jnp.moveaxis(index, low_axes, range(-len(low_axes), 0))
        blocks.append(index.reshape(-1, math.prod(len(low_modes[dim]) for dim in low_axes)))
    return jnp.concatenate(blocks)


def _compute_block_covariances(
    axes: tuple[EmbeddingAxis, ...],
    amplitude: Float[Array, "*frequency"],
    mixings: dict[int, Float[np.ndarray, "symmetry vector wave"]],
) -> tuple[Float[Array, "block 1"], Float[Array, "block size size"]]:
    """Return the scales and covariances of the blocks that are low along only the axes of `mixings`."""
    for dim, axis in enumerate(axes):
        if dim in mixings:
            band = len(axis.low) // 2
            positive, _, negative, extra = jnp.split(amplitude, [band + 1, axis.size - band, axis.size], dim)
            amplitude = jnp.concatenate([negative, positive, extra], dim)
        else:
            amplitude = amplitude[(slice(None),) * dim + (_get_high_mode_slice(axis),)]
    node_counts = [mixing.shape[2] for mixing in mixings.values()]
    amplitude = jnp.moveaxis(amplitude, list(mixings), range(-len(node_counts), 0)).reshape(
        -1, math.prod(node_counts)
    )
    scale = compute_scale(amplitude, 1)
    covariance = (amplitude / scale).reshape(-1, *node_counts) ** 2
    for mixing in map(jnp.asarray, mixings.values()):
        products = mixing[:, :, None] * mixing[:, None]
        covariance = jnp.tensordot(covariance, products, (1, 3), precision="highest")
    order = [0, *(axis for first in (1, 2, 3) for axis in range(first, covariance.ndim, 3))]
    class_count, size = (math.prod(mixing.shape[dim] for mixing in mixings.values()) for dim in (0, 1))
    return jnp.repeat(scale, class_count, 0), covariance.transpose(order).reshape(-1, size, size)


def _compute_jittered_cholesky(
    covariance: Float[Array, "block size size"], term_count: int
) -> Float[Array, "block size size"]:
    """Return the Cholesky factor with jitter on the diagonal, since smooth priors are singular."""
    eye, limits = jnp.eye(covariance.shape[-1]), jnp.finfo(covariance.dtype)
    covariance = covariance * (1 + compute_jitter(term_count) * eye) + limits.eps**3 * eye
    return jnp.linalg.cholesky(covariance, symmetrize_input=False)


def compute_pixel_variances(
    axes: tuple[EmbeddingAxis, ...], power: Float[Array, "*frequency"]
) -> Float[Array, "*latent"]:
    """Return the variance of each padded pixel for this squared amplitude.

    It varies a little, since the lattice modes only approximate each node's wave. The squared modulus of such
    a wave is a Fourier series whose coefficients are the autocorrelation of the wave's own.
    """
    for dim, axis in enumerate(axes):
        lattice, nodes = jnp.split(jnp.moveaxis(power, dim, -1), [axis.size], -1)
        power = contract_axis(lattice, axis.weights[None, : axis.size], power.ndim - 1)
        if len(axis.low):
            shifts = get_lowest_modes(2 * len(axis.low) - 1)
            series = np.array([np.correlate(wave, wave, "full") for wave in axis.waves.T]).T
            series = series * (-1.0) ** shifts[:, None] * axis.weights[axis.size :]
            coefficients = contract_axis(nodes, series, power.ndim - 1)
            modes = jnp.zeros_like(lattice).at[..., shifts % axis.size].add(coefficients)
            power = power + jnp.fft.fft(modes).real
        power = jnp.moveaxis(jnp.broadcast_to(power, lattice.shape), -1, dim)
    return power


def compute_covariance_diagonal(root: BlockDiagonal) -> Float[Array, "*latent"]:
    """Return the variance of each pixel whose orthonormal Hartley modes have the covariance `root root^T`.

    That covariance must be invariant under the negation of all frequencies. The variances are then a cosine
    series, whose coefficient `l` is the sum of the covariances of all pairs of modes that differ by `l`.
    """
    shape, powers = root.diagonal.shape, root.diagonal**2
    for frame in root.rows:
        powers = scatter_entries(powers, frame.index, jnp.zeros(frame.index.shape))
    if not root.blocks:
        return jnp.full(shape, powers.mean())
    series, strides = jnp.zeros(powers.size), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for frame, block in zip(root.rows, root.blocks, strict=True):
        sums, first, second = _sum_by_difference(frame, matmul(block, block.mT))
        rows, columns = frame.index[:, first], frame.index[:, second]
        lags = [
            jax.lax.rem(jax.lax.div(rows, stride) - jax.lax.div(columns, stride) + powers.size, n) * stride
            for n, stride in zip(shape, strides, strict=True)
        ]
        series = series.at[sum(lags)].add(sums, mode="promise_in_bounds", wrap_negative_indices=False)
    return (powers.sum() + hartley(series.reshape(shape))) / powers.size


def _sum_by_difference(
    frame: Frame, covariance: Float[Array, "box_class coordinate coordinate"]
) -> tuple[Float[Array, "box difference"], np.ndarray, np.ndarray]:
    """Return the sums along the diagonals of each box's matrix, and a row and a column on each diagonal."""
    splits, rank = [frame.split(n) for n in frame.shape], len(frame.shape)
    x = covariance.reshape(-1, *(split.shape[axis] for axis in (0, 1, 1) for split in splits))
    x = x.transpose(0, *(1 + axis + rank * kind for axis in range(rank) for kind in range(3)))
    for split, n in zip(splits, frame.shape, strict=True):
        diagonals = np.stack([np.eye(n, k=-lag) for lag in range(1 - n, n)])
        sums = np.einsum("cai,lij,cbj->cabl", split, diagonals, split, optimize=True)
        x = jnp.tensordot(x, sums, ((1, 2, 3), (0, 1, 2)), precision="highest")
    lags = np.meshgrid(*(np.arange(1 - n, n) for n in frame.shape), indexing="ij")
    first, second = (
        np.ravel_multi_index([np.maximum(sign * lag, 0).ravel() for lag in lags], frame.shape)
        for sign in (1, -1)
    )
    return x.reshape(len(x), -1), first, second
