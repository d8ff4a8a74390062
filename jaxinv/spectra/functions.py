"""Spectra that are defined by a user's function."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import as_array, safe_sqrt
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.hyperparameters import Hyperparameter, RandomVariable, convert_parameter
from jaxinv.core.modules import replace_fields
from jaxinv.core.status import Status
from jaxinv.responses.base import as_pytree
from jaxinv.spaces.embedding import embed_grid
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import Spectrum
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import convert_closure


class FunctionSpectrum(Spectrum):
    """A spectrum that is defined by a user's function `fn`.

    Distributions among the arguments of a `jax.tree_util.Partial`, or the fields of a module, are learnt.
    """

    fn: Callable[[Array], Array]
    is_learnt: bool = eqx.field(static=True, repr=False)
    """Whether `fn` held distributions when it was given."""

    def __init__(self, fn: Callable[[Array], Array]) -> None:
        if not callable(fn):
            raise TypeError(
                f"{type(self).__name__}'s fn must be callable, got {type(fn).__name__}. Pass a function."
            )
        self.fn = mark_distributions(fn)
        self.is_learnt = any(map(_is_distribution, jax.tree.leaves(self.fn, _is_distribution)))

    def get_argument_shape(self, grid: Grid) -> tuple[int, ...]:
        """Return the shape of the argument of `fn` on `grid`."""
        return tuple(len(axis.frequencies) for axis in embed_grid(grid))

    def convert_closures(self, grid: Grid) -> Spectrum:
        argument = jax.ShapeDtypeStruct(self.get_argument_shape(grid), jax.dtypes.canonicalize_dtype(float))
        return replace_fields(self, fn=convert_closure(self.fn, argument))

    def faults(self, grid: Grid) -> Faults:
        return find_function_faults(self.fn, self.compute_argument(grid))

    def compute_argument(self, grid: Grid) -> Float[Array, "*argument"]:
        """Return the argument of `fn` on `grid`."""
        return self.compute_wavenumbers(grid)

    def evaluate_function(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return `fn(k)` at every wavenumber, or raise `ValueError` if its shape or dtype is invalid."""
        k = self.compute_wavenumbers(grid)
        values = as_array(self.fn(k))
        if values.shape not in ((), k.shape) or jnp.iscomplexobj(values):
            raise ValueError(
                f"{type(self).__name__}'s function must return one real value for each k, "
                f"but returned {values.dtype} of shape {values.shape} for k of shape {k.shape}."
            )
        return jnp.broadcast_to(values, k.shape)


def mark_distributions(fn: Callable[..., Any]) -> Callable[..., Array]:
    """Return `fn` as a pytree in which each distribution is a `Hyperparameter`."""
    return jax.tree.map(
        lambda x: convert_parameter(x) if _is_distribution(x) else x, as_pytree(fn), is_leaf=_is_distribution
    )


def _is_distribution(node: object) -> bool:
    return isinstance(node, RandomVariable | Hyperparameter)


class Amplitude(FunctionSpectrum):
    """A spectrum in NIFTy's convention: `s = hartley(fn(k) * xi) / V`, with `V = prod(shape * spacing)`.

    The power spectral density is `fn(k)**2 / V`.

    Args:
        fn: A JAX function from an array of wavenumbers `k`, the norms of `fftfreq(n, spacing)` with no factor
            of 2π, to a real array of the same shape or a scalar. It must be finite at `k = 0`.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: On evaluation, if `fn` returns complex values or the wrong shape.
    """

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return `fn(k) * sqrt(grid.size) / V`."""
        return self.evaluate_function(grid) * (math.sqrt(grid.size) / grid.volume)


class PowerSpectrum(FunctionSpectrum):
    """A spectrum given by its power spectral density: `C(dx) = ∫ fn(|f|) exp(2πi f·dx) df`.

    The integral runs over the grid's frequencies, so the pixel variance is the integral of `fn`.

    Args:
        fn: A JAX function from an array of wavenumbers `k`, in cycles per unit length with no factor of 2π,
            to a non-negative array of the same shape or a scalar. It must be finite at `k = 0`.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: On evaluation, if `fn` returns complex values or the wrong shape.
        InferenceError: In an estimator or `sample`, if `fn` is negative or not finite.
    """

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return `sqrt(fn(k) / prod(grid.spacing))`."""
        return safe_sqrt(self.evaluate_function(grid)) * math.prod(grid.spacing) ** -0.5

    def faults(self, grid: Grid) -> Faults:
        message = "PowerSpectrum's function is negative at some k. Return a non-negative power."
        return merge_faults(
            super().faults(grid),
            {Fault(Status.invalid_prior, message): (self.evaluate_function(grid) < 0).any()},
        )
