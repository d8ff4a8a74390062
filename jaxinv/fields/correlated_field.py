"""Stationary Gaussian fields."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arguments import rearrange_model
from jaxinv.core.arrays import PyTree, as_array, infer_shapes, is_broadcastable
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import (
    Labels,
    align_array,
    check_broadcast,
    check_order,
    get_labels,
    strip_labels,
)
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter, get_parameter_struct
from jaxinv.core.memory import check_memory
from jaxinv.core.modules import assemble_module, replace_fields
from jaxinv.core.sharding import shard_field
from jaxinv.core.status import Status
from jaxinv.fields.block_root import compute_field_root, rotate_bases
from jaxinv.fields.dense_root import compute_dense_root
from jaxinv.fields.embedding_selection import compute_required_padding, match_grid, select_grid
from jaxinv.fields.grid_field import GridField, GridModel
from jaxinv.fields.harmonic_root import HarmonicRoot
from jaxinv.fields.kernel_field import Factor, KernelField
from jaxinv.fields.point_factor import (
    build_kernel,
    build_point_factor,
    find_point_faults,
    order_points,
    substitute_medians,
)
from jaxinv.priors.model import JointModel, MappedModel, Model
from jaxinv.responses.base import Response, chain
from jaxinv.spaces.accuracy import PRIOR_ACCURACY, Accuracy
from jaxinv.spaces.embedding import DenseGrid, embed_grid
from jaxinv.spaces.embedding_faults import build_embedding_faults
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import Sphere
from jaxinv.spectra.base import Spectrum, check_has_covariance, evaluate_kernel


class CombineComplex(Response):
    """The circular complex field whose parts are the two fields of a dict, over √2."""

    def __call__(self, signal: dict[str, Array]) -> Array:
        return jax.lax.complex(signal["real"], signal["imag"]) / 2**0.5


class CorrelatedField(GridModel):
    """A stationary Gaussian field on a grid, points or a sphere, as a map of standard normal latents `xi`.

    On a periodic grid, `s = mean + hartley(spectrum.amplitude(grid) * xi) / sqrt(grid.size)`. A non-periodic
    field is the central part of such a field on a padded grid, with correlated low modes. Signals have the
    shape `grid.shape`, and latents have the shape `domain.shape`. On a `PointSet`, `s = mean + L xi` for a
    Cholesky factor `L`, whose inverse is sparse above 3,072 points.

    Args:
        grid: The `Grid`, `PointSet`, `HealpixGrid` or `LatLonGrid` of the signal. Unless a grid has a
            `padding`, the field selects one from the spectrum's concrete parameters.
        spectrum: `Matern`, `Covariance`, `Periodic`, or their sums and products. On a `Grid`, also
            `PowerSpectrum`, `Amplitude`, `Flexible` or another subclass of `Spectrum`. On a sphere, also
            `AngularPowerSpectrum` or `Flexible`, whose latents are harmonics.
        mean: A scalar or array that broadcasts to `grid.shape`, or a distribution to learn it. Defaults to 0.
            A complex one makes a circular complex field with `E|s - mean|² = std²`, whose latents are a dict
            of `"real"` and `"imag"`.

    Raises:
        TypeError: If `grid` is not a space, or `spectrum` is not a `Spectrum` that applies to it.
        ValueError: If `mean` does not broadcast, or the field does not fit in memory.
    """

    grid: Any
    spectrum: Spectrum
    mean: Float[Array, "*#grid"]
    labels: Labels | None = eqx.field(repr=False)
    is_verified: bool = eqx.field(static=True, repr=False)
    """Whether `convert_closures` found the embedding accurate at any noise level, so no check is compiled."""

    def __init__(self, grid: Grid | PointSet | Sphere, spectrum: Spectrum, mean: Any = 0.0) -> None:
        if not isinstance(grid, Grid | PointSet | Sphere):
            raise TypeError(
                f"grid must be a Grid, a PointSet or a sphere, got {type(grid).__name__}. "
                "Use Grid(shape) or PointSet(coordinates)."
            )
        if not isinstance(spectrum, Spectrum):
            raise TypeError(
                f"spectrum must be a Spectrum, got {type(spectrum).__name__}. "
                "Wrap a function in Amplitude, PowerSpectrum or Covariance."
            )
        check_memory(f"A field on a grid of shape {grid.shape}", grid.size, "Use a coarser grid.")
        self.spectrum, self.is_verified = spectrum.align_axes(grid), False  # pyright: ignore
        if isinstance(grid, Sphere) and not spectrum.has_covariance:
            _check_has_harmonics(self.spectrum, grid)
            self.grid = grid
        elif isinstance(grid, Sphere):  # point values of a kernel need no harmonics
            self.grid = order_points(PointSet.from_sphere(grid), self.spectrum)
        elif isinstance(grid, PointSet):
            check_has_covariance("A field on a PointSet", spectrum)
            self.grid = order_points(grid, self.spectrum)
        else:
            self.grid = select_grid(grid, self.spectrum)
        self.mean, self.labels = _convert_mean(mean, grid)
        mean_shape = get_parameter_struct(self.mean).shape
        if not is_broadcastable(mean_shape, grid.shape):
            raise ValueError(f"mean must broadcast to the grid's shape {grid.shape}, got shape {mean_shape}.")

    @classmethod
    def restore(cls, grid: Grid, spectrum: Spectrum, mean: Any) -> "CorrelatedField":
        """Return a field with exactly the embedding of `grid`, on which saved latents depend.

        Args:
            grid: The `grid` attribute of the saved field.
            spectrum: Its spectrum.
            mean: Its mean.

        Returns:
            The field, with no selection of padding and no validation.
        """
        return assemble_module(
            cls,
            grid=grid,
            spectrum=spectrum,
            mean=convert_parameter(mean),
            labels=None,
            is_verified=False,
        )

    @property
    def is_complex(self) -> bool:
        """Whether the signal is complex."""
        return bool(jnp.iscomplexobj(get_parameter_struct(self.mean)))

    @property
    def is_embedded(self) -> bool:
        """Whether it is a real field on a grid, whose latents are the modes of an embedding."""
        return isinstance(self.grid, Grid) and not self.is_complex

    @property
    def domain(self) -> PyTree:
        real = jax.dtypes.canonicalize_dtype(float)
        shape = ((self.grid.lmax + 1) ** 2,) if isinstance(self.grid, Sphere) else self.grid.shape
        struct = super().domain if isinstance(self.grid, Grid) else jax.ShapeDtypeStruct(shape, real)
        return {"real": struct, "imag": struct} if self.is_complex else struct

    def align_labels(self, target: Labels | None) -> Model:
        check_order(target, self.grid.get_labels(is_certain=False))
        return rearrange_model(self, ("mean",), target)

    def replace_grid(self, grid: Grid) -> "CorrelatedField":
        """Return this field with another embedding. Call it before `convert_closures`.

        Args:
            grid: A grid with the same pixels.

        Returns:
            A copy of the field on `grid`.
        """
        return replace_fields(self, grid=grid, is_verified=False)

    def match_latents(self, shape: tuple[int, ...]) -> "CorrelatedField":
        """Return this field with the embedding to which given latents belong.

        Args:
            shape: The shape of the latents.

        Returns:
            A copy whose latents have this `shape`, or `self` if no automatic embedding has it.
        """
        grid = match_grid(self.grid, self.spectrum, shape)
        return self if grid is self.grid else self.replace_grid(grid)

    def __call__(self, xi: Float[Array, "*latent"]) -> Float[Array, "*grid"]:
        """Map latents to a signal.

        Args:
            xi: Latents of shape `domain.shape`, or of any other embedding that the field could select.

        Returns:
            The signal, of shape `grid.shape`.

        Raises:
            ValueError: If `xi` has the shape of no such embedding.
        """
        if self.is_complex:
            return self._split_parts()(xi)
        xi = as_array(xi)
        field = self.match_latents(xi.shape) if self.is_embedded else self
        spectrum = field.spectrum.convert_closures(field.grid)
        return _evaluate_field(strip_labels(replace_fields(field, spectrum=spectrum, is_verified=False)), xi)

    def compute_centre(self) -> Array:
        return super().compute_centre() if self.is_embedded else jnp.broadcast_to(self.mean, self.grid.shape)

    def prepare(self) -> Any:
        """Return the real field with its spectrum evaluated and its covariance root computed."""
        if isinstance(self.grid, Sphere):
            root = HarmonicRoot.from_power(self.grid, self.spectrum.compute_angular_power(self.grid.lmax))  # pyright: ignore
            return KernelField((Factor.from_harmonics(root),), self.mean)
        if isinstance(self.grid, PointSet):
            return KernelField(
                (build_point_factor(self.grid, build_kernel(self.spectrum, self.grid)),), self.mean
            )
        if isinstance(self.grid, DenseGrid):
            std, correlation = evaluate_kernel(self.spectrum, self.grid)
            root = compute_dense_root(self.grid, std, correlation)
            return GridField(self.grid, root, self.mean, jnp.full(self.domain.shape, std))
        amplitude = shard_field(self.spectrum.amplitude(self.grid))
        mirrored = self.spectrum.is_mirrored
        root = compute_field_root(
            embed_grid(self.grid) if mirrored else rotate_bases(self.grid), amplitude, mirrored
        )
        return GridField(self.grid, root, self.mean, amplitude)

    def faults(self) -> Faults:
        """Return the faults of the spectrum, the mean and the embedding."""
        if isinstance(self.grid, Sphere):
            return merge_faults(self.spectrum.faults(self.grid), find_mean_faults(self.mean))  # pyright: ignore
        if isinstance(self.grid, PointSet):
            return merge_faults(find_point_faults(self.grid, self.spectrum), find_mean_faults(self.mean))
        if isinstance(self.grid, DenseGrid):
            values = jnp.multiply(*evaluate_kernel(self.spectrum, self.grid))
        else:
            values = self.spectrum.amplitude(self.grid)
        is_finite = jnp.isfinite(shard_field(values)).all()
        faults = {
            **self.spectrum.faults(self.grid),
            Fault(
                Status.invalid_prior,
                "The spectrum is NaN or infinite at some frequency. Make it finite, at k = 0 too.",
                is_deferrable=True,
            ): ~is_finite,
            **find_mean_faults(self.mean),
        }
        return merge_faults(faults, self.compute_embedding_faults(PRIOR_ACCURACY))

    def compute_embedding_faults(self, accuracy: Accuracy) -> Faults:
        """Check the embedding against the kernel.

        Args:
            accuracy: The allowed posterior error and the noise level.

        Returns:
            Faults whose messages give the required padding.
        """
        if self.is_verified:
            return {}
        required = compute_required_padding(self.grid, self.spectrum, accuracy)
        return build_embedding_faults(self.grid, self.spectrum.has_kernel(self.grid), required)

    def infer_value_shapes(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.grid.shape, get_parameter_struct(self.mean).dtype)

    def convert_closures(self) -> Model:
        if self.is_complex:
            return self._split_parts().convert_closures()
        is_verified = not self.is_embedded or not (
            isinstance(self.grid, DenseGrid) or self.spectrum.needs_check(self.grid)
        )
        return replace_fields(
            self, spectrum=self.spectrum.convert_closures(self.grid), is_verified=is_verified
        )

    def _split_parts(self) -> Model:
        """Return a complex field as a map of two real ones, for which there are fast solvers."""
        means = {"real": self.mean.real, "imag": self.mean.imag}
        parts = {name: replace_fields(self, mean=2**0.5 * mean) for name, mean in means.items()}
        return MappedModel(JointModel(parts), chain(CombineComplex()))  # pyright: ignore


def _check_has_harmonics(spectrum: Spectrum, sphere: Sphere) -> None:
    """Raise unless `spectrum` gives a power for each degree of `sphere`."""
    if infer_shapes(lambda: substitute_medians(spectrum).compute_angular_power(sphere.lmax)) is None:
        raise TypeError(
            f"On a sphere, spectrum must be AngularPowerSpectrum or Flexible, or else Matern or "
            f"Covariance, got {type(spectrum).__name__}. To add the two kinds, put two fields in a dict."
        )


def find_mean_faults(mean: Array) -> Faults:
    """Return the fault of a mean that is not finite."""
    message = "The prior's mean contains NaN or infinity. Pass a finite mean."
    return {Fault(Status.invalid_prior, message): ~jnp.isfinite(mean).all()}


def _convert_mean(mean: Any, grid: Grid | PointSet | Sphere) -> tuple[Any, Labels | None]:
    """Return `mean` in the order of the grid's labels, if both are labelled, and its remaining labels."""
    name, target = "CorrelatedField's mean", grid.get_labels()
    value, labels = convert_parameter(mean, name), get_labels(mean, name)
    if isinstance(value, Hyperparameter):
        return Hyperparameter(value.prior.align_labels(target)), None
    if labels and labels.axes and target is None:
        check_broadcast(labels, grid.ndim)
        return value, labels
    return align_array(value, labels, target), labels and dataclasses.replace(labels, axes=())


@jit
def _evaluate_field(field: CorrelatedField, xi: Float[Array, "*latent"]) -> Float[Array, "*grid"]:
    """Return the signal for latents of the field's own shape."""
    return field.prepare()(xi)
