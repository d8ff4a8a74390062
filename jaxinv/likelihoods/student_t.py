"""Data with outliers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, gammaln
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxinv.core.arrays import PyTree, is_broadcastable, safe_sqrt
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.hyperparameters import get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.likelihoods.data import DataReader, find_present
from jaxinv.likelihoods.gaussian import ArrayLikelihood
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.likelihoods.quantiles import convert_tails


class StudentT(ArrayLikelihood):
    """The likelihood of `data = signal + scale * t`, for independent Student's `t` variates.

    Args:
        data: A real array. NaN and masked entries are unmeasured.
        scale: The positive scale, which broadcasts to `data`. `inf` marks an unmeasured entry.
        dof: The positive degrees of freedom, which broadcast to `data`. One gives Cauchy noise, and the
            limit of large values is Gaussian.

    Raises:
        ValueError: If `data` is complex, or `scale` or `dof` does not broadcast to it.
    """

    scale: Float[Array, "*#data"]
    dof: Float[Array, "*#data"]

    def __init__(self, data: Any, scale: Any, dof: Any) -> None:
        reader = DataReader(data)
        self.scale = reader.read_parameter(scale, "scale")
        self.dof = reader.read_parameter(dof, "dof", has_unit=False)
        self.data, self.labels = reader.data, reader.labels
        if jnp.iscomplexobj(self.data):
            raise ValueError(
                f"StudentT's `data` must be real, got {self.data.dtype}. Pass the real and imaginary "
                "parts as two sensors."
            )
        for name, value in {
            "scale": get_parameter_struct(self.scale),
            "dof": get_parameter_struct(self.dof),
        }.items():
            if not is_broadcastable(value.shape, self.data.shape):
                raise ValueError(
                    f"`{name}` has shape {value.shape}, which does not broadcast to the shape "
                    f"{self.data.shape} of `data`. Pass a scalar or an array of that shape."
                )

    @property
    def measured(self) -> Bool[Array, "*data"]:
        """The mask of the measured data."""
        return find_present(self.data) & (self.scale != jnp.inf)

    def fisher(self, prediction: Float[Array, "*data"], /) -> Float[Array, "*data"]:
        """Return the Fisher information times a weight of mean one, so that outliers do not reduce `.std`."""
        weight = (self.dof + 1) / (self.dof + self._standardise_residual(prediction) ** 2)
        return self.measured * weight * (self.dof + 1) / (self.dof + 3) / self._filled_scale**2

    def energy(self, prediction: Float[Array, "*data"], /) -> Float[Array, ""]:
        return jnp.sum((self.dof + 1) / 2 * jnp.log1p(self._standardise_residual(prediction) ** 2 / self.dof))

    def approximate_gaussian(
        self, prediction: Float[Array, "*data"], /
    ) -> tuple[Noise, Float[Array, "*data"]]:
        residual = self._standardise_residual(prediction) * self._filled_scale
        return DiagonalNoise(safe_sqrt(self.fisher(prediction))), residual * (self.dof + 3) / (self.dof + 1)

    def compute_normalisation(self, prediction: Float[Array, "*data"], /) -> Float[Array, ""]:
        log_constant = gammaln((self.dof + 1) / 2) - gammaln(self.dof / 2) - jnp.log(jnp.pi * self.dof) / 2
        return jnp.sum(self.measured * (log_constant - jnp.log(self._filled_scale)))

    def compute_moments(self, prediction: Float[Array, "*data"], /) -> tuple[Array, Array]:
        variance = self.scale**2 * self.dof / jnp.maximum(self.dof - 2, 0)
        return prediction, jnp.broadcast_to(variance, prediction.shape)

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Float[Array, "*data"], /) -> Array:
        t = self._standardise_residual(prediction)
        tail = betainc(self.dof / 2, 0.5, self.dof / (self.dof + t**2)) / 2
        return -jnp.sign(t) * convert_tails(tail, 1 - tail)

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> Float[Array, "*data"]:
        """Draw `signal + scale * t`.

        Args:
            key: A JAX random key.
            signal: The noiseless data, with the shape of `data`.

        Returns:
            An array with the shape of `data`, with NaN at its unmeasured entries.

        Raises:
            InferenceError: If the data, `scale` or `dof` are invalid.
        """
        prediction = self.convert_prediction(signal)
        data = prediction + self.scale * jax.random.t(key, self.dof, self.data.shape)
        return raise_on_fault(jnp.where(self.measured, data, jnp.nan), merge_faults(self.faults(prediction)))

    def faults(self, prediction: Float[Array, "*data"], /) -> Faults:
        return {
            Fault(Status.invalid_data, "The data hold infinity. Mark unmeasured entries with NaN."): jnp.any(
                self.measured & jnp.isinf(self.data)
            ),
            Fault(
                Status.invalid_noise, "StudentT's scale must be positive, not zero, negative or NaN."
            ): ~jnp.all(self._filled_scale > 0),
            Fault(
                Status.invalid_noise,
                "StudentT's dof must be positive and finite. For infinite dof use Gaussian.",
            ): ~jnp.all((self.dof > 0) & (self.dof < jnp.inf)),
        }

    @property
    def _filled_scale(self) -> Float[Array, "*data"]:
        return jnp.where(self.measured, self.scale, 1)

    def _standardise_residual(self, prediction: Float[Array, "*data"]) -> Float[Array, "*data"]:
        if jnp.iscomplexobj(prediction):
            raise ValueError("The response is complex but the data are real. Take its real part.")
        return jnp.where(self.measured, self.data - prediction, 0) / self._filled_scale
