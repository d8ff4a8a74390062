"""The posterior as a function of the latents, for samplers from other libraries."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, count_reals
from jaxinv.core.compilation import jit
from jaxinv.core.faults import propagate_failure, raise_on_fault
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import ModelLike
from jaxinv.problem.family import ProblemFamily

_compute_energy, _compute_signal, _find_faults = map(
    jit, (ProblemFamily.compute_energy, ProblemFamily.compute_signal, ProblemFamily.find_faults)
)


class LogDensity(NamedTuple):
    """JAX functions of one vector: the latents of any learnt parameters, then those of the signal.

    Attributes:
        log_prob: `log p(xi | d)` up to a constant; `-inf` where the model is not finite.
        start: A vector of zeros, the prior's centre.
        signal: Maps the vector to the signal.
        parameters: Maps the vector to the parameters that were given as distributions, by attribute path.
    """

    log_prob: Callable[[Array], Array]
    start: Array
    signal: Callable[[Array], PyTree]
    parameters: Callable[[Array], dict[str, Array]]


def log_density(prior: ModelLike, likelihood: Likelihood) -> LogDensity:
    """Return the posterior's log density `log p(d | xi) - |xi|² / 2`, for an MCMC library.

    Args:
        prior: A `Model`, or a dict of them. Parameters given as distributions become part of `xi`.
        likelihood: Any, with any differentiable responses.

    Returns:
        A `LogDensity`, whose functions take a flat real vector `xi`.

    Raises:
        InferenceError: If a value is invalid, or the model is not finite at the prior's centre.
    """
    family = ProblemFamily.build(prior, likelihood).prepare()
    start = jnp.zeros(family.parameter_count + count_reals(family.domain))

    def split_latents(xi: Array) -> list[Array]:
        return jnp.split(xi, [family.parameter_count])

    token = raise_on_fault(jnp.zeros(()), _find_faults(family, *split_latents(start)))

    def log_prob(xi: Array) -> Array:
        energy = _compute_energy(family, *split_latents(xi))
        return propagate_failure(jnp.where(jnp.isnan(energy), -jnp.inf, -energy), token)

    return LogDensity(
        log_prob,
        propagate_failure(start, token),
        lambda xi: _compute_signal(family, *split_latents(xi)),
        lambda xi: family.compute_parameters(split_latents(xi)[0]),
    )
