"""The solver for data that are values of fields on points or spheres, or of products of fields.

| Route | Problem | Algorithm |
|---|---|---|
| `kronecker` | A product under weights that are a product too | `A` is diagonal in their eigenvectors |
| `kronecker-cg` | Nearly such weights, or one large grid | CG, preconditioned by those eigenvectors |
| `vecchia-cg` | Any other | CG in data space, preconditioned by a sparse inverse Cholesky factor |
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxinv.core.compilation import jit_stage
from jaxinv.core.info import encode_route
from jaxinv.core.random import get_seed
from jaxinv.fields.kernel_field import MAX_EXACT_SIZE
from jaxinv.linalg.dense import MAX_AUTOMATIC_ENTRIES
from jaxinv.preconditioners.data_space import VecchiaPreconditioner
from jaxinv.preconditioners.kronecker import (
    KroneckerPreconditioner,
    SeparableWeights,
    has_kronecker_structure,
)
from jaxinv.problem.data_covariance import has_data_covariance
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import (
    NOT_APPLICABLE,
    PRECONDITIONED_SOLVE_COST,
    LogdetEstimate,
    PosteriorSolver,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
    build_if,
    solve_conditionally,
)
from jaxinv.solvers.cg import run_cg
from jaxinv.solvers.data_space import DataSpaceSolver
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.local_variance import estimate_local_variance, has_local_variance
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stochastic_logdet import make_factor_logdet
from jaxinv.solvers.stochastic_variance import (
    DRAW_RTOL,
    attach_std_derivative,
    estimate_uncontrolled_variance,
)

SET_UP_COST = 4e9  # that of a QR factor of 1,600 points


class KernelSolver(PosteriorSolver):
    """The values of the weights select between two preconditioners, so traced masks do too."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "cg")
    system: LinearSystem | None
    """From which the preconditioners are built; None once they are."""
    weights: SeparableWeights | None
    """None if only the sparse factor may be needed."""
    kronecker: KroneckerPreconditioner | None = None
    sparse: VecchiaPreconditioner | None = None

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        if settings.is_latent_only or not has_data_covariance(system):
            return NOT_APPLICABLE
        if (
            settings.method == "auto"
            and not has_kronecker_structure(system)
            and min(system.latent.size, system.data_size) <= MAX_EXACT_SIZE
            and system.latent.size * system.data_size <= MAX_AUTOMATIC_ENTRIES
            and solve_count > 1
        ):
            return NOT_APPLICABLE  # few points get exact variances
        return SET_UP_COST * (settings.method == "auto") + PRECONDITIONED_SOLVE_COST

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        system = jax.lax.stop_gradient(system)
        if has_kronecker_structure(system):
            return cls(system, SeparableWeights(system))
        return cls(None, None, sparse=VecchiaPreconditioner.from_data_covariance(system))

    @property
    def is_prepared(self) -> bool:
        return self.system is None

    def prepare(self) -> Self:
        if self.system is None:
            return self
        assert self.weights is not None
        kronecker = build_if(self.weights.is_close, self._get_kronecker)
        return dataclasses.replace(
            self, system=None, kronecker=kronecker, sparse=build_if(~self.weights.is_close, self._get_sparse)
        )

    def specialise(self) -> PosteriorSolver:
        if self.system is None or self.weights is None:
            return self
        if self.weights.is_close:
            return KernelSolver(
                None, self.weights, kronecker=_build_kronecker(self.weights, not self.weights.is_exact)
            )
        return KernelSolver(None, None, sparse=_build_sparse(self.system))

    def _get_kronecker(self) -> KroneckerPreconditioner:
        return self.kronecker or _build_kronecker(self.weights, True)

    def _get_sparse(self) -> VecchiaPreconditioner:
        return self.sparse or _build_sparse(self.system)

    def make_rhs(self, system: LinearSystem, latent: Array, data: Array) -> RightHandSide:
        return RightHandSide(latent, data=data)

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        def solve_in_data_space(criteria: StoppingCriteria) -> Solution:
            return DataSpaceSolver(self._get_sparse()).solve(system, rhs, criteria)

        def solve_by_factors(criteria: StoppingCriteria) -> Solution:
            kronecker = self._get_kronecker()
            solution = run_cg(system, rhs, rhs.compute_residual(system), kronecker, criteria)
            route_code = jnp.where(kronecker.is_exact, encode_route("kronecker"), solution.route_code)
            return solution._replace(route_code=route_code, approximation=0 * solution.x)

        if self.weights is None:
            return solve_in_data_space(criteria)
        if self.system is None and self.sparse is None:
            return solve_by_factors(criteria)
        return solve_conditionally(self.weights.is_close, solve_by_factors, solve_in_data_space, criteria)

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        inverse = Inverse(system, self.prepare(), settings)
        if not has_local_variance(system):
            return estimate_uncontrolled_variance(inverse, key, draw_count)
        constant: Any = jax.lax.stop_gradient(inverse)

        def compute_exact(kronecker: KroneckerPreconditioner) -> VarianceEstimate:
            std = constant.system.propagate_std(kronecker.compute_exact_std(constant.system.source))
            return VarianceEstimate(std, jnp.zeros(()), inverse.make_clear_faults())

        estimate = constant.solver.prefer_exact(
            compute_exact, lambda: estimate_local_variance(constant, key, draw_count)
        )
        return estimate._replace(
            std=attach_std_derivative(inverse, get_seed(key), estimate.std, draw_count, DRAW_RTOL)
        )

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        solver, constant = self.prepare(), jax.lax.stop_gradient(system)

        def estimate() -> tuple[Array, Array]:
            # Under nearly separable weights, `prepare` left the sparse factor empty.
            sparse = solver._get_sparse() if self.weights is None else _build_sparse(constant)
            return sparse.estimate_logdet(constant, key, probe_count)

        value, error = solver.prefer_exact(
            lambda x: (jnp.log1p(x.eigenvalues).sum(), jnp.zeros(())), estimate
        )
        return make_factor_logdet(Inverse(system, solver, settings), key, probe_count, value, error)

    def prefer_exact[T](
        self, compute_exact: Callable[[KroneckerPreconditioner], T], estimate: Callable[[], T]
    ) -> T:
        """Return the exact value where a prepared solver's weights allow it, and otherwise the estimate."""
        if (kronecker := self.kronecker) is None:
            return estimate()
        return jax.lax.cond(kronecker.is_exact, lambda: compute_exact(kronecker), estimate)


@jit_stage(static_argnums=1)
def _build_kronecker(weights: SeparableWeights, needs_multigrid: bool) -> KroneckerPreconditioner:
    return KroneckerPreconditioner.build(weights, needs_multigrid)


@jit_stage
def _build_sparse(system: LinearSystem) -> VecchiaPreconditioner:
    return VecchiaPreconditioner.from_data_covariance(system)
