"""Gaussian noise as linear operators on the measured data. Unmeasured entries have zero weight."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from jaxinv.core.arrays import matmul, safe_sqrt
from jaxinv.tracing.adjoints import build_adjoint


class Noise(eqx.Module):
    """A noise covariance `N`."""

    @abc.abstractmethod
    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        """Return `W y` for a whitening operator `W` with `W^H W = N^-1`."""

    def whiten_measured(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        """Return `W y` for a `y` that may be NaN or infinite at unmeasured entries."""
        return self.whiten(jnp.where(self.measured, y, 0))

    @abc.abstractmethod
    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        """Map standard-normal values with the output shape of `whiten` to noise with covariance `N`."""

    @abc.abstractmethod
    def compute_logdet(self) -> Float[Array, ""]:
        """Return `log det N`, or its stochastic estimate from fixed probes."""

    @property
    def has_exact_determinant(self) -> Array | bool:
        """Whether `compute_logdet` is exact. Otherwise its derivative is a separate stochastic estimate."""
        return True

    def estimate_logdet(self, key: PRNGKeyArray | None, probe_count: int | None) -> tuple[Array, Array]:
        """Return `log det N` and its standard error, which is zero where no probes are needed."""
        return self.compute_logdet(), jnp.zeros(())

    def estimate_normalisation(
        self, is_complex: bool, key: PRNGKeyArray | None = None, probe_count: int | None = None
    ) -> tuple[Array, Array]:
        """Return the log density of noise at zero, and its standard error."""
        value, error = self.estimate_logdet(key, probe_count)
        real_count = 2 if is_complex else 1
        return -real_count / 2 * (
            value + self.measured.sum() * math.log(2 * math.pi / real_count)
        ), real_count / 2 * error

    @property
    @abc.abstractmethod
    def measured(self) -> Bool[Array, "*data"]:
        """The mask of the measured data."""

    @property
    @abc.abstractmethod
    def inverse_std(self) -> Float[Array, "*data"]:
        """The inverse of each datum's own or typical standard deviation; zero at unmeasured entries."""

    def apply_precision(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        """Return `N^-1 y`."""
        return build_adjoint(self.whiten, y)(self.whiten(y))


class DiagonalNoise(Noise):
    """Uncorrelated noise. `scale` is the inverse standard deviation, and zero at unmeasured entries."""

    scale: Float[Array, "*data"]

    @property
    def measured(self) -> Bool[Array, "*data"]:
        return self.scale != 0

    @property
    def inverse_std(self) -> Float[Array, "*data"]:
        return self.scale

    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        return self.scale * y

    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        return white / jnp.where(self.measured, self.scale, 1)

    def compute_logdet(self) -> Float[Array, ""]:
        return -2 * jnp.sum(jnp.log(jnp.where(self.measured, self.scale, 1)))


class DenseNoise(Noise):
    """Noise with a dense covariance over the flattened data."""

    mask: Bool[Array, "*data"]
    scale: Float[Array, " size"]
    cholesky: Inexact[Array, "size size"]
    """The Cholesky factor of the correlation matrix, with identity rows for unmeasured data."""

    def __init__(self, cov: Inexact[Array, "size size"], measured: Bool[Array, "*data"]) -> None:
        self.mask = measured
        flat_mask = measured.ravel()
        cov = jnp.where(flat_mask & flat_mask[:, None], cov, jnp.eye(len(flat_mask)))
        self.scale = 1 / safe_sqrt(jnp.diagonal(cov).real)
        self.cholesky = jnp.linalg.cholesky(cov * self.scale * self.scale[:, None])

    @property
    def measured(self) -> Bool[Array, "*data"]:
        return self.mask

    @property
    def inverse_std(self) -> Float[Array, "*data"]:
        return self.mask * self.scale.reshape(self.mask.shape)

    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        scaled = self.scale * (self.mask * y).ravel()
        return jax.scipy.linalg.solve_triangular(self.cholesky, scaled, lower=True).reshape(y.shape)

    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        return (matmul(self.cholesky, white.ravel()) / self.scale).reshape(white.shape)

    def compute_logdet(self) -> Float[Array, ""]:
        return 2 * jnp.sum(jnp.log(jnp.diagonal(self.cholesky).real / self.scale))


class ScaledNoise(Noise):
    """The noise `noise / factor`, with the covariance `N / factor²`."""

    noise: Noise
    factor: Float[Array, ""]

    @property
    def measured(self) -> Bool[Array, "*data"]:
        return self.noise.measured

    @property
    def inverse_std(self) -> Float[Array, "*data"]:
        return self.factor * self.noise.inverse_std

    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        return self.factor * self.noise.whiten(y)

    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        return self.noise.colour(white) / self.factor

    def apply_precision(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        return self.factor**2 * self.noise.apply_precision(y)

    def compute_logdet(self) -> Float[Array, ""]:
        return self.estimate_logdet(None, None)[0]

    @property
    def has_exact_determinant(self) -> Array | bool:
        return self.noise.has_exact_determinant

    def estimate_logdet(self, key: PRNGKeyArray | None, probe_count: int | None) -> tuple[Array, Array]:
        value, error = self.noise.estimate_logdet(key, probe_count)
        return value - 2 * self.measured.sum() * jnp.log(self.factor), error
