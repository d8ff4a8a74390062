"""The `Spectrum` base class, sums of spectra, and the frequencies at which they are evaluated."""

import abc
import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import contract_axis, norm, reshape_along_axis
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.spaces.accuracy import Accuracy
from jaxinv.spaces.base import Space
from jaxinv.spaces.embedding import embed_grid
from jaxinv.spaces.grid import Grid

type CovarianceFunction = Callable[[Float[Array, "*offset coordinate"]], Float[Array, "*offset"]]
"""A pytree of arrays that maps offsets to covariances."""


class Spectrum(eqx.Module):
    """The base class of the spectra of stationary Gaussian fields.

    `a + b` is the spectrum of the sum of two independent fields. `a * b` has the product of two covariances,
    and takes `Matern`, `Covariance`, `Periodic`, and their sums and products.

    A subclass is an `equinox.Module`: declare parameters as array fields, and anything else with
    `eqx.field(static=True)`.

    A subclass must define:

    - `amplitude(grid)`, traceable by JAX, at the frequencies of `compute_wavenumbers(grid)`. Its docstring
      gives the normalisation.

    A subclass may define:

    - `faults(grid)`, to report invalid parameter values.
    - `convert_closures(grid)`, if a field is a function that closes over arrays.
    - `align_axes(grid)`, if a parameter has one labelled entry per axis.
    - `is_rotated` and `is_mirrored`, if the amplitude changes when one axis is reversed.
    - `needs_check`, `check_padding`, `select_padding` and `estimate_white_std`, to select and check the
      padding. Without them a field takes the grid's `padding` or the default, unchecked.

    Example:
        ```python
        class SquaredExponential(ji.Spectrum):
            length: float

            def amplitude(self, grid):
                k = self.compute_wavenumbers(grid)
                peak = (2 * jnp.pi * self.length**2) ** (grid.ndim / 2)
                power = peak * jnp.exp(-2 * (jnp.pi * self.length * k) ** 2)
                return jnp.sqrt(power / math.prod(grid.spacing))
        ```
    """

    @abc.abstractmethod
    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return `sqrt(P(k) / prod(grid.spacing))` at `k = self.compute_wavenumbers(grid)`.

        `P` is the power spectral density: the covariance is `C(dx) = ∫ P(f) exp(2πi f·dx) df`, over
        frequencies `f` in cycles per unit length up to the Nyquist frequency. The amplitude therefore has the
        field's units, and white noise of standard deviation `σ` per pixel has the constant amplitude `σ`. On
        a periodic grid the field is `mean + hartley(amplitude * xi) / sqrt(grid.size)`.

        Args:
            grid: The field's grid.

        Returns:
            A real array with exactly the shape of `self.compute_wavenumbers(grid)`, finite at `k = 0` too.
        """

    def compute_wavenumbers(self, grid: Grid) -> Float[Array, "*frequency"]:
        """Return the norm `k = |f|` of every frequency that `amplitude(grid)` must cover.

        Along a periodic axis the frequencies are `fftfreq(n, spacing)`. Along a padded axis they are those of
        the padded size, followed by extra low frequencies, so the shape differs from `grid.shape`.

        Args:
            grid: The grid that was passed to `amplitude`.

        Returns:
            An array with `grid.ndim` axes, in cycles per unit length, with no factor of 2π.
        """
        return compute_wavenumbers(grid)

    def faults(self, grid: Grid) -> Faults:
        """Check the parameter values, which may be traced.

        Args:
            grid: The field's grid.

        Returns:
            A dict from an error message to a boolean scalar that is true if the error applies. Estimators
            raise `InferenceError` with that message. The default is empty.
        """
        return {}

    def convert_closures(self, grid: Grid) -> "Spectrum":
        """Return an equivalent spectrum in which every array that it uses is a pytree leaf.

        Args:
            grid: The field's grid.

        Returns:
            The converted spectrum. The default is `self`.
        """
        return self

    def align_axes(self, grid: Grid) -> "Spectrum":
        """Reorder labelled per-axis parameters to match the grid's axis names.

        Args:
            grid: The field's grid.

        Returns:
            The reordered spectrum. The default is `self`.
        """
        return self

    @property
    def is_rotated(self) -> bool:
        """Whether the kernel may be elongated along a direction that is not an axis. Defaults to False."""
        return False

    @property
    def is_mirrored(self) -> bool:
        """Whether the amplitude is invariant under reversal of any one axis. Defaults to `not is_rotated`."""
        return not self.is_rotated

    def has_kernel(self, grid: Grid) -> bool:
        """Return whether this is a `KernelSpectrum` whose kernel is defined on `grid`. Defaults to False."""
        return False

    def needs_check(self, grid: Grid) -> bool:
        """Return whether estimators must call `check_padding` on `grid`. Defaults to False.

        Return False only if the concrete parameters show that the embedding is accurate at any noise level.
        """
        return False

    def check_padding(self, grid: Grid, accuracy: Accuracy) -> Float[Array, " ndim"]:
        """Check the embedding inside compiled code, where the parameters may be traced.

        Args:
            grid: The embedding to check.
            accuracy: The allowed posterior error and the noise level, which may be traced.

        Returns:
            For each axis, 0 if the embedding reaches `accuracy`, or else a padding that does, or infinity if
            none does. The default is zeros.
        """
        return jnp.zeros(grid.ndim)

    def select_padding(self, grid: Grid, accuracy: Accuracy) -> Float[np.ndarray, " ndim"]:
        """Propose the next padding to try, in NumPy, when a field is constructed.

        Args:
            grid: The current candidate embedding.
            accuracy: The allowed posterior error and the noise level.

        Returns:
            For each axis, a larger padding, or 0 if the current one suffices or the parameters are traced or
            learnt. The default is zeros.
        """
        return np.zeros(grid.ndim)

    def estimate_white_std(self, xp: ModuleType, grid: Grid) -> Float[Any, ""]:
        """Estimate the minimum of the amplitude, which acts as white noise on the other terms of a sum.

        Args:
            xp: `numpy` or `jax.numpy`.
            grid: The field's grid.

        Returns:
            A scalar in the field's units, or 0, the default, if it is unknown.
        """
        return 0.0

    @property
    def has_covariance(self) -> bool:
        """Whether this is a `KernelSpectrum` that is defined at any offset. Defaults to False."""
        return False

    def compute_angular_power(self, lmax: int) -> Float[Array, " degree"] | None:
        """Return `cl` from ℓ = 0 to `lmax`, or None, the default, if it defines no harmonics on a sphere."""
        return None

    def __mul__(self, other: "Spectrum") -> "Spectrum":
        from jaxinv.spectra.product import ProductSpectrum  # a subclass, whose module imports this one

        return ProductSpectrum((self, other)) if isinstance(other, Spectrum) else NotImplemented

    def __add__(self, other: "Spectrum") -> "Spectrum":
        return SumSpectrum((self, other)) if isinstance(other, Spectrum) else NotImplemented


class KernelSpectrum(Spectrum):
    """A spectrum whose covariance is also known in real space, so that a dense root can represent it."""

    @property
    def has_covariance(self) -> bool:
        return True

    @abc.abstractmethod
    def build_covariance(self, space: Space) -> CovarianceFunction:
        """Return the covariance function of the continuous process, for the coordinates of `space`."""

    @abc.abstractmethod
    def compute_kernel(self, grid: Grid) -> tuple[Float[Array, ""], Float[Array, "*lag"]]:
        """Return the kernel on a `grid` for which `has_kernel` is true.

        Args:
            grid: The field's grid.

        Returns:
            The standard deviation of a pixel, and the correlation at the lags `-(n - 1)..n - 1` along each
            axis of `n` pixels.
        """


class SumSpectrum(KernelSpectrum):
    """The spectrum of a sum of independent fields: `amplitude² = sum(term.amplitude²)`."""

    terms: tuple[Spectrum, ...]

    def amplitude(self, grid: Grid) -> Float[Array, "*frequency"]:
        amplitudes = jnp.stack([term.amplitude(grid) for term in self.terms])
        return norm(amplitudes, axis=0)

    def faults(self, grid: Grid) -> Faults:
        return merge_faults(*(term.faults(grid) for term in self.terms))

    def convert_closures(self, grid: Grid) -> Spectrum:
        return SumSpectrum(tuple(term.convert_closures(grid) for term in self.terms))

    def align_axes(self, grid: Grid) -> Spectrum:
        return SumSpectrum(tuple(term.align_axes(grid) for term in self.terms))

    @property
    def is_rotated(self) -> bool:
        return any(term.is_rotated for term in self.terms)

    @property
    def is_mirrored(self) -> bool:
        return all(term.is_mirrored for term in self.terms)

    @property
    def has_covariance(self) -> bool:
        return all(term.has_covariance for term in self.terms)

    def compute_angular_power(self, lmax: int) -> Float[Array, " degree"] | None:
        powers = [term.compute_angular_power(lmax) for term in self.terms]
        return None if any(x is None for x in powers) else jnp.asarray(sum(powers))  # pyright: ignore

    def build_covariance(self, space: Space) -> CovarianceFunction:
        return combine_covariances(operator.add, self.terms, space)

    def has_kernel(self, grid: Grid) -> bool:
        return all(term.has_kernel(grid) for term in self.terms)

    def compute_kernel(self, grid: Grid) -> tuple[Float[Array, ""], Float[Array, "*lag"]]:
        stds, correlations = map(
            jnp.stack, zip(*(evaluate_kernel(term, grid) for term in self.terms), strict=True)
        )
        std = norm(stds)
        variance_fractions = (stds / jnp.where(std > 0, std, 1)) ** 2
        return std, contract_axis(correlations, variance_fractions[None], 0)[0]

    def needs_check(self, grid: Grid) -> bool:
        return any(term.needs_check(grid) for term in self.terms)

    def check_padding(self, grid: Grid, accuracy: Accuracy) -> Float[Array, " ndim"]:
        pairs = self._pair_with_accuracies(jnp, grid, accuracy)
        return jnp.stack([term.check_padding(grid, term_accuracy) for term, term_accuracy in pairs]).max(0)

    def select_padding(self, grid: Grid, accuracy: Accuracy) -> Float[np.ndarray, " ndim"]:
        if not any(term.select_padding(grid, accuracy).any() for term in self.terms):
            return np.zeros(grid.ndim)
        pairs = self._pair_with_accuracies(np, grid, accuracy)
        return np.max([term.select_padding(grid, term_accuracy) for term, term_accuracy in pairs], axis=0)

    def estimate_white_std(self, xp: ModuleType, grid: Grid) -> Float[Any, ""]:
        return functools.reduce(xp.hypot, (term.estimate_white_std(xp, grid) for term in self.terms))

    def _pair_with_accuracies(
        self, xp: ModuleType, grid: Grid, accuracy: Accuracy
    ) -> list[tuple[Spectrum, Accuracy]]:
        """Return each term with an accuracy whose noise includes the white part of the other terms."""
        stds = [term.estimate_white_std(xp, grid) for term in self.terms]
        noise_stds = (
            functools.reduce(xp.hypot, stds[:i] + stds[i + 1 :], accuracy.noise_std) for i in range(len(stds))
        )
        return [
            (term, accuracy._replace(noise_std=std)) for term, std in zip(self.terms, noise_stds, strict=True)
        ]


def check_has_covariance(owner: str, spectrum: Spectrum) -> None:
    """Raise `TypeError` unless `spectrum`, an argument of `owner`, has a covariance function."""
    for term in spectrum.terms if isinstance(spectrum, SumSpectrum) else ():
        check_has_covariance(owner, term)
    if not spectrum.has_covariance:
        raise TypeError(
            f"{owner} needs a covariance function, but {type(spectrum).__name__} is defined by "
            "frequencies. Use Matern, Covariance or Periodic, or put the terms of a sum in a dict."
        )


def build_covariance(spectrum: Spectrum, space: Space) -> CovarianceFunction:
    """Return `spectrum.build_covariance(space)`, for a spectrum that `has_covariance`."""
    assert isinstance(spectrum, KernelSpectrum)
    return spectrum.build_covariance(space)


def combine_covariances(
    combine: Callable[[Array, Array], Array], spectra: tuple[Spectrum, ...], space: Space
) -> CovarianceFunction:
    """Return the covariance function that reduces those of `spectra` by `combine`."""
    functions = [build_covariance(spectrum, space) for spectrum in spectra]
    return jax.tree_util.Partial(_reduce_covariances, jax.tree_util.Partial(combine), functions)


def _reduce_covariances(combine: Any, functions: list[CovarianceFunction], offsets: Array) -> Array:
    return functools.reduce(combine, (function(offsets) for function in functions))


def evaluate_kernel(spectrum: Spectrum, grid: Grid) -> tuple[Float[Array, ""], Float[Array, "*lag"]]:
    """Return `spectrum.compute_kernel(grid)`, or raise `TypeError` if it has no kernel on `grid`."""
    if not isinstance(spectrum, KernelSpectrum) or not spectrum.has_kernel(grid):
        raise TypeError(
            f"{type(spectrum).__name__} has no real-space kernel, so it needs a padded grid, but grid is the "
            f"{type(grid).__name__} of another field. Pass a new Grid."
        )
    return spectrum.compute_kernel(grid)


def compute_wavenumbers(grid: Grid) -> Float[Array, "*frequency"]:
    """Return the norm of each frequency of `embed_grid(grid)`, in cycles per unit length."""
    min_spacing = min(grid.spacing)
    squares = (
        reshape_along_axis(jnp.asarray((axis.frequencies * min_spacing / spacing) ** 2), dim, grid.ndim)
        for dim, (axis, spacing) in enumerate(zip(embed_grid(grid), grid.spacing, strict=True))
    )
    return jnp.sqrt(sum(squares)) / min_spacing


def compute_pixel_variance(grid: Grid, power: Float[Array, "*frequency"]) -> Float[Array, ""]:
    """Return the pixel variance of a field whose squared amplitude is `power`."""
    for dim, axis in enumerate(embed_grid(grid)):
        power = contract_axis(power, axis.weights[None], dim)
    return power.reshape(())
