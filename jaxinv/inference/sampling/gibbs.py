"""Gibbs sampling under a sparsity prior, which is a mixture of Gaussians over each coefficient's precision.

Given the precisions `w`, the signal has the Gaussian prior `exp(-Σ w (K x)² / 2)`, so under a quadratic
energy it is a sample of the Wiener filter. Under any other it takes a Hamiltonian step.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree, norm
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.core.status import Status
from jaxinv.inference.sampling.base import Draw
from jaxinv.inference.sampling.chains import ChainSampler
from jaxinv.inference.sampling.hamiltonian import get_step_size, start_adaptation, take_hamiltonian_step
from jaxinv.linalg.cg import solve_cg
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.priors.sparsity import Coefficients, SparsityPrior
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.problem.signal_space import Signal, SignalProblem, apply_information
from jaxinv.solvers.settings import DEFAULT_MAX_STEPS

DRAW_RTOL = 0.02  # of the change of the signal. The error is towards the last draw, so it biases little.
SAFETY_FACTOR = 0.1  # see `solve_cg`
DIAGONAL_PROBE_COUNT = 16
SCALE_STEP_COUNT = 8  # of Metropolis, for a learnt scale
START_STEP_COUNT = 20  # under Laplace's density, which has one mode
MIN_COEFFICIENT = 1e-4  # of the scale, which bounds the precisions
NOT_DETERMINED = Fault(
    Status.rank_deficient,
    "A draw of the signal did not converge, so the data do not constrain what the prior leaves free, such as "
    "the offset under TotalVariation. Add such data, or enable float64.",
)


class _Chain(NamedTuple):
    x: Signal
    scale_latent: Float[Array, ""]
    adaptation: Any
    age: Array
    has_failed: Array


class _Tuning(NamedTuple):
    system: LinearSystem
    diagonal: Signal
    """Of `J^T J`."""
    coefficient_diagonal: Coefficients | None
    """Of `K J^T J K^T`, if `K` is square."""
    is_orthogonal: Array | bool


class GibbsSampler(ChainSampler):
    """Draws any learnt scale, the precisions and the signal in turn."""

    route: ClassVar[str] = "gibbs"
    warm_up_round_count: ClassVar[int] = 1
    problem: SignalProblem

    def init_chain(self, key: Key[Array, ""]) -> _Chain:
        adaptation = None if self.problem.is_quadratic else start_adaptation(0.1)
        return _Chain(
            self.problem.find_start(), jnp.zeros(()), adaptation, jnp.asarray(0), jnp.asarray(False)
        )

    def tune_kernel(self, chain: _Chain, thinning: Array) -> tuple[_Tuning, _Chain]:
        prior, system = self.problem.prior, self.problem.linearise(chain.x)
        diagonal = estimate_diagonal(system.apply_jacobian, system.latent, DIAGONAL_PROBE_COUNT)
        if not self.problem.is_quadratic:
            restarted = chain._replace(adaptation=start_adaptation(get_step_size(chain.adaptation)))
            return _Tuning(system, diagonal, None, False), restarted
        signs = draw_signs(FIXED_SEED, 0, chain.x.shape, float)
        if prior.apply(signs).shape != signs.shape:
            return _Tuning(system, diagonal, None, False), chain
        is_orthogonal = norm(prior.apply_adjoint(prior.apply(signs)) - signs) < 0.01 * norm(signs)
        rotated = estimate_diagonal(
            lambda c: system.apply_jacobian(prior.apply_adjoint(c)), system.latent, DIAGONAL_PROBE_COUNT
        )
        return _Tuning(system, diagonal, rotated, is_orthogonal), chain

    def take_step(self, tuning: _Tuning, chain: _Chain, key: Key[Array, ""], is_adapting: Array) -> _Chain:
        prior, (scale_key, weight_key, key) = self.problem.prior, jax.random.split(key, 3)
        c, is_starting = prior.apply(chain.x), chain.age < START_STEP_COUNT
        latent = (
            _update_scale(prior, c, chain.scale_latent, scale_key, is_starting)
            if prior.is_learnt
            else chain.scale_latent
        )
        scale = prior.compute_scale(latent)
        weights = (
            jnp.where(chain.age == 0, 1, _draw_precisions(prior, c / scale, weight_key, is_starting))
            / scale**2
        )
        diagonal = tuning.diagonal + prior.compute_normal_diagonal(weights)
        diagonal = jnp.maximum(diagonal, 1e-3 / jnp.mean(1 / weights))
        chain = chain._replace(scale_latent=latent, age=chain.age + 1)
        if self.problem.is_quadratic:
            x, has_converged = _draw_signal(prior, tuning, weights, diagonal, chain.x, key)
            return chain._replace(x=x, has_failed=~has_converged | (chain.has_failed & ~is_adapting))

        def compute_energy(x: Signal) -> Array:
            return self.problem.compute_energy(x) + jnp.sum(weights * prior.apply(x) ** 2) / 2

        x, adaptation = take_hamiltonian_step(
            compute_energy,
            lambda y: y * jax.lax.rsqrt(diagonal),
            2.0,
            chain.x,
            chain.adaptation,
            key,
            is_adapting,
        )
        return chain._replace(x=x, adaptation=adaptation)

    def read_draw(self, tuning: _Tuning, chain: _Chain, key: Key[Array, ""]) -> Draw:
        prior = self.problem.prior
        parameters = {"prior.scale": prior.compute_scale(chain.scale_latent)} if prior.is_learnt else {}
        return Draw(chain.x.reshape(prior.shape), parameters)

    def describe_result(self, carry: PyTree) -> tuple[Problem, PyTree, Faults]:
        problem, x = self.problem, carry.chains.x[0]
        faults = problem.find_faults(jnp.where(jnp.isfinite(x).all(), x, problem.find_start()))
        ones = problem.make_zeros() + 1
        is_offset_free = ~problem.prior.apply(ones).any() & ~problem.linearise(x).apply_jacobian(ones).any()
        return (
            problem.problem,
            None,
            merge_faults(faults, {NOT_DETERMINED: carry.chains.has_failed.any() | is_offset_free}),
        )


def _draw_precisions(prior: SparsityPrior, c: Coefficients, key: Array, is_laplace: Array) -> Coefficients:
    """Return the precisions given the coefficients `c`, both in units of the scale."""
    normal_key, uniform_key, gamma_key = jax.random.split(key, 3)
    # An inverse Gaussian (Michael, Schucany and Haas 1976), in a form with no cancellation.
    mean = 1 / jnp.maximum(jnp.abs(c), MIN_COEFFICIENT)
    t = mean * jax.random.normal(normal_key, c.shape) ** 2 / 2
    ratio = 1 + t + jnp.sqrt(t * (t + 2))
    laplace = jnp.where(
        jax.random.uniform(uniform_key, c.shape) * (1 + ratio) < ratio, mean / ratio, mean * ratio
    )
    if prior.dof is None:
        return laplace
    return jnp.where(
        is_laplace,
        laplace,
        2 * jax.random.gamma(gamma_key, (prior.dof + 1) / 2, c.shape) / (prior.dof + c**2),
    )


def _update_scale(
    prior: SparsityPrior, c: Coefficients, latent: Array, key: Array, is_starting: Array
) -> Array:
    """Return the scale's next latent, given the coefficients alone. It waits for a first signal."""
    rank = prior.rank

    def compute_energy(latent: Array) -> Array:
        scale = prior.compute_scale(latent)
        return latent**2 / 2 + rank * jnp.log(scale) + prior.compute_penalty(c, scale).sum()

    def take_step(state: tuple[Array, Array], numbers: Array) -> tuple[tuple[Array, Array], None]:
        # The width is random, from that of the hyperprior to that which `rank` values allow.
        trial = state[0] + 3 * (2 * numbers[0] - 1) * (4 * rank) ** (-numbers[1] / 2)
        energy = compute_energy(trial)
        is_accepted = (jnp.log(numbers[2]) < state[1] - energy) & ~is_starting
        return (jnp.where(is_accepted, trial, state[0]), jnp.where(is_accepted, energy, state[1])), None

    return jax.lax.scan(
        take_step, (latent, compute_energy(latent)), jax.random.uniform(key, (SCALE_STEP_COUNT, 3))
    )[0][0]


def _draw_signal(
    prior: SparsityPrior, tuning: _Tuning, weights: Coefficients, diagonal: Signal, x: Signal, key: Array
) -> tuple[Signal, Array]:
    """Return a draw from the Gaussian conditional, by CG from the last, `x`, and whether that converged."""
    system = tuning.system
    prior_noise, noise = jnp.split(jax.random.normal(key, (len(weights) + system.data_size,)), [len(weights)])
    b = system.apply_adjoint(system.whitened_data - system.apply_jacobian(x) + noise)
    b += prior.apply_adjoint(jnp.sqrt(weights) * prior_noise - weights * prior.apply(x))

    def apply_precision(v: Signal) -> Signal:
        return apply_information(system, v) + prior.apply_adjoint(weights * prior.apply(v))

    def precondition(r: Signal) -> Signal:
        if (rotated := tuning.coefficient_diagonal) is None:
            return r / diagonal
        return jax.lax.cond(
            tuning.is_orthogonal,
            lambda: prior.apply_adjoint(prior.apply(r) / (weights + rotated)),
            lambda: r / diagonal,
        )

    change, report, _ = solve_cg(
        apply_precision,
        b,
        precondition,
        atol=jnp.inf,
        rtol=DRAW_RTOL,
        max_steps=DEFAULT_MAX_STEPS,
        safety_factor=SAFETY_FACTOR,
    )
    return x + change, report.converged
