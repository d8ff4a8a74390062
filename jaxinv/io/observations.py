"""Find the grid of a posterior, and the positions of its data on that grid."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinv.core.containers.values import as_numpy
from jaxinv.fields.correlated_field import CombineComplex
from jaxinv.fields.product_field import ProductField, get_factor_shape
from jaxinv.inference.posterior import Posterior
from jaxinv.io.missing import NotSaved
from jaxinv.likelihoods.base import Sensor, get_sensor_arrays
from jaxinv.priors.model import MappedModel
from jaxinv.responses.interpolation import Interpolate
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import Sphere

# A pixel is in a gap if no point is within this many median separations of it. Chosen so that the irregular
# spacing of scattered points is rarely shaded.
MIN_GAP_SEPARATIONS = 3


class SensorData(NamedTuple):
    """The data of one sensor, with NaN at unmeasured entries."""

    values: np.ndarray
    points: np.ndarray | None
    """The positions, of shape `(data, ndim)`, or None if `values` has the grid's shape."""


def check_unbatched(posterior: Posterior) -> None:
    """Raise `ValueError` if `posterior` has batch axes, as after `jax.vmap`."""
    if posterior.convergence.converged.ndim:
        raise ValueError(
            f"`posterior` is a batch of shape {posterior.convergence.converged.shape}. Select one "
            "member: jax.tree.map(lambda x: x[0], batch)."
        )


def select_part(signal: Any, part: str | None) -> np.ndarray:
    """Return `signal`, or `signal[part]` if it is a dict, as a NumPy array."""
    if isinstance(signal, dict) and part not in signal:
        raise ValueError(
            f"The signal is a dict with the keys {list(signal)}, but `part` is {part!r}. Select one "
            "with part=."
        )
    return as_numpy(signal[part] if isinstance(signal, dict) else signal)


def get_core_model(prior: Any, part: str | None) -> Any:
    """Return the model inside all calls of `map`, selecting `part` from a dict of models."""
    while isinstance(prior, MappedModel):
        if prior.outer.steps[:1] == (CombineComplex(),):
            return get_core_model(prior.inner, "real")
        prior = prior.inner
    parts = prior if isinstance(prior, dict) else getattr(prior, "parts", {})
    return get_core_model(parts[part], None) if part in parts else prior


def get_grid(posterior: Posterior, part: str | None) -> Grid:
    """Return the grid of the prior or of a response with the signal's shape, or else a unit grid."""
    check_unbatched(posterior)
    shape = select_part(posterior.mean, part).shape or (1,)
    steps = [step for sensor in _get_array_sensors(posterior) for step in sensor.response.steps]
    core = get_core_model(posterior.problem.prior, part)
    grids = (
        _join_grids(x) if isinstance(x, ProductField) else getattr(x, "grid", None) for x in (core, *steps)
    )
    return next((grid for grid in grids if isinstance(grid, Grid) and grid.shape == shape), Grid(shape))


def _join_grids(field: ProductField) -> Grid | None:
    """Return the grid of a product, in which a factor that has none counts its values."""
    grids = [
        grid if isinstance(grid := getattr(x, "grid", None), Grid) else Grid(get_factor_shape(x))
        for x in field.factors
        if get_factor_shape(x)
    ]
    shape, spacing, origin = (
        sum((getattr(x, name) for x in grids), ()) for name in ("shape", "spacing", "origin")
    )
    return Grid(shape, spacing, origin=origin) if grids else None


def get_points(posterior: Posterior, part: str | None) -> PointSet | Sphere | None:
    """Return the prior's points or sphere, if it has one with the signal's shape."""
    points = getattr(get_core_model(posterior.problem.prior, part), "grid", None)
    return (
        points
        if isinstance(points, PointSet | Sphere) and points.shape == select_part(posterior.mean, part).shape
        else None
    )


def get_sensor_data(posterior: Posterior, grid: Grid) -> list[SensorData]:
    """Return the real data of each sensor that interpolates at points or has the shape of `grid`."""
    if posterior.problem.readout is not None:  # the data measure another quantity
        return []
    sensor_data = []
    for sensor in _get_array_sensors(posterior):
        values = np.where(
            _get_measured_mask(sensor), np.asarray(get_sensor_arrays(sensor.likelihood)[0]), np.nan
        )
        last_step = sensor.response.steps[-1] if sensor.response.steps else None
        if np.iscomplexobj(values):
            continue
        if isinstance(last_step, Interpolate):
            if not isinstance(last_step.grid, Grid):
                continue
            sensor_data.append(SensorData(values, as_numpy(last_step.offsets) + last_step.grid.origin))
        elif values.shape == grid.shape:
            sensor_data.append(SensorData(values, None))
    return sensor_data


def find_gap_pixels(posterior: Posterior, grid: Grid) -> np.ndarray:
    """Return the mask of the pixels of a one-dimensional `grid` on which no measured datum depends."""
    sensors = _get_array_sensors(posterior)
    is_observed = np.full(grid.shape, not sensors)
    for sensor in sensors:
        measured, steps = _get_measured_mask(sensor), sensor.response.steps
        if steps and isinstance(last_step := steps[-1], Interpolate):
            x = np.unique(as_numpy(last_step.offsets)[measured]) + last_step.grid.origin[0]
            radius = max(MIN_GAP_SEPARATIONS * np.median(np.diff(x)) if len(x) > 1 else 0, grid.spacing[0])
            start, stop = (np.searchsorted(x, grid.axes[0] + shift) for shift in (-radius, radius))
            is_observed |= start < stop
            continue
        is_sensitive = measured if measured.shape == grid.shape else np.True_
        with contextlib.suppress(NotSaved):
            prediction, pullback = jax.vjp(sensor.predict, posterior.mean)
            probe = np.random.default_rng(0).uniform(1, 2, measured.shape) * measured
            is_sensitive = is_sensitive & (np.asarray(pullback(probe.astype(prediction.dtype))[0]) != 0)
        is_observed |= is_sensitive
    return ~is_observed


def _get_array_sensors(posterior: Posterior) -> list[Sensor]:
    """Return the sensors with a built-in likelihood, or none if the signal is a dict."""
    if isinstance(posterior.mean, dict):
        return []
    sensors = posterior.problem.likelihood.parts
    return [s for s in sensors if hasattr(s.likelihood, "measured")]


def _get_measured_mask(sensor: Sensor) -> np.ndarray:
    likelihood: Any = sensor.likelihood
    return np.asarray(likelihood.measured)
