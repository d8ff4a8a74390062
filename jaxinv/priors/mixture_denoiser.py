"""A `Mixture` as the prior of its exact denoiser, since its generative map has jumps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import safe_sqrt
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.priors.denoiser import DenoiserPrior
from jaxinv.priors.mixture import Mixture

MIN_LEVEL = 0.05  # of the narrowest component's σ, whose variance then grows by 0.25%
POINT_MASS_WIDTH = 0.002  # of the distance between the components: the least σ that counts
MAX_LEVEL = 10  # of the distance between the components


class _WhiteMeasurement(NamedTuple):
    whitened_data: Float[Array, " size"]
    gain: Float[Array, ""]

    def apply_jacobian(self, x: Array) -> Array:
        return self.gain * x

    def apply_adjoint(self, y: Array) -> Array:
        return self.gain * y

    def is_pointwise(self) -> bool:
        return True


def _denoise_signal(mixture: Mixture, x: Array, std: Array) -> Array:
    unit = mixture.compute_signal_scale()
    return unit * mixture.denoise(_WhiteMeasurement(x.ravel() / std, unit / std), unit).mean.reshape(x.shape)


class MixtureDenoiser(DenoiserPrior):
    """Its noise levels span the mixture's scales."""

    mixture: Mixture

    def __init__(self, mixture: Mixture) -> None:
        if jnp.iscomplexobj(mixture.signal_struct):
            raise ValueError(
                "sample_posterior got a complex Mixture. Use a real one, with an axis for the parts."
            )
        scale, covs = mixture.compute_signal_scale(), mixture.stack.covs
        stds = mixture.stds if covs is None else safe_sqrt(jnp.linalg.eigvalsh(covs))
        spread = jnp.ptp(mixture.means, axis=0).max() + stds.max()
        spread = jnp.where(spread > 0, spread, scale)
        self.mixture, self.shape = mixture, mixture.shape
        self.denoiser = jax.tree_util.Partial(_denoise_signal, mixture)
        self.min_std = MIN_LEVEL * jnp.fmax(stds.min(), POINT_MASS_WIDTH * spread)
        self.max_std = MAX_LEVEL * spread * (1 if mixture.independent else math.prod(mixture.shape) ** 0.5)

    def faults(self) -> Faults:
        return merge_faults(self.mixture.faults(), super().faults())
