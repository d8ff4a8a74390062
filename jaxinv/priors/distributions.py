"""Priors of arrays without a grid, and of hyperparameters."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arguments import convert_broadcast, convert_covariance, rearrange_model
from jaxinv.core.arrays import as_array, is_broadcastable, matmul
from jaxinv.core.containers.labels import Labels, align_array, check_order, get_labels, strip_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter, get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.linalg.psd_root import compute_psd_root
from jaxinv.priors.base import DensityPrior, ElementDensity
from jaxinv.priors.model import Model


class Distribution(Model):
    """A built-in model of one array whose leaves are all arrays."""

    def convert_closures(self) -> Model:
        return strip_labels(self)


class Normal(Distribution):
    """A Gaussian array: `s = mean + std * xi`, or `s = mean + sqrt(cov) @ xi`.

    Args:
        mean: A real or complex array with the signal's shape; a scalar takes the shape of `std`. A
            complex signal is circular, with `std**2 = E|s - mean|²`.
        std: The non-negative standard deviation, which broadcasts to `mean`.
        cov: Instead of `std`, a covariance of shape `(mean.size, mean.size)` over the flattened signal.
            It may be singular, or a `Model` of a matrix to learn it.

    Raises:
        TypeError: Unless exactly one of `std` and `cov` is given.
        ValueError: If the shape of `std` or `cov` does not match that of `mean`.
    """

    mean: Inexact[Array, "*signal"]
    std: Float[Array, "*#signal"] | None
    cov: Inexact[Array, "size size"] | None
    labels: Labels | None

    def __init__(self, mean: Any, std: Any = None, *, cov: Any = None) -> None:
        if (std is None) == (cov is None):
            raise TypeError(
                f"Normal takes exactly one of std= and cov=, got {'neither' if std is None else 'both'}."
            )
        arguments = {"Normal's mean": mean} | ({} if std is None else {"Normal's std": std})
        (self.mean, *stds), self.labels = convert_broadcast(arguments, convert_parameter)
        self.std, self.cov = stds[0] if stds else None, None
        if isinstance(cov, Model | Hyperparameter):
            self.cov = convert_parameter(cov)
        elif cov is not None:
            self.cov = convert_covariance(cov, "Normal's cov", self.labels, as_array(cov, "Normal's cov"))
            if (
                self.labels is None
                and get_parameter_struct(self.mean).ndim == 1
                and (labels := get_labels(cov, "Normal's cov"))
            ):
                self.labels = labels.select_axes(0)
        shape = get_parameter_struct(self.mean).shape
        if (
            self.std is not None
            and shape
            and not is_broadcastable(get_parameter_struct(self.std).shape, shape)
        ):
            raise ValueError(
                f"Normal's `std` has shape {get_parameter_struct(self.std).shape}, which does not "
                f"broadcast to the shape {shape} of `mean`. Reshape one of them."
            )
        size = get_parameter_struct(self.mean).size
        if self.cov is not None and get_parameter_struct(self.cov).shape != (size, size):
            raise ValueError(
                f"Normal's `cov` must have shape {(size, size)} for a `mean` of shape {shape}, got "
                f"{get_parameter_struct(self.cov).shape}. Pass the covariance of the flattened array."
            )

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        mean = get_parameter_struct(self.mean)
        if self.cov is not None:
            return jax.ShapeDtypeStruct(
                mean.shape, jnp.result_type(mean.dtype, get_parameter_struct(self.cov).dtype)
            )
        return jax.ShapeDtypeStruct(mean.shape or get_parameter_struct(self.std).shape, mean.dtype)

    def __call__(self, xi: Inexact[Array, "*signal"]) -> Inexact[Array, "*signal"]:
        xi = as_array(xi)
        if self.std is not None:
            return self.mean + self.std * xi
        assert self.cov is not None
        return self.mean + matmul(compute_psd_root(self.cov)[0], xi.ravel()).reshape(xi.shape)

    def align_labels(self, target: Labels | None) -> Model:
        aligned = rearrange_model(self, ("mean", "std"), target)
        if self.cov is None or aligned is self:
            return aligned
        if isinstance(self.cov, Hyperparameter):
            check_order(self.labels, target)
            return self
        order = align_array(np.arange(self.mean.size).reshape(self.mean.shape), self.labels, target).ravel()
        return eqx.tree_at(lambda normal: normal.cov, aligned, self.cov[order][:, order])

    def faults(self) -> Faults:
        if self.cov is not None:
            covariance_faults = {
                Fault(
                    Status.invalid_prior, "The prior's cov must be symmetric and positive semi-definite."
                ): ~compute_psd_root(self.cov)[1]
            }
        else:
            assert self.std is not None
            covariance_faults = {
                Fault(Status.invalid_prior, "The prior's std must be finite and not negative."): ~jnp.all(
                    (self.std >= 0) & (self.std < jnp.inf)
                )
            }
        return {
            Fault(
                Status.invalid_prior, "The prior's mean holds NaN or infinity. Give a finite one."
            ): ~jnp.isfinite(self.mean).all(),
            **covariance_faults,
        }


class LogNormal(Distribution, DensityPrior):
    """A positive array `s = mean * exp(σ xi - σ² / 2)`, where `σ² = log(1 + (std / mean)²)`.

    Args:
        mean: The positive mean of `s`, not of `log s`.
        std: The positive standard deviation of `s`. The signal has the broadcast shape of `mean` and
            `std`.
    """

    mean: Inexact[Array, "*signal"]
    std: Float[Array, "*#signal"]
    labels: Labels | None

    def __init__(self, mean: Any, std: Any) -> None:
        (self.mean, self.std), self.labels = convert_broadcast(
            {"LogNormal's mean": mean, "LogNormal's std": std}
        )

    def align_labels(self, target: Labels | None) -> Model:
        return rearrange_model(self, ("mean", "std"), target)

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.broadcast_shapes(self.mean.shape, self.std.shape), self.mean.dtype)

    def __call__(self, xi: Inexact[Array, "*signal"]) -> Inexact[Array, "*signal"]:
        variance = jnp.log1p((self.std / self.mean) ** 2)
        return self.mean * jnp.exp(jnp.sqrt(variance) * as_array(xi) - variance / 2)

    def describe_density(self) -> ElementDensity:
        def log_prob(s: Array, median: Array, variance: Array) -> Array:
            return -(jnp.log(s / median) ** 2) / variance / 2 - jnp.log(s / median)

        median, variance = self.compute_centre(), jnp.log1p((self.std / self.mean) ** 2)
        return ElementDensity(log_prob, 0, jnp.inf, median, self.std, (median, variance))

    def faults(self) -> Faults:
        return {
            Fault(Status.invalid_prior, "LogNormal needs a positive mean and std."): ~jnp.all(
                (self.mean > 0) & (self.std > 0)
            )
        }


class Uniform(Distribution, DensityPrior):
    """A uniformly distributed array `s = low + (high - low) Φ(xi)`, where `Φ` is the normal CDF.

    Args:
        low: The finite lower bound.
        high: The finite upper bound, above `low`. The signal has the broadcast shape of `low` and `high`.
    """

    low: Float[Array, "*#signal"]
    high: Float[Array, "*#signal"]
    labels: Labels | None

    def __init__(self, low: Any, high: Any) -> None:
        (self.low, self.high), self.labels = convert_broadcast({"Uniform's low": low, "Uniform's high": high})

    def align_labels(self, target: Labels | None) -> Model:
        return rearrange_model(self, ("low", "high"), target)

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jnp.broadcast_shapes(self.low.shape, self.high.shape), self.low.dtype)

    def __call__(self, xi: Inexact[Array, "*signal"]) -> Inexact[Array, "*signal"]:
        return self.low + (self.high - self.low) * jax.scipy.special.ndtr(as_array(xi))

    def describe_density(self) -> ElementDensity:
        return ElementDensity(jnp.zeros_like, self.low, self.high, self.low, self.high - self.low)

    def faults(self) -> Faults:
        width = self.high - self.low
        return {
            Fault(Status.invalid_prior, "Uniform needs finite bounds with low < high."): ~jnp.all(
                (width > 0) & (width < jnp.inf)
            )
        }
