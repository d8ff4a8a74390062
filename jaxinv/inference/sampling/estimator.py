"""Posterior samples for any prior and likelihood."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxinv.core.arrays import count_reals, is_traced
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.info import Info, encode_route
from jaxinv.core.random import make_key, make_seed
from jaxinv.core.status import Status
from jaxinv.inference.lmmse.from_model import prepare_prior
from jaxinv.inference.posterior import EmpiricalPosterior
from jaxinv.inference.sampling.base import Sampler, SamplingState
from jaxinv.inference.sampling.chains import BATCHES_PER_CHAIN, CHAIN_COUNT, MIN_EFFECTIVE_SHARE
from jaxinv.inference.sampling.generative import GenerativeSampler
from jaxinv.inference.sampling.gibbs import GibbsSampler
from jaxinv.inference.sampling.langevin import LangevinSampler
from jaxinv.inference.sampling.particles import ParticleSampler
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.priors.mixture import Mixture
from jaxinv.priors.mixture_denoiser import MixtureDenoiser
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.priors.sparsity import SparsityPrior
from jaxinv.problem.checks import check_sample_count, check_sample_memory
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.signal_space import SignalProblem
from jaxinv.solvers.settings import Settings, convert_max_steps
from jaxinv.spaces.embedding_faults import drop_embedding_faults
from jaxinv.tracing.loop import run_loop

MIN_DRAW_COUNT = 128  # fewer cannot show whether they are correlated
MAX_R_HAT = 1.2  # chance alone gives 1.1 among the entries of an image
DIVERGED = Fault(
    Status.not_finite,
    "The samples are NaN or infinite. Make the model finite and differentiable wherever the prior allows the "
    "signal; for a denoiser, raise min_std to a level at which it is reliable.",
)
UNFINISHED = Fault(
    Status.max_steps_reached,
    "The samples are too correlated within max_steps: the effective sample size is below a quarter of them, "
    "or R-hat is above 1.2. Raise max_steps, use optimize_kl or estimate_map, or pass throw=False to "
    "inspect them.",
)


class SamplingLoop(eqx.Module):
    """`sample_posterior` in parts, for checkpoints. The arguments are the same."""

    sampler: Sampler
    settings: Settings
    sample_count: int = eqx.field(static=True)

    def __init__(
        self,
        prior: Any,
        likelihood: Likelihood,
        *,
        n_samples: int,
        max_steps: int | None = None,
        throw: bool = True,
    ) -> None:
        if operator.index(n_samples) < 2:
            raise ValueError(f"n_samples must be at least 2, got {n_samples}.")
        if isinstance(prior, Mixture):
            prior = MixtureDenoiser(cast("Mixture", prepare_prior(prior, likelihood)))
        self.sampler, self.sample_count = _select_sampler(prior, likelihood), n_samples
        self.settings = Settings(
            max_steps=convert_max_steps(max_steps, self.sampler.default_max_steps), throw=throw
        )
        size = count_reals(
            prior.infer_value_shapes() if isinstance(prior, SignalPrior) else self.sampler.family.domain  # pyright: ignore
        )  # pyright: ignore
        check_sample_memory(self.draw_count, 4 * size)

    @property
    def draw_count(self) -> int:
        """The number of draws that are diagnosed, of which the samples are a subset."""
        count = max(self.sample_count, MIN_DRAW_COUNT)
        return count + -count % (CHAIN_COUNT * BATCHES_PER_CHAIN)

    def start(self, key: Key[Array, ""]) -> SamplingState:
        """Return the state before the first round."""
        check_sample_count(2, key)
        state, faults = _init_state(self, key)
        return state if is_traced(state) else raise_on_fault(state, faults, self.settings.throw)

    def run(
        self, state: SamplingState, labels: Any, on_step: Callable[[SamplingState], None] | None = None
    ) -> EmpiricalPosterior:
        """Run rounds from `state`, and return the posterior. `on_step` gets each concrete state."""
        loop = _refuse_derivative(self) if is_traced(self) else self
        state = run_loop(_is_running, _run_round, state, loop, name="sample_posterior", on_step=on_step)
        posterior, faults = _build_posterior(loop, state)
        return dataclasses.replace(raise_on_fault(posterior, faults, self.settings.throw), labels=labels)


def sample_posterior(
    prior: Any,
    likelihood: Likelihood,
    *,
    key: Key[Array, ""],
    n_samples: int,
    max_steps: int | None = None,
    throw: bool = True,
) -> EmpiricalPosterior:
    """Draw asymptotically exact samples of the posterior, by a method that it selects and tunes.

    It runs until the effective sample size of every entry is a quarter of `n_samples`. It has no derivative.

    Args:
        prior: A differentiable `Model`, a dict of them, a `Mixture`, a `SparsityPrior`, a `TotalVariation` or
            a `DenoiserPrior`. Parameters given as distributions are sampled too.
        likelihood: Any, with any differentiable responses. With a prior that is not a `Model`, its
            parameters must be numbers.
        key: A random key.
        n_samples: At least 2. Fewer than 128 take as long as 128.
        max_steps: The most steps of each chain, beyond the first draws: 20,000 by default, or 500,000 for a
            denoiser, whose steps are cheap.
        throw: If false, a failure sets `.info.status` and raises no error. True by default.

    Returns:
        A posterior whose `mean` and `std` are those of its equally weighted `samples`. Its `.info` has the
        `effective_sample_size` and, if there are chains, `r_hat`.

    Raises:
        ValueError: If a shape or an option is invalid.
        InferenceError: If a value is invalid, or the samples are still too correlated at `max_steps`.
    """
    loop = SamplingLoop(prior, likelihood, n_samples=n_samples, max_steps=max_steps, throw=throw)
    return loop.run(loop.start(key), as_sensors(likelihood).get_signal_labels())


def _select_sampler(prior: Any, likelihood: Likelihood) -> Sampler:
    if not isinstance(prior, SignalPrior):
        return GenerativeSampler(ProblemFamily.build(prior, likelihood, is_variational=True).prepare())
    problem = SignalProblem.build(prior, likelihood)
    if isinstance(prior, SparsityPrior):
        return GibbsSampler(problem)
    return ParticleSampler(problem) if ParticleSampler.is_applicable(problem) else LangevinSampler(problem)


@eqx.filter_custom_jvp
def _refuse_derivative(loop: SamplingLoop) -> SamplingLoop:
    return loop


@_refuse_derivative.def_jvp
def _raise_on_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "sample_posterior has no derivative. Apply jax.lax.stop_gradient to its arguments, or differentiate "
        "estimate_map or optimize_kl."
    )


@jit
def _init_state(loop: SamplingLoop, key: Key[Array, ""]) -> tuple[SamplingState, Faults]:
    seed_key, key = jax.random.split(key)
    carry, draw = loop.sampler.init_carry(key)
    draws = jax.tree.map(lambda x: jnp.zeros((loop.draw_count, *x.shape), x.dtype), draw)
    count, zero = jnp.zeros((), int), jnp.zeros(())
    state = SamplingState(carry, draws, make_seed(seed_key), count, count, count, zero, zero + 1)
    return state, drop_embedding_faults(loop.sampler.describe_result(carry)[2])


def _has_converged(loop: SamplingLoop, state: SamplingState) -> Array:
    return (state.effective_sample_size >= MIN_EFFECTIVE_SHARE * loop.draw_count) & (state.r_hat <= MAX_R_HAT)


@jit
def _is_running(loop: SamplingLoop, state: SamplingState) -> Array:
    has_steps = (state.next_steps == 0) | (state.steps + state.next_steps <= loop.settings.max_steps)
    return has_steps & ~_has_converged(loop, state) & ~jnp.isnan(state.effective_sample_size)


@jit
def _run_round(loop: SamplingLoop, state: SamplingState) -> SamplingState:
    key = jax.random.fold_in(make_key(state.seed), state.round_count)
    new = loop.sampler.run_round(state, key, loop.settings.max_steps)._replace(
        round_count=state.round_count + 1
    )
    return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state)


@jit
def _build_posterior(loop: SamplingLoop, state: SamplingState) -> tuple[EmpiricalPosterior, Faults]:
    problem, latent, faults = loop.sampler.describe_result(state.carry)
    failures = {DIVERGED: jnp.isnan(state.effective_sample_size)}, {UNFINISHED: ~_has_converged(loop, state)}
    faults, index = (
        merge_faults(faults, *failures),
        np.arange(loop.sample_count) * loop.draw_count // loop.sample_count,
    )
    samples, parameters = jax.tree.map(lambda x: x[index], state.draws)
    effective = jnp.minimum(state.effective_sample_size, loop.sample_count)
    info = Info.from_faults(
        faults,
        state.steps,
        effective**-0.5,
        route_code=encode_route(loop.sampler.route),
        effective_sample_size=effective,
        r_hat=state.r_hat if loop.sampler.has_chains else None,
    )
    mean = jax.tree.map(lambda x: x.mean(0), samples)
    posterior = EmpiricalPosterior(
        mean,
        mean if latent is None else latent,
        samples,
        info,
        problem,
        loop.settings,
        state.seed,
        parameters=parameters,
    )
    return posterior, faults
