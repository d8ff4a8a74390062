"""Preconditioned conjugate gradients in latent space, for any prior and response."""

import dataclasses
from typing import ClassVar, Self

import jax
from jaxtyping import Array, Key

from jaxinv.core.info import encode_route
from jaxinv.linalg.cg import solve_cg
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.preconditioners.base import (
    JACOBI_SAFETY_FACTOR,
    PROBED_SAFETY_FACTOR,
    PROVEN_SAFETY_FACTOR,
    DiagonalPreconditioner,
    Preconditioner,
)
from jaxinv.preconditioners.composite import JACOBI_PROBE_COUNT, build_composite, find_grid_components
from jaxinv.preconditioners.kronecker import (
    KroneckerPreconditioner,
    SeparableWeights,
    has_kronecker_structure,
)
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import (
    PRECONDITIONED_SOLVE_COST,
    UNSTRUCTURED_SOLVE_COST,
    LogdetEstimate,
    PosteriorSolver,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
)
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stochastic_logdet import estimate_logdet
from jaxinv.solvers.stochastic_variance import compute_control, estimate_variance


class CGSolver(PosteriorSolver):
    """CG with the user's preconditioner, a multigrid for each field among the prior's parts, or Jacobi's."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "cg")
    has_stages: ClassVar[bool] = True
    preconditioner: Preconditioner

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        return (
            PRECONDITIONED_SOLVE_COST * solve_count
            if find_grid_components(system)
            else UNSTRUCTURED_SOLVE_COST
        )

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        system, preconditioner = jax.lax.stop_gradient((system, settings.preconditioner))
        if preconditioner is not None:
            return cls(preconditioner)
        if components := find_grid_components(system):
            return cls(build_composite(system, components))
        if has_kronecker_structure(system):
            return cls(KroneckerPreconditioner.build(SeparableWeights(system)))
        diagonal = 1 / (1 + estimate_diagonal(system.apply_jacobian, system.latent, JACOBI_PROBE_COUNT))
        return cls(DiagonalPreconditioner(diagonal, route="jacobi-cg", safety_factor=JACOBI_SAFETY_FACTOR))

    @property
    def may_escalate(self) -> bool:
        return True

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        return run_cg(system, rhs, rhs.compute_residual(system), self.preconditioner, criteria)

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        inverse, control = Inverse(system, self, settings), compute_control(system, self.preconditioner, key)
        return estimate_variance(inverse, control, key, draw_count, self.preconditioner.safety_factor)

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        return estimate_logdet(Inverse(system, self, settings), key, probe_count)

    def specialise_for_newton(self) -> tuple[PosteriorSolver, float]:
        if (safety_factor := self.preconditioner.safety_factor) < PROBED_SAFETY_FACTOR:
            return self, 1.0
        relaxed = dataclasses.replace(self.preconditioner, safety_factor=PROVEN_SAFETY_FACTOR)
        return CGSolver(relaxed), (safety_factor / PROVEN_SAFETY_FACTOR) ** 0.5


def run_cg(
    system: LinearSystem,
    rhs: RightHandSide,
    b: Array,
    preconditioner: Preconditioner,
    criteria: StoppingCriteria,
) -> Solution:
    """Solve `A x = b`, where `b` is the value of `rhs`, which several branches of a `lax.cond` may share."""
    x, report, approximation = solve_cg(
        system.apply_precision,
        b,
        preconditioner,
        atol=criteria.atol,
        rtol=criteria.rtol,
        max_steps=criteria.max_steps,
        residual=lambda x: rhs.compute_residual(system, x),
        safety_factor=preconditioner.safety_factor,
        min_eigenvalue=1,
        is_apply_exact=not any(term.fast_normal for term in system.terms),
    )
    return Solution(x, report, encode_route(preconditioner.route), approximation)
