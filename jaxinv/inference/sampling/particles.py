"""Twisted sequential Monte Carlo along a denoiser's reverse diffusion (Wu et al. 2023), for few data.

At the level `σ`, Tweedie's mean `D` and covariance `σ² ∂D` of the signal give the data the density
`N(J D, 1 + σ² J ∂D J^T)`. It guides the particles, and importance weights remove its error. Independent
populations are weighted by their evidences, and their scatter measures the effective sample size.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree, matmul
from jaxinv.core.faults import Faults
from jaxinv.inference.sampling.base import Draw, Sampler, SamplingState
from jaxinv.linalg.dense import build_matrix
from jaxinv.priors.denoiser import LEVEL_COUNT, DenoiserPrior
from jaxinv.problem.problem import Problem
from jaxinv.problem.signal_space import Signal, SignalProblem
from jaxinv.tracing.batching import map_solves

MAX_DATA, MAX_UNKNOWNS = 32, 1024  # each datum takes a derivative of the denoiser for each particle
POPULATION_COUNT = 8  # in each round
MIN_PARTICLE_COUNT = 128  # in each population; otherwise half the draws


class _Sums(NamedTuple):
    """Over the populations, of their evidences `Z` and means `m`. `Z` is divided by `exp(log_unit)`."""

    log_unit: Float[Array, ""]
    first: Float[Array, "3 size"]
    """Of `Z`, `Z m` and `Z` times the mean square."""
    second: Float[Array, "3 size"]
    """Of `Z²`, `Z² m` and `Z² m²`."""
    origin: Signal
    """Of those moments, which keeps their differences accurate."""


class ParticleSampler(Sampler):
    """Each round adds populations, whose particles replace some of the draws."""

    route: ClassVar[str] = "twisted-smc"
    default_max_steps: ClassVar[int] = 64 * LEVEL_COUNT
    has_chains: ClassVar[bool] = False
    problem: SignalProblem

    @staticmethod
    def is_applicable(problem: SignalProblem) -> bool:
        """Return whether the problem is linear, Gaussian and small."""
        if not problem.is_quadratic or problem.make_zeros().size > MAX_UNKNOWNS:
            return False
        return jax.eval_shape(lambda: problem.linearise(problem.make_zeros()).whitened_data).size <= MAX_DATA

    def init_carry(self, key: Key[Array, ""]) -> tuple[_Sums, Draw]:
        zeros = self.problem.make_zeros()
        moments = jnp.zeros((3, zeros.size))
        return _Sums(jnp.full((), -jnp.inf, zeros.dtype), moments, moments, zeros), Draw(
            zeros.reshape(self.problem.prior.shape), {}
        )

    def run_round(self, state: SamplingState, key: Key[Array, ""], max_steps: Array) -> SamplingState:
        prior, sums, draw_count = self.problem.prior, state.carry, len(state.draws.signal)
        system, (key, choice_key, order_key, keep_key) = (
            self.problem.linearise(sums.origin),
            jax.random.split(key, 4),
        )
        matrix, count = (
            build_matrix(system.apply_jacobian, sums.origin.size),
            max(draw_count // 2, MIN_PARTICLE_COUNT),
        )
        particles, log_weights = map_solves(
            lambda key: _run_population(prior, matrix, system.whitened_data, count, key),
            jax.random.split(key, POPULATION_COUNT),
            count * matrix.size,
        )
        log_unit = jnp.maximum(sums.log_unit, log_weights.max())
        weights, decay = jnp.exp(log_weights - log_unit), jnp.exp(sums.log_unit - log_unit)
        origin = jnp.where(state.round_count == 0, particles[0].mean(0), sums.origin)
        moments = jnp.stack([jnp.sum(weights[..., None] * (particles - origin) ** k, 1) for k in range(3)])
        first = decay * sums.first + moments.sum(1)
        second = decay**2 * sums.second + jnp.stack(
            [jnp.sum(moments[i] * moments[j], 0) for i, j in [(0, 0), (0, 1), (1, 1)]]
        )
        mean, concentration = first[1] / first[0], second[0] / first[0] ** 2
        variance = first[2] / first[0] - mean**2
        scatter = jnp.abs(second[2] - 2 * mean * second[1] + mean**2 * second[0]) / first[0] ** 2
        # One dominant population would hide its own error.
        errors = jnp.where(concentration < 0.5, scatter / (1 - concentration) ** 2 / variance, 1)
        chosen = jax.random.permutation(order_key, _resample_indices(choice_key, weights.ravel(), draw_count))
        new = jax.lax.collapse(particles, 0, 2)[chosen].reshape(state.draws.signal.shape)
        is_new = (
            jax.random.uniform(keep_key, (draw_count, *[1] * len(prior.shape))) * first[0, 0] <= weights.sum()
        )
        return state._replace(
            carry=_Sums(log_unit, first, second, origin),
            draws=Draw(jnp.where(is_new, new, state.draws.signal), {}),
            steps=state.steps + LEVEL_COUNT,
            next_steps=jnp.asarray(LEVEL_COUNT),
            effective_sample_size=1 / (1 / draw_count + errors.max()),
        )

    def describe_result(self, carry: PyTree) -> tuple[Problem, PyTree, Faults]:
        return self.problem.problem, None, self.problem.find_faults(self.problem.make_zeros())


def _resample_indices(key: Array, weights: Array, count: int) -> Array:
    """Return `count` indices, by systematic resampling."""
    totals = jnp.cumsum(weights)
    levels = (jnp.arange(count) + jax.random.uniform(key)) / count * totals[-1]
    return jnp.minimum(jnp.searchsorted(totals, levels), len(weights) - 1)


def _run_population(
    prior: DenoiserPrior, matrix: Array, data: Array, count: int, key: Array
) -> tuple[Array, Array]:
    """Return `count` signals, and log weights whose mean exponential estimates the evidence."""
    eye, size = jnp.eye(len(data)), matrix.shape[1]

    def evaluate_twist(covariance: Array, mean: Signal) -> tuple[Array, Array]:
        """Return the data's log density, and its gradient in `J mean`."""
        residual = data - matmul(matrix, mean)
        root = jnp.linalg.cholesky(eye + covariance) if len(data) > 1 else jnp.sqrt(eye + covariance)
        # A learnt denoiser's Jacobian may be indefinite. Any twist is valid, so the diagonal then serves.
        root = jnp.where(
            jnp.isfinite(root).all(), root, eye * jnp.sqrt(1 + jnp.abs(jnp.diagonal(covariance)))
        )
        slope = (
            jax.scipy.linalg.cho_solve((root, True), residual) if len(data) > 1 else residual / root[0] ** 2
        )
        return -jnp.sum(residual * slope) / 2 - jnp.log(jnp.diagonal(root)).sum(), slope

    def guide_particle(x: Signal, std: Array) -> tuple[Signal, Array, Signal]:
        mean, pull_back = jax.vjp(lambda x: prior.denoise(x, std), x)
        (rows,) = jax.vmap(pull_back)(matrix)
        twist, slope = evaluate_twist(std**2 * matmul(rows, matrix.T), mean)
        return mean, twist, matmul(slope, rows)

    def take_step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, log_weights), (std, weight, step_std) = state, prior.compute_transition(index)
        choice_key, noise_key = jax.random.split(jax.random.fold_in(key, index))
        means, twists, slopes = jax.vmap(guide_particle, (0, None))(x, std)
        log_weights += twists
        weights = jax.nn.softmax(log_weights)
        is_uneven = count * jnp.sum(weights**2) > 2
        chosen = jnp.where(is_uneven, _resample_indices(choice_key, weights, count), jnp.arange(count))
        log_weights = jnp.where(is_uneven, jax.nn.logsumexp(log_weights, b=1 / count), log_weights)
        shifts, noise = step_std * slopes[chosen], jax.random.normal(noise_key, x.shape)
        x = (x + weight * (means - x))[chosen] + step_std * (shifts + noise)
        return x, log_weights - twists[chosen] - jnp.sum(shifts * (noise + shifts / 2), 1)

    start_key, end_key = jax.random.split(jax.random.fold_in(key, LEVEL_COUNT))
    start = prior.compute_centre() + prior.max_std * jax.random.normal(start_key, (count, size))
    x, log_weights = jax.lax.fori_loop(0, LEVEL_COUNT, take_step, (start, jnp.zeros(count)))

    # At the last level the signal is the denoised one plus white noise, which is conditioned exactly.
    covariance = prior.min_std**2 * matmul(matrix, matrix.T)

    def draw_signal(x: Signal, white: Array) -> tuple[Signal, Array]:
        mean = prior.denoise(x, prior.min_std)
        draw = mean + prior.min_std * white[:size]
        slope = jnp.linalg.solve(eye + covariance, data + white[size:] - matmul(matrix, draw))
        return draw + prior.min_std**2 * matmul(slope, matrix), evaluate_twist(covariance, mean)[0]

    signals, twists = jax.vmap(draw_signal)(x, jax.random.normal(end_key, (count, size + len(data))))
    return signals, log_weights + twists
