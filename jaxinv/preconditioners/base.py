"""The protocol of a preconditioner, and the preconditioners that need no knowledge of a space."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, flatten, unflatten
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.dense import DenseFactor
from jaxinv.preconditioners.readout import Readout, StdTerm

# Each is a lower bound on the least eigenvalue of `M A` over the least that CG has seen: see `solve_cg`.
# They are chosen margins, which the tests check against dense solutions.
PROVEN_SAFETY_FACTOR = 0.5  # the structure that `M` assumes is proven from the response's operations
PROBED_SAFETY_FACTOR = 1e-3  # that structure is estimated
JACOBI_SAFETY_FACTOR = 1e-4  # `M` is only a diagonal scaling
# Nothing is known of a user's `M`, so CG stops on the bound `|b - A x|`, which holds because `A >= 1`.
USER_SAFETY_FACTOR = 1e-12


class Preconditioner(eqx.Module):
    """A symmetric positive definite approximation `M` of `A^-1`, on flat real latents.

    Attributes:
        route: What `.info.route` reports for CG with it.
        safety_factor: See `solve_cg`.
    """

    route: str = eqx.field(static=True, kw_only=True)
    safety_factor: float = eqx.field(static=True, kw_only=True)

    @abc.abstractmethod
    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        """Return `M @ residual`."""

    def measure_std(self, readout: Readout) -> StdTerm:
        """Return the signal's standard deviations under the covariance `M`, or zeros if they are unknown."""
        return StdTerm.with_uniform_error(readout.make_zeros(), 0.0)


class DiagonalPreconditioner(Preconditioner):
    """`M = diag(diagonal)`."""

    diagonal: Float[Array, " latent"]

    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        return self.diagonal * residual

    def measure_std(self, readout: Readout) -> StdTerm:
        return readout.measure_stationary_root(BlockDiagonal(jnp.sqrt(self.diagonal)))


class LowRankPreconditioner(Preconditioner):
    """`M = (1 + K^T K)^-1`, for a few rows `K` that hold the largest singular values of `J`."""

    factor: DenseFactor

    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        return self.factor(residual)


class TriangularPreconditioner(Preconditioner):
    """`M = (L L^T)^-1`, for the lower triangular `root`."""

    root: Float[Array, "latent latent"]

    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        return jax.scipy.linalg.cho_solve((self.root, True), residual)


class FunctionPreconditioner(Preconditioner):
    """A user's function of a pytree with the shapes of the latents."""

    function: Callable[[PyTree], PyTree]
    shapes: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    structure: PyTree = eqx.field(static=True)

    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        latents = unflatten(self.structure.unflatten(self.shapes), residual)
        result = jax.tree.map(lambda y, x: y.astype(x.dtype), self.function(latents), latents)
        return flatten(result)
