"""Convert xarray coordinates to grids, and results to xarray objects."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinv.core.containers.labels import MAX_COORDINATE_ROUNDING, align_array, check_order, get_labels
from jaxinv.core.containers.values import FILL_ATTRIBUTES, ContainerValues, as_numpy, read_unitless
from jaxinv.core.modules import replace_fields
from jaxinv.inference.posterior import Posterior
from jaxinv.io.observations import select_part
from jaxinv.spaces.grid import Grid, GridSource
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import LatLonGrid

if TYPE_CHECKING:
    from xarray import DataArray

# The allowed deviation of a coordinate from a uniform grid, in pixels. A chosen margin that is negligible for
# interpolation.
MAX_COORDINATE_DEVIATION = 0.01


def from_xarray(
    *arrays: "DataArray",
    periodic: bool | Sequence[bool] = False,
    padding: float | Sequence[float] | None = None,
    sphere: bool = False,
) -> tuple[Any, ...]:
    """Build the `Grid` of labelled arrays, as in `grid, image = from_xarray(image)`.

    A grid's axes ascend, so a descending axis is reversed together with its coordinates. Dates become
    days since 1970, an axis without coordinates has unit spacing, and fill values become NaN.

    Args:
        *arrays: `xarray.DataArray`s with the same dimensions and coordinates, such as an image and its
            noise level.
        periodic: As for `Grid`; False by default.
        padding: As for `Grid`.
        sphere: Whether to return a `LatLonGrid` of the dimensions whose names start with "lat" and "lon",
            or else of the last two. They become the arrays' last. False by default.

    Returns:
        The `Grid`, followed by each array with its pixels in the grid's order. If an axis is not evenly
        spaced, the space is a `PointSet` whose signals have the array's shape.

    Raises:
        TypeError: If `arrays` is empty or holds anything but `DataArray`s.
        ValueError: If the arrays do not match, or an axis is not numeric or not monotonic.
    """
    import xarray as xr

    if not arrays or not all(isinstance(array, xr.DataArray) for array in arrays):
        raise TypeError(
            "from_xarray takes one or more DataArrays, got "
            f"{[type(array).__name__ for array in arrays]}. Select a variable of a Dataset with "
            "dataset['name']."
        )
    first = arrays[0].transpose(..., *_find_sphere_dims(arrays[0])) if sphere else arrays[0]
    dims = first.dims
    reference = first.isel(dict.fromkeys(_find_descending_dims(first), slice(None, None, -1)))
    labels, results = get_labels(reference, "the first array"), []
    assert labels is not None
    for i, array in enumerate(arrays):
        if set(array.dims) != set(dims) or array.transpose(*dims).shape != first.shape:
            raise ValueError(
                f"Array {i} has the sizes {dict(array.sizes)}, but the first has {dict(first.sizes)}."
            )
        # As in xarray, an axis without coordinates has the order of the first array.
        array = array.assign_coords(
            {dim: first[dim].variable for dim in first.indexes if dim not in array.indexes}
        )
        values, name = array.data, f"array {i}"
        # Convert fill values to NaN, so that xarray's reductions skip them too.
        if any(key in array.attrs for key in FILL_ATTRIBUTES):
            values = as_numpy(array, name)
        values = align_array(values, get_labels(array, name), labels)
        coordinates = {key: x for key, x in array.coords.items() if not x.ndim} | dict(reference.coords)
        attributes = {key: x for key, x in array.attrs.items() if key not in FILL_ATTRIBUTES}
        results.append(xr.DataArray(values, coordinates, dims, array.name, attributes))
    if sphere:
        source = GridSource(labels.axes[-2:], ())
        return LatLonGrid(reference[dims[-2]].values, reference[dims[-1]].values, source=source), *results
    uniform_axes = [_fit_uniform_axis(dim, reference[dim]) for dim in dims]
    if None in uniform_axes:
        if np.any(periodic) or padding is not None:
            raise ValueError(
                f"Axis {dims[uniform_axes.index(None)]!r} is not evenly spaced, so it needs a PointSet, "
                "which has no `periodic` or `padding`. Omit them, or reindex it to uniform steps."
            )
        coordinates = np.stack(np.meshgrid(*(as_numpy(reference[dim]) for dim in dims), indexing="ij"), -1)
        points, source = PointSet(coordinates.reshape(-1, len(dims))), GridSource(labels.axes, ())
        return replace_fields(
            points, shape=first.shape, labels=labels.select_axes(*range(len(dims))), source=source
        ), *results
    origins, spacings, remainders = zip(*uniform_axes, strict=True)  # pyright: ignore
    return Grid(
        first.shape, spacings, periodic, origins, padding, source=GridSource(labels.axes, remainders)
    ), *results


def to_xarray(
    result: Any, like: "DataArray | Grid", *, dims: Sequence[str] | None = None, part: str | None = None
) -> Any:
    """Attach coordinates to a signal or a posterior.

    Args:
        result: A `Posterior`, a signal, or samples stacked along the first axis.
        like: The array that `from_xarray` returned, which supplies the coordinates and `units`, or a
            `Grid`.
        dims: The dimension names for a `Grid`. By default those of the coordinates that it was built
            from.
        part: The key to select if the signal is a dict.

    Returns:
        A `DataArray`; for a posterior, a `Dataset` of `"mean"`, `"std"` and any `"samples"`.

    Raises:
        ValueError: If an axis of `like` descends, its shape or order differs from that of `result`, or
            `part` is not a key of the signal.
    """
    import xarray as xr

    if isinstance(like, Grid):
        like = xr.DataArray(np.empty(like.shape), like.axes, dims or ((x := like.get_labels()) and x.names))
    if reversed_axes := _find_descending_dims(like):
        raise ValueError(
            f"The axes {reversed_axes} descend, but a grid's ascend. Use the array that from_xarray returns, "
            "both as the data and here: grid, image = from_xarray(image)."
        )
    if isinstance(result, Posterior):
        check_order(get_labels(like, "like"), result.labels and result.labels.mark_uncertain())
        signals = {"mean": result.mean, "std": result.std, "samples": result.samples}
        return xr.Dataset(
            {k: to_xarray(x, like, part=part) for k, x in signals.items() if select_part(x, part).size}
        )
    values = select_part(result, part)
    if like.shape not in (values.shape, values.shape[1:]):
        raise ValueError(
            f"`result` has shape {values.shape}, but `like` has shape {like.shape}. Pass the array "
            "or the grid of the signal."
        )
    attributes = {name: like.attrs[name] for name in ("units", "grid_mapping") if name in like.attrs}
    return xr.DataArray(values, like.coords, ("sample", *like.dims)[-values.ndim :], attrs=attributes)


def _find_sphere_dims(array: "DataArray") -> list[Hashable]:
    named = [dim for start in ("lat", "lon") for dim in array.dims if str(dim).lower().startswith(start)]
    if len(dims := named if len(named) == 2 else list(array.dims[-2:])) < 2 or not set(dims) <= set(
        array.coords
    ):
        raise ValueError(
            f"sphere=True needs coordinates of latitude and longitude, got {list(array.coords)}."
        )
    return dims


def _find_descending_dims(array: "DataArray") -> list[Hashable]:
    return [dim for dim in array.dims if np.any(_read_axis(dim, array[dim])[1][-1:] < 0)]


def _read_axis(dim: Hashable, coordinate: "DataArray") -> tuple[ContainerValues, np.ndarray]:
    """Return the values of `coordinate`, and their offsets from the first at full resolution."""
    if coordinate.dtype.kind not in "iufMm":
        raise ValueError(
            f"Axis {dim!r} has {coordinate.dtype} labels, not numbers or dates. Select one entry."
        )
    values = read_unitless(coordinate, f"Axis {dim!r}")
    values = values._replace(remainder=np.broadcast_to(values.remainder, values.numbers.shape))
    return values, (values.numbers - values.numbers[:1]) + (values.remainder - np.ravel(values.remainder)[:1])


def _fit_uniform_axis(dim: Hashable, coordinate: "DataArray") -> tuple[float, float, float] | None:
    """Return the origin, spacing and origin remainder of the axis, or None if it is not uniform."""
    values, offsets = _read_axis(dim, coordinate)
    origin, remainder = values.numbers[:1].sum(), np.ravel(values.remainder)[:1].sum()
    if len(offsets) < 2:
        return origin, 1.0, remainder
    if not np.all(np.diff(offsets) > 0):
        raise ValueError(f"Axis {dim!r} has NaN, repeated or unsorted coordinates. Drop or sort them.")
    spacing = offsets[-1] / (len(offsets) - 1)
    tolerance = np.clip(
        1.01 * _estimate_resolution(coordinate, values.numbers),
        MAX_COORDINATE_DEVIATION * spacing,
        MAX_COORDINATE_ROUNDING * spacing,
    )
    is_uniform = (
        spacing > 0 and np.abs(offsets - np.linspace(0, offsets[-1], len(offsets))).max() <= tolerance
    )
    return (origin, spacing, remainder) if is_uniform else None


def _estimate_resolution(coordinate: "DataArray", x: np.ndarray) -> float:
    """Return the unit in the last binary or decimal digit to which `coordinate` was rounded."""
    if coordinate.dtype.kind != "f":
        return 0.0
    binary_resolution = float(np.spacing(np.abs(coordinate.values).max()))
    return binary_resolution + next(
        (10.0**-d for d in range(1, 9) if np.abs(x - x.round(d)).max() <= binary_resolution), 0.0
    )
