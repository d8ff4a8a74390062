"""Least squares by an orthogonal factorisation."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import flatten, matmul, norm
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.core.info import encode_route
from jaxinv.linalg.cg import Operator
from jaxinv.linalg.dense import MAX_AUTOMATIC_ENTRIES, MAX_DENSE_ENTRIES, build_matrix, check_dense_size
from jaxinv.linalg.refinement import Correction, SolveReport, refine_solution
from jaxinv.linalg.small_matrices import MAX_UNROLLED_SIZE, multiply_small, triangularize_matrix
from jaxinv.problem.flat_prior import FlatSystem, unflatten_std
from jaxinv.problem.linear_system import LinearSystem, SensorTerm
from jaxinv.solvers.base import (
    NOT_APPLICABLE,
    UNSTRUCTURED_SOLVE_COST,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
)
from jaxinv.solvers.least_squares.base import LeastSquaresSolver, Vector, make_rank_fault
from jaxinv.solvers.settings import Settings

MAX_MEMORY_GROWTH = 4  # of `J` over the matrices that the user holds, up to which QR is used at any size


class QRSolver(LeastSquaresSolver):
    """`[J | d] = Q R`, with `Q` never formed."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "dense")
    matrix: Float[Array, "data unknown"]
    data: Float[Array, " data"]
    upper: Float[Array, "unknown unknown+1"]
    column_norms: Vector
    solution: Vector
    inverse: Float[Array, "unknown unknown"]
    """Of the triangle of `J` with scaled columns."""

    def __init__(self, matrix: Float[Array, "data unknown"], data: Float[Array, " data"] | None) -> None:
        """Without `data` it is differentiable: an exact fit would make `[J | d]` singular."""
        row_count, size = matrix.shape
        augmented = matrix if data is None else jnp.column_stack([matrix, data])
        # LAPACK is safe in any units, so only the unrolled kernel needs the pass that rescales.
        upper = triangularize_matrix(augmented, rescale=augmented.shape[1] <= MAX_UNROLLED_SIZE)[:size]
        self.upper = jnp.pad(upper, ((0, 0), (0, size + 1 - upper.shape[1])))
        self.matrix, self.data = matrix, jnp.zeros(row_count) if data is None else data
        self.column_norms = norm(upper[:, :size], axis=0)
        right = jnp.column_stack([jnp.eye(size), self.upper[:, size]])
        solved = _back_substitute(upper[:, :size] / self.column_norms, right)
        self.inverse, self.solution = solved[:, :size], solved[:, size] / self.column_norms

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        assert isinstance(system, FlatSystem)
        entry_count = system.latent.size * max(system.data_size, system.latent.size)
        cost, given_count = (
            entry_count * system.latent.size,
            sum(a.size for a in jax.tree.leaves(system.matrices)),
        )
        if entry_count <= min(MAX_MEMORY_GROWTH * given_count, MAX_DENSE_ENTRIES):
            return min(cost, UNSTRUCTURED_SOLVE_COST)  # each CG step would read the whole matrix too
        return cost if entry_count <= MAX_AUTOMATIC_ENTRIES else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        assert isinstance(system, FlatSystem)
        size = system.latent.size
        check_dense_size('method="dense"', 'Use method="auto".', (max(system.data_size, size), size))
        blocks = [_build_rows(system, *pair) for pair in zip(system.terms, system.matrices, strict=True)]
        return cls(jnp.concatenate(blocks), system.whitened_data if system.needs_mean else None)

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        gain, latent = (0 if part is None else part for part in (rhs.gain, rhs.latent))
        whitened = 0 if rhs.latent is None else self.apply_root(rhs.latent, transpose=True)
        size = norm(gain * self.upper[:, -1] + whitened)

        # The residual's part in the range of `J` is the rounding error, which the next pass removes.
        def correct(
            state: tuple[Vector, Vector], *_: SolveReport | Array
        ) -> Correction[tuple[Vector, Vector]]:
            x = state[0] + self.apply_root(state[1])
            residual = latent + matmul(gain * self.data - multiply_small(self.matrix, x), self.matrix)
            error = self.apply_root(residual, transpose=True)
            return Correction((x, error), norm(error), size, criteria.atol)

        start = gain * self.solution, whitened + jnp.zeros_like(self.solution)
        (x, _), report = refine_solution(correct, start, size.dtype)
        return Solution(x, report, encode_route("dense"))

    def solve_damped(self, damping: Vector, max_steps: Array) -> Vector:
        stacked = jnp.concatenate([self.upper, jnp.pad(jnp.diag(damping), ((0, 0), (0, 1)))])
        upper = triangularize_matrix(stacked)[:-1]
        return _back_substitute(upper[:, :-1], upper[:, -1:])[:, 0]

    def solve_hessian(
        self, hessian: Operator, b: Vector, settings: Settings, *, is_normal: bool = False
    ) -> Vector:
        if not is_normal:
            return super().solve_hessian(hessian, b, settings)
        return jax.lax.custom_linear_solve(
            hessian, b, lambda _, b: self.apply_covariance(b, settings), symmetric=True
        )

    def find_rank_faults(self, max_steps: Array) -> Faults:
        (row_count, size), dtype = self.matrix.shape, self.column_norms.dtype
        # The least singular value that rounding leaves of exactly dependent columns is below this.
        rounding = (8 + math.sqrt(row_count)) * jnp.finfo(dtype).eps
        is_singular = ~(norm(self.inverse) * rounding < 1) | (row_count < size)
        return {make_rank_fault(dtype): is_singular & jnp.isfinite(self.column_norms).all()}

    def apply_root(self, u: Vector, transpose: bool = False) -> Vector:
        if transpose:
            return multiply_small(u / self.column_norms, self.inverse)
        return multiply_small(self.inverse, u) / self.column_norms

    def apply_covariance(self, v: Vector, settings: Settings) -> Vector:
        return self.apply_root(self.apply_root(v, transpose=True))

    def compute_covariance(self, settings: Settings) -> Float[Array, "unknown unknown"]:
        root = self.inverse / self.column_norms[:, None]
        return matmul(root, root.T)

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        return VarianceEstimate(unflatten_std(system, self.bound_std()), jnp.zeros(()), merge_faults())

    def bound_std(self) -> Vector:
        return norm(self.inverse, axis=1) / self.column_norms


def _build_rows(system: LinearSystem, term: SensorTerm, matrix: Array | None) -> Float[Array, "data unknown"]:
    """Return one sensor's rows of `J`, from its response's `matrix` if it has one."""
    if matrix is None:
        return build_matrix(
            lambda x: flatten(term.predict_whitened(system.synthesise(x))), system.latent.size
        )
    noise, zero = term.noise, jnp.zeros((), term.innovation.dtype)
    return jax.vmap(lambda y: flatten(noise.whiten(jnp.where(noise.measured, y, zero))), 1, 1)(matrix)


def _back_substitute(upper: Float[Array, "n n"], right: Float[Array, "n k"]) -> Float[Array, "n k"]:
    if len(upper) > MAX_UNROLLED_SIZE:
        return solve_triangular(upper, right)
    rows = []
    for j in reversed(range(len(upper))):
        rows.append(right[j] / upper[j, j])
        right = right[:j] - upper[:j, j, None] * rows[-1]
    return jnp.stack(rows[::-1])
