"""The linear minimum mean squared error estimator, as the Wiener filter of the prior's moments."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from jaxinv.core.arrays import PyTree, count_reals, flatten, matmul, unflatten
from jaxinv.core.compilation import jit, match_precision
from jaxinv.core.faults import propagate_failure
from jaxinv.core.info import Info
from jaxinv.inference.posterior import Posterior
from jaxinv.inference.wiener import wiener_filter
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.linalg.complex_matrices import as_complex
from jaxinv.linalg.dense import DenseFactor, build_matrix
from jaxinv.priors.conditioning import apply_gain, check_result_size
from jaxinv.priors.mixture import Mixture
from jaxinv.priors.model import Model, infer_signal_shapes
from jaxinv.priors.moments import match_moments
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem, align_prior
from jaxinv.solvers.settings import Method


class LinearEstimate(eqx.Module):
    """The estimate `mean = E[s] + gain (d - E[d])` and its error. All but `mean` is computed on access.

    Attributes:
        mean: The estimate, with the signal's shape.
        posterior: The posterior of the Gaussian model with the same first and second moments.
    """

    mean: PyTree
    posterior: Posterior

    @property
    def info(self) -> Info:
        """The status and convergence of the solve, as for `wiener_filter`."""
        return self.posterior.info

    @property
    def std(self) -> PyTree:
        """The root mean squared error of each element, with the signal's shape. It has no size limit."""
        return self.posterior.std

    def apply_cov(self, v: PyTree) -> PyTree:
        """Compute `cov @ v` without forming `cov`.

        Args:
            v: An array or pytree with the signal's shape.

        Returns:
            The product, with the signal's shape.

        Raises:
            InferenceError: If the solve fails, unless `lmmse` had `throw=False`.
        """
        return self.posterior.apply_cov(v)

    @property
    def cov(self) -> Inexact[Array, "signal signal"]:
        """The error covariance `C_ss - gain C_ds` over the flattened signal, formed as a sum of squares.

        Raises:
            ValueError: If the matrix is too large.
        """
        return self._compute(_compute_cov)

    @property
    def gain(self) -> Inexact[Array, "signal data"]:
        """The matrix `C_sd C_dd^-1` of shape `(signal, data)`, with zero columns for unmeasured data.

        Raises:
            ValueError: If the matrix is too large.
        """
        return self._compute(_compute_gain, False)

    @property
    def conjugate_gain(self) -> Inexact[Array, "signal data"]:
        """The gain of `conj(d - E[d])`: zero unless complex data measure a real or improper signal."""
        return self._compute(_compute_gain, True)

    def _compute(self, function: Callable[..., Array], *arguments: bool) -> Array:
        with match_precision(error := self.posterior.convergence.error):
            return propagate_failure(function(self.posterior.problem, *arguments), error)


def lmmse(
    prior: Model | dict[str, Model],
    likelihood: Likelihood,
    *,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> LinearEstimate:
    """Compute the best linear estimate `E[s] + C_sd C_dd^-1 (d - E[d])` of `s` from `d = R s + n`.

    It depends only on the mean and the covariance of the prior.

    Args:
        prior: A linear model, `Mixture`, `LogNormal`, `Uniform` or `Density`, or a linear `map` or a dict
            of those.
        likelihood: A Gaussian likelihood with linear responses.
        tol: The tolerance of the solve, in standard deviations of the error; 0.01 by default.
        method: The name of a solver, or a `CG`, as for `wiener_filter`; `"auto"` by default.
        max_steps: The limit on CG steps, as for `wiener_filter`.
        throw: If false, a failure raises no error and its cause is in `.info.status`. True by default.

    Returns:
        A `LinearEstimate`.

    Raises:
        ValueError: If the shapes of `prior` and `likelihood` do not match.
        InferenceError: If `throw` is true and a value is invalid, the model is nonlinear or the solve
            fails.
    """
    model = _match_moments(prepare_prior(prior, likelihood))
    posterior = wiener_filter(model, likelihood, tol=tol, method=method, max_steps=max_steps, throw=throw)
    return LinearEstimate(posterior.mean, posterior)


def prepare_prior(prior: Model | dict[str, Model], likelihood: Likelihood) -> Model:
    """Broadcast an independent mixture of scalars to the data's shape, align labels and convert closures."""
    shape = as_sensors(likelihood).parts[0].likelihood.data_shape
    return align_prior(
        prior.broadcast_to(shape) if isinstance(prior, Mixture) else prior, likelihood
    ).convert_closures()


@jit
def _match_moments(prior: Model) -> Model:
    return match_moments(prior)


@jit
def _compute_cov(problem: Problem) -> Inexact[Array, "signal signal"]:
    system, signal = LinearSystem.from_problem(problem), infer_signal_shapes(problem.prior)
    size = count_reals(signal)
    latent_size = system.latent.size
    apply_signal_jacobian = system.linearise_signal()
    remedy = "Use its diagonal, or .apply_cov(v) of lmmse or wiener_filter: they form no matrix."
    check_result_size(
        "The covariance", remedy, (size, size), (size, latent_size), (system.data_size, latent_size)
    )
    root = DenseFactor(build_matrix(system.apply_jacobian, latent_size)).multiply_by_root(
        build_matrix(lambda x: flatten(apply_signal_jacobian(x)), latent_size)
    )
    return as_complex(matmul(root, root.T), signal, signal)


@jit(static_argnums=1)
def _compute_gain(problem: Problem, conjugate: bool) -> Inexact[Array, "signal data"]:
    system, signal = LinearSystem.from_problem(problem), infer_signal_shapes(problem.prior)
    data, apply_signal_jacobian = [term.innovation for term in system.terms], system.linearise_signal()
    remedy = "To apply the gain with no matrix, call lmmse on the new data and take its .mean."
    sizes = (count_reals(signal), count_reals(data)), (system.latent.size, system.data_size)
    check_result_size("The gain", remedy, *sizes)
    factor = DenseFactor(build_matrix(system.apply_jacobian, system.latent.size))

    def estimate_signal(x: Array) -> Array:
        innovations = unflatten(data, x)
        if conjugate:
            innovations = [y.conj() * jnp.iscomplexobj(y) for y in innovations]
        whitened = system.whiten_data(innovations)
        return flatten(apply_signal_jacobian(apply_gain(factor, whitened)))

    return as_complex(build_matrix(estimate_signal, count_reals(data)), signal, data)
