"""A nonparametric spectrum: a power law with smooth deviations."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxinv.core.arrays import norm, reshape_along_axis
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import convert_parameter
from jaxinv.core.status import Status
from jaxinv.priors.distributions import Normal
from jaxinv.priors.model import Model
from jaxinv.spaces.embedding import embed_grid
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import Spectrum, compute_pixel_variance


class Flexible(Spectrum):
    """A power law with smooth deviations, which is flat below the lowest frequency of the grid.

    With `u = log(1 + (k / k₀)²) / 2`, where `1 / k₀` is the grid's longest side and `U` is `u` at the highest
    frequency:

        log power = slope * u + sum_j deviations[j - 1] * sin(π j u / U) / j² + features(u) + constant

    On a sphere, `k / k₀` is the degree ℓ. The constant sets the pixel variance to `std²`, before any offset.
    Each argument may be a distribution, which `fit` or `optimize_kl` learns.

    Args:
        std: The standard deviation of each pixel, a scalar.
        slope: The exponent of the power law, a scalar. Defaults to `Normal(-3, 1.5)`.
        deviations: A vector of any length. Defaults to eight coefficients, each `Normal(0, 2)`.
        features: Values of `features(u)` at evenly spaced `u` between 0 and `U`, which are interpolated
            linearly. Sharp lines are learnt with a sparse prior, such as `Laplace(np.zeros(48), 0.5)`.
            None by default.
        offset_std: The standard deviation of a random constant that is added to the field, a scalar. None by
            default.
        anisotropy: Of shape `(scales, 2)` on a grid of two axes, or `(scales, 5)` on one of three. Row `j` is
            at `u = U j / (scales - 1)`, and rows are interpolated linearly. In two dimensions `(a, b)` adds
            `a cos 2φ + b sin 2φ` to the log power at the angle `φ` from axis 0. None by default.

    Raises:
        ValueError: On evaluation, if `anisotropy` has another shape.
        InferenceError: In an estimator or `sample`, if `std` or `offset_std` is negative.
    """

    std: Float[Array, ""]
    slope: Float[Array, ""]
    deviations: Float[Array, " deviation"]
    features: Float[Array, " feature"] | None
    offset_std: Float[Array, ""] | None
    anisotropy: Float[Array, "scale component"] | None

    def __init__(
        self,
        std: ArrayLike | Model,
        slope: ArrayLike | Model | None = None,
        deviations: ArrayLike | Model | None = None,
        *,
        features: ArrayLike | Model | None = None,
        offset_std: ArrayLike | Model | None = None,
        anisotropy: ArrayLike | Model | None = None,
    ) -> None:
        self.std = convert_parameter(std, "Flexible's std")
        self.slope = convert_parameter(Normal(-3, 1.5) if slope is None else slope, "Flexible's slope")
        deviations = Normal(np.zeros(8), 2) if deviations is None else deviations
        self.deviations = convert_parameter(deviations, "Flexible's deviations")
        self.features = None if features is None else convert_parameter(features, "Flexible's features")
        self.offset_std = (
            None if offset_std is None else convert_parameter(offset_std, "Flexible's offset_std")
        )
        self.anisotropy = (
            None if anisotropy is None else convert_parameter(anisotropy, "Flexible's anisotropy")
        )

    @property
    def is_rotated(self) -> bool:
        return self.anisotropy is not None

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return the square root of the power, normalised to the pixel variance `std²`."""
        max_extent = max(n * spacing for n, spacing in zip(grid.shape, grid.spacing, strict=True))
        wavenumbers = self.compute_wavenumbers(grid)
        u = jnp.log1p((wavenumbers * max_extent) ** 2) / 2
        angle = u * (2 * np.pi / math.log1p(sum((max_extent / spacing / 2) ** 2 for spacing in grid.spacing)))
        log_power = self._compute_log_power(u, angle)
        if self.anisotropy is not None:
            log_power += _compute_anisotropy(grid, self.anisotropy, angle / np.pi)
        unnormalised = jnp.exp(log_power / 2)
        amplitude = self.std * unnormalised / jnp.sqrt(compute_pixel_variance(grid, unnormalised**2))
        if self.offset_std is None:
            return amplitude
        is_lowest = (wavenumbers == wavenumbers.min()).astype(amplitude.dtype)
        offset = self.offset_std * is_lowest / jnp.sqrt(compute_pixel_variance(grid, is_lowest))
        return norm(jnp.stack([amplitude, offset]), axis=0)

    def compute_angular_power(self, lmax: int) -> Float[Array, " degree"]:
        """Return the power with `k / k₀ = ℓ`, normalised to the variance `std²`."""
        if self.anisotropy is not None:
            raise ValueError("Flexible's anisotropy needs a Grid. On a sphere, omit it.")
        degrees = np.arange(lmax + 1.0)
        u = np.log1p(degrees**2) / 2
        power = jnp.exp(self._compute_log_power(jnp.asarray(u), jnp.asarray(np.pi * u / (u[-1] or 1))))
        power *= 4 * np.pi * self.std**2 / jnp.sum((2 * degrees + 1) * power)
        return power if self.offset_std is None else power.at[0].add(4 * np.pi * self.offset_std**2)

    def _compute_log_power(self, u: Array, angle: Array) -> Array:
        """`angle` is `π u / U`."""
        log_power, previous_sine, sine = self.slope * u, 0, jnp.sin(angle)
        for j, deviation in enumerate(self.deviations.ravel(), 1):
            log_power += deviation / j**2 * sine
            previous_sine, sine = sine, 2 * jnp.cos(angle) * sine - previous_sine
        if self.features is not None:
            knots = jnp.pad(self.features.ravel(), 1)
            log_power += jnp.interp(angle, jnp.linspace(0, np.pi, len(knots)), knots)
        return log_power

    def faults(self, grid: Grid) -> Faults:
        return {
            Fault(
                Status.invalid_prior, "Flexible's std must not be negative or NaN. Pass std >= 0."
            ): ~jnp.all(self.std >= 0),
            Fault(
                Status.invalid_prior,
                "Flexible's offset_std must not be negative or NaN. Pass offset_std >= 0.",
            ): ~jnp.all(jnp.asarray(0 if self.offset_std is None else self.offset_std) >= 0),
        }


def _compute_anisotropy(grid: Grid, table: Array, position: Array) -> Float[Array, "*frequency"]:
    """Return a traceless quadratic form of each frequency's direction, at its `position` from 0 to 1."""
    count = grid.ndim * (grid.ndim + 1) // 2 - 1
    if table.ndim != 2 or table.shape[1] != count or not table.size:
        raise ValueError(
            f"Flexible's anisotropy must have shape (scales, {count}) on a grid of {grid.ndim} axes, "
            f"got {table.shape}."
        )
    frequencies = [
        reshape_along_axis(jnp.asarray(axis.frequencies), dim, grid.ndim)
        for dim, axis in enumerate(embed_grid(grid))
    ]
    vectors = [
        f * (min(grid.spacing) / spacing) for f, spacing in zip(frequencies, grid.spacing, strict=True)
    ]
    # The Nyquist frequency is its own negative, so it has no part in a product of two axes.
    odd_vectors = [x * (jnp.abs(f) < 0.5) for x, f in zip(vectors, frequencies, strict=True)]
    forms = [a**2 - b**2 for a, b in itertools.pairwise(vectors)]
    forms += [2 * a * b for a, b in itertools.combinations(odd_vectors, 2)]
    square = jnp.asarray(sum(x**2 for x in vectors))
    # Hat functions, unlike a gather, have a derivative with no scatter.
    hats = [jnp.maximum(1 - jnp.abs(position * (len(table) - 1) - j), 0) for j in range(len(table))]
    terms = (
        sum(x * hat for x, hat in zip(column, hats, strict=True)) * form
        for column, form in zip(table.T, forms, strict=True)
    )
    return sum(terms) / jnp.where(square > 0, square, 1)
