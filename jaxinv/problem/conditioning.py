"""A prior that is the posterior of earlier data. An update solves the joint problem of all the data."""

import dataclasses
from typing import NamedTuple

from jaxinv.core.containers.labels import Labels
from jaxinv.likelihoods.base import Likelihood, Sensors, as_sensors
from jaxinv.priors.model import Model, ModelLike
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain, chain


class ConditionedModel(Model):
    """The Gaussian posterior of `problem`."""

    problem: Problem
    labels: Labels | None
    """Of the signal, as the earlier data gave them. Later data must agree."""


class Expansion(NamedTuple):
    """A model for which `readout(s)` has the posterior that the user asked for."""

    prior: ModelLike
    likelihood: Sensors
    readout: Chain | None
    earlier: Problem | None
    """The first prior with the earlier data, whose sensors are the last of `likelihood`."""


def expand_earlier_data(prior: ModelLike, likelihood: Likelihood) -> Expansion:
    """Replace the posterior of a linear model, as a prior, by its own prior and its data."""
    sensors, (core, outer) = (
        as_sensors(likelihood),
        prior.split_maps() if isinstance(prior, Model) else (None, None),
    )
    if not isinstance(core, ConditionedModel) or core.problem.position is not None:
        return Expansion(prior, sensors, None, None)
    earlier = core.problem
    readout = chain(earlier.readout or chain(), outer or chain())
    sensors = sensors.amend(readout) if readout.steps else sensors
    return Expansion(
        earlier.prior,
        sensors
        + Sensors(tuple(dataclasses.replace(part, labels=core.labels) for part in earlier.likelihood.parts)),
        readout if readout.steps else None,
        Problem(earlier.prior, earlier.likelihood, None),
    )
