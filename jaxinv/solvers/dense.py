"""The exact solver for systems with few latents or few data."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree, count_reals, infer_shapes, matmul, norm
from jaxinv.core.faults import merge_faults
from jaxinv.core.info import encode_route
from jaxinv.fields.base import Field
from jaxinv.linalg.dense import MAX_AUTOMATIC_ENTRIES, DenseFactor, build_matrix, check_dense_size, map_basis
from jaxinv.linalg.refinement import Correction, SolveReport, refine_solution
from jaxinv.linalg.sums_of_squares import compute_batched_norm
from jaxinv.problem.linear_system import LinearSystem, linearise_model
from jaxinv.solvers.base import (
    NOT_APPLICABLE,
    UNSTRUCTURED_SOLVE_COST,
    LogdetEstimate,
    PosteriorSolver,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
)
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import build_adjoint

# About two seconds. Beyond this cost, variances are computed as differences.
MAX_SUM_OF_SQUARES_COST = 2 * UNSTRUCTURED_SOLVE_COST


class DenseSolver(PosteriorSolver):
    """A QR factor of `A`, with iterative refinement to measure and remove its rounding errors."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "dense")
    is_factorised: ClassVar[bool] = True
    factor: DenseFactor

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        sizes = system.latent.size, system.data_size
        return math.prod(sizes) * min(sizes) if math.prod(sizes) <= MAX_AUTOMATIC_ENTRIES else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        check_dense_size('method="dense"', 'Use method="auto".', (system.data_size, system.latent.size))
        return cls(_factorise_system(system))

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        matrix = self.factor.matrix
        data = jnp.zeros(len(matrix)) if rhs.gain is None else rhs.gain * system.whitened_data
        latent = jnp.zeros(matrix.shape[1]) if rhs.latent is None else rhs.latent

        def correct(x: Array, previous: SolveReport, is_first: Array) -> Correction[Array]:
            whitened = self.factor.multiply_by_root(latent - x + matmul(data - matmul(matrix, x), matrix))
            error = norm(whitened)
            size = jnp.where(is_first, error, previous.size)
            target = jnp.minimum(criteria.atol, criteria.rtol * size)
            return Correction(x + self.factor.apply_root(whitened), error, size, target)

        x, report = refine_solution(correct, jnp.zeros_like(latent), data.dtype)
        return Solution(x, report, encode_route("dense-data" if self.factor.is_wide else "dense-signal"))

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        data_count, latent_count = self.factor.matrix.shape
        is_costly = self.factor.is_wide and latent_count**2 * data_count > MAX_SUM_OF_SQUARES_COST
        if is_costly and isinstance(system.core, Field) and system.has_pointwise_outer():
            std, error = self._compute_field_std(system, system.core)
            return VarianceEstimate(system.propagate_std(std), error, merge_faults())
        to_signal, count = system.linearise_signal(), latent_count + self.factor.is_wide * data_count

        def compute_column(index: Array) -> PyTree:
            return to_signal(self.factor.apply_root(jax.nn.one_hot(index, count)))

        width = max(count, count_reals(infer_shapes(to_signal, system.latent)))
        return VarianceEstimate(
            compute_batched_norm(compute_column, count, width), jnp.zeros(()), merge_faults()
        )

    def _compute_field_std(self, system: LinearSystem, field: Field) -> tuple[Array, Array]:
        """Return σ of a large field under few data, and its relative error."""
        (data_count, latent_count), space = self.factor.matrix.shape, field.space
        synthesise = linearise_model(field, None)[1]
        if field.is_heavily_padded and space.size * latent_count * data_count <= MAX_SUM_OF_SQUARES_COST:
            get_row = build_adjoint(lambda x: synthesise(x).ravel(), system.latent)
            std = map_basis(
                lambda e: norm(self.factor.multiply_by_root(get_row(e))), space.size, latent_count
            )
            return std.reshape(space.shape), jnp.zeros(())
        # Subtract the variance that the data explain from the prior's. Cancellation limits the accuracy.
        prior_std, directions = field.compute_pixel_std(), self.factor.q[:latent_count].T
        explained = compute_batched_norm(lambda j: synthesise(directions[j]), data_count, latent_count)
        eps = jnp.finfo(prior_std.dtype).eps
        fraction = jnp.maximum(1 - (explained / prior_std) ** 2, eps)
        return prior_std * jnp.sqrt(fraction), 10 * eps / fraction.min()

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        return LogdetEstimate(self.factor.log_determinant, jnp.zeros(()), merge_faults())

    def find_exact_logdet(self) -> tuple[bool, Callable[[LinearSystem], Array]]:
        def compute_logdet(system: LinearSystem) -> Array:
            """`d log det A = 2 tr(A^-1 J^T dJ)`, and the two blocks of `Q` give `J A^-1`."""
            factor = jax.lax.stop_gradient(self.factor)
            top, bottom = jnp.split(factor.q, [max(factor.matrix.shape)])
            gradient = matmul(bottom, top.T) if factor.is_wide else matmul(top, bottom.T)
            change = build_matrix(system.apply_jacobian, system.latent.size) - factor.matrix
            return factor.log_determinant + 2 * jnp.sum(gradient * change)

        return True, compute_logdet

    def apply_cheap_inverse(self, residual: Float[Array, " latent"]) -> Float[Array, " latent"]:
        return self.factor(residual)


def _factorise_system(system: LinearSystem) -> DenseFactor:
    return DenseFactor(build_matrix(system.apply_jacobian, system.latent.size))
