"""The dimension names, index labels and unit of a container, and the alignment of arrays by them."""

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxinv.core.containers.optional import is_instance, is_xarray

if TYPE_CHECKING:
    import pandas as pd

# The largest float32 rounding of a coordinate that still matches, as a fraction of the smallest step. It is a
# chosen margin below 0.5, at which the nearest label would be ambiguous.
MAX_COORDINATE_ROUNDING = 0.2
LABEL_MISMATCH_REMEDY = "Give both the same labels, or pass plain arrays in matching order with .to_numpy()."


class Axis(NamedTuple):
    """The name of an xarray dimension and its `pandas.Index`, each None if there is none."""

    name: Hashable | None = None
    labels: Any = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The labels of an array. It is a pytree without leaves, which `strip_labels` removes.

    Attributes:
        owner: The name of the argument that has these labels, for error messages.
        axes: The name and the index of each axis.
        unit: The name of the array's unit, if it has one.
        is_certain: False after a function that may have permuted the array. Such labels reorder nothing,
            but the same labels in another order are still an error.
    """

    owner: str
    axes: tuple[Axis, ...]
    unit: str | None = None
    is_certain: bool = True

    @property
    def names(self) -> tuple[Hashable, ...] | None:
        """The dimension names, if every axis has one."""
        names = tuple(axis.name for axis in self.axes)
        return None if None in names else names

    def select_axes(self, *indices: int) -> "Labels":
        """Return the labels of the axes at `indices`, with no unit."""
        return Labels(self.owner, tuple(self.axes[i] for i in indices), None, self.is_certain)

    def mark_uncertain(self, keep_unit: bool = False) -> "Labels":
        """Return these labels with `is_certain=False`, for a function that may permute the array."""
        return Labels(self.owner, self.axes, self.unit if keep_unit else None, False)

    def __hash__(self) -> int:
        return hash((self.names, self.unit))

    def __eq__(self, other: object) -> bool:
        def get_metadata(x: Labels) -> tuple[object, ...]:
            return x.owner, x.unit, x.is_certain, [(a.name, a.labels is None) for a in x.axes]

        if not isinstance(other, Labels) or get_metadata(self) != get_metadata(other):
            return False
        return all(
            a.labels is None or a.labels.equals(b.labels) for a, b in zip(self.axes, other.axes, strict=True)
        )

    def __repr__(self) -> str:
        return f"Labels(names={self.names}, unit={self.unit})"


def get_labels(x: Any, name: str) -> Labels | None:
    """Return the labels of the argument `name`, or None if it has none."""
    if is_xarray(x):
        indexes, unit = getattr(x, "indexes", {}), x.attrs.get("units")
        return Labels(name, tuple(Axis(dim, indexes.get(dim)) for dim in x.dims), unit and str(unit))
    if is_instance(x, "pandas", "Series", "DataFrame"):
        return Labels(name, tuple(Axis(None, index) for index in x.axes))
    if is_instance(x, "astropy.table", "Table") and x.colnames:
        import pandas as pd

        return Labels(name, (Axis(), Axis(None, pd.Index(x.colnames))))
    if isinstance(x, list | tuple) and x and (first := get_labels(x[0], name)):
        for item in x[1:]:
            check_order(get_labels(item, f"An item of {name}"), first)
        return Labels(name, (Axis(), *first.axes), first.unit)
    return None


def strip_labels[T](tree: T) -> T:
    """Return the pytree with None for each `Labels`, so that new labels do not cause a compilation."""

    def is_labels(node: object) -> bool:
        return isinstance(node, Labels)

    leaves, structure = jax.tree.flatten(tree, is_leaf=is_labels)
    if not any(map(is_labels, leaves)):
        return tree
    return structure.unflatten(None if is_labels(leaf) else leaf for leaf in leaves)


def align_array(array: Any, labels: Labels | None, target: Labels | None) -> Any:
    """Return `array`, which has these `labels`, arranged to broadcast against an array with `target`'s.

    Axes pair by name if both have names, and otherwise from the last, as in broadcasting.
    """
    if labels is None or target is None:
        return array
    if not target.is_certain:
        check_order(labels, target)
        return array
    target_axes, indexers = _pair_axes(labels, target)
    for axis, indexer in enumerate(indexers):
        array = array if indexer is None else array[(slice(None),) * axis + (indexer,)]
    if not (labels.names and target.names):
        return array
    missing = [i for i in range(len(target.axes)) if i not in target_axes]
    return array.reshape(*array.shape, *[1] * len(missing)).transpose(
        np.argsort([*target_axes, *missing]).tolist()
    )


def is_aligned(labels: Labels, target: Labels) -> bool:
    """Return whether an array with `labels` is in the order of `target`.

    Raises:
        ValueError: If both labels have `is_certain` and cannot be matched.
    """
    is_certain = labels.is_certain and target.is_certain
    try:
        target_axes, indexers = _pair_axes(labels, target)
    except ValueError:
        if is_certain:
            raise
        return True
    pairs = zip(indexers, labels.axes, strict=True)
    is_permuted = any(i is not None and (is_certain or len(i) == len(axis.labels)) for i, axis in pairs)
    trailing_axes = list(range(len(target.axes) - len(target_axes), len(target.axes)))
    return not is_permuted and target_axes == trailing_axes


def check_order(labels: Labels | None, target: Labels | None) -> None:
    """Raise `ValueError` unless an array with these `labels` is aligned with `target` as it is."""
    if labels and target and not is_aligned(labels, target):
        raise ValueError(
            f"The labels of {labels.owner} are not in the order of those of {target.owner}. "
            f"{LABEL_MISMATCH_REMEDY}"
        )


def check_unit(labels: Labels | None, target: Labels | None) -> None:
    """Raise `ValueError` if two arrays that are added or compared name different units."""
    if labels and target and labels.unit and target.unit and labels.unit != target.unit:
        raise ValueError(
            f"The unit of {labels.owner} is {labels.unit!r}, but that of {target.owner} is {target.unit!r}. "
            "Convert one of them, or pass its plain values if the units are equivalent."
        )


def check_broadcast(labels: Labels | None, ndim: int) -> None:
    """Raise `ValueError` if named dimensions would be broadcast by position, to `ndim` unnamed axes."""
    if labels and labels.names and len(labels.axes) < ndim:
        raise ValueError(
            f"{labels.owner} has the dimensions {labels.names}, but the {ndim} axes that it must broadcast "
            "to have no names. Use labelled data and a grid from from_xarray, or expand it with "
            ".broadcast_like(data)."
        )


def _pair_axes(labels: Labels, target: Labels) -> tuple[list[int], list[np.ndarray | None]]:
    """Return each axis's index in `target`, and the indexer that reorders it or None if it is in order."""
    if labels.names and target.names:
        if unknown_names := [name for name in labels.names if name not in target.names]:
            raise ValueError(
                f"The dimension {unknown_names[0]!r} of {labels.owner} does not match any of the dimensions "
                f"{target.names} of {target.owner}. {LABEL_MISMATCH_REMEDY}"
            )
        target_axes = [target.names.index(name) for name in labels.names]
    elif len(labels.axes) > len(target.axes):
        raise ValueError(
            f"{labels.owner} has {len(labels.axes)} axes, but {target.owner} has {len(target.axes)}, "
            "so its shape does not match. Remove the extra axes."
        )
    else:
        target_axes = list(range(len(target.axes) - len(labels.axes), len(target.axes)))
    indexers = []
    for axis, target_axis in zip(labels.axes, target_axes, strict=True):
        try:
            indexers.append(_find_indexer(axis.labels, target.axes[target_axis].labels))
        except KeyError as error:
            dimension_text = f" along {axis.name!r}" if axis.name else ""
            raise ValueError(
                f"The index of {labels.owner}{dimension_text} does not match that of {target.owner}: "
                f"{error.args[0]}. {LABEL_MISMATCH_REMEDY}"
            ) from None
    return target_axes, indexers


def _find_indexer(source: "pd.Index | None", target: "pd.Index | None") -> np.ndarray | None:
    if source is None or target is None or source.equals(target):
        return None
    kinds = {source.dtype.kind, target.dtype.kind}
    if (
        len(source) == len(target)
        and not kinds <= set("iuf")
        and any(map(_is_default_index, (source, target)))
    ):
        # A default row index is ignored when the other index holds names or dates.
        return None
    if not source.is_unique:
        raise KeyError("it has duplicate labels")
    indexer = source.get_indexer(target)
    if (indexer < 0).any() and "f" in kinds and kinds <= set("iuf") and len(source):
        ordered, order = source.astype(float).sort_values(return_indexer=True)
        rounding = 2 * np.finfo(np.float32).eps * np.abs(ordered).max()
        tolerance = min(rounding, MAX_COORDINATE_ROUNDING * np.diff(ordered).min(initial=np.inf))
        nearest = ordered.get_indexer(target.astype(float), "nearest", tolerance=tolerance)
        indexer = np.where(nearest < 0, -1, order[nearest])
    if (indexer < 0).any():
        raise KeyError(f"it lacks the label {target[indexer < 0].tolist()[0]!r}")
    return None if np.array_equal(indexer, np.arange(len(source))) else indexer


def _is_default_index(index: Any) -> bool:
    return is_instance(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)
