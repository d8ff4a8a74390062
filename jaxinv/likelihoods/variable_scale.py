"""A likelihood whose noise level is a part of its signal."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from jaxinv.core.arrays import PyTree
from jaxinv.core.containers.labels import strip_labels
from jaxinv.core.faults import Faults
from jaxinv.core.modules import replace_fields
from jaxinv.likelihoods.base import Likelihood
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.likelihoods.noise import DiagonalNoise, Noise
from jaxinv.likelihoods.student_t import StudentT

type Pair = Inexact[Array, " 2 *data"]


def get_scale_name(likelihood: Likelihood) -> str | None:
    """Return the attribute that holds the noise level of a `Gaussian` or a `StudentT`."""
    return {Gaussian: "std", StudentT: "scale"}.get(type(likelihood))


class VariableScale(Likelihood):
    """`base`, for a signal that stacks the noiseless data and the logarithm of the noise level."""

    base: Gaussian | StudentT

    @property
    def data(self) -> Array:
        """The data of `base`."""
        return self.base.data

    def log_prob(self, signal: Pair, /) -> Float[Array, ""]:
        likelihood = self._fix_scale(signal[1].real)
        return likelihood.compute_normalisation(signal[0]) - likelihood.energy(signal[0])

    def approximate_gaussian(self, prediction: Pair, /) -> tuple[Noise, Pair]:
        mean, log_scale = prediction[0], prediction[1].real
        noise, residual = self._fix_scale(log_scale).approximate_gaussian(mean)
        fisher = 2 * self.base.dof / (self.base.dof + 3) if isinstance(self.base, StudentT) else 2.0
        score = jax.grad(lambda x: self.log_prob(jnp.stack([mean, x])))(log_scale)
        scales = jnp.stack([noise.inverse_std, self.base.measured * jnp.sqrt(fisher)])
        return DiagonalNoise(scales), jnp.stack([residual, score / fisher / (1 + jnp.iscomplexobj(residual))])

    def compute_moments(self, prediction: Pair, /) -> tuple[Array, Array]:
        return self._fix_scale(prediction[1].real).compute_moments(prediction[0])

    def standardise_residuals(self, key: PRNGKeyArray, prediction: Pair, /) -> Array:
        return self._fix_scale(prediction[1].real).standardise_residuals(key, prediction[0])

    def sample(self, key: PRNGKeyArray, signal: Pair, /) -> Array:
        """Draw data from `base` at this noise level."""
        return self._fix_scale(signal[1].real).sample(key, signal[0])

    def faults(self, prediction: Pair, /) -> Faults:
        return self._fix_scale(prediction[1].real).faults(prediction[0])

    def convert_closures(self, signal: PyTree, /) -> Likelihood:
        return strip_labels(self)

    def _fix_scale(self, log_scale: Array) -> Gaussian | StudentT:
        scale = jnp.exp(jnp.where(self.base.measured, log_scale, 0))
        return replace_fields(self.base, **{str(get_scale_name(self.base)): scale})
