"""The base class of likelihoods, and their composition with responses and with each other."""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from jaxinv.core.arrays import PyTree, as_array, get_shape_tuples, safe_sqrt
from jaxinv.core.containers.labels import Labels, check_order, strip_labels
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.responses.base import Chain, apply_function, chain, convert_signal
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import ClosedFunction, convert_closure

# The floor of the default Fisher information, relative to its mean. A chosen margin that keeps the weight of
# a datum positive at an inflection point of `log_prob`.
MIN_RELATIVE_FISHER = 0.1


@runtime_checkable
class DataSampler(Protocol):
    """A likelihood that can simulate data, as every built-in one can."""

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> PyTree:
        """Draw data from `p(d | signal)`."""
        ...


class Likelihood(eqx.Module):
    """The density `p(d | s)` of the data given a signal.

    A subclass defines `log_prob(s)` for independent data with the noiseless values `s`. It should define
    `fisher` if the Fisher information is known, and `sample(key, s)` if it is used to simulate data.
    """

    @abc.abstractmethod
    def log_prob(self, signal: PyTree, /) -> Float[Array, ""]:
        """Evaluate the normalised log density `log p(d | signal)`.

        Args:
            signal: The noiseless data or, after `amend`, the input of the response.

        Returns:
            A scalar.

        Raises:
            ValueError: In a built-in likelihood, if the prediction does not have the data's shape.
            InferenceError: In a built-in likelihood, if the data or a parameter are invalid.
        """

    def amend(self, response: Callable[[PyTree], PyTree]) -> "Sensors":
        """Compose the likelihood with a response: `s -> p(d | response(s))`.

        Args:
            response: A JAX callable or `Response` that maps its input to the current signal.

        Returns:
            The likelihood of the input of `response`.

        Raises:
            TypeError: If `response` is not callable.
        """
        parts = []
        for sensor in self.sensors:
            steps, labels = chain(response).align_labels(sensor.labels)
            # Labels that do not apply to the response's input are stripped, or they would make a caller's
            # `jit` recompile.
            keeps_labels = labels and sensor.labels and labels.axes is sensor.labels.axes
            likelihood = sensor.likelihood if keeps_labels else strip_labels(sensor.likelihood)
            parts.append(Sensor(likelihood, chain(steps, sensor.response), labels))
        return Sensors(tuple(parts))

    def __add__(self, other: "Likelihood") -> "Sensors":
        """Return the joint likelihood `p(d_1 | s) p(d_2 | s)` of independent sensors."""
        return Sensors(self.sensors + other.sensors) if isinstance(other, Likelihood) else NotImplemented

    def __radd__(self, other: int) -> "Likelihood":
        return self if other == 0 else NotImplemented  # for the built-in sum

    @property
    def sensors(self) -> tuple["Sensor", ...]:
        """The likelihood and the response of each data set."""
        return (Sensor(self, chain(), self.get_data_labels()),)

    def get_data_labels(self) -> Labels | None:
        """Return the labels of the data, or None."""
        return None

    def fisher(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, "*data"]:
        """Compute the Fisher information `-E[∂² log p / ∂s²]` of each datum.

        The default is the absolute observed curvature of `log_prob`, with a floor of a tenth of its mean.

        Args:
            prediction: The noiseless data `s`.

        Returns:
            An array with the shape of `prediction`.
        """
        curvature = jax.jvp(jax.grad(self.log_prob), (prediction,), (jnp.ones_like(prediction),))[1]
        return jnp.maximum(jnp.abs(curvature), MIN_RELATIVE_FISHER * jnp.abs(curvature).mean())

    def approximate_gaussian(
        self, prediction: Inexact[Array, "*data"], /
    ) -> tuple[Noise, Inexact[Array, "*data"]]:
        """Return the noise and the residual of the Gaussian with the same Fisher information and gradient."""
        scale = safe_sqrt(self.fisher(prediction))
        divisor = jnp.where(scale > 0, scale, jnp.inf)
        return DiagonalNoise(scale), jax.grad(self.log_prob)(prediction) / divisor / divisor

    def energy(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, ""]:
        """Return `-log_prob(prediction)` up to a constant, without validating any value."""
        return -self.log_prob(prediction)

    def compute_normalisation(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, ""]:
        """Return `log_prob + energy`, which does not depend on the values of `prediction`."""
        return jnp.zeros(())

    def stabilise_variance(self, prediction: Inexact[Array, "*data"], /) -> Inexact[Array, "*data"] | None:
        """Return `f(prediction)` for the transform with `f' = sqrt(fisher)`, or None if it is unknown."""
        return None

    def compute_moments(self, prediction: Inexact[Array, "*data"], /) -> tuple[Array, Array]:
        """Return the mean and the variance of each datum, as `encode_data` gives it."""
        return prediction, self.approximate_gaussian(prediction)[0].inverse_std ** -2

    def encode_data(self, data: Array, prediction: Inexact[Array, "*data"], /) -> Array:
        """Return `data` as numbers whose differences have a meaning."""
        return data

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Inexact[Array, "*data"], /) -> Array:
        """Return residuals that are standard normal if `prediction` is true, and zero where unmeasured.

        Discrete data are smoothed by random numbers from `key`. The default is the score over the root of the
        Fisher information, which has those two moments and is normal only for Gaussian noise.
        """
        noise, residual = self.approximate_gaussian(prediction)
        return noise.whiten(residual)

    @property
    def data_shape(self) -> tuple[int, ...] | None:
        """The required shape of a prediction, or None if it is unknown."""
        return None

    @property
    def is_gaussian(self) -> bool:
        """Whether `approximate_gaussian` is exact."""
        return False

    def faults(self, prediction: Inexact[Array, "*data"], /) -> Faults:
        """Return a boolean scalar for each fault of the data, of a parameter or of `prediction`."""
        return {}

    def convert_closures(self, signal: PyTree, /) -> "Likelihood":
        """Return an equivalent likelihood for the shapes of `signal`, with all its arrays as leaves."""
        return ClosedLikelihood(convert_closure(self.log_prob, signal), convert_closure(self.fisher, signal))


class ClosedLikelihood(Likelihood):
    """Adapts a log density and a Fisher information, such as those that `convert_closures` extracts."""

    density: Callable[[PyTree], Array]
    information: Callable[[Array], Array]

    def log_prob(self, signal: PyTree, /) -> Float[Array, ""]:
        return jnp.sum(self.density(signal))

    def fisher(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, "*data"]:
        return jnp.broadcast_to(self.information(prediction), prediction.shape)

    def faults(self, prediction: Inexact[Array, "*data"], /) -> Faults:
        return find_function_faults(self.density, prediction)

    def convert_closures(self, signal: PyTree, /) -> Likelihood:
        return self if isinstance(self.density, ClosedFunction) else super().convert_closures(signal)


class Sensor(eqx.Module):
    """The likelihood of one data set, its response, and the labels of the response's input."""

    likelihood: Likelihood
    response: Chain
    labels: Labels | None = None

    def predict(self, signal: PyTree, name: str = "The") -> Array:
        """Return the noiseless data `response(signal)`. Error messages start with `name`."""
        prediction = self.response(signal)
        if isinstance(prediction, dict):
            raise ValueError(
                f"{name} response gives a dict. Amend the likelihood with a function that gives an array."
            )
        prediction, shape = as_array(prediction), self.likelihood.data_shape
        if shape is not None and prediction.shape != shape:
            raise ValueError(
                f"{name} data have shape {shape}, but the response gives shape {prediction.shape}."
            )
        return prediction

    def faults(self, signal: PyTree, prediction: Inexact[Array, "*data"]) -> Faults:
        """Return the faults of the response, of the data, and of the `prediction` for `signal`."""

        def predict_measured(response: Chain, signal: PyTree) -> Array:
            noise = self.likelihood.approximate_gaussian(prediction)[0]
            values = Sensor(self.likelihood, response).predict(signal)
            return noise.inverse_std * jnp.where(noise.measured, values, 0)

        function_faults = find_function_faults(self.response, signal, predict_measured)
        return merge_faults(self.response.faults(), function_faults, self.likelihood.faults(prediction))


class Sensors(Likelihood):
    """One or more independent sensors of one signal: the result of `amend` and `+`."""

    parts: tuple[Sensor, ...]

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        return self.parts

    @property
    def is_gaussian(self) -> bool:
        return all(sensor.likelihood.is_gaussian for sensor in self.parts)

    def __getattr__(self, name: str) -> Any:
        """Forward a single sensor's `response`, and its likelihood's attributes such as `data` and `std`."""
        if name.startswith("_") or name == "parts" or len(self.parts) != 1:
            raise AttributeError(f"Sensors has no attribute {name!r}. Each of several sensors is in .parts.")
        return self.parts[0].response if name == "response" else getattr(self.parts[0].likelihood, name)

    def predict(self, signal: PyTree) -> tuple[Array, ...]:
        """Return the noiseless data of each sensor."""
        return tuple(
            sensor.predict(signal, self.get_message_prefix(i)) for i, sensor in enumerate(self.parts)
        )

    def log_prob(self, signal: PyTree, /) -> Float[Array, ""]:
        pairs = zip(self.parts, self.predict(self._convert_signal(signal)), strict=True)
        return jnp.asarray(sum(sensor.likelihood.log_prob(y) for sensor, y in pairs))

    def energy(self, signal: PyTree, /) -> Float[Array, ""]:
        pairs = zip(self.parts, self.predict(signal), strict=True)
        return jnp.asarray(sum(sensor.likelihood.energy(y) for sensor, y in pairs))

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> PyTree:
        """Draw data from `p(d | signal)`.

        Args:
            key: A JAX random key.
            signal: The input of the responses.

        Returns:
            An array with the data's shape, or a tuple of them if there are several sensors.

        Raises:
            NotImplementedError: If a user-defined likelihood has no `sample` method.
        """
        keys = jax.random.split(key, len(self.parts)) if len(self.parts) > 1 else [key]
        triples = zip(self.parts, keys, self.predict(self._convert_signal(signal)), strict=True)
        data = tuple(_as_sampler(sensor.likelihood).sample(k, y) for sensor, k, y in triples)
        return data if len(data) != 1 else data[0]

    def faults(self, signal: PyTree, /) -> Faults:
        pairs = zip(self.parts, self.predict(signal), strict=True)
        return merge_faults(*(sensor.faults(signal, y) for sensor, y in pairs))

    def convert_closures(self, signal: PyTree, /) -> "Sensors":
        parts = []
        for i, sensor in enumerate(self.parts):
            try:
                response = sensor.response.convert_closures(signal)
                prediction = apply_function.eval_shape(response, signal) if response.steps else signal
            except (TypeError, ValueError) as error:
                shapes = get_shape_tuples(signal)
                hint = "\nJAX takes no big-endian array: convert one with .astype(float)."
                raise ValueError(
                    f"{self.get_message_prefix(i)} response fails on a signal of shape {shapes}: {error}"
                    + hint * ("numpy.ndarray'>" in str(error))
                ) from error
            parts.append(Sensor(sensor.likelihood.convert_closures(prediction), response))
        return Sensors(tuple(parts))

    def _convert_signal(self, signal: PyTree) -> PyTree:
        for first, second in itertools.combinations(self.parts, 2):
            check_order(second.labels, first.labels)
        return convert_signal(signal, "signal", self.get_signal_labels())

    def get_signal_labels(self) -> Labels | None:
        """Return the labels of the signal that the data and the responses imply, or None."""
        return max(filter(None, (s.labels for s in self.parts)), key=lambda x: x.is_certain, default=None)

    def get_message_prefix(self, index: int) -> str:
        """Return the prefix of error messages about sensor `index`."""
        return "The" if len(self.parts) == 1 else f"Sensor {index}'s"


def as_sensors(likelihood: Likelihood) -> Sensors:
    """Convert any likelihood to `Sensors`, which is the form that estimators use."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"`likelihood` must be a Likelihood, got {type(likelihood).__name__}. Wrap the data, as "
            "in Gaussian(data, std=...)."
        )
    return Sensors(likelihood.sensors)


def get_sensor_arrays(likelihood: Likelihood) -> tuple[Array, ...]:
    """Return the `.data` of each sensor."""
    return tuple(sensor.likelihood.data for sensor in likelihood.sensors)  # pyright: ignore


def replace_sensor_arrays(likelihood: Likelihood, data: Sequence[Array]) -> Sensors:
    """Return the sensors of `likelihood` with one array of `data` each."""
    return eqx.tree_at(get_sensor_arrays, as_sensors(likelihood), tuple(data))


def _as_sampler(likelihood: Likelihood) -> DataSampler:
    if not isinstance(likelihood, DataSampler):
        raise NotImplementedError(
            f"{type(likelihood).__name__} does not define sample(key, signal). Define it to simulate data."
        )
    return likelihood
