"""The posterior's mode, and the Gaussian about it."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxinv.core.arrays import PyTree, count_reals
from jaxinv.core.faults import raise_on_fault
from jaxinv.core.info import prefer_failure
from jaxinv.inference.posterior import GaussianPosterior
from jaxinv.inference.variational.optimize_kl import Variational, build_posterior, optimize_kl
from jaxinv.inference.wiener import wiener_filter
from jaxinv.likelihoods.base import Likelihood, Sensors, as_sensors
from jaxinv.priors.model import ModelLike, as_model
from jaxinv.problem.checks import check_sample_count, check_sample_memory
from jaxinv.problem.conditioning import expand_earlier_data
from jaxinv.problem.hyperparameters import find_hyperparameters, substitute_hyperparameters
from jaxinv.problem.noise_fields import SIGNAL, find_noise_fields
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import Method

# The samples that learn parameters. Their noise moves each by 0.3 posterior σ for 32, and by 0.1 for 256.
MIN_LEARNING_SAMPLES, MAX_LEARNING_SAMPLES, LEARNING_ENTRIES = 32, 256, 2**18


def laplace(
    prior: ModelLike,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    n_samples: int = 0,
    tol: float = 0.01,
    position: PyTree = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> GaussianPosterior:
    """Approximate the posterior by a Gaussian at the latent mode, with the Fisher metric as its precision.

        xi* = argmax log p(d | xi) - |xi|² / 2        D^-1 = 1 + J^T J at xi*

    Parameters that are distributions are fixed at the mode of their marginal posterior, which `optimize_kl`
    finds. The error bars and the samples of the signal then hold for those values.

    Args:
        prior: A `Model`, or a dict of them. Parameters given as distributions are learnt.
        likelihood: Any, with any differentiable responses.
        key: A random key. Samples need one.
        n_samples: An even number, 0 by default.
        tol: The error allowed in the mode, in posterior standard deviations; 0.01 by default.
        position: The latents from which Newton-CG starts, with the shapes of `prior.domain`. By default a
            small fixed random point.
        method: `"auto"` (the default), `"dense"`, `"cg"` or a `CG`.
        max_steps: The most outer steps; 200 by default.
        throw: If false, a failure sets `.info.status` and raises no error. True by default.

    Returns:
        A posterior whose `latent` is the mode and whose `mean` is the signal there. `parameters` has each
        learnt value or, with samples, `n_samples` draws of it.

    Raises:
        ValueError: If a shape or an option is invalid.
        InferenceError: If a value is invalid or the search does not converge.
    """
    check_sample_count(n_samples, key)
    options: dict[str, Any] = {"tol": tol, "method": method, "max_steps": max_steps, "throw": throw}
    if find_hyperparameters(prior, as_sensors(likelihood)):
        return _learn_parameters(prior, as_sensors(likelihood), key, n_samples, position, options)
    prior, likelihood, readout, _ = expand_earlier_data(prior, likelihood)
    problem = Problem.build(prior, likelihood, position)
    check_sample_memory(n_samples, count_reals(problem.prior.domain))
    model, sensors = problem.prior, problem.likelihood
    loop = Variational(model, sensors, n_samples=0, **options)
    found, faults = build_posterior(loop, loop.run(loop.init(jax.random.key(0), position)))
    mode, search = raise_on_fault(found.latent, faults, throw), found.convergence
    posterior = wiener_filter(
        model, sensors, key=key, n_samples=n_samples, tol=tol, position=mode, method=method, throw=throw
    )
    info = dataclasses.replace(
        prefer_failure(search, posterior.convergence), route_code=posterior.convergence.route_code
    )
    return dataclasses.replace(posterior, convergence=info).apply_readout(readout)


def _learn_parameters(
    prior: ModelLike,
    sensors: Sensors,
    key: Array | None,
    sample_count: int,
    position: PyTree,
    options: dict[str, Any],
) -> GaussianPosterior:
    has_fields = bool(find_noise_fields(sensors))
    affordable = LEARNING_ENTRIES // count_reals(as_model(prior).domain) // 2 * 2
    learnt = optimize_kl(
        prior,
        sensors,
        key=jax.random.key(0) if key is None else jax.random.fold_in(key, sample_count),
        n_samples=max(sample_count, MIN_LEARNING_SAMPLES, min(affordable, MAX_LEARNING_SAMPLES)),
        position=None if has_fields else position,
        **options,
    )
    centres, position = learnt.parameter_centres, learnt.latent[SIGNAL] if has_fields else learnt.latent
    model = substitute_hyperparameters(prior, sensors, centres)
    posterior = laplace(*model, key=key, n_samples=sample_count, position=position, **options)
    return dataclasses.replace(
        posterior,
        convergence=prefer_failure(posterior.convergence, learnt.convergence),
        parameters=jax.tree.map(lambda x: x[:sample_count], learnt.parameters) if sample_count else centres,
        parameter_centres=centres,
    )
