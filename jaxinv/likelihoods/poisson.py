"""Counts of independent events."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaincc, gammaln, xlogy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.likelihoods.data import DataReader
from jaxinv.likelihoods.gaussian import ArrayLikelihood
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.likelihoods.quantiles import randomise_quantile


class Poisson(ArrayLikelihood):
    """The likelihood `p(d | rate) = rate**d exp(-rate) / d!`, where the signal is the positive `rate`.

    Args:
        counts: An array of non-negative integer values `d`. NaN and masked entries are unmeasured.

    Raises:
        ValueError: If `counts` is complex.
    """

    def __init__(self, counts: Any) -> None:
        reader = DataReader(counts, "counts")
        self.data, self.labels = reader.data, reader.labels
        if jnp.iscomplexobj(self.data):
            raise ValueError(f"Poisson's `counts` must be real, got {self.data.dtype}. Pass raw counts.")

    def fisher(self, prediction: Float[Array, "*data"], /) -> Float[Array, "*data"]:
        return self.measured / self._fill_unmeasured(prediction)[1]

    def approximate_gaussian(
        self, prediction: Float[Array, "*data"], /
    ) -> tuple[Noise, Float[Array, "*data"]]:
        counts, rate = self._fill_unmeasured(prediction)
        return DiagonalNoise(self.measured * jax.lax.rsqrt(rate)), counts - rate

    def energy(self, prediction: Float[Array, "*data"], /) -> Float[Array, ""]:
        counts, rate = self._fill_unmeasured(prediction)
        return jnp.sum(rate - counts - counts * jnp.log(rate / jnp.maximum(counts, 1)))

    def compute_normalisation(self, prediction: Float[Array, "*data"], /) -> Float[Array, ""]:
        counts = jnp.where(self.measured, self.data, 0)
        return jnp.sum(xlogy(counts, counts) - counts - gammaln(counts + 1))

    def stabilise_variance(self, prediction: Float[Array, "*data"], /) -> Float[Array, "*data"]:
        return 2 * jnp.sqrt(self._fill_unmeasured(prediction)[1])

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Float[Array, "*data"], /) -> Array:
        counts, rate = self._fill_unmeasured(prediction)
        below = jnp.where(counts > 0, gammaincc(jnp.maximum(counts, 1), rate), 0)
        above = gammainc(counts + 1, rate)
        equal = jnp.exp(xlogy(counts, rate) - rate - gammaln(counts + 1))
        is_central = jnp.minimum(below, above) > 1e-3  # there the difference is accurate for large counts too
        equal = jnp.where(is_central, 1 - below - above, equal)
        return jnp.where(self.measured, randomise_quantile(key, below, equal, above), 0)

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> Float[Array, "*data"]:
        """Draw counts from `Poisson(signal)`.

        Args:
            key: A JAX random key.
            signal: The positive rates, with the shape of the counts.

        Returns:
            An array with the shape of the counts, with NaN at their unmeasured entries.

        Raises:
            InferenceError: If the counts are invalid or a rate is not positive.
        """
        rate = self.convert_prediction(signal)
        counts = jax.random.poisson(key, self._fill_unmeasured(rate)[1])
        return raise_on_fault(jnp.where(self.measured, counts, self.data), merge_faults(self.faults(rate)))

    def faults(self, prediction: Float[Array, "*data"], /) -> Faults:
        counts = self._fill_unmeasured(prediction)[0]
        return {
            Fault(
                Status.invalid_data,
                "Poisson counts cannot be negative. Give them before subtracting any background, "
                "and mark unmeasured entries with NaN.",
            ): jnp.any(counts < 0),
            Fault(
                Status.invalid_data,
                "Poisson counts must be whole numbers, not fractional or infinite. Give raw counts, "
                "and put any calibration in the response.",
            ): jnp.any(counts % 1 != 0),
            Fault(
                Status.invalid_response,
                "The Poisson rate must be positive, but it is zero or negative. Use a positive model such as "
                "field.map(jnp.exp), add a background, or mark unexposed counts with NaN.",
            ): jnp.any(self.measured & (prediction <= 0)),
        }

    def _fill_unmeasured(self, prediction: Float[Array, "*data"]) -> tuple[Array, Array]:
        """Return the counts and the rates, both set to one at unmeasured entries."""
        if jnp.iscomplexobj(prediction):
            raise ValueError("The response is complex, but a Poisson rate is real. Take its squared modulus.")
        return jnp.where(self.measured, self.data, 1), jnp.where(self.measured, prediction, 1)
