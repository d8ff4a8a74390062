"""The interface of a posterior, and the Gaussian posterior."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, contract_axis, get_shape_tuples, is_eager, is_traced, matmul, norm
from jaxinv.core.compilation import match_precision
from jaxinv.core.containers.labels import Labels, strip_labels
from jaxinv.core.faults import Faults, compute_checked, merge_faults
from jaxinv.core.info import Info
from jaxinv.core.memory import check_memory
from jaxinv.core.modules import ValueCache
from jaxinv.core.random import Seed, make_key
from jaxinv.inference.mapping import is_map_nonlinear, map_values
from jaxinv.inference.posterior_prior import PosteriorPrior
from jaxinv.inference.prediction import PredictedField, Prediction
from jaxinv.inference.summary import Summary, apply_covariance, compute_summary
from jaxinv.priors.model import Model
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain, chain, convert_signal
from jaxinv.solvers.base import VarianceEstimate
from jaxinv.solvers.settings import Settings
from jaxinv.solvers.stages import compute_posterior_variance
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.linearity import Linearity, classify_linearity


class StoredValues(NamedTuple):
    """What a loaded result has from its file, in place of computing it from the model."""

    std: PyTree
    std_error: Array | None = None
    log_evidence: Array | None = None
    signature: tuple[Array, ...] = ()
    """Values of the model's functions, if the file could not hold them: see `io.signature`."""


class Posterior(eqx.Module):
    """The signal with its uncertainty: the interface of `GaussianPosterior` and `SamplePosterior`.

    What needs further solves is computed on first use. A posterior that `jax.vmap` or `lax.scan` has stacked
    works like a single one, with leading axes.

    Attributes:
        mean: The posterior mean, with the signal's shape.
        latent: The latents at the posterior's centre, with the shapes of the prior's `domain`. It may serve
            as a later `position`.
        samples: Signals with a leading axis of length `n_samples`. Samples `2i` and `2i + 1` are antithetic,
            except after `sample_posterior`.
        parameters: For each parameter that was given as a distribution, its `n_samples` values, by attribute
            path. It is empty if there are none. After `laplace` with no samples, each is one value.
    """

    mean: PyTree
    latent: PyTree
    samples: PyTree
    convergence: Info
    problem: Problem
    settings: Settings
    seed: Seed | None
    labels: Labels | None = None
    parameters: dict[str, Array] = eqx.field(default_factory=dict)
    parameter_centres: dict[str, Array] = eqx.field(default_factory=dict)
    stored: StoredValues | None = None
    cache: ValueCache = eqx.field(default_factory=ValueCache)

    @abc.abstractmethod
    def _estimate_variance(self, draw_count: int | None) -> VarianceEstimate:
        """Return the signal's variance for one member of a batch."""

    def _apply_covariance(self, v: PyTree) -> tuple[PyTree, Faults]:
        return apply_covariance(self.problem, self.settings, v)

    def _compute_summary(self, response: Chain) -> tuple[Summary, Faults]:
        return compute_summary(self.problem, self.settings, response, self.mean)

    @property
    def info(self) -> Info:
        """How the estimator ended. Reading its `std_error` computes `.std`."""
        return dataclasses.replace(self.convergence, std_error_source=_StdError(self))

    @property
    def std(self) -> PyTree:
        """`sqrt(diag(D))` with the signal's shape, to a relative rms error of `.info.std_error`."""
        return self.error_bars()[0]

    def error_bars(self, n_draws: int | None = None) -> tuple[PyTree, Float[Array, "*batch"]]:
        """Compute `sqrt(diag(D))` for the posterior covariance `D`.

        Args:
            n_draws: The number of solves behind a stochastic estimate. By default solves are added until
                the error is below 3% rms and 12% at worst. Exact solvers ignore it.

        Returns:
            The standard deviations, with the signal's shape, and their relative rms error.

        Raises:
            ValueError: If `n_draws` is below 2.
            InferenceError: If a solve fails, unless the estimator had `throw=False`.
        """
        if n_draws is None and self.stored is not None:
            return self.stored.std, self.stored.std_error  # pyright: ignore
        if n_draws is not None and n_draws < 2:
            raise ValueError(f"n_draws must be at least 2, not {n_draws}.")
        check_memory(f"n_draws={n_draws}", 8 * (n_draws or 0), "Use fewer draws.")
        compute = functools.partial(_compute_error_bars, draw_count=n_draws)
        return self.cache.get_or_compute(n_draws, lambda: self._compute(compute))

    def apply_cov(self, v: PyTree) -> PyTree:
        """Compute `D v` for the posterior covariance `D` of the signal, by one solve.

        Args:
            v: An array or pytree with the signal's shape.

        Returns:
            `D v`, with the signal's shape.

        Raises:
            ValueError: If `v` has another shape.
            InferenceError: If the solve fails, unless the estimator had `throw=False`.
        """
        with match_precision(self.convergence.error):
            v, shapes = convert_signal(v, "v", self.labels), self._infer_shapes()
        actual, expected = map(get_shape_tuples, (v, shapes))
        if actual != expected:
            raise ValueError(f"apply_cov takes a signal of shape {expected}, not {actual}.")
        return self._compute(lambda p: p._apply_covariance(v))

    def summary(self, function: Callable[[PyTree], Array]) -> Summary:
        """Compute the mean `F m` and the covariance `F D F^H` of a linear function `F` of the signal.

        Args:
            function: A linear JAX function from the signal to an array. Each of its values takes one solve.

        Returns:
            A `Summary`, accurate to `tol`.

        Raises:
            ValueError: If `function` has more than 20,000 values.
            InferenceError: If `function` is not linear or a solve fails, unless the estimator had
                `throw=False`.
        """
        with match_precision(self.convergence.error):
            response = strip_labels(chain(function).convert_closures(self._infer_shapes()))
        return self._compute(lambda p: p._compute_summary(response))

    def map(self, function: Callable[[PyTree], PyTree]) -> "Posterior":
        """Return the posterior of `function(s)`.

        For an affine `function`, `.mean` is `function(mean)`, and `.std` is as accurate and takes as long as
        the signal's own, however many values there are. For any other, both are those of the mapped samples.

        Args:
            function: A JAX function from the signal to an array or a pytree of arrays.

        Returns:
            A posterior whose `mean`, `std` and `samples` have the shapes of the function's result.

        Raises:
            InferenceError: If `function` is not affine and there are no samples, or indexes out of range.
        """
        with match_precision(self.convergence.error):
            shapes = self._infer_shapes()
            response = strip_labels(chain(function).convert_closures(shapes))
            has_samples = jax.tree.leaves(self.samples)[0].shape[self.convergence.error.ndim] > 0
            is_affine = self._preserves_linearity(response, shapes) if has_samples else True
        mean, samples = self._compute(lambda p: map_values(p.problem, p.mean, p.samples, response, is_affine))
        batch_shape = self.convergence.error.shape
        if batch_shape:  # every array of a batch has its leading axes
            response = jax.tree.map(lambda x: jnp.broadcast_to(x, batch_shape + jnp.shape(x)), response)
        problem = dataclasses.replace(self.problem, readout=chain(self.problem.readout or chain(), response))
        mapped = dataclasses.replace(
            self, mean=mean, samples=samples, problem=problem, labels=None, stored=None, cache=ValueCache()
        )
        if is_affine:
            return mapped
        return EmpiricalPosterior(
            **{field.name: getattr(mapped, field.name) for field in dataclasses.fields(Posterior)}
        )

    def predict(self, points: Any, *, part: str | None = None) -> Prediction:
        """Compute the mean and σ of a field prior's continuous process at new points, without the noise.

        On a grid this includes the variance between the pixels. Learnt parameters are held at their centre.

        Args:
            points: Of shape `(m, d)`, or `(m,)` on a line, in the space's coordinates, or a tuple of `d`
                vectors. On a globe they are the latitude and the longitude in degrees, and any time. For a
                `ProductField`, a tuple with such points for each factor, or None for its own locations; the
                result is for all their combinations.
            part: The key of the field, if the prior is a dict.

        Returns:
            A `Prediction`.

        Raises:
            ValueError: If the prior is not a field, this is the result of `map`, or a point is not finite or
                is outside a grid.
            InferenceError: If a solve fails, unless the estimator had `throw=False`.
        """
        if self.problem.readout is not None:
            raise ValueError(
                "predict got the posterior of a function of the field. Call it before map or as_prior."
            )
        return self._compute(lambda p: _predict_field(p, points, part))

    def _preserves_linearity(self, response: Chain, shapes: PyTree) -> bool:
        """Return whether `response` is proven affine or, for concrete values, passes a numerical test."""
        if classify_linearity(response, shapes) <= Linearity.AFFINE:
            return True
        return (
            is_eager((self, response))
            and not self._compute(lambda p: is_map_nonlinear(p.problem, p.mean, response)).any()
        )

    def _infer_shapes(self) -> PyTree:
        """Return the signal's shapes, without any batch axes."""
        batch_rank = self.convergence.error.ndim
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[batch_rank:], x.dtype), self.mean)

    def __repr__(self) -> str:
        name, shapes, info = type(self).__name__, get_shape_tuples(self.mean), self.convergence
        if is_traced(info):
            return f"{name}(shape={shapes})"
        if info.converged.ndim:
            return f"{name}(shape={shapes}, {info.converged.sum()} of {info.converged.size} converged)"
        outcome = f"converged to {info.error:.1g} σ" if info.converged else "FAILED"
        sample_count = len(jax.tree.leaves(self.samples)[0])
        return (
            f"{name}(shape={shapes}, {sample_count} samples, {outcome} in {info.steps} steps of {info.route})"
        )

    def _compute(self, function: Callable[["Posterior"], tuple[Any, Faults]]) -> Any:
        return compute_checked(function, strip_labels(self), self.convergence.error, self.settings.throw)


class GaussianPosterior(Posterior):
    """`N(mean, D)` with `D = (S^-1 + R^H N^-1 R)^-1`: the result of `wiener_filter` and `laplace`."""

    def _estimate_variance(self, draw_count: int | None) -> VarianceEstimate:
        key = jax.random.key(0) if self.seed is None else make_key(self.seed)
        return compute_posterior_variance(self.problem, self.settings, key, draw_count)

    def as_prior(self) -> Model:
        """Return this distribution as a prior, for data that arrive later.

        Updating it with `b` gives the posterior of the first prior under `a + b`, where `a` are the data so
        far. For a linear model an update costs one solve of that joint problem, and its `.latent` has the
        shapes of the first prior's latents.

        Returns:
            A `Model` with this posterior's distribution.

        Raises:
            ValueError: If this is a batch of posteriors. Call it inside the function that `vmap` maps.
        """
        if self.convergence.error.ndim:
            raise ValueError(
                f"as_prior got a batch of shape {self.convergence.error.shape}. Call it inside jax.vmap."
            )
        return PosteriorPrior(self.problem, self.labels, self.latent, self.settings)

    def apply_readout(self, readout: Chain | None) -> "GaussianPosterior":
        """Return the posterior with the same Gaussian latents, whose signal is `readout(s)`."""
        if readout is None:
            return self
        readout = strip_labels(readout.convert_closures(self._infer_shapes()))
        mean, samples = map_values(self.problem, self.mean, self.samples, readout, True)[0]
        problem = dataclasses.replace(self.problem, readout=readout)
        return dataclasses.replace(
            self, mean=mean, samples=samples, problem=problem, labels=None, cache=ValueCache()
        )


class EmpiricalPosterior(Posterior):
    """The result of `sample_posterior`, or of a nonlinear `map`. All its moments are those of the samples."""

    def _estimate_variance(self, draw_count: int | None) -> VarianceEstimate:
        return compute_sample_variance(self)

    def _apply_covariance(self, v: PyTree) -> tuple[PyTree, Faults]:
        deviations = jax.tree.map(jnp.subtract, self.samples, self.mean)
        pairs = zip(jax.tree.leaves(deviations), jax.tree.leaves(v), strict=True)
        weights = jnp.asarray(sum(matmul(x.reshape(len(x), -1).conj(), y.ravel()) for x, y in pairs))
        return jax.tree.map(
            lambda x: contract_axis(x, weights[None], 0)[0] / len(x), deviations
        ), merge_faults()

    def _compute_summary(self, response: Chain) -> tuple[Summary, Faults]:
        values = jax.vmap(response)(self.samples)
        rows = (values - values.mean(0)).reshape(len(values), -1) / len(values) ** 0.5
        summary = Summary(
            values.mean(0), norm(rows, axis=0).reshape(values.shape[1:]), matmul(rows.T, rows.conj())
        )
        return summary, merge_faults(response.faults(), find_function_faults(response, self.mean))

    def _preserves_linearity(self, response: Chain, shapes: PyTree) -> bool:
        return False


class _StdError(eqx.Module):
    """Defers `.info.std_error`, and is a pytree so that `.info` can leave `jit`."""

    posterior: Posterior

    def __call__(self) -> Array:
        return self.posterior.error_bars()[1]


def compute_sample_variance(posterior: Posterior) -> VarianceEstimate:
    """Return the variance of the samples about the mean, with its relative error."""
    samples, count = posterior.samples, len(jax.tree.leaves(posterior.samples)[0])
    std = jax.tree.map(lambda x, mean: norm(x - mean, axis=0) / count**0.5, samples, posterior.mean)
    effective = posterior.convergence.effective_sample_size
    error = jnp.asarray(count**-0.5, float) if effective is None else (2 * effective) ** -0.5
    return VarianceEstimate(std, error, merge_faults())


def _predict_field(posterior: Posterior, points: Any, part: str | None) -> tuple[Prediction, Faults]:
    field = PredictedField.from_prior(posterior.problem.prior, part)
    offsets, faults = field.convert_points(points)
    predictions = []
    for targets in field.split_targets(offsets):
        readout, mean, samples, residual_std = field.build_readout(targets, posterior.mean, posterior.samples)
        problem = dataclasses.replace(posterior.problem, readout=readout)
        mapped = dataclasses.replace(posterior, mean=mean, samples=samples, problem=problem, stored=None)
        std, error, solver_faults = mapped._estimate_variance(None)
        predictions.append(Prediction(mean, jnp.hypot(std, residual_std), error))
        faults = merge_faults(faults, solver_faults)
    if len(predictions) == 1:
        return predictions[0], faults
    mean, std, errors = jax.tree.leaves(
        jax.tree.map(lambda *x: jnp.hstack(x)[: len(offsets[0])], *predictions)  # pyright: ignore
    )  # pyright: ignore
    return Prediction(mean, std, errors.max()), faults


def _compute_error_bars(posterior: Posterior, draw_count: int | None) -> tuple[tuple[PyTree, Array], Faults]:
    std, error, faults = posterior._estimate_variance(draw_count)
    return (std, error), faults
