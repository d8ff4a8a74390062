"""The process at new points, given a field's values: `s* = mean + weights (s - mean) + residual`."""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import contract_axis, safe_sqrt
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.fields.harmonic_root import TABLE_ERROR
from jaxinv.fields.kernel_field import Factor, Kernel, Locations, compute_block
from jaxinv.fields.point_factor import build_kernel, build_point_factor
from jaxinv.fields.product_field import build_factor, get_factor_shape
from jaxinv.linalg.chunks import map_chunks
from jaxinv.linalg.point_search import find_nearest
from jaxinv.linalg.sparse_root import compute_jittered_root
from jaxinv.priors.distributions import Normal
from jaxinv.responses.base import Response
from jaxinv.responses.interpolation import compute_lagrange_weights
from jaxinv.spaces.embedding import get_padded_axes
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.sphere import Sphere

# The pixels along each axis that predict a point, by the number of axes. Farther ones are screened.
WINDOW_WIDTHS = {1: 12, 2: 8, 3: 4}
HARMONIC_NEIGHBOUR_COUNT = 96
IMAGE_RADIUS = 3  # in periods, of the images by which a periodic field is rescaled


class FactorWeights(NamedTuple):
    """The weights of one factor's values at each target, and the variance that they leave."""

    columns: Int[Array, "target value"] | None
    """None is all the values."""
    weights: Float[Array, "target value"] | None
    """None is the identity."""
    prior_variance: Float[Array, " #target"]
    residual_variance: Float[Array, " #target"]


class Kriging(Response):
    """The mean of the process at the targets, given the signal."""

    factors: tuple[FactorWeights, ...]
    mean: Float[Array, "*#signal"]
    target_mean: Float[Array, "*#target"]
    offsets: tuple[Locations | None, ...]
    """The targets of each factor, or None for its own locations."""
    sizes: tuple[int, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    """Of the result."""

    def __call__(self, signal: Array) -> Array:
        return self.target_mean + self.apply_weights(signal - self.mean)

    def apply_weights(self, deviation: Array) -> Array:
        """Return the weighted sums of a `deviation` from the mean."""
        values = deviation.reshape(self.sizes)
        for axis, (index, weights, *_) in enumerate(self.factors):
            if index is not None and weights is not None:
                taps = jnp.take(jnp.moveaxis(values, axis, -1), index, -1, mode="clip")
                values = jnp.moveaxis(jnp.sum(taps * weights, -1), -1, axis)
            elif weights is not None:
                values = contract_axis(values, weights, axis)
        return values.reshape(self.shape)

    @property
    def residual_std(self) -> Float[Array, "*target"]:
        """The standard deviation of the process at the targets, given the signal."""
        explained, residual = jnp.ones(()), jnp.zeros(())
        for _, _, prior, own in self.factors:  # the difference of two products, with no cancellation
            residual = residual[..., None] * prior + explained[..., None] * own
            explained = explained[..., None] * (prior - own)
        return safe_sqrt(residual).reshape(self.shape)


def build_kriging(models: tuple[Any, ...], mean: Array, offsets: tuple[Locations | None, ...]) -> Kriging:
    """Return the kriging of the product of `models`, at the product of these targets."""
    own_shapes = list(map(get_factor_shape, models))
    shapes = [shape if x is None else (len(x),) for shape, x in zip(own_shapes, offsets, strict=True)]
    factors, signal_shape = tuple(map(_compute_weights, models, offsets)), sum(own_shapes, ())
    kriging = Kriging(factors, mean, mean, offsets, tuple(map(math.prod, own_shapes)), sum(shapes, ()))
    if not mean.ndim:
        return kriging
    values, start = mean.reshape((1,) * (len(signal_shape) - mean.ndim) + mean.shape), 0
    for model, shape, x in zip(models, own_shapes, offsets, strict=True):
        before, own, after = (
            values.shape[:start],
            values.shape[start : start + len(shape)],
            values.shape[start + len(shape) :],
        )
        if x is not None and math.prod(own) == 1:
            values = values.reshape(*before, 1, *after)
        elif x is not None and isinstance(model.grid, Grid):
            index, weights = _interpolate_pixels(model.grid, x)
            rows = jnp.broadcast_to(values, before + shape + after).reshape(
                math.prod(before), -1, math.prod(after)
            )
            values = jnp.sum(rows[:, index] * weights[..., None], 2).reshape(*before, len(x), *after)
        elif x is not None:
            raise ValueError(
                f"The prior's mean has shape {mean.shape}, so it is unknown at new points. Subtract it from "
                "the data, or add those points to the PointSet with NaN data."
            )
        start += len(shape) if x is None else 1
    return eqx.tree_at(lambda k: k.target_mean, kriging, values)


def _compute_weights(model: CorrelatedField | Normal, offsets: Locations | None) -> FactorWeights:
    if offsets is None:
        factor = build_factor(model)
        variance = factor.kernel(factor.locations, factor.locations)
        return FactorWeights(None, None, variance, 0 * variance)
    assert isinstance(model, CorrelatedField)
    space, ones = model.grid, jnp.ones(len(offsets))
    if isinstance(space, Sphere):  # a few harmonics are nearly singular, beside the error of their table
        return _krige_neighbours(build_factor(model), offsets, HARMONIC_NEIGHBOUR_COUNT, TABLE_ERROR)
    if not model.spectrum.has_covariance:  # such a field has no frequency beyond the grid's
        return FactorWeights(*_interpolate_pixels(space, offsets), model.prepare().std ** 2 * ones, 0 * ones)
    kernel = build_kernel(model.spectrum, space)
    variance = kernel(offsets, offsets)
    if isinstance(space, Grid):
        return _krige_pixels(space, kernel, offsets, variance)
    if space.groups is None:
        weights, explained = solve_kriging(
            compute_block(kernel, space.offsets), kernel(offsets[:, None], space.offsets)
        )
        return FactorWeights(None, weights, variance, jnp.maximum(variance - explained, 0))
    return _krige_neighbours(build_point_factor(space, kernel), offsets, space.groups.neighbours.shape[1], 0)


def solve_kriging(block: Float[Array, "n n"], covariances: Float[Array, "target n"]) -> tuple[Array, Array]:
    """Return the weights `covariances @ block^-1`, and the variance that they explain at each target."""
    root = compute_jittered_root(block)
    whitened = jax.lax.linalg.triangular_solve(root, covariances, lower=True, transpose_a=True)
    return jax.lax.linalg.triangular_solve(root, whitened, lower=True), jnp.sum(whitened**2, 1)


def _krige_neighbours(factor: Factor, offsets: Locations, count: int, nugget: float) -> FactorWeights:
    """Use the `count` nearest values, with `nugget` times the variance added to theirs."""
    kernel, points, variance = factor.kernel, factor.locations, factor.kernel(offsets, offsets)
    count = min(count, len(points))
    index = find_nearest(points * factor.scales, jnp.ones(len(points), bool), offsets * factor.scales, count)

    def krige_target(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        locations = points[pair[0]]
        block = compute_block(kernel, locations) * (1 + nugget * jnp.eye(count))
        return solve_kriging(block, kernel(pair[1], locations)[None])

    weights, explained = map_chunks(krige_target, (index, offsets), count)
    return FactorWeights(index, weights[:, 0], variance, jnp.maximum(variance - explained[:, 0], 0))


def _find_windows(grid: Grid, offsets: Locations, width: int) -> tuple[Array, np.ndarray, Array]:
    """Return the flat indices of the pixels about each point, and their and its steps from the first."""
    widths, positions = np.minimum(grid.shape, width), offsets / np.array(grid.spacing)
    corners = jnp.floor(jax.lax.stop_gradient(positions)).astype(jnp.int32) - (widths - 1) // 2
    corners = jnp.where(np.array(grid.periodic), corners, jnp.clip(corners, 0, grid.shape - widths))
    steps = np.indices(tuple(widths)).reshape(grid.ndim, -1).T
    pixels = jnp.moveaxis(corners[:, None] + steps, -1, 0)
    return jnp.ravel_multi_index(tuple(pixels), grid.shape, mode="wrap"), steps, positions - corners


def _interpolate_pixels(grid: Grid, offsets: Locations) -> tuple[Array, Array]:
    """Return the indices and the weights of cubic interpolation."""
    index, steps, positions = _find_windows(grid, offsets, 4)
    weights = (
        compute_lagrange_weights(x, i.max() + 1)[:, i] for x, i in zip(positions.T, steps.T, strict=True)
    )
    return index, jnp.asarray(math.prod(weights))  # pyright: ignore


def _krige_pixels(grid: Grid, kernel: Kernel, offsets: Locations, variance: Array) -> FactorWeights:
    index, steps, positions = _find_windows(grid, offsets, WINDOW_WIDTHS.get(grid.ndim, 2))
    spacing, padded_axes = np.array(grid.spacing), get_padded_axes(grid)
    counts = (
        [0] if axis in padded_axes else range(-IMAGE_RADIUS, IMAGE_RADIUS + 1) for axis in range(grid.ndim)
    )
    images = jnp.asarray(np.array(list(itertools.product(*counts))) * grid.shape * spacing)

    def sum_images(a: Array, b: Array) -> Array:
        """The covariance of a periodic field, up to its rescaling."""
        zeros = jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape)[:-1])
        return jax.lax.scan(lambda total, image: (total + kernel(a + image, b), None), zeros, images)[0]

    pixels, total = jnp.asarray(steps * spacing), sum_images(images[0], images[0])
    weights, explained = solve_kriging(
        compute_block(sum_images, pixels), sum_images((positions * spacing)[:, None], pixels)
    )
    return FactorWeights(
        index, weights, variance, variance * jnp.maximum(1 - explained / jnp.where(total > 0, total, 1), 0)
    )
