"""The closed-form posterior of `x = flatten(s / unit)` under a mixture of Gaussians."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import count_reals, flatten, matmul, safe_sqrt, unflatten
from jaxinv.linalg.dense import DenseFactor, build_matrix
from jaxinv.priors.base import Measurement, PosteriorMoments
from jaxinv.priors.conditioning import apply_gain, check_result_size, reduce_to_elements
from jaxinv.priors.distributions import Normal

if TYPE_CHECKING:
    from jaxinv.priors.mixture import Mixture

# The most components that are unrolled, so that XLA fuses them into one pass over the elements. A chosen
# limit on the size of the compiled program.
MAX_UNROLLED_COMPONENTS = 16
# The most combinations of components that are enumerated when a response couples independent elements. A
# chosen limit: time and memory are proportional to it.
MAX_COMBINATIONS = 2**14


def compute_mixture_posterior(
    prior: "Mixture", measurement: Measurement, unit: Float[Array, ""]
) -> PosteriorMoments:
    """Return the posterior moments. No matrix is formed if each datum depends on one element."""
    is_pointwise, size = measurement.is_pointwise(), math.prod(prior.shape)
    if not prior.independent:
        is_diagonal = is_pointwise and prior.stack.covs is None
        condition = _condition_joint_pointwise if is_diagonal else _condition_joint_dense
        return condition(prior, measurement, unit)
    if not is_pointwise and size * math.log(max(len(prior.weights), 2)) <= math.log(MAX_COMBINATIONS):
        return _condition_joint_dense(prior.expand_combinations(), measurement, unit)
    return _condition_independent(prior, measurement, unit)


class ComponentUpdate(NamedTuple):
    """The posterior of one component given one datum for each element.

    The marginal density of the datum is `prefactor * exp(exponent)`.
    """

    exponent: Float[Array, "*signal"]
    prefactor: Float[Array, "*signal"]
    mean: Inexact[Array, "*signal"]
    variance: Float[Array, "*signal"]

    @classmethod
    def compute(
        cls,
        datum: Inexact[Array, "*signal"],
        weight: Float[Array, "*signal"],
        mean: Inexact[Array, "*signal"],
        std: Float[Array, "*signal"],
    ) -> "ComponentUpdate":
        shrinkage, innovation = 1 / (1 + weight * std**2), datum - mean
        square = weight * shrinkage * (innovation * innovation.conj()).real
        density = (-square, shrinkage) if jnp.iscomplexobj(datum) else (-square / 2, jnp.sqrt(shrinkage))
        return cls(*density, mean + weight * std**2 * shrinkage * innovation, std**2 * shrinkage)


def _compute_log_weights(prior: "Mixture") -> Float[Array, " component"]:
    return jnp.where(prior.weights > 0, jnp.log(jnp.where(prior.weights > 0, prior.weights, 1)), -jnp.inf)


def _condition_independent(
    prior: "Mixture", measurement: Measurement, unit: Float[Array, ""]
) -> PosteriorMoments:
    datum, weight, log_constant, faults = reduce_to_elements(measurement, prior.signal_struct)
    log_mass, mean, std = _compute_element_moments(
        datum, weight, _compute_log_weights(prior), prior.means / unit, prior.stds / unit
    )
    return PosteriorMoments(log_constant + log_mass.sum(), flatten(mean), std, None, faults)


@jax.checkpoint
def _compute_element_moments(
    datum: Inexact[Array, "*signal"],
    weight: Float[Array, "*signal"],
    log_weights: Float[Array, " component"],
    means: Inexact[Array, "component ..."],
    stds: Float[Array, "component ..."],
) -> tuple[Array, ...]:
    """Return the log marginal density, the posterior mean and the posterior std of each element."""

    def reduce_components(
        combine: Callable[[Array, Array], Array], term: Callable[[ComponentUpdate], Array]
    ) -> Array:
        def evaluate_component(k: int | Array) -> Array:
            update = ComponentUpdate.compute(datum, weight, means[k], stds[k])
            return term(update._replace(exponent=update.exponent + log_weights[k]))

        if len(log_weights) <= MAX_UNROLLED_COMPONENTS:
            return functools.reduce(combine, map(evaluate_component, range(len(log_weights))))
        return jax.lax.fori_loop(
            1, len(log_weights), lambda k, total: combine(total, evaluate_component(k)), evaluate_component(0)
        )

    max_exponent = jax.lax.stop_gradient(reduce_components(jnp.maximum, lambda u: u.exponent))

    def sum_weighted(value: Callable[[ComponentUpdate], Array | float]) -> Array:
        return reduce_components(
            jnp.add, lambda u: u.prefactor * jnp.exp(u.exponent - max_exponent) * value(u)
        )

    mass = sum_weighted(lambda _: 1.0)
    mean = sum_weighted(lambda u: u.mean) / mass
    variance = sum_weighted(lambda u: u.variance + ((u.mean - mean) * (u.mean - mean).conj()).real) / mass
    return max_exponent + jnp.log(mass), mean, safe_sqrt(variance)


def _combine_components(
    prior: "Mixture", log_densities: Float[Array, " component"], means: Inexact[Array, "component ..."]
) -> tuple[Array, Array, Array, Array]:
    """Return `log p(d)`, the posterior weights, the mean, and a root of the covariance of the means."""
    logits = _compute_log_weights(prior) + log_densities
    probabilities, dominant_mean = jax.nn.softmax(logits), means[jnp.argmax(logits)]
    mean = dominant_mean + matmul(probabilities, means - dominant_mean)
    return jax.nn.logsumexp(logits), probabilities, mean, safe_sqrt(probabilities)[:, None] * (means - mean)


def _condition_joint_pointwise(
    prior: "Mixture", measurement: Measurement, unit: Float[Array, ""]
) -> PosteriorMoments:
    """Condition components with diagonal covariances on a pointwise measurement."""
    datum, weight, log_constant, faults = reduce_to_elements(measurement, prior.signal_struct)
    updates = ComponentUpdate.compute(datum, weight, prior.means / unit, prior.stds / unit)
    log_densities = jax.vmap(jnp.sum)(updates.exponent + jnp.log(updates.prefactor))
    log_marginal, probabilities, mean, rows = _combine_components(
        prior, log_densities, jax.vmap(flatten)(updates.mean)
    )
    std = safe_sqrt(jnp.tensordot(probabilities, updates.variance, 1, precision="highest"))
    return PosteriorMoments(log_constant + log_marginal, mean, std, rows, faults)


def _condition_joint_dense(
    prior: "Mixture", measurement: Measurement, unit: Float[Array, ""]
) -> PosteriorMoments:
    """Condition each component on any linear measurement, by dense factorisations."""
    signal, size = prior.signal_struct, count_reals(prior.signal_struct)
    data_size = measurement.whitened_data.size
    means = jax.vmap(lambda mean: flatten(jnp.broadcast_to(mean / unit, prior.shape)))(prior.means)
    residuals = measurement.whitened_data - jax.vmap(measurement.apply_jacobian)(means)
    stds, covs = prior.stack.stds, prior.stack.covs
    cov_parameters = covs if stds is None else stds
    if cov_parameters is None:
        log_marginal, _, mean, rows = _combine_components(prior, -jnp.sum(residuals**2, axis=1) / 2, means)
        return PosteriorMoments(log_marginal, mean, None, rows, {})
    remedy = "Use lmmse, or give every component std=0."
    check_result_size("This Mixture", remedy, (len(cov_parameters) * (size + data_size), size))
    response = build_matrix(measurement.apply_jacobian, size)

    def condition_group(
        cov_parameter: Array, residuals: Float[Array, "component data"]
    ) -> tuple[Array, Array, Array]:
        """Condition the components that share one `std` or `cov`, with one factorisation."""
        zero = jnp.zeros(signal.shape, signal.dtype)
        normal = Normal(zero, cov_parameter) if covs is None else Normal(zero, cov=cov_parameter)
        root = jax.jacfwd(lambda x: flatten(normal(unflatten(signal, x)) / unit))(jnp.zeros(size))
        factor = DenseFactor(matmul(response, root))
        squares = jnp.sum(DenseFactor(factor.matrix.T).multiply_by_root(residuals) ** 2, axis=1)
        return (
            -(squares + factor.log_determinant) / 2,
            matmul(apply_gain(factor, residuals), root.T),
            factor.multiply_by_root(root).T,
        )

    groups = residuals.reshape(len(cov_parameters), -1, data_size)
    log_densities, mean_updates, roots = jax.vmap(condition_group)(cov_parameters, groups)
    log_marginal, probabilities, mean, rows = _combine_components(
        prior, log_densities.ravel(), means + mean_updates.reshape(means.shape)
    )
    roots *= safe_sqrt(probabilities.reshape(len(cov_parameters), -1).sum(axis=1))[:, None, None]
    return PosteriorMoments(log_marginal, mean, None, jnp.concatenate([rows, roots.reshape(-1, size)]), {})
