"""Tweedie's formula: the posterior mean and covariance from the derivatives of the marginal `p(d)`."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, has_fault, raise_on_fault
from jaxinv.inference.lmmse.from_model import prepare_prior
from jaxinv.inference.tweedie.marginal import Marginal
from jaxinv.inference.tweedie.sampled import estimate_signal_mean
from jaxinv.inference.tweedie.selection import select_marginal
from jaxinv.inference.tweedie.user_score import UserScoreMarginal, build_score, convert_score_problem
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.priors.model import Model
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.problem.flat_prior import as_domain
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import Method, Settings

type OptionalPrior = Model | dict[str, Model] | None
type OptionalFunction = Callable[[Any], Any] | None


def score(
    prior: OptionalPrior = None,
    likelihood: Likelihood | None = None,
    *,
    log_marginal: OptionalFunction = None,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> PyTree:
    """Compute the score `∇ log p(d)` of the data by automatic differentiation of their marginal density.

    For complex data it is `(∂/∂Re + i ∂/∂Im) log p(d) / 2`.

    Args:
        prior, likelihood, log_marginal, tol, method, max_steps, throw: As for `tweedie`.

    Returns:
        An array with the data's shape, which is zero at unmeasured data. Several sensors give a tuple.

    Raises:
        TypeError: Unless exactly one of `prior` and `log_marginal` is given.
        ValueError: If `likelihood` is not Gaussian.
        InferenceError: If `throw` is true and a value is invalid or a solve fails.
    """
    settings = functools.partial(Settings, tol, max_steps, method, throw)
    return _unwrap_single_sensor(
        _run_query(prior, likelihood, log_marginal, None, None, settings, "compute_score"), "data"
    )


def tweedie(
    prior: OptionalPrior | SignalPrior = None,
    likelihood: Likelihood | None = None,
    space: str = "signal",
    *,
    log_marginal: OptionalFunction = None,
    score: OptionalFunction = None,
    domain: Any = None,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> PyTree:
    """Compute the posterior mean by Tweedie's formula, `E[R s | d] = d + N ∇ log p(d)`.

    The posterior mean minimises the mean squared error. Pass exactly one of `prior`, `log_marginal` and
    `score`.

    Args:
        prior: A linear model, `Mixture`, `Density`, `LogNormal` or `Uniform`, or a linear `map` of one. For a
            `SparsityPrior` or a `DenoiserPrior` it is the mean of samples with a fixed key, to a Monte Carlo
            error of at most 0.09 σ, unless the denoiser itself gives it.
        likelihood: A Gaussian likelihood with linear responses `R` and noise covariance `N`.
        space: `"signal"`, the default, for `E[s | d]`, or `"data"` for `E[R s | d]`.
        log_marginal: `log p(d)` up to a constant, as a JAX function of the data.
        score: `∇ log p(d)` as a JAX function of the data, such as a trained network.
        domain: With `log_marginal` or `score`, the signal's shape, as for `least_squares`.
            `space="signal"` then needs a response of full column rank. Without a response it defaults to
            the data's shape.
        tol: The tolerance of any linear solve, in posterior standard deviations; 0.01 by default.
        method: The name of a solver, or a `CG`, as for `wiener_filter`; `"auto"` by default.
        max_steps: The limit on CG steps, as for `wiener_filter`.
        throw: If false, a failure gives NaN instead of an error. True by default.

    Returns:
        The mean with the signal's shape, or with the data's shape: a tuple if there are several sensors.

    Raises:
        TypeError: Unless exactly one of `prior`, `log_marginal` and `score` is given, or if `domain` is
            missing.
        ValueError: If `space` is invalid or `likelihood` is not Gaussian.
        InferenceError: If `throw` is true and a value is invalid or a solve fails.
    """
    if isinstance(prior, SignalPrior):
        _check_query(prior, log_marginal, score, ("compute_mean", space))
        sensors = as_sensors(cast("Likelihood", likelihood))
        return _unwrap_single_sensor(estimate_signal_mean(prior, sensors, space, max_steps, throw), space)
    settings = functools.partial(Settings, tol, max_steps, method, throw)
    return _unwrap_single_sensor(
        _run_query(prior, likelihood, log_marginal, score, domain, settings, "compute_mean", space), space
    )


def tweedie_cov(
    prior: OptionalPrior = None,
    likelihood: Likelihood | None = None,
    space: str = "signal",
    *,
    diagonal: bool = False,
    log_marginal: OptionalFunction = None,
    score: OptionalFunction = None,
    domain: Any = None,
    tol: float = 0.01,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> PyTree:
    """Compute the posterior covariance by Tweedie's formula, `Cov[R s | d] = N + N ∇² log p(d) N`.

    Args:
        prior, likelihood, space, log_marginal, score, domain, tol, method, max_steps, throw: As for
            `tweedie`.
        diagonal: If true, compute only the variances. False by default.

    Returns:
        A matrix of shape `(size, size)` over the flattened result of `tweedie`, or variances with its
            shape.

    Raises:
        TypeError, InferenceError: As for `tweedie`.
        ValueError: As for `tweedie`, or if the matrix is too large.
    """
    settings = functools.partial(Settings, tol, max_steps, method, throw)
    result = _run_query(
        prior, likelihood, log_marginal, score, domain, settings, "compute_cov", space, diagonal
    )
    return _unwrap_single_sensor(result, space) if diagonal else result


def _check_query(
    prior: Any, log_marginal: OptionalFunction, score: OptionalFunction, query: tuple[Any, ...]
) -> None:
    if sum(source is not None for source in (prior, log_marginal, score)) != 1:
        raise TypeError("Pass exactly one of `prior`, log_marginal= and score=.")
    if query[1:2] not in ((), ("signal",), ("data",)):
        raise ValueError(f'space must be "signal" or "data", not {query[1]!r}.')


def _run_query(
    prior: OptionalPrior,
    likelihood: Likelihood | None,
    log_marginal: OptionalFunction,
    score: OptionalFunction,
    domain: Any,
    make_settings: Callable[..., Settings],
    *query: Any,
) -> PyTree:
    _check_query(prior, log_marginal, score, query)
    sensors = as_sensors(cast("Likelihood", likelihood))  # it rejects None
    if not sensors.is_gaussian:
        raise ValueError(
            "Tweedie's formula needs Gaussian noise, but `likelihood` is not Gaussian. Use optimize_kl."
        )
    if prior is not None:
        problem = Problem.build(prepare_prior(prior, sensors), sensors)
        settings = make_settings(lambda: problem.prior.domain)
        build_marginal = Partial(select_marginal, problem, settings)
    else:
        function: Any = score if log_marginal is None else build_score(log_marginal)
        settings = make_settings(None if domain is None else lambda: as_domain(domain))
        build_marginal = Partial(
            UserScoreMarginal, *convert_score_problem(sensors, function, domain), settings
        )
    value, faults = _evaluate_query(build_marginal, query)
    if settings.throw:
        return raise_on_fault(value, faults)
    return jax.tree.map(lambda x: jnp.where(has_fault(faults), jnp.nan, x), value)


@jit(static_argnums=1)
def _evaluate_query(build_marginal: Callable[[], Marginal], query: tuple[Any, ...]) -> tuple[PyTree, Faults]:
    """Call the method of the marginal that `query[0]` names, with the arguments `query[1:]`."""
    return getattr(build_marginal(), query[0])(*query[1:])


def _unwrap_single_sensor(result: tuple[Array, ...], space: str) -> PyTree:
    return result[0] if space == "data" and len(result) == 1 else result
