"""Langevin dynamics under a denoiser's prior, which needs only its score and so scales to images.

The chain samples the noisy signal `x = s + ρ noise`, for a level `ρ` below that of the data. Under the data's
own noise that would count `ρ` twice, so the likelihood's gradient `g` becomes `g + ρ² H g`, which is exact to
second order in `ρ`. The BAOAB splitting (Leimkuhler and Matthews 2013) has no step-size error for a Gaussian.
A draw is Tweedie's mean of `s` given `x`, plus noise shaped by the denoiser's Jacobian.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Faults
from jaxinv.inference.mode.denoised import compute_gradient
from jaxinv.inference.sampling.base import Draw
from jaxinv.inference.sampling.chains import ChainSampler
from jaxinv.problem.problem import Problem
from jaxinv.problem.signal_space import Signal, SignalProblem, bound_information

RELATIVE_LEVEL = 0.45  # `ρ` over the least noise of the data, which leaves an error of 2% in σ
MAX_LEVEL_FRACTION = 0.5  # of the logarithmic way from `max_std`: the largest `ρ`, for data that say little
STEP_SIZE = 1.2  # times the shortest period over 2π; the dynamics are stable below 2
ANNEALING_STEP_COUNT = 400
FRICTION = 1.5  # between two draws


class _Chain(NamedTuple):
    x: Signal
    velocity: Signal


class _Tuning(NamedTuple):
    level: Float[Array, ""]
    correction: Float[Array, ""]
    """`ρ²`, or less if `min_std` keeps `ρ` above the data's noise."""
    step_size: Float[Array, ""]
    retention: Float[Array, ""]
    """The share of the velocity that a step keeps."""


class LangevinSampler(ChainSampler):
    """The friction falls as the thinning grows, so the chain crosses wide gaps in few steps."""

    route: ClassVar[str] = "langevin"
    default_max_steps: ClassVar[int] = 500_000
    first_thinning: ClassVar[int] = 8
    problem: SignalProblem

    def _find_centre(self) -> Signal:
        centre = self.problem.prior.compute_centre()
        return jnp.where(jnp.isfinite(self.problem.compute_energy(centre)), centre, self.problem.find_start())

    def init_chain(self, key: Key[Array, ""]) -> _Chain:
        """Anneal from `max_std`, which gives the large scales their variance at little cost."""
        prior, centre = self.problem.prior, self._find_centre()
        information = bound_information(self.problem.linearise(centre))
        level = _select_level(self.problem, information)

        def take_step(index: Array, x: Signal) -> Signal:
            std = prior.max_std * (level / prior.max_std) ** (index / ANNEALING_STEP_COUNT)
            gradient = compute_gradient(self.problem, x, std, 1 / (1 + std**2 * information))
            new = (
                x
                - std**2 / 2 * jnp.nan_to_num(gradient)
                + std * jax.random.normal(jax.random.fold_in(key, index), x.shape)
            )
            return jnp.where(
                self.problem.is_quadratic or jnp.isfinite(self.problem.compute_energy(new)), new, x
            )

        return _Chain(jax.lax.fori_loop(0, ANNEALING_STEP_COUNT, take_step, centre), 0 * centre)

    def tune_kernel(self, chain: _Chain, thinning: Array) -> tuple[_Tuning, _Chain]:
        information = bound_information(self.problem.linearise(chain.x))
        level = _select_level(self.problem, information)
        step_size = STEP_SIZE * jax.lax.rsqrt(level**-2 + 1.3 * information)
        correction = jnp.minimum(level**2, RELATIVE_LEVEL**2 / information)
        return _Tuning(level, correction, step_size, jnp.exp(-FRICTION / thinning)), chain

    def take_step(self, tuning: _Tuning, chain: _Chain, key: Key[Array, ""], is_adapting: Array) -> _Chain:
        (x, velocity), (level, correction, step_size, retention) = chain, tuning
        gradient, apply_hessian = jax.linearize(jax.grad(self.problem.compute_energy), x)
        gradient += (
            correction * apply_hessian(gradient) + (x - self.problem.prior.denoise(x, level)) / level**2
        )
        before = velocity - step_size * gradient
        after = retention * before + jnp.sqrt(1 - retention**2) * jax.random.normal(key, x.shape)
        return _Chain(x + step_size / 2 * (before + after), after)

    def read_draw(self, tuning: _Tuning, chain: _Chain, key: Key[Array, ""]) -> Draw:
        prior, noise = self.problem.prior, tuning.level * jax.random.normal(key, chain.x.shape)
        mean, change = jax.jvp(lambda x: prior.denoise(x, tuning.level), (chain.x,), (noise,))
        return Draw((mean + change).reshape(prior.shape), {})

    def describe_result(self, carry: PyTree) -> tuple[Problem, PyTree, Faults]:
        return self.problem.problem, None, self.problem.find_faults(self._find_centre())


def _select_level(problem: SignalProblem, information: Array) -> Array:
    largest = problem.prior.compute_level(MAX_LEVEL_FRACTION)
    return jnp.clip(RELATIVE_LEVEL * jax.lax.rsqrt(information), problem.prior.min_std, largest)
