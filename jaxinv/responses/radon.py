"""Parallel-beam tomography."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, get_labels, strip_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import convert_grid_signal, convert_real, describe_nonfinite
from jaxinv.responses.row_labels import align_rows, get_row_labels
from jaxinv.spaces.grid import Grid, check_is_grid
from jaxinv.tracing.linear_pair import apply_linear_pair, get_cached_partial

_ANGLES_NAME = "Radon's angles"


class Radon(Response):
    """The Radon transform: integrals along the lines `x₀ cos θ + x₁ sin θ = t` about the grid's centre.

    The data have shape `(angles, detectors)`, and lengths are in the grid's units. It uses Joseph's method: a
    ray is sampled where it crosses each row (or column, if it crosses more of those), by linear interpolation
    with zeros outside the grid.

    Args:
        grid: The two-dimensional grid of the signal.
        angles: θ in radians, of shape `(angles,)`.

    Raises:
        ValueError: If `grid` is not two-dimensional, or `angles` is complex, not finite, has several axes or
            appears to be in degrees. In a call, if the signal does not have the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    angles: Float[Array, " angle"]
    labels: Labels | None

    def __init__(self, grid: Grid, angles: Any) -> None:
        self.grid, (self.angles, self.labels) = grid, convert_angles("Radon", grid, angles)

    @property
    def detectors(self) -> Float[np.ndarray, " detector"]:
        """The position `t` of each detector, centred on 0 and spanning the diagonal at `min(spacing)`."""
        return _build_centred_range(_count_detectors(self.grid)) * min(self.grid.spacing)

    def __call__(self, signal: Inexact[Array, "row column"]) -> Inexact[Array, "angle detector"]:
        """Return the sinogram of `signal`."""
        return _apply_radon(strip_labels(self), convert_grid_signal("Radon", self.grid, signal))

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        return align_rows(self, ("angles",), target), self.grid.get_labels()

    def faults(self) -> Faults:
        return {
            Fault(Status.invalid_response, describe_nonfinite(_ANGLES_NAME)): ~jnp.isfinite(self.angles).all()
        }


def convert_angles(owner: str, grid: Grid, angles: Any) -> tuple[Float[Array, " angle"], Labels | None]:
    """Return the angles of a scanner of the class `owner` on `grid`, and the labels of their rows."""
    check_is_grid(owner, grid)
    name = f"{owner}'s angles"
    labels, row_labels, angles = (
        get_labels(angles, name),
        get_row_labels(name, angles),
        convert_real(name, angles),
    )
    if isinstance(angles, np.ndarray) and _detect_degrees(angles.ravel(), labels and labels.unit):
        raise ValueError(
            f"{name} span {angles.min():g} to {angles.max():g}, which looks like degrees, but "
            "they must be radians. Pass np.deg2rad(angles), or angles % (2 * np.pi) if they are."
        )
    if grid.ndim != 2 or angles.ndim > 1:
        raise ValueError(
            f"{owner} requires a grid of two axes and angles of one, got shapes {grid.shape} and "
            f"{angles.shape}. LineOfSight works in any dimension."
        )
    return as_array(angles.reshape(-1)), row_labels


def _detect_degrees(angles: Float[np.ndarray, " angle"], unit: str | None) -> bool:
    """Return whether `angles` span 180 or 360, up to one step, or exceed 2π with a `unit` of degrees."""
    distinct = np.unique(angles)
    if len(distinct) < 2:
        return False
    spans = np.ptp(distinct) + np.array([0, np.median(np.diff(distinct))])
    has_degree_unit = (unit or "").lower().startswith(("deg", "°")) and np.abs(
        distinct
    ).max() > 2 * np.pi + 1e-6
    return has_degree_unit or bool(np.isclose(spans[:, None], [180, 360], rtol=1e-5).any())


def _build_centred_range(count: int) -> Float[np.ndarray, " count"]:
    """Return `count` positions of unit spacing, centred on 0."""
    return np.arange(count) - (count - 1) / 2


def _count_detectors(grid: Grid) -> int:
    """Return the number of detectors that span the grid's diagonal."""
    return math.ceil(math.hypot(*np.multiply(grid.shape, grid.spacing)) / min(grid.spacing) - 1e-9)


def _compute_footprints(
    grid: Grid, angles: Float[Array, " angle"]
) -> tuple[Float[Array, " angle"], Float[Array, " angle"], Float[Array, " angle"]]:
    """Return the shift of a pixel's footprint per row and per column, and its half-width, in detectors.

    The footprint is the pixel's projection: a triangle of area `prod(spacing) / min(spacing)`.
    """
    row_spacing, column_spacing = (spacing / min(grid.spacing) for spacing in grid.spacing)
    row_step, column_step = row_spacing * jnp.cos(angles), column_spacing * jnp.sin(angles)
    return (
        row_step,
        column_step,
        jnp.where(abs(row_step) >= abs(column_step), abs(row_step), abs(column_step)),
    )


@jit
def _apply_radon(response: Radon, signal: Inexact[Array, "row column"]) -> Inexact[Array, "angle detector"]:
    """Return the sinogram of a validated `signal`."""
    # Both directions are gathers. The transpose by autodiff would be a scatter, which is serial on a CPU.
    grid = response.grid
    sums = apply_linear_pair(
        get_cached_partial(_project_image, grid),
        get_cached_partial(_back_project, grid),
        signal,
        *_compute_footprints(grid, response.angles),
    )
    return max(grid.spacing) * sums


def _project_image(
    grid: Grid,
    image: Inexact[Array, "row column"],
    row_step: Float[Array, " angle"],
    column_step: Float[Array, " angle"],
    width: Float[Array, " angle"],
) -> Inexact[Array, "angle detector"]:
    """Return each detector's sum over footprints of unit area, accumulated one line of pixels at a time."""
    n, t = max(grid.shape), _build_centred_range(_count_detectors(grid)).astype(width.dtype)
    by_rows = (abs(row_step) < abs(column_step))[:, None]
    step, shear = (
        jnp.where(by_rows, b[:, None], a[:, None])
        for a, b in [(row_step, column_step), (column_step, row_step)]
    )
    centre, centre_line = (
        jnp.where(by_rows, (b - 1) / 2, (a - 1) / 2) for a, b in [grid.shape, grid.shape[::-1]]
    )
    # Line k holds column k and then row k, each between zeros, so that one gather serves every angle.
    lines = jnp.hstack([jnp.pad(x, [(0, n - x.shape[0]), (1, n + 2 - x.shape[1])]) for x in (image.T, image)])
    slope, start, line_offset = -shear / step, t / step + centre, 1 + (n + 3) * by_rows.astype(jnp.int32)

    def add_line(sums: Array, line: tuple[Array, Array]) -> tuple[Array, None]:
        line_index, pixels = line
        position = jnp.clip(start + slope * (line_index - centre_line), -1, n)
        return sums + _interpolate_linearly(pixels, line_offset, position), None

    sums = jnp.zeros(start.shape, image.dtype)
    return (
        jax.lax.scan(jax.checkpoint(add_line), sums, (jnp.arange(n, dtype=t.dtype), lines))[0]
        / width[:, None]
    )


def _interpolate_linearly(
    pixels: Inexact[Array, " pixel"], offset: Int[Array, "angle 1"], position: Float[Array, "angle detector"]
) -> Inexact[Array, "angle detector"]:
    """Return `pixels` interpolated linearly at the fractional index `offset + position`."""
    lower = jnp.floor(position)
    left, right = (_gather_clipped(pixels, offset + lower.astype(jnp.int32) + i) for i in (0, 1))
    return left + (position - lower) * (right - left)


def _gather_clipped(
    values: Inexact[Array, " value"], index: Int[Array, "*shape"]
) -> Inexact[Array, "*shape"]:
    """Return `values[index]`, with `index` clipped to the valid range."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def _back_project(
    grid: Grid, sinogram: Inexact[Array, "angle detector"], *footprints: Float[Array, " angle"]
) -> Inexact[Array, "row column"]:
    """Return the transpose of `_project_image`: each pixel's sum over the detectors in its footprint."""
    rows, columns = (_build_centred_range(n).astype(footprints[0].dtype) for n in grid.shape)
    max_half_width = math.ceil(max(grid.spacing) / min(grid.spacing))

    def add_view(image: Array, view: tuple[Array, ...]) -> tuple[Array, None]:
        data, row_step, column_step, width = view
        position = (row_step * rows + (len(data) - 1) / 2)[:, None] + column_step * columns
        lower, inverse_width = jnp.floor(position), 1 / width

        def add_pair(k: Array, image: Array) -> Array:
            # Distances are signed, so that a footprint centred on a detector has a derivative.
            for offset, sign in [(-k, 1), (k + 1, -1)]:
                height = 1 - sign * (position - lower - offset) * inverse_width
                in_footprint = (height >= 0) if sign < 0 else (height > 0)
                image += jnp.where(in_footprint, height * inverse_width, 0) * _gather_clipped(
                    data, lower.astype(jnp.int32) + offset
                )
            return image

        return jax.lax.fori_loop(0, max_half_width, add_pair, image), None

    # Indices beyond the detectors are clipped to the zeros at either end.
    views = (jnp.pad(sinogram, [(0, 0), (1, 1)]), *footprints)
    return jax.lax.scan(jax.checkpoint(add_view), jnp.zeros(grid.shape, sinogram.dtype), views)[0]
