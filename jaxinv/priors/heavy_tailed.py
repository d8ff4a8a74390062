"""Priors of arrays with heavier tails than a Gaussian's."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainccinv, gammaincinv, log_ndtr, ndtr
from jaxtyping import Array, Float

from jaxinv.core.arguments import convert_broadcast, rearrange_model
from jaxinv.core.arrays import as_array
from jaxinv.core.containers.labels import Labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.priors.base import DensityPrior, ElementDensity
from jaxinv.priors.distributions import Distribution
from jaxinv.priors.model import Model


class Laplace(Distribution, DensityPrior):
    """An array with the density `exp(-|s - mean| / scale) / (2 scale)`, which favours sparse deviations.

    Args:
        mean: The finite mean.
        scale: The positive scale; the standard deviation is `sqrt(2) scale`. The signal has the broadcast
            shape of `mean` and `scale`.
    """

    mean: Float[Array, "*#signal"]
    scale: Float[Array, "*#signal"]
    labels: Labels | None

    def __init__(self, mean: Any, scale: Any) -> None:
        (self.mean, self.scale), self.labels = convert_broadcast(
            {"Laplace's mean": mean, "Laplace's scale": scale}
        )

    def align_labels(self, target: Labels | None) -> Model:
        return rearrange_model(self, ("mean", "scale"), target)

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.broadcast_shapes(self.mean.shape, self.scale.shape), self.scale.dtype)

    def __call__(self, xi: Float[Array, "*signal"]) -> Float[Array, "*signal"]:
        xi = as_array(xi)
        sign = jnp.where(xi < 0, -1, 1)  # never zero, so that the derivative at zero is right
        return self.mean - sign * self.scale * (jnp.log(2) + log_ndtr(-sign * xi))

    def describe_density(self) -> ElementDensity:
        def log_prob(s: Array, mean: Array, scale: Array) -> Array:
            return -jnp.abs(s - mean) / scale

        return ElementDensity(log_prob, -jnp.inf, jnp.inf, self.mean, self.scale, (self.mean, self.scale))

    def faults(self) -> Faults:
        is_valid = jnp.isfinite(self.mean) & (self.scale > 0) & (self.scale < jnp.inf)
        return {
            Fault(Status.invalid_prior, "Laplace needs a finite mean and a positive scale."): ~is_valid.all()
        }


class InverseGamma(Distribution, DensityPrior):
    """A positive array with a density in proportion to `s**(-concentration - 1) exp(-scale / s)`.

    Its power-law tail suits point sources and variances. Its mode is `scale / (concentration + 1)`.

    Args:
        concentration: The positive shape parameter. The mean is finite if it is above one.
        scale: The positive scale. The signal has the broadcast shape of `concentration` and `scale`.
    """

    concentration: Float[Array, "*#signal"]
    scale: Float[Array, "*#signal"]
    labels: Labels | None

    def __init__(self, concentration: Any, scale: Any) -> None:
        (self.concentration, self.scale), self.labels = convert_broadcast(
            {"InverseGamma's concentration": concentration, "InverseGamma's scale": scale}
        )

    def align_labels(self, target: Labels | None) -> Model:
        return rearrange_model(self, ("concentration", "scale"), target)

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        shape = jnp.broadcast_shapes(self.concentration.shape, self.scale.shape)
        return jax.ShapeDtypeStruct(shape, self.scale.dtype)

    def __call__(self, xi: Float[Array, "*signal"]) -> Float[Array, "*signal"]:
        xi = as_array(xi)
        tail = ndtr(jnp.where(xi < 0, xi, -xi))  # the smaller tail keeps its precision
        quantiles = (invert(self.concentration, tail) for invert in (gammainccinv, gammaincinv))
        return self.scale / jnp.where(xi < 0, *quantiles)

    def describe_density(self) -> ElementDensity:
        def log_prob(s: Array, concentration: Array, scale: Array) -> Array:
            return -(concentration + 1) * jnp.log(s / scale) - scale / s

        mode = self.scale / (self.concentration + 1)
        width = mode / jnp.sqrt(self.concentration + 1)
        return ElementDensity(log_prob, 0, jnp.inf, mode, width, (self.concentration, self.scale))

    def faults(self) -> Faults:
        parameters = jnp.stack(jnp.broadcast_arrays(self.concentration, self.scale))
        return {
            Fault(
                Status.invalid_prior, "InverseGamma needs a positive, finite concentration and scale."
            ): ~jnp.all((parameters > 0) & (parameters < jnp.inf))
        }
