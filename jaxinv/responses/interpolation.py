"""Values of a gridded signal at scattered points."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import MAX_COORDINATE_ROUNDING, Axis, Labels, strip_labels
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import compute_offsets, convert_grid_signal, describe_nonfinite
from jaxinv.responses.row_labels import align_rows, get_row_labels
from jaxinv.responses.sphere_interpolation import find_sphere_taps
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import get_sphere, read_lat_lon
from jaxinv.spaces.sphere import Sphere
from jaxinv.transforms.stencils import sum_windows

_POINTS_NAME = "Interpolate's points"
_OUTSIDE_REMEDY = "Enlarge the grid, make it periodic, or remove those points."


class Interpolate(Response):
    """Lagrange interpolation at scattered points: `d[j] = sum_i L_i(points[j]) s[i]`, of shape `(m,)`.

    `L_i` is the product over the axes of the Lagrange polynomials through the nearest `order + 1` pixels.
    Polynomials of degree `order` are reproduced exactly, including at the edges. Periodic axes wrap. On a
    sphere it is linear in latitude and longitude, and `points` holds those, in degrees.

    Args:
        grid: The grid of the signal.
        points: `(m, ndim)`, or `(m,)` in one dimension, in the grid's units. Along a non-periodic axis they
            must lie between the first and the last pixel. A traced point outside that range gives NaN and is
            reported by `faults`.
        order: 1, the default, for multilinear interpolation, or 3 for cubic.

    Raises:
        ValueError: If `order` is not 1 or 3, or `points` is complex, not finite, of the wrong shape or
            outside the grid. In a call, if the signal does not have the grid's shape.
    """

    grid: Any = eqx.field(static=True)
    offsets: Float[Array, "data ndim"]
    """The points minus the grid's origin; on a sphere, as they are."""
    order: int = eqx.field(static=True)
    labels: Labels | None

    def __init__(self, grid: Grid | Sphere, points: Any, order: int = 1) -> None:
        if order not in (1, 3):
            raise ValueError(f"order must be 1 (multilinear) or 3 (cubic), got {order!r}.")
        self.grid, self.order = get_sphere(grid) or grid, int(order)
        if isinstance(self.grid, Sphere):
            if order != 1:
                raise ValueError(
                    f"On a sphere order must be 1, got {order}. Use a finer grid, or posterior.predict."
                )
            self.offsets, self.labels = (
                read_lat_lon(_POINTS_NAME, self.grid, points),
                get_row_labels(_POINTS_NAME, points),
            )
            return
        assert not isinstance(grid, Sphere)
        offsets, self.labels = (
            compute_offsets(_POINTS_NAME, grid, points),
            get_row_labels(_POINTS_NAME, points),
        )
        if isinstance(offsets, np.ndarray):
            outside = _find_outside_points(grid, offsets)
            if outside.any():
                raise ValueError(
                    f"{outside.sum()} of {_POINTS_NAME} lie outside the grid, which spans {grid.origin} to "
                    f"{tuple((grid.origin + _compute_extent(grid)).tolist())}; the first is "
                    f"{tuple((offsets[outside][0] + grid.origin).tolist())}. {_OUTSIDE_REMEDY}"
                )
            period = np.multiply(grid.shape, grid.spacing)
            offsets = np.where(grid.periodic, offsets % period, offsets.clip(0, _compute_extent(grid)))
        self.offsets = as_array(offsets)

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, " data"]:
        """Return `signal` interpolated at the points."""
        return _interpolate_points(strip_labels(self), convert_grid_signal("Interpolate", self.grid, signal))

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        labels = self.grid.get_labels()
        if target and target.unit:  # interpolation keeps the unit
            axes = labels.axes if labels else (Axis(),) * self.grid.ndim
            labels = Labels(target.owner, axes, target.unit)
        return align_rows(self, ("offsets",), target), labels

    def faults(self) -> Faults:
        if isinstance(self.grid, Sphere):
            outside = jnp.any(jnp.abs(self.offsets[:, 0]) > 90)
        else:
            outside = _find_outside_coordinates(self.grid, self.offsets, self.offsets.dtype).any()
        return merge_faults(
            {
                Fault(Status.invalid_response, describe_nonfinite(_POINTS_NAME)): ~jnp.isfinite(
                    self.offsets
                ).all()
            },
            {
                Fault(
                    Status.invalid_response, f"Some of {_POINTS_NAME} lie outside the grid. {_OUTSIDE_REMEDY}"
                ): outside
            },
        )


def _compute_extent(grid: Grid) -> Float[np.ndarray, " ndim"]:
    """Return the distance from the first to the last pixel along each axis."""
    return (np.asarray(grid.shape) - 1) * grid.spacing


def _find_outside_coordinates(
    grid: Grid, offsets: Float[Any, "data ndim"], dtype: DTypeLike
) -> Bool[Any, "data ndim"]:
    """Return a mask of the coordinates that exceed an edge by more than the rounding error of `dtype`."""
    extent = _compute_extent(grid)
    tolerance = float(np.finfo(dtype).eps) * (2 * np.abs(grid.origin) + 8 * (extent + grid.spacing))
    tolerance = np.where(grid.periodic, np.inf, tolerance)
    return (offsets < -tolerance) | (offsets > extent + tolerance)


def _find_outside_points(grid: Grid, offsets: Float[np.ndarray, "data ndim"]) -> Bool[np.ndarray, " data"]:
    """Return a mask of the concrete points outside the grid, allowing for float32 points or edges."""
    edges, points = grid.origin + offsets.clip(0, _compute_extent(grid)), grid.origin + offsets
    with np.errstate(over="ignore"):
        is_float32 = [np.abs(x.astype(np.float32) - x) <= 4 * np.spacing(np.abs(x)) for x in (edges, points)]
    # The float32 tolerance applies if the point, or an edge close to it, is representable in float32.
    is_near = np.abs(points - edges) <= MAX_COORDINATE_ROUNDING * np.asarray(grid.spacing)
    was_rounded = is_float32[1] | (is_float32[0] & is_near)
    return np.where(
        was_rounded, *(_find_outside_coordinates(grid, offsets, x) for x in (np.float32, np.float64))
    ).any(axis=1)


@jit
def _interpolate_points(response: Interpolate, signal: Inexact[Array, "*grid"]) -> Inexact[Array, " data"]:
    """Return the interpolated values of a validated `signal`, with NaN at invalid points."""
    grid, offsets, order = response.grid, response.offsets, response.order
    if isinstance(grid, Sphere):
        pixels, taps = find_sphere_taps(grid, offsets)
        return jnp.sum(taps * signal.ravel().at[pixels].get(mode="clip"), 1)
    corners, weights = [], []
    for offset, n, spacing, periodic in zip(offsets.T, grid.shape, grid.spacing, grid.periodic, strict=True):
        position = offset / spacing
        tap_count = order + 1 if periodic else min(order + 1, n)
        corner = jax.lax.stop_gradient(jnp.floor(position)) - order // 2
        corner = corner if periodic else jnp.clip(corner, 0, n - tap_count)
        corners.append(corner % n)
        weights.append(compute_lagrange_weights(position - corner, tap_count))
    is_valid = (jnp.isfinite(offsets) & ~_find_outside_coordinates(grid, offsets, offsets.dtype)).all(axis=1)
    weights[0] *= jnp.where(is_valid, 1, jnp.nan)[:, None]
    signal = jnp.pad(signal, [(0, order * periodic) for periodic in grid.periodic], "wrap")
    return sum_windows(signal, corners, weights)


def compute_lagrange_weights(x: Float[Array, " data"], tap_count: int) -> Float[Array, "data tap"]:
    """Return the Lagrange basis polynomials of the nodes `0..tap_count - 1`, evaluated at `x`."""
    other_nodes = [[j for j in range(tap_count) if j != i] for i in range(tap_count)]
    weights = jnp.ones((len(x), tap_count), x.dtype)
    for nodes in np.transpose(other_nodes):
        weights *= x[:, None] - nodes.astype(x.dtype)
    return weights / jnp.array([math.prod(i - j for j in other_nodes[i]) for i in range(tap_count)], x.dtype)
