"""Responses given by their matrix elements."""

import dataclasses
from typing import Any

from jax.typing import ArrayLike
from jaxtyping import Array, Inexact

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import PyTree, as_array, is_broadcastable, matmul
from jaxinv.core.containers.labels import (
    Labels,
    align_array,
    check_broadcast,
    check_order,
    get_labels,
    strip_labels,
)
from jaxinv.core.hyperparameters import convert_parameter
from jaxinv.responses.base import Response
from jaxinv.responses.row_labels import align_rows
from jaxinv.responses.sparse import Sparse, is_sparse


class Diagonal(Response):
    """Elementwise multiplication: `d = weights * s`, with the signal's shape.

    Args:
        weights: A real or complex array that broadcasts to the signal's shape, or a distribution to learn it.

    Raises:
        ValueError: In a call, if `weights` does not broadcast to the signal or their labels do not match.
    """

    weights: Inexact[Array, "*#grid"]
    labels: Labels | None

    def __init__(self, weights: ArrayLike) -> None:
        self.weights, self.labels = convert_parameter(weights, "weights"), get_labels(weights, "weights")

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        target = target and dataclasses.replace(target, unit=None)
        if self.labels is None:
            return self, target
        if target is None:
            return self, self.labels.mark_uncertain()
        is_paired = target.names or not self.labels.names or len(self.labels.axes) == len(target.axes)
        if target.is_certain and is_paired:
            return Diagonal(align_array(self.weights, self.labels, target)), target
        check_order(self.labels, target.mark_uncertain())
        return self, target

    def convert_closures(self, signal: PyTree) -> Response:
        check_broadcast(self.labels, len(getattr(signal, "shape", ())))
        return strip_labels(self)

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*grid"]:
        """Return `weights * signal`."""
        if self.labels and (labels := get_labels(signal, "signal")):
            return self.align_labels(labels)[0](as_array(signal, "signal"))
        signal = as_array(signal, "signal")
        check_broadcast(self.labels, signal.ndim)
        if not is_broadcastable(self.weights.shape, signal.shape):
            raise ValueError(
                f"Diagonal has weights of shape {self.weights.shape} but a signal of shape {signal.shape}. "
                "Pass weights that broadcast to the signal."
            )
        return self.weights * signal


class Matrix(Response):
    """Matrix multiplication: `d = a @ s.ravel()`, of shape `(data,)`.

    Args:
        a: A real or complex matrix of shape `(data, unknowns)`. It may be dense, or in any format of
            `scipy.sparse` or `jax.experimental.sparse`, and then stays sparse.

    Raises:
        ValueError: If `a` is not two-dimensional or, in a call, the signal's size is not `unknowns`.
    """

    a: Inexact[Array, "data unknown"] | Sparse
    labels: Labels | None

    def __init__(self, a: Any) -> None:
        self.labels = get_labels(a, "Matrix's a")
        a = a if is_sparse(a) else as_array(a, "Matrix's a")
        if len(a.shape) != 2:
            raise ValueError(f"Matrix's a must have shape (data, unknowns), got {a.shape}.")
        self.a = Sparse(a) if is_sparse(a) else a

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        # The result is unlabelled, so the column labels are only checked and never reorder the signal.
        return align_rows(self, ("a",), target), self.labels and self.labels.select_axes(1).mark_uncertain()

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, " data"]:
        """Return `a @ signal.ravel()`."""
        signal = convert_aligned(
            signal, "signal", self.labels and self.labels.select_axes(1).mark_uncertain()
        )
        if signal.size != self.a.shape[1]:
            raise ValueError(
                f"Matrix has shape {self.a.shape} but a signal of shape {signal.shape}: "
                f"it needs one column for each of the {signal.size} unknowns."
            )
        return self.a @ signal.ravel() if isinstance(self.a, Sparse) else matmul(self.a, signal.ravel())
