"""The inverse of a system's precision matrix, with implicit derivatives of any order."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxinv.core.arrays import PyTree, is_traced
from jaxinv.core.compilation import allow_promotion, jit_stage
from jaxinv.core.faults import Faults
from jaxinv.linalg.refinement import SolveReport
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import PosteriorSolver, RightHandSide, Solution, StoppingCriteria
from jaxinv.solvers.convergence import check_convergence, check_derivative, make_derivative_criteria
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.batching import map_sequentially, map_solves


class Inverse(eqx.Module):
    """`A^-1` for `A = 1 + J^T J`: a system, its solver and the user's settings."""

    system: LinearSystem
    solver: PosteriorSolver
    settings: Settings

    def solve(self, rhs: RightHandSide, rtol: Any = None, atol: Any = np.inf) -> Solution:
        """Return `A^-1 b`, to `settings.tol` or, if given, to `rtol` of its own size and `atol`."""
        tol: Any = self.settings.tol
        # Data far below the noise are still solved to a relative accuracy, so the filter stays linear.
        tol = np.float64(tol) if self.is_concrete else tol
        tolerances = (tol, tol / 100) if rtol is None else (atol, rtol)
        if self.is_concrete:  # all calls get arguments of one type, and so one compiled function
            latent = (
                np.zeros(self.system.latent.shape, self.system.latent.dtype)
                if rhs.latent is None
                else rhs.latent
            )
            rhs = RightHandSide(latent, np.float64(0 if rhs.gain is None else rhs.gain), rhs.data)  # pyright: ignore
            tolerances = tuple(map(np.float64, tolerances))
        return _solve_compiled(self, rhs, *tolerances)

    @property
    def is_concrete(self) -> bool:
        """Whether it belongs to a call that runs in stages, and not inside `jit`."""
        return not is_traced(self)

    def specialise(self) -> "Inverse":
        """Return an equivalent inverse that, if it `is_concrete`, compiles only what its values select."""
        return Inverse(self.system, self.solver.specialise(), self.settings) if self.is_concrete else self

    def prepare(self) -> "Inverse":
        """Return an equivalent inverse whose solves share one preconditioner."""
        return Inverse(self.system, self.solver.prepare(), self.settings)

    def map_members(self, function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
        """Map `function`, which solves with this inverse, over the leading axis of `batch`."""
        if not self.is_concrete:
            return map_solves(function, batch, self.system.latent.size)
        leaves, structure = jax.tree.flatten(batch)
        results = [function(structure.unflatten(member)) for member in zip(*leaves, strict=True)]
        return jax.tree.map(lambda *parts: np.stack(parts), *results)

    def draw_rhs(self, key: Key[Array, ""]) -> RightHandSide:
        """Return a random `b` of covariance `A`, so that `A^-1 b` has the covariance `A^-1`."""
        return self.solver.make_rhs(self.system, *self.system.draw_white_inputs(key))

    def find_faults(self, report: SolveReport, relative: bool = False) -> Faults:
        """Return the faults of the solves in `report`, which were made with an `rtol` if `relative`."""
        return check_convergence(report, self.system.latent.size, relative, self.settings)

    def make_clear_faults(self) -> Faults:
        """Return the keys of `find_faults`, none of which applies."""
        zero, true = jnp.zeros(()), jnp.asarray(True)
        return self.find_faults(SolveReport(jnp.asarray(0), zero, zero, true, ~true), True)


@jit_stage
def _solve_compiled(inverse: Inverse, rhs: RightHandSide, atol: Array, rtol: Array) -> Solution:
    criteria = StoppingCriteria(atol, rtol, inverse.settings.max_steps)
    return _solve_system(
        (inverse.system, rhs), *jax.lax.stop_gradient((inverse.solver, inverse.settings, criteria))
    )


def _run_solver(
    solver: PosteriorSolver, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria
) -> Solution:
    prepare = None if solver.is_prepared else lambda solver: solver.prepare()
    return map_sequentially(lambda solver, *args: solver.solve(*args), prepare)(solver, system, rhs, criteria)


@eqx.filter_custom_jvp
def _solve_system(
    inputs: tuple[LinearSystem, RightHandSide],
    solver: PosteriorSolver,
    settings: Settings,
    criteria: StoppingCriteria,
) -> Solution:
    return _run_solver(solver, *inputs, criteria)


@_solve_system.def_jvp
@allow_promotion()
def _differentiate_solve(primals: Any, tangents: Any) -> Any:
    """`dx = A^-1 (db - dA x)`."""
    (system, rhs), solver, settings, criteria = primals
    solver = solver.prepare()
    solution = _solve_system((system, rhs), solver, settings, criteria)
    _, tangent = eqx.filter_jvp(
        lambda pair: pair[1].compute_residual(pair[0], solution.x), primals[:1], tangents[:1]
    )
    if tangent is not None:
        solve = functools.partial(_solve_tangent, solver, jax.lax.stop_gradient(system), settings)
        tangent = jax.lax.custom_linear_solve(
            lambda v: v - system.compute_normal_residual(v, None), tangent, solve, symmetric=True
        )
    return solution, jax.tree.map(lambda _: None, solution)._replace(x=tangent)


def _solve_tangent(
    solver: PosteriorSolver, system: LinearSystem, settings: Settings, _: Any, b: Array
) -> Array:
    x, report, *_ = _run_solver(solver, system, RightHandSide(b), make_derivative_criteria(settings, b))
    return check_derivative(x, report, b, settings)
