"""The prior that a denoiser defines."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinv.core.arrays import as_array, infer_shapes
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.modules import replace_fields
from jaxinv.core.status import Status
from jaxinv.priors.signal_prior import SignalPrior, convert_shape
from jaxinv.responses.base import as_pytree
from jaxinv.tracing.closure import convert_closure

LEVEL_COUNT = 256  # of the reverse diffusion, whose variances are then accurate to about 2%

type Flat = Float[Array, " size"]


class DenoiserPrior(SignalPrior):
    """The prior for which `denoiser(x, std)` is `E[s | s + std * noise = x]`, with standard-normal noise.

    By Tweedie's formula, `(denoiser(x, std) - x) / std²` is the score of the noisy signal, and `std²` times
    the denoiser's Jacobian is the covariance of `s` given `x`.

    Args:
        denoiser: A differentiable JAX function or Equinox module, of one signal and one scalar.
        shape: The signal's shape.
        min_std: The least noise level at which the denoiser is valid. Finer detail is not resolved.
        max_std: The greatest. It should be several times the spread of the prior along any direction.

    Raises:
        TypeError: If `denoiser` is not callable.
        ValueError: If `shape` is invalid or, in an estimator, the denoiser returns another one.
    """

    denoiser: Callable[[Array, Array], Array]
    shape: tuple[int, ...] = eqx.field(static=True)
    min_std: Float[Array, ""]
    max_std: Float[Array, ""]

    def __init__(
        self, denoiser: Callable[[Array, Array], Array], shape: Any, min_std: Any, max_std: Any
    ) -> None:
        if not callable(denoiser):
            raise TypeError(f"denoiser must be a function of x and std, got {type(denoiser).__name__}.")
        self.denoiser, self.shape = as_pytree(denoiser), convert_shape("DenoiserPrior", shape)
        self.min_std, self.max_std = as_array(min_std, "min_std"), as_array(max_std, "max_std")
        if self.min_std.shape or self.max_std.shape:
            raise ValueError(
                f"min_std and max_std must be scalars, got {self.min_std.shape} and {self.max_std.shape}."
            )

    def convert_closures(self) -> "DenoiserPrior":
        signal = self.infer_value_shapes()
        arguments = signal, jax.ShapeDtypeStruct((), signal.dtype)
        denoiser = convert_closure(self.denoiser, *arguments)
        if getattr(
            result := infer_shapes(denoiser, *arguments), "shape", None
        ) != self.shape or jnp.iscomplexobj(result):
            raise ValueError(f"denoiser must return a real array of shape {self.shape}, got {result}.")
        return replace_fields(self, denoiser=denoiser)

    def denoise(self, x: Flat, std: Array) -> Flat:
        """Return the denoiser's value for a flat signal."""
        return as_array(self.denoiser(x.reshape(self.shape), as_array(std))).ravel()

    def compute_centre(self) -> Flat:
        """Return about the prior's mean, as a fixed point of the denoiser at `max_std`."""
        return jax.lax.fori_loop(
            0, 8, lambda _, x: self.denoise(x, self.max_std), jnp.zeros(self.shape).ravel()
        )

    def compute_level(self, fraction: Array) -> Array:
        """Return the noise level at this `fraction` of the logarithmic way from `max_std` to `min_std`."""
        return jnp.clip(self.max_std * (self.min_std / self.max_std) ** fraction, self.min_std, self.max_std)

    def compute_transition(self, index: Array) -> tuple[Array, Array, Array]:
        """Return the level before reverse step `index`, the weight of the denoised signal, and the step's σ.

        That σ is the geometric mean of those for a signal that is known and one that has a flat prior.
        """
        std, ratio = (
            self.compute_level(index / LEVEL_COUNT),
            (self.min_std / self.max_std) ** (1 / LEVEL_COUNT),
        )
        return std, 1 - ratio**2, std * jnp.sqrt(ratio * (1 - ratio**2))

    def sample(self, key: PRNGKeyArray) -> Array:
        """Draw one signal, by reverse diffusion from `max_std` to `min_std`.

        Raises:
            InferenceError: If the noise levels are invalid, or the denoiser is not finite.
        """
        return raise_on_fault(*_draw_sample(self.convert_closures(), key))

    def faults(self) -> Faults:
        is_valid = (self.min_std > 0) & (self.min_std < self.max_std) & (self.max_std < jnp.inf)
        message = (
            "The denoiser gives NaN or infinity at min_std or max_std. Make it finite, or narrow that range."
        )
        return merge_faults(
            {
                Fault(Status.invalid_prior, "DenoiserPrior needs 0 < min_std < max_std < inf."): ~is_valid,
                Fault(Status.invalid_prior, message): ~jnp.isfinite(
                    self.denoise(self.compute_centre(), self.min_std)
                ).all(),
            }
        )


@jit
def _draw_sample(prior: DenoiserPrior, key: PRNGKeyArray) -> tuple[Array, Faults]:
    centre = prior.compute_centre()

    def draw_noise(index: Any) -> Flat:
        return jax.random.normal(jax.random.fold_in(key, index), centre.shape)

    def take_step(index: Array, x: Flat) -> Flat:
        std, weight, step_std = prior.compute_transition(index)
        return x + weight * (prior.denoise(x, std) - x) + step_std * draw_noise(index)

    x = jax.lax.fori_loop(0, LEVEL_COUNT, take_step, centre + prior.max_std * draw_noise(LEVEL_COUNT))
    signal = prior.denoise(x, prior.min_std) + prior.min_std * draw_noise(LEVEL_COUNT + 1)
    return signal.reshape(prior.shape), prior.faults()
