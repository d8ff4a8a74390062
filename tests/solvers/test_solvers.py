"""Every solver against dense NumPy algebra, and so against every other, on seeded random models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.core.info import Info
from jaxinv.problem.flat_prior import FlatPrior, build_flat_system
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import MANY_SOLVES, NOT_APPLICABLE, RightHandSide, StoppingCriteria
from jaxinv.solvers.dense import DenseSolver
from jaxinv.solvers.diagonal import DiagonalSolver
from jaxinv.solvers.grid import GridSolver
from jaxinv.solvers.harmonic import CutSpectrumSolver, HarmonicSolver
from jaxinv.solvers.kernel import KernelSolver
from jaxinv.solvers.selection import LEAST_SQUARES_SOLVERS, POSTERIOR_SOLVERS, select_solver_class
from jaxinv.solvers.settings import Settings

SIZE = 24
CRITERIA = StoppingCriteria(np.float64(1e-8), np.float64(1), np.int64(1000))


def build_model(kind, rng):
    data, std = rng.normal(size=SIZE), rng.uniform(0.2, 0.5, SIZE)
    if kind == "pointwise":
        return ji.Normal(rng.normal(size=SIZE), rng.uniform(1, 2, SIZE)), ji.Gaussian(data, std=std)
    if kind == "matrix":
        response = ji.Matrix(rng.normal(size=(SIZE, 10)))
        return ji.Normal(np.zeros(10), 2), ji.Gaussian(data, std=std).amend(response)
    if kind == "sphere":
        space = ji.LatLonGrid([80, 30, -10, -50], np.arange(10, 360, 60), lmax=4)
        field = ji.CorrelatedField(space, ji.AngularPowerSpectrum(rng.random(5)))
        return field.map(jnp.ravel), ji.Gaussian(np.where(np.arange(SIZE) < 8, np.nan, data), std=std)
    space = ji.PointSet(SIZE * rng.random(SIZE)) if kind == "points" else ji.Grid(SIZE, periodic=True)
    field = ji.CorrelatedField(space, ji.Matern(rng.uniform(1, 2), rng.uniform(2, 5), 1.5))
    return field, ji.Gaussian(np.where(np.arange(SIZE) < 8, np.nan, data), std=std)


def compute_dense_algebra(prior, likelihood):
    """Return `B`, `A` and `J^T d`, from the model's values at the basis vectors."""
    centre = np.asarray(prior(np.zeros(prior.domain.shape)))
    to_signal = np.stack([prior(e) for e in np.eye(prior.domain.size)], 1) - centre[:, None]
    response = np.asarray(likelihood.response.steps[0].a) if hasattr(likelihood, "parts") else np.eye(SIZE)
    weight = np.isfinite(likelihood.data) / np.asarray(likelihood.std)
    jacobian = weight[:, None] * response @ to_signal
    data = weight * (np.nan_to_num(likelihood.data) - response @ centre)
    return to_signal, np.eye(len(jacobian.T)) + jacobian.T @ jacobian, jacobian.T @ data


def query_solver(solver_class, problem, latent):
    system, settings, key = LinearSystem.from_problem(problem), Settings(), jax.random.key(0)
    solver = solver_class.build(system, settings)
    return (
        solver.solve(system, RightHandSide(latent, jnp.ones(())), CRITERIA),
        solver.compute_variance(system, settings, key, None)[:2],
        solver.compute_logdet(system, settings, key, None)[:2],
    )


# Each solver on each kind of model that it applies to. A new solver is tested by default.
CASES = [
    (solver_class, kind)
    for solver_class in POSTERIOR_SOLVERS
    for kind in {
        DiagonalSolver: ["pointwise"],
        GridSolver: ["field"],
        KernelSolver: ["points"],
        HarmonicSolver: ["sphere"],
        CutSpectrumSolver: ["sphere"],
    }.get(solver_class, ["matrix", "field"])
]


@pytest.mark.parametrize(("solver_class", "kind"), CASES)
def test_solver_matches_dense_algebra(solver_class, kind):
    query = jax.jit(query_solver, static_argnums=0)
    for seed in range(3):
        prior, likelihood = build_model(kind, rng := np.random.default_rng(seed))
        to_signal, precision, b = compute_dense_algebra(prior, likelihood)
        latent = rng.normal(size=b.shape)
        solution, (std, std_error), (logdet, logdet_error) = query(
            solver_class, Problem.build(prior, likelihood), latent
        )
        assert solution.report.converged
        np.testing.assert_allclose(solution.x, np.linalg.solve(precision, b + latent), atol=1e-7)
        expected_std = np.sqrt(np.diag(to_signal @ np.linalg.solve(precision, to_signal.T)))
        assert np.sqrt(np.mean((std / expected_std - 1) ** 2)) <= 3 * std_error + 1e-9
        assert abs(logdet - np.linalg.slogdet(precision)[1]) <= 4 * logdet_error + 1e-9


@pytest.mark.parametrize("solver_class", LEAST_SQUARES_SOLVERS)
def test_least_squares_solver_matches_dense_algebra(solver_class, rng):
    matrix, data, latent = (
        rng.normal(size=(SIZE, 6)) * np.logspace(-3, 3, 6),
        rng.normal(size=SIZE),
        rng.normal(size=6),
    )

    @jax.jit
    def query(problem):
        system, settings = build_flat_system(problem), Settings()
        solver = solver_class.build(system, settings)
        solution = solver.solve(system, RightHandSide(latent, jnp.asarray(2.0)), CRITERIA)
        return solution.x, solver.compute_variance(system, settings, jax.random.key(0), None).std

    x, std = query(Problem.build(FlatPrior(jnp.zeros(6)), ji.Gaussian(data, std=1).amend(ji.Matrix(matrix))))
    covariance = np.linalg.inv(matrix.T @ matrix)
    np.testing.assert_allclose(x, covariance @ (latent + 2 * matrix.T @ data), rtol=1e-6)
    np.testing.assert_allclose(std, np.sqrt(np.diag(covariance)), rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "solve_count", "expected"),
    [(100, 1, DenseSolver), (2000, 1, GridSolver), (2000, MANY_SOLVES, DenseSolver)],
)
def test_selection_follows_cost(size, solve_count, expected):
    field = ji.CorrelatedField(ji.Grid(size, periodic=True), ji.Matern(1, 5, 1.5))

    def select(problem):
        system = LinearSystem.from_problem(problem)
        assert DiagonalSolver.estimate_cost(system, Settings(), solve_count) == NOT_APPLICABLE
        return select_solver_class(POSTERIOR_SOLVERS, system, Settings(), solve_count).build(
            system, Settings()
        )

    assert type(jax.eval_shape(select, Problem.build(field, ji.Gaussian(np.ones(size), std=1)))) is expected


def test_route_names_pass_through_vmap():
    def run_estimator(data):
        return ji.wiener_filter(ji.Normal(np.zeros(2), 1), ji.Gaussian(data, std=1)).info

    info = jax.vmap(run_estimator)(np.ones((3, 2)))
    assert isinstance(info, Info) and info.route == ["diagonal"] * 3
