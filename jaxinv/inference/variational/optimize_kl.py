"""Variational inference for nonlinear models, other likelihoods and learnt parameters."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, count_reals, flatten, is_traced
from jaxinv.core.compilation import jit
from jaxinv.core.faults import (
    Fault,
    Faults,
    drop_faults,
    has_fault,
    mask_faults,
    merge_faults,
    raise_on_fault,
)
from jaxinv.core.info import Info
from jaxinv.core.modules import replace_fields
from jaxinv.core.random import make_seed
from jaxinv.core.status import Status
from jaxinv.inference.variational.derivatives import attach_derivative
from jaxinv.inference.variational.sample_posterior import Approximation, SamplePosterior
from jaxinv.inference.variational.start import match_start, transfer_latents
from jaxinv.inference.variational.state import VariationalState, make_initial_state
from jaxinv.inference.variational.step import take_step
from jaxinv.likelihoods.base import Likelihood, Sensors
from jaxinv.optimize.anderson import AndersonHistory
from jaxinv.priors.model import ModelLike
from jaxinv.problem.checks import NOT_FINITE, check_sample_count, check_sample_memory
from jaxinv.problem.conditioning import expand_earlier_data
from jaxinv.problem.embedding_check import compute_embedding_faults, enlarge_fields, needs_enlarging
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import DEFAULT_MAX_STEPS, Method, Settings, convert_max_steps
from jaxinv.spaces.embedding_faults import drop_embedding_faults
from jaxinv.tracing.batching import map_sequentially
from jaxinv.tracing.loop import run_loop

DEFAULT_OUTER_STEPS = 200  # a chosen limit, far above the tens of steps that the examples take
MAX_PARAMETERS = 512  # each takes a solve in every step, and holds a vector of latents
VARIANTS = ("geovi", "mgvi")
UNFINISHED = Fault(
    Status.max_steps_reached,
    "The iteration did not converge within max_steps. Raise max_steps, tol or n_samples, "
    "give a better position, or pass throw=False to inspect the result.",
)


class Variational(eqx.Module):
    """`optimize_kl` with the loop left to the caller: `init`, then `step` or `run`, then `posterior`.

    The arguments, their defaults and the errors are those of `optimize_kl`.
    """

    family: ProblemFamily
    settings: Settings
    earlier: Problem | None
    n_samples: int = eqx.field(static=True)
    variant: str = eqx.field(static=True)

    def __init__(
        self,
        prior: ModelLike,
        likelihood: Likelihood,
        *,
        n_samples: int,
        variant: str = "geovi",
        tol: float = 0.1,
        method: Method = "auto",
        max_steps: int | None = None,
        throw: bool = True,
    ) -> None:
        if variant not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, not {variant!r}.")
        self.family = ProblemFamily.build(prior, likelihood, is_variational=True).prepare()
        self.earlier = expand_earlier_data(prior, likelihood).earlier
        self.n_samples, self.variant = n_samples, variant
        if self.family.parameter_count > MAX_PARAMETERS:
            raise ValueError(
                f"Each learnt parameter takes a solve in every step, so there may be {MAX_PARAMETERS}, not "
                f"{self.family.parameter_count}. "
                "Make large unknown arrays part of the signal, in a dict of models."
            )
        self.settings = Settings(
            tol, convert_max_steps(max_steps, DEFAULT_OUTER_STEPS), method, throw, lambda: self.family.domain
        )

    def init(self, key: Array, position: PyTree = None) -> VariationalState:
        """Return the first state.

        Args:
            key: Fixes the draws for all steps.
            position: The latents to start from. By default a small random point.
        """
        check_sample_count(self.n_samples, key)
        check_sample_memory(self.n_samples, count_reals(self.family.domain))
        if position is not None:
            position = flatten(
                Problem.build(
                    self.family.build_prepared_problem(jnp.zeros(self.family.parameter_count)).prior,
                    Sensors(()),
                    position,
                ).position
            )
        return _init_state(self, key, position)

    def step(self, state: VariationalState) -> VariationalState:
        """Return the next state. The iteration has converged once `state.error <= tol`."""
        return _take_step(self, state)

    def unfinished(self, state: VariationalState) -> Array:
        """Return whether the iteration has neither converged nor failed, and has steps left."""
        return (state.error > self.settings.tol) & (state.steps < self.settings.max_steps)

    def run(
        self, state: VariationalState, on_step: Callable[[VariationalState], None] | None = None
    ) -> VariationalState:
        """Take steps while the state is `unfinished`; return the last. `on_step` gets each concrete one."""
        name = "optimize_kl" if self.n_samples else "laplace"
        loop = jax.lax.stop_gradient(self) if is_traced(self) else self
        return run_loop(type(self).unfinished, type(self).step, state, loop, name=name, on_step=on_step)

    def posterior(self, state: VariationalState) -> SamplePosterior:
        """Return the posterior at any `state`. Its `.info` says whether that has converged.

        Its derivatives are those of the fixed point, so they hold only for a converged `state`.

        Raises:
            InferenceError: If a value of the model or the data is invalid, unless `throw` is false.
        """
        posterior, faults = build_posterior(self, state)
        return raise_on_fault(posterior, drop_faults(faults, Status.max_steps_reached), self.settings.throw)


def optimize_kl(
    prior: ModelLike,
    likelihood: Likelihood,
    *,
    key: Array,
    n_samples: int,
    variant: str = "geovi",
    tol: float = 0.1,
    position: PyTree = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> SamplePosterior:
    """Minimise the Kullback-Leibler divergence `KL(q || p(xi | d))`, where `q` is given by samples.

    Args:
        prior: A `Model`, or a dict of them. Parameters given as distributions are inferred too.
        likelihood: Any, with any differentiable responses.
        key: Fixes the draws, which stay the same through all steps.
        n_samples: A positive even number. The mean's sampling error falls as `1 / sqrt(n_samples)`.
        variant: `"geovi"` (the default), whose samples follow a curved posterior, or the cheaper `"mgvi"`.
        tol: It stops once a step moves no pixel or linear summary by more than this many posterior
            standard deviations; 0.1 by default.
        position: The latents to start from, such as an earlier `.latent`. By default a small random point.
        method: `"auto"` (the default), `"dense"`, `"cg"` or a `CG`.
        max_steps: The most outer steps, each of which renews the metric; 200 by default.
        throw: If false, a failure sets `.info.status` and raises no error. True by default.

    Returns:
        The posterior, with `(n_samples, *shape)` in `samples` and any learnt values in `parameters`.

    Raises:
        ValueError: If a shape or an option is invalid, or there are more than 512 learnt parameters.
        InferenceError: If a value is invalid or the iteration does not converge.
    """
    prior, position = match_start(prior, likelihood, position)
    loop = Variational(
        prior,
        likelihood,
        n_samples=n_samples,
        variant=variant,
        tol=tol,
        method=method,
        max_steps=max_steps,
        throw=throw,
    )
    if not n_samples:
        raise ValueError("optimize_kl needs n_samples of at least 2. For the posterior's mode, use laplace.")
    return finish_optimize_kl(prior, likelihood, loop, loop.run(loop.init(key, position)))


def finish_optimize_kl(
    prior: ModelLike, likelihood: Likelihood, loop: Variational, state: VariationalState
) -> SamplePosterior:
    """Return the posterior at the last `state`, after continuing with any larger embedding that it needs."""
    posterior, faults = build_posterior(loop, state)
    # A user's preconditioner has the shape of the present latents.
    if (
        loop.settings.preconditioner
        or not needs_enlarging(faults)
        or (larger := enlarge_fields(prior, dataclasses.replace(posterior.problem, readout=None))) is None
    ):
        return raise_on_fault(posterior, faults, loop.settings.throw)
    family = ProblemFamily.build(larger, likelihood, is_variational=True).prepare()
    loop = eqx.tree_at(lambda loop: loop.family, loop, family)
    centre = flatten(
        transfer_latents(posterior.problem.prior, family.build_problem(state.theta).prior, posterior.latent)
    )
    end = loop.run(
        make_initial_state(centre, family.parameter_count, loop.n_samples, state.seed)._replace(
            theta=state.theta
        )
    )
    return finish_optimize_kl(larger, likelihood, loop, end._replace(steps=state.steps + end.steps))


@jit
def _init_state(loop: Variational, key: Array, centre: Array | None) -> VariationalState:
    (first, second), (loop, centre) = jax.random.split(key), jax.lax.stop_gradient((loop, centre))
    # Zero is a saddle or a maximum of many models, which a gradient method never leaves.
    perturbation = 0.1 * jax.random.normal(first, (count_reals(loop.family.domain),))
    if centre is None:
        centre = perturbation
    elif not loop.n_samples:
        gradient = jax.grad(loop.family.compute_energy, 1)(jnp.zeros(loop.family.parameter_count), centre)
        centre = jnp.where((centre == 0) & (gradient == 0), perturbation, centre)
    state = make_initial_state(centre, loop.family.parameter_count, loop.n_samples, make_seed(second))
    is_invalid = has_fault(drop_embedding_faults(loop.family.find_faults(state.theta, centre)))
    return state._replace(error=jnp.where(is_invalid, jnp.nan, state.error))


@jit
def _take_step(loop: Variational, state: VariationalState) -> VariationalState:
    return map_sequentially(
        lambda loop, s: take_step(loop.family, loop.settings, loop.variant == "geovi", s)
    )(*jax.lax.stop_gradient((loop, state)))


@jit
def build_posterior(loop: Variational, state: VariationalState) -> tuple[SamplePosterior, Faults]:
    """Return the posterior at `state`, and the faults."""
    family, settings = loop.family, loop.settings
    state = attach_derivative(family, settings, loop.variant == "geovi", state)

    def evaluate(point: tuple[Array, Array]) -> PyTree:
        return *family.read_outputs(*point), drop_embedding_faults(family.find_faults(*point))

    points = state.theta[None], state.centre[None]
    if loop.n_samples:
        points = state.theta + state.theta_residuals, state.centre + state.residuals
    samples, parameters, sample_faults = jax.lax.map(evaluate, points)
    termination = {NOT_FINITE: jnp.isnan(state.error), UNFINISHED: ~(state.error <= settings.tol)}
    problem = family.build_problem(state.theta, state.centre)
    # Before convergence the parameters may lie anywhere, so their embedding is not judged.
    embedding = mask_faults(compute_embedding_faults(problem), ~termination[UNFINISHED])
    faults = merge_faults(jax.tree.map(jnp.any, sample_faults), termination, embedding)
    posterior = SamplePosterior(
        mean=jax.tree.map(lambda x: x.mean(0), samples),
        latent=problem.position,
        samples=samples,
        convergence=Info.from_faults(faults, state.steps, state.error, route_code=state.route_code),
        problem=dataclasses.replace(problem, readout=family.build_readout(state.theta)),
        settings=replace_fields(settings, max_steps=jnp.asarray(DEFAULT_MAX_STEPS)),
        seed=state.seed,
        parameters=parameters,
        parameter_centres=family.read_outputs(state.theta, state.centre)[1],
        approximation=Approximation(
            family,
            state._replace(history=AndersonHistory.make_empty(0)),
            loop.earlier,
            loop.variant == "geovi",
        ),
    )
    return posterior, faults
