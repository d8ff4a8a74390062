"""The protocol of a sampler, which runs in rounds until its draws are informative enough."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, Int, Key

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Faults
from jaxinv.core.random import Seed
from jaxinv.problem.problem import Problem


class Draw(NamedTuple):
    """The values that a posterior reports."""

    signal: PyTree
    parameters: dict[str, Array]


class SamplingState(NamedTuple):
    """The state between rounds: a pytree of arrays."""

    carry: PyTree
    """The sampler's own."""
    draws: Draw
    """With a leading axis of length `SamplingLoop.draw_count`."""
    seed: Seed
    round_count: Int[Array, ""]
    steps: Int[Array, ""]
    next_steps: Int[Array, ""]
    """Those of the next round."""
    effective_sample_size: Float[Array, ""]
    r_hat: Float[Array, ""]

    @property
    def error(self) -> Float[Array, ""]:
        """The Monte Carlo error of the mean, in posterior σ, at the worst entry."""
        return self.effective_sample_size**-0.5


class Sampler(eqx.Module):
    """A method of sampling, with its problem."""

    route: ClassVar[str]
    default_max_steps: ClassVar[int] = 20_000
    has_chains: ClassVar[bool] = True

    @abc.abstractmethod
    def init_carry(self, key: Key[Array, ""]) -> tuple[PyTree, Draw]:
        """Return the carry before the first round, and one draw, whose values need not be used."""

    @abc.abstractmethod
    def run_round(self, state: SamplingState, key: Key[Array, ""], max_steps: Array) -> SamplingState:
        """Return the state with new `draws`, and all that describes them."""

    @abc.abstractmethod
    def describe_result(self, carry: PyTree) -> tuple[Problem, PyTree, Faults]:
        """Return the problem and the latents of a posterior, and the faults of the model."""
