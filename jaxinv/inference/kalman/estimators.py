"""The Kalman filter and smoother: the Wiener filter of a `StateSpace`, in time linear in its length."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import matmul
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import strip_labels
from jaxinv.core.faults import Fault, Faults, has_fault, merge_faults, raise_on_fault
from jaxinv.core.info import Info
from jaxinv.core.memory import check_memory
from jaxinv.core.status import Status
from jaxinv.inference.kalman import float32 as kalman_float32
from jaxinv.inference.kalman.passes import BACKENDS, Method, PassOptions, estimate_states
from jaxinv.inference.kalman.system import KalmanState, build_system, compute_std, make_initial_state
from jaxinv.linalg.compensated import Pair, compute_conversion_error, make_pair
from jaxinv.priors.state_space import StateSpace, as_real_array
from jaxinv.problem.checks import check_sample_count, check_sample_memory

type ConvertedData = tuple[Array, Array | None]
"""The data, and in float32 the rounding error of their conversion."""


class Trajectory(eqx.Module):
    """The Gaussian distribution `N(mean[t], cov[t])` of the state at each step `t`.

    Attributes:
        mean: Shape `(time, n)`.
        cov: Shape `(time, n, n)`.
        log_evidence: The normalised `log p(data)`, including any data before `start`.
        log_predictive: Shape `(time,)`: `log p(data[t] | earlier data)`, or 0 where no datum is measured.
        state: The filter's state after the last step, from which to continue or to forecast.
        info: Whether the call succeeded; `info.status` holds the cause of a failure.
        samples: Shape `(n_samples, time, n)`: paths from the joint posterior, or None if `n_samples` is 0.
    """

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    log_evidence: Float[Array, ""]
    log_predictive: Float[Array, " time"]
    state: KalmanState
    info: Info
    samples: Float[Array, "sample time state"] | None = None

    @property
    def std(self) -> Float[Array, "time state"]:
        """`sqrt(diag(cov[t]))`, of shape `(time, n)`."""
        return compute_std(self.cov)


class Forecast(eqx.Module):
    """The Gaussian distributions of future states and of their data.

    Attributes:
        mean: The mean of the states, of shape `(steps, n)`.
        cov: The covariance of the states, of shape `(steps, n, n)`.
        data_mean: `response @ mean + offset`, of shape `(steps, m)`.
        data_cov: `response @ cov @ response.T + noise_cov`, of shape `(steps, m, m)`.
        info: Whether the call succeeded; `info.status` holds the cause of a failure.
    """

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    data_mean: Float[Array, "time sensor"]
    data_cov: Float[Array, "time sensor sensor"]
    info: Info

    @property
    def std(self) -> Float[Array, "time state"]:
        """`sqrt(diag(cov[t]))`, of shape `(steps, n)`."""
        return compute_std(self.cov)

    @property
    def data_std(self) -> Float[Array, "time sensor"]:
        """`sqrt(diag(data_cov[t]))`, of shape `(steps, m)`."""
        return compute_std(self.data_cov)


def kalman_filter(
    model: StateSpace,
    data: Any,
    *,
    start: KalmanState | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> Trajectory:
    """Compute the distribution of each state given the data up to it: `p(x[t] | data[0], ..., data[t])`.

    Args:
        model: The dynamics and the sensors, with `n` states and `m` data at each step.
        data: Shape `(time, m)`, or `(time,)` if `m` is 1. NaN or a NumPy mask means not measured.
        start: An earlier result's `.state` to continue from. The default, None, starts at `model.initial`.
        method: `"sequential"`, or `"parallel"` for an associative scan, which has more work but logarithmic
            depth, for accelerators. The default, `"auto"`, is `"sequential"`.
        throw: If True, the default, a failure raises an error. If False, it clears `.info.converged` and
            leaves the cause in `.info.status`.

    Returns:
        A `Trajectory` with `mean` of shape `(time, n)` and `cov` of shape `(time, n, n)`.

    Raises:
        TypeError: If `data` is complex, or `start` is not a `KalmanState`.
        ValueError: If `method` is unknown, or the shape or labels of `data` or `start` do not match `model`.
        InferenceError: If `throw` is True and a value is invalid, the recursion overflows, or float32 cannot
            reach 0.1 standard deviations.
    """
    data = _convert_data(model, data, start, method)
    return raise_on_fault(
        *_estimate_trajectory(strip_labels(model), data, start, None, PassOptions(method)), throw=throw
    )


def kalman_smoother(
    model: StateSpace,
    data: Any,
    *,
    key: Key[Array, ""] | None = None,
    n_samples: int = 0,
    method: Method = "auto",
    throw: bool = True,
) -> Trajectory:
    """Compute the distribution of each state given all the data: `p(x[t] | data)`.

    Args:
        model: The dynamics and the sensors, with `n` states and `m` data at each step.
        data: Shape `(time, m)`, or `(time,)` if `m` is 1. NaN or a NumPy mask means not measured.
        key: A JAX random key, required if `n_samples` is positive; None by default.
        n_samples: An even number of paths to draw from the joint posterior, in antithetic pairs about the
            mean; 0 by default.
        method: `"auto"` (the default), `"sequential"` or `"parallel"`, as in `kalman_filter`.
        throw: If True, the default, a failure raises an error. If False, it clears `.info.converged` and
            leaves the cause in `.info.status`.

    Returns:
        A `Trajectory` with `mean` of shape `(time, n)`, `cov` of shape `(time, n, n)` and, if requested,
        `samples` of shape `(n_samples, time, n)`.

    Raises:
        TypeError: If `data` is complex.
        ValueError: If `method`, `key` or `n_samples` is invalid, or `data` does not match `model`.
        InferenceError: If `throw` is True, for the same causes as in `kalman_filter`.
    """
    data = _convert_data(model, data, None, method)
    check_sample_count(n_samples, key)
    check_sample_memory(n_samples, len(data[0]) * model.transition.shape[-1])
    model, options = strip_labels(model), PassOptions(method, smooth=True, sample_count=int(n_samples))
    return raise_on_fault(
        *_estimate_trajectory(model, data, None, key if n_samples else None, options), throw=throw
    )


def kalman_start(model: StateSpace, *, throw: bool = True) -> KalmanState:
    """Return the filter's state before the first datum, `p(x[0]) = model.initial`, for `kalman_step`.

    Args:
        model: The dynamics and the sensors, with `n` states.
        throw: If True, the default, a failure raises an error. If False, it clears the result's `.valid`.

    Returns:
        A `KalmanState` with `steps = 0`, `mean` of shape `(n,)` and `cov` of shape `(n, n)`.

    Raises:
        InferenceError: If `throw` is True and the mean, std or covariance of `model.initial` is invalid.
    """
    return raise_on_fault(*_compute_start(model), throw=throw)


def kalman_step(model: StateSpace, state: KalmanState, datum: Any, *, throw: bool = True) -> KalmanState:
    """Advance the filter by one datum, to `p(x[t] | data[0], ..., data[t])` for `t = state.steps`.

    Args:
        model: The dynamics and the sensors. Time-varying arrays are read at `state.steps`. The model may
            change between calls, even in its number of sensors; its transition then leads into this datum.
        state: The result of `kalman_start` or `kalman_step`, or the `.state` of a `Trajectory`.
        datum: Shape `(m,)`, or a scalar if `m` is 1. NaN or a NumPy mask means not measured.
        throw: If True, the default, a failure raises an error. If False, it clears the result's `.valid`.

    Returns:
        The next `KalmanState`, with `mean` of shape `(n,)` and `cov` of shape `(n, n)`.

    Raises:
        TypeError: If `datum` is complex, or `state` is not a `KalmanState`.
        ValueError: If the shape or labels of `datum` or `state` do not match `model`.
        InferenceError: If `throw` is True, for the causes in `kalman_filter`, or if `state` is not valid or
            the model's time axis has ended.
    """
    datum = model.align_data(datum, "datum", has_time=False)
    value, sensor_count = as_real_array("datum", datum), model.response.shape[-2]
    if value.shape != (sensor_count,) and (value.shape, sensor_count) != ((), 1):
        raise ValueError(
            f"For a response of shape {model.response.shape}, datum must have shape {(sensor_count,)}, "
            f"not {value.shape}. Pass one value for each sensor, with NaN for a missing one."
        )
    _check_state(model, state)
    return raise_on_fault(
        *_compute_step(strip_labels(model), state, (value, compute_conversion_error(datum, value))),
        throw=throw,
    )


def kalman_forecast(model: StateSpace, state: KalmanState, steps: int, *, throw: bool = True) -> Forecast:
    """Predict the next states and data: `p(x[t+k], d[t+k] | data[0], ..., data[t])` for `k = 1, ..., steps`.

    Args:
        model: The dynamics and the sensors. Each time-varying array must extend to the last forecast step.
        state: The filter's state after step `t`.
        steps: The number of steps to predict, a static positive integer.
        throw: If True, the default, a failure raises an error. If False, it clears `.info.converged` and
            leaves the cause in `.info.status`.

    Returns:
        A `Forecast` with `mean` of shape `(steps, n)` and `data_mean` of shape `(steps, m)`.

    Raises:
        TypeError: If `steps` is not an integer, or `state` is not a `KalmanState`.
        ValueError: If `steps` is below 1 or too large for memory, or `state` does not match `model`.
        InferenceError: If `throw` is True, for the same causes as in `kalman_step`.
    """
    if operator.index(steps) < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    _check_state(model, state)
    check_memory(f"steps={steps}", steps * state.cov.size, "Reduce steps.")
    return raise_on_fault(*_compute_forecast(strip_labels(model), state, int(steps)), throw=throw)


def _convert_data(
    model: StateSpace, aligned_data: Any, start: KalmanState | None, method: str
) -> ConvertedData:
    if method not in BACKENDS:
        raise ValueError(f"method must be one of {list(BACKENDS)}, not {method!r}.")
    aligned_data = model.align_data(aligned_data, "data", checks_times=start is None)
    data, sensor_count = as_real_array("data", aligned_data), model.response.shape[-2]
    if not (data.shape[1:] == (sensor_count,) or (data.ndim, sensor_count) == (1, 1)) or not data.size:
        raise ValueError(
            f"For a response of shape {model.response.shape}, data must have shape (time, {sensor_count}) "
            f"with at least one step, not {data.shape}. Pass one column for each sensor."
        )
    if start is None:
        model.check_length(data.shape)
    else:
        _check_state(model, start)
    return data, compute_conversion_error(aligned_data, data)


def _check_state(model: StateSpace, state: KalmanState) -> None:
    if not isinstance(state, KalmanState):
        raise TypeError(
            f"The filter's state must be a KalmanState, not {type(state).__name__}. "
            "Pass a result's .state or kalman_start(model)."
        )
    if state.mean.shape != model.transition.shape[-1:]:
        raise ValueError(
            f"The state's mean has shape {state.mean.shape}, but transition has shape "
            f"{model.transition.shape}. Pass a state from a model of the same state dimension."
        )


@jit
def _compute_start(model: StateSpace) -> tuple[KalmanState, Faults]:
    state, faults = make_initial_state(model)
    return state._replace(valid=~has_fault(faults)), merge_faults(faults)


@jit
def _compute_step(model: StateSpace, state: KalmanState, datum: ConvertedData) -> tuple[KalmanState, Faults]:
    result, faults = _estimate_trajectory(
        model, jax.tree.map(lambda x: x[None], datum), state, None, PassOptions()
    )
    return result.state, faults


@jit(static_argnames="steps")
def _compute_forecast(model: StateSpace, state: KalmanState, steps: int) -> tuple[Forecast, Faults]:
    missing_data = jnp.full((steps, model.response.shape[-2]), np.nan, state.mean.dtype)
    result, faults, mean_error = _run_recursions(model, (missing_data, None), state, None, PassOptions())
    step_indices = state.steps + jnp.arange(steps)
    response, noise_cov = (
        model.get_array("response", step_indices),
        model.get_array("noise_cov", step_indices),
    )
    cov = matmul(matmul(response, result.cov), response.mT) + noise_cov
    if mean_error is None:
        mean, precision_faults = matmul(response, result.mean[..., None])[..., 0], {}
        mean = mean if model.offset is None else mean + model.get_array("offset", step_indices)
    else:
        mean, precision_faults = kalman_float32.forecast_data(
            model, step_indices, Pair(result.mean, mean_error), cov
        )
    is_valid = jnp.isfinite(mean).all() & (jnp.diagonal(noise_cov, axis1=-2, axis2=-1) > 0).all()
    response_faults = {
        Fault(
            Status.invalid_response, "A forecast needs a finite response and offset, and positive noise."
        ): ~is_valid
    }
    faults = merge_faults(faults, response_faults, precision_faults)
    return Forecast(result.mean, result.cov, mean, cov, Info.from_faults(faults)), faults


@jit(static_argnames="options")
def _estimate_trajectory(
    model: StateSpace,
    data: ConvertedData,
    start: KalmanState | None,
    key: Key[Array, ""] | None,
    options: PassOptions,
) -> tuple[Trajectory, Faults]:
    return _run_recursions(model, data, start, key, options)[:2]


def _run_recursions(
    model: StateSpace,
    data: ConvertedData,
    start: KalmanState | None,
    key: Key[Array, ""] | None,
    options: PassOptions,
) -> tuple[Trajectory, Faults, Float[Array, "time state"] | None]:
    """Return the trajectory, its faults, and in float32 the rounding error of its mean."""
    start, start_faults = make_initial_state(model) if start is None else (start, {})
    values, errors = jax.tree.map(lambda x: x.reshape(len(x), -1), data)
    keys = None if key is None else jax.random.split(key, options.sample_count // 2)
    if values.dtype == jnp.float32:
        states, faults, mean_error = kalman_float32.estimate_refined_states(
            model, make_pair(values, errors), start, keys, options
        )
    else:
        system, is_measured, faults = build_system(model, values, start)
        (states, overflow), mean_error = estimate_states(model, system, is_measured, keys, options), None
        faults = merge_faults(faults, overflow)
    state_faults = {
        Fault(
            Status.failure, "This state comes from a call that failed. Repeat that call with throw=True."
        ): ~start.valid
    }
    faults = merge_faults(state_faults, start_faults, faults)
    state = states.state._replace(valid=~has_fault(faults))
    info = Info.from_faults(faults)
    result = Trajectory(
        states.mean, states.cov, state.log_evidence, states.log_predictive, state, info, states.samples
    )
    return result, faults, mean_error
