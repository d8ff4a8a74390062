"""A float32 `KalmanSystem` in deviations from a reference path, with compensated residuals."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.inference.kalman.sequential import delay_series
from jaxinv.inference.kalman.system import KalmanSystem, make_measurements
from jaxinv.linalg.compensated import Pair, make_pair
from jaxinv.priors.state_space import StateSpace


def centre_system(
    system: KalmanSystem,
    model: StateSpace,
    data: Pair,
    start_error: Float[Array, " state"],
    path: Float[Array, "time state"],
    scale: Float[Array, ""] | float = 1,
) -> KalmanSystem:
    """Return the system whose states are `scale * (x - path)`, where `x` are the states of `system`.

    Args:
        system: The result of `build_system` for `model` and `data`, with covariances in the new units.
        model: The source of `system`.
        data: The data and their conversion error, of shape `(time, m)`.
        start_error: A small correction to add to `system.start.mean`.
        path: The reference path.
        scale: The factor by which to multiply the deviations.
    """
    start, steps = system.start, system.start.steps + system.step_indices
    # No transition leads into the first state.
    origin = jnp.where(start.steps == 0, path[0], start.mean)
    drift = make_pair(-path).add_product(
        _get_array_pair(model, "transition", steps), make_pair(delay_series(origin, path))
    )
    if model.control is not None:
        drift = drift.add_product(
            _get_array_pair(model, "control", steps), _get_array_pair(model, "inputs", steps)
        )
    elif model.inputs is not None:
        drift = drift.add_pair(_get_array_pair(model, "inputs", steps))
    prediction_error = predict_data(model, steps, make_pair(path)).add_pair(Pair(-data.high, -data.low))
    without_offset = eqx.tree_at(lambda m: m.offset, model, None, is_leaf=lambda x: x is None)
    values = make_measurements(without_offset, -scale * prediction_error.evaluate(), steps)[0].values
    return KalmanSystem(
        start._replace(mean=scale * (start.mean - origin + start_error)),
        system.transitions._replace(drift=scale * drift.evaluate()),
        system.measurements._replace(values=values),
    )


def predict_data(model: StateSpace, steps: Int[Array, " time"], path: Pair) -> Pair:
    """Return `response @ path + offset` at `steps`, of shape `(time, m)`."""
    offset = make_pair(jnp.zeros(())) if model.offset is None else _get_array_pair(model, "offset", steps)
    return offset.add_product(_get_array_pair(model, "response", steps), path)


def _get_array_pair(model: StateSpace, name: str, steps: Int[Array, " time"]) -> Pair:
    """Return `model.get_array(name, steps)` with the rounding error of its conversion to float32."""
    error = make_pair(getattr(model, name), model.conversion_errors.get(name)).low
    return Pair(
        model.get_array(name, steps),
        eqx.tree_at(lambda m: getattr(m, name), model, error).get_array(name, steps),
    )
