"""Validation and conversion of signals and coordinates on a grid."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import as_array, is_traced
from jaxinv.core.containers.labels import get_labels
from jaxinv.core.containers.values import as_numpy, read_unitless
from jaxinv.spaces.grid import Grid, check_is_grid


def convert_grid_signal(name: str, grid: Grid, signal: Any) -> Inexact[Array, "*grid"]:
    """Return `signal` as an array, or raise `ValueError` unless it has the grid's shape."""
    signal = convert_aligned(signal, "signal", grid.get_labels(is_certain=False))
    if signal.shape != grid.shape:
        raise ValueError(
            f"{name} has a grid of shape {grid.shape} but a signal of shape {signal.shape}. "
            "Pass the grid on which the signal is defined."
        )
    return signal


def convert_weight(
    name: str, shape: tuple[int, ...], weight: Float[ArrayLike, "*data"]
) -> Float[Array, "*data"]:
    """Return `weight` as an array, or raise `ValueError` unless it has `shape`."""
    weight = as_array(weight, "weight")
    if weight.shape != shape:
        raise ValueError(
            f"{name} has data of shape {shape} but a weight of shape {weight.shape}. "
            "Pass one weight per datum."
        )
    return weight


def convert_real(name: str, values: Any) -> Float[Any, "*shape"]:
    """Return real `values` as a JAX array if they are traced, and otherwise as finite NumPy float64."""
    values = as_array(values) if is_traced(values) else as_numpy(values, name)
    if jnp.iscomplexobj(values):
        raise ValueError(f"{name} must be real, got dtype {values.dtype}.")
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        raise ValueError(describe_nonfinite(name))
    return values


def describe_nonfinite(name: str) -> str:
    """Return the error message for the coordinates `name` if they are not all finite."""
    return f"{name} contain NaN or infinity. Remove those entries."


def convert_vectors(name: str, grid: Grid, vectors: Any) -> Float[Any, "data ndim"]:
    """Return real coordinate vectors in the grid's axis order. In one dimension, `(m,)` is accepted too."""
    check_is_grid(name, grid)
    vectors = grid.order_coordinates(convert_real(name, vectors), get_labels(vectors, name))
    if vectors.ndim == grid.ndim == 1:
        return vectors[:, None]
    if vectors.shape[1:] != (grid.ndim,):
        raise ValueError(
            f"{name} must have shape (m, {grid.ndim}) on a grid of shape {grid.shape}, got {vectors.shape}."
        )
    return vectors


def compute_offsets(name: str, grid: Grid, points: Any) -> Float[Any, "data ndim"]:
    """Return `points - grid.origin`, without first rounding either to the precision of the other."""
    check_is_grid(name, grid)
    origin = np.asarray(grid.origin)
    if is_traced(points):
        vectors = convert_vectors(name, grid, points)
        rounded = origin.astype(vectors.dtype)
        return (vectors - rounded[None]) - (origin - rounded).astype(vectors.dtype)[None]
    values, labels = read_unitless(points, name), get_labels(points, name)
    remainders = np.broadcast_to(values.remainder, values.numbers.shape)
    vectors, remainders = (
        grid.order_coordinates(convert_vectors(name, grid, x), labels) for x in (values.numbers, remainders)
    )
    return (vectors - origin) + (remainders - grid.source.origin_remainder)
