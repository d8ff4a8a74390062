"""Least squares by CG on the normal equations, for a Jacobian that is too large to form."""

import dataclasses
import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import norm
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.info import encode_route
from jaxinv.core.status import Status
from jaxinv.linalg.cg import solve_cg
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.linalg.refinement import SolveReport
from jaxinv.preconditioners.base import JACOBI_SAFETY_FACTOR, Preconditioner
from jaxinv.problem.flat_prior import unflatten_std
from jaxinv.problem.linear_system import LinearSystem, SensorTerm
from jaxinv.solvers.base import (
    UNSTRUCTURED_SOLVE_COST,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
)
from jaxinv.solvers.least_squares.base import LeastSquaresSolver, Vector, make_rank_fault
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.batching import map_solves

STD_DRAW_COUNT = 64  # solves behind `std`, for 9% rms; with no more unknowns than this it is exact
COLUMN_PROBE_COUNT = 16  # probes behind `column_norms`, which suffices for a scaling

RANK_UNDECIDED = Fault(
    Status.max_steps_reached,
    "The solver did not converge within max_steps, so the problem may be nearly rank-deficient. "
    "Raise max_steps, or give a prior, with wiener_filter or ridge.",
)


class NormalCGSolver(LeastSquaresSolver):
    """CG with scaled columns, refined on the residual in data space."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "cg")
    column_norms: Vector
    system: LinearSystem
    is_diagonal: bool = eqx.field(static=True)
    """Whether each datum depends on one unknown, so that the scaled `J^T J` is the identity."""
    preconditioner: Preconditioner | None
    """The user's."""

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        return 0.0 if _is_large_and_diagonal(system, settings) else UNSTRUCTURED_SOLVE_COST

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        is_diagonal, fixed = _is_large_and_diagonal(system, settings), jax.lax.stop_gradient(system)
        # One probe gives each column's units, which keeps the squares that follow in range.
        sample = jnp.abs(fixed.apply_adjoint(jax.random.normal(jax.random.key(3), (fixed.data_size,))))
        unit = jnp.where(sample > 0, sample, 1)
        pointwise, coupled = _split_pointwise(fixed)
        squares = _compute_diagonal(pointwise, unit) if pointwise.terms else jnp.zeros_like(unit)
        if coupled.terms:
            estimate = estimate_diagonal(
                lambda u: coupled.apply_jacobian(u / unit), fixed.latent, COLUMN_PROBE_COUNT
            )
            squares += estimate + 1 / COLUMN_PROBE_COUNT
        return cls(
            sample * jnp.sqrt(squares), system, is_diagonal, jax.lax.stop_gradient(settings.preconditioner)
        )

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        data = (0 if rhs.gain is None else rhs.gain) * system.whitened_data
        latent = 0.0 if rhs.latent is None else rhs.latent
        x, report = self._minimise(
            data, criteria, 0.0, latent, self.preconditioner, self._bound_least_eigenvalue()
        )
        return Solution(
            x, report, encode_route("cg" if self.preconditioner is None else self.preconditioner.route)
        )

    def solve_damped(self, damping: Vector, max_steps: Array) -> Vector:
        return self._minimise(
            self.system.whitened_data, StoppingCriteria.from_rtol(0.01, max_steps), damping
        )[0]

    def _minimise(
        self,
        data: Float[Array, " data"],
        criteria: StoppingCriteria,
        damping: Vector | float = 0.0,
        latent: Vector | float = 0.0,
        preconditioner: Preconditioner | None = None,
        min_eigenvalue: Array | None = None,
    ) -> tuple[Vector, SolveReport]:
        """Solve `(J^T J + damping²) x = J^T data + latent`."""
        unit = jnp.hypot(self.column_norms, damping)
        unit = jnp.where(unit > 0, unit, 1)

        def compute_residual(data: Array | float, u: Vector) -> Vector:
            gradient = self.system.apply_adjoint(data - self.system.apply_jacobian(u / unit))
            return gradient / unit - (damping / unit) ** 2 * u

        u, report, _ = solve_cg(
            lambda u: -compute_residual(0.0, u),
            (self.system.apply_adjoint(data) + latent) / unit,
            lambda r: r if preconditioner is None else unit * preconditioner(unit * r),
            atol=criteria.atol,
            rtol=criteria.rtol,
            max_steps=criteria.max_steps,
            residual=lambda u: compute_residual(data, u) + latent / unit,
            safety_factor=JACOBI_SAFETY_FACTOR if preconditioner is None else preconditioner.safety_factor,
            min_eigenvalue=min_eigenvalue,
        )
        return u / unit, report

    def find_rank_faults(self, max_steps: Array) -> Faults:
        norms = self.column_norms
        is_unseen = jnp.any(norms == 0) | (self.system.data_size < norms.size)
        if self.is_diagonal:
            return {make_rank_fault(norms.dtype): is_unseen}
        # Subtract from a random signal what its own noiseless data recover. A null direction keeps its part,
        # which is standard normal, and `|J e| / |e|` bounds the least singular value from above.
        threshold = math.sqrt(jnp.finfo(norms.dtype).eps)

        def classify_remainder(e: Vector) -> tuple[Array, Array]:
            """Return whether `e` proves a null direction, and whether that is still undecided."""
            remains = norm(e) > 1e-3
            is_null = remains & (norm(self.system.apply_jacobian(self.apply_root(e))) < threshold * norm(e))
            return is_unseen | is_null, ~is_unseen & remains & ~is_null

        def subtract_recovered(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
            e, steps = state
            criteria = StoppingCriteria.from_rtol(threshold, max_steps - steps)
            x, report = self._minimise(self.system.apply_jacobian(self.apply_root(e)), criteria)
            return e - norms * x, steps + report.steps

        may_be_singular = self._bound_least_eigenvalue() < threshold
        start = may_be_singular * jax.random.normal(jax.random.key(4), norms.shape), jnp.asarray(0)
        e, _ = jax.lax.while_loop(
            lambda s: classify_remainder(s[0])[1] & (s[1] < max_steps), subtract_recovered, start
        )
        is_null, is_undecided = classify_remainder(e)
        return merge_faults({make_rank_fault(norms.dtype): is_null, RANK_UNDECIDED: is_undecided})

    def _bound_least_eigenvalue(self) -> Float[Array, ""]:
        """Return a lower bound for the scaled `J^T J`, from pointwise sensors such as a ridge penalty."""
        pointwise, _ = _split_pointwise(self.system)
        return _compute_diagonal(pointwise, self.column_norms).min() if pointwise.terms else jnp.zeros(())

    def apply_root(self, u: Vector, transpose: bool = False) -> Vector:
        return u / self.column_norms

    def apply_covariance(self, v: Vector, settings: Settings) -> Vector:
        return self.solve_hessian(
            lambda x: self.system.apply_adjoint(self.system.apply_jacobian(x)), v, settings
        )

    def compute_covariance(self, settings: Settings) -> Float[Array, "unknown unknown"]:
        size = self.column_norms.size
        return map_solves(
            lambda i: self.apply_covariance(jax.nn.one_hot(i, size), settings), jnp.arange(size), size
        )

    @property
    def std_error(self) -> float:
        is_exact = self.is_diagonal or self.column_norms.size <= STD_DRAW_COUNT
        return 0.0 if is_exact else (2 * STD_DRAW_COUNT) ** -0.5

    def bound_std(self) -> Vector:
        # The std if the other unknowns were known, less twice the relative error of probed `column_norms`.
        return (1 if self.is_diagonal else 1 - math.sqrt(2 / COLUMN_PROBE_COUNT)) / self.column_norms

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        norms, size, draw_count = self.column_norms, self.column_norms.size, draw_count or STD_DRAW_COUNT

        def apply_scaled_covariance(u: Vector) -> Vector:
            return norms * self.apply_covariance(norms * u, settings)

        def add_squared_draw(total: Vector, key: Array) -> tuple[Vector, None]:
            rhs = system.apply_adjoint(jax.random.normal(key, (system.data_size,)))
            return total + apply_scaled_covariance(rhs / norms) ** 2, None

        if self.is_diagonal:
            variance = apply_scaled_covariance(jnp.ones(size))
        elif size <= STD_DRAW_COUNT:
            variance = jnp.diagonal(map_solves(apply_scaled_covariance, jnp.eye(size), size))
        else:
            variance = (
                jax.lax.scan(add_squared_draw, jnp.zeros(size), jax.random.split(key, draw_count))[0]
                / draw_count
            )
        error = jnp.asarray(self.std_error * (STD_DRAW_COUNT / draw_count) ** 0.5)
        return VarianceEstimate(unflatten_std(system, jnp.sqrt(variance) / norms), error, merge_faults())


def _is_large_and_diagonal(system: LinearSystem, settings: Settings) -> bool:
    return settings.method == "auto" and system.latent.size > STD_DRAW_COUNT and system.is_pointwise()


def _split_pointwise(system: LinearSystem) -> tuple[LinearSystem, LinearSystem]:
    """Return the system of the sensors whose `J^T J` is diagonal, and that of the others."""
    groups: tuple[list[SensorTerm], list[SensorTerm]] = [], []
    for term in system.terms:
        groups[not dataclasses.replace(system, terms=(term,)).is_pointwise()].append(term)
    return dataclasses.replace(system, terms=tuple(groups[0])), dataclasses.replace(
        system, terms=tuple(groups[1])
    )


def _compute_diagonal(pointwise: LinearSystem, unit: Vector) -> Vector:
    """Return the diagonal of `J^T J / unit²`."""
    return pointwise.apply_adjoint(pointwise.apply_jacobian(1 / unit)) / unit
