"""The serializable classes, by the type name that a file stores.

These names and their arguments are the file format. When a class changes, change its codec so that it
still accepts them. No class outside this table is constructed from a file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxinv.core.containers.values import as_numpy
from jaxinv.core.modules import get_fields
from jaxinv.fields.correlated_field import CombineComplex, CorrelatedField
from jaxinv.fields.product_field import ProductField
from jaxinv.inference.mode.estimator import ModeEstimate
from jaxinv.inference.posterior_prior import PosteriorPrior
from jaxinv.inference.prediction import Prediction
from jaxinv.io.missing import adapt_likelihood, adapt_prior, adapt_problem, adapt_spectrum
from jaxinv.io.saved_results import build_mode, describe_mode
from jaxinv.likelihoods.base import Sensors
from jaxinv.likelihoods.bernoulli import Bernoulli
from jaxinv.likelihoods.categorical import Categorical
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.likelihoods.poisson import Poisson
from jaxinv.likelihoods.student_t import StudentT
from jaxinv.likelihoods.variable_scale import VariableScale
from jaxinv.priors.denoiser import DenoiserPrior
from jaxinv.priors.distributions import LogNormal, Normal, Uniform
from jaxinv.priors.heavy_tailed import InverseGamma, Laplace
from jaxinv.priors.mixture import Mixture
from jaxinv.priors.mixture_denoiser import MixtureDenoiser
from jaxinv.priors.model import MappedModel, SignalModel, as_model
from jaxinv.priors.sparsity import SparsityPrior, TotalVariation
from jaxinv.priors.state_space import StateSpace
from jaxinv.problem.noise_fields import SelectSignal, StackScale
from jaxinv.responses.base import Chain, chain
from jaxinv.responses.beam import Beam
from jaxinv.responses.binning import Bin
from jaxinv.responses.convolution import Convolution
from jaxinv.responses.fan_beam import FanBeam
from jaxinv.responses.fourier import Fourier
from jaxinv.responses.interpolation import Interpolate
from jaxinv.responses.line_of_sight import LineOfSight
from jaxinv.responses.matrices import Diagonal, Matrix
from jaxinv.responses.radon import Radon
from jaxinv.responses.sparse import Sparse
from jaxinv.responses.wavelet import Wavelet
from jaxinv.solvers.settings import Settings
from jaxinv.spaces.embedding import DenseGrid, RefinedGrid
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import HealpixGrid, LatLonGrid, Sphere
from jaxinv.spectra.angular import AngularPowerSpectrum
from jaxinv.spectra.base import SumSpectrum
from jaxinv.spectra.flexible import Flexible
from jaxinv.spectra.matern import Matern
from jaxinv.spectra.periodic import Periodic
from jaxinv.spectra.product import ProductSpectrum


class TypeCodec(NamedTuple):
    """The serialization of one class: `build(**describe(x))` equals `x` if `type(x)` is `cls`."""

    cls: type
    describe: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]


def _make_codec(cls: type, names: str = "", **computed: Callable[[Any], Any]) -> TypeCodec:
    """Return the codec of a class that is constructed from its attributes `names` and from `computed`."""

    def describe(x: Any) -> dict[str, Any]:
        return {name: getattr(x, name) for name in names.split()} | {
            name: compute(x) for name, compute in computed.items()
        }

    return TypeCodec(cls, describe, cls)


def _get_points(response: Interpolate) -> np.ndarray:
    # In float32, a point on the upper boundary may have been rounded to outside the grid.
    grid = response.grid
    if isinstance(grid, Sphere):
        return as_numpy(response.offsets)
    upper_bounds = np.where(grid.periodic, np.inf, [axis[-1] for axis in grid.axes])
    return np.minimum(as_numpy(response.offsets) + grid.origin, upper_bounds)


def _get_components(mixture: Mixture) -> list[Normal]:
    means, stds, covs = mixture.stack.means, mixture.stack.stds, mixture.stack.covs
    if covs is not None:
        return [Normal(mean, cov=covs[i % len(covs)]) for i, mean in enumerate(means)]
    return [Normal(mean, 0 if stds is None else stds[i % len(stds)]) for i, mean in enumerate(means)]


def _describe_flexible(spectrum: Flexible) -> dict[str, Any]:
    """Arguments that are None are omitted, as they are in the files of releases that lacked them."""
    return {name: value for name, value in get_fields(spectrum).items() if value is not None}


def _describe_posterior_prior(model: PosteriorPrior) -> dict[str, Any]:
    return get_fields(model.problem) | {"centre": model.centre, "tol": float(model.settings.tol)}


def _build_posterior_prior(
    prior: Any, likelihood: Any, readout: Any, tol: float, **arrays: Any
) -> PosteriorPrior:
    arrays = jax.tree.map(jnp.asarray, arrays)
    problem = adapt_problem(prior, likelihood, arrays["position"], readout)
    return PosteriorPrior(problem, None, arrays["centre"], Settings(tol))


CODECS = {
    "Grid": _make_codec(Grid, "shape spacing periodic origin padding"),
    "RefinedGrid": _make_codec(RefinedGrid, "shape spacing periodic origin padding"),
    "DenseGrid": _make_codec(DenseGrid, "shape spacing periodic origin padding"),
    "CorrelatedField": _make_codec(CorrelatedField, "grid spectrum mean")._replace(
        build=lambda grid, spectrum, mean: CorrelatedField.restore(grid, adapt_spectrum(spectrum), mean)
    ),
    "PointSet": _make_codec(
        PointSet, "offsets origin radius shape sphere", groups=lambda x: x.groups and tuple(x.groups)
    )._replace(build=PointSet.restore),
    "ProductField": _make_codec(ProductField, "factors mean")._replace(
        build=lambda factors, mean: ProductField(*factors, mean=mean)
    ),
    "CombineComplex": _make_codec(CombineComplex),
    "Prediction": _make_codec(Prediction, "mean std std_error"),
    "Periodic": _make_codec(Periodic, "period length"),
    "product": TypeCodec(
        ProductSpectrum,
        lambda x: {"spectra": x.factors},
        lambda spectra: ProductSpectrum(tuple(map(adapt_spectrum, spectra))),
    ),
    "HealpixGrid": _make_codec(HealpixGrid, "nside lmax nest"),
    "LatLonGrid": _make_codec(LatLonGrid, "latitudes longitudes radius lmax"),
    "AngularPowerSpectrum": _make_codec(AngularPowerSpectrum, "cl"),
    "Beam": _make_codec(Beam, "space fwhm"),
    "Matern": _make_codec(Matern, "std length smoothness"),
    "Flexible": _make_codec(Flexible, "std slope deviations")._replace(describe=_describe_flexible),
    "Normal": _make_codec(Normal, "mean std cov"),
    "LogNormal": _make_codec(LogNormal, "mean std"),
    "Uniform": _make_codec(Uniform, "low high"),
    "Laplace": _make_codec(Laplace, "mean scale"),
    "InverseGamma": _make_codec(InverseGamma, "concentration scale"),
    "PosteriorPrior": TypeCodec(PosteriorPrior, _describe_posterior_prior, _build_posterior_prior),
    "SparsityPrior": _make_codec(SparsityPrior, "transform shape scale dof"),
    "TotalVariation": _make_codec(TotalVariation, "shape scale dof"),
    "MixtureDenoiser": _make_codec(MixtureDenoiser, "mixture"),
    "DenoiserPrior": _make_codec(DenoiserPrior, "denoiser shape min_std max_std"),
    "SignalModel": _make_codec(SignalModel, "prior"),
    "ModeEstimate": TypeCodec(ModeEstimate, describe_mode, build_mode),
    "Wavelet": _make_codec(Wavelet, "order levels"),
    "Mixture": _make_codec(Mixture, "weights independent shape", components=_get_components),
    "StateSpace": _make_codec(
        StateSpace, "initial transition process_cov response noise_cov control inputs offset"
    ),
    "Gaussian": _make_codec(Gaussian, "data std cov"),
    "Poisson": _make_codec(Poisson, counts=lambda x: x.data),
    "StudentT": _make_codec(StudentT, "data scale dof"),
    "Bernoulli": _make_codec(Bernoulli, labels=lambda x: x.data),
    "Categorical": _make_codec(Categorical, labels=lambda x: x.data),
    "VariableScale": _make_codec(VariableScale, "base"),
    "SelectSignal": _make_codec(SelectSignal),
    "StackScale": _make_codec(StackScale, "response name shape"),
    "Diagonal": _make_codec(Diagonal, "weights"),
    "Matrix": _make_codec(Matrix, "a"),
    "Convolution": _make_codec(Convolution, "psf mode"),
    "Bin": _make_codec(Bin, "factor"),
    "Radon": _make_codec(Radon, "grid angles"),
    "FanBeam": _make_codec(FanBeam, "grid angles source_distance detector_distance detectors"),
    "Interpolate": _make_codec(Interpolate, "grid order", points=_get_points),
    "Fourier": _make_codec(
        Fourier, "grid", frequencies=lambda x: as_numpy(x.frequencies) + as_numpy(x.rounding)
    ),
    "LineOfSight": _make_codec(
        LineOfSight,
        "grid",
        starts=lambda x: as_numpy(x.start_offsets) + x.grid.origin,
        ends=lambda x: as_numpy(x.end_offsets) + x.grid.origin,
    ),
    "sparse": TypeCodec(
        Sparse,
        _make_codec(Sparse, "values rows columns shape").describe,
        lambda values, rows, columns, shape: scipy.sparse.coo_array((values, (rows, columns)), shape),
    ),
    "sum": TypeCodec(
        SumSpectrum,
        lambda x: {"spectra": x.terms},
        lambda spectra: SumSpectrum(tuple(map(adapt_spectrum, spectra))),
    ),
    "chain": TypeCodec(Chain, lambda x: {"responses": x.steps}, lambda responses: chain(*responses)),
    "map": TypeCodec(
        MappedModel,
        lambda x: {"model": x.inner, "function": x.outer},
        lambda model, function: as_model(adapt_prior(model)).map(function),
    ),
    "sensors": TypeCodec(
        Sensors,
        lambda x: {"pairs": [(sensor.likelihood, sensor.response) for sensor in x.parts]},
        lambda pairs: sum(
            (adapt_likelihood(likelihood).amend(response) for likelihood, response in pairs), Sensors(())
        ),
    ),
}
