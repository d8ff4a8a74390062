"""Conjugate gradients in data space, on `C = 1 + J J^T`.

For `b = z + J^T d`, the solution is `x = z + J^T α` with `C α = d - J z`. If that equation has the residual
`r`, the error of `x` is at most `|r|` in posterior σ, whatever the preconditioner.
"""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import compute_scale, norm
from jaxinv.core.compilation import jit_stage
from jaxinv.core.info import encode_route
from jaxinv.linalg.refinement import Correction, SolveReport, refine_solution
from jaxinv.preconditioners.base import PROVEN_SAFETY_FACTOR
from jaxinv.preconditioners.data_space import DataPreconditioner, list_data_preconditioners
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import (
    NOT_APPLICABLE,
    LogdetEstimate,
    PosteriorSolver,
    RightHandSide,
    Solution,
    StoppingCriteria,
    VarianceEstimate,
)
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stochastic_logdet import make_factor_logdet
from jaxinv.solvers.stochastic_variance import compute_control, estimate_variance


class _CGState(NamedTuple):
    x: Float[Array, " latent"]
    alpha: Float[Array, " data"]
    r: Float[Array, " data"]
    p: Float[Array, " data"]
    rz: Array
    error: Array
    size: Array
    steps: Array


class DataSpaceSolver(PosteriorSolver):
    """CG with the strongest preconditioner that applies to the data."""

    methods: ClassVar[tuple[str, ...]] = ("data",)
    has_stages: ClassVar[bool] = True
    preconditioner: DataPreconditioner

    @classmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        kinds = list_data_preconditioners(system, system.data_size)
        return kinds[-1].estimate_cost(system, system.data_size, solve_count) if kinds else NOT_APPLICABLE

    @classmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        if not (kinds := list_data_preconditioners(system, system.data_size)):
            raise ValueError(
                f'method="data" got {system.data_size} real data, too many for a dense factor, and they are '
                "not pixels or Interpolate points of one field with uncorrelated noise. "
                'Use method="auto".'
            )
        return cls(build_data_preconditioner(jax.lax.stop_gradient(system), kinds[-1], system.data_size))

    def make_rhs(self, system: LinearSystem, latent: Array, data: Array) -> RightHandSide:
        return RightHandSide(latent, data=data)

    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        latent = jnp.zeros(system.latent.shape) if rhs.latent is None else rhs.latent
        data = jnp.zeros(system.data_size) if rhs.data is None else rhs.data
        data = jnp.where(
            system.is_measured, data if rhs.gain is None else data + rhs.gain * system.whitened_data, 0
        )
        unit = compute_scale(jnp.concatenate([latent, data]))  # solving for x / unit keeps squares in range
        latent, data, atol = latent / unit, data / unit, criteria.atol / unit

        def compute_target(size: Array) -> Array:
            return jnp.minimum(atol, criteria.rtol * size)

        def make_state(x: Array, alpha: Array, r: Array, p: Array, rz: Array, steps: Array) -> _CGState:
            size = jnp.sqrt(jnp.sum(x**2) + jnp.sum((data - alpha - r) ** 2))
            return _CGState(x, alpha, r, p, rz, jnp.sqrt(jnp.sum(r**2)), size, steps)

        def take_step(s: _CGState) -> _CGState:
            z = self.preconditioner(s.r)
            rz = jnp.sum(s.r * z)
            p = z + rz / s.rz * s.p
            direction = system.apply_adjoint(p)
            length = rz / (jnp.sum(p**2) + jnp.sum(direction**2))
            r = s.r - length * (p + system.apply_jacobian(direction))
            return make_state(s.x + length * direction, s.alpha + length * p, r, p, rz, s.steps + 1)

        def is_running(s: _CGState) -> Array:
            return (s.error > compute_target(s.size)) & (s.steps < criteria.max_steps)

        def correct(state: tuple[Array, Array], previous: SolveReport, is_first: Array) -> Correction:
            """Each pass starts from both true residuals, so its change in `x` measures the rounding."""
            last_x, alpha = state
            x = latent + system.apply_adjoint(alpha)
            r, infinity = data - alpha - system.apply_jacobian(x), jnp.full((), jnp.inf, x.dtype)
            s = jax.lax.while_loop(
                is_running, take_step, make_state(x, alpha, r, 0 * r, infinity, previous.steps)
            )
            change = jnp.hypot(norm(s.x - last_x), norm(system.apply_jacobian(s.x - last_x)))
            is_exhausted = (s.steps >= criteria.max_steps) & (s.error > compute_target(s.size))
            error = jnp.where(is_exhausted, s.error, jnp.maximum(s.error, change))
            return Correction((s.x, s.alpha), error, s.size, compute_target(s.size), s.steps, is_exhausted)

        (x, _), report = refine_solution(correct, (0 * latent, 0 * data), latent.dtype)
        report = report._replace(error=report.error * unit, size=report.size * unit)
        return Solution(x * unit, report, encode_route(self.preconditioner.route), jnp.zeros_like(x))

    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        inverse, control = Inverse(system, self, settings), compute_control(system, self.preconditioner, key)
        return estimate_variance(inverse, control, key, draw_count, PROVEN_SAFETY_FACTOR)

    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        value, error = self.preconditioner.estimate_logdet(jax.lax.stop_gradient(system), key, probe_count)
        return make_factor_logdet(Inverse(system, self, settings), key, probe_count, value, error)


@jit_stage(static_argnums=(1, 2))
def build_data_preconditioner(
    system: LinearSystem, kind: type[DataPreconditioner], capacity: int
) -> DataPreconditioner:
    """Return the preconditioner for at most `capacity` measured data."""
    return kind.build(system, capacity)
