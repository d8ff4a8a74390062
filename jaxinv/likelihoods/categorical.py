"""Labels of several classes."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import PyTree, as_array
from jaxinv.core.containers.labels import Axis
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.likelihoods.base import Sensor
from jaxinv.likelihoods.bernoulli import MAX_METRIC_LOGIT, LabelLikelihood
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.likelihoods.quantiles import randomise_quantile
from jaxinv.responses.base import chain

type Logits = Float[Array, "*data class"]


class SoftmaxNoise(Noise):
    """The singular precision `diag(p) - p p^T` along the last axis, for the class probabilities `p`."""

    diagonal: DiagonalNoise
    """With the scale `sqrt(p)`."""

    @property
    def measured(self) -> Bool[Array, "*data class"]:
        return self.diagonal.measured

    @property
    def inverse_std(self) -> Logits:
        return self.diagonal.scale

    def whiten(self, y: Logits) -> Logits:
        return self.diagonal.whiten(y - jnp.sum(self.diagonal.scale**2 * y, -1, keepdims=True))

    def colour(self, white: Logits) -> Logits:
        return self.diagonal.colour(white)

    def compute_logdet(self) -> Float[Array, ""]:
        return self.diagonal.compute_logdet()


class Categorical(LabelLikelihood):
    """The likelihood `p(k | s) = softmax(s)[k]`, for a logit of each class on the last axis of `s`.

    Args:
        labels: An array of integers from 0. NaN and masked entries are missing. The signal has the shape
            `(*labels.shape, class_count)`.

    Raises:
        ValueError: If `labels` is complex.
    """

    @property
    def data_shape(self) -> None:  # pyright: ignore
        return None

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        labels = self.labels and dataclasses.replace(self.labels, axes=(*self.labels.axes, Axis()))
        return (Sensor(self, chain(), labels),)

    def convert_prediction(self, signal: PyTree) -> Logits:
        return as_array(convert_aligned(signal, "signal", self.sensors[0].labels))

    def encode_data(self, data: Array, prediction: Logits, /) -> Logits:
        return (data[..., None] == jnp.arange(prediction.shape[-1])) + 0 * data[..., None]

    def energy(self, prediction: Logits, /) -> Float[Array, ""]:
        log_probabilities = self._compute_log_probabilities(prediction)
        return -jnp.sum(jnp.where(self._compute_offsets(prediction) == 0, log_probabilities, 0))

    def approximate_gaussian(self, prediction: Logits, /) -> tuple[Noise, Logits]:
        clipped = jnp.maximum(self._compute_log_probabilities(prediction), -MAX_METRIC_LOGIT)
        noise = SoftmaxNoise(DiagonalNoise(self.measured[..., None] * jnp.exp(clipped / 2)))
        return noise, jnp.where(self._compute_offsets(prediction) == 0, jnp.exp(-clipped), 0)

    def stabilise_variance(self, prediction: Logits, /) -> Logits:
        return 2 * jnp.exp(self._compute_log_probabilities(prediction) / 2)

    def compute_moments(self, prediction: Logits, /) -> tuple[Array, Array]:
        probabilities = jax.nn.softmax(prediction)
        return probabilities, probabilities * (1 - probabilities)

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Logits, /) -> Array:
        """Each label's class is compared with the others, in a random order, so that no class is special."""
        probabilities, (order_key, key) = (
            jnp.exp(self._compute_log_probabilities(prediction)),
            jax.random.split(key),
        )
        ranks, is_label = (
            jax.random.uniform(order_key, prediction.shape),
            self._compute_offsets(prediction) == 0,
        )
        offsets = ranks - jnp.sum(is_label * ranks, -1, keepdims=True)
        sums = (jnp.sum(probabilities, -1, where=mask) for mask in (offsets < 0, offsets == 0, offsets > 0))
        return jnp.where(self.measured, randomise_quantile(key, *sums), 0)

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> Float[Array, "*data"]:
        """Draw labels with the probabilities `softmax(signal)`.

        Args:
            key: A JAX random key.
            signal: The logits, of shape `(*labels.shape, class_count)`.

        Returns:
            An array with the shape of the labels, with NaN where they are missing.

        Raises:
            InferenceError: If a label is invalid.
        """
        logits = self.convert_prediction(signal)
        labels = jax.random.categorical(key, self._compute_log_probabilities(logits))
        return raise_on_fault(jnp.where(self.measured, labels, self.data), merge_faults(self.faults(logits)))

    def faults(self, prediction: Logits, /) -> Faults:
        message = (
            f"Categorical labels must be integers from 0 to {prediction.shape[-1] - 1}, since the signal has "
            f"{prediction.shape[-1]} logits on its last axis. Mark missing labels with NaN."
        )
        is_class = jnp.any(self._compute_offsets(prediction) == 0, -1)
        return {Fault(Status.invalid_data, message): jnp.any(self.measured & ~is_class)}

    def _compute_offsets(self, prediction: Logits) -> Logits:
        """Return each class minus the label, which is NaN where that is missing."""
        if prediction.ndim == 0 or prediction.shape[:-1] != self.data.shape:
            raise ValueError(
                f"The labels have shape {self.data.shape}, so the logits need that shape and a last axis of "
                f"classes, but the response gives shape {prediction.shape}."
            )
        return jnp.arange(prediction.shape[-1]) - self.data[..., None]

    def _compute_log_probabilities(self, prediction: Logits) -> Logits:
        return jax.nn.log_softmax(
            self._fill_missing(prediction, ~jnp.isnan(self._compute_offsets(prediction)))
        )
