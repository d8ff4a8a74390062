"""The exact solver for pixels of a field with a few thousand spherical harmonics.

Where a spectrum ends far above the noise, the data's precision has long tails, so no sparse factor is close
to it. The precision of the harmonics is then small enough for a Cholesky factor.
"""

import functools
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from jaxinv.core.arrays import count_reals, infer_shapes
from jaxinv.core.faults import merge_faults
from jaxinv.fields.harmonic_root import HarmonicRoot
from jaxinv.fields.kernel_field import KernelField
from jaxinv.linalg.sparse_root import compute_jittered_root
from jaxinv.linalg.sums_of_squares import compute_batched_norm
from jaxinv.preconditioners.base import PROVEN_SAFETY_FACTOR, TriangularPreconditioner
from jaxinv.problem.indexed_data import IndexedData, has_indexed_data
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
from jaxinv.solvers.kernel import SET_UP_COST, KernelSolver
from jaxinv.solvers.settings import Settings

MAX_DEGREE = 72  # the factor then takes 0.2 GB
MAX_SPARSE_SNR = 1000  # at `lmax`; the sparse factor takes about 10 √SNR steps
MAX_WAVE_ENTRIES = 2**25  # pixels times degrees, which bounds the tables at about 1 GB


class HarmonicSolver(PosteriorSolver):
    """CG, preconditioned by the Cholesky factor of `A`. One step removes all but the rounding errors."""

    is_factorised: ClassVar[bool] = True
    preconditioner: TriangularPreconditioner

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        if not _has_few_harmonics(system):
            return NOT_APPLICABLE
        cost = PRECONDITIONED_SOLVE_COST + system.latent.size**3 / 6
        return cost if solve_count == 1 else min(cost, SET_UP_COST)

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        weights = IndexedData.from_system(system).compute_weights()
        precision = _get_root(system.source).compute_gram(weights) + jnp.eye(system.latent.size)
        root = compute_jittered_root(precision.T)  # in LAPACK's order, it needs no transposition
        return cls(TriangularPreconditioner(root, route="harmonic", safety_factor=PROVEN_SAFETY_FACTOR))

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        return run_cg(system, rhs, rhs.compute_residual(system), self.preconditioner, criteria)

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        count, to_signal = system.latent.size, system.linearise_signal()
        rows = jax.scipy.linalg.solve_triangular(self.preconditioner.root, jnp.eye(count), lower=True)
        width = count_reals(system.point) + count_reals(infer_shapes(to_signal, system.latent))
        std = compute_batched_norm(lambda j: to_signal(rows[j]), count, 16 * width)
        return VarianceEstimate(std, jnp.zeros(()), merge_faults())

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        value = 2 * jnp.log(jnp.diagonal(self.preconditioner.root)).sum()
        return LogdetEstimate(value, jnp.zeros(()), merge_faults())

    def apply_cheap_inverse(self, residual: Float[Array, " latent"]) -> Float[Array, " latent"]:
        return self.preconditioner(residual)


class CutSpectrumSolver(KernelSolver):
    """For single solves, the signal-to-noise ratio at `lmax` selects between the two factors."""

    methods: ClassVar[tuple[str, ...]] = ("auto",)
    is_factorised: ClassVar[bool] = True
    is_cut: Bool[Array, ""] = eqx.field(kw_only=True)
    exact: HarmonicSolver = eqx.field(kw_only=True)

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        return SET_UP_COST if _has_few_harmonics(system) else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        system, root = jax.lax.stop_gradient((system, _get_root(system.source)))
        weight = jnp.sum(IndexedData.from_system(system).gains ** 2) / (4 * jnp.pi)
        is_cut = weight * root.amplitudes[-1] ** 2 > MAX_SPARSE_SNR
        exact = build_if(is_cut, lambda: HarmonicSolver.build(system, settings))
        return cls(None, None, sparse=KernelSolver.build(system, settings).sparse, is_cut=is_cut, exact=exact)

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        def solve_exactly(criteria: StoppingCriteria) -> Solution:
            return self.exact.solve(system, rhs, criteria)._replace(
                approximation=jnp.zeros(system.latent.shape)
            )

        return solve_conditionally(
            self.is_cut, solve_exactly, functools.partial(super().solve, system, rhs), criteria
        )


def _has_few_harmonics(system: LinearSystem) -> bool:
    """Return whether the data are pixels of one field with few harmonics, in float64."""
    field = system.source
    if not (
        isinstance(field, KernelField) and len(field.factors) == 1 and system.latent.dtype == jnp.float64
    ):
        return False
    root = field.factors[0].root
    if not isinstance(root, HarmonicRoot) or root.space.lmax > MAX_DEGREE:
        return False
    return root.space.size * root.space.lmax <= MAX_WAVE_ENTRIES and has_indexed_data(system)


def _get_root(field: object) -> HarmonicRoot:
    assert isinstance(field, KernelField)
    root = field.factors[0].root
    assert isinstance(root, HarmonicRoot)
    return root
