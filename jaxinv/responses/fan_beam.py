"""Fan-beam tomography."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, strip_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.responses.base import Response
from jaxinv.responses.geometry import convert_grid_signal, convert_real, describe_nonfinite
from jaxinv.responses.line_of_sight import integrate_segments
from jaxinv.responses.radon import convert_angles
from jaxinv.responses.row_labels import align_rows
from jaxinv.spaces.grid import Grid


class FanBeam(Response):
    """Line integrals from a point source to a flat detector, which rotate about the grid's centre.

    At the angle θ the detector's axis is `u = (cos θ, sin θ)`, and the central ray runs along
    `v = (-sin θ, cos θ)`. The source is at `-source_distance * v`, and detector `j` is at
    `detector_distance * v + detectors[j] * u`. With a distant source this is `Radon`. The data have shape
    `(angles, detectors)`, lengths are in the grid's units, and rays are sampled as in `LineOfSight`.

    Args:
        grid: The two-dimensional grid of the signal.
        angles: θ in radians, of shape `(angles,)`.
        source_distance: From the centre of rotation to the source.
        detector_distance: From the centre of rotation to the detector; 0 if `detectors` are already scaled to
            the centre.
        detectors: The position of each detector along `u`, of shape `(detectors,)`.

    Raises:
        ValueError: If `grid` is not two-dimensional, a value is complex, not finite or of another shape,
            `angles` appear to be in degrees, or the source is inside the grid. In a call, if the signal does
            not have the grid's shape.
    """

    grid: Grid = eqx.field(static=True)
    angles: Float[Array, " angle"]
    source_distance: Float[Array, ""]
    detector_distance: Float[Array, ""]
    detectors: Float[Array, " detector"]
    labels: Labels | None

    def __init__(
        self, grid: Grid, angles: Any, source_distance: Any, detector_distance: Any, detectors: Any
    ) -> None:
        self.grid, (self.angles, self.labels) = grid, convert_angles("FanBeam", grid, angles)
        names = "source_distance", "detector_distance", "detectors"
        values = [
            convert_real(f"FanBeam's {name}", value)
            for name, value in zip(names, (source_distance, detector_distance, detectors), strict=True)
        ]
        if [x.ndim for x in values] != [0, 0, 1]:
            raise ValueError(
                "FanBeam requires scalar distances and one position for each detector, got shapes "
                f"{[x.shape for x in values]} for {names}."
            )
        if all(isinstance(x, np.ndarray) for x in values[:2]) and _is_misplaced(grid, *values[:2]):
            raise ValueError(_describe_distances(grid))
        self.source_distance, self.detector_distance, self.detectors = map(as_array, values)

    def __call__(self, signal: Inexact[Array, "row column"]) -> Inexact[Array, "angle detector"]:
        """Return the sinogram of `signal`."""
        return _apply_fan_beam(strip_labels(self), convert_grid_signal("FanBeam", self.grid, signal))

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        return align_rows(self, ("angles",), target), self.grid.get_labels()

    def faults(self) -> Faults:
        is_finite = jnp.isfinite(self.angles).all() & jnp.isfinite(self.detectors).all()
        is_misplaced = _is_misplaced(self.grid, self.source_distance, self.detector_distance)
        return {
            Fault(Status.invalid_response, describe_nonfinite("FanBeam's angles or detectors")): ~is_finite,
            Fault(Status.invalid_response, _describe_distances(self.grid)): is_misplaced,
        }


def _compute_half_extents(grid: Grid) -> Float[np.ndarray, " 2"]:
    return np.multiply(grid.shape, grid.spacing) / 2


def _is_misplaced(grid: Grid, source_distance: Any, detector_distance: Any) -> Any:
    return ~((source_distance > _compute_half_extents(grid).min()) & (detector_distance >= 0))


def _describe_distances(grid: Grid) -> str:
    half_width = _compute_half_extents(grid).min()
    return (
        f"FanBeam's source_distance must exceed {half_width:g}, the grid's half-width, "
        "and detector_distance must not be negative. Give both from the centre, in the grid's units."
    )


@jit
def _apply_fan_beam(
    scanner: FanBeam, signal: Inexact[Array, "row column"]
) -> Inexact[Array, "angle detector"]:
    """Return the sinogram of a validated `signal`."""
    grid, cos, sin = scanner.grid, jnp.cos(scanner.angles), jnp.sin(scanner.angles)
    u, v = jnp.stack([cos, sin], 1)[:, None], jnp.stack([-sin, cos], 1)[:, None]
    tilt = jnp.arctan2(scanner.detectors, scanner.source_distance + scanner.detector_distance)[:, None]
    # Each ray is taken about its point nearest to the centre, so a distant source costs no precision.
    direction, normal = jnp.cos(tilt) * v + jnp.sin(tilt) * u, jnp.cos(tilt) * u - jnp.sin(tilt) * v
    half_extents = _compute_half_extents(grid)
    middle = scanner.source_distance * jnp.sin(tilt) * normal + (half_extents - np.array(grid.spacing) / 2)
    radius = math.hypot(*half_extents)
    starts = middle - jnp.minimum(radius, scanner.source_distance * jnp.cos(tilt)) * direction
    ends = middle + radius * direction
    return integrate_segments(grid, signal, starts.reshape(-1, 2), ends.reshape(-1, 2)).reshape(
        starts.shape[:2]
    )
