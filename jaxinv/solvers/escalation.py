"""Move from latent-space CG to the data-space solver when the steps so far show that it is faster.

A call that runs in stages compiles the stronger solver only if it needs it. Inside `jit` both are compiled,
so there it applies only to the kinds of large problem that are usually slow.
"""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinv.core.arrays import count_reals
from jaxinv.core.compilation import jit, jit_stage
from jaxinv.core.info import encode_route
from jaxinv.linalg.refinement import SolveReport
from jaxinv.preconditioners.data_space import (
    GROUP_SHAPES,
    DataPreconditioner,
    estimate_step_cost,
    get_group_shape,
    list_data_preconditioners,
)
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.positions import has_positions
from jaxinv.solvers.base import PosteriorSolver, RightHandSide, Solution, StoppingCriteria
from jaxinv.solvers.data_space import DataSpaceSolver, build_data_preconditioner
from jaxinv.solvers.inverse import Inverse

TRIAL_STEPS = 40  # most problems converge within them, and then nothing else is compiled
MIN_TRACED_LATENTS = 2**15  # below it, slow solves take less time than a second solver takes to compile
MAX_TRACED_BREAK_EVEN = 1000  # steps; few problems take more, so the second solver would rarely run
SLOWDOWN = 3  # of the convergence after a trial, which removes the largest errors: 2 to 4 in tomography
CAPACITY_STEP = 2**0.25  # the ratio of consecutive capacities, so that similar masks share a compiled program


class _Plan(eqx.Module):
    break_even_steps: tuple[tuple[type[DataPreconditioner], float], ...] = eqx.field(static=True)
    """For each preconditioner, from the cheapest, the steps of each latent-space solve that cost as much."""


def solve_or_escalate(inverse: Inverse, rhs: RightHandSide, solve_count: int) -> tuple[Inverse, Solution]:
    """Return the inverse that is cheapest for `solve_count` solves like `rhs`, and the solution."""
    system, settings = inverse.system, inverse.settings
    if not (inverse.is_concrete and _may_escalate(inverse) and settings.max_steps > TRIAL_STEPS):
        return inverse, inverse.solve(rhs)
    # If nothing applies to all the data, perhaps few of them are measured.
    options = _plan_escalation(system, None, solve_count).break_even_steps or (
        _plan_escalation(system, _count_capacity(system), solve_count).break_even_steps
    )
    trial_steps = min(max(TRIAL_STEPS, options[0][1] / 3 if options else math.inf), settings.max_steps)
    trial = _limit_steps(inverse, trial_steps).solve(rhs)
    steps, error, size, converged, stalled = map(np.asarray, trial.report)
    if converged or stalled or not np.isfinite(error) or steps >= settings.max_steps:
        return inverse, trial
    capacity, target = _count_capacity(system), settings.tol * min(1, size / 100)
    remaining = float(_predict_remaining_steps(np, steps, error, size, target))
    for kind, break_even in _plan_escalation(system, capacity, solve_count).break_even_steps:
        if solve_count * (steps + remaining) - steps < solve_count * break_even:
            limited = _limit_steps(inverse, min(steps + 2 * break_even, settings.max_steps - steps))
            rest = limited.solve(_compute_residual(system, rhs, trial.x), 1.0, target)
            if rest.report.converged:
                total_steps = jnp.asarray(steps + np.asarray(rest.report.steps))
                report = rest.report._replace(steps=total_steps, size=trial.report.size)
                return inverse, rest._replace(x=trial.x + rest.x, report=report)
        stronger = Inverse(
            system, DataSpaceSolver(build_data_preconditioner(system, kind, capacity)), settings
        )
        limit = 2 * (steps + remaining) if kind.is_speculative else math.inf  # half the time of those steps
        solution = _limit_steps(stronger, min(limit, settings.max_steps)).solve(rhs)
        if solution.report.converged:
            return stronger, solution
    return inverse, inverse.solve(rhs)


def allow_escalation(inverse: Inverse) -> Inverse:
    """Inside `jit`, return an inverse each of whose solves may move to data space, if that may pay."""
    system = inverse.system
    if inverse.is_concrete or not _may_escalate(inverse) or not _is_usually_slow(system):
        return inverse
    options = _plan_escalation(system, None, 1).break_even_steps
    if not options or options[0][1] > MAX_TRACED_BREAK_EVEN:
        return inverse
    return dataclasses.replace(inverse, solver=EscalatingSolver(inverse.solver, *options[0]))


def _is_usually_slow(system: LinearSystem) -> bool:
    """Return whether a large system has points in three dimensions, complex data, or few indirect data."""
    if system.latent.size < MIN_TRACED_LATENTS:
        return False
    if has_positions(system):
        return get_group_shape(system) == GROUP_SHAPES[3]
    is_complex = any(jnp.iscomplexobj(term.innovation) for term in system.terms)
    return is_complex or 2 * system.data_size < count_reals(system.point)


class EscalatingSolver(eqx.Module):
    """A trial in latent space, then the rest there or all in data space. It serves only `Inverse.solve`."""

    may_escalate: ClassVar[bool] = False
    latent: PosteriorSolver
    kind: type[DataPreconditioner] = eqx.field(static=True)
    break_even_steps: float = eqx.field(static=True)

    @property
    def is_prepared(self) -> bool:
        """As `PosteriorSolver.is_prepared`."""
        return self.latent.is_prepared

    def make_rhs(self, system: LinearSystem, latent: Array, data: Array) -> RightHandSide:
        """As `DataSpaceSolver.make_rhs`."""
        return RightHandSide(latent, data=data)

    def prepare(self) -> "EscalatingSolver":
        """As `PosteriorSolver.prepare`."""
        return dataclasses.replace(self, latent=self.latent.prepare())

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        """Return `A^-1 b`. Both passes in latent space share one compiled solve."""
        trial_steps = jnp.minimum(max(TRIAL_STEPS, round(self.break_even_steps / 3)), criteria.max_steps)

        def compute_target(report: SolveReport) -> Array:
            return jnp.minimum(criteria.atol, criteria.rtol * report.size)

        def is_unfinished(report: SolveReport) -> Array:
            is_running = jnp.isfinite(report.error) & (report.steps < criteria.max_steps)
            return is_running & ~report.converged & ~report.stalled

        def solve_in_data_space(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
            trial, max_steps = state
            solver = DataSpaceSolver(self.kind.build(system, system.data_size))
            new = solver.solve(system, rhs, dataclasses.replace(criteria, max_steps=max_steps))
            new = new._replace(approximation=None)
            return jax.tree.map(functools.partial(jnp.where, new.report.converged), new, trial), 0 * max_steps

        def run_pass(state: tuple[Solution, Array]) -> tuple[Solution, Array]:
            (x, last, *_), index = state
            rest = StoppingCriteria(compute_target(last), jnp.ones(()), criteria.max_steps - last.steps)
            first = dataclasses.replace(criteria, max_steps=trial_steps)
            limits = jax.tree.map(functools.partial(jnp.where, index == 0), first, rest)
            new = self.latent.solve(system, RightHandSide(rhs.compute_residual(system, x)), limits)
            report = new.report._replace(
                steps=last.steps + new.report.steps, size=jnp.maximum(last.size, new.report.size)
            )
            remaining = _predict_remaining_steps(jnp, *report[:3], compute_target(report))
            is_slow = (index == 0) & is_unfinished(report) & (remaining > self.break_even_steps)
            max_steps = jnp.minimum(2 * (report.steps + remaining), criteria.max_steps)
            # Unlike `lax.cond`, a loop is skipped under `vmap` too if no member needs it.
            start = Solution(x + new.x, report, new.route_code), jnp.where(is_slow, max_steps, 0).astype(int)
            return jax.lax.while_loop(lambda s: s[1] > 0, solve_in_data_space, start)[0], index + 1

        zero, false = jnp.zeros(()), jnp.asarray(False)
        report = SolveReport(jnp.zeros((), int), zero, zero, false, false)
        start = Solution(jnp.zeros(system.latent.shape), report, encode_route("")), jnp.asarray(0)
        return jax.lax.while_loop(
            lambda s: (s[1] == 0) | ((s[1] == 1) & is_unfinished(s[0].report)), run_pass, start
        )[0]


def _may_escalate(inverse: Inverse) -> bool:
    """In float32 the data-space factors lose the small eigenvalues that make these problems hard."""
    return bool(
        inverse.solver.may_escalate
        and not inverse.settings.is_latent_only
        and inverse.system.latent.dtype == np.float64
    )


def _predict_remaining_steps(xp: ModuleType, steps: Any, error: Any, size: Any, target: Any) -> Any:
    """Extrapolate the error geometrically."""
    return SLOWDOWN * steps * xp.log(error / target) / xp.maximum(xp.log(size / error), 1e-9)


@jit_stage
def _compute_residual(system: LinearSystem, rhs: RightHandSide, x: Array) -> RightHandSide:
    return RightHandSide(rhs.compute_residual(system, x))


def _limit_steps(inverse: Inverse, max_steps: Any) -> Inverse:
    settings = eqx.tree_at(lambda s: s.max_steps, inverse.settings, np.asarray(max_steps, int))
    return dataclasses.replace(inverse, settings=settings)


def _count_capacity(system: LinearSystem) -> int:
    """Return a little more than the number of measured data."""
    count, size = map(int, _count_measured(system))
    return min(math.ceil(CAPACITY_STEP ** math.ceil(math.log(max(count, 1), CAPACITY_STEP))), size)


@jit_stage
def _count_measured(system: LinearSystem) -> tuple[Any, int]:
    return system.is_measured.sum(), system.data_size


@jit(static_argnums=(1, 2))
def _plan_escalation(system: LinearSystem, capacity: int | None, solve_count: int) -> _Plan:
    """The result has no arrays, so a later call costs only a lookup in JAX's cache."""
    capacity = capacity or system.data_size
    steps = {
        kind: kind.estimate_cost(system, capacity, solve_count) / solve_count / estimate_step_cost(system)
        for kind in list_data_preconditioners(system, capacity)
    }
    return _Plan(tuple(sorted(steps.items(), key=lambda item: item[1])))
