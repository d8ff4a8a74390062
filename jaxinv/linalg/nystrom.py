"""A randomised Nyström approximation `K ≈ F^T F` of a semidefinite matrix (Frangella et al. 2023)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul, norm
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.linalg.cg import Operator

PROBES_PER_BATCH = 16
SHIFT = 100  # times eps, relative to the products, keeps the sketch of a singular matrix definite


def sketch_eigenvectors(apply: Operator, size: int, rank: int) -> tuple[Float[Array, "rank size"], Array]:
    """Return the eigenvectors of `F^T F` as rows, and its eigenvalues, from `rank` products with `K`."""
    probes = draw_signs(FIXED_SEED, 0, (rank, size), float)
    products = jax.lax.map(apply, probes, batch_size=PROBES_PER_BATCH)
    limits = jnp.finfo(products.dtype)
    products += limits.eps * (SHIFT * norm(products) / rank**0.5 + 1) * probes
    root = jnp.linalg.cholesky(matmul(probes, products.T))
    rows = jax.scipy.linalg.solve_triangular(root, products, lower=True)
    values, vectors = jnp.linalg.eigh(matmul(rows, rows.T))
    # Eigenvectors below the rounding of the Gram matrix are not orthogonal, so they are dropped.
    is_kept = values > limits.eps**0.75 * values[-1]
    return matmul((vectors * jnp.where(is_kept, jax.lax.rsqrt(values), 0)).T, rows), is_kept * values
