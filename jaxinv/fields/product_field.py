"""Fields whose covariance is a Kronecker product."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import as_array, is_broadcastable, is_traced, matmul
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, check_order, strip_labels
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter, get_parameter_struct
from jaxinv.core.memory import check_memory
from jaxinv.core.modules import replace_fields
from jaxinv.core.status import Status
from jaxinv.fields.correlated_field import CorrelatedField, find_mean_faults
from jaxinv.fields.grid_field import GridField
from jaxinv.fields.kernel_field import Factor, KernelField, compute_block
from jaxinv.fields.point_factor import build_kernel, build_point_factor
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.psd_root import compute_psd_root
from jaxinv.linalg.sparse_root import compute_jittered_root
from jaxinv.priors.distributions import Normal
from jaxinv.priors.model import Model
from jaxinv.spaces.accuracy import EMBEDDING_TOLERANCE, Accuracy
from jaxinv.spaces.embedding import DenseGrid, get_padded_axes
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import Sphere

MAX_DENSE_FACTOR_PIXELS = 1024  # of a grid whose dense root is then faster than its transform and its padding
MAX_UNROLLED_OUTPUTS = 4  # up to which a sum over columns is faster than a gather for each pair of data
OUTPUT_SPACING = 0.3  # between the entries of a `Normal`, so that all those at one location are neighbours
FACTOR_ACCURACY = Accuracy(EMBEDDING_TOLERANCE, relative_noise=0.02)  # the noise on one factor is unknown

NONZERO_MEAN = Fault(
    Status.invalid_prior, "Each factor of a ProductField must have zero mean. Pass mean= to the ProductField."
)


class ProductField(Model):
    """A Gaussian field whose covariance is the Kronecker product of its factors' covariances.

    It models space × time, sky × frequency, stations × time, or several correlated outputs. The signal's
    shape joins those of the factors, in order. Their parameters may be distributions, to be learnt.

    Args:
        *factors: Each is a real `CorrelatedField` on any space, or a real `Normal`, with zero mean.
        mean: A real scalar or array that broadcasts to the signal, or a distribution. Defaults to 0.

    Raises:
        TypeError: If there is no factor, or one of another kind.
        ValueError: If a factor's mean is not zero, or `mean` is complex or does not broadcast.
    """

    factors: tuple[CorrelatedField | Normal, ...]
    mean: Float[Array, "*#signal"]

    def __init__(self, *factors: CorrelatedField | Normal, mean: Any = 0.0) -> None:
        if not factors or not all(isinstance(x, CorrelatedField | Normal) for x in factors):
            raise TypeError(
                "ProductField takes factors that are each a CorrelatedField or a Normal, got "
                f"{[type(x).__name__ for x in factors]}. Apply any map to the product."
            )
        self.factors, self.mean = factors, convert_parameter(mean, "ProductField's mean")
        for x in factors:
            if isinstance(x.mean, Hyperparameter) or (not is_traced(x.mean) and np.any(np.asarray(x.mean))):
                raise ValueError(str(NONZERO_MEAN))
        struct = get_parameter_struct(self.mean)
        if any(
            map(jnp.iscomplexobj, [struct, *(x.domain if isinstance(x, Normal) else x.mean for x in factors)])
        ):
            raise ValueError(
                "ProductField's factors and mean must be real. Map a dict of two to a complex one."
            )
        if not is_broadcastable(struct.shape, self.shape):
            raise ValueError(f"mean must broadcast to the product's shape {self.shape}, got {struct.shape}.")
        check_memory(f"A ProductField of shape {self.shape}", math.prod(self.shape), "Use smaller factors.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The signal's shape."""
        return sum(map(get_factor_shape, self.factors), ())

    @property
    def is_periodic(self) -> bool:
        """Whether all factors are on periodic grids, so that the product is one stationary field."""
        return all(_is_on_grid(x) and not get_padded_axes(x.grid) for x in self.factors)  # pyright: ignore

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        shapes = (
            get_factor_shape(x) if _is_on_grid(x) and _has_dense_root(x) else x.domain.shape
            for x in self.factors
        )
        return jax.ShapeDtypeStruct(sum(shapes, ()), jax.dtypes.canonicalize_dtype(float))

    def __call__(self, xi: Float[Array, "*latent"]) -> Float[Array, "*signal"]:
        """Map latents of shape `domain.shape` to a signal."""
        return _evaluate_product(strip_labels(self.convert_closures()), as_array(xi))

    def compute_centre(self) -> Float[Array, "*signal"]:
        return jnp.broadcast_to(self.mean, self.shape)

    def infer_value_shapes(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.domain.dtype)

    def convert_closures(self) -> Model:
        return replace_fields(self, factors=tuple(factor.convert_closures() for factor in self.factors))

    def align_labels(self, target: Labels | None) -> Model:
        start = 0
        for factor in self.factors if target and len(target.axes) == len(self.shape) else ():
            axes = range(start, start := start + len(get_factor_shape(factor)))
            own = factor.labels if isinstance(factor, Normal) else factor.grid.get_labels()
            check_order(target and target.select_axes(*axes), own and own.mark_uncertain())
        return self

    def prepare(self) -> Model:
        if not self.is_periodic:
            return KernelField(tuple(map(build_factor, self.factors)), self.mean)
        amplitudes = (x.spectrum.amplitude(x.grid) for x in self.factors)  # pyright: ignore
        amplitude = functools.reduce(lambda a, b: a[..., *[None] * b.ndim] * b, amplitudes)
        return GridField(Grid(self.shape, periodic=True), BlockDiagonal(amplitude), self.mean, amplitude)

    def faults(self) -> Faults:
        has_mean = jnp.stack([jnp.any(x.mean != 0) for x in self.factors]).any()
        return merge_faults(
            *map(_find_factor_faults, self.factors), {NONZERO_MEAN: has_mean}, find_mean_faults(self.mean)
        )


@jit
def _evaluate_product(field: ProductField, xi: Array) -> Array:
    return field.prepare()(xi)


def get_factor_shape(factor: CorrelatedField | Normal) -> tuple[int, ...]:
    """Return the shape of a factor's values."""
    return factor.domain.shape if isinstance(factor, Normal) else factor.grid.shape


def _is_on_grid(factor: CorrelatedField | Normal) -> bool:
    return isinstance(factor, CorrelatedField) and isinstance(factor.grid, Grid)


def _has_dense_root(factor: Any) -> bool:
    return factor.grid.size <= MAX_DENSE_FACTOR_PIXELS or isinstance(factor.grid, DenseGrid)


def _is_exact_on_grid(factor: Any) -> bool:
    """Return whether a factor on a grid is built from its kernel, with no embedding."""
    is_open = _is_on_grid(factor) and len(get_padded_axes(factor.grid)) == factor.grid.ndim
    return is_open and _has_dense_root(factor) and factor.spectrum.has_covariance


def build_factor(model: CorrelatedField | Normal) -> Factor:
    """Return the root and the kernel of one factor."""
    shape = get_factor_shape(model)
    indices = jnp.indices(shape or (1,), float).reshape(len(shape) or 1, -1).T
    if isinstance(model, Normal):
        size = math.prod(shape)
        root = (
            jnp.diag(jnp.broadcast_to(model.std, shape).ravel())  # pyright: ignore
            if model.cov is None
            else compute_psd_root(model.cov)[0]
        )  # pyright: ignore
        kernel = jax.tree_util.Partial(_get_matrix_entries, matmul(root, root.T))
        return Factor(
            root,
            kernel,
            jnp.arange(size, dtype=float)[:, None],
            jnp.full(1, OUTPUT_SPACING),
            shape,
            int(size > 3),
        )
    grid = model.grid
    if isinstance(grid, Sphere):
        return model.prepare().factors[0]
    if isinstance(grid, PointSet):
        return build_point_factor(grid, build_kernel(model.spectrum, grid))
    if _is_exact_on_grid(model) or isinstance(grid, DenseGrid):
        kernel, spacing = build_kernel(model.spectrum, grid), jnp.asarray(grid.spacing)
        root = compute_jittered_root(compute_block(kernel, indices * spacing))
        return Factor(root, kernel, indices * spacing, 1 / spacing, shape, grid.ndim)
    field = model.prepare()
    kernel = jax.tree_util.Partial(_get_lag_entries, field.unit**2 * field.compute_lag_covariance())
    root = compute_jittered_root(compute_block(kernel, indices)) if _has_dense_root(model) else field
    return Factor(root, kernel, indices, jnp.ones(grid.ndim), shape, grid.ndim)


def _get_matrix_entries(matrix: Array, a: Array, b: Array) -> Array:
    rows, columns = (x[..., 0].astype(jnp.int32) for x in (a, b))
    if len(matrix) > MAX_UNROLLED_OUTPUTS:
        return matrix[rows, columns]
    return jnp.asarray(sum(matrix[rows, k] * (columns == k) for k in range(len(matrix))))


def _get_lag_entries(lags: Array, a: Array, b: Array) -> Array:
    strides = np.array([math.prod(lags.shape[axis + 1 :]) for axis in range(lags.ndim)], np.int32)
    first, second = (jnp.sum(x.astype(jnp.int32) * strides, -1, dtype=jnp.int32) for x in (a, b))
    return lags.ravel().at[first - second + lags.size // 2].get(mode="clip", wrap_negative_indices=False)


def _find_factor_faults(factor: CorrelatedField | Normal) -> Faults:
    """The faults of an embedding get another status, since estimators cannot enlarge that of a factor."""
    if isinstance(factor, Normal) or not _is_on_grid(factor):
        return factor.faults()
    if _is_exact_on_grid(factor):
        return factor.spectrum.faults(factor.grid)
    faults = merge_faults(replace_fields(factor, is_verified=True).faults())
    embedding_faults = factor.compute_embedding_faults(FACTOR_ACCURACY)
    return merge_faults(
        faults, {Fault(Status.invalid_prior, message): x for message, x in embedding_faults.items()}
    )
