"""A problem whose prior describes the signal itself. Signals are flat real vectors here."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import make_zeros, norm
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import SignalModel
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.problem.checks import NOT_FINITE
from jaxinv.problem.flat_prior import FlatPrior
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.tracing.linearity import Linearity, classify_linearity

POWER_STEP_COUNT = 20

type Signal = Float[Array, " size"]


class SignalProblem(eqx.Module):
    """The likelihood as a function of the signal, and the prior."""

    problem: Problem
    is_quadratic: bool = eqx.field(static=True)
    """Whether the noise is Gaussian and the responses are proven linear."""

    @classmethod
    def build(cls, prior: SignalPrior, likelihood: Likelihood) -> "SignalProblem":
        """Validate the types and shapes, and convert the closures of any functions."""
        # The prior's own scale may be a distribution, which `Problem.build` would refuse.
        model = SignalModel(prior.convert_closures())
        sensors = Problem.build(FlatPrior(make_zeros(model.domain)), likelihood).likelihood
        is_affine = classify_linearity(sensors.predict, model.domain) <= Linearity.AFFINE
        return cls(Problem(model, sensors, None), sensors.is_gaussian and is_affine)

    @property
    def prior(self) -> Any:
        """The `SignalPrior`."""
        return self.problem.prior.prior  # pyright: ignore

    def make_zeros(self) -> Signal:
        """Return a signal of zeros."""
        return jnp.zeros(self.prior.shape).ravel()

    def compute_energy(self, x: Signal) -> Float[Array, ""]:
        """Return `-log p(d | x)` up to a constant; infinity where it is not finite."""
        energy = self.problem.likelihood.energy(x.reshape(self.prior.shape))
        return jnp.where(jnp.isnan(energy), jnp.inf, energy)

    def linearise(self, x: Signal) -> LinearSystem:
        """Return the whitened data `d` and the map `J` for which the energy near `x` is `|d - J x|² / 2`."""
        position = None if self.is_quadratic else x.reshape(self.prior.shape)
        return LinearSystem.from_problem(Problem(self.problem.prior, self.problem.likelihood, position))

    def find_start(self) -> Signal:
        """Return zeros or, if the energy is not finite there, as for a rate of counts, ones."""
        zeros = self.make_zeros()
        return zeros if self.is_quadratic else zeros + ~jnp.isfinite(self.compute_energy(zeros))

    def find_faults(self, x: Signal) -> Faults:
        """Return the faults of the prior, the data, and the predictions for `x`."""
        return merge_faults(
            self.prior.faults(),
            self.problem.likelihood.faults(x.reshape(self.prior.shape)),
            {NOT_FINITE: ~jnp.isfinite(self.compute_energy(x))},
        )


def apply_information(system: LinearSystem, x: Signal) -> Signal:
    """Return `J^T J x`, for the `system` of a `SignalProblem`."""
    signal = x.reshape(system.core.domain.shape)
    return jnp.asarray(sum(term.apply_normal(signal) for term in system.terms)).ravel()


def bound_information(system: LinearSystem) -> Float[Array, ""]:
    """Return about the largest eigenvalue of `J^T J`."""

    def take_step(_: Array, x: Signal) -> Signal:
        return apply_information(system, x / jnp.where(norm(x) > 0, norm(x), 1))

    return norm(
        jax.lax.fori_loop(
            0, POWER_STEP_COUNT, take_step, 0.5 + draw_signs(FIXED_SEED, 0, system.latent.shape, float)
        )
    )
