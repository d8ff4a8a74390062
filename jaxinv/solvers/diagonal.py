"""The exact solver for systems in which each datum depends on one latent."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.faults import merge_faults
from jaxinv.preconditioners.base import PROVEN_SAFETY_FACTOR, DiagonalPreconditioner
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import (
    NOT_APPLICABLE,
    UNSTRUCTURED_SOLVE_COST,
    LogdetEstimate,
    PosteriorSolver,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
    make_exact_solution,
)
from jaxinv.solvers.dense import DenseSolver
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stochastic_variance import compute_control, estimate_variance
from jaxinv.tracing.linearity import Linearity, classify_linearity


class DiagonalSolver(PosteriorSolver):
    """`A = diag(precision)`."""

    precision: Float[Array, " latent"]

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        return 0.0 if system.is_pointwise() else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        return cls(_compute_diagonal(system))

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        return make_exact_solution(rhs.compute_residual(system) / self.precision, "diagonal")

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        to_signal = system.linearise_signal()
        if classify_linearity(to_signal, system.latent) <= Linearity.POINTWISE:
            std = jax.tree.map(jnp.abs, to_signal(self.precision**-0.5))
            return VarianceEstimate(std, jnp.zeros(()), merge_faults())
        if DenseSolver.estimate_cost(system, settings, 1) <= UNSTRUCTURED_SOLVE_COST:
            return DenseSolver.build(system, settings).compute_variance(system, settings, key, draw_count)
        exact = DiagonalPreconditioner(
            1 / self.precision, route="diagonal", safety_factor=PROVEN_SAFETY_FACTOR
        )
        control = compute_control(system, exact, key)
        return estimate_variance(
            Inverse(system, self, settings), control, key, draw_count, PROVEN_SAFETY_FACTOR
        )

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        return LogdetEstimate(jnp.log(self.precision).sum(), jnp.zeros(()), merge_faults())

    def find_exact_logdet(self) -> tuple[bool, Callable[[LinearSystem], Array]]:
        return True, lambda system: jnp.log(_compute_diagonal(system)).sum()

    def apply_cheap_inverse(self, residual: Float[Array, " latent"]) -> Float[Array, " latent"]:
        return residual / self.precision


def _compute_diagonal(system: LinearSystem) -> Float[Array, " latent"]:
    return system.apply_precision(jnp.ones(system.latent.size))
