"""The marginal density `p(d)` of the data, whose derivatives give the posterior moments."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, flatten
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.inference.lmmse.from_model import lmmse
from jaxinv.inference.wiener import solve_problem
from jaxinv.likelihoods.base import Sensors, get_sensor_arrays, replace_sensor_arrays
from jaxinv.problem.checks import check_solution
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import RightHandSide
from jaxinv.solvers.rounding import find_data_rounding_faults
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Settings


class Marginal(eqx.Module):
    """A marginal density. Results have the signal's shape, or in data space one array for each sensor."""

    @abc.abstractmethod
    def compute_score(self) -> tuple[PyTree, Faults]:
        """Return `∇ log p(d)`."""

    @abc.abstractmethod
    def compute_mean(self, space: str) -> tuple[PyTree, Faults]:
        """Return `E[s | d]` if `space` is `"signal"`, and `E[R s | d]` if it is `"data"`."""

    @abc.abstractmethod
    def compute_cov(self, space: str, diagonal: bool) -> tuple[PyTree, Faults]:
        """Return the posterior covariance in `space`, or only the variances if `diagonal`."""


def as_score(gradient: PyTree) -> PyTree:
    """Convert the output of `jax.grad` to a score, which is `(∂/∂Re + i ∂/∂Im) / 2` for complex data."""
    return jax.tree.map(lambda g: g.conj() / 2 if jnp.iscomplexobj(g) else g, gradient)


class PriorMarginal(Marginal):
    """The marginal that a prior and a likelihood define.

    The posterior mean `m` satisfies `d + N score = R m`. This class evaluates the right-hand side, which
    has no cancellation at high noise and also covers unmeasured data and the null space of `R`.
    """

    problem: Problem

    @abc.abstractmethod
    def condition(self, system: LinearSystem) -> tuple[Array, Array, Faults]:
        """Return `log p(d)` up to a constant, and the posterior mean of the flattened latents of `system`."""

    def compute_score(self) -> tuple[PyTree, Faults]:
        def compute_log_marginal(data: tuple[Array, ...]) -> tuple[Array, PyTree]:
            system = LinearSystem.from_problem(
                Problem(self.problem.prior, replace_sensor_arrays(self.problem.likelihood, data), None)
            )
            value, *auxiliary = self.condition(system)
            return value, auxiliary

        gradient, (latent, faults) = jax.grad(compute_log_marginal, has_aux=True)(
            get_sensor_arrays(self.problem.likelihood)
        )
        return as_score(gradient), self.faults(LinearSystem.from_problem(self.problem), latent, faults)

    def compute_mean(self, space: str) -> tuple[PyTree, Faults]:
        system = LinearSystem.from_problem(self.problem)
        _, latent, faults = self.condition(system)
        return self.project_signal(system.compute_signal(latent), space), self.faults(system, latent, faults)

    def project_signal(self, signal: PyTree, space: str) -> PyTree:
        """Return `signal`, or its noiseless data `R s` if `space` is `"data"`."""
        return signal if space == "signal" else self.problem.likelihood.predict(signal)

    def faults(self, system: LinearSystem, latent: Float[Array, " unknown"], solver_faults: Faults) -> Faults:
        """Return the faults of the inputs, followed by `solver_faults` and those of rounding."""
        return merge_faults(
            check_solution(self.problem, system, latent, solver_faults), find_data_rounding_faults(system)
        )


class GaussianMarginal(PriorMarginal):
    """The marginal under a linear model: `-2 log p(d) = min(|xi|² + |d - J xi|²) + const`."""

    settings: Settings

    def condition(self, system: LinearSystem) -> tuple[Array, Array, Faults]:
        inverse = invert_system(system, self.settings, is_reused=False)
        latent, report, *_ = inverse.solve(RightHandSide(gain=jnp.ones(())))
        residual = system.whitened_data - system.apply_jacobian(latent)
        return -(jnp.sum(latent**2) + jnp.sum(residual**2)) / 2, latent, inverse.find_faults(report)

    def compute_mean(self, space: str) -> tuple[PyTree, Faults]:
        (signal, *_), faults = solve_problem(self.problem, self.settings, None, 0)
        return self.project_signal(signal, space), faults

    def compute_cov(self, space: str, diagonal: bool) -> tuple[PyTree, Faults]:
        prior, likelihood = self.problem.prior, self.problem.likelihood
        if space == "data":  # the noiseless data become the signal
            prior = prior.map(likelihood.predict)
            parts = (s.likelihood.amend(lambda y, i=i: y[i]).parts[0] for i, s in enumerate(likelihood.parts))
            likelihood = Sensors(tuple(parts))
        estimate = lmmse(prior, likelihood, **self.settings.get_options(), throw=False)
        value = jax.tree.map(jnp.square, estimate.std) if diagonal else estimate.cov
        message = "The solves for the covariance did not converge. Raise max_steps or tol, or enable float64."
        return value, merge_faults(
            self.compute_mean(space)[1],
            {Fault(Status.max_steps_reached, message): jnp.isnan(flatten(value)).any()},
        )
