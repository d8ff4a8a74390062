"""The base class of priors, and the protocols that a prior may implement.

| Protocol | Provides | Required by |
|---|---|---|
| `Model`, in `model.py` | The generative map `s = model(xi)` | Every estimator, at least for the shapes |
| `SignalPrior`, in `signal_prior.py` | A joint density or a denoiser | `sample_posterior`, `estimate_map` |
| `DensityPrior` | `log p(s)` of independent elements | `tweedie`, if there is no denoiser |
| `DenoisingPrior` | Posterior moments under Gaussian noise | `tweedie`, unless the model is linear |
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Faults
from jaxinv.core.hyperparameters import RandomVariable


class Prior(RandomVariable):
    """A distribution of the signal. A concrete prior implements one or more of the protocols."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> PyTree:
        """Draw one signal from the prior."""

    def faults(self) -> Faults:
        """Return a boolean scalar for each way in which the values of the parameters can be invalid."""
        return {}


class ElementDensity(NamedTuple):
    """The unnormalised density `exp(log_prob(s, *args))` of each element, as the arguments of `Density`."""

    log_prob: Callable[..., Array]
    low: ArrayLike
    high: ArrayLike
    centre: ArrayLike
    scale: ArrayLike
    args: tuple[Array, ...] = ()


class DensityPrior(Prior):
    """A prior of independent real elements whose density can be evaluated."""

    @abc.abstractmethod
    def describe_density(self) -> ElementDensity:
        """Return the log density of an element, with its support, location and scale."""


class Measurement(Protocol):
    """Whitened data `d = J x + n` with standard-normal `n`, where `x = flatten(s / unit)`."""

    @property
    def whitened_data(self) -> Float[Array, " data"]:
        """The data `d`."""
        ...

    def apply_jacobian(self, x: Float[Array, " unknown"], /) -> Float[Array, " data"]:
        """Return `J x`."""
        ...

    def apply_adjoint(self, y: Float[Array, " data"], /) -> Float[Array, " unknown"]:
        """Return `J^T y`."""
        ...

    def is_pointwise(self) -> bool:
        """Return whether each datum depends on one element of the signal."""
        ...


class PosteriorMoments(NamedTuple):
    """The posterior mean and covariance `diag(std²) + rows^T rows` of `x = flatten(s / unit)`.

    `log_marginal` is `log p(d)` up to a constant. A term of the covariance that is None is zero.
    """

    log_marginal: Float[Array, ""]
    mean: Float[Array, " unknown"]
    std: Float[Array, "*signal"] | None
    rows: Float[Array, "rank unknown"] | None
    faults: Faults


class DenoisingPrior(Prior):
    """A prior of one array that computes its exact posterior moments under Gaussian noise."""

    @property
    @abc.abstractmethod
    def signal_struct(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the signal."""

    @abc.abstractmethod
    def compute_signal_scale(self) -> Float[Array, ""]:
        """Return the typical magnitude of the signal, which callers pass to `denoise` as `unit`."""

    @abc.abstractmethod
    def denoise(self, measurement: Measurement, unit: Float[Array, ""]) -> PosteriorMoments:
        """Return the posterior moments of `flatten(s / unit)` given `measurement`."""
