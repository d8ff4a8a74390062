"""The product of covariances."""

import operator

from jaxinv.core.faults import Faults, merge_faults
from jaxinv.spaces.base import Space
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import CovarianceFunction, Spectrum, check_has_covariance, combine_covariances
from jaxinv.spectra.lag_spectrum import LagSpectrum


class ProductSpectrum(LagSpectrum):
    """The spectrum whose covariance is the product of those of the `factors`."""

    factors: tuple[Spectrum, ...]

    def __check_init__(self) -> None:
        for factor in self.factors:
            check_has_covariance("A product of spectra", factor)

    def build_covariance(self, space: Space) -> CovarianceFunction:
        return combine_covariances(operator.mul, self.factors, space)

    def faults(self, grid: Grid) -> Faults:
        return merge_faults(*(factor.faults(grid) for factor in self.factors))

    def convert_closures(self, grid: Grid) -> Spectrum:
        return ProductSpectrum(tuple(factor.convert_closures(grid) for factor in self.factors))

    def align_axes(self, grid: Grid) -> Spectrum:
        return ProductSpectrum(tuple(factor.align_axes(grid) for factor in self.factors))

    @property
    def is_rotated(self) -> bool:
        return any(factor.is_rotated for factor in self.factors)
