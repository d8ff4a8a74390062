"""Parameters of a model that are given as distributions, for an estimator to learn."""

import abc
from typing import Any

import equinox as eqx

from jaxinv.core.arrays import PyTree, as_array


class RandomVariable(eqx.Module):
    """What may be passed in place of a number. It lets responses accept priors without importing them."""

    @abc.abstractmethod
    def infer_value_shapes(self) -> PyTree:
        """Return the `jax.ShapeDtypeStruct` of a value."""


class Hyperparameter(eqx.Module):
    """A parameter that was given as the distribution `prior`, until an estimator substitutes a value."""

    prior: Any


def convert_parameter(value: Any, name: str = "A parameter") -> Any:
    """Return the argument `name` as an array or, if it is a distribution, as a `Hyperparameter`."""
    if isinstance(value, RandomVariable):
        return Hyperparameter(value)
    return value if isinstance(value, Hyperparameter) else as_array(value, name)


def get_parameter_struct(value: Any) -> Any:
    """Return an object with the `shape` and `dtype` that a converted parameter has, or has once learnt."""
    return value.prior.infer_value_shapes() if isinstance(value, Hyperparameter) else value
