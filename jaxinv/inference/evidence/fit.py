"""Learn the parameters that were given as distributions, by maximising the evidence."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key

from jaxinv.core.arrays import infer_shapes, is_traced, norm
from jaxinv.core.compilation import allow_promotion, jit
from jaxinv.core.faults import Fault, Faults, compute_checked, merge_faults, raise_on_fault
from jaxinv.core.info import Info
from jaxinv.core.modules import ValueCache
from jaxinv.core.random import make_key, make_seed
from jaxinv.core.status import Status
from jaxinv.fields.regrid import copy_grids, reorder_points
from jaxinv.inference.evidence.gradient import EvidenceObjective, evaluate_objective
from jaxinv.inference.evidence.implicit_diff import compute_covariance_root, get_optimum
from jaxinv.inference.evidence.log_evidence import compute_evidence
from jaxinv.inference.evidence.sparse_likelihood import group_data
from jaxinv.inference.posterior import StoredValues
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.optimize.trust_region import TrustRegionState, init_trust_region, update_trust_region
from jaxinv.priors.model import ModelLike
from jaxinv.problem.embedding_check import compute_embedding_faults, enlarge_fields, needs_enlarging
from jaxinv.problem.family import ProblemFamily, Theta
from jaxinv.problem.hyperparameters import find_hyperparameters, substitute_hyperparameters
from jaxinv.problem.jitter_check import find_jitter_faults
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.settings import Method, Settings, convert_max_steps
from jaxinv.tracing.loop import run_loop

DEFAULT_NEWTON_STEPS = 100  # a chosen limit: a fit that converges takes far fewer
UNFINISHED = Fault(
    Status.max_steps_reached,
    "The fit did not converge within max_steps. Raise max_steps or tol, centre the distributions nearer "
    "the truth, or narrow those of parameters that run to an invalid value.",
)
NO_PEAK = Fault(
    Status.no_optimum,
    "The evidence has no peak at these parameters, so they have no error bars. "
    "Lower tol, or start elsewhere.",
)


class FitState(eqx.Module):
    """The state of a fit between steps.

    Its leaves are all arrays, so `eqx.tree_serialise_leaves` can save it.
    """

    objective: EvidenceObjective
    optimiser: TrustRegionState

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether the fit has converged, or its inputs are invalid."""
        return self.optimiser.done

    @property
    def parameters(self) -> dict[str, Array]:
        """The best values so far, by attribute path."""
        return _compute_parameters(self.objective.family, self.optimiser.theta)


class Fit(eqx.Module):
    """The result of `fit`.

    Attributes:
        prior: The given prior, with the learnt values in place of its distributions.
        likelihood: The given likelihood, likewise.
        parameters: The learnt values by attribute path, such as `"prior.spectrum.length"`.
        info: How the fit ended. `steps` counts Newton steps, and `error` is in the parameters' σ.
    """

    prior: Any
    likelihood: Any
    parameters: dict[str, Array]
    info: Info
    state: FitState | None
    stored: StoredValues | None = None
    cache: ValueCache = eqx.field(default_factory=ValueCache)

    @property
    def std(self) -> dict[str, Array]:
        """Each parameter's standard deviation, from the curvature at the optimum.

        It is computed on first use.
        """
        return (
            self.stored.std
            if self.stored
            else self.cache.get_or_compute("std", lambda: self._compute(_compute_std))
        )

    @property
    def log_evidence(self) -> Float[Array, "*batch"] | None:
        """`log p(d)` at these parameters, without the hyperprior. It is computed on use."""
        return self.stored.log_evidence if self.stored else self._compute(_compute_evidence)

    def __repr__(self) -> str:
        lines = (f"  {name} = {value}" for name, value in self.parameters.items())
        return "\n".join([f"Fit(converged={self.info.converged}, steps={self.info.steps})", *lines])

    def _compute(self, function: Callable[[FitState], tuple[Any, Faults]]) -> Any:
        assert self.state is not None
        return compute_checked(function, self.state, self.info.error, self.state.objective.settings.throw)


def fit(
    prior: ModelLike,
    likelihood: Likelihood,
    *,
    key: Key[Array, ""],
    tol: float = 0.01,
    n_probes: int | None = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> Fit:
    """Maximise `log p(d | θ) - |θ|² / 2`, where each parameter given as a distribution is `distribution(θ)`.

    Args:
        prior: A `Model`, or a dict of them, that is linear in its latents.
        likelihood: Gaussian, with linear responses.
        key: For the simulated data that estimate the log-determinant's gradient where no solver is exact.
        tol: The distance allowed from the optimum, in the parameters' standard deviations; 0.01 by default.
        n_probes: The number of simulations. They scatter each parameter by up to `1 / sqrt(n_probes)` of its
            standard deviation, and the fit stops at a third of that. By default from 64 to 2, by size.
        method: `"auto"` (the default), `"dense"`, `"cg"` or a `CG`.
        max_steps: The most Newton steps; 100 by default.
        throw: If false, a failure sets `.info.status` and raises no error.

    Returns:
        A `Fit`, whose `prior` and `likelihood` go into any estimator.

    Raises:
        ValueError: If no parameter is a distribution, or a shape or an option is invalid.
        InferenceError: If a value is invalid, the model is not linear, or the fit does not converge.
    """
    objective = _build_objective(prior, likelihood, key, n_probes, tol, method, throw)
    start = FitState(objective, _init_optimiser(objective))
    return finish_fit(prior, likelihood, run_fit(start, max_steps), max_steps)


def fit_start(
    prior: ModelLike,
    likelihood: Likelihood,
    *,
    key: Key[Array, ""],
    tol: float = 0.01,
    n_probes: int | None = None,
    method: Method = "auto",
    throw: bool = True,
) -> FitState:
    """Begin a `fit` whose loop the caller runs with `fit_step`. The arguments and errors are those of `fit`.

    Returns:
        The state before the first step, with each parameter at its distribution's median.
    """
    objective = _build_objective(prior, likelihood, key, n_probes, tol, method, throw)
    optimiser = _step_optimiser(None, objective, _init_optimiser(objective))
    return FitState(
        objective, raise_on_fault(optimiser, optimiser.faults, throw and not is_traced(optimiser))
    )


def fit_step(state: FitState) -> FitState:
    """Take one trust-region Newton step.

    Args:
        state: From `fit_start` or an earlier step.

    Returns:
        The next state; the same one if `state.done`.
    """
    return FitState(state.objective, _step_optimiser(None, state.objective, state.optimiser))


def fit_result(prior: ModelLike, likelihood: Likelihood, state: FitState) -> Fit:
    """Return the `Fit` at `state`. If the learnt kernel needs a larger padding, continue the fit with that.

    Args:
        prior: As given to `fit_start`.
        likelihood: As given to `fit_start`.
        state: The last state.

    Raises:
        InferenceError: If `state` has not converged, unless `fit_start` had `throw=False`.
    """
    fitted = infer_shapes(state.objective.family.build_problem, state.optimiser.theta)
    return finish_fit(copy_grids(prior, fitted.prior), likelihood, state, None)


def run_fit(
    state: FitState, max_steps: int | None, on_step: Callable[[TrustRegionState], None] | None = None
) -> FitState:
    """Take steps until `state` is done or has taken `max_steps`."""
    constants = convert_max_steps(max_steps, DEFAULT_NEWTON_STEPS), jax.lax.stop_gradient(state.objective)
    optimiser = run_loop(
        _is_running, _step_optimiser, state.optimiser, *constants, name="fit", on_step=on_step
    )
    return FitState(state.objective, optimiser)


@allow_promotion()
def finish_fit(prior: ModelLike, likelihood: Likelihood, state: FitState, max_steps: int | None) -> Fit:
    """Return the result at the last `state`, after continuing with any larger embedding that it needs."""
    objective, optimiser = state.objective, state.optimiser
    family, theta = jax.lax.stop_gradient((objective.family, optimiser.theta))
    faults = merge_faults(
        optimiser.faults, {UNFINISHED: ~optimiser.converged}, _check_embeddings(family, theta)
    )
    if objective.groups is not None and theta.dtype == jnp.float32:  # the jitter would act as noise
        faults = merge_faults(optimiser.faults, _check_jitter(family, theta), faults)
    # A user's preconditioner has the shape of the present latents.
    may_enlarge = objective.settings.preconditioner is None and needs_enlarging(faults)
    if may_enlarge and (larger := enlarge_fields(prior, family.build_problem(theta))) is not None:
        objective = dataclasses.replace(objective, family=ProblemFamily.build(larger, likelihood))
        start = _init_optimiser(objective)._replace(
            theta=theta, trial=theta, solver_steps=optimiser.solver_steps
        )
        end = run_fit(FitState(objective, start), max_steps).optimiser
        end = end._replace(steps=optimiser.steps + end.steps)
        return finish_fit(larger, likelihood, FitState(objective, end), max_steps)
    info = _build_info(faults, optimiser)
    theta, info = raise_on_fault((get_optimum(objective, optimiser), info), faults, objective.settings.throw)
    state = FitState(objective, optimiser._replace(theta=theta))
    parameters = state.parameters
    prior, sensors = substitute_hyperparameters(prior, as_sensors(likelihood), parameters)
    has_no_response = likelihood.sensors[0].likelihood is likelihood
    return Fit(
        reorder_points(prior),
        sensors.sensors[0].likelihood if has_no_response else sensors,
        parameters,
        info,
        state,
    )


def _build_objective(
    prior: ModelLike,
    likelihood: Likelihood,
    key: Array,
    probe_count: int | None,
    tol: float,
    method: Method,
    throw: bool,
) -> EvidenceObjective:
    if probe_count is not None and probe_count < 1:
        raise ValueError(f"n_probes must be positive, not {probe_count}.")
    if not find_hyperparameters(prior, as_sensors(likelihood)):
        raise ValueError(
            "There is nothing to fit. Give a parameter as a distribution, such as std=LogNormal(1, 1). "
            "One that a function closes over cannot be found."
        )
    family = ProblemFamily.build(prior, likelihood)
    settings = Settings(tol, None, method, throw, lambda: family.domain)
    groups = group_data(prior, family) if method == "auto" else None
    return EvidenceObjective(family, settings, make_seed(key), probe_count, groups)


def _init_optimiser(objective: EvidenceObjective) -> TrustRegionState:
    theta = jnp.zeros(objective.family.parameter_count)
    return init_trust_region(evaluate_objective.eval_shape(objective, theta, np.True_))


def _is_running(max_steps: Array, _: EvidenceObjective, optimiser: TrustRegionState) -> Bool[Array, ""]:
    return ~optimiser.done & (optimiser.steps < max_steps)


def _step_optimiser(
    _: Array | None, objective: EvidenceObjective, optimiser: TrustRegionState
) -> TrustRegionState:
    return update_trust_region(
        optimiser, evaluate_objective(objective, optimiser.trial, optimiser.needs_curvature)
    )


@jit
def _build_info(faults: Faults, optimiser: TrustRegionState) -> Info:
    return Info.from_faults(faults, optimiser.steps, optimiser.error, solver_steps=optimiser.solver_steps)


@jit
def _check_embeddings(family: ProblemFamily, theta: Theta) -> Faults:
    return compute_embedding_faults(family.build_problem(theta))


@jit
def _check_jitter(family: ProblemFamily, theta: Theta) -> Faults:
    return find_jitter_faults(LinearSystem.from_problem(family.build_problem(theta)))


@jit
def _compute_parameters(family: ProblemFamily, theta: Theta) -> dict[str, Array]:
    return family.compute_parameters(theta)


def _compute_std(state: FitState) -> tuple[dict[str, Array], Faults]:
    root = compute_covariance_root(state.objective, state.optimiser)
    _, derivative = jax.linearize(
        lambda theta: _compute_parameters(state.objective.family, theta), state.optimiser.theta
    )
    return jax.tree.map(lambda x: norm(x, axis=0), jax.vmap(derivative)(root.T)), {
        NO_PEAK: ~jnp.isfinite(root).all()
    }


@jit
def _compute_evidence(state: FitState) -> tuple[Array, Faults]:
    objective = state.objective
    problem = objective.family.build_problem(state.optimiser.theta)
    (value, _), faults = compute_evidence(problem, objective.settings, make_key(objective.seed), None)
    return value, faults
