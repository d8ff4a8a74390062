"""Simulation-based calibration: the rank of the true signal among posterior samples must be uniform."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxinv.core.arrays import PyTree, flatten, norm
from jaxinv.core.compilation import jit
from jaxinv.core.memory import check_memory
from jaxinv.inference.posterior import Posterior
from jaxinv.inference.sampling.estimator import sample_posterior
from jaxinv.inference.wiener import wiener_filter
from jaxinv.likelihoods.base import Likelihood, as_sensors, replace_sensor_arrays
from jaxinv.priors.model import ModelLike
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.problem.problem import align_prior
from jaxinv.tracing.closure import convert_closure

# The least expected count of each rank: the conventional condition for Pearson's χ² approximation.
MIN_EXPECTED_COUNT = 5


class Calibration(eqx.Module):
    """The rank of the true signal among the posterior samples, for each statistic.

    Attributes:
        counts: The number of simulations with each rank, of shape `(n_draws + 1,)`. A calibrated
            posterior gives uniform counts.
        p_values: The p-value of Pearson's χ² test for uniform `counts`.
    """

    counts: dict[str, Int[Array, " rank"]]

    p_values: dict[str, Float[Array, ""]]

    @property
    def p_value(self) -> Float[Array, ""]:
        """The Bonferroni-corrected p-value: the minimum of `p_values` times their number, at most one."""
        values = jnp.stack(list(self.p_values.values()))
        return jnp.minimum(len(values) * values.min(0), 1)


def calibrate(
    prior: ModelLike | SignalPrior,
    likelihood: Likelihood,
    *,
    key: PRNGKeyArray,
    truth: tuple[ModelLike | SignalPrior, Likelihood] | None = None,
    statistics: dict[str, Callable[[PyTree], Float[Array, ""]]] | None = None,
    estimator: Callable[..., Posterior] | None = None,
    n_simulations: int = 100,
    n_draws: int = 7,
) -> Calibration:
    """Simulate signals and data, infer each signal, and rank it among its posterior samples.

    For a statistic `f`, the rank is `#{i: f(s_i) < f(s)}`, which is uniform if the samples `s_i` follow
    the posterior. Only the mask of the measured data is used, not their values. So this tests the
    estimator or, with `truth`, the model's uncertainties under misspecification.

    Args:
        prior: A `Model`, a dict of them, or a `SparsityPrior` or `DenoiserPrior` that has samples.
        likelihood: A likelihood whose sensors each have `.data` and `.sample`.
        key: A JAX random key for the simulations.
        truth: The prior and the likelihood to simulate from. By default `prior` and `likelihood`.
        statistics: Scalar functions of the signal, by name. By default its mean, its norm (`"size"`) and
            the norm of its differences (`"roughness"`). The `"misfit"` to the data is always included.
        estimator: Called as `estimator(prior, likelihood, key=, n_samples=)`. By default `wiener_filter`, or
            `sample_posterior` for a prior with no generative map. Bind its other options with
            `functools.partial`.
        n_simulations: The number of simulations, at least `5 * (n_draws + 1)`; 100 by default.
        n_draws: The number of independent samples of each posterior; 7 by default.

    Returns:
        A `Calibration`.

    Raises:
        ValueError: If `n_draws` or `n_simulations` is too small, or the simulations exceed the memory.
        NotImplementedError: If a likelihood has no `sample` method.
    """
    if n_draws < 1 or n_simulations < MIN_EXPECTED_COUNT * (n_draws + 1):
        raise ValueError(
            f"calibrate needs n_draws >= 1 and n_simulations >= {MIN_EXPECTED_COUNT} * (n_draws + "
            f"1), got n_draws={n_draws} and n_simulations={n_simulations}."
        )
    check_memory(f"n_simulations={n_simulations}", 8 * n_simulations, "Reduce n_simulations.")
    true_prior, true_likelihood = truth or (prior, likelihood)
    estimate = estimator or (sample_posterior if isinstance(prior, SignalPrior) else wiener_filter)
    functions = _DEFAULT_STATISTICS if statistics is None else statistics

    def simulate_ranks(key: PRNGKeyArray) -> dict[str, Array]:
        signal_key, data_key, estimator_key, tie_key = jax.random.split(key, 4)
        model = (
            true_prior if isinstance(true_prior, SignalPrior) else align_prior(true_prior, true_likelihood)
        )
        signal = model.sample(signal_key)
        data = as_sensors(true_likelihood).sample(data_key, signal)
        simulated = replace_sensor_arrays(likelihood, data if isinstance(data, tuple) else [data])
        samples = estimate(prior, simulated, key=estimator_key, n_samples=2 * n_draws).samples  # pyright: ignore
        # Use one sample of each antithetic pair, since the two are not independent.
        signals = jax.tree.map(lambda s, pairs: jnp.concatenate([s[None], pairs[::2]]), signal, samples)
        values = jax.vmap(
            lambda s: {name: f(s) for name, f in {**functions, "misfit": simulated.energy}.items()}
        )(signals)
        tie_breakers = jax.random.uniform(tie_key, (n_draws + 1,))
        return jax.tree.map(
            lambda v: jnp.sum(jnp.where(v == v[0], tie_breakers < tie_breakers[0], v < v[0])), values
        )

    ranks = _map_keys(
        convert_closure(simulate_ranks, key, differentiable=False), jax.random.split(key, n_simulations)
    )
    counts = {name: jnp.bincount(rank, length=n_draws + 1) for name, rank in ranks.items()}
    expected_count = n_simulations / (n_draws + 1)
    chi2 = {name: jnp.sum((count - expected_count) ** 2) / expected_count for name, count in counts.items()}
    return Calibration(counts, {name: jax.scipy.stats.chi2.sf(x, n_draws) for name, x in chi2.items()})


@jit
def _map_keys(function: Callable[[Array], PyTree], keys: PRNGKeyArray) -> PyTree:
    return jax.lax.map(lambda key: function(key), keys)


_DEFAULT_STATISTICS: dict[str, Callable[[PyTree], Array]] = {
    "mean": lambda signal: flatten(signal).mean(),
    "size": lambda signal: norm(flatten(signal)),
    "roughness": lambda signal: norm(jnp.diff(flatten(signal))),
}
