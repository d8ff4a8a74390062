"""Arbitrary points, in any dimension or on the globe."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import as_array, is_traced
from jaxinv.core.containers.labels import Labels, align_array, get_labels
from jaxinv.core.containers.values import as_numpy, read_unitless
from jaxinv.core.modules import assemble_module, replace_fields
from jaxinv.linalg.neighbours import Groups
from jaxinv.spaces.base import Space
from jaxinv.spaces.grid import GridSource, get_column_axes, order_by_name
from jaxinv.spaces.sphere import Sphere, order_lat_lon

# Bounds the point count, to reject a mistaken array early. A chosen limit: a field then takes over 100 GB.
MAX_POINTS = 2**26


class PointSet(Space):
    """Arbitrary points, as the space of a `CorrelatedField`. Signals have the shape `(n,)`.

    Duplicate points are valid. NaN data mark points to predict, and `Posterior.predict` takes further ones.

    Args:
        coordinates: Of shape `(n, d)`, or `(n,)` on a line. They are read in float64; dates count in days.

    Raises:
        ValueError: If `coordinates` is empty, complex, not finite or of another rank, or has over 2^26 rows.
    """

    offsets: Float[Array, "point coordinate"]
    """The Cartesian coordinates less `origin`."""
    origin: Float[Array, " coordinate"]
    """Near the points' centre, and exact in float32."""
    radius: Float[Array, ""] | None
    """That of the globe on which the first three coordinates lie, if they do."""
    groups: Groups | None = eqx.field(repr=False)
    """The order of a sparse factor, which a field on many points selects and its latents depend on."""
    labels: Labels | None = eqx.field(repr=False)
    shape: tuple[int, ...] = eqx.field(static=True)
    source: GridSource = eqx.field(static=True, repr=False)
    sphere: Sphere | None = eqx.field(static=True, repr=False)
    """The sphere whose pixels these are, if any."""

    def __init__(self, coordinates: Any) -> None:
        labels, name = get_labels(coordinates, "coordinates"), "PointSet's coordinates"
        values, remainders = read_coordinates(name, coordinates)
        if not 0 < len(values) <= MAX_POINTS:
            raise ValueError(f"{name} must have from 1 to 2^26 rows, got {len(values)}.")
        centre = np.zeros(values.shape[1]) if is_traced(values) else (values.min(0) + values.max(0)) / 2
        centre = centre.astype(np.float32).astype(float)
        self.offsets, self.origin = as_array(values - centre + remainders), as_array(centre)
        self.radius, self.groups, self.sphere, self.shape = None, None, None, (len(values),)
        self.labels = (
            labels.select_axes(0) if labels and labels.axes and hasattr(coordinates, "shape") else None
        )
        self.source = GridSource(get_column_axes(labels), ())

    @classmethod
    def from_lat_lon(
        cls, latitudes: Any, longitudes: Any, radius: Any = 1.0, times: Any = None
    ) -> "PointSet":
        """Return points on a globe. Their distance is the chord, in the unit of `radius`.

        Args:
            latitudes: In degrees, of shape `(n,)`.
            longitudes: In degrees, which count modulo 360.
            radius: The globe's positive radius; 1 by default.
            times: A further coordinate, for which a `Matern` takes a second length. None by default.

        Returns:
            The points. A `Covariance` gets Cartesian offsets: three in space, and then any in time.

        Raises:
            ValueError: If the lengths differ, a value is not finite, or a latitude is beyond ±90.
        """
        if not is_traced(radius) and not 0 < as_numpy(radius, "radius") < np.inf:
            raise ValueError(f"radius must be positive and finite, got {radius}.")
        columns = {"latitudes": latitudes, "longitudes": longitudes} | (
            {} if times is None else {"times": times}
        )
        labels, arrays = get_labels(latitudes, "latitudes"), []
        for name, x in columns.items():
            values, remainders = read_coordinates(name, x)
            if values.shape != (len(arrays[0] if arrays else values), 1):
                raise ValueError(f"{name} must be a vector as long as latitudes, got shape {np.shape(x)}.")
            arrays.append(align_array((values + remainders)[:, 0], get_labels(x, name), labels))
        points = cls(convert_to_cartesian(arrays, radius if is_traced(radius) else as_numpy(radius)))
        return replace_fields(points, radius=as_array(radius), labels=labels and labels.select_axes(0))

    @classmethod
    def restore(
        cls,
        offsets: Any,
        origin: Any,
        radius: Any,
        groups: Any,
        shape: tuple[int, ...],
        sphere: Sphere | None = None,
    ) -> "PointSet":
        """Return saved points, with the order on which saved latents depend. It validates nothing."""
        return assemble_module(
            cls,
            offsets=as_array(offsets),
            origin=as_array(origin),
            radius=None if radius is None else as_array(radius),
            groups=groups and Groups(*map(jnp.asarray, groups)),
            labels=None,
            shape=shape,
            source=GridSource(None, ()),
            sphere=sphere,
        )

    @classmethod
    def from_sphere(cls, sphere: Sphere) -> "PointSet":
        """Return the centres of the pixels of `sphere`, with its shape."""
        latitudes, longitudes = sphere.points.reshape(-1, 2).T
        points = cls.from_lat_lon(latitudes, longitudes, sphere.radius)
        return replace_fields(points, shape=sphere.shape, sphere=sphere, labels=sphere.get_labels())

    @property
    def coordinate_axes(self) -> tuple[int, ...]:
        count = self.offsets.shape[-1]
        return tuple(range(count)) if self.radius is None else (0, 0, 0, 1)[:count]

    @property
    def dimension(self) -> int:
        """The number of coordinates by which users give a point: a globe has two."""
        return self.offsets.shape[-1] - (self.radius is not None)

    @property
    def points(self) -> Float[np.ndarray, "point dimension"]:
        """The coordinates in float64; on a globe, the latitude, the longitude and any time."""
        points = as_numpy(self.offsets) + as_numpy(self.origin)
        if self.radius is None:
            return points
        x, y, z, *times = points.T
        return np.stack([*np.rad2deg([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]), *times], 1)

    def get_labels(self, is_certain: bool = True) -> Labels | None:
        """Return the labels of the points' rows, as `Grid.get_labels` does those of its axes."""
        return self.labels and Labels("the PointSet", self.labels.axes, None, is_certain)

    def order_coordinates(self, values: Any, labels: Labels | None) -> Any:
        """Reorder the last axis of `values` by the names of the coordinates, as `Grid` does."""
        if self.radius is not None:
            return order_lat_lon(values, labels)
        return order_by_name(values, labels, self.source.axes)

    def compute_offsets(self, points: Any) -> Float[Array, "point coordinate"]:
        """Return further `points`, whose rows are like those of the attribute `points`, as `offsets`."""
        if isinstance(points, PointSet):
            points = points.points
        labels = get_labels(points, "points")
        values, remainders = (self.order_coordinates(x, labels) for x in read_coordinates("points", points))
        if values.shape[1] != self.dimension:
            raise ValueError(f"points must have shape (m, {self.dimension}), got {np.shape(points)}.")
        convert = as_array if is_traced((values, self.origin)) else as_numpy
        if self.radius is None:
            return as_array(values - convert(self.origin) + remainders)
        cartesian = convert_to_cartesian(list((values + remainders).T), convert(self.radius))
        return as_array(cartesian - convert(self.origin))


def get_sphere(space: Any) -> Sphere | None:
    """Return `space` if it is a sphere, or the sphere whose pixels it holds, or None."""
    return space if isinstance(space, Sphere) else space.sphere if isinstance(space, PointSet) else None


def read_lat_lon(name: str, sphere: Sphere, points: Any) -> Float[Array, "point 2"]:
    """Return the argument `name` as rows of a latitude and a longitude from 0 to 360, in degrees."""
    values = sphere.order_coordinates(read_coordinates(name, points)[0], get_labels(points, name))
    if values.shape[1] != 2:
        raise ValueError(f"{name} must be latitudes and longitudes of shape (m, 2), got {np.shape(points)}.")
    _check_latitudes(values[:, 0])
    xp = jnp if is_traced(values) else np
    return as_array(
        xp.stack([values[:, 0].clip(-90, 90) if xp is np else values[:, 0], values[:, 1] % 360], 1)
    )


def _check_latitudes(latitudes: Any) -> None:
    if not is_traced(latitudes) and len(rows := np.flatnonzero(np.abs(latitudes) > 90 + 1e-5)):
        raise ValueError(
            f"latitudes must be within ±90 degrees, got {latitudes[rows[0]]:g} in row {rows[0]}. "
            "Give the latitude before the longitude."
        )


def read_coordinates(name: str, points: Any) -> tuple[Any, Any]:
    """Return the argument `name` as rows of finite coordinates, and the rounding errors of its dates."""
    values, _, _, remainders = (
        (as_array(points), 0, 0, 0.0) if is_traced(points) else read_unitless(points, name)
    )
    if values.ndim not in (1, 2) or jnp.iscomplexobj(values) or 0 in values.shape[1:]:
        raise ValueError(f"{name} must be real, of shape (n, d) or (n,), got {values.dtype} {values.shape}.")
    remainders = np.broadcast_to(remainders, values.shape)
    values, remainders = (x if x.ndim == 2 else x[:, None] for x in (values, remainders))
    if not is_traced(values) and len(rows := np.flatnonzero(~np.isfinite(values).all(1))):
        raise ValueError(
            f"{name} are NaN or infinite in {len(rows)} rows, first in row {rows[0]}. Remove those rows, and "
            "their data."
        )
    return values, remainders


def convert_to_cartesian(columns: list[Any], radius: Any) -> Any:
    """Return `(x, y, z)` for the first two `columns`, in degrees, followed by the others."""
    xp, (latitudes, longitudes, *others) = jnp if is_traced((columns, radius)) else np, columns
    _check_latitudes(latitudes)
    latitudes, longitudes = xp.deg2rad(latitudes), xp.deg2rad(longitudes % 360)
    distances = radius * xp.cos(latitudes)
    cartesian = distances * xp.cos(longitudes), distances * xp.sin(longitudes), radius * xp.sin(latitudes)
    return xp.stack([*cartesian, *others], 1)
