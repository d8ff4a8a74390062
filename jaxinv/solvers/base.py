"""The protocol of a solver for `A x = b`, where `A = 1 + J^T J` or, with no prior, `A = J^T J`."""

import abc
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key, UInt8

from jaxinv.core.arrays import PyTree, make_zeros
from jaxinv.core.faults import Faults
from jaxinv.core.info import encode_route
from jaxinv.linalg.refinement import SolveReport
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.settings import Settings

# Costs are in units of `rows * columns * min(rows, columns)` of a QR factorisation that takes equally long.
# Two CPU cores run 2e10 of those in about a second.
PRECONDITIONED_SOLVE_COST = 2e8  # of CG with a field's preconditioner, at the sizes where QR competes
UNSTRUCTURED_SOLVE_COST = 2e10  # of CG with a diagonal scaling, which may take thousands of steps
MANY_SOLVES = 100  # about the number behind a stochastic variance or log-determinant
NOT_APPLICABLE = math.inf


class StoppingCriteria(eqx.Module):
    """A solve ends at the error `sqrt(e A e) <= min(atol, rtol * sqrt(x A x))`, or at `max_steps`."""

    atol: Array
    rtol: Array
    max_steps: Array

    @classmethod
    def from_rtol(cls, rtol: Array | float, max_steps: Array | int) -> Self:
        """Return criteria with no absolute tolerance."""
        return cls(jnp.asarray(jnp.inf), jnp.asarray(rtol), jnp.asarray(max_steps))


class RightHandSide(eqx.Module):
    """`b = latent + J^T (gain * d + data)`, where None is zero.

    The parts stay apart so that float32 can form `d - J x`.
    """

    latent: Float[Array, " latent"] | None = None
    gain: Float[Array, ""] | None = None
    data: Float[Array, " data"] | None = None

    def compute_residual(self, system: LinearSystem, x: Array | None = None) -> Float[Array, " latent"]:
        """Return `b - (1 + J^T J) x`, or `b` if `x` is None."""
        data_part = 0 if x is None and self.gain is None else system.compute_normal_residual(x, self.gain)
        data_part += 0 if self.data is None else system.apply_adjoint(self.data)
        return jnp.asarray(data_part + (0 if self.latent is None else self.latent) - (0 if x is None else x))


class Solution(NamedTuple):
    """The solution `x`, how the solve ended, and the encoded name of the solver."""

    x: Float[Array, " latent"]
    report: SolveReport
    route_code: UInt8[Array, " length"]
    approximation: Float[Array, " latent"] | None = None
    """`M b` for the preconditioner `M`, from a solver whose variance is estimated."""


class VarianceEstimate(NamedTuple):
    """The signal's variance, held as its square root so that it cannot overflow in any units."""

    std: PyTree
    error: Float[Array, ""]
    """The relative rms error of `std`; zero if it is exact."""
    faults: Faults


class LogdetEstimate(NamedTuple):
    """`log det A` and its standard error, which is zero if it is exact."""

    value: Float[Array, ""]
    error: Float[Array, ""]
    faults: Faults


class Solver(eqx.Module):
    """What is computed once for all the solves of one system, such as a factor or a preconditioner."""

    methods: ClassVar[tuple[str, ...]] = ("auto",)
    """The values of `method=` under which it may be selected."""

    @classmethod
    @abc.abstractmethod
    def estimate_cost(cls, system: LinearSystem, settings: Settings, solve_count: int) -> float:
        """Return the cost of set-up and `solve_count` solves, or `NOT_APPLICABLE`.

        It reads no array's values.
        """

    @classmethod
    @abc.abstractmethod
    def build(cls, system: LinearSystem, settings: Settings) -> Self:
        """Return the solver for `system`."""

    @abc.abstractmethod
    def solve(self, system: LinearSystem, rhs: RightHandSide, criteria: StoppingCriteria) -> Solution:
        """Return `A^-1 b`. `Inverse` adds the derivatives."""

    @abc.abstractmethod
    def compute_variance(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], draw_count: int | None
    ) -> VarianceEstimate:
        """Return the signal's variance `diag(B A^-1 B^H)`, from `draw_count` solves if it is not exact."""


class PosteriorSolver(Solver):
    """A solver for `A = 1 + J^T J`, the posterior precision of standard-normal latents."""

    is_factorised: ClassVar[bool] = False
    """Whether `build` computes a dense factor."""
    has_stages: ClassVar[bool] = False
    """Whether `compute_variance` calls only compiled functions, so that it may run outside `jit`."""

    @property
    def may_escalate(self) -> bool:
        """Whether it iterates in latent space, so that `solvers.escalation` may replace it."""
        return False

    def make_rhs(self, system: LinearSystem, latent: Array, data: Array) -> RightHandSide:
        """Return `latent + J^T data`, in the form that this solver handles best."""
        return RightHandSide(latent + system.apply_adjoint(data))

    @abc.abstractmethod
    def compute_logdet(
        self, system: LinearSystem, settings: Settings, key: Key[Array, ""], probe_count: int | None
    ) -> LogdetEstimate:
        """Return `log det A`, from `probe_count` probes if inexact. Its derivative is unbiased."""

    def find_exact_logdet(self) -> tuple[Bool[Array, ""] | bool, Callable[[LinearSystem], Array]]:
        """Return whether `log det A` has an exact formula, and a function with its value and gradient."""
        return False, lambda _: jnp.zeros(())

    @property
    def is_prepared(self) -> bool:
        """False if each solve would build a preconditioner of its own, which saves memory for one solve."""
        return True

    def prepare(self) -> Self:
        """Return an equivalent solver that `is_prepared`."""
        return self

    def specialise(self) -> "PosteriorSolver":
        """For concrete arrays, return a solver that compiles only the algorithm which their values select."""
        return self

    def specialise_for_newton(self) -> tuple["PosteriorSolver", float]:
        """Return a solver for many inexact solves, and the factor on `rtol` that restores the bound."""
        return self, 1.0

    def apply_cheap_inverse(self, residual: Float[Array, " latent"]) -> Float[Array, " latent"]:
        """Apply an approximation of `A^-1` that takes little time to compile."""
        return residual

    def bound_std(self, system: LinearSystem) -> Array | float:
        """Return a lower bound on the posterior σ of the values of `system.core` that needs no solve."""
        return 0.0


def make_exact_solution(x: Float[Array, " latent"], route: str) -> Solution:
    """Return `x` as a solution with no error, unless it is not finite."""
    error = 0 * jnp.abs(jnp.sum(x))
    report = SolveReport(jnp.asarray(0), error, error, error == 0, jnp.zeros((), bool))
    return Solution(x, report, encode_route(route), x)


def build_if[T](condition: Bool[Array, ""], build: Callable[[], T]) -> T:
    """Return `build()`, or zeros of its shapes unless `condition` holds."""
    return jax.lax.cond(condition, lambda: build(), lambda: make_zeros(jax.eval_shape(lambda: build())))


def solve_conditionally(
    condition: Bool[Array, ""],
    if_true: Callable[[StoppingCriteria], Solution],
    if_false: Callable[[StoppingCriteria], Solution],
    criteria: StoppingCriteria,
) -> Solution:
    """`lax.cond` between two solves. Under `vmap` both run, so the one that is not taken gets no steps."""

    def restrict(is_taken: Array) -> StoppingCriteria:
        return StoppingCriteria(criteria.atol, criteria.rtol, jnp.where(is_taken, criteria.max_steps, 0))

    return jax.lax.cond(
        condition, lambda: if_true(restrict(condition)), lambda: if_false(restrict(~condition))
    )
