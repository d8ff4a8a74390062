"""Chi-squared tests of a variational posterior.

Under a correct model a posterior sample is distributed like the truth. So its latents and its quantile
residuals are standard normal, and their mean squares are the mean's `chi2` plus the samples' variance.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxinv.core.arrays import flatten
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.diagnostics.chi_squared import ChiSquared, Residuals, compute_p_value
from jaxinv.inference.variational.equations import Linearisation
from jaxinv.inference.variational.sample_posterior import Approximation
from jaxinv.inference.variational.state import draw_normals

MIN_VARIANCE = 2  # that of one degree of freedom


@jit
def compute_sample_residuals(inputs: tuple[Approximation, PRNGKeyArray]) -> tuple[Residuals, Faults]:
    """Return the tests of each sensor and of the prior. The key smooths discrete data."""
    (family, state), key = (inputs[0].family, inputs[0].state), inputs[1]
    system, pair_count = Linearisation.build(family, state).system, len(state.residuals) // 2

    def standardise_sample(index: Array) -> tuple[list[Array], Array]:
        theta = state.theta + state.theta_residuals[index]
        likelihood = family.build_problem(theta).likelihood
        predictions = likelihood.predict(family.compute_signal(theta, state.centre + state.residuals[index]))
        values = [
            sensor.likelihood.standardise_residuals(jax.random.fold_in(key, i), y)
            for i, (sensor, y) in enumerate(zip(likelihood.parts, predictions, strict=True))
        ]
        return values, jnp.sum(draw_normals(system, state.seed, index)[0] ** 2)

    samples, prior_squares = jax.lax.map(standardise_sample, jnp.arange(2 * pair_count))
    sensors = []
    for values, sensor, term in zip(
        samples, family.build_problem(state.theta).likelihood.parts, system.terms, strict=True
    ):
        data = getattr(sensor.likelihood, "data", term.innovation)
        count = term.noise.measured.sum() * data.size / term.innovation.size * (1 + jnp.iscomplexobj(values))
        scatter = _sum_variances(values)
        sensors.append(_test_mean(values, count - scatter, 2 * scatter / pair_count))
    # The draws' own squares, whose mean is the number of latents, cancel most of the sampling error.
    dof = prior_squares.mean() - _sum_variances(state.residuals)
    prior = _test_mean(state.centre + state.residuals, dof, 4 * jnp.abs(dof) / pair_count)
    return Residuals(tuple(sensors), prior), merge_faults()


def _sum_variances(samples: Array) -> Array:
    return jnp.sum(flatten(samples - samples.mean(0)) ** 2) / len(samples)


def _test_mean(samples: Array, dof: Array, sampling_variance: Array) -> ChiSquared:
    """`2 dof` bounds the variance of `chi2`, so the test is conservative."""
    values = samples.mean(0)
    chi2 = jnp.sum(flatten(values) ** 2)
    variance = jnp.maximum(2 * jnp.maximum(dof, 0) + sampling_variance, MIN_VARIANCE)
    p_value = compute_p_value(jnp.maximum(variance / 2 + chi2 - dof, 0), variance / 2, variance)
    return ChiSquared(values, chi2, jnp.maximum(dof, 0), jnp.where(chi2 > 0, p_value, 1))
