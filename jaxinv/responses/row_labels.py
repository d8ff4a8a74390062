"""Alignment of a response's rows, one for each datum, with labelled data."""

from typing import Any

import equinox as eqx

from jaxinv.core.containers.labels import Axis, Labels, align_array, get_labels, strip_labels
from jaxinv.core.modules import get_fields
from jaxinv.responses.base import Response


def align_rows[T: Response](response: T, fields: tuple[str, ...], target: Labels | None) -> T:
    """Return `response` without its `labels`, with the rows of these `fields` in the order of `target`."""
    labels = get_fields(response)["labels"]
    response = strip_labels(response)
    if labels is None or target is None or not target.axes:
        return response
    row_labels = labels.select_axes(0)
    if row_labels.names and row_labels.names[0] in (target.names or ())[1:]:
        raise ValueError(
            f"The dimension {row_labels.names[0]!r} of {labels.owner} must be the first of {target.owner}, "
            f"whose dimensions are {target.names}. Transpose it."
        )
    target = Labels(target.owner, (Axis(None, target.axes[0].labels),), None, target.is_certain)
    arrays = [getattr(response, name) for name in fields]
    row_count = max(map(len, arrays))  # an array with one row is broadcast
    arrays = [align_array(x, row_labels, target) if len(x) == row_count else x for x in arrays]
    return eqx.tree_at(lambda module: [getattr(module, name) for name in fields], response, arrays)


def get_row_labels(name: str, vectors: Any) -> Labels | None:
    """Return the labels of the first axis of coordinates, which has one entry for each datum."""
    labels = get_labels(vectors, name)
    return labels.select_axes(0) if labels and labels.axes else None
