"""Labels of two classes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.likelihoods.data import DataReader
from jaxinv.likelihoods.gaussian import ArrayLikelihood
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.likelihoods.quantiles import randomise_quantile

MAX_METRIC_LOGIT = 60  # beyond it the Fisher information is held constant, so that float32 can invert it


class LabelLikelihood(ArrayLikelihood):
    """A likelihood of class labels, in which NaN marks a missing label."""

    def __init__(self, labels: Any) -> None:
        reader = DataReader(labels, "labels")
        self.data, self.labels = reader.data, reader.labels
        if jnp.iscomplexobj(self.data):
            raise ValueError(f"`labels` must be real, got {self.data.dtype}. Number the classes from 0.")

    def _fill_missing(self, logits: Array, is_measured: Array) -> Array:
        if jnp.iscomplexobj(logits):
            raise ValueError("The response is complex, but a logit is real. Take its real part.")
        return jnp.where(is_measured, logits, 0)


class Bernoulli(LabelLikelihood):
    """The likelihood `p(1 | s) = 1 / (1 + exp(-s))`, where the signal `s` is the logit.

    Args:
        labels: An array of 0 and 1, or of booleans. NaN and masked entries are missing.

    Raises:
        ValueError: If `labels` is complex.
    """

    def energy(self, prediction: Float[Array, "*data"], /) -> Float[Array, ""]:
        return jnp.sum(self.measured * jax.nn.softplus(-self._compute_margins(prediction)))

    def fisher(self, prediction: Float[Array, "*data"], /) -> Float[Array, "*data"]:
        return self.approximate_gaussian(prediction)[0].inverse_std ** 2

    def approximate_gaussian(
        self, prediction: Float[Array, "*data"], /
    ) -> tuple[Noise, Float[Array, "*data"]]:
        margins = jnp.clip(self._compute_margins(prediction), -MAX_METRIC_LOGIT, MAX_METRIC_LOGIT)
        return DiagonalNoise(self.measured / (2 * jnp.cosh(margins / 2))), self._signs * (
            1 + jnp.exp(-margins)
        )

    def stabilise_variance(self, prediction: Float[Array, "*data"], /) -> Float[Array, "*data"]:
        return 2 * jnp.arctan(jnp.tanh(self._fill_missing(prediction, self.measured) / 4))

    def compute_moments(self, prediction: Float[Array, "*data"], /) -> tuple[Array, Array]:
        return jax.nn.sigmoid(prediction), jax.nn.sigmoid(prediction) * jax.nn.sigmoid(-prediction)

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Float[Array, "*data"], /) -> Array:
        margins = self._compute_margins(prediction)
        zero = jnp.zeros_like(margins)
        return self._signs * randomise_quantile(key, jax.nn.sigmoid(-margins), jax.nn.sigmoid(margins), zero)

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> Float[Array, "*data"]:
        """Draw labels that are 1 with the probability `sigmoid(signal)`.

        Args:
            key: A JAX random key.
            signal: The logits, with the shape of the labels.

        Returns:
            An array with the shape of the labels, with NaN where they are missing.

        Raises:
            InferenceError: If a label is invalid.
        """
        logits = self.convert_prediction(signal)
        labels = jnp.where(self.measured, jax.random.bernoulli(key, jax.nn.sigmoid(logits)), self.data)
        return raise_on_fault(labels, merge_faults(self.faults(logits)))

    def faults(self, prediction: Float[Array, "*data"], /) -> Faults:
        message = (
            "Bernoulli labels must be 0 or 1. Mark missing labels with NaN, convert -1 and 1 with "
            "labels > 0, and use Categorical for more classes."
        )
        return {
            Fault(Status.invalid_data, message): jnp.any(self.measured & (self.data != 0) & (self.data != 1))
        }

    @property
    def _signs(self) -> Float[Array, "*data"]:
        return jnp.where(self.measured, 2 * self.data - 1, 0)

    def _compute_margins(self, prediction: Float[Array, "*data"]) -> Float[Array, "*data"]:
        """Return the logit of each observed label."""
        return self._signs * self._fill_missing(prediction, self.measured)
