"""LMMSE without a model, from the joint moments of the signal and the data or from paired samples."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arguments import AxisRoles, convert_aligned
from jaxinv.core.arrays import as_array, matmul, norm
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Axis, Labels, check_unit, get_labels
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.linalg.psd_root import compute_psd_root
from jaxinv.priors.conditioning import check_result_size


class Regression(eqx.Module):
    """The estimate `mean = E[s] + gain (d - E[d])` and its error.

    Attributes:
        mean: The estimate, with the signal's shape.
        gain: A matrix of shape `(signal, data)`, with zero columns for data that are NaN.
        root: A factor of the error covariance, `cov = root root^H`.
    """

    mean: Inexact[Array, "*signal"]
    gain: Inexact[Array, "signal data"]

    root: Inexact[Array, "signal rank"]

    @property
    def std(self) -> Float[Array, "*signal"]:
        """The root mean squared error of each element."""
        return norm(self.root, axis=-1).reshape(self.mean.shape)

    @property
    def cov(self) -> Inexact[Array, "signal signal"]:
        """The error covariance `C_ss - gain C_ds` over the flattened signal, formed as a sum of squares.

        Raises:
            ValueError: If the matrix is too large.
        """
        check_result_size("The covariance", "Use .std, or .root.", (self.root.shape[-2], self.root.shape[-2]))
        return matmul(self.root, self.root.conj().mT)


def lmmse_from_moments(
    data: Any, *, signal_mean: Any, data_mean: Any, signal_cov: Any, cross_cov: Any, data_cov: Any
) -> Regression:
    """Compute `signal_mean + cross_cov data_cov^+ (data - data_mean)`, where `^+` is the pseudo-inverse.

    The covariances are about the means and over the flattened arrays.

    Args:
        data: An array of `m` entries. NaN marks an unmeasured entry.
        signal_mean: `E[s]`, an array of `n` entries with the signal's shape.
        data_mean: `E[d]`, with the shape of `data`.
        signal_cov: `E[s s^H]`, of shape `(n, n)`.
        cross_cov: `E[s d^H]`, of shape `(n, m)`.
        data_cov: `E[d d^H]`, of shape `(m, m)`.

    Returns:
        A `Regression`.

    Raises:
        ValueError: If the shapes do not match.
        InferenceError: If a moment is not finite, or the joint covariance is not positive semi-definite.
    """
    data_labels = get_labels(data, "data")
    check_unit(get_labels(data_mean, "data_mean"), data_labels)
    data_mean, roles = convert_aligned(data_mean, "data_mean", data_labels), AxisRoles()
    data = as_array(roles.align(data, "data", "data"), "data")
    signal_mean = as_array(roles.align(signal_mean, "signal_mean", "signal"), "signal_mean")
    covs = [
        as_array(roles.align(cov, name, *axes), name)
        for cov, name, axes in [
            (signal_cov, "signal_cov", ("signal", "signal")),
            (cross_cov, "cross_cov", ("signal", "data")),
            (data_cov, "data_cov", ("data", "data")),
        ]
    ]
    signal_size, data_size = signal_mean.size, data.size
    actual = [x.shape for x in (data_mean, *covs)]
    expected = [data.shape, (signal_size, signal_size), (signal_size, data_size), (data_size, data_size)]
    if actual != expected:
        raise ValueError(
            f"data_mean, signal_cov, cross_cov and data_cov need shapes {expected}, not {actual}."
        )
    return raise_on_fault(*_regress_moments(data, signal_mean, data_mean, *covs))


def lmmse_from_samples(data: Any, *, signals: Any, observations: Any) -> Regression:
    """Compute the estimate of `lmmse_from_moments` from sample moments, without forming covariances.

    The reported error is the in-sample error, which is too small unless `count` far exceeds `data.size`.

    Args:
        data: The data. NaN marks an unmeasured entry.
        signals: Samples of the signal, of shape `(count, *signal_shape)`.
        observations: The corresponding data, of shape `(count, *data.shape)`.

    Returns:
        A `Regression`.

    Raises:
        ValueError: If the shapes do not match, or `count < data.size + 2`.
        InferenceError: If a sample is not finite, or `data` holds infinity.
    """
    data_labels, signal_labels = get_labels(data, "data"), get_labels(signals, "signals")
    data, signals = as_array(data, "data"), as_array(signals, "signals")
    sample_axis = signal_labels.axes[0] if signal_labels and signal_labels.axes else Axis()
    target = Labels(
        "signals and data", (sample_axis, *(data_labels.axes if data_labels else [Axis()] * data.ndim))
    )
    observations = convert_aligned(observations, "observations", target)
    if not signals.ndim or observations.shape != (len(signals), *data.shape):
        raise ValueError(
            f"`observations` must have shape {signals.shape[:1] + data.shape} for `signals` of "
            f"shape {signals.shape} and `data` of shape {data.shape}, got {observations.shape}."
        )
    if len(signals) < data.size + 2:
        raise ValueError(
            f"`signals` has {len(signals)} samples, which {data.size} data would fit exactly. Pass "
            f"at least {data.size + 2}, or use lmmse with a prior and a likelihood."
        )
    return raise_on_fault(*_regress_samples(data, signals, observations))


@jit
def _regress_moments(
    data: Inexact[Array, "*data"],
    signal_mean: Inexact[Array, "*signal"],
    data_mean: Inexact[Array, "*data"],
    signal_cov: Inexact[Array, "signal signal"],
    cross_cov: Inexact[Array, "signal data"],
    data_cov: Inexact[Array, "data data"],
) -> tuple[Regression, Faults]:
    root, is_valid = compute_psd_root(jnp.block([[signal_cov, cross_cov], [cross_cov.conj().T, data_cov]]))
    result, faults = _regress_roots(data, signal_mean, data_mean, *jnp.split(root, [signal_mean.size]))
    message = (
        "`signal_cov`, `cross_cov` and `data_cov` must together form a symmetric, positive "
        "semi-definite matrix."
    )
    return result, merge_faults({Fault(Status.invalid_prior, message): ~is_valid}, faults)


@jit
def _regress_samples(
    data: Inexact[Array, "*data"],
    signals: Inexact[Array, "sample ..."],
    observations: Inexact[Array, "sample ..."],
) -> tuple[Regression, Faults]:
    def compute_cov_root(x: Array) -> Array:
        # The subtraction is exact if the offset is much larger than the standard deviation.
        x = x - x[0]
        return (x - x.mean(axis=0)).reshape(len(x), -1).T / math.sqrt(len(x) - 1)

    means = [x[0] + (x - x[0]).mean(axis=0) for x in (signals, observations)]
    return _regress_roots(data, means[0], means[1], compute_cov_root(signals), compute_cov_root(observations))


def _regress_roots(
    data: Inexact[Array, "*data"],
    signal_mean: Inexact[Array, "*signal"],
    data_mean: Inexact[Array, "*data"],
    signal_root: Inexact[Array, "signal rank"],
    data_root: Inexact[Array, "data rank"],
) -> tuple[Regression, Faults]:
    """Regress the deviation `signal_root @ xi` on `data_root @ xi`, for the same standard-normal `xi`."""
    measured, std = ~jnp.isnan(data).ravel(), jax.lax.stop_gradient(norm(data_root, axis=1))
    scale = jnp.where(measured & (std > 0), 1 / std, 0)
    inverse = jnp.linalg.pinv(scale[:, None] * data_root, 10 * data.size * jnp.finfo(std.dtype).eps)
    gain = matmul(signal_root, inverse) * scale
    mean_update = matmul(gain, jnp.where(measured, (data - data_mean).ravel(), 0))
    mean = signal_mean + mean_update.reshape(signal_mean.shape)
    message = "The moments or samples hold NaN or infinity, or the data hold infinity. Give finite ones."
    is_finite = jnp.isfinite(mean).all() & jnp.isfinite(std).all()
    return Regression(mean, gain, signal_root - matmul(gain, data_root)), {
        Fault(Status.invalid_data, message): ~is_finite
    }
