"""The one selection among solvers. A new solver is one more entry in a tuple below."""

from collections.abc import Sequence

import jax

from jaxinv.problem.flat_prior import FlatSystem, build_flat_system
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import PosteriorSolver, Solver
from jaxinv.solvers.cg import CGSolver
from jaxinv.solvers.data_space import DataSpaceSolver
from jaxinv.solvers.dense import DenseSolver
from jaxinv.solvers.diagonal import DiagonalSolver
from jaxinv.solvers.grid import GridSolver
from jaxinv.solvers.harmonic import CutSpectrumSolver, HarmonicSolver
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.kernel import KernelSolver
from jaxinv.solvers.least_squares.base import LeastSquaresSolver
from jaxinv.solvers.least_squares.normal_cg import NormalCGSolver
from jaxinv.solvers.least_squares.qr import QRSolver
from jaxinv.solvers.settings import Settings

# Of equal costs the first wins, so exact solvers come first.
POSTERIOR_SOLVERS: tuple[type[PosteriorSolver], ...] = (
    DiagonalSolver,
    DenseSolver,
    HarmonicSolver,
    CutSpectrumSolver,
    GridSolver,
    KernelSolver,
    CGSolver,
    DataSpaceSolver,
)
LEAST_SQUARES_SOLVERS: tuple[type[LeastSquaresSolver], ...] = (QRSolver, NormalCGSolver)
MAX_RENEWED_ENTRIES = 2**20  # of a dense factor that is cheap enough for each outer step: about 0.1 s
DENSE_MODEL_RATIO = 20  # a model is dense if its Jacobian is at most this much larger than its arrays


def select_solver_class[T: Solver](
    candidates: Sequence[type[T]], system: LinearSystem, settings: Settings, solve_count: int = 1
) -> type[T]:
    """Return the cheapest of the `candidates` that `settings.method` permits, for `solve_count` solves."""
    permitted = [candidate for candidate in candidates if settings.method in candidate.methods]
    if not permitted:
        raise ValueError(f'method="{settings.method}" needs a prior. Use method="auto".')
    return min(permitted, key=lambda candidate: candidate.estimate_cost(system, settings, solve_count))


def invert_system(
    system: LinearSystem, settings: Settings, solve_count: int = 1, *, is_reused: bool = True
) -> Inverse:
    """Return `(1 + J^T J)^-1`. Unless it `is_reused`, its solve builds the preconditioner, to save memory."""
    solver = select_solver_class(POSTERIOR_SOLVERS, system, settings, solve_count).build(system, settings)
    return Inverse(system, solver.prepare() if is_reused else solver, settings)


def invert_for_newton(system: LinearSystem, settings: Settings) -> Inverse:
    """Return the inverse for inexact solves at a metric that each outer step renews.

    Those take few steps of CG, so a large factor pays only if the model's own products are dense too.
    """
    entries, stored = system.latent.size * system.data_size, sum(x.size for x in jax.tree.leaves(system))
    if settings.method == "auto" and entries > max(MAX_RENEWED_ENTRIES, DENSE_MODEL_RATIO * stored):
        candidates = [candidate for candidate in POSTERIOR_SOLVERS if not candidate.is_factorised]
        return Inverse(
            system, select_solver_class(candidates, system, settings).build(system, settings), settings
        )
    return invert_system(system, settings, is_reused=False)


def select_flat_solver(
    problem: Problem, settings: Settings, *, needs_mean: bool = True
) -> tuple[FlatSystem, LeastSquaresSolver]:
    """Linearise a `problem` with no prior, and return that system with its solver."""
    system = build_flat_system(problem, needs_mean=needs_mean)
    return system, select_solver_class(LEAST_SQUARES_SOLVERS, system, settings).build(system, settings)
