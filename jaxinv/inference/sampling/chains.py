"""Markov chains whose draws are thinned further in each round, until they are nearly independent."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree, compute_scale, count_reals, flatten, infer_shapes, make_zeros
from jaxinv.inference.sampling.base import Draw, Sampler, SamplingState
from jaxinv.tracing.batching import map_solves

CHAIN_COUNT = 4
BATCHES_PER_CHAIN = 4  # with 16 in all, chance alone rarely gives an entry a correlation time of 4
WARM_UP_LENGTH = 20  # the least number of thinned steps that a round discards; otherwise it is a quarter
MIN_EFFECTIVE_SHARE = 0.25


class _Carry(NamedTuple):
    chains: PyTree
    thinning: Array


class ChainSampler(Sampler):
    """A transition kernel. Each round tunes it, discards some steps, and then holds it fixed."""

    warm_up_round_count: ClassVar[int] = 0
    """The first rounds, which keep no draw."""
    first_thinning: ClassVar[int] = 1

    @abc.abstractmethod
    def init_chain(self, key: Key[Array, ""]) -> PyTree:
        """Return a random start."""

    @abc.abstractmethod
    def tune_kernel(self, chain: Any, thinning: Array) -> tuple[PyTree, PyTree]:
        """Return the kernel's constants for one round, and the chain with any adaptation restarted."""

    @abc.abstractmethod
    def take_step(self, tuning: Any, chain: Any, key: Key[Array, ""], is_adapting: Array) -> PyTree:
        """Return the chain after one transition."""

    @abc.abstractmethod
    def read_draw(self, tuning: Any, chain: Any, key: Key[Array, ""]) -> Draw:
        """Return the chain's present values."""

    def init_carry(self, key: Key[Array, ""]) -> tuple[_Carry, Draw]:
        chains = jax.lax.map(lambda key: self.init_chain(key), jax.random.split(key, CHAIN_COUNT))
        first, thinning = jax.tree.map(lambda x: x[0], chains), jnp.asarray(self.first_thinning, int)
        draw = infer_shapes(lambda: self.read_draw(*self.tune_kernel(first, thinning), key))
        return _Carry(chains, thinning), make_zeros(draw)

    def run_round(self, state: SamplingState, key: Key[Array, ""], max_steps: Array) -> SamplingState:
        (chains, thinning), draw_count = state.carry, len(jax.tree.leaves(state.draws)[0])
        length = draw_count // CHAIN_COUNT
        warm_up = max(length // 4, WARM_UP_LENGTH)
        is_kept = state.round_count >= self.warm_up_round_count
        count = jnp.where(is_kept, warm_up + length, WARM_UP_LENGTH)

        def run_chain(pair: tuple[PyTree, Array]) -> tuple[PyTree, Draw]:
            (tuning, chain), key = self.tune_kernel(pair[0], thinning), pair[1]

            def add_draw(i: Array, pair: tuple[PyTree, Draw]) -> tuple[PyTree, Draw]:
                step_key, draw_key = jax.random.split(jax.random.fold_in(key, i))
                chain = jax.lax.fori_loop(
                    0,
                    thinning,
                    lambda j, x: self.take_step(tuning, x, jax.random.fold_in(step_key, j), i < warm_up),
                    pair[0],
                )
                draw = self.read_draw(tuning, chain, draw_key)
                return chain, jax.tree.map(
                    lambda x, new: x.at[jnp.maximum(i - warm_up, 0)].set(new), pair[1], draw
                )

            zeros = make_zeros(jax.tree.map(lambda x: x[:length], state.draws))
            return jax.lax.fori_loop(0, count, add_draw, (chain, zeros))

        size = count_reals(chains) // CHAIN_COUNT
        chains, draws = map_solves(run_chain, (chains, jax.random.split(key, CHAIN_COUNT)), size)
        effective, r_hat = diagnose_chains(jax.vmap(jax.vmap(flatten))(draws))
        steps = state.steps + count * thinning
        growth = jnp.where(is_kept, jnp.clip(1.5 * MIN_EFFECTIVE_SHARE * draw_count / effective, 2, 4), 1)
        affordable = jnp.maximum((max_steps - steps) // (warm_up + length), thinning + is_kept)
        thinning = jnp.minimum(jnp.ceil(jnp.nan_to_num(growth, nan=1) * thinning), affordable).astype(
            thinning.dtype
        )
        return state._replace(
            carry=_Carry(chains, thinning),
            draws=jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), draws),
            steps=steps,
            next_steps=is_kept * thinning * (warm_up + length),
            effective_sample_size=jnp.where(is_kept, effective, 0),
            r_hat=r_hat,
        )


def diagnose_chains(draws: Float[Array, "chain draw entry"]) -> tuple[Array, Array]:
    """Return the least effective sample size and the greatest R-hat of the entries that vary.

    An entry's correlation time is the greater of two estimates: from consecutive draws, and from batch means,
    which also see a slow part of its variance. Among the thousands of entries of an image, Geyer's estimate
    would exceed the truth several times by chance.
    """
    chain_count, length, _ = draws.shape
    x = draws - draws[0, 0]
    x = x / compute_scale(x, (0, 1))  # pyright: ignore
    x -= x.mean((0, 1))
    variance = jnp.mean(x**2, (0, 1))
    x, is_constant = x * jax.lax.rsqrt(variance), variance == 0
    change = jnp.mean(jnp.diff(x, axis=1) ** 2, (0, 1))
    batches = x.reshape(chain_count * BATCHES_PER_CHAIN, length // BATCHES_PER_CHAIN, -1)
    times = jnp.maximum(4 / change - 1, batches.shape[1] * batches.mean(1).var(0, ddof=1))
    ratios = (length - 1) / length + x.mean(1).var(0, ddof=1) / x.var(1, ddof=1).mean(0)
    time, ratio = (jnp.max(jnp.where(is_constant, 1, y), initial=1) for y in (times, ratios))
    return chain_count * length / time, jnp.sqrt(ratio)
