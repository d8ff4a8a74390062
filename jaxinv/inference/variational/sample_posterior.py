"""A posterior that is given by samples. Few samples alone would give its error bars only to `1 / sqrt(n)`.

Let `V` be the variance under the Fisher metric at the samples' centre, `a` the samples' variance, and `l`
that of the linearised samples from the same draws. The estimate is the ratio estimator `V a / l`. On a linear
model `a = l`, so it is `V` at any sample count; with many samples `l` tends to `V`, so it tends to `a`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, flatten, norm
from jaxinv.core.compilation import jit
from jaxinv.core.faults import merge_faults
from jaxinv.core.random import make_key
from jaxinv.inference.posterior import Posterior, compute_sample_variance
from jaxinv.inference.variational.state import VariationalState, draw_normals
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import MANY_SOLVES, VarianceEstimate
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.stages import compute_posterior_variance
from jaxinv.tracing.batching import map_solves

SUFFICIENT_SAMPLES = 512  # alone they give 4.4% rms, which is within 25% at the worst of a million pixels
SHRINKAGE = 0.5  # times V over the number of pairs is added to `a` and `l`, which may both be near zero


class Approximation(eqx.Module):
    """The variational distribution of the latents, from which the samples were made."""

    family: ProblemFamily
    state: VariationalState
    earlier: Problem | None
    """The data that the prior was conditioned on: see `problem.conditioning`."""
    is_geometric: bool = eqx.field(static=True)


class SamplePosterior(Posterior):
    """The result of `optimize_kl`: `mean` is that of the `samples`, and `latent` is their centre.

    `std` combines the samples with the Fisher metric. `summary` and `apply_cov` use the Fisher metric alone,
    with any learnt parameters fixed at their centre.
    """

    approximation: Approximation | None = None

    def _estimate_variance(self, draw_count: int | None) -> VarianceEstimate:
        return _estimate_sample_std(self, draw_count)


@jit(static_argnums=1)
def _estimate_sample_std(posterior: SamplePosterior, draw_count: int | None) -> VarianceEstimate:
    """Return the standard deviation of the signal, its relative error and the faults."""
    settings, seed, system = posterior.settings, posterior.seed, LinearSystem.from_problem(posterior.problem)
    assert seed is not None
    deviations = jax.tree.map(jnp.subtract, posterior.samples, posterior.mean)
    count, key = len(jax.tree.leaves(deviations)[0]), make_key(seed)
    if count >= SUFFICIENT_SAMPLES and draw_count is None:
        return compute_sample_variance(posterior)
    fisher, fisher_error, faults = compute_posterior_variance(posterior.problem, settings, key, draw_count)
    inverse, to_signal = invert_system(system, settings, MANY_SOLVES), system.linearise_signal()

    def linearise_sample(index: Array) -> PyTree:
        rhs = inverse.solver.make_rhs(system, *draw_normals(system, seed, index))
        x, report, *_ = inverse.solve(rhs, 1e-3)
        return to_signal(x), report

    halves, reports = map_solves(linearise_sample, jnp.arange(0, count, 2), system.latent.size)
    linear = jax.tree.map(lambda x: jnp.stack([x, -x], 1).reshape(count, *x.shape[1:]), halves)

    def combine_estimates(std: Array, actual: Array, linear: Array) -> Array:
        floor = (2 * SHRINKAGE) ** 0.5 * std
        numerator, denominator = (jnp.hypot(norm(x, axis=0), floor) for x in (actual, linear))
        return jnp.where(
            std > 0, std * (numerator / jnp.where(std > 0, denominator, 1)), numerator / count**0.5
        )

    def measure_nonlinearity(std: Array, actual: Array, linear: Array) -> Array:
        return norm(actual - linear, axis=0) / jnp.where(std > 0, std, 1) / count**0.5

    std = jax.tree.map(combine_estimates, fisher, deviations, linear)
    # Only the part of the samples that is not linear has a sampling error.
    nonlinearities = flatten(jax.tree.map(measure_nonlinearity, std, deviations, linear))
    sampling_error = jnp.minimum(norm(nonlinearities) / nonlinearities.size**0.5 * 2**0.5, 1) / count**0.5
    faults = merge_faults(faults, inverse.find_faults(reports, True))
    return VarianceEstimate(std, jnp.hypot(fisher_error, sampling_error), faults)
