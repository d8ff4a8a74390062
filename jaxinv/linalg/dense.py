"""The exact inverse of `A = 1 + J^T J`, by an orthogonal factorisation on the smaller side of `J`."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import infer_shapes, matmul
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.tracing.adjoints import build_adjoint

# The largest batch of vectors: 32 MB in float64, above which glibc maps new memory at each allocation.
MAX_BATCH_ENTRIES = 2**22
# The largest matrix that `method="auto"` may form: 256 MB in float64, a chosen memory limit.
MAX_AUTOMATIC_ENTRIES = 2**25
# The largest matrix that a user may request: 4 GB in float64, a chosen memory limit.
MAX_DENSE_ENTRIES = 2**29


def check_dense_size(
    request: str, remedy: str, *shapes: tuple[int, int], limit: int = MAX_DENSE_ENTRIES
) -> None:
    """Raise `ValueError`, before any allocation, if `request` needs a matrix of more than `limit` entries."""
    for row_count, column_count in shapes:
        if row_count * column_count > limit:
            gigabytes = row_count * column_count * jax.dtypes.canonicalize_dtype(float).itemsize / 1e9
            raise ValueError(
                f"{request} needs a {row_count} × {column_count} matrix of {gigabytes:.1f} GB, "
                f"which is too large. {remedy}"
            )


def build_matrix(linear: Callable[[Array], Array], size: int) -> Float[Array, "row size"]:
    """Return the matrix of the real map `linear`, from its rows or its columns, whichever are fewer."""
    inputs = jax.ShapeDtypeStruct((size,), jax.dtypes.canonicalize_dtype(float))
    row_count = infer_shapes(linear, inputs).size
    if size <= row_count:
        return map_basis(linear, size, row_count).T
    return map_basis(build_adjoint(linear, inputs), row_count, size)


def map_basis(function: Callable[[Array], Array], size: int, width: int) -> Array:
    """Stack `function(e)`, of `width` entries, for the `size` basis vectors `e`, in bounded memory."""
    batch_size = max(MAX_BATCH_ENTRIES // max(size, width, 1), 1)
    if batch_size >= size:
        return jax.vmap(function)(jnp.eye(size))
    padded_indices = jnp.arange(-(-size // batch_size) * batch_size)
    return jax.lax.map(lambda i: function(jax.nn.one_hot(i, size)), padded_indices, batch_size=batch_size)[
        :size
    ]


class DenseFactor(eqx.Module):
    """The factorisation `[J; 1] = QR` in signal space or, for a wide `J`, `[J^T; 1] = QR` in data space."""

    matrix: Float[Array, "data latent"]
    q: Float[Array, "data+latent rank"]
    log_determinant: Float[Array, ""]
    """The logarithm of `det(A)`."""

    def __init__(self, matrix: Float[Array, "data latent"]) -> None:
        tall = matrix.T if matrix.shape[0] < matrix.shape[1] else matrix
        self.matrix = matrix
        self.q, r = jnp.linalg.qr(jnp.concatenate([tall, jnp.eye(tall.shape[1])]))
        self.log_determinant = 2 * jnp.sum(jnp.log(jnp.abs(jnp.diagonal(r))))

    @property
    def is_wide(self) -> bool:
        """Whether there are fewer data than unknowns."""
        return self.matrix.shape[0] < self.matrix.shape[1]

    def multiply_by_root(self, rows: Float[Array, "*batch latent"]) -> Float[Array, "*batch root"]:
        """Return `rows @ F` for an `F` with `F F^T = A^-1`, so that variances are sums of squares."""
        size = self.matrix.shape[1]
        if not self.is_wide:
            return matmul(rows, self.q[-size:])
        padded = jnp.concatenate([rows, jnp.zeros((*rows.shape[:-1], len(self.q) - size))], axis=-1)
        return padded - matmul(matmul(rows, self.q[:size]), self.q.T)

    def apply_root(self, v: Float[Array, " root"]) -> Float[Array, " latent"]:
        """Return `F v`, for the `F` of `multiply_by_root`."""
        size = self.matrix.shape[1]
        return (
            v[:size] - matmul(self.q[:size], matmul(v, self.q)) if self.is_wide else matmul(self.q[-size:], v)
        )

    def __call__(self, r: Float[Array, " latent"]) -> Float[Array, " latent"]:
        """Return `A^-1 r`."""
        return self.apply_root(self.multiply_by_root(r))


def sketch_rows(linear: Callable[[Array], Array], size: int, rank: int) -> Float[Array, "rank size"]:
    """Return `Q^T J` for the matrix `J` of `linear`, where `Q` is a randomised basis of its dominant range.

    `Q` has `rank` orthonormal columns, so the result approximates the `rank` largest singular values of `J`.
    """
    inputs = jax.ShapeDtypeStruct((size,), jax.dtypes.canonicalize_dtype(float))
    images = jax.lax.map(lambda i: linear(draw_signs(FIXED_SEED, i, (size,), float)), jnp.arange(rank))
    basis = jnp.linalg.qr(images.T).Q
    return jax.lax.map(build_adjoint(linear, inputs), basis.T)
