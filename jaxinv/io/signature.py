"""Identify a model by its values at a fixed point, since a file cannot hold user code."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import count_reals, flatten, unflatten
from jaxinv.core.compilation import jit
from jaxinv.likelihoods.gaussian import ArrayLikelihood, Gaussian
from jaxinv.problem.problem import Problem

# The tolerance for signatures, in eps. A chosen margin for the rounding differences between devices and
# releases.
SIGNATURE_TOLERANCE = 300


def compute_signature(problem: Problem) -> list[np.ndarray]:
    """Return the signal, and each sensor's prediction and noise, at one fixed random point.

    Files hold these values, so the point never changes. NumPy guarantees the stream of `RandomState`.
    """
    latent = 0.3 * np.random.RandomState(0).standard_normal(count_reals(problem.prior.domain))
    return [np.asarray(x) for x in _evaluate_model(problem, jnp.asarray(latent))]


def match_arrays(first: np.ndarray, second: np.ndarray, tolerance: float = SIGNATURE_TOLERANCE) -> bool:
    """Return whether two arrays agree to `tolerance` times the eps of the less precise one."""
    if first.shape != second.shape or not all(np.issubdtype(x.dtype, np.inexact) for x in (first, second)):
        return np.array_equal(first, second)
    rtol = tolerance * float(max(np.finfo(x.dtype).eps for x in (first, second)))
    finite = np.abs(first[np.isfinite(first)])
    typical_size = np.median(finite) if finite.size and tolerance == SIGNATURE_TOLERANCE else 0
    return np.allclose(first, second, rtol, rtol * typical_size, equal_nan=True)


def match_signatures(first: Sequence[Array | np.ndarray], second: Sequence[Array | np.ndarray]) -> bool:
    """Return whether two signatures agree to `SIGNATURE_TOLERANCE`."""
    return len(first) == len(second) and all(
        map(match_arrays, map(np.asarray, first), map(np.asarray, second))
    )


@jit
def _evaluate_model(problem: Problem, latent: Float[Array, " unknown"]) -> list[Float[Array, " _"]]:
    signal = problem.prior(unflatten(problem.prior.domain, latent))
    parts = [flatten(x) for x in jax.tree.leaves(signal)]
    for sensor, prediction in zip(problem.likelihood.parts, problem.likelihood.predict(signal), strict=True):
        likelihood = sensor.likelihood
        parts.append(flatten(prediction))
        if not isinstance(likelihood, ArrayLikelihood):
            parts.append(flatten(jax.grad(likelihood.log_prob)(prediction)))
        elif isinstance(likelihood, Gaussian) and callable(cov := likelihood.cov):
            template = getattr(cov, "domain", likelihood.data)
            parts.append(flatten(cov(unflatten(template, jnp.resize(latent, (count_reals(template),))))))
    return parts
