"""A prior and a likelihood, validated and converted to a pytree of arrays."""

import dataclasses
import itertools

import equinox as eqx

from jaxinv.core.arrays import PyTree, count_reals, get_shape_tuples
from jaxinv.core.containers.labels import check_order, check_unit, strip_labels
from jaxinv.core.memory import check_memory
from jaxinv.fields.regrid import match_position
from jaxinv.likelihoods.base import Likelihood, Sensors, as_sensors
from jaxinv.priors.model import Model, as_model, infer_signal_shapes
from jaxinv.problem.hyperparameters import find_hyperparameters
from jaxinv.responses.base import Chain, convert_signal

MIN_WORKING_ARRAYS = 4  # of the latents' size, for the leanest solver; multigrid takes 24


class Problem(eqx.Module):
    """The user's prior and likelihood, and any point of linearisation, as a pytree of arrays."""

    prior: Model
    likelihood: Sensors
    position: PyTree | None
    readout: Chain | None = None
    """The function of `Posterior.map`, which the results apply to the signal and the likelihood does not."""

    @classmethod
    def build(
        cls, prior: Model | dict[str, Model], likelihood: Likelihood, position: PyTree = None
    ) -> "Problem":
        """Validate the types and shapes, align the labels, and convert the closures of any functions."""
        likelihood = as_sensors(likelihood)
        if names := list(find_hyperparameters(prior, likelihood)):
            raise ValueError(
                f"These parameters are distributions: {names}. "
                "Learn them with fit or optimize_kl, or give numbers."
            )
        model = strip_labels(align_prior(match_position(prior, position), likelihood).convert_closures())
        if position is not None:
            position = convert_signal(position, "position")
            if get_shape_tuples(position) != get_shape_tuples(model.domain):
                raise ValueError(
                    f"position has shape {get_shape_tuples(position)}, but the prior's latents have shape "
                    f"{get_shape_tuples(model.domain)}. "
                    "Give a latent point, such as an earlier posterior.latent."
                )
        check_memory(
            f"A prior with latents of shape {get_shape_tuples(model.domain)}",
            MIN_WORKING_ARRAYS * count_reals(model.domain),
            "Use a coarser grid, or divide it among more devices.",
        )
        return cls(model, strip_labels(likelihood.convert_closures(infer_signal_shapes(model))), position)


def align_prior(prior: Model | dict[str, Model], likelihood: Likelihood) -> Model:
    """Return the prior in the order of the data's labels. Sensors must agree in labels and unit."""
    model, sensor_labels = as_model(prior), [sensor.labels for sensor in as_sensors(likelihood).parts]
    for (i, first), (j, second) in itertools.combinations(enumerate(sensor_labels), 2):
        if first and second:
            first = dataclasses.replace(first, owner=f"sensor {i}'s {first.owner}")
            second = dataclasses.replace(second, owner=f"sensor {j}'s {second.owner}")
            check_order(second, first)
            check_unit(second, first)
    for labels in filter(None, sensor_labels):
        model = model.align_labels(labels)
    return model
