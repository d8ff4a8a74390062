"""Square roots of covariance matrices, singular ones included."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from jaxinv.core.arrays import matmul, safe_sqrt
from jaxinv.core.compilation import allow_promotion

type Truncation = Callable[[Float[Array, " n"]], Float[Array, " n"]]
"""Maps ascending eigenvalues to non-negative ones, which are zero up to the rounding level."""


def compute_psd_root(cov: Inexact[Array, "n n"]) -> tuple[Inexact[Array, "n n"], Bool[Array, ""]]:
    """Return a matrix `L` with `L L^H = cov`, and whether `cov` is Hermitian and positive semi-definite.

    The result does not depend on the units of each variable. Its derivative is finite at repeated and at zero
    eigenvalues.
    """
    std = jax.lax.stop_gradient(safe_sqrt(jnp.diagonal(cov).real))
    std = jnp.where(std > 0, std, 1)
    correlation = cov / std / std[:, None]
    root = compute_hermitian_root(correlation, _truncate_eigenvalues)
    tolerance = 100 * len(cov) * jnp.finfo(cov.dtype).eps
    is_valid = jnp.all(jnp.abs(matmul(root, root.conj().T) - correlation) <= tolerance)
    return std[:, None] * root, is_valid & jnp.all(jnp.diagonal(cov).real >= 0)


def _truncate_eigenvalues(eigenvalues: Float[Array, " n"]) -> Float[Array, " n"]:
    return jnp.where(eigenvalues > jnp.finfo(eigenvalues.dtype).eps * eigenvalues[-1], eigenvalues, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_hermitian_root(matrix: Inexact[Array, "n n"], truncate: Truncation) -> Inexact[Array, "n n"]:
    """Return the Hermitian square root, which is unique and, unlike a Cholesky factor, needs no jitter."""
    roots, eigenvectors = _compute_root_eigenpairs(matrix, truncate)
    return matmul(eigenvectors * roots.astype(eigenvectors.dtype)[None], eigenvectors.conj().T)


@compute_hermitian_root.defjvp
@allow_promotion()
def _differentiate_hermitian_root(
    truncate: Truncation, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # The derivative of `eigh` is NaN at repeated eigenvalues, so the tangent X solves
    # root X + X root = tangent. As a linear solve, it is itself differentiable.
    root, tangent = compute_hermitian_root(primals[0], truncate), (tangents[0] + tangents[0].conj().T) / 2
    roots, eigenvectors = _compute_root_eigenpairs(jax.lax.stop_gradient(primals[0]), truncate)
    root_sums = roots + roots[:, None]

    def solve_sylvester(basis: Array, b: Array) -> Array:
        rotated = matmul(basis.conj().T, matmul(b, basis)) / jnp.where(root_sums > 0, root_sums, jnp.inf)
        return matmul(basis, matmul(rotated, basis.conj().T))

    return root, jax.lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root),
        tangent,
        lambda _, b: solve_sylvester(eigenvectors, b),
        lambda _, b: solve_sylvester(eigenvectors.conj(), b),
    )


def _compute_root_eigenpairs(
    matrix: Inexact[Array, "n n"], truncate: Truncation
) -> tuple[Float[Array, " n"], Inexact[Array, "n n"]]:
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
    return jnp.sqrt(truncate(eigenvalues)), eigenvectors
