"""Integrals along straight segments, in any dimension."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from jaxinv.core.arrays import as_array, norm
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, align_array, get_labels, strip_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import compute_offsets, convert_grid_signal, convert_real, describe_nonfinite
from jaxinv.responses.row_labels import align_rows, get_row_labels
from jaxinv.spaces.grid import Grid
from jaxinv.transforms.stencils import gather_in_blocks

_ENDPOINTS_NAME = "LineOfSight's starts and ends"
# A ray whose displacement along an axis is at most this many pixels is treated as perpendicular to it. A
# chosen threshold that avoids division by zero.
MIN_DISPLACEMENT = 1e-9


class LineOfSight(Response):
    """Line integrals along `m` segments: `d = |end - start| ∫₀¹ s(start + t (end - start)) dt`.

    The data have shape `(m,)`, and lengths are in the grid's units. The signal is multilinear between pixels,
    keeps its edge value for half a pixel, and is zero beyond, on periodic axes too. A ray is sampled once in
    each layer of pixels along its main direction.

    Args:
        grid: The grid of the signal.
        starts: `(m, ndim)` in the grid's units, or `(ndim,)` for one point shared by all rays. They may lie
            outside the grid.
        ends: The end points, in the same form as `starts`.

    Raises:
        ValueError: If `starts` or `ends` is complex, not finite or of the wrong shape. In a call, if the
            signal does not have the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    start_offsets: Float[Array, "#ray ndim"]
    """The start points minus the grid's origin."""
    end_offsets: Float[Array, "#ray ndim"]
    """The end points minus the grid's origin."""
    labels: Labels | None

    def __init__(self, grid: Grid, starts: Any, ends: Any) -> None:
        self.grid = grid
        self.start_offsets, start_labels = _convert_endpoints("LineOfSight's starts", grid, starts)
        offsets, end_labels = _convert_endpoints("LineOfSight's ends", grid, ends)
        start_labels, end_labels = (
            labels if len(rows) > 1 else None
            for labels, rows in [(start_labels, self.start_offsets), (end_labels, offsets)]
        )
        self.end_offsets, self.labels = (
            align_array(offsets, end_labels, start_labels),
            start_labels or end_labels,
        )
        shapes = self.start_offsets.shape, self.end_offsets.shape
        if shapes[0] != shapes[1] and (1, grid.ndim) not in shapes:
            raise ValueError(
                f"LineOfSight has starts of shape {shapes[0]} but ends of shape {shapes[1]}. "
                "Pass equally many of each, or one point for all rays."
            )

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, " ray"]:
        """Return the integral of `signal` along each segment."""
        return _integrate_rays(strip_labels(self), convert_grid_signal("LineOfSight", self.grid, signal))

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        return align_rows(self, ("start_offsets", "end_offsets"), target), self.grid.get_labels()

    def faults(self) -> Faults:
        return {
            Fault(Status.invalid_response, describe_nonfinite(_ENDPOINTS_NAME)): ~jnp.isfinite(
                self.end_offsets - self.start_offsets
            ).all()
        }


def _convert_endpoints(name: str, grid: Grid, points: Any) -> tuple[Float[Array, "ray ndim"], Labels | None]:
    """Return `points - grid.origin` and the labels of its rows. A single point gives one row."""
    shape = convert_real(name, points).shape
    if shape == (grid.ndim,) and (grid.ndim > 1 or get_labels(points, name) is None):
        points = [points]
    elif (shape, grid.ndim) == ((), 1):
        points = [[points]]
    return as_array(compute_offsets(name, grid, points)), get_row_labels(name, points)


@jit
def _integrate_rays(response: LineOfSight, signal: Inexact[Array, "*grid"]) -> Inexact[Array, " ray"]:
    """Return the line integrals of a validated `signal`."""
    return integrate_segments(
        response.grid, signal, *jnp.broadcast_arrays(response.start_offsets, response.end_offsets)
    )


def integrate_segments(
    grid: Grid,
    signal: Inexact[Array, "*grid"],
    starts: Float[Array, "ray ndim"],
    ends: Float[Array, "ray ndim"],
) -> Inexact[Array, " ray"]:
    """Return the integrals between points that are relative to the grid's origin."""
    spacing = jnp.asarray(grid.spacing, starts.dtype)
    rays = starts / spacing, (ends - starts) / spacing
    tap_count = max(grid.shape) * 2 ** (grid.ndim - 1)
    return norm(ends - starts, axis=1) * gather_in_blocks(_average_along_rays, tap_count, signal, *rays)


def _average_along_rays(
    signal: Inexact[Array, "*grid"], start: Float[Array, "ray ndim"], step: Float[Array, "ray ndim"]
) -> Inexact[Array, " ray"]:
    """Return the integral over `0 <= t <= 1` of `signal` at the pixel coordinates `start + t * step`."""
    sizes = jnp.broadcast_to(jnp.asarray(signal.shape), start.shape)
    strides = jnp.broadcast_to(jnp.asarray(signal.size // np.cumprod(signal.shape)), start.shape)
    # From here on, axis 0 is the one along which the ray crosses the most pixels.
    order = (jnp.argmax(abs(step), axis=1, keepdims=True) + jnp.arange(signal.ndim)) % signal.ndim
    start, step, sizes, strides = (jnp.take_along_axis(x, order, 1) for x in (start, step, sizes, strides))
    t_enter, t_exit = _clip_to_grid(start, step, sizes)
    entry = start + t_enter * step
    main_step = jnp.where(abs(step[:, :1]) > MIN_DISPLACEMENT, step[:, :1], 1)

    def compute_position(x: Array) -> Array:
        return entry[:, None] + (x - entry[:, :1])[..., None] * (step / main_step)[:, None]

    # The layers that are crossed in full are sampled on their pixels' plane, which halves the taps.
    low = entry[:, :1] + (t_exit - t_enter) * jnp.where(main_step < 0, main_step, 0)
    high = low + (t_exit - t_enter) * abs(main_step)
    first, last = jnp.ceil(low + 0.5), jnp.floor(high - 0.5)
    layer = jnp.arange(max(signal.shape))[None]
    crossed = ((layer >= first) & (layer <= last)).astype(start.dtype)
    layer_index = jnp.minimum(layer, sizes[:, :1] - 1) * strides[:, :1]
    full_sum = _sum_interpolated(
        signal, crossed, layer_index, compute_position(layer)[..., 1:], sizes[:, 1:], strides[:, 1:]
    )

    # The partial layers at both ends are sampled at their midpoints.
    head_end = jnp.where(high < first - 0.5, high, first - 0.5)
    tail_start = jnp.where(last + 0.5 < head_end, head_end, last + 0.5)
    lengths = jnp.hstack([head_end - low, high - tail_start])
    midpoints = jnp.hstack([low + head_end, tail_start + high]) / 2
    partial_sum = _sum_interpolated(
        signal, lengths, jnp.zeros(lengths.shape, int), compute_position(midpoints), sizes, strides
    )
    return (full_sum + partial_sum) / abs(main_step[:, 0])


def _clip_to_grid(
    start: Float[Array, "ray ndim"], step: Float[Array, "ray ndim"], sizes: Int[Array, "ray ndim"]
) -> tuple[Float[Array, "ray 1"], Float[Array, "ray 1"]]:
    """Return the first and last `t` in `[0, 1]` at which each ray is in the grid, or zeros if it never is."""
    is_moving = abs(step) > MIN_DISPLACEMENT
    faces = jnp.stack([-0.5 - start, sizes - 0.5 - start])
    t_faces = faces / jnp.where(is_moving, step, 1)
    t_enter = jnp.where(is_moving, t_faces.min(axis=0), 0).max(axis=1, keepdims=True)
    t_exit = jnp.where(is_moving, t_faces.max(axis=0), 1).min(axis=1, keepdims=True)
    t_enter, t_exit = jnp.where(t_enter > 0, t_enter, 0), jnp.where(t_exit < 1, t_exit, 1)
    is_beside = (~is_moving & ((faces[0] > 0) | (faces[1] < 0))).any(axis=1, keepdims=True)
    is_outside = is_beside | (t_exit < t_enter)
    return jnp.where(is_outside, 0, t_enter), jnp.where(is_outside, 0, t_exit)


def _sum_interpolated(
    signal: Inexact[Array, "*grid"],
    weight: Float[Array, "ray sample"],
    index: Int[Array, "ray sample"],
    position: Float[Array, "ray sample axis"],
    sizes: Int[Array, "ray axis"],
    strides: Int[Array, "ray axis"],
) -> Inexact[Array, " ray"]:
    """Return `sum_k weight[:, k] * signal(position[:, k])`, multilinear about the flat offset `index`."""
    corners = [(weight, index)]
    for axis in range(position.shape[-1]):
        last, stride = sizes[:, axis, None] - 1, strides[:, axis, None]
        x = jnp.clip(position[..., axis], 0, last)
        lower = jnp.floor(x).astype(int)
        neighbours = [(1 - (x - lower), lower * stride), (x - lower, jnp.minimum(lower + 1, last) * stride)]
        corners = [
            (corner_weight * fraction, corner_index + shift)
            for corner_weight, corner_index in corners
            for fraction, shift in neighbours
        ]
    pixels = signal.ravel().at
    terms = [
        corner_weight * pixels[corner_index].get(mode="clip", wrap_negative_indices=False)
        for corner_weight, corner_index in corners
    ]
    return sum(terms[1:], terms[0]).sum(axis=1)
