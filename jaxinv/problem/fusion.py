"""Fuse Gaussian sensors that share a response, so that a series of updates keeps one shape."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxinv.core.arrays import is_traced, norm
from jaxinv.core.compilation import jit
from jaxinv.core.modules import replace_fields
from jaxinv.likelihoods.base import Sensor, Sensors
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.problem.problem import Problem


def fuse_first_sensor(problem: Problem) -> Problem:
    """Return a problem with the same posterior, whose first sensor is fused with any later one like it."""
    first, *others = problem.likelihood.parts
    for index, other in enumerate(others):
        if _can_fuse(first, other):
            others[index] = Sensor(_average_data(first.likelihood, other.likelihood), other.response)
            return dataclasses.replace(problem, likelihood=Sensors(tuple(others)))
    return problem


def _can_fuse(first: Sensor, second: Sensor) -> bool:
    a, b, responses = first.likelihood, second.likelihood, (first.response, second.response)
    if type(a) is not Gaussian or type(b) is not Gaussian or a.std is None or b.std is None:
        return False
    return (
        jax.typeof(a.data) == jax.typeof(b.data)
        and not is_traced(responses)
        and bool(eqx.tree_equal(*responses))
    )


@jit
def _average_data(*sensors: Gaussian) -> Gaussian:
    """Return the weighted mean of the data. Where either is invalid, so is the result."""
    scales = jnp.stack([sensor.noise.inverse_std for sensor in sensors])
    total = norm(scales, 0)
    is_measured, divisor = total != 0, jnp.where(total == 0, 1, total)
    values = jnp.stack([jnp.where(sensor.measured, sensor.data, 0) for sensor in sensors])
    mean = jnp.sum(jnp.nan_to_num(scales / divisor) ** 2 * values, 0)
    return replace_fields(sensors[0], data=jnp.where(is_measured, mean, jnp.nan), std=1 / divisor)
