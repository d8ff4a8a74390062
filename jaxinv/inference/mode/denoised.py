"""The mode under a denoiser's prior at `min_std`, by accelerated descent as the noise level falls."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.compilation import allow_promotion
from jaxinv.inference.variational.metric import solve_jacobian
from jaxinv.problem.signal_space import Signal, SignalProblem, bound_information
from jaxinv.solvers.settings import Settings

ANNEALING_STEP_COUNT = 500


def compute_gradient(problem: SignalProblem, x: Signal, std: Array, weight: Any = 1.0) -> Signal:
    """Return the gradient of `weight` times the likelihood's energy, less the prior's score at `std`."""
    return weight * jax.grad(problem.compute_energy)(x) + (x - problem.prior.denoise(x, std)) / std**2


def find_denoised_mode(problem: SignalProblem, settings: Settings) -> tuple[Signal, Array, Array]:
    """Return the mode, the steps, and its estimated rms error in posterior σ."""
    constant, settings = jax.lax.stop_gradient((problem, settings))
    prior, start = constant.prior, constant.prior.compute_centre()
    information = bound_information(constant.linearise(start))

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, velocity, age, _, steps = state
        std, is_annealed = prior.compute_level(steps / ANNEALING_STEP_COUNT), steps >= ANNEALING_STEP_COUNT
        momentum, length = age / (age + 3) * velocity, 1 / (std**-2 + 1.5 * information)
        gradient = compute_gradient(constant, x + momentum, std)
        velocity = momentum - length * gradient
        # No direction is wider than `max_std`, which bounds the error by the gradient.
        error = jnp.where(is_annealed, prior.max_std * jnp.sqrt(jnp.mean(gradient**2)), jnp.inf)
        return x + velocity, velocity, (age + 1) * (jnp.sum(gradient * velocity) < 0), error, steps + 1

    def is_running(state: tuple[Array, ...]) -> Array:
        return (state[3] > settings.tol) & (state[4] < settings.max_steps)

    zero = jnp.zeros(())
    x, _, _, error, steps = jax.lax.while_loop(
        is_running, take_step, (start, 0 * start, zero, zero + jnp.inf, jnp.asarray(0))
    )
    return _attach_derivative(problem, x, settings), steps, error


@eqx.filter_custom_jvp
def _attach_derivative(problem: SignalProblem, x: Signal, settings: Settings) -> Signal:
    return x


@_attach_derivative.def_jvp
@allow_promotion()
def _differentiate_mode(primals: Any, tangents: Any) -> Any:
    (problem, _, settings), x = primals, _attach_derivative(*primals)
    _, change = eqx.filter_jvp(lambda p: compute_gradient(p, x, p.prior.min_std), primals[:1], tangents[:1])
    apply = jax.linearize(lambda x: compute_gradient(problem, x, problem.prior.min_std), x)[1]
    return x, None if change is None else solve_jacobian(apply, -change, lambda r: r, settings)
