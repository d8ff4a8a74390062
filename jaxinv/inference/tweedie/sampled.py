"""The posterior mean under a prior with no generative map."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinv.core.arrays import PyTree, is_traced
from jaxinv.inference.sampling.estimator import sample_posterior
from jaxinv.likelihoods.base import Sensors
from jaxinv.likelihoods.data import find_present
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.priors.denoiser import DenoiserPrior
from jaxinv.priors.signal_prior import SignalPrior

SAMPLE_COUNT = 512  # at least a quarter are effective, which gives 0.09 σ


def estimate_signal_mean(
    prior: SignalPrior, sensors: Sensors, space: str, max_steps: int | None, throw: bool
) -> PyTree:
    """Return the mean of the signal or, in data `space`, of each sensor's prediction."""
    if isinstance(prior, DenoiserPrior) and _is_denoising(prior, sensors):
        data, std = sensors.data, sensors.std
        mean = prior.convert_closures().denoise(data, std.ravel()[0]).reshape(prior.shape)
        return mean if space == "signal" else (mean,)
    posterior = sample_posterior(
        prior, sensors, key=jax.random.key(0), n_samples=SAMPLE_COUNT, max_steps=max_steps, throw=throw
    )
    values = (
        posterior.samples
        if space == "signal"
        else jax.lax.map(lambda s: sensors.predict(s), posterior.samples)
    )
    return jax.tree.map(lambda x: jnp.where(posterior.info.converged, x.mean(0), jnp.nan), values)


def _is_denoising(prior: DenoiserPrior, sensors: Sensors) -> bool:
    """Return whether the data are known to be the whole signal, with one noise level that is in range."""
    (likelihood, response), *others = ((sensor.likelihood, sensor.response) for sensor in sensors.parts)
    if (
        others
        or response.steps
        or not isinstance(likelihood, Gaussian)
        or not isinstance(likelihood.std, jax.Array)
    ):
        return False
    values = likelihood.data, likelihood.std, prior.min_std, prior.max_std
    if is_traced(values) or likelihood.data.shape != prior.shape or jnp.iscomplexobj(likelihood.data):
        return False
    data, std, low, high = map(np.asarray, values)
    return bool(
        np.all(np.isfinite(data) & find_present(likelihood.data)) and low <= std.min() == std.max() <= high
    )
