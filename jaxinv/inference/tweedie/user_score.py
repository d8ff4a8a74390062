"""Tweedie's formulas for a user-defined log marginal or score."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import PyTree, count_reals, flatten, get_shapes, infer_shapes, make_zeros, unflatten
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.inference.least_squares.estimator import least_squares
from jaxinv.inference.tweedie.marginal import Marginal, as_score
from jaxinv.likelihoods.base import Sensors, get_sensor_arrays, replace_sensor_arrays
from jaxinv.likelihoods.noise import Noise
from jaxinv.linalg.complex_matrices import as_complex
from jaxinv.linalg.dense import build_matrix, map_basis
from jaxinv.priors.conditioning import check_result_size
from jaxinv.problem.flat_prior import as_domain
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import build_adjoint, linearise
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import ClosedFunction, convert_closure
from jaxinv.tracing.linearity import Linearity, classify_linearity

type Data = tuple[Array, ...]

NON_FINITE_SCORE_FAULT = Fault(
    Status.not_finite,
    "The score is NaN or infinite at measured data. Make `score` or `log_marginal` finite "
    "there. Unmeasured data are passed as NaN, and the function must leave them out.",
)
RANK_DEFICIENT_FAULT = Fault(
    Status.rank_deficient,
    'With log_marginal= or score=, space="signal" needs a linear response of full column '
    "rank, but least squares found it rank-deficient or did not converge. Use "
    'space="data", or pass a prior.',
)


class UserScoreMarginal(Marginal):
    """A marginal given by its score: `E[R s | d] = d + N score`, and `E[s | d]` by least squares."""

    likelihood: Sensors
    function: ClosedFunction
    """The score, as a function of a tuple with the data of each sensor."""
    zero_signal: PyTree | None
    """The zero signal, if its shape is known."""
    settings: Settings

    def compute_score(self) -> tuple[Data, Faults]:
        score = self._evaluate_score(get_sensor_arrays(self.likelihood))
        faults = [s.likelihood.faults(g) for s, g in zip(self.likelihood.parts, score, strict=True)]
        faults.append(
            find_function_faults(
                self.function, self._fill_unmeasured(get_sensor_arrays(self.likelihood), 0), self._call_masked
            )
        )
        return score, merge_faults(*faults, {NON_FINITE_SCORE_FAULT: ~jnp.isfinite(flatten(score)).all()})

    def compute_mean(self, space: str) -> tuple[PyTree, Faults]:
        score, faults = self.compute_score()
        shift = self._apply_noise_cov(score)
        if space == "signal":
            signal, solver_faults = self._solve_for_signal(
                jax.tree.map(jnp.add, get_sensor_arrays(self.likelihood), shift)
            )
            return signal, merge_faults(faults, solver_faults)
        # The innovation for a zero prediction is the data minus the mean of the noise.
        return self._fill_unmeasured(
            tuple(d + x for (_, d), x in zip(self._get_noise_terms(), shift, strict=True))
        ), faults

    def compute_cov(self, space: str, diagonal: bool) -> tuple[PyTree, Faults]:
        data, (shapes, faults) = get_sensor_arrays(self.likelihood), self.compute_mean(space)
        hessian, size = linearise(self._evaluate_score, data)[1], count_reals(shapes)

        def apply_data_cov(y: Data) -> Data:
            """Return `(N + N ∇² log p N) y`."""
            y = self._apply_noise_cov(y)
            return jax.tree.map(jnp.add, y, self._apply_noise_cov(hessian(y)))

        is_data_space = space == "data" or not self.likelihood.parts[0].response.steps
        if diagonal and is_data_space and _is_pointwise(apply_data_cov, data):
            variance = self._fill_unmeasured(apply_data_cov((jnp.ones_like(data[0]),)))
            return variance if space == "data" else variance[0], faults
        project = linearise(lambda d: self._solve_for_signal(d)[0] if space == "signal" else d, data)[1]
        project_adjoint = build_adjoint(lambda x: flatten(project(unflatten(data, x))), flatten(data))

        def apply_cov(v: Float[Array, " size"]) -> Float[Array, " size"]:
            return flatten(project(apply_data_cov(unflatten(data, project_adjoint(v)))))

        if not diagonal:
            check_result_size("The covariance", "Pass diagonal=True.", (size, size))
            cov = as_complex(build_matrix(apply_cov, size), shapes, shapes)
            is_unmeasured = jnp.concatenate([jnp.isnan(x).ravel() for x in jax.tree.leaves(shapes)])
            return jnp.where(
                is_unmeasured | is_unmeasured[:, None], jnp.nan, (cov + cov.conj().T) / 2
            ), faults
        parts = unflatten(shapes, map_basis(lambda v: jnp.sum(v * apply_cov(v)), size, count_reals(data)))
        variance = jax.tree.map(lambda x: (x.real + x.imag) / 2**0.5 if jnp.iscomplexobj(x) else x, parts)
        return variance if space == "signal" else self._fill_unmeasured(variance), faults

    def _get_noise_terms(self) -> list[tuple[Noise, Array]]:
        pairs = zip(self.likelihood.parts, get_sensor_arrays(self.likelihood), strict=True)
        return [sensor.likelihood.approximate_gaussian(jnp.zeros_like(data)) for sensor, data in pairs]

    def _fill_unmeasured(self, data: Data, fill: float = jnp.nan) -> Data:
        return tuple(
            jnp.where(noise.measured, y, fill)
            for (noise, _), y in zip(self._get_noise_terms(), data, strict=True)
        )

    def _evaluate_score(self, data: Data) -> Data:
        return self._call_masked(self.function, data)

    def _call_masked(self, function: ClosedFunction, data: Data) -> Data:
        return self._fill_unmeasured(function(self._fill_unmeasured(data)), 0)

    def _apply_noise_cov(self, data: Data) -> Data:
        def apply_sensor_cov(noise: Noise, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
            white = make_zeros(infer_shapes(noise.whiten, y))
            colour = linearise(noise.colour, white)[1]
            return colour(build_adjoint(colour, white)(y))

        pairs = zip(self._get_noise_terms(), self._fill_unmeasured(data, 0), strict=True)
        return self._fill_unmeasured(tuple(apply_sensor_cov(noise, y) for (noise, _), y in pairs), 0)

    def _solve_for_signal(self, data: Data) -> tuple[PyTree, Faults]:
        if self.zero_signal is None:
            raise TypeError(
                'space="signal" needs the shape of the signal, but `domain` is None. Pass domain=, or '
                'use space="data".'
            )
        likelihood = replace_sensor_arrays(self.likelihood, self._fill_unmeasured(data))
        estimate = least_squares(
            likelihood, get_shapes(self.zero_signal), **self.settings.get_options(), throw=False
        )
        return estimate.mean, {RANK_DEFICIENT_FAULT: ~estimate.info.converged}


def convert_score_problem(
    likelihood: Sensors, score: Callable[[Any], Any], domain: Any
) -> tuple[Sensors, ClosedFunction, PyTree]:
    """Return the `likelihood`, `function` and `zero_signal` of a `UserScoreMarginal`.

    `score` maps an array to an array, or for several sensors a tuple to a tuple.
    """
    data = get_shapes(get_sensor_arrays(likelihood))
    function = convert_closure(lambda d: tuple(score(d)) if len(d) > 1 else (score(d[0]),), data)
    actual, expected = ([x.shape for x in tree] for tree in (infer_shapes(function, data), data))
    if actual != expected:
        raise ValueError(f"`score` must return the shapes {expected} of the data, got {actual}.")
    if domain is None and len(data) == 1 and not likelihood.parts[0].response.steps:
        domain = data[0]
    if domain is not None:
        return likelihood.convert_closures(as_domain(domain)), function, make_zeros(as_domain(domain))
    sensors = [
        s.likelihood.convert_closures(d).sensors[0] for s, d in zip(likelihood.parts, data, strict=True)
    ]
    return Sensors(tuple(sensors)), function, None


def build_score(log_marginal: Callable[[Any], Array]) -> Callable[[Any], PyTree]:
    """Return the gradient of `log_marginal`, whose output is summed if it has a term for each datum."""
    return lambda data: as_score(jax.grad(lambda d: jnp.sum(log_marginal(d)))(data))


def _is_pointwise(function: Callable[[Data], Data], data: Data) -> bool:
    """Return whether the data are one real array and each output depends only on the input at its index."""
    return (
        len(data) == 1
        and not jnp.iscomplexobj(data[0])
        and classify_linearity(function, data) <= Linearity.POINTWISE
    )
