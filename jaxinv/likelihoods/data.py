"""Convert data, and arguments such as the noise level that must match their unit and labels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arguments import convert_covariance
from jaxinv.core.arrays import as_array, is_broadcastable, is_jax_value, transfer_to_device
from jaxinv.core.containers.labels import Axis, Labels, align_array, check_broadcast, check_unit, get_labels
from jaxinv.core.containers.units import read_noise
from jaxinv.core.containers.values import read_values
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter
from jaxinv.priors.model import Model

UNSEEN = -1.6375e30


class DataReader:
    """Converts `data` to an array and keeps their `labels` and `unit`, which results inherit."""

    def __init__(self, data: Any, name: str = "data") -> None:
        self.labels, self.unit = get_labels(data, name), None
        if is_jax_value(data):
            self.data = as_array(data)
            return
        values = read_values(data, name)
        self.data, self.unit = transfer_to_device(values.numbers), values.unit
        if self.unit is not None:
            labels = self.labels or Labels(name, (Axis(),) * self.data.ndim)
            self.labels = dataclasses.replace(labels, unit=str(self.unit))

    def read_parameter(self, argument: Any, name: str, has_unit: bool = True) -> Any:
        """Convert an argument that broadcasts to the data. Its masked entries mark the data as unmeasured."""
        if isinstance(argument, Model | Hyperparameter) or is_jax_value(argument):
            return convert_parameter(argument, name)
        values = read_noise(argument, name, self.unit if has_unit else None)
        labels = get_labels(argument, name)
        if has_unit and values.unit is None:
            check_unit(labels, self.labels)
        if self.labels is None or not self.labels.names:
            check_broadcast(labels, self.data.ndim)
        mask = np.broadcast_to(values.mask, values.numbers.shape)
        numbers, mask = (align_array(array, labels, self.labels) for array in (values.numbers, mask))
        if is_broadcastable(numbers.shape, self.data.shape):
            if np.any(values.mask):
                self.data = jnp.where(np.broadcast_to(mask, self.data.shape), jnp.nan, self.data)
            if labels and labels.names:
                numbers = np.broadcast_to(numbers, self.data.shape)
        return transfer_to_device(numbers)

    def read_covariance(self, argument: Any, name: str) -> jax.Array:
        """Convert a matrix over the flattened data."""
        if is_jax_value(argument):
            return as_array(argument)
        return transfer_to_device(
            convert_covariance(argument, name, self.labels, read_noise(argument, name, self.unit, 2).numbers)
        )


def find_present(data: Array) -> Array:
    """Return false where `data` is NaN, or is HEALPix's `UNSEEN` in either precision."""
    return abs(data - UNSEEN) > 1e-6 * abs(UNSEEN)
