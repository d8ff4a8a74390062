"""The marginal likelihood of a linear Gaussian model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import flatten, norm
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, has_fault, merge_faults, raise_on_fault
from jaxinv.core.memory import check_memory
from jaxinv.core.status import Status
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import Model
from jaxinv.problem.checks import check_solution
from jaxinv.problem.conditioning import expand_earlier_data
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import MANY_SOLVES, PosteriorSolver, RightHandSide
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Method, Settings
from jaxinv.solvers.stages import find_stronger_solver

NOISE_KEY_INDEX = 1000  # beyond the keys that `compute_logdet` splits off
NOISE_NOT_DEFINITE = Fault(
    Status.invalid_noise,
    "The noise cov has no finite log-determinant: to working precision it is not positive definite. "
    "Add white noise to it, or enable float64 if it is off.",
)


def log_evidence(
    prior: Model | dict[str, Model],
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    return_error: bool = False,
    n_probes: int | None = None,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> Any:
    """Compute the normalised log marginal likelihood `log p(d) = log N(d; R mu, R S R^H + N)`.

    With an iterative solver, and for correlated noise that is too large for a matrix, its log-determinants
    are stochastic estimates with unbiased gradients. Otherwise it is exact.

    Args:
        prior: A `Model`, or a dict of them, that is linear in its latents.
        likelihood: Gaussian, with linear responses.
        key: For the estimate; a fixed key by default.
        return_error: Whether to return the standard error too. False by default.
        n_probes: An even number; more give a smaller error. By default, for pixels or points of one
            field, as many as give one nat at 20,000 data; otherwise from 254 up to 4,096 data, to 4; and
            for the noise's determinant 64, or 32 beyond 4,096 data.
        tol: The error allowed in the posterior mean, in posterior standard deviations; 0.01 by default.
        method: `"auto"` (the default), `"dense"`, `"cg"`, `"data"` or a `CG`.
        max_steps: The most CG steps for one solve; 5,000 by default.
        throw: If false, a failure gives NaN and raises no error. True by default.

    Returns:
        A scalar in nats or, if `return_error`, that and its standard error, which is zero if it is exact.

    Raises:
        ValueError: If a shape or an option is invalid.
        InferenceError: If a value is invalid, the model is not linear, or a solve fails.
    """
    if n_probes is not None and n_probes < 2:
        raise ValueError(f"n_probes must be at least 2, not {n_probes}.")
    check_memory(f"n_probes={n_probes}", n_probes or 0, "Use fewer probes.")
    prior, likelihood, _, earlier = expand_earlier_data(prior, likelihood)
    problem = Problem.build(prior, likelihood)
    settings = Settings(tol, max_steps, method, throw, lambda: problem.prior.domain)
    key = jax.random.key(0) if key is None else key
    result, faults = compute_evidence(
        problem, settings, key, n_probes, find_stronger_solver(problem, settings)
    )
    value, error = raise_on_fault(result, faults, throw)
    if earlier is not None:  # p(new | earlier) = p(new, earlier) / p(earlier)
        result, faults = compute_evidence(earlier, settings, jax.random.fold_in(key, 1), n_probes)
        earlier_value, earlier_error = raise_on_fault(result, faults, throw)
        value, error = value - earlier_value, jnp.hypot(error, earlier_error)
    return (value, error) if return_error else value


@jit(static_argnums=3)
def compute_evidence(
    problem: Problem,
    settings: Settings,
    key: Array,
    probe_count: int | None,
    solver: PosteriorSolver | None = None,
) -> tuple[tuple[Array, Array], Faults]:
    """Return the log evidence, which is NaN after a fault, with its standard error, and the faults."""
    value, error, faults = compute_unchecked_evidence(problem, settings, key, probe_count, solver)
    return (jnp.where(has_fault(faults), jnp.nan, value), error), faults


def compute_unchecked_evidence(
    problem: Problem,
    settings: Settings,
    key: Array,
    probe_count: int | None,
    solver: PosteriorSolver | None = None,
) -> tuple[Array, Array, Faults]:
    """Return the log evidence, its standard error and the faults, whether or not any applies."""
    system = LinearSystem.from_problem(problem)
    inverse = Inverse(system, solver, settings) if solver else invert_system(system, settings, MANY_SOLVES)
    latent, report, *_ = inverse.solve(RightHandSide(gain=jnp.ones(())))
    logdet, error, logdet_faults = inverse.solver.compute_logdet(system, settings, key, probe_count)
    constant, constant_error = _estimate_normalisation(
        system, jax.random.fold_in(key, NOISE_KEY_INDEX), probe_count
    )
    failures = merge_faults(
        inverse.find_faults(report), logdet_faults, {NOISE_NOT_DEFINITE: ~jnp.isfinite(constant)}
    )
    faults = check_solution(problem, system, latent, failures)
    value = constant - _compute_energy(system, latent) - logdet / 2
    return value, jnp.hypot(*jax.lax.stop_gradient((error / 2, constant_error))), faults


def _estimate_normalisation(system: LinearSystem, key: Array, probe_count: int | None) -> tuple[Array, Array]:
    """Return the sum of each sensor's `-log det(2π N) / 2`, and its standard error."""
    estimates = [
        term.noise.estimate_normalisation(
            jnp.iscomplexobj(term.innovation), jax.random.fold_in(key, index), probe_count
        )
        for index, term in enumerate(system.terms)
    ]
    values, errors = (jnp.stack(column) for column in zip(*estimates, strict=True))
    return values.sum(), norm(errors)


def _compute_energy(system: LinearSystem, latent: Array) -> Array:
    """Return `(|xi|² + |d - J xi|²) / 2`."""
    signal, total = system.synthesise(latent), jnp.sum(latent**2)
    for term in system.terms:
        misfit = term.innovation - term.respond(signal)
        total += jnp.sum(flatten(misfit) * flatten(term.noise.apply_precision(misfit)))
    return total / 2
