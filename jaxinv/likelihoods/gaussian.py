"""Data with Gaussian noise."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import PyTree, flatten, get_shapes, infer_shapes, is_broadcastable, make_zeros, matmul
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, strip_labels
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.hyperparameters import get_parameter_struct
from jaxinv.core.status import Status
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.likelihoods.base import Likelihood
from jaxinv.likelihoods.data import DataReader, find_present
from jaxinv.likelihoods.iterative_noise import OperatorNoise, StationaryNoise
from jaxinv.likelihoods.noise import DenseNoise, DiagonalNoise, Noise
from jaxinv.responses.base import as_pytree
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import ClosedFunction, convert_closure

# The largest data size for which a field or operator covariance is factorised densely. A chosen limit: the
# matrix then takes 32 MiB in float64, and the factorisation about 3e9 flops.
MAX_DENSE_NOISE_SIZE = 2048
# The largest asymmetry of the noise correlation matrix that counts as rounding. A chosen margin above float32
# eps.
MAX_COV_ASYMMETRY = 1e-4
FLOAT32_RANGE_HINT = (
    " In float32, magnitudes outside 1e-38 to 1e38 become 0 or inf: change the units, or use float64."
)


class ArrayLikelihood(Likelihood):
    """A built-in likelihood of one data array, in which NaN marks unmeasured entries."""

    data: Inexact[Array, "*data"]
    labels: Labels | None

    def get_data_labels(self) -> Labels | None:
        return self.labels

    @property
    def measured(self) -> Bool[Array, "*data"]:
        """The mask of the measured data."""
        return find_present(self.data)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.data.shape

    def log_prob(self, signal: PyTree, /) -> Float[Array, ""]:
        prediction = self.convert_prediction(signal)
        return raise_on_fault(*_compute_log_prob(self.convert_closures(get_shapes(prediction)), prediction))

    def convert_prediction(self, signal: Any) -> Inexact[Array, "*data"]:
        """Return a user's `signal` as an array of the data's shape and order."""
        return self.sensors[0].predict(convert_aligned(signal, "signal", self.labels))

    def convert_closures(self, signal: PyTree, /) -> "ArrayLikelihood":
        return strip_labels(self)


@jit
def _compute_log_prob(
    likelihood: ArrayLikelihood, prediction: Inexact[Array, "*data"]
) -> tuple[Float[Array, ""], Faults]:
    return likelihood.compute_normalisation(prediction) - likelihood.energy(prediction), merge_faults(
        likelihood.faults(prediction)
    )


class Gaussian(ArrayLikelihood):
    """The likelihood of `data = signal + n`, with noise `n ~ N(0, diag(std²))` or `n ~ N(0, cov)`.

    Args:
        data: A real or complex array. NaN and masked entries are unmeasured.
        std: The noise level, which broadcasts to `data`, or a distribution to learn it from. `inf` marks
            an unmeasured entry. For complex data, `std**2 = E|n|²`.
        cov: Instead of `std`, a matrix of shape `(data.size, data.size)`, a `CorrelatedField` with the
            data's shape, or a linear function that applies the covariance to an array of that shape.

    Raises:
        TypeError: Unless exactly one of `std` and `cov` is given.
        ValueError: If `std` is complex, or the shape of `std` or `cov` does not match the data.
    """

    std: Float[Array, "*#data"] | None
    cov: Any

    def __init__(self, data: Any, *, std: Any = None, cov: Any = None) -> None:
        if (std is None) == (cov is None):
            raise TypeError(
                f"Gaussian takes exactly one of std= and cov=, got {'neither' if std is None else 'both'}."
            )
        reader = DataReader(data)
        self.std = None if std is None else reader.read_parameter(std, "std")
        if isinstance(cov, CorrelatedField):
            cov = cov.align_labels(reader.labels)
        self.cov = (
            None if cov is None else as_pytree(cov) if callable(cov) else reader.read_covariance(cov, "cov")
        )
        self.data, self.labels = reader.data, reader.labels
        shape, size = self.data.shape, self.data.size
        if self.std is not None and not is_broadcastable(get_parameter_struct(self.std).shape, shape):
            raise ValueError(
                f"`std` has shape {get_parameter_struct(self.std).shape}, which does not broadcast to "
                f"the shape {shape} of `data`. Pass a scalar or an array of that shape."
            )
        if self.std is not None and jnp.iscomplexobj(get_parameter_struct(self.std)):
            raise ValueError("std must be real. For complex data, give hypot(std of Re, std of Im).")
        if isinstance(self.cov, CorrelatedField) and self.cov.grid.shape != shape:
            raise ValueError(
                f"`cov` is a field of shape {self.cov.grid.shape}, but `data` has shape {shape}. Define "
                "the field on a grid of that shape."
            )
        if isinstance(self.cov, CorrelatedField) and (
            self.cov.is_complex or (not self.cov.is_embedded and size > MAX_DENSE_NOISE_SIZE)
        ):
            raise ValueError(
                f"A field as `cov` must have a real mean, and a Grid above {MAX_DENSE_NOISE_SIZE} data. Make "
                "it a part of the prior instead, in a dict."
            )
        if isinstance(self.cov, jax.Array) and self.cov.shape != (size, size):
            raise ValueError(
                f"`cov` must have shape {(size, size)} for `data` of shape {shape}, got "
                f"{self.cov.shape}. Pass the covariance of the flattened data."
            )

    @property
    def is_gaussian(self) -> bool:
        return True

    @property
    def measured(self) -> Bool[Array, "*data"]:
        """The mask of the measured data."""
        has_value = find_present(self.data)
        return has_value if self.std is None else has_value & (self.std != jnp.inf)

    @property
    def noise(self) -> Noise:
        """The covariance of the measured data."""
        measured = self.measured
        if self.std is not None:
            std = jnp.where(self.std > 0, self.std, jnp.nan)
            return DiagonalNoise(jnp.where(measured, 1 / jnp.where(measured, std, 1), 0))
        if not callable(self.cov) or self.data.size <= MAX_DENSE_NOISE_SIZE:
            return DenseNoise(self._build_cov_matrix(), measured)
        if isinstance(self.cov, CorrelatedField):
            return StationaryNoise(self.cov.prepare(), measured)
        return OperatorNoise.from_function(cast("ClosedFunction", self.cov), measured, self.data)

    def approximate_gaussian(
        self, prediction: Inexact[Array, "*data"], /
    ) -> tuple[Noise, Inexact[Array, "*data"]]:
        if jnp.iscomplexobj(prediction) and not jnp.iscomplexobj(self.data):
            raise ValueError(
                "The response is complex but the data are real. Take its real part, or give complex data."
            )
        data = self.data - self.cov.mean if isinstance(self.cov, CorrelatedField) else self.data
        return self.noise, jnp.where(self.measured, data - prediction, 0)

    def energy(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, ""]:
        noise, residual = self.approximate_gaussian(prediction)
        return jnp.sum(flatten(residual) * flatten(noise.apply_precision(residual))) / 2

    def stabilise_variance(self, prediction: Inexact[Array, "*data"], /) -> Inexact[Array, "*data"]:
        return self.noise.whiten_measured(prediction.astype(self.data.dtype))

    def compute_normalisation(self, prediction: Inexact[Array, "*data"], /) -> Float[Array, ""]:
        return self.noise.estimate_normalisation(jnp.iscomplexobj(self.data))[0]

    def sample(self, key: PRNGKeyArray, signal: PyTree, /) -> Inexact[Array, "*data"]:
        """Draw `signal + n` from the noise distribution.

        Args:
            key: A JAX random key.
            signal: The noiseless data, with the shape of `data`.

        Returns:
            An array with the shape of `data`, with NaN at its unmeasured entries.

        Raises:
            InferenceError: If the data or the noise parameters are invalid.
        """
        prediction = self.convert_prediction(signal)
        return raise_on_fault(*_draw_data(self.convert_closures(get_shapes(prediction)), key, prediction))

    def faults(self, prediction: Inexact[Array, "*data"], /) -> Faults:
        measured = self.measured
        range_hint = FLOAT32_RANGE_HINT if self.data.real.dtype == jnp.float32 else ""
        message = "The data hold infinity. Mark unmeasured entries with NaN."
        faults: Faults = {
            Fault(Status.invalid_data, message + range_hint, is_deferrable=True): jnp.any(
                measured & jnp.isinf(self.data)
            )
        }
        if self.std is not None:
            message = (
                "The noise std must be positive, not zero, negative or NaN. "
                "Use std=inf for unmeasured entries."
            )
            return {
                **faults,
                Fault(Status.invalid_noise, message + range_hint, is_deferrable=True): jnp.any(
                    measured & ~(self.std > 0)
                ),
            }
        if isinstance(self.cov, CorrelatedField):
            faults |= self.cov.faults()
        elif callable(self.cov):
            faults |= find_function_faults(self.cov, make_zeros(self.data))
        noise = self.noise
        message = "The noise cov must be symmetric and positive definite. Add white noise if it is singular."
        if not isinstance(noise, DenseNoise):
            return {
                **faults,
                Fault(Status.invalid_noise, message): ~jnp.isfinite(
                    noise.apply_precision(jnp.ones_like(self.data))
                ).all(),
            }
        cov = self._build_cov_matrix()
        asymmetry = jnp.abs(cov - cov.conj().T) * noise.scale * noise.scale[:, None]
        measured_pairs = measured.ravel() & measured.ravel()[:, None]
        return {
            **faults,
            Fault(Status.invalid_noise, message): jnp.any(measured_pairs & ~(asymmetry < MAX_COV_ASYMMETRY))
            | ~jnp.all(jnp.diagonal(noise.cholesky).real > 0),
        }

    def convert_closures(self, signal: PyTree, /) -> "Gaussian":
        if isinstance(self.cov, CorrelatedField):
            return Gaussian(self.data, cov=self.cov.convert_closures())
        if callable(self.cov):
            return Gaussian(self.data, cov=convert_closure(self.cov, get_shapes(self.data)))
        return strip_labels(self)

    def _build_cov_matrix(self) -> Inexact[Array, "size size"]:
        if not callable(self.cov):
            return self.cov
        basis = jnp.eye(self.data.size).reshape(-1, *self.data.shape)
        if not isinstance(self.cov, CorrelatedField):
            return (
                jax.vmap(cast("ClosedFunction", self.cov))(basis.astype(self.data.dtype))
                .reshape(len(basis), -1)
                .T
            )
        field = self.cov.prepare()
        rows = jax.vmap(jax.vjp(field, make_zeros(field.domain))[1])(basis)[0].reshape(len(basis), -1)
        return matmul(rows, rows.T)


@jit
def _draw_data(
    likelihood: Gaussian, key: PRNGKeyArray, prediction: Inexact[Array, "*data"]
) -> tuple[Inexact[Array, "*data"], Faults]:
    noise, data = likelihood.noise, likelihood.data
    dtype = jnp.result_type(data, prediction)
    white = jax.random.normal(key, infer_shapes(noise.whiten, data).shape, dtype)
    draw = noise.colour(white) + (likelihood.cov.mean if isinstance(likelihood.cov, CorrelatedField) else 0)
    return jnp.where(noise.measured, prediction + draw, jnp.nan), merge_faults(likelihood.faults(prediction))
