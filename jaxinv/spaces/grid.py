"""Regular Cartesian grids."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Shaped

from jaxinv.core.containers.labels import Axis, Labels, get_labels
from jaxinv.core.containers.values import as_numpy, read_unitless
from jaxinv.spaces.base import Space

# Bounds `Grid.size`, to reject a mistyped shape early. A chosen limit: one float64 signal of this size takes
# 512 GiB.
MAX_PIXELS = 2**36


@dataclasses.dataclass(frozen=True)
class GridSource:
    """Metadata of the coordinates from which a grid was built. Grid equality and hashing ignore it.

    It is used only to convert further arguments, outside compiled code.
    """

    axes: tuple[Axis, ...] | None = dataclasses.field(compare=False, repr=False)
    """The name and coordinate labels of each axis, or None for unlabelled input."""
    origin_remainder: tuple[float, ...] = dataclasses.field(compare=False, repr=False)
    """The rounding error of each origin that was converted from a datetime to float64."""


class Grid(Space):
    """A regular grid of any dimension, with pixel `i` at `origin + i * spacing` along each axis.

    All attributes are static under `jax.jit`, and coordinates are stored in float64.

    Args:
        shape: The pixel count along each axis, or an integer for one dimension.
        spacing: The positive distance between pixels, a scalar or `(ndim,)`. Defaults to 1.
        periodic: Whether an axis wraps around, a bool or `(ndim,)`. Defaults to False.
        origin: The position of pixel 0, a scalar or `(ndim,)`. Defaults to 0.
        padding: The internal margin of a non-periodic axis as a fraction of its length, a scalar or
            `(ndim,)`. By default a field selects it from its kernel. Estimators raise `InferenceError` if it
            is too small for the kernel.
        source: Coordinate metadata, which `from_xarray` and `Grid.covering` set. Defaults to none.

    Raises:
        ValueError: If `shape` has an empty axis or over 2^36 pixels, `spacing` is not positive, `padding` is
            negative, or a per-axis argument is not finite or has the wrong length.
    """

    shape: tuple[int, ...] = eqx.field(static=True)
    spacing: tuple[float, ...] = eqx.field(static=True)
    periodic: tuple[bool, ...] = eqx.field(static=True)
    origin: tuple[float, ...] = eqx.field(static=True)
    padding: tuple[float, ...] | None = eqx.field(static=True)
    source: GridSource = eqx.field(static=True, repr=False)

    def __init__(
        self,
        shape: int | Sequence[int],
        spacing: float | Sequence[float] = 1.0,
        periodic: bool | Sequence[bool] = False,
        origin: float | Sequence[float] = 0.0,
        padding: float | Sequence[float] | None = None,
        *,
        source: GridSource | None = None,
    ) -> None:
        self.shape = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"shape must have at least one pixel along each axis, got {self.shape}.")
        if self.size > MAX_PIXELS:
            raise ValueError(f"A grid of shape {self.shape} exceeds 2^36 pixels. Use a coarser grid.")
        self.spacing = _broadcast_per_axis("spacing", spacing, self.shape)
        self.periodic = tuple(map(bool, _broadcast_per_axis("periodic", periodic, self.shape)))
        self.origin = _broadcast_per_axis("origin", origin, self.shape)
        self.padding = None if padding is None else _broadcast_per_axis("padding", padding, self.shape)
        remainder = np.broadcast_to(read_unitless(origin, "origin").remainder, self.ndim)
        self.source = source or GridSource(None, tuple(remainder.tolist()))
        if min(self.spacing) <= 0:
            raise ValueError(
                f"spacing must be positive, got {self.spacing}. Flip a descending axis, as from_xarray does."
            )
        if self.padding and min(self.padding) < 0:
            raise ValueError(f"padding must be a non-negative fraction of each side, got {self.padding}.")

    @classmethod
    def covering(
        cls,
        points: Any,
        spacing: float | Sequence[float] | None = None,
        *,
        pixels: int = 128,
        margin: float = 0.05,
        padding: float | Sequence[float] | None = None,
    ) -> "Grid":
        """Return the smallest non-periodic grid that is centred on `points` and contains them with a margin.

        Along each axis, `shape = ceil((max - min) * (1 + 2 * margin) / spacing) + 1`.

        Args:
            points: Coordinates of shape `(m, ndim)`, or `(m,)` in one dimension. They are read in float64.
            spacing: A scalar or `(ndim,)`. By default it is equal along all axes and follows from `pixels`.
            pixels: The pixel count along the longest axis if `spacing` is None. Defaults to 128.
            margin: The distance beyond the outermost points, as a fraction of their range along that axis.
                Defaults to 0.05.
            padding: As for `Grid`. Defaults to automatic selection.

        Returns:
            The grid. Its axes are named after the columns of `points`, if those have names.

        Raises:
            ValueError: If `points` is empty, not finite or of the wrong rank, if all points coincide and
                `spacing` is None, or if `spacing <= 0`, `pixels < 2` or `margin < 0`.
        """
        labels, (points, _, _, remainders) = get_labels(points, "points"), read_unitless(points, "points")
        if points.ndim not in (1, 2) or not points.size:
            raise ValueError(f"points must have shape (m, ndim) or (m,), got {points.shape}.")
        if not np.isfinite(points).all():
            raise ValueError("points contain NaN or infinity. Remove those rows.")
        if pixels < 2 or not margin >= 0:
            raise ValueError(f"pixels must be at least 2 and margin at least 0, got {pixels} and {margin}.")
        axes = get_column_axes(labels)
        minimum = points.reshape(len(points), -1).min(0)
        offsets = (points - minimum + remainders).reshape(len(points), -1)
        extents, centre = np.ptp(offsets, axis=0) * (1 + 2 * margin), (offsets.min(0) + offsets.max(0)) / 2
        if spacing is None and not extents.any():
            raise ValueError(f"All points coincide at {minimum}, so they define no scale. Pass spacing.")
        spacings = as_numpy(extents.max() / (pixels - 1) if spacing is None else spacing, "spacing")
        spacings = order_by_name(spacings, get_labels(spacing, "spacing"), axes)
        if spacings.shape not in ((), extents.shape) or not np.all(spacings > 0):
            raise ValueError(f"spacing must be one positive number or one per axis, got {spacing}.")
        cell_counts = np.ceil(extents / spacings * (1 - 1e-15)).astype(int)
        start = centre - cell_counts * spacings / 2
        source = GridSource(axes, tuple((start - ((minimum + start) - minimum)).tolist()))
        return cls(
            (cell_counts + 1).tolist(),
            spacings.tolist(),
            False,
            (minimum + start).tolist(),
            padding,
            source=source,
        )

    def get_labels(self, is_certain: bool = True) -> Labels | None:
        """Return the names and coordinates of the axes.

        Args:
            is_certain: Whether other arrays may be reordered to match these labels. If False, another
                order is an error. Defaults to True.

        Returns:
            The labels, or None unless the grid was built from labelled coordinates.
        """
        return Labels("the grid", self.source.axes, None, is_certain) if self.source.axes else None

    def order_coordinates(
        self, values: Shaped[Any, "*batch ndim"], labels: Labels | None
    ) -> Shaped[Any, "*batch ndim"]:
        """Reorder the last axis of `values` to match the grid's axes.

        Args:
            values: Coordinate vectors of shape `(..., ndim)`.
            labels: The labels of `values`, or None.

        Returns:
            The reordered array, or `values` itself unless the labels of its last axis are the grid's axis
            names.
        """
        return order_by_name(values, labels, self.source.axes)

    @property
    def volume(self) -> float:
        """The total volume of the pixels, `prod(shape * spacing)`."""
        return self.size * math.prod(self.spacing)

    @property
    def axes(self) -> tuple[Float[np.ndarray, " _pixel"], ...]:
        """The pixel positions along each axis, in double precision."""
        return tuple(
            origin + np.arange(size) * spacing
            for origin, size, spacing in zip(self.origin, self.shape, self.spacing, strict=True)
        )

    @property
    def points(self) -> Float[np.ndarray, "*grid ndim"]:
        """The position of every pixel, of shape `(*shape, ndim)`, in float64."""
        return np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1)


def check_is_grid(owner: str, space: Any) -> None:
    """Raise `TypeError` unless `space`, an argument of `owner`, is a `Grid`."""
    if not isinstance(space, Grid):
        raise TypeError(
            f"{owner} needs a lattice, so grid must be a Grid, got {type(space).__name__}. For a PointSet, "
            "select points by index or use posterior.predict; or put the field on Grid.covering(points)."
        )


def get_column_axes(labels: Labels | None) -> tuple[Axis, ...] | None:
    """Return an axis for each column of a table of points, if the columns have names."""
    columns = labels.axes[1].labels if labels and len(labels.axes) == 2 else None
    return tuple(map(Axis, columns)) if columns is not None and columns.inferred_type == "string" else None


def order_by_name(
    values: Shaped[Any, "*batch ndim"], labels: Labels | None, axes: tuple[Axis, ...] | None
) -> Shaped[Any, "*batch ndim"]:
    """Return `values` with its last axis in the order of `axes`, if `labels` has the same names."""
    index = labels.axes[-1].labels if labels and labels.axes else None
    names = [axis.name for axis in axes or ()]
    if index is None or len(index) != len(names) or set(index) != set(names):
        return values
    return values[..., index.get_indexer(names)]


def _broadcast_per_axis(name: str, value: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    """Return the argument `name` as one finite float for each axis of `shape`."""
    value = as_numpy(value, name)
    if value.shape not in ((), (len(shape),)) or not np.isfinite(value).all():
        raise ValueError(f"{name} must be one finite number or one per axis of {shape}, got {value}.")
    return tuple(np.broadcast_to(value, len(shape)).tolist())
