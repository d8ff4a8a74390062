"""Block averaging, for detectors that are coarser than the signal."""

import operator
from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Array, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.containers.labels import Labels
from jaxinv.core.containers.values import as_numpy
from jaxinv.responses.base import Response


class Bin(Response):
    """Block averaging: `d[i] = mean(s[i * factor : (i + 1) * factor])` along each axis.

    The data have shape `signal.shape // factor`.

    Args:
        factor: The pixel count of a block along every axis, or one count per axis.

    Raises:
        ValueError: If `factor` is not a positive integer or, in a call, does not divide the signal's shape.
    """

    factor: int | tuple[int, ...] = eqx.field(static=True)

    def __init__(self, factor: int | Sequence[int]) -> None:
        values = as_numpy(factor, "factor")
        if values.ndim > 1 or not np.all(np.isfinite(values) & (values >= 1) & (values == values.round())):
            raise ValueError(f"factor must be a positive integer, or one per axis, got {factor}.")
        self.factor = tuple(map(int, values)) if values.ndim else int(values)

    def align_labels(self, target: Labels | None) -> tuple[Response, Labels | None]:
        return self, target and target.mark_uncertain(keep_unit=True)

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*data"]:
        """Return the block means of `signal`."""
        signal = as_array(signal, "signal")
        block_shape = self.factor if isinstance(self.factor, tuple) else (self.factor,) * signal.ndim
        if len(block_shape) != signal.ndim or any(map(operator.mod, signal.shape, block_shape)):
            raise ValueError(
                f"Bin has blocks of shape {block_shape}, which do not tile a signal of shape {signal.shape}. "
                "Pass a factor that divides each axis."
            )
        split_shape = [
            size
            for n, factor in zip(signal.shape, block_shape, strict=True)
            for size in (n // factor, factor)
        ]
        return signal.reshape(split_shape).mean(axis=tuple(range(1, len(split_shape), 2)))
