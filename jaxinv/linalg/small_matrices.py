"""Factorisations that are cheap for tiny matrices, inside a `scan` or under `vmap`.

A LAPACK call costs microseconds whatever its size. Up to `MAX_UNROLLED_SIZE` columns, these kernels are
unrolled into elementwise operations, which XLA fuses; beyond it they call the library.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import compute_scale, matmul, safe_sqrt

# The largest dimension that is unrolled. It is a chosen limit: the compile time of an unrolled kernel grows
# with the dimension, while the fixed cost of a LAPACK call matters less.
MAX_UNROLLED_SIZE = 8


def multiply_small(a: Inexact[Array, "*batch k"], b: Inexact[Array, " k *column"]) -> Inexact[Array, "..."]:
    """Return `a @ b` for vectors or matrices, as a fusable sum if the contracted axis is short."""
    if not 0 < len(b) <= MAX_UNROLLED_SIZE:
        return matmul(a, b)
    a = a if b.ndim == 1 else a[..., None]
    columns = jnp.unstack(a, axis=-b.ndim)
    return functools.reduce(operator.add, map(operator.mul, columns, jnp.unstack(b)))


def triangularize_matrix(matrix: Inexact[Array, "row k"], rescale: bool = True) -> Inexact[Array, "k k"]:
    """Return the `R` of `A = Q R`: upper triangular, `(k, k)` for `k` columns, with `R^H R = A^H A`.

    The diagonal is real and not negative. Any shape and rank is valid, but the derivative is
    meaningful only at full column rank. For least squares, factorise `[A | b]`: the last column of
    `R` holds `Q^H b` and the norm of the residual.

    Args:
        matrix: The matrix `A`, real or complex.
        rescale: False saves a pass where the squares of the entries are known not to overflow.
    """
    row_count, size = matrix.shape
    if rescale:
        column_scales = compute_scale(matrix, axis=0)
        return triangularize_matrix(matrix / column_scales, rescale=False) * column_scales
    if size > MAX_UNROLLED_SIZE:
        upper = jnp.linalg.qr(jnp.pad(matrix, ((0, max(size - row_count, 0)), (0, 0))), mode="r")
        return jnp.where(jnp.diagonal(upper).real[:, None] < 0, -upper, upper)
    # Modified Gram–Schmidt: for R, it is Householder's method on the matrix under a block of zeros.
    # So it is backward stable at any rank, and the order of large and small rows does not matter.
    result = []
    for j in range(size):
        pivot = matrix[:, 0]
        inner_products = jnp.sum(pivot.conj()[:, None] * matrix, axis=0)
        squared_norm = inner_products[0].real
        multipliers = inner_products[1:] / jnp.where(squared_norm > 0, squared_norm, 1)
        matrix = matrix[:, 1:] - pivot[:, None] * multipliers
        unit_row = jnp.concatenate([np.eye(j + 1, dtype=matrix.dtype)[j], multipliers])
        result.append(safe_sqrt(squared_norm) * unit_row)
    return jnp.stack(result)


def decorrelate_rows(
    cov: Float[Array, "n n"], rows: Float[Array, "n k"]
) -> tuple[Float[Array, "n k"], Float[Array, " n"]]:
    """Return `L^-1 rows` and `d`, where the real `cov = L diag(d) L^T` and `L` is unit lower triangular.

    Some `d` is zero, negative or NaN unless `cov` is positive definite.
    """
    size = len(cov)
    if size > MAX_UNROLLED_SIZE:
        lower = jnp.linalg.cholesky(cov)
        std = jnp.diagonal(lower)
        return solve_triangular(lower / std, rows, lower=True, unit_diagonal=True), std**2
    decorrelated_rows, pivots = [], []
    for _ in range(size):
        decorrelated_rows.append(rows[0])
        pivots.append(cov[0, 0])
        multipliers = cov[1:, :1] / cov[0, 0]
        cov, rows = cov[1:, 1:] - multipliers * cov[0, 1:], rows[1:] - multipliers * rows[0]
    return jnp.stack(decorrelated_rows), jnp.stack(pivots)


def solve_small(matrix: Float[Array, "n n"], columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Return `matrix^-1 columns`, by Gauss-Jordan elimination with partial pivoting."""
    size = len(matrix)
    if size > MAX_UNROLLED_SIZE:
        return jnp.linalg.solve(matrix, columns)
    rows = list(jnp.unstack(jnp.hstack([matrix, columns])))
    for j in range(size):
        for i in range(j + 1, size):
            is_larger = jnp.abs(rows[i][0]) > jnp.abs(rows[j][0])
            rows[j], rows[i] = jnp.where(is_larger, rows[i], rows[j]), jnp.where(is_larger, rows[j], rows[i])
        pivot = rows[j][1:] / rows[j][0]
        rows = [pivot if i == j else row[1:] - row[0] * pivot for i, row in enumerate(rows)]
    return jnp.stack(rows)


def condition_root(
    root: Float[Array, "n k"], row: Float[Array, " n"], noise: Float[Array, ""]
) -> tuple[Float[Array, "n k"], Float[Array, " n"], Float[Array, ""]]:
    """Condition the covariance `P = root root^T` on one real datum `row · x`, of variance `noise`.

    This is the closed form of the Givens rotations that clear `row @ root` (Carlson's update). It
    scales columns where Householder's method subtracts them, so a diffuse `P` loses no digits.

    Returns:
        The new root, `P row`, and the variance of the innovation, `row · P row + noise`.
    """
    projection = multiply_small(row, root)
    variances = noise + _compute_running_sums(projection**2)
    cross_covs = _compute_running_sums(root * projection)
    prior_variances, updated_variances = variances[:-1], variances[1:]
    root = (root - cross_covs[:, :-1] * (projection / prior_variances)) * (
        jnp.sqrt(prior_variances) / jnp.sqrt(updated_variances)
    )
    return root, cross_covs[:, -1], variances[-1]


def _compute_running_sums(x: Float[Array, "*batch k"]) -> Float[Array, "*batch k+1"]:
    """Return the sums of the first 0, 1, ..., k entries along the last axis."""
    size = x.shape[-1]
    if size > MAX_UNROLLED_SIZE:
        return jnp.cumulative_sum(x, axis=-1, include_initial=True)
    return multiply_small(x, jax.lax.convert_element_type(np.tri(size + 1, size, -1).T, x.dtype))
