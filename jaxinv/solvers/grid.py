"""The solver for a prior that is one field on a Cartesian grid.

The values of the data's weights select among its algorithms, by `lax.cond`, so traced masks do too:

| Route | Weights | Algorithm |
|---|---|---|
| `fourier` | Uniform, on a periodic grid | `A` is diagonal in Hartley modes |
| `fourier-cg` | Of low contrast, on a periodic grid | CG, preconditioned by that diagonal |
| `multigrid-cg` | Any other | CG, preconditioned by multigrid |
| `low-rank-cg` | Not local, and constraining few modes | CG, preconditioned by a sketch of `J` |
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from jaxinv.core.arrays import make_zeros
from jaxinv.core.compilation import jit, jit_stage
from jaxinv.core.faults import merge_faults
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.dense import DenseFactor, sketch_rows
from jaxinv.linalg.factor_logdet import MIN_PROBE_COUNT
from jaxinv.preconditioners.base import (
    PROVEN_SAFETY_FACTOR,
    DiagonalPreconditioner,
    LowRankPreconditioner,
)
from jaxinv.preconditioners.data_space import estimate_sparse_logdet, has_small_sparse_factor
from jaxinv.preconditioners.field_multigrid import WEIGHT_CAP_FACTOR, FieldMultigrid, WeightedField
from jaxinv.preconditioners.normal_form import NormalForm, find_normal_form
from jaxinv.preconditioners.readout import StdTerm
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
    make_exact_solution,
    solve_conditionally,
)
from jaxinv.solvers.cg import CGSolver, run_cg
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.spectral import compute_spectral_logdet, compute_spectral_std
from jaxinv.solvers.stochastic_logdet import estimate_logdet, make_factor_logdet
from jaxinv.solvers.stochastic_variance import compute_control, estimate_variance
from jaxinv.tracing.batching import share_if_equal

MAX_SKETCH_ENTRIES = 2**23  # of a sketch's rows: 64 MB in float64
MAX_SKETCH_RANK = 1024  # bounds the cost of its QR by `UNSTRUCTURED_SOLVE_COST`
MIN_SKETCH_RANK = 256  # a problem that allows fewer rows is too large for them to cover its modes


class GridSolver(PosteriorSolver):
    """Exact in Hartley modes where the weights allow it, and otherwise CG."""

    methods: ClassVar[tuple[str, ...]] = ("auto", "cg")
    field: WeightedField
    may_be_exact: bool = eqx.field(static=True)
    multigrid: FieldMultigrid | None = None
    low_rank: tuple[Bool[Array, ""], LowRankPreconditioner] | None = None
    """Whether to use the sketch, and the sketch, which is zero if it is not used."""
    is_exact: bool = eqx.field(static=True, default=False)
    """Whether the weights are known to be uniform."""

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        is_applicable = isinstance(system.source, GridField) and settings.preconditioner is None
        return PRECONDITIONED_SOLVE_COST * solve_count if is_applicable else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        system = jax.lax.stop_gradient(system)
        source = system.source
        assert isinstance(source, GridField)
        form = find_normal_form(source, system.terms)
        field = WeightedField(source, form.adapt_to_multigrid())
        may_be_exact = settings.method == "auto" and form.is_proven and not field.is_padded
        solver = cls(field, may_be_exact, low_rank=_build_low_rank(system, source, form))
        return solver if solver.low_rank is None else solver.prepare()

    @property
    def may_escalate(self) -> bool:
        return not self.is_exact

    @property
    def is_prepared(self) -> bool:
        return self.is_exact or self.multigrid is not None

    def prepare(self) -> Self:
        def build_multigrid(field: WeightedField) -> FieldMultigrid:
            if field.is_padded:
                return field.build_multigrid()
            build = jax.jit(lambda: field.build_multigrid())
            return build_if(field.needs_multigrid, build)

        if self.is_prepared:
            return self
        return dataclasses.replace(self, multigrid=share_if_equal(build_multigrid)(self.field))

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        b = rhs.compute_residual(system)
        solve_locally = functools.partial(self._solve_by_weights, system, rhs, b)
        if self.low_rank is None:
            return solve_locally(criteria)
        solve_by_sketch = functools.partial(run_cg, system, rhs, b, self.low_rank[1])
        return solve_conditionally(self.low_rank[0], solve_by_sketch, solve_locally, criteria)

    def _solve_by_weights(
        self, system: LinearSystem, rhs: RightHandSide, b: Array, criteria: StoppingCriteria
    ) -> Solution:
        field = self.field

        def solve_by_multigrid(criteria: StoppingCriteria) -> Solution:
            return run_cg(system, rhs, b, self.multigrid or field.build_multigrid(), criteria)

        def solve_by_diagonal(criteria: StoppingCriteria) -> Solution:
            return run_cg(system, rhs, b, _build_diagonal(field), criteria)

        def solve_iteratively(criteria: StoppingCriteria) -> Solution:
            return solve_conditionally(field.needs_multigrid, solve_by_multigrid, solve_by_diagonal, criteria)

        def solve_exactly(_: StoppingCriteria) -> Solution:
            return make_exact_solution(field.invert_uniform(1 / WEIGHT_CAP_FACTOR) * b, "fourier")

        if self.is_exact:
            return solve_exactly(criteria)
        if field.is_padded:  # padding has zero weight, like a gap
            return solve_by_multigrid(criteria)
        if not self.may_be_exact:
            return solve_iteratively(criteria)
        return solve_conditionally(field.is_uniform, solve_exactly, solve_iteratively, criteria)

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        def estimate() -> VarianceEstimate:
            solver = self.prepare()
            inverse, control = Inverse(system, solver, settings), solver._compute_control(system, key)
            return estimate_variance(inverse, control, key, draw_count, self.field.safety_factor)

        if not (self.may_be_exact and system.has_pointwise_outer()):
            return estimate()
        return self._prefer_exact(VarianceEstimate, lambda: compute_spectral_std(system), estimate)

    def _compute_control(self, system: LinearSystem, key: Key[Array, ""]) -> StdTerm:
        """Return the control variate of the preconditioner that `solve` selects."""
        measure = functools.partial(compute_control, system, key=key)

        def measure_local() -> StdTerm:
            if self.multigrid is None:
                return measure(_build_diagonal(self.field))
            if self.field.is_padded:
                return measure(self.multigrid)
            return jax.lax.cond(
                self.field.needs_multigrid,
                lambda: measure(self.multigrid),
                lambda: measure(_build_diagonal(self.field)),
            )

        if (low_rank := self.low_rank) is None:
            return measure_local()
        return jax.lax.cond(low_rank[0], lambda: measure(low_rank[1]), measure_local)

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        def estimate() -> LogdetEstimate:
            inverse = Inverse(system, self.prepare(), settings)
            # A request for fewer probes is one for speed, and the factor would take most of the time.
            if (probe_count or MIN_PROBE_COUNT) < MIN_PROBE_COUNT or not has_small_sparse_factor(system):
                return estimate_logdet(inverse, key, probe_count)
            return make_factor_logdet(
                inverse, key, probe_count, *estimate_sparse_logdet(system, key, probe_count)
            )

        return (
            self._prefer_exact(LogdetEstimate, lambda: compute_spectral_logdet(system), estimate)
            if self.may_be_exact
            else estimate()
        )

    def _prefer_exact[T: (VarianceEstimate, LogdetEstimate)](
        self, result_type: type[T], compute_exact: Callable[[], Array], estimate: Callable[[], T]
    ) -> T:
        """Return the exact value, with no error and no faults, where the weights are uniform."""
        if self.is_exact:
            return result_type(compute_exact(), jnp.zeros(()), merge_faults())
        traced_once = jax.jit(estimate)
        shapes = jax.eval_shape(traced_once)
        exact_tail = make_zeros(shapes[1:])
        return jax.lax.cond(
            self.field.is_uniform, lambda: result_type(compute_exact(), *exact_tail), traced_once
        )

    def find_exact_logdet(self) -> tuple[Bool[Array, ""] | bool, Callable[[LinearSystem], Array]]:
        return (
            (self.field.is_uniform, compute_spectral_logdet)
            if self.may_be_exact
            else super().find_exact_logdet()
        )

    def specialise(self) -> PosteriorSolver:
        if self.low_rank is not None:
            return self
        if not self.field.is_padded:
            if self.may_be_exact and _has_uniform_weights(self.field):
                return dataclasses.replace(self, is_exact=True)
            if not _needs_multigrid(self.field):
                return CGSolver(_build_diagonal(self.field))
        return CGSolver(_build_multigrid(self.field))

    def specialise_for_newton(self) -> tuple[PosteriorSolver, float]:
        if self.low_rank is not None:
            return self, 1.0
        return CGSolver(
            self.field.build_multigrid()
        ).specialise_for_newton()  # one compiled branch, not three

    def apply_cheap_inverse(self, residual: Float[Array, " latent"]) -> Float[Array, " latent"]:
        return self.field.invert_uniform(self.field.weight.mean()) * residual

    def bound_std(self, system: LinearSystem) -> Array | float:
        """That of a periodic field whose pixels all have the largest weight."""
        if self.low_rank is not None:
            return 0.0
        core = system.core
        assert isinstance(core, GridField)
        prior = (core.root.diagonal.ravel() / core.unit) ** 2
        return core.unit * jnp.sqrt(jnp.mean(prior * self.field.invert_uniform(1 / WEIGHT_CAP_FACTOR)))


@jit_stage
def _has_uniform_weights(field: WeightedField) -> Bool[Array, ""]:
    return field.is_uniform


@jit_stage
def _needs_multigrid(field: WeightedField) -> Bool[Array, ""]:
    return field.needs_multigrid


@jit_stage
def _build_multigrid(field: WeightedField) -> FieldMultigrid:
    return field.build_multigrid()


@jit
def _build_diagonal(field: WeightedField) -> DiagonalPreconditioner:
    diagonal = field.invert_uniform(field.weight.mean())
    return DiagonalPreconditioner(diagonal, route="fourier-cg", safety_factor=field.safety_factor)


def _build_low_rank(
    system: LinearSystem, source: GridField, form: NormalForm
) -> tuple[Bool[Array, ""], LowRankPreconditioner] | None:
    """Return a sketch of `J`, and whether the data are not local and constrain few modes."""
    sizes = system.latent.size, system.data_size
    rank = min(*sizes, MAX_SKETCH_ENTRIES // max(sizes), MAX_SKETCH_RANK)
    if form.is_proven or rank < min(*sizes, MIN_SKETCH_RANK):
        return None
    probed = WeightedField(source, form)
    mode_count = jnp.minimum(jnp.sum(1 - probed.invert_uniform(probed.weight.mean())), min(sizes))
    is_used = jnp.asarray(form.is_nonlocal & (mode_count <= 2 * rank))
    build = jax.jit(lambda: DenseFactor(sketch_rows(system.apply_jacobian, sizes[0], rank)))
    factor = build_if(is_used, build)
    return is_used, LowRankPreconditioner(factor, route="low-rank-cg", safety_factor=PROVEN_SAFETY_FACTOR)
