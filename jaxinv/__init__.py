"""Bayesian inverse problems in JAX: the signal and its error bars in one call."""

# From Python 3.15 on, each name is imported when it is first used.
__lazy_modules__ = [
    "jaxinv.core.faults",
    "jaxinv.core.info",
    "jaxinv.core.status",
    "jaxinv.diagnostics.calibration",
    "jaxinv.diagnostics.chi_squared",
    "jaxinv.diagnostics.cross_validation",
    "jaxinv.diagnostics.residuals",
    "jaxinv.diagnostics.scores",
    "jaxinv.fields.correlated_field",
    "jaxinv.fields.joint",
    "jaxinv.fields.product_field",
    "jaxinv.inference.evidence.fit",
    "jaxinv.inference.evidence.log_evidence",
    "jaxinv.inference.kalman.estimators",
    "jaxinv.inference.kalman.system",
    "jaxinv.inference.least_squares.estimator",
    "jaxinv.inference.least_squares.ridge",
    "jaxinv.inference.lmmse.from_model",
    "jaxinv.inference.lmmse.from_moments",
    "jaxinv.inference.log_density",
    "jaxinv.inference.mode.estimator",
    "jaxinv.inference.posterior",
    "jaxinv.inference.prediction",
    "jaxinv.inference.sampling.estimator",
    "jaxinv.inference.summary",
    "jaxinv.inference.tweedie.estimators",
    "jaxinv.inference.variational.elbo",
    "jaxinv.inference.variational.laplace",
    "jaxinv.inference.variational.optimize_kl",
    "jaxinv.inference.variational.sample_posterior",
    "jaxinv.inference.variational.state",
    "jaxinv.inference.wiener",
    "jaxinv.io.checkpoint",
    "jaxinv.io.files",
    "jaxinv.io.labelled_arrays",
    "jaxinv.io.missing",
    "jaxinv.likelihoods.base",
    "jaxinv.likelihoods.bernoulli",
    "jaxinv.likelihoods.categorical",
    "jaxinv.likelihoods.gaussian",
    "jaxinv.likelihoods.poisson",
    "jaxinv.likelihoods.student_t",
    "jaxinv.plotting.diagnostics",
    "jaxinv.plotting.posterior",
    "jaxinv.priors.denoiser",
    "jaxinv.priors.density",
    "jaxinv.priors.distributions",
    "jaxinv.priors.heavy_tailed",
    "jaxinv.priors.mixture",
    "jaxinv.priors.model",
    "jaxinv.priors.sparsity",
    "jaxinv.priors.state_space",
    "jaxinv.responses.base",
    "jaxinv.responses.beam",
    "jaxinv.responses.binning",
    "jaxinv.responses.convolution",
    "jaxinv.responses.fan_beam",
    "jaxinv.responses.fourier",
    "jaxinv.responses.interpolation",
    "jaxinv.responses.line_of_sight",
    "jaxinv.responses.matrices",
    "jaxinv.responses.radon",
    "jaxinv.responses.wavelet",
    "jaxinv.solvers.settings",
    "jaxinv.spaces.grid",
    "jaxinv.spaces.points",
    "jaxinv.spaces.sphere",
    "jaxinv.spectra.angular",
    "jaxinv.spectra.base",
    "jaxinv.spectra.covariance",
    "jaxinv.spectra.flexible",
    "jaxinv.spectra.functions",
    "jaxinv.spectra.matern",
    "jaxinv.spectra.periodic",
    "jaxinv.transforms.hartley",
]

from jaxinv.core.faults import InferenceError
from jaxinv.core.info import Info
from jaxinv.core.status import Status
from jaxinv.diagnostics.calibration import Calibration, calibrate
from jaxinv.diagnostics.chi_squared import ChiSquared, Residuals
from jaxinv.diagnostics.cross_validation import cross_validate
from jaxinv.diagnostics.residuals import residuals
from jaxinv.diagnostics.scores import Validation
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.fields.joint import join_priors
from jaxinv.fields.product_field import ProductField
from jaxinv.inference.evidence.fit import Fit, FitState, fit, fit_result, fit_start, fit_step
from jaxinv.inference.evidence.log_evidence import log_evidence
from jaxinv.inference.kalman.estimators import (
    Forecast,
    Trajectory,
    kalman_filter,
    kalman_forecast,
    kalman_smoother,
    kalman_start,
    kalman_step,
)
from jaxinv.inference.kalman.system import KalmanState
from jaxinv.inference.least_squares.estimator import LeastSquaresEstimate, least_squares
from jaxinv.inference.least_squares.ridge import RidgeEstimate, ridge
from jaxinv.inference.lmmse.from_model import LinearEstimate, lmmse
from jaxinv.inference.lmmse.from_moments import Regression, lmmse_from_moments, lmmse_from_samples
from jaxinv.inference.log_density import LogDensity, log_density
from jaxinv.inference.mode.estimator import ModeEstimate, estimate_map
from jaxinv.inference.posterior import EmpiricalPosterior, GaussianPosterior, Posterior
from jaxinv.inference.prediction import Prediction
from jaxinv.inference.sampling.estimator import sample_posterior
from jaxinv.inference.summary import Summary
from jaxinv.inference.tweedie.estimators import score, tweedie, tweedie_cov
from jaxinv.inference.variational.elbo import estimate_elbo
from jaxinv.inference.variational.laplace import laplace
from jaxinv.inference.variational.optimize_kl import Variational, optimize_kl
from jaxinv.inference.variational.sample_posterior import SamplePosterior
from jaxinv.inference.variational.state import VariationalState
from jaxinv.inference.wiener import wiener_filter
from jaxinv.io.checkpoint import Run, run
from jaxinv.io.files import load, save
from jaxinv.io.labelled_arrays import from_xarray, to_xarray
from jaxinv.io.missing import NotSaved
from jaxinv.likelihoods.base import Likelihood
from jaxinv.likelihoods.bernoulli import Bernoulli
from jaxinv.likelihoods.categorical import Categorical
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.likelihoods.poisson import Poisson
from jaxinv.likelihoods.student_t import StudentT
from jaxinv.plotting.diagnostics import plot_convergence, plot_residuals, plot_spectrum
from jaxinv.plotting.posterior import plot
from jaxinv.priors.denoiser import DenoiserPrior
from jaxinv.priors.density import Density
from jaxinv.priors.distributions import LogNormal, Normal, Uniform
from jaxinv.priors.heavy_tailed import InverseGamma, Laplace
from jaxinv.priors.mixture import Mixture
from jaxinv.priors.model import Model
from jaxinv.priors.sparsity import SparsityPrior, TotalVariation
from jaxinv.priors.state_space import StateSpace
from jaxinv.responses.base import Response, chain
from jaxinv.responses.beam import Beam
from jaxinv.responses.binning import Bin
from jaxinv.responses.convolution import Convolution
from jaxinv.responses.fan_beam import FanBeam
from jaxinv.responses.fourier import Fourier
from jaxinv.responses.interpolation import Interpolate
from jaxinv.responses.line_of_sight import LineOfSight
from jaxinv.responses.matrices import Diagonal, Matrix
from jaxinv.responses.radon import Radon
from jaxinv.responses.wavelet import Wavelet
from jaxinv.solvers.settings import CG
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.points import PointSet
from jaxinv.spaces.sphere import HealpixGrid, LatLonGrid
from jaxinv.spectra.angular import AngularPowerSpectrum
from jaxinv.spectra.base import Spectrum
from jaxinv.spectra.covariance import Covariance
from jaxinv.spectra.flexible import Flexible
from jaxinv.spectra.functions import Amplitude, PowerSpectrum
from jaxinv.spectra.matern import Matern
from jaxinv.spectra.periodic import Periodic
from jaxinv.transforms.hartley import hartley

__all__ = [
    "CG",
    "Amplitude",
    "AngularPowerSpectrum",
    "Beam",
    "Bernoulli",
    "Bin",
    "Calibration",
    "Categorical",
    "ChiSquared",
    "Convolution",
    "CorrelatedField",
    "Covariance",
    "DenoiserPrior",
    "Density",
    "Diagonal",
    "EmpiricalPosterior",
    "FanBeam",
    "Fit",
    "FitState",
    "Flexible",
    "Forecast",
    "Fourier",
    "Gaussian",
    "GaussianPosterior",
    "Grid",
    "HealpixGrid",
    "InferenceError",
    "Info",
    "Interpolate",
    "InverseGamma",
    "KalmanState",
    "Laplace",
    "LatLonGrid",
    "LeastSquaresEstimate",
    "Likelihood",
    "LineOfSight",
    "LinearEstimate",
    "LogDensity",
    "LogNormal",
    "Matern",
    "Matrix",
    "Mixture",
    "ModeEstimate",
    "Model",
    "Normal",
    "NotSaved",
    "Periodic",
    "PointSet",
    "Poisson",
    "Posterior",
    "PowerSpectrum",
    "Prediction",
    "ProductField",
    "Radon",
    "Regression",
    "Residuals",
    "Response",
    "RidgeEstimate",
    "Run",
    "SamplePosterior",
    "SparsityPrior",
    "Spectrum",
    "StateSpace",
    "Status",
    "StudentT",
    "Summary",
    "TotalVariation",
    "Trajectory",
    "Uniform",
    "Validation",
    "Variational",
    "VariationalState",
    "Wavelet",
    "calibrate",
    "chain",
    "cross_validate",
    "estimate_elbo",
    "estimate_map",
    "fit",
    "fit_result",
    "fit_start",
    "fit_step",
    "from_xarray",
    "hartley",
    "join_priors",
    "kalman_filter",
    "kalman_forecast",
    "kalman_smoother",
    "kalman_start",
    "kalman_step",
    "laplace",
    "least_squares",
    "lmmse",
    "lmmse_from_moments",
    "lmmse_from_samples",
    "load",
    "log_density",
    "log_evidence",
    "optimize_kl",
    "plot",
    "plot_convergence",
    "plot_residuals",
    "plot_spectrum",
    "residuals",
    "ridge",
    "run",
    "sample_posterior",
    "save",
    "score",
    "to_xarray",
    "tweedie",
    "tweedie_cov",
    "wiener_filter",
]
