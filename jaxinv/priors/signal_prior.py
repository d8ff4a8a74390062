"""Priors that describe the signal itself, and have no generative map."""

import abc
import operator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxinv.core.memory import check_memory
from jaxinv.priors.base import Prior


class SignalPrior(Prior):
    """A prior of one real array, by its density or its denoiser. It has no latents."""

    shape: eqx.AbstractVar[tuple[int, ...]]

    def infer_value_shapes(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jax.dtypes.canonicalize_dtype(float))

    @abc.abstractmethod
    def convert_closures(self) -> "SignalPrior":
        """Return an equivalent prior whose leaves are exactly the arrays that it uses."""


def convert_shape(owner: str, shape: Any) -> tuple[int, ...]:
    """Return the argument `shape` of `owner`, which may be an integer or have a `shape`, as a tuple."""
    shape = shape.shape if isinstance(shape, eqx.Module) else shape  # pyright: ignore
    sizes = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{owner}'s shape must have a positive length along each axis, got {shape}.")
    check_memory(f"A {owner} of shape {sizes}", int(np.prod(sizes, dtype=object)), "Use a smaller shape.")
    return sizes
