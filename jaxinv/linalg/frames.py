"""Coordinates in which a dense block of low modes decouples into smaller ones.

A block that is invariant under the reversal of any one axis does not couple even modes with odd ones. Over
`d` axes it decouples into `2^d` blocks, one for each class of parities, which cost about `4^d` times less to
factorise.
"""

import functools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

type AxisSplit = Callable[[int], np.ndarray]
"""Maps an axis length `n` to shape `(classes, coordinates, n)`: orthonormal rows, padded with zero rows."""


def split_trivially(n: int) -> np.ndarray:
    """Return the identity split, which has one class."""
    return np.eye(n)[None]


def split_by_side(n: int) -> np.ndarray:
    """Return the split into modes `0, 1, 2, ...` and modes `-1, -2, ...`."""
    k, j = get_lowest_modes(n), np.arange(n // 2 + 1)[:, None]
    return np.array([k == j, (k == -j) & (j > 0)], float)[:n]


def split_by_parity(n: int) -> np.ndarray:
    """Return the split into the normalised sums and differences of opposite modes."""
    sides = split_by_side(n)
    upper, lower = sides[0], sides[1:].sum(0)
    is_paired = lower.any(1, keepdims=True)
    return np.array([upper + lower, is_paired * (upper - lower)])[:n] / np.sqrt(1 + is_paired)


def get_lowest_modes(n: int) -> np.ndarray:
    """Return the `n` integer modes nearest to zero, in ascending order."""
    return np.arange(n) - (n - 1) // 2


class Frame(eqx.Module):
    """Boxes of array entries, each of the given `shape`, with the basis `split` along each axis."""

    index: Int[Array, "box entry"]
    """The distinct flat indices of each box."""
    shape: tuple[int, ...] = eqx.field(static=True)
    split: AxisSplit = eqx.field(static=True)

    @property
    def occupancy(self) -> np.ndarray:
        """For one box, 1 at each coordinate and 0 at each slot that only pads a class, in flat order."""
        return _tabulate_terms(self.shape, self.split, 2)[0][1].sum(0)

    def gather_coordinates(
        self, x: Float[Array, "..."], power: int = 1
    ) -> Float[Array, "box_class coordinate"]:
        """Return the coordinates of `x`. With `power=2`, transform `x` as the diagonal of a matrix."""
        x = gather_entries(x, self.index)
        if self.split is split_trivially:
            return x
        return _combine_terms(x, *_tabulate_terms(self.shape, self.split, power)[0]).reshape(
            len(x) * math.prod(len(self.split(n)) for n in self.shape), -1
        )

    def compute_entries(
        self, coordinates: Float[Array, "box_class coordinate"], power: int = 1
    ) -> Float[Array, "box entry"]:
        """Return the values at `index` for these `coordinates`: the adjoint of `gather_coordinates`."""
        if self.split is split_trivially:
            return coordinates
        terms = _tabulate_terms(self.shape, self.split, power)[1]
        return _combine_terms(coordinates.reshape(len(self.index), -1), *terms)

    def scatter_coordinates(
        self, x: Float[Array, " *shape"], coordinates: Float[Array, "box_class coordinate"], power: int = 1
    ) -> Float[Array, " *shape"]:
        """Return `x` with the entries in the boxes replaced by those that have these `coordinates`."""
        return scatter_entries(x, self.index, self.compute_entries(coordinates, power))


type _Terms = tuple[np.ndarray, np.ndarray]
"""A sparse matrix: each row's column indices and coefficients, both of shape `(terms, rows)`."""


@functools.cache
def _tabulate_terms(shape: tuple[int, ...], split: AxisSplit, power: int) -> tuple[_Terms, _Terms]:
    """Return the map from a box's entries to its coordinates, class by class, and the transposed map."""
    matrices = [split(n) ** power for n in shape]
    rows, columns, values = np.zeros(1, int), np.zeros(1, int), np.ones(1)
    classes, class_count, coordinate_count = np.zeros(1, int), 1, 1
    for matrix in matrices:  # the Kronecker product, in coordinate format
        nonzero = np.nonzero(matrix)
        triples = zip((classes, rows, columns), matrix.shape, nonzero, strict=True)
        classes, rows, columns = (np.add.outer(old * size, new).ravel() for old, size, new in triples)
        values = np.outer(values, matrix[nonzero]).ravel()
        class_count, coordinate_count = class_count * len(matrix), coordinate_count * matrix.shape[1]
    rows = classes * coordinate_count + rows
    return (
        _group_by_row(rows, columns, values, class_count * coordinate_count),
        _group_by_row(columns, rows, values, math.prod(shape)),
    )


def _group_by_row(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int) -> _Terms:
    order = np.argsort(rows, kind="stable")
    term = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    indices, coefficients = (
        np.zeros((term.max() + 1, row_count), np.int32),
        np.zeros((term.max() + 1, row_count)),
    )
    indices[term, rows[order]], coefficients[term, rows[order]] = columns[order], values[order]
    return indices, coefficients


def _combine_terms(x: Array, indices: np.ndarray, coefficients: np.ndarray) -> Array:
    """Apply the sparse matrix to each row of `x`. This compiles to fewer kernels than a product per axis."""
    gathered = x.at[:, indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # JAX would reuse its conversion of the cached array after a change of precision, so it gets a copy.
    products = gathered * coefficients.astype(x.dtype)
    return functools.reduce(jnp.add, jnp.unstack(products, axis=1))  # unlike a reduction, sums fuse


def mix_rows(
    blocks: Float[Array, "block old column"], matrices: Sequence[Array | np.ndarray]
) -> Float[Array, "block new column"]:
    """Transform the rows of `blocks` along each box axis by its matrix, of shape `(classes, new, old)`."""
    axis_count, x = len(matrices), blocks.reshape(-1, *_get_class_major_shape(matrices, 2), blocks.shape[-1])
    axes = list(range(x.ndim))
    for a, matrix in enumerate(matrices):
        output_axes = [x.ndim if axis == 1 + axis_count + a else axis for axis in axes]
        x = jnp.einsum(x, axes, matrix, [1 + a, x.ndim, 1 + axis_count + a], output_axes, precision="highest")
    return x.reshape(len(blocks), -1, blocks.shape[-1])


def _get_class_major_shape(matrices: Sequence[Array | np.ndarray], axis: int) -> list[int]:
    return [matrix.shape[a] for a in (0, axis) for matrix in matrices]


def gather_entries(x: Array, index: ArrayLike) -> Array:
    """Return the entries of `x` at the distinct flat indices `index`."""
    return x.ravel().at[index].get(unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_entries(x: Array, index: ArrayLike, values: Array) -> Array:
    """Return `x` with `values` at the distinct flat indices `index`."""
    indexer = x.ravel().at[index]
    return indexer.set(
        values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    ).reshape(x.shape)
