"""A cheap root `B` of the inverse of a metric `A = E + J^T J`, for a diagonal `E`.

A diagonal in a field's Hartley modes suits only uniform weights. So white noise `y` on its pixels is divided
among a few levels of weight, and each part is filtered as the uniform weight of its level would require:

    B y = Σ_j (1 + ρ_j diag(J^T J))^(-1/2) hartley(φ_j y),        Σ_j φ_j = 1

A few eigenvectors couple several parts. Any invertible `B` leaves Hamiltonian Monte Carlo exact.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale, get_shapes, infer_shapes, matmul, norm
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.cg import Operator, solve_cg
from jaxinv.linalg.nystrom import sketch_eigenvectors
from jaxinv.tracing.adjoints import build_adjoint
from jaxinv.transforms.hartley import hartley

MAX_DENSE_LATENTS = 400  # whose whole metric costs little beside a gradient
METRIC_RANK = 16  # of the correction to a larger one
DIAGONAL_PROBE_COUNT = 64
INVERSE_ITERATION_COUNT = 3
LEVEL_COUNT = 3  # with two, the widest direction takes twice the steps
MIN_RELATIVE_WEIGHT = 0.01  # a lower level's wide filter would reach from a gap into the data


class _FieldRoot(eqx.Module):
    """The formula above, for the latents of one field from `start` on."""

    start: int = eqx.field(static=True)
    shares: Float[Array, "level ..."]
    filters: tuple[BlockDiagonal, ...]

    @classmethod
    def build(
        cls, start: int, root: BlockDiagonal, diagonal: Array, draw_gradient: Callable[[Array], Array]
    ) -> "_FieldRoot":
        """`root` is the field's, and `draw_gradient(i)` is `J^T z` for the random signs `z` of index `i`."""
        shape, factors = root.diagonal.shape, [jnp.linalg.svd(block) for block in root.blocks]

        def select_modes(x: Array) -> Array:
            return x[start : start + math.prod(shape)].reshape(shape)

        def build_filter(level: Array | float) -> BlockDiagonal:
            """In a block, the information is taken to be proportional to the prior's variance."""
            blocks = []
            for frame, (left, values, right) in zip(root.columns, factors, strict=True):
                total = frame.gather_coordinates(select_modes(diagonal), 2).sum(-1, keepdims=True)
                information = total * (values / compute_scale(norm(values, axis=-1)[..., None], -1)) ** 2
                blocks.append(
                    matmul(right.mT * jax.lax.rsqrt(1 + level * information)[..., None, :], left.mT)
                )
            gains = jax.lax.rsqrt(1 + level * select_modes(diagonal))
            return BlockDiagonal(gains, root.columns, root.rows, tuple(blocks))

        def add_probe(i: Array, total: Array) -> Array:
            return total + hartley(whitening @ select_modes(draw_gradient(i))) ** 2

        whitening = build_filter(1).T
        weights = jax.lax.fori_loop(0, DIAGONAL_PROBE_COUNT, add_probe, jnp.zeros(shape))
        weights = jnp.maximum(weights / compute_scale(weights.mean()), MIN_RELATIVE_WEIGHT)
        levels = jnp.geomspace(1.001 * weights.max(), weights.min(), LEVEL_COUNT)
        # Where the data dominate, the root is linear in the inverse root of the weight.
        shares = [jnp.interp(weights**-0.5, levels**-0.5, unit) for unit in jnp.eye(LEVEL_COUNT)]
        return cls(start, jnp.stack(shares) / weights.size**0.5, tuple(map(build_filter, levels)))

    def __call__(self, y: Float[Array, " latent"]) -> Float[Array, " mode"]:
        shape = self.shares.shape[1:]
        noise = y[self.start : self.start + math.prod(shape)].reshape(shape)
        pairs = zip(self.shares, self.filters, strict=True)
        return jnp.asarray(sum(gains @ hartley(share * noise) for share, gains in pairs)).ravel()


class MetricRoot(eqx.Module):
    """`B = B₀ (1 + V^T diag(gains - 1) V)`, for orthonormal rows `V`. Outside the fields `B₀` is diagonal."""

    scales: Float[Array, " latent"]
    fields: tuple[_FieldRoot, ...]
    vectors: Float[Array, "rank latent"]
    gains: Float[Array, " rank"]
    width: Float[Array, ""]
    """The largest standard deviation that remains."""

    @classmethod
    def build(
        cls, apply_jacobian: Operator, diagonal: Array, extra: Array, field_roots: dict[int, BlockDiagonal]
    ) -> "MetricRoot":
        """`diagonal` is that of `J^T J`, and `extra` that of `E`. `field_roots` is by first latent."""
        size, apply_adjoint = len(diagonal), build_adjoint(apply_jacobian, diagonal)
        data_shape = infer_shapes(apply_jacobian, get_shapes(diagonal)).shape

        def draw_gradient(index: Array) -> Array:
            return apply_adjoint(draw_signs(FIXED_SEED, index, data_shape, float))

        fields = tuple(
            _FieldRoot.build(start, root, diagonal, draw_gradient)
            for start, root in field_roots.items()
            if size > MAX_DENSE_LATENTS
        )
        base = cls(jax.lax.rsqrt(extra + diagonal), fields, jnp.zeros((0, size)), jnp.zeros(0), jnp.ones(()))

        def apply_metric(y: Array) -> Array:
            x = base(y)
            return build_adjoint(base, y)(extra * x + apply_adjoint(apply_jacobian(x)))

        if size <= MAX_DENSE_LATENTS:
            values, vectors = jnp.linalg.eigh(
                jax.lax.map(apply_metric, jnp.eye(size), batch_size=min(size, 16))
            )
            gains = jax.lax.rsqrt(jnp.maximum(values, size * jnp.finfo(values.dtype).eps))
            return cls(base.scales, fields, vectors.T, gains, base.width)
        width = _estimate_width(apply_metric, size)
        if [root.diagonal.size for root in field_roots.values()] == [size]:
            return cls(base.scales, fields, base.vectors, base.gains, width)
        vectors, values = sketch_eigenvectors(apply_metric, size, METRIC_RANK)
        return cls(base.scales, fields, vectors, jax.lax.rsqrt(jnp.maximum(values, 1)), width)

    def __call__(self, y: Float[Array, " latent"]) -> Float[Array, " latent"]:
        y += matmul((self.gains - 1) * matmul(self.vectors, y), self.vectors)
        x = self.scales * y
        for field in self.fields:
            x = jax.lax.dynamic_update_slice(x, field(y), (field.start,))
        return x


def _estimate_width(apply_metric: Callable[[Array], Array], size: int) -> Float[Array, ""]:
    """Return about the inverse root of the metric's least eigenvalue, by inverse iteration."""

    def take_step(_: Array, v: Array) -> Array:
        return solve_cg(
            apply_metric, v / norm(v), lambda r: r, atol=jnp.inf, rtol=0.1, max_steps=300, safety_factor=0.5
        ).x

    return jnp.sqrt(
        norm(
            jax.lax.fori_loop(
                0, INVERSE_ITERATION_COUNT, take_step, draw_signs(FIXED_SEED, 0, (size,), float)
            )
        )
    )
