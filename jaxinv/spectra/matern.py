"""The Matérn family."""

from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import is_traced, safe_sqrt
from jaxinv.core.containers.labels import Axis, Labels, get_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter, get_parameter_struct
from jaxinv.core.modules import replace_fields
from jaxinv.core.status import Status
from jaxinv.priors.model import Model
from jaxinv.spaces.accuracy import SELECTION_TOLERANCE, Accuracy, is_single_precision
from jaxinv.spaces.base import Space
from jaxinv.spaces.embedding import get_padded_axes
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import is_dense_possible
from jaxinv.spectra import matern_padding
from jaxinv.spectra.base import CovarianceFunction, KernelSpectrum, Spectrum, compute_pixel_variance
from jaxinv.spectra.matern_function import CLOSED_FORMS, MaternFunction, tabulate_correlation
from jaxinv.spectra.matern_padding import is_certainly_accurate
from jaxinv.spectra.matern_power import (
    compute_aligned_power,
    compute_correlation,
    compute_rotated_power,
    compute_widths,
    get_max_aspect_ratio,
)


class Matern(KernelSpectrum):
    """Point values of a Matérn process, in the convention of Rasmussen and Williams.

    With `ν = smoothness`, `r = norm(dx / length)` and `z = sqrt(2ν) r`, the covariance is

        C(dx) = std² 2^(1 - ν) / Γ(ν) z^ν K_ν(z)

    On a periodic grid it is summed over the images and rescaled to `std²`. Each argument may be a
    distribution, which `fit` or `optimize_kl` learns.

    Args:
        std: The standard deviation of each pixel, a scalar.
        length: The correlation length in the grid's units: a scalar, `(ndim,)`, or a matrix `L` of shape
            `(ndim, ndim)` with `r = norm(L^-1 dx)`. On a globe, a scalar, or one each for space and time.
        smoothness: A positive scalar. 0.5 gives `exp(-r)`, and `inf` gives `exp(-r² / 2)`.

    Raises:
        ValueError: On evaluation, if an argument has the wrong shape.
        InferenceError: In an estimator or `sample`, if an argument is out of range, a rotated kernel is too
            elongated, or the padding is too small.
    """

    std: Float[Array, ""]
    length: Float[Array, "*length"]
    smoothness: Float[Array, ""]
    labels: Labels | None = eqx.field(repr=False)
    """The labels of `length`."""
    closed_form: float | None = eqx.field(static=True, repr=False)
    """The smoothness, if `convert_closures` found on a `PointSet` that its covariance needs no table."""

    def __init__(self, std: Any, length: Any, smoothness: Any) -> None:
        # Within a user's jit, numbers must stay concrete for the field to select its padding.
        with jax.ensure_compile_time_eval():
            self.std = convert_parameter(std, "Matern's std")
            self.length = convert_parameter(length, "Matern's length")
            self.smoothness = convert_parameter(smoothness, "Matern's smoothness")
        is_learnt, self.closed_form = isinstance(length, Model), None
        self.labels = getattr(length, "labels", None) if is_learnt else get_labels(length, "Matern's length")

    def align_axes(self, grid: Grid) -> Spectrum:
        if self.labels is None or not self.labels.axes or (index := self.labels.axes[0].labels) is None:
            return self
        order = grid.order_coordinates(np.arange(len(index)), self.labels.select_axes(0))
        if isinstance(self.length, Hyperparameter):
            length = self.length.prior.align_labels(Labels("the grid", (Axis(None, index[order]),)))
        else:
            with jax.ensure_compile_time_eval():
                length = self.length[order]
        return Matern(self.std, length, self.smoothness)

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return the square root of the aliased spectrum, normalised to the pixel variance `std²`."""
        lengths = self._compute_pixel_lengths(grid)
        compute_power = compute_rotated_power if lengths.ndim == 2 else compute_aligned_power
        power = compute_power(grid, lengths, self.smoothness)
        return self.std * safe_sqrt(power / compute_pixel_variance(grid, power))

    def build_covariance(self, space: Space) -> CovarianceFunction:
        self._check_shapes(space)
        axes = np.array(space.coordinate_axes)
        if self.length.ndim == 2:
            scale = jnp.linalg.inv(self.length)
        else:
            scale = jnp.broadcast_to(1 / self.length, axes.max() + 1)[axes]
        table = None if self.closed_form else tabulate_correlation(self.smoothness)
        return MaternFunction(self.std**2, scale, table, self.closed_form)

    def convert_closures(self, grid: Space) -> Spectrum:
        is_known = not isinstance(grid, Grid) and _is_concrete(self.smoothness) and not self.smoothness.shape
        if is_known and (smoothness := np.asarray(self.smoothness).item()) in CLOSED_FORMS:
            return replace_fields(self, closed_form=smoothness)
        return self

    def faults(self, grid: Space) -> Faults:
        lengths = self._compute_pixel_lengths(grid) if isinstance(grid, Grid) else self.length
        widths = compute_widths(lengths) if lengths.ndim == 2 else lengths
        faults = {
            Fault(Status.invalid_prior, "Matern's std must be finite and not negative."): ~(
                (self.std >= 0) & (self.std < jnp.inf)
            ),
            Fault(Status.invalid_prior, "Matern's length must be positive and finite."): ~jnp.all(
                (widths > 0) & (widths < jnp.inf)
            ),
            Fault(Status.invalid_prior, "Matern's smoothness must be positive."): ~(self.smoothness > 0),
        }
        # A dense root has no such limit, so where one is possible the embedding's check recommends it.
        if (
            isinstance(grid, Grid)
            and lengths.ndim == 2
            and not (self.has_kernel(grid) and is_dense_possible(grid))
        ):
            limit = get_max_aspect_ratio(grid.ndim)
            message = (
                f"A rotated Matern can be at most {limit} times longer than it is wide, in pixels. "
                "Align the grid with it and give one length per axis."
            )
            faults[Fault(Status.invalid_prior, message)] = matern_padding.exceeds_aspect_ratio(jnp, widths)
        return faults

    @property
    def is_rotated(self) -> bool:
        return get_parameter_struct(self.length).ndim == 2

    def has_kernel(self, grid: Grid) -> bool:
        return len(get_padded_axes(grid)) == grid.ndim

    def compute_kernel(self, grid: Grid) -> tuple[Float[Array, ""], Float[Array, "*lag"]]:
        lengths = self._compute_pixel_lengths(grid)
        matrix = lengths if lengths.ndim == 2 else jnp.diag(lengths)
        return self.std, compute_correlation(grid, matrix, self.smoothness)

    def needs_check(self, grid: Grid) -> bool:
        lengths, smoothness = self._get_concrete_values(grid)
        if lengths is None:
            is_aligned = grid.ndim == 1 or not self.is_rotated
            return not (is_aligned and is_certainly_accurate(grid, np.full(grid.ndim, np.inf), smoothness))
        low_noise_accuracy = Accuracy(
            SELECTION_TOLERANCE, relative_noise=1e-5 if is_single_precision() else 1e-7
        )
        return bool(self.select_padding(grid, low_noise_accuracy).any())

    def check_padding(self, grid: Grid, accuracy: Accuracy) -> Float[Array, " ndim"]:
        noise = accuracy.compute_relative_noise(jnp, self.std)
        return matern_padding.check_padding(
            grid, self._compute_pixel_lengths(grid), self.smoothness, noise, accuracy.tolerance
        )

    def select_padding(self, grid: Grid, accuracy: Accuracy) -> Float[np.ndarray, " ndim"]:
        lengths, smoothness = self._get_concrete_values(grid)
        if lengths is None or (lengths.ndim == 1 and is_certainly_accurate(grid, lengths, smoothness)):
            return np.zeros(grid.ndim)
        noise = accuracy.compute_relative_noise(np, self._get_concrete_std() or np.inf)
        return matern_padding.select_padding(grid, lengths, smoothness, noise, accuracy.tolerance)

    def estimate_white_std(self, xp: ModuleType, grid: Grid) -> Float[Any, ""]:
        if xp is jnp:
            return self.std * matern_padding.estimate_white_std(
                jnp, self._compute_pixel_lengths(grid), self.smoothness
            )
        lengths, smoothness = self._get_concrete_values(grid)
        if lengths is None:
            return 0.0
        return self._get_concrete_std() * matern_padding.estimate_white_std(np, lengths, smoothness)

    def _get_concrete_std(self) -> float:
        """Return the std, or 0 if it is traced, learnt or invalid."""
        return max(0.0, np.asarray(self.std).real.max().item()) if _is_concrete(self.std) else 0.0

    def _compute_pixel_lengths(self, grid: Grid) -> Float[Array, "ndim ..."]:
        """Return `length` in pixels, as a vector or a matrix, after validating the parameters' shapes."""
        self._check_shapes(grid)
        return _convert_to_pixels(jnp, grid, self.length)

    def _check_shapes(self, space: Space) -> None:
        if self.length.shape not in _get_length_shapes(space):
            raise ValueError(
                f"Matern's length has shape {self.length.shape}, but a "
                f"{'grid' if isinstance(space, Grid) else type(space).__name__} of shape {space.shape} "
                f"requires one of {_get_length_shapes(space)}."
            )
        if self.std.shape or self.smoothness.shape:
            raise ValueError(
                f"Matern's std and smoothness must be scalars, got shapes {self.std.shape} and "
                f"{self.smoothness.shape}. Use field.map for a spatially varying std."
            )

    def _get_concrete_values(self, grid: Grid) -> tuple[Float[np.ndarray, "ndim ..."] | None, float]:
        """Return the lengths in pixels, or None if unknown or invalid, and a bound on the smoothness."""
        if not _is_concrete(self.smoothness) or self.smoothness.shape:
            return None, np.inf
        if not (smoothness := np.asarray(self.smoothness).real.item()) > 0:
            return None, np.inf
        if not _is_concrete(self.length) or self.length.shape not in _get_length_shapes(grid):
            return None, smoothness
        lengths = _convert_to_pixels(np, grid, np.asarray(self.length).real.astype(float))
        is_valid = (
            np.isfinite(lengths).all()
            and (np.linalg.svdvals(lengths) if lengths.ndim == 2 else lengths).min() > 0
        )
        return lengths if is_valid else None, smoothness


def _get_length_shapes(space: Space) -> tuple[tuple[int, ...], ...]:
    """Return the valid shapes of `length` on `space`."""
    count = len(set(space.coordinate_axes))
    if count == len(space.coordinate_axes):
        return (), (count,), (count, count)
    return ((), (1,)) if count == 1 else ((count,),)  # space and time have different units


def _is_concrete(value: Array | Hyperparameter) -> bool:
    """Return whether `value` is neither learnt nor traced."""
    return not isinstance(value, Hyperparameter) and not is_traced(value)


def _convert_to_pixels(xp: ModuleType, grid: Grid, length: Float[Any, "*length"]) -> Float[Any, "ndim ..."]:
    """Return `length` divided by the spacing. A 1 x 1 matrix becomes a vector."""
    spacing = np.array(grid.spacing)
    if length.ndim < 2:
        return length / spacing
    return length / spacing[:, None] if grid.ndim > 1 else xp.abs(length[0]) / spacing
