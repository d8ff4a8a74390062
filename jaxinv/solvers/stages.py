"""Run a large eager call as several compiled stages, so that each is compiled once and only if it is needed.

The stages are the set-up, the preconditioner, one solve and the checks. The mean, the samples and the
variance then share one compiled solve, and concrete weights select one algorithm where traced ones need all
of them. Under a transformation the same code runs inside one `jit`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import count_reals, is_eager
from jaxinv.core.compilation import jit, jit_without_copies
from jaxinv.problem.data_covariance import has_data_covariance
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.offset import remove_offset
from jaxinv.problem.positions import has_positions
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import MANY_SOLVES, PosteriorSolver, RightHandSide, VarianceEstimate
from jaxinv.solvers.escalation import solve_or_escalate
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.selection import POSTERIOR_SOLVERS, select_solver_class
from jaxinv.solvers.settings import Settings

MIN_STAGED_LATENTS = 2**15  # the stages add about 3 ms, which is a tenth of a warm solve of this size
MIN_STAGED_PROBE_LATENTS = (
    2**13
)  # for a determinant, whose solves then take longer than the stages to compile


class SetUp(NamedTuple):
    """A linearised problem with its solver, which is not yet prepared."""

    inverse: Inverse
    shift: Float[Array, " latent"] | None
    """The offset that was removed from the latents: see `remove_offset`."""
    unshifted_system: LinearSystem | None


class _Selection(eqx.Module):
    solver_class: type[PosteriorSolver] = eqx.field(static=True)
    may_escalate_probes: bool = eqx.field(static=True)
    """False for data with positions, which have a control variate and a sparse determinant already."""


def can_run_in_stages(problem: Problem, arguments: Any, min_latents: int | None = None) -> bool:
    """Return whether this is a large eager call on one CPU. Other devices run their solves as one batch."""
    if count_reals(problem.prior.domain) < (min_latents or MIN_STAGED_LATENTS) or not is_eager(
        (problem, arguments)
    ):
        return False
    devices = {device for x in jax.tree.leaves(problem) if isinstance(x, jax.Array) for device in x.devices()}
    return jax.sharding.get_abstract_mesh().empty and [device.platform for device in devices] == ["cpu"]


def set_up_problem(problem: Problem, settings: Settings, solve_count: int = 1) -> SetUp:
    """Linearise `problem`, and build the solver that is cheapest for `solve_count` solves."""
    return _build_solver(problem, settings, _select_class(problem, settings, solve_count).solver_class)


def compute_posterior_variance(
    problem: Problem, settings: Settings, key: Key[Array, ""], draw_count: int | None
) -> VarianceEstimate:
    """Return the signal's variance, from the solver that is cheapest for the many solves of an estimate."""
    compute: Callable[..., Any] = (
        _compute_variance if can_run_in_stages(problem, key) else _compute_variance_compiled
    )
    return compute(problem, settings, key, draw_count)


def find_stronger_solver(problem: Problem, settings: Settings) -> PosteriorSolver | None:
    """Return a data-space solver, if this is an eager call whose many solves are slow in latent space."""
    if not can_run_in_stages(problem, settings, MIN_STAGED_PROBE_LATENTS):
        return None
    if not _select_class(problem, settings, MANY_SOLVES).may_escalate_probes:
        return None
    solver = _invert_for_probes(problem, settings).solver
    return solver if "data" in solver.methods else None


def _invert_for_probes(problem: Problem, settings: Settings) -> Inverse:
    inverse = set_up_problem(problem, settings, MANY_SOLVES).inverse.specialise()
    if inverse.is_concrete and _select_class(problem, settings, MANY_SOLVES).may_escalate_probes:
        return solve_or_escalate(inverse, RightHandSide(gain=cast("Array", np.ones(()))), MANY_SOLVES)[0]
    return inverse


def _compute_variance(
    problem: Problem, settings: Settings, key: Array, draw_count: int | None
) -> VarianceEstimate:
    inverse = _invert_for_probes(problem, settings)
    compute = _query_variance if inverse.solver.has_stages else _query_variance_compiled
    return compute(inverse, key, draw_count)


def _query_variance(inverse: Inverse, key: Array, draw_count: int | None) -> VarianceEstimate:
    return inverse.solver.compute_variance(inverse.system, inverse.settings, key, draw_count)


_compute_variance_compiled = jit(_compute_variance, static_argnums=3)
_query_variance_compiled = jit(_query_variance, static_argnums=2)
_linearise_problem = jit_without_copies(LinearSystem.from_problem)


@jit(static_argnums=2)
def _select_class(problem: Problem, settings: Settings, solve_count: int) -> _Selection:
    """The result has no arrays, so a later call costs only a lookup in JAX's cache."""
    system = _linearise_problem(problem)
    solver_class = select_solver_class(POSTERIOR_SOLVERS, system, settings, solve_count)
    is_candidate = (
        solve_count >= MANY_SOLVES and "cg" in solver_class.methods and system.latent.dtype == np.float64
    )
    return _Selection(
        solver_class, is_candidate and not (has_positions(system) or has_data_covariance(system))
    )


@jit_without_copies(static_argnums=2)
def _build_solver(problem: Problem, settings: Settings, solver_class: type[PosteriorSolver]) -> SetUp:
    unshifted = _linearise_problem(problem)
    system, shift = remove_offset(unshifted)
    inverse = Inverse(system, solver_class.build(system, settings), settings)
    return SetUp(inverse, shift, None if shift is None else unshifted)
