"""Pixels on the sphere: HEALPix (Górski et al. 2005), and grids of latitudes and longitudes."""

import abc
import functools
import math
import operator
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxinv.core.containers.labels import Labels
from jaxinv.core.containers.values import as_numpy
from jaxinv.spaces.base import Space
from jaxinv.spaces.grid import GridSource
from jaxinv.transforms.spherical import Rings

MAX_DEGREE = (
    1535  # that of nside 512, whose table takes 10 GB in float64; the recurrence underflows near 1,900
)
MAX_NSIDE = 2048
MAX_LONGITUDE_ERROR = 0.01  # of a step, which allows for coordinates that were rounded


class Sphere(Space):
    """Pixels on rings of equal latitude. All attributes are static under `jax.jit`."""

    lmax: eqx.AbstractVar[int]
    radius: eqx.AbstractVar[float]

    @property
    @abc.abstractmethod
    def rings(self) -> Rings:
        """The rings, and the position of each flat pixel on them."""

    @property
    @abc.abstractmethod
    def areas(self) -> Float[np.ndarray, " pixel"]:
        """The weight of each flat pixel in an integral, which is about its solid angle."""

    @property
    @abc.abstractmethod
    def resolved_degree(self) -> int:
        """The highest degree that the pixels determine."""

    @property
    def coordinate_axes(self) -> tuple[int, ...]:
        return 0, 0, 0

    @property
    def dimension(self) -> int:
        """The number of coordinates by which users give a point."""
        return 2

    @property
    def points(self) -> Float[np.ndarray, "*pixel 2"]:
        """The latitude and the longitude of each pixel's centre, in degrees."""
        latitudes, counts, starts, indices, positions = self.rings
        longitudes = starts[indices] + 2 * np.pi * positions / counts[indices]
        return np.rad2deg(np.stack([latitudes[indices], longitudes], 1)).reshape(*self.shape, 2)

    def get_labels(self, is_certain: bool = True) -> Labels | None:
        """Return the labels of the axes, as `Grid.get_labels` does."""
        return None

    def order_coordinates(self, values: Any, labels: Labels | None) -> Any:
        """Return `order_lat_lon(values, labels)`."""
        return order_lat_lon(values, labels)


class HealpixGrid(Sphere):
    """The `12 nside²` pixels of HEALPix, on the unit sphere. Signals have the shape `(12 * nside**2,)`.

    Args:
        nside: The positive resolution, at most 2,048.
        lmax: The highest degree of a field's harmonics; `3 * nside - 1` by default.
        nest: Whether the pixels are in NESTED order, which needs a power of two. By default they are in RING.

    Raises:
        ValueError: If `nside` or `lmax` is out of range.
    """

    nside: int = eqx.field(static=True)
    lmax: int = eqx.field(static=True)
    nest: bool = eqx.field(static=True)

    def __init__(self, nside: int, lmax: int | None = None, nest: bool = False) -> None:
        self.nside, self.nest = operator.index(nside), bool(nest)
        if not 1 <= self.nside <= MAX_NSIDE or (nest and self.nside & (self.nside - 1)):
            raise ValueError(
                f"nside must be from 1 to {MAX_NSIDE}, and a power of two with nest=True, got {nside}. "
                "For a pixel count, use HealpixGrid.from_map."
            )
        self.lmax = _convert_lmax(lmax, self.resolved_degree)

    @classmethod
    def from_map(cls, values: Any, lmax: int | None = None, nest: bool = False) -> "HealpixGrid":
        """Return the grid of a map with pixels along its last axis. The other arguments are the class's.

        Raises:
            ValueError: If its pixel count is not `12 nside²`.
        """
        count = np.shape(values)[-1]
        if 12 * (nside := math.isqrt(count // 12)) ** 2 != count:
            raise ValueError(
                f"A HEALPix map has 12 nside² pixels, but this has {count}. Fill a partial map with NaN."
            )
        return cls(nside, lmax, nest)

    @property
    def shape(self) -> tuple[int, ...]:  # pyright: ignore
        return (12 * self.nside**2,)

    @property
    def radius(self) -> float:  # pyright: ignore
        return 1.0

    @property
    def rings(self) -> Rings:
        return _build_healpix_rings(self.nside, self.nest)

    @property
    def areas(self) -> Float[np.ndarray, " pixel"]:
        return np.full(self.size, 4 * np.pi / self.size)

    @property
    def resolved_degree(self) -> int:
        return 3 * self.nside - 1


class LatLonGrid(Sphere):
    """A grid of latitudes and longitudes. Signals have the shape `(lat, lon)`.

    Args:
        latitudes: In degrees, ascending or descending, with any spacing. They may include the poles.
        longitudes: In degrees, ascending or descending, and evenly spaced over the whole circle from any
            start.
        radius: The unit of a `Matern`'s length; 1 by default.
        lmax: The highest degree of a field's harmonics; `len(latitudes) - 1` by default.
        source: Coordinate metadata, which `from_xarray` sets. Defaults to none.

    Raises:
        ValueError: If a latitude is beyond ±90 or out of order, the longitudes do not cover the circle
            evenly, or `radius` or `lmax` is out of range.
    """

    latitudes: tuple[float, ...] = eqx.field(static=True)
    longitudes: tuple[float, ...] = eqx.field(static=True)
    radius: float = eqx.field(static=True)
    lmax: int = eqx.field(static=True)
    source: GridSource = eqx.field(static=True, repr=False)

    def __init__(
        self,
        latitudes: Any,
        longitudes: Any,
        radius: float = 1.0,
        lmax: int | None = None,
        *,
        source: GridSource | None = None,
    ) -> None:
        latitudes, longitudes = as_numpy(latitudes, "latitudes"), as_numpy(longitudes, "longitudes")
        if latitudes.ndim != 1 or longitudes.ndim != 1 or min(len(latitudes), len(longitudes)) < 2:
            raise ValueError(
                f"latitudes and longitudes must be vectors of two or more, got shapes {latitudes.shape} and "
                f"{longitudes.shape}. For scattered points, use PointSet.from_lat_lon."
            )
        if len(outside := latitudes[~(np.abs(latitudes) <= 90 + 1e-5)]):
            raise ValueError(f"latitudes must be within ±90 degrees, got {outside[0]:g}. Give them first.")
        if abs(np.sign(np.diff(latitudes)).sum()) != len(latitudes) - 1:
            raise ValueError("latitudes must ascend or descend, with none repeated. Sort them, and the data.")
        self.latitudes, self.longitudes = tuple(latitudes.clip(-90, 90).tolist()), tuple(longitudes.tolist())
        errors = (longitudes - longitudes[0]) * len(longitudes) / 360 - self._direction * np.arange(
            len(longitudes)
        )
        if not np.all(np.abs((errors + 0.5) % len(longitudes) - 0.5) <= MAX_LONGITUDE_ERROR):
            raise ValueError(
                f"longitudes must cover the circle in equal steps of {360 / len(longitudes):g} degrees, got "
                f"{longitudes[0]:g} to {longitudes[-1]:g}. Drop a repeated last one; for a region, use "
                "PointSet.from_lat_lon."
            )
        self.radius, self.lmax = float(as_numpy(radius, "radius")), _convert_lmax(lmax, len(latitudes) - 1)
        self.source = source or GridSource(None, ())
        if not 0 < self.radius < np.inf:
            raise ValueError(f"radius must be positive and finite, got {radius}.")

    @property
    def _direction(self) -> int:
        return 1 if (self.longitudes[1] - self.longitudes[0]) % 360 <= 180 else -1

    @property
    def shape(self) -> tuple[int, ...]:  # pyright: ignore
        return len(self.latitudes), len(self.longitudes)

    @property
    def rings(self) -> Rings:
        indices, columns = np.indices(self.shape).reshape(2, -1)
        counts, starts = (np.full(self.shape[0], x) for x in (self.shape[1], np.deg2rad(self.longitudes[0])))
        return Rings(
            np.deg2rad(self.latitudes), counts, starts, indices, self._direction * columns % self.shape[1]
        )

    @property
    def areas(self) -> Float[np.ndarray, " pixel"]:
        centres = np.pad(self.latitudes, 1, "reflect", reflect_type="odd")
        edges = np.sin(np.deg2rad((centres[1:] + centres[:-1]).clip(-180, 180) / 2))
        cells, z = np.abs(np.diff(edges)), np.sin(np.deg2rad(self.latitudes))
        # Nearly equal weights integrate polynomials in z exactly, unless the latitudes leave a wide gap.
        basis = np.polynomial.legendre.legvander(z, len(z) - 1).T
        ratios = np.linalg.lstsq(basis * cells, 2 * np.eye(len(z))[0])[0]
        weights = cells * ratios if np.all(np.abs(ratios - 1) < 0.5) else cells
        return np.repeat(2 * np.pi * weights / self.shape[1], self.shape[1])

    @property
    def resolved_degree(self) -> int:
        return min(self.shape[0] - 1, (self.shape[1] - 1) // 2)

    def get_labels(self, is_certain: bool = True) -> Labels | None:
        return Labels("the grid", self.source.axes, None, is_certain) if self.source.axes else None


def order_lat_lon(values: Any, labels: Labels | None) -> Any:
    """Exchange the first two columns of `values` if their `labels` start with "lon" and then "lat"."""
    names = labels.axes[-1].labels if labels and labels.axes else None
    is_reversed = names is not None and [str(name).lower()[:3] for name in names[:2]] == ["lon", "lat"]
    return values[..., np.r_[1, 0, 2 : values.shape[-1]]] if is_reversed else values


def _convert_lmax(lmax: int | None, default: int) -> int:
    if not 0 <= (degree := default if lmax is None else operator.index(lmax)) <= MAX_DEGREE:
        raise ValueError(f"lmax must be from 0 to {MAX_DEGREE}, got {degree}. Pass a smaller lmax.")
    return degree


@functools.lru_cache(maxsize=4)
def _build_healpix_rings(nside: int, nest: bool) -> Rings:
    numbers = np.arange(1, 4 * nside)
    from_pole = np.minimum(numbers, 4 * nside - numbers)
    quarters, is_polar = np.minimum(from_pole, nside), from_pole < nside
    polar = np.pi / 2 - 2 * np.arcsin(quarters / (6**0.5 * nside))
    equatorial = np.arcsin((2 - np.maximum(from_pole, nside) / nside) * 2 / 3)
    latitudes = np.sign(2 * nside - numbers) * np.where(is_polar, polar, equatorial)
    is_shifted, counts = is_polar | ((numbers - nside) % 2 == 0), 4 * quarters
    starts, pixels = is_shifted * np.pi / counts, np.arange(12 * nside**2)
    if not nest:
        indices = np.repeat(numbers - 1, counts)
        return Rings(latitudes, counts, starts, indices, pixels - (counts.cumsum() - counts)[indices])
    # Each of the 12 faces interleaves the bits of two coordinates, which start at its southern corner.
    (row, column), code = np.divmod(pixels // nside**2, 4), pixels % nside**2
    x, y = (sum((code >> (2 * bit + odd) & 1) << bit for bit in range(nside.bit_length())) for odd in (0, 1))
    indices = (row + 2) * nside - x - y - 2
    doubled = (2 * column + (row != 1)) * quarters[indices] + x - y - is_shifted[indices]
    return Rings(latitudes, counts, starts, indices, doubled // 2 % counts[indices])
