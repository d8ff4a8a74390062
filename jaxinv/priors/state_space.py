"""Linear Gaussian models of a state that evolves in time."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arguments import AxisRoles
from jaxinv.core.arrays import as_array
from jaxinv.core.containers.labels import Axis, Labels, check_order, get_labels, strip_labels
from jaxinv.core.hyperparameters import Hyperparameter
from jaxinv.linalg.compensated import compute_conversion_errors
from jaxinv.priors.distributions import Normal

_AXIS_ROLES = {
    "transition": ("state", "state"),
    "process_cov": ("state", "state"),
    "control": ("state", "input"),
    "inputs": ("input",),
    "response": ("sensor", "state"),
    "noise_cov": ("sensor", "sensor"),
    "offset": ("sensor",),
}
_STEP_NDIMS = {name: len(roles) for name, roles in _AXIS_ROLES.items()}
_DYNAMICS_FIELDS = ("transition", "process_cov", "control", "inputs")


class StateSpace(eqx.Module):
    """A linear Gaussian model of a hidden state `x` of `n` real numbers, with `m` data `d` at each step.

        x[t+1] = transition[t] x[t] + control[t] inputs[t] + w[t]        w[t] ~ N(0, process_cov[t])
        d[t]   = response[t] x[t] + offset[t] + v[t]                     v[t] ~ N(0, noise_cov[t])

    Each array except those of `initial` has a leading time axis if it varies. The arrays in the first
    equation may omit their last step, which leads beyond the data. A scalar is a 1×1 matrix.

    Args:
        initial: The distribution of `x[0]`, before its datum, of shape `(n,)`.
        transition: Shape `(n, n)`.
        process_cov: Shape `(n, n)`, positive semi-definite.
        response: Shape `(m, n)`.
        noise_cov: Shape `(m, m)`, positive definite. An infinite variance means not measured.
        control: Shape `(n, k)`. The default, None, adds `inputs` directly to the state.
        inputs: The known inputs, of shape `(k,)`. The default, None, is zero.
        offset: A known term of the data, of shape `(m,)`. The default, None, is zero.

    Raises:
        TypeError: If `initial` is not a `Normal` with numeric parameters, an array is complex, or `control`
            is given without `inputs`.
        ValueError: If the shapes or the labels of the arrays do not match.
    """

    initial: Normal
    transition: Float[Array, "*time state state"]
    process_cov: Float[Array, "*time state state"]
    response: Float[Array, "*time sensor state"]
    noise_cov: Float[Array, "*time sensor sensor"]
    control: Float[Array, "*time state input"] | None
    inputs: Float[Array, "*time input"] | None
    offset: Float[Array, "*time sensor"] | None
    conversion_errors: dict[str, Array] = eqx.field(repr=False)
    """In float32, the rounding error of each array that the mean depends on linearly, by name."""
    labels: dict[str, Labels] | None = eqx.field(repr=False)
    """The labels of the `"state"` and `"sensor"` axes, and of each labelled time axis by its array's name."""

    def __init__(
        self,
        initial: Normal,
        transition: Any,
        process_cov: Any,
        response: Any,
        noise_cov: Any,
        *,
        control: Any = None,
        inputs: Any = None,
        offset: Any = None,
    ) -> None:
        if not isinstance(initial, Normal):
            raise TypeError(
                f"initial must be a Normal, not {type(initial).__name__}. Pass Normal(mean, std)."
            )
        if isinstance(initial.mean, Hyperparameter) or isinstance(initial.std, Hyperparameter):
            raise TypeError(
                "The mean and std of initial must be numbers, not hyperparameters. "
                "To learn them, maximise the filter's .log_evidence."
            )
        if control is not None and inputs is None:
            raise TypeError("control is given but inputs is None. Pass inputs=, or omit control.")
        as_real_array("initial", jnp.zeros((), initial.domain.dtype))
        if len(initial.domain.shape) > 1:
            raise ValueError(f"initial must have shape (n,), not {initial.domain.shape}. Flatten the state.")
        self.initial, state_count = strip_labels(initial), initial.domain.size
        arguments = (transition, process_cov, control, inputs, response, noise_cov, offset)
        aligned, self.labels = _align_arguments(initial, dict(zip(_STEP_NDIMS, arguments, strict=True)))
        transition, process_cov, control, inputs, response, noise_cov, offset = aligned.values()
        del aligned["process_cov"], aligned["noise_cov"]
        state_context = f"a state of shape {(state_count,)}"
        self.transition = _convert_with_shape(
            "transition", transition, (state_count, state_count), state_context
        )
        self.process_cov = _convert_with_shape(
            "process_cov", process_cov, (state_count, state_count), state_context
        )

        response = as_real_array("response", response)
        sensor_count = response.shape[-2] if response.ndim > 1 else 1
        self.response = _convert_with_shape("response", response, (sensor_count, state_count), state_context)
        sensor_context = f"a response of shape {self.response.shape}"
        self.noise_cov = _convert_with_shape(
            "noise_cov", noise_cov, (sensor_count, sensor_count), sensor_context
        )
        self.offset = (
            None if offset is None else _convert_with_shape("offset", offset, (sensor_count,), sensor_context)
        )

        input_count, inputs_context = state_count, state_context
        if control is not None:
            control = as_real_array("control", control)
            input_count = control.shape[-1] if control.ndim > 1 else 1
            inputs_context = f"a control of shape {control.shape}"
        self.control = (
            None
            if control is None
            else _convert_with_shape("control", control, (state_count, input_count), state_context)
        )
        self.inputs = (
            None if inputs is None else _convert_with_shape("inputs", inputs, (input_count,), inputs_context)
        )
        converted = {name: getattr(self, name) for name in aligned}
        self.conversion_errors = compute_conversion_errors(aligned, converted)

    def with_sensor(self, response: Any, noise_cov: Any, *, offset: Any = None) -> "StateSpace":
        """Return the model with the additional data `d2[t] = response x[t] + offset + N(0, noise_cov)`.

        The new noise is independent of the existing noise. Each argument may have a leading time axis.

        Args:
            response: Shape `(m2, n)`.
            noise_cov: Shape `(m2, m2)`, positive definite.
            offset: Shape `(m2,)`. The default, None, is zero.

        Returns:
            A `StateSpace` with `m + m2` data at each step, of which the new sensor's are the last columns.

        Raises:
            TypeError: If an array is complex.
            ValueError: If a shape, a label or the length of a time axis does not match the model.
        """
        state_labels = (self.labels or {}).get("state")
        initial = eqx.tree_at(
            lambda normal: normal.labels, self.initial, state_labels, is_leaf=lambda x: x is None
        )
        added_model = StateSpace(
            initial, self.transition, self.process_cov, response, noise_cov, offset=offset
        )
        old_count, added_count = self.response.shape[-2], added_model.response.shape[-2]
        padded_noise_covs = [
            jnp.pad(part.noise_cov, [(0, 0)] * (part.noise_cov.ndim - 1) + [padding])
            for part, padding in [(self, (0, added_count)), (added_model, (old_count, 0))]
        ]
        offsets = [
            jnp.zeros(x.response.shape[-2]) if x.offset is None else x.offset for x in (self, added_model)
        ]
        combined = StateSpace(
            self.initial,
            self.transition,
            self.process_cov,
            _concatenate_sensors(self.response, added_model.response, step_ndim=2),
            _concatenate_sensors(*padded_noise_covs, step_ndim=2),
            control=self.control,
            inputs=self.inputs,
            offset=None
            if self.offset is None and offset is None
            else _concatenate_sensors(*offsets, step_ndim=1),
        )
        combined = eqx.tree_at(
            lambda m: m.labels, combined, _join_labels(self, added_model), is_leaf=lambda x: x is None
        )
        errors = combined.conversion_errors | self.conversion_errors
        for name in errors.keys() & {"response", "offset"}:
            parts = (
                x.conversion_errors.get(name, jnp.zeros(x.response.shape[-2])) for x in (self, added_model)
            )
            errors[name] = _concatenate_sensors(*parts, step_ndim=_STEP_NDIMS[name])
        return eqx.tree_at(lambda model: model.conversion_errors, combined, errors) if errors else combined

    def align_data(self, data: Any, name: str, has_time: bool = True, checks_times: bool = False) -> Any:
        """Reorder the sensors of labelled `data` to match the model.

        Args:
            data: Shape `(time, m)`, or `(m,)` if `has_time` is False.
            name: The argument's name, for error messages.
            has_time: Whether the first axis of `data` is time; True by default.
            checks_times: Whether `data` must start with the model's time labels; False by default.

        Returns:
            The reordered data, or `data` itself if it or the model has no labels.

        Raises:
            ValueError: If the labels do not match.
        """
        if not self.labels or (labels := get_labels(data, name)) is None or not labels.axes:
            return data
        for key, model_labels in self.labels.items():
            if key in _AXIS_ROLES and checks_times and (times := labels.axes[0].labels) is not None:
                common_length = min(len(times), len(model_labels.axes[0].labels))
                check_order(
                    *(
                        Labels(owner, (Axis(None, x[:common_length]),))
                        for owner, x in [(key, model_labels.axes[0].labels), (name, times)]
                    )
                )
        if len(labels.axes) <= has_time:
            return data
        return AxisRoles(self.labels).align(data, name, "sensor")

    def get_time_varying_arrays(self) -> dict[str, Array]:
        """Return the arrays that have a time axis, by field name."""
        arrays = {name: getattr(self, name) for name in _STEP_NDIMS}
        return {name: x for name, x in arrays.items() if x is not None and x.ndim > _STEP_NDIMS[name]}

    def check_length(self, shape: tuple[int, ...]) -> None:
        """Check that each time axis matches data of this `shape`, which is `(time, ...)`.

        Raises:
            ValueError: If a time axis has another length than `time`, or than `time - 1` for the dynamics.
        """
        for name, x in self.get_time_varying_arrays().items():
            if len(x) not in (shape[0], shape[0] - (name in _DYNAMICS_FIELDS)):
                raise ValueError(
                    f"Data of shape {shape} do not match the time axis of {name}, "
                    f"of shape {x.shape}. "
                    "Pad the data with NaN, or filter a part with start=kalman_start(model)."
                )

    def has_steps(self, steps: Int[Array, ""]) -> Bool[Array, ""]:
        """Return whether every time axis is long enough for this number of `steps`."""
        lengths = [len(x) + (name in _DYNAMICS_FIELDS) for name, x in self.get_time_varying_arrays().items()]
        return steps <= min(lengths) if lengths else jnp.asarray(True)

    def get_array(self, name: str, steps: Int[Array, " *time"]) -> Float[Array, "..."]:
        """Return the field `name` at `steps`. For the dynamics, that is the entry that leads into each step.

        Args:
            name: The name of an array field, such as `"transition"`.
            steps: Step indices, of shape `(time,)` or `()`. Indices out of range are clipped.

        Returns:
            The array with the leading shape of `steps`, or the unchanged array if it is constant in time.
        """
        x = getattr(self, name)
        if name not in self.get_time_varying_arrays():
            return x
        if not len(x):
            return jnp.zeros(x.shape[1:], x.dtype)
        return jnp.take(x, steps - (name in _DYNAMICS_FIELDS), axis=0, mode="clip")


def _align_arguments(
    initial: Normal, arguments: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Labels] | None]:
    """Return the arguments with their states, inputs and sensors in one order, and the labels to keep."""
    roles, retained_labels = AxisRoles(), {}
    if initial.labels and initial.labels.axes and (states := initial.labels.axes[0].labels) is not None:
        roles.labels["state"] = Labels(initial.labels.owner, (Axis(None, states),))
    aligned = dict(arguments)
    for name, x in arguments.items():
        if (labels := get_labels(x, name)) is None:
            continue
        axes = ("state",) if name == "inputs" and arguments["control"] is None else _AXIS_ROLES[name]
        # A series of numbers is a time axis, unless it has an entry for each of several states or sensors.
        control: Any = arguments["control"]
        sizes = {
            "state": (initial.domain.size,),
            "sensor": np.shape(arguments["response"])[-2:-1],
            "input": np.shape(control)[-1:],
        }
        is_series = len(labels.axes) == 1 and (len(axes) > 1 or sizes[axes[0]] in ((), (1,))) and len(x) > 1
        if (is_series or len(labels.axes) > len(axes)) and labels.axes[0].labels is not None:
            retained_labels[name] = labels.select_axes(0)
        aligned[name] = x if is_series else roles.align(x, name, *axes)
    retained_labels |= {role: labels for role, labels in roles.labels.items() if role != "input"}
    return aligned, retained_labels or None


def _join_labels(first: StateSpace, second: StateSpace) -> dict[str, Labels] | None:
    """Return the labels of the combined model. It has sensor labels only if both models have them."""
    labels, parts = (
        (second.labels or {}) | (first.labels or {}),
        [(x.labels or {}).get("sensor") for x in (first, second)],
    )
    labels.pop("sensor", None)
    if parts[0] and parts[1]:
        index = parts[0].axes[0].labels.append(parts[1].axes[0].labels)
        labels |= {"sensor": Labels("response", (Axis(None, index),))} if index.is_unique else {}
    return labels or None


def as_real_array(name: str, x: Any) -> Float[Array, "..."]:
    """Convert the argument `name` to an array, and raise `TypeError` if it is complex."""
    x = as_array(x, name)
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"{name} must be real, not {x.dtype}. Pass real and imaginary parts as separate entries."
        )
    return x


def _convert_with_shape(name: str, x: Any, shape: tuple[int, ...], context: str) -> Array:
    """Convert `x` to an array of `shape`, with an optional leading time axis. Errors cite `context`."""
    x = as_real_array(name, x)
    if set(shape) == {1} and x.ndim <= 1:
        return x.reshape(shape if x.size == 1 else (len(x), *shape))
    if shape not in (x.shape, x.shape[1:]):
        raise ValueError(
            f"For {context}, {name} must have shape {shape}, after a time axis if it varies, not {x.shape}."
        )
    return x


def _concatenate_sensors(a: Array, b: Array, step_ndim: int) -> Array:
    """Concatenate the rows of two sensors' arrays, either of which may have a time axis."""
    if a.ndim == b.ndim > step_ndim and len(a) != len(b):
        raise ValueError(
            f"Two sensors have different time axes, in shapes {a.shape} and {b.shape}. "
            "Pass arrays with the same number of steps."
        )
    time_shape = a.shape[:-step_ndim] or b.shape[:-step_ndim]
    return jnp.concatenate(
        [jnp.broadcast_to(x, time_shape + x.shape[-step_ndim:]) for x in (a, b)], axis=-step_ndim
    )
