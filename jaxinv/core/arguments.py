"""Convert the arguments of a constructor to arrays, aligned with each other by their labels."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxinv.core.arrays import as_array
from jaxinv.core.containers.labels import (
    Axis,
    Labels,
    align_array,
    check_broadcast,
    check_order,
    check_unit,
    get_labels,
    is_aligned,
)
from jaxinv.core.containers.values import as_numpy
from jaxinv.core.modules import get_fields

type Converter = Callable[[Any, str], Any]


def convert_aligned(x: Any, name: str, target: Labels | None) -> Any:
    """Return the argument `name` as an array in the order of `target`."""
    return align_array(as_array(x, name), get_labels(x, name), target)


def convert_broadcast(
    arguments: dict[str, Any], convert: Converter = as_array
) -> tuple[list[Any], Labels | None]:
    """Convert arguments that broadcast together. Return them, and the labels of the one with most axes."""
    arrays = [convert(x, name) for name, x in arguments.items()]
    labels = [get_labels(x, name) for name, x in arguments.items()]
    reference = max(filter(None, labels), key=lambda x: len(x.axes), default=None)
    if reference is None:
        return arrays, None
    ndim = max(getattr(x, "ndim", 0) for x in arrays)
    check_broadcast(reference, ndim)
    arrays = [align_array(x, own_labels, reference) for x, own_labels in zip(arrays, labels, strict=True)]
    return arrays, dataclasses.replace(
        reference, axes=(Axis(),) * (ndim - len(reference.axes)) + reference.axes
    )


def convert_covariance(x: Any, name: str, target: Labels | None, array: Any) -> Any:
    """Arrange both axes of `array`, the converted matrix `x`, like the flattened array that has `target`."""
    if (labels := get_labels(x, name)) is None or len(labels.axes) != 2:
        return array
    if target is not None and len(target.axes) > 1 and any(axis.labels is not None for axis in labels.axes):
        raise ValueError(
            f"The labels of {name} cannot be matched with the several axes of {target.owner}. "
            "Pass a plain matrix over the flattened array."
        )
    reference = target if target and target.axes and target.axes[0].labels is not None else labels
    return align_array(array, labels, Labels(reference.owner, (Axis(None, reference.axes[0].labels),) * 2))


def rearrange_model[T: eqx.Module](model: T, fields: tuple[str, ...], target: Labels | None) -> T:
    """Return `model` with these elementwise `fields`, and its `labels`, in the order of `target`."""
    labels: Labels | None = get_fields(model)["labels"]
    check_unit(labels, target)
    if labels is None or target is None or is_aligned(labels, target):
        return model
    arrays = {name: x for name in fields if (x := getattr(model, name)) is not None}
    if not all(isinstance(x, jax.Array) for x in arrays.values()) or not target.is_certain:
        check_order(labels, target)
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    aligned = {
        name: align_array(jnp.broadcast_to(x, shape), labels, target) for name, x in arrays.items() if x.ndim
    }
    if any(x.size != jnp.broadcast_to(0, shape).size for x in aligned.values()):
        raise ValueError(
            f"{labels.owner} has labels that {target.owner} lacks. Reindex the data to them, with NaN where "
            "nothing was measured."
        )
    replacements = aligned | {"labels": dataclasses.replace(labels, axes=target.axes)}
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in replacements], model, list(replacements.values())
    )


class AxisRoles:
    """An aligner for axes with roles, such as "state". The first labels of a role set its order."""

    def __init__(self, labels: dict[str, Labels] | None = None) -> None:
        self.labels = dict(labels or {})

    def align(self, x: Any, name: str, *roles: str) -> Any:
        """Return `x` with its trailing axes reordered to match these `roles`, or unchanged if unlabelled."""
        labels = get_labels(x, name)
        if labels is None or len(labels.axes) < len(roles):
            return x
        array, first_axis = as_numpy(x, name), len(labels.axes) - len(roles)
        for axis, role in enumerate(roles, first_axis):
            if (index := labels.axes[axis].labels) is not None:
                own_labels = Labels(name, (Axis(None, index),))
                target = self.labels.setdefault(role, own_labels)
                array = np.moveaxis(align_array(np.moveaxis(array, axis, 0), own_labels, target), 0, axis)
        return array
