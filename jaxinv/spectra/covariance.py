"""A spectrum given by a user's covariance function."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import as_array
from jaxinv.spaces.base import Space
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import CovarianceFunction
from jaxinv.spectra.covariance_transform import choose_lags
from jaxinv.spectra.functions import FunctionSpectrum
from jaxinv.spectra.lag_spectrum import LagSpectrum, compute_lag_offsets


class Covariance(FunctionSpectrum, LagSpectrum):
    """A spectrum given by any stationary covariance function: `cov(s(x), s(x + dx)) = fn(dx)`.

    The pixels are point values of the process, aliasing included. On a periodic grid the covariance is summed
    over the images and rescaled to `fn(0)`.

    Args:
        fn: A positive definite JAX function from offsets of shape `(..., ndim)`, in the grid's units, to
            covariances of shape `(...)`. Distributions that a `Partial` or a module holds are learnt.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: On evaluation, if `fn` returns the wrong shape.
        InferenceError: In an estimator or `sample`, if `fn` is not positive definite or the padding is too
            small.
    """

    def get_argument_shape(self, grid: Space) -> tuple[int, ...]:
        counts = [len(lags.values) for lags in choose_lags(grid)] if isinstance(grid, Grid) else [1]
        return *counts, len(grid.coordinate_axes)

    def compute_argument(self, grid: Space) -> Float[Array, "*offset ndim"]:
        return (
            compute_lag_offsets(grid) if isinstance(grid, Grid) else jnp.ones(self.get_argument_shape(grid))
        )

    def build_covariance(self, space: Space) -> CovarianceFunction:
        function = _UserFunction(self.fn, self.get_argument_shape(space), None, None)
        if not self.is_learnt:
            return function
        constant, zero = jax.lax.stop_gradient(function), jnp.zeros(function.shape[-1])
        slopes = jax.tree.leaves(eqx.filter_grad(lambda f: f(zero))(constant))
        is_singular = ~jnp.array([jnp.isfinite(x).all() for x in slopes], bool).all()
        jump = constant(zero) - constant(zero + _get_least_offset(zero))
        return _UserFunction(self.fn, function.shape, is_singular, jump)


class _UserFunction(eqx.Module):
    """Evaluates `fn`, which was traced at one `shape`, at offsets of any shape."""

    fn: Callable[[Array], Array]
    shape: tuple[int, ...] = eqx.field(static=True)
    is_singular: Bool[Array, ""] | None
    """Whether the derivative in the parameters is NaN at zero, as that of `norm(dx / length)` is."""
    jump: Float[Array, ""] | None
    """The value at zero, less that at the least offset, which then replaces zero."""

    def __call__(self, offsets: Float[Array, "*offset coordinate"]) -> Float[Array, "*offset"]:
        if self.is_singular is None or self.jump is None:
            return self._evaluate(offsets)
        is_moved = self.is_singular & (offsets == 0).all(-1)
        return (
            self._evaluate(offsets + is_moved[..., None] * _get_least_offset(offsets)) + is_moved * self.jump
        )

    def _evaluate(self, offsets: Array) -> Array:
        if offsets.shape != self.shape:
            flat = offsets.ravel()
            parts = jnp.pad(flat, (0, -len(flat) % math.prod(self.shape)), "edge").reshape(-1, *self.shape)
            return jax.vmap(self._evaluate)(parts).ravel()[: offsets[..., 0].size].reshape(offsets.shape[:-1])
        values = as_array(self.fn(offsets))
        if values.shape != offsets.shape[:-1]:
            raise ValueError(
                f"Covariance's function returned shape {values.shape} for offsets of shape {offsets.shape}. "
                "It must reduce the last axis, as jnp.linalg.norm(dx, axis=-1) does."
            )
        return values


def _get_least_offset(offsets: Array) -> float:
    """Return a negligible offset whose square does not underflow when it is divided by a length."""
    return float(jnp.finfo(offsets.dtype).tiny) ** 0.3
