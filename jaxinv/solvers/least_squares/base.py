"""The protocol of a solver for `A = J^T J`, the normal matrix of a problem with no prior.

The unknowns may have different units, so these solvers scale the columns of `J` to unit length.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.linalg.cg import Operator, solve_cg
from jaxinv.preconditioners.base import JACOBI_SAFETY_FACTOR
from jaxinv.solvers.base import Solver
from jaxinv.solvers.convergence import check_derivative, make_derivative_criteria
from jaxinv.solvers.settings import Settings

RANK_DEFICIENT = (
    "The problem is rank-deficient: to working precision, the data do not determine every unknown. "
    "Give a prior, with wiener_filter or ridge, or remove the redundant unknowns."
)

type Vector = Float[Array, " unknown"]


class LeastSquaresSolver(Solver):
    """A solver for a `FlatSystem`, with what nonlinear least squares and the rank check need."""

    column_norms: eqx.AbstractVar[Vector]
    """The length of each column of `J`, or an estimate of it."""

    @abc.abstractmethod
    def solve_damped(self, damping: Vector, max_steps: Array) -> Vector:
        """Return the `x` that minimises `|d - J x|² + |damping * x|²`, to a relative error of 0.01."""

    @abc.abstractmethod
    def find_rank_faults(self, max_steps: Array) -> Faults:
        """Return whether the columns of `J` are dependent."""

    @abc.abstractmethod
    def apply_root(self, u: Vector, transpose: bool = False) -> Vector:
        """Return `F u` or `F^T u`, where `F F^T` equals `A^-1` or is a cheap approximation of it."""

    @abc.abstractmethod
    def apply_covariance(self, v: Vector, settings: Settings) -> Vector:
        """Return `A^-1 v`, differentiably."""

    @abc.abstractmethod
    def compute_covariance(self, settings: Settings) -> Float[Array, "unknown unknown"]:
        """Return `A^-1`."""

    @abc.abstractmethod
    def bound_std(self) -> Vector:
        """Return a lower bound on each unknown's standard deviation that needs no solve."""

    @property
    def std_error(self) -> float:
        """The relative rms error of `compute_variance`."""
        return 0.0

    def solve_hessian(
        self, hessian: Operator, b: Vector, settings: Settings, *, is_normal: bool = False
    ) -> Vector:
        """Return `hessian^-1 b`, differentiably, for a Hessian near `A`, or equal to it if `is_normal`."""
        solver, settings = jax.lax.stop_gradient((self, settings))

        def solve_by_cg(apply: Operator, b: Vector) -> Vector:
            criteria = make_derivative_criteria(settings, b)
            u, report, _ = solve_cg(
                lambda u: solver.apply_root(apply(solver.apply_root(u)), transpose=True),
                solver.apply_root(b, transpose=True),
                lambda r: r,
                atol=criteria.atol,
                rtol=criteria.rtol,
                max_steps=criteria.max_steps,
                safety_factor=JACOBI_SAFETY_FACTOR,
            )
            return check_derivative(solver.apply_root(u), report, b, settings)

        return jax.lax.custom_linear_solve(hessian, b, solve_by_cg, symmetric=True)


def make_rank_fault(dtype: jnp.dtype) -> Fault:
    """Return the fault for dependent columns in this precision."""
    remedy = " If it is only ill-conditioned, enable float64." if dtype == jnp.float32 else ""
    return Fault(Status.rank_deficient, RANK_DEFICIENT + remedy)
