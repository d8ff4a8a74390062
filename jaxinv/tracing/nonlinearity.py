"""A numerical test of linearity, for functions whose operations do not prove it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import PyTree, norm
from jaxinv.tracing.linearity import Linearity, classify_linearity

# Adaptive solvers and float32 callbacks are linear only to their own accuracy. To be ignored, a mismatch must
# be below this many standard deviations, which equals the default `tol`.
MAX_WHITENED_MISMATCH = 0.01
# It must also be below this fraction of the largest whitened change; a chosen margin.
MAX_RELATIVE_MISMATCH = 1e-4


def detect_nonlinearity(
    function: Callable[[Array], PyTree],
    linear: Callable[[Array], PyTree],
    inverse_stds: Sequence[Array | None],
    latent: PyTree,
    solution: Float[Array, " latent"] | None = None,
) -> Bool[Array, ""]:
    """Return whether `function(x) - function(0)` differs from `linear(x)`, at random `x` or at `solution`.

    Each entry is tested separately and in whitened units, so that a larger entry cannot mask it.

    Args:
        function: The function to test.
        linear: Its linearisation at zero.
        inverse_stds: For each leaf of the result, the reciprocal of its standard deviations. None selects the
            spread of the leaf over normally distributed `x`.
        latent: The shape of `x`.
        solution: An additional point to test, or None.
    """
    if classify_linearity(function, latent) <= Linearity.AFFINE:
        return jnp.asarray(False)
    probes = 3 * jax.random.normal(jax.random.key(1), (3, *latent.shape))
    points = jnp.vstack([probes, -probes[0] / 3, *([] if solution is None else [jnp.nan_to_num(solution)])])
    points, eps = jax.lax.stop_gradient(points), float(jnp.finfo(points.dtype).eps)
    relative_norms = jnp.minimum(norm(points, 1) / norm(points[0]), 1)[:, None]
    values, changes = jax.lax.map(lambda x: (function(x), linear(x)), points)

    def exceeds_tolerance(offset: Array, value: Array, change: Array, weight: Array | None) -> Array:
        mismatch, change = (jnp.abs(x).reshape(len(points), -1) for x in (value - offset - change, change))
        offset, spread = jnp.abs(offset).ravel(), change[: len(probes)].max(0)
        if weight is None:
            std = spread + eps**0.25 * spread.max(initial=0)
            weight = 1 / jnp.where(std > 0, std, 1)
        # An entry's own change can be small by chance, though the terms that it was summed from are not.
        mismatch, offset, size = (
            weight.ravel() * x for x in (mismatch, offset, change + relative_norms * spread)
        )
        rms_magnitude = norm(offset + size, 1)[:, None] / max(offset.size, 1) ** 0.5
        tolerance = jnp.minimum(
            MAX_WHITENED_MISMATCH, MAX_RELATIVE_MISMATCH * size.max(1, keepdims=True, initial=0)
        )
        return ~jnp.all(mismatch <= 30 * eps * (offset + rms_magnitude) + eps**0.6 * size + tolerance)

    leaves = map(jax.tree.leaves, (function(jnp.zeros_like(points[0])), values, changes))
    return jnp.stack(list(map(exceeds_tolerance, *leaves, inverse_stds))).any()
