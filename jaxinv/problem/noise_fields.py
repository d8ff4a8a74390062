"""Noise levels with too many latents to be hyperparameters, which variational inference joins to the signal.

The joint signal is `{"signal": s, "noise": {name: level}}`, where `name` is the level's attribute path.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.arrays import PyTree, count_reals
from jaxinv.core.faults import Faults
from jaxinv.core.hyperparameters import Hyperparameter
from jaxinv.fields.regrid import share_embeddings
from jaxinv.likelihoods.base import Likelihood, Sensor, Sensors
from jaxinv.likelihoods.variable_scale import VariableScale, get_scale_name
from jaxinv.priors.model import Model, ModelLike, as_model
from jaxinv.problem.hyperparameters import find_hyperparameters, shorten_name, substitute_hyperparameters
from jaxinv.problem.problem import align_prior
from jaxinv.responses.base import Chain, Response, chain

SIGNAL, NOISE = "signal", "noise"
MAX_NOISE_PARAMETERS = 32  # up to here a noise level is a hyperparameter, which takes a solve for each latent


class NoiseField(NamedTuple):
    """The prior of one sensor's noise level."""

    sensor_index: int
    model: Model


class SelectSignal(Response):
    """The user's signal within the joint one."""

    def __call__(self, signal: PyTree) -> PyTree:
        return signal[SIGNAL]


class StackScale(Response):
    """The signal of a `VariableScale`, from the joint one."""

    response: Chain
    name: str = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, signal: PyTree) -> Array:
        prediction = self.response(signal[SIGNAL])
        if prediction.shape != self.shape:
            raise ValueError(f"The data have shape {self.shape}, but the response gives {prediction.shape}.")
        return jnp.stack([prediction, jnp.broadcast_to(jnp.log(signal[NOISE][self.name]), self.shape)])

    def faults(self) -> Faults:
        return self.response.faults()

    def convert_closures(self, signal: PyTree) -> Response:
        return StackScale(self.response.convert_closures(signal[SIGNAL]), self.name, self.shape)


def find_noise_fields(likelihood: Likelihood) -> dict[str, NoiseField]:
    """Return each noise level that is a model of many latents, by its attribute path."""
    fields = {}
    for index, sensor in enumerate(likelihood.sensors):
        attribute = get_scale_name(sensor.likelihood)
        level = attribute and getattr(sensor.likelihood, attribute)
        if isinstance(level, Hyperparameter) and count_reals(level.prior.domain) > MAX_NOISE_PARAMETERS:
            name = shorten_name(f"likelihood.parts[{index}].likelihood.{attribute}", likelihood)
            fields[name] = NoiseField(index, level.prior)
    return fields


def find_field_parameters(fields: dict[str, NoiseField]) -> dict[str, Model]:
    """Return the distributions within the noise `fields`, such as `"likelihood.std.spectrum.length"`."""
    return {
        name + path.removeprefix("prior"): distribution
        for name, field in fields.items()
        for path, distribution in find_hyperparameters(field.model, Sensors(())).items()
    }


def join_noise_fields(
    prior: ModelLike, sensors: Sensors, fields: dict[str, NoiseField], values: dict[str, Array]
) -> tuple[Model, Sensors]:
    """Return the joint prior, with `values` for the parameters of the `fields`, and its sensors."""
    parts = [Sensor(sensor.likelihood, chain(SelectSignal(), sensor.response)) for sensor in sensors.parts]
    models = {}
    for name, (index, model) in fields.items():
        own = {"prior" + path.removeprefix(name): x for path, x in values.items() if path.startswith(name)}
        likelihood, response = sensors.parts[index].likelihood, sensors.parts[index].response
        model = as_model(substitute_hyperparameters(model, Sensors(()), own)[0])
        models[name] = model.align_labels(likelihood.get_data_labels())
        stack = StackScale(response, name, likelihood.data_shape or ())
        parts[index] = Sensor(VariableScale(likelihood), chain(stack))  # pyright: ignore
    return as_model({SIGNAL: align_prior(share_embeddings(prior), sensors), NOISE: models}), Sensors(
        tuple(parts)
    )


def has_noise_fields(likelihood: Sensors) -> bool:
    """Return whether `likelihood` takes a joint signal."""
    return any(isinstance(sensor.likelihood, VariableScale) for sensor in likelihood.parts)
