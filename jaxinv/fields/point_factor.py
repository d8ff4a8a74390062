"""The covariance of a field on a `PointSet`: its order, its root and its faults."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale, is_traced
from jaxinv.core.compilation import jit_stage
from jaxinv.core.containers.labels import strip_labels
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.hyperparameters import Hyperparameter
from jaxinv.core.modules import replace_fields
from jaxinv.core.status import Status
from jaxinv.fields.kernel_field import MAX_EXACT_SIZE, Factor, Kernel, compute_block
from jaxinv.linalg.point_search import group_points
from jaxinv.linalg.sparse_root import SparseRoot, compute_jittered_root
from jaxinv.spaces.base import Space
from jaxinv.spaces.points import PointSet
from jaxinv.spectra.base import CovarianceFunction, Spectrum, SumSpectrum, build_covariance
from jaxinv.spectra.matern import Matern
from jaxinv.spectra.product import ProductSpectrum

# Up to each smoothness, the members and the neighbours of a group in one, two and more dimensions. They keep
# the posterior within 0.05 σ rms across wide gaps: see `benchmarks/points.py`.
GROUP_SHAPES = {
    0.75: ((8, 16), (16, 48), (32, 112)),
    1.5: ((8, 16), (32, 96), (32, 224)),
    2.5: ((8, 24), (32, 160), (64, 384)),
    np.inf: ((32, 96), (32, 224), (128, 640)),
}
PROBED_DISTANCES = 1e-6, 1e4, 121  # their range and number, as fractions of the points' extent along an axis
REFERENCE_CORRELATION = 0.9  # the distances at which it is reached count as equal along all axes

NOT_DEFINITE = Fault(
    Status.invalid_prior,
    "The covariance of the points is NaN or not positive definite. If it has a Covariance, check that its "
    "function is positive definite in this dimension; otherwise enable float64.",
    is_deferrable=True,
)
NOT_FINITE_POINTS = Fault(
    Status.invalid_prior, "PointSet's coordinates are NaN or infinite. Remove those rows."
)


def build_kernel(spectrum: Spectrum, space: Space) -> Kernel:
    """Return the covariance of two locations in `space`."""
    return jax.tree_util.Partial(_evaluate_at_offsets, build_covariance(spectrum, space))


def _evaluate_at_offsets(function: CovarianceFunction, a: Array, b: Array) -> Array:
    return function(a - b)


def order_points(points: PointSet, spectrum: Spectrum) -> PointSet:
    """Return `points` with the groups that suit `spectrum`, at the medians of any distributions."""
    if points.size <= MAX_EXACT_SIZE:
        return points

    plain, typical = replace_fields(strip_labels(points), groups=None), substitute_medians(spectrum)
    scaled = _scale_points(plain, strip_labels(typical.convert_closures(plain)))  # pyright: ignore
    shapes = next(x for limit, x in GROUP_SHAPES.items() if not _bound_smoothness(typical) > limit)
    is_valid = np.ones(points.size, bool)
    groups = group_points(scaled, is_valid, shapes[min(points.dimension, 3) - 1], level_ratio=2)
    return replace_fields(points, groups=groups)


def substitute_medians(spectrum: Spectrum) -> Spectrum:
    """Return `spectrum` with each distribution replaced by its value at zero latents."""

    def is_learnt(x: Any) -> bool:
        return isinstance(x, Hyperparameter)

    return jax.tree.map(
        lambda x: x.prior.compute_centre() if is_learnt(x) else x, spectrum, is_leaf=is_learnt
    )


def _bound_smoothness(spectrum: Spectrum) -> float:
    """Return the Matérn smoothness of the smoothest part, or infinity if it is unknown."""
    if isinstance(spectrum, SumSpectrum):
        return max(map(_bound_smoothness, spectrum.terms))
    if isinstance(spectrum, ProductSpectrum):
        return max(map(_bound_smoothness, spectrum.factors))
    is_known = isinstance(spectrum, Matern) and not is_traced(spectrum.smoothness)
    return np.asarray(spectrum.smoothness).max() if is_known else np.inf  # pyright: ignore


@jit_stage
def _scale_points(points: PointSet, spectrum: Spectrum) -> Float[Array, "point coordinate"]:
    return points.offsets * compute_axis_scales(points, build_kernel(spectrum, points))


def compute_axis_scales(points: PointSet, kernel: Kernel) -> Float[Array, " coordinate"]:
    """Return factors on the coordinates that make the kernel isotropic, and the points about one apart."""
    (offsets, kernel), count = jax.lax.stop_gradient((points.offsets, kernel)), len(points.coordinate_axes)
    extents = jnp.ptp(offsets, axis=0)
    distances = jnp.where(extents > 0, extents, compute_scale(extents))[:, None] * np.geomspace(
        *PROBED_DISTANCES
    )
    if len(set(points.coordinate_axes)) == 1:
        scales = jnp.ones(count)
    else:
        values = kernel(distances[..., None] * jnp.eye(count)[:, None], jnp.zeros(count))
        is_near = jnp.cumprod(values > REFERENCE_CORRELATION * values[:, :1], 1)
        scales = 1 / jnp.max(jnp.where(is_near, distances, distances[:, :1]), 1)
    return scales / compute_scale(extents * scales) * points.size ** (1 / points.dimension)


def build_point_factor(points: PointSet, kernel: Kernel) -> Factor:
    """Return the factor with a sparse root if the points have groups, and otherwise a dense one."""
    offsets = points.offsets
    if points.groups is None:
        root = compute_jittered_root(compute_block(kernel, offsets))
    else:
        root = SparseRoot(
            points.groups, points.size, lambda i: compute_block(kernel, offsets.at[i].get(mode="clip"))
        )
    return Factor(root, kernel, offsets, compute_axis_scales(points, kernel), points.shape, points.dimension)


def get_pivots(factor: Factor) -> Float[Array, " size"]:
    """Return the standard deviation of each point, given its predecessors."""
    return factor.root.pivots if isinstance(factor.root, SparseRoot) else jnp.diagonal(factor.root)  # pyright: ignore


def find_point_faults(points: PointSet, spectrum: Spectrum) -> Faults:
    """Return the faults of the coordinates, the parameters and the covariance."""
    pivots = get_pivots(build_point_factor(points, build_kernel(spectrum, points)))
    return merge_faults(
        {NOT_FINITE_POINTS: ~jnp.isfinite(points.offsets).all()},
        spectrum.faults(points),  # pyright: ignore
        {NOT_DEFINITE: ~jnp.isfinite(pivots).all()},
    )
