"""Cross-validation by variational inference, for models that are not linear and Gaussian."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import allow_promotion, jit
from jaxinv.core.containers.labels import strip_labels
from jaxinv.diagnostics.scores import Validation, split_parts, summarise_errors
from jaxinv.diagnostics.subject import Subject, mark_invalid
from jaxinv.inference.variational.optimize_kl import optimize_kl
from jaxinv.likelihoods.base import get_sensor_arrays, replace_sensor_arrays
from jaxinv.likelihoods.data import find_present
from jaxinv.problem.hyperparameters import substitute_hyperparameters


@allow_promotion()
def validate_by_samples(
    subject: Subject, masks: list[Bool[Array, "fold ..."]], key: PRNGKeyArray, sample_count: int
) -> tuple[Validation, ...]:
    """Run `optimize_kl` without each fold, and score its predictive distribution of that fold."""
    sensors, data = subject.sensors, get_sensor_arrays(subject.sensors)
    totals: list[Any] = [None] * len(masks)
    has_failed = jnp.asarray(False)
    for index in range(len(masks[0])):
        fit_key, draw_key = jax.random.split(jax.random.fold_in(key, index))
        training = [jnp.where(mask[index], jnp.nan, d) for mask, d in zip(masks, data, strict=True)]
        # The start does not depend on the held-out data.
        posterior = optimize_kl(
            subject.prior,
            replace_sensor_arrays(sensors, training),
            key=fit_key,
            n_samples=sample_count,
            **subject.options,
        )
        has_failed |= ~posterior.convergence.converged
        parts = _predict_data(subject, posterior.samples, posterior.parameters, draw_key)
        totals = [
            part
            if total is None
            else jax.tree.map(
                lambda new, old, m=mask[index]: jnp.where(_append_axes(m, new), new, old), part, total
            )
            for part, total, mask in zip(parts, totals, masks, strict=True)
        ]
    results = []
    for (error, std, crps, quantile, is_measured), mask in zip(totals, masks, strict=True):
        is_scored = _append_axes(mask.any(0), error) & is_measured
        results.append(summarise_errors(error, std, is_scored, crps, jnp.abs(quantile - 0.5) < 0.475))
    return mark_invalid(tuple(results), has_failed)


def _append_axes(mask: Array, values: Array) -> Array:
    """Return `mask` with an axis for any classes of `values`, or for their real and imaginary parts."""
    return mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))


def _predict_data(
    subject: Subject, samples: PyTree, parameters: dict[str, Array], key: PRNGKeyArray
) -> list[tuple[Array, ...]]:
    """Return `_score_draws` for all the data of each sensor."""

    def simulate(sample: tuple[PyTree, dict[str, Array], Array]) -> list[tuple[Array, ...]]:
        signal, values, key = sample
        sensors: Any = substitute_hyperparameters({}, subject.sensors, values)[1]
        parts = []
        for index, (sensor, y) in enumerate(zip(sensors.parts, sensors.predict(signal), strict=True)):
            likelihood = strip_labels(sensor.likelihood)
            draw = likelihood.sample(jax.random.fold_in(key, index), y)
            encoded = (likelihood.encode_data(x, y) for x in (likelihood.data, draw))
            parts.append((*encoded, *likelihood.compute_moments(y)))
        return parts

    draw_key, rank_key = jax.random.split(key)
    keys = jax.random.split(draw_key, len(jax.tree.leaves(samples)[0]))
    return [_score_draws(rank_key, *part) for part in jax.lax.map(simulate, (samples, parameters, keys))]


@jit
def _score_draws(
    key: PRNGKeyArray, data: Array, draws: Array, means: Array, variances: Array
) -> tuple[Array, ...]:
    """Return each datum's error, its std, its CRPS, its rank in `draws`, and whether it is measured."""
    data, count = data[0], len(draws)
    error, std = data - means.mean(0), jnp.sqrt(means.var(0) + variances.mean(0))
    is_measured = find_present(data) & ~jnp.isnan(draws[0])
    data, draws = split_parts(data), split_parts(draws)
    # Samples that are two apart are independent.
    crps = jnp.mean(jnp.abs(draws - data) - jnp.abs(draws - jnp.roll(draws, 2, 0)) / 2, 0)
    ties = 1 + jnp.sum(draws == data, 0)
    quantile = (jnp.sum(draws < data, 0) + ties * jax.random.uniform(key, ties.shape)) / (count + 1)
    return error, std, crps, quantile, is_measured
