"""Replace a prior by the Gaussian with the same mean and covariance."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import norm, reshape_along_axis, safe_sqrt
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.priors.density import Density
from jaxinv.priors.distributions import Distribution, LogNormal, Normal, Uniform
from jaxinv.priors.heavy_tailed import InverseGamma, Laplace
from jaxinv.priors.mixture import Mixture
from jaxinv.priors.model import JointModel, MappedModel, Model


class MomentMatchedModel(Distribution):
    """A Gaussian model that reports the faults of the prior whose moments it has."""

    normal: Normal
    directions: Inexact[Array, "rank ..."] | None
    """The factor `U` of an additional low-rank covariance `U^T conj(U)`, with one row for each latent."""
    prior_faults: Faults

    @property
    def domain(self) -> jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...]:
        if self.directions is None:
            return self.normal.domain
        return self.normal.domain, jax.ShapeDtypeStruct(self.directions.shape[:1], self.directions.real.dtype)

    def __call__(self, xi: Array) -> Inexact[Array, "*signal"]:
        if self.directions is None:
            return self.normal(xi)
        return self.normal(xi[0]) + jnp.tensordot(xi[1], self.directions, 1, precision="highest")

    def faults(self) -> Faults:
        return self.prior_faults


@functools.singledispatch
def match_moments(prior: Model) -> Model:
    """Return a linear model with the mean and covariance of `prior`. Unregistered types must be linear."""
    return prior


def _build_independent_normal(
    prior: Model, mean: Inexact[Array, "*signal"], std: Float[Array, "*#signal"], faults: Faults | None = None
) -> Model:
    normal = Normal(jnp.broadcast_to(mean, prior.domain.shape), std)
    return MomentMatchedModel(normal, None, merge_faults(prior.faults(), faults or {}))


@match_moments.register
def _(prior: MappedModel) -> Model:
    return MappedModel(match_moments(prior.inner), prior.outer)


@match_moments.register
def _(prior: JointModel) -> Model:
    return JointModel({name: match_moments(part) for name, part in prior.parts.items()})


@match_moments.register
def _(prior: LogNormal) -> Model:
    return _build_independent_normal(prior, prior.mean, prior.std)


@match_moments.register
def _(prior: Uniform) -> Model:
    return _build_independent_normal(
        prior, (prior.low + prior.high) / 2, (prior.high - prior.low) / math.sqrt(12)
    )


@match_moments.register
def _(prior: Laplace) -> Model:
    return _build_independent_normal(prior, prior.mean, math.sqrt(2) * prior.scale)


@match_moments.register
def _(prior: InverseGamma) -> Model:
    mean = prior.scale / (prior.concentration - 1)
    fault = Fault(Status.invalid_prior, "InverseGamma has no finite variance. Pass a concentration above 2.")
    faults = {fault: jnp.any(prior.concentration <= 2)}
    return _build_independent_normal(prior, mean, mean / jnp.sqrt(prior.concentration - 2), faults)


@match_moments.register
def _(prior: Density) -> Model:
    moments, faults = prior.compute_moments()
    return _build_independent_normal(prior, moments.mean, moments.std, faults)


@match_moments.register
def _(prior: Mixture) -> Model:
    probabilities = reshape_along_axis(prior.probabilities, 0, len(prior.shape) + 1)
    mean = jnp.broadcast_to(jnp.sum(probabilities * prior.means, axis=0), prior.shape)
    between = safe_sqrt(probabilities) * (prior.means - mean)
    within = norm(safe_sqrt(probabilities) * prior.stds, axis=0)
    if prior.independent:
        return MomentMatchedModel(
            Normal(mean, norm(jnp.insert(between, 0, within, 0), 0)), None, merge_faults(prior.faults())
        )
    covs = prior.stack.covs
    normal = (
        Normal(mean, within)
        if covs is None
        else Normal(mean, cov=(reshape_along_axis(probabilities, 0, 3) * covs).sum(0))
    )
    return MomentMatchedModel(normal, between, merge_faults(prior.faults()))
