"""Mixtures of Gaussian arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import as_array, compute_scale, is_broadcastable, is_traced, safe_sqrt
from jaxinv.core.containers.labels import Labels, check_order, get_labels
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.priors.base import DenoisingPrior, Measurement, PosteriorMoments
from jaxinv.priors.distributions import Distribution, Normal
from jaxinv.priors.mixture_posterior import compute_mixture_posterior
from jaxinv.priors.model import Model


class Components(eqx.Module):
    """Gaussians stacked along the first axis.

    `stds` or `covs` may have one entry that all components share. If both are None, the components are
    point masses.
    """

    means: Inexact[Array, "component ..."]
    stds: Float[Array, "#component ..."] | None = None
    covs: Inexact[Array, "#component size size"] | None = None
    labels: Labels | None = None
    """The labels of one component."""

    @classmethod
    def from_normals(cls, normals: Sequence[Normal]) -> "Components":
        """Stack `normals`, broadcasting their parameters only to a common shape."""
        if not normals or not all(isinstance(normal, Normal) for normal in normals):
            raise TypeError(
                "Mixture's `components` must be a list of one or more Normals, got "
                f"{[type(normal).__name__ for normal in normals]}."
            )
        labels = max(filter(None, (n.labels for n in normals)), key=lambda x: len(x.axes), default=None)
        normals = [cast("Normal", normal.align_labels(labels)) for normal in normals]
        shapes = {normal.domain.shape for normal in normals}
        if len(shapes - {()}) > 1:
            raise ValueError(
                f"Mixture's `components` must have one shape or be scalars, got {sorted(shapes)}."
            )
        shape, stds = max(shapes), [normal.std for normal in normals if normal.std is not None]
        means = jnp.stack([jnp.broadcast_to(normal.mean, shape) for normal in normals])
        if len(stds) < len(normals):
            covs = [_build_diagonal_cov(n.std, shape) if n.cov is None else n.cov for n in normals]
            return cls(means.astype(jnp.result_type(means, *covs)), covs=jnp.stack(covs), labels=labels)
        if not is_traced(stds) and not any(map(np.any, jax.device_get(stds))):
            return cls(means, labels=labels)
        return cls(means, jnp.stack(jnp.broadcast_arrays(*stds)), labels=labels)


def _build_diagonal_cov(std: Any, shape: tuple[int, ...]) -> Float[Array, "size size"]:
    """Return `diag(std²)` with the sign of `std`, so that a negative `std` fails validation."""
    return jnp.diag(jnp.broadcast_to(std * jnp.abs(std), shape).ravel())


class Mixture(Distribution, DenoisingPrior):
    """A Gaussian mixture `p(s) = Σ_k w_k N(s; mean_k, cov_k)`, for `tweedie`, `score` and `lmmse`.

    Args:
        weights: Non-negative weights of shape `(len(components),)`. They are normalised to give `w`.
        components: `Normal`s of one shape, or scalar ones. `std=0` gives a point mass. If one is complex,
            the signal is complex.
        independent: If true, each element draws its own component. By default one draw selects the
            component of the whole array.
        shape: The signal's shape, if the components are scalars. By default an independent mixture of
            scalars takes the shape of the data.

    Raises:
        TypeError: If `components` is empty or holds anything but `Normal`s.
        ValueError: If the shapes do not match, or independent or broadcast components have a `cov`.
    """

    # The derivative covers only the selected component, and a test of linearity would miss a rare one.
    is_differentiable: ClassVar[bool] = False

    weights: Float[Array, " component"]
    stack: Components
    independent: bool = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        weights: Any,
        components: Sequence[Normal] | Components,
        independent: bool = False,
        *,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.stack = components if isinstance(components, Components) else Components.from_normals(components)
        self.weights, self.independent = as_array(weights, "Mixture's weights"), independent
        component_count, *component_shape = self.stack.means.shape
        self.shape = tuple(component_shape if shape is None else shape)
        if self.weights.shape != (component_count,):
            raise ValueError(
                f"Mixture's `weights` must have shape {(component_count,)}, not {self.weights.shape}. "
                "Pass one weight for each component."
            )
        if not is_broadcastable(tuple(component_shape), self.shape):
            raise ValueError(
                f"Mixture's `components` have shape {tuple(component_shape)}, which does not broadcast "
                f"to shape={self.shape}. Omit `shape`, or pass scalar components."
            )
        if self.stack.covs is not None and (independent or self.shape != tuple(component_shape)):
            raise ValueError(
                "Mixture's `components` have a cov=, which independent=True and a broadcasting `shape` "
                "do not support. Specify them with std=."
            )

    @classmethod
    def from_examples(cls, examples: Any, std: Any = None) -> "Mixture":
        """Build the kernel density estimate `p(s) = Σ_k N(s; examples[k], std²) / len(examples)`.

        Args:
            examples: Signals of shape `(count, *shape)`.
            std: The kernel's standard deviation, which broadcasts to `shape`. By default the examples are
                point masses.

        Returns:
            A `Mixture` with equal weights.

        Raises:
            ValueError: If `std` does not broadcast to `shape`.
        """
        labels, examples = get_labels(examples, "examples"), as_array(examples, "examples")
        labels = labels and labels.select_axes(*range(1, examples.ndim))
        stds = None if std is None else convert_aligned(std, "std", labels)[None]
        if stds is not None and not is_broadcastable(stds.shape[1:], examples.shape[1:]):
            raise ValueError(
                f"`std` has shape {stds.shape[1:]}, which does not broadcast to the shape "
                f"{examples.shape[1:]} of one of `examples`. Pass a scalar or an array of that shape."
            )
        return cls(jnp.ones(len(examples)), Components(examples, stds, labels=labels))

    @property
    def domain(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "choice": jax.ShapeDtypeStruct(self.shape if self.independent else (), self.weights.dtype),
            "value": jax.ShapeDtypeStruct(self.shape, self.stack.means.dtype),
        }

    @property
    def probabilities(self) -> Float[Array, " component"]:
        """The normalised weights."""
        return self.weights / self.weights.sum()

    @property
    def means(self) -> Inexact[Array, "component ..."]:
        """The means, stacked along the first axis. The other axes broadcast to the signal's shape."""
        return self._insert_signal_axes(self.stack.means)

    @property
    def stds(self) -> Float[Array, "#component ..."]:
        """The standard deviations, arranged like `means`. They are zero for point masses."""
        stds = jnp.zeros(1) if self.stack.stds is None else self.stack.stds
        return self._insert_signal_axes(jnp.broadcast_to(stds, (len(self.weights), *stds.shape[1:])))

    def __call__(self, xi: dict[str, Array]) -> Inexact[Array, "*signal"]:
        index = jnp.searchsorted(
            jnp.cumsum(self.probabilities)[:-1], jax.scipy.special.ndtr(xi["choice"]), "right"
        )
        if (covs := self.stack.covs) is not None:
            return Normal(self.means[index], cov=covs[index])(xi["value"])
        mean, std = (
            jnp.take_along_axis(x, self._insert_signal_axes(index[None]), 0)[0]
            for x in (self.means, self.stds)
        )
        return mean + std * xi["value"]

    def align_labels(self, target: Labels | None) -> Model:
        check_order(self.stack.labels, target)
        return self

    @property
    def signal_struct(self) -> jax.ShapeDtypeStruct:
        return self.domain["value"]

    def compute_signal_scale(self) -> Float[Array, ""]:
        covs = self.stack.covs
        stds = self.stds if covs is None else safe_sqrt(jnp.abs(covs).max())
        return compute_scale(jnp.maximum(jnp.abs(self.means).max(), stds.max()))

    def denoise(self, measurement: Measurement, unit: Float[Array, ""]) -> PosteriorMoments:
        return compute_mixture_posterior(self, measurement, unit)

    def faults(self) -> Faults:
        def find_component_faults(
            means: Inexact[Array, "component ..."],
            stds: Float[Array, "#component ..."] | None,
            covs: Inexact[Array, "#component size size"] | None,
        ) -> Faults:
            return Normal(means, stds, cov=covs).faults()

        if (covs := self.stack.covs) is None:
            faults = find_component_faults(self.means, self.stds, None)
        else:
            faults = jax.tree.map(jnp.any, jax.vmap(find_component_faults)(self.means, None, covs))
        is_valid = jnp.all((self.probabilities >= 0) & (self.weights >= 0))
        return {
            Fault(
                Status.invalid_prior,
                "The weights of a Mixture must be finite, not negative and not all zero.",
            ): ~is_valid,
            **faults,
        }

    def broadcast_to(self, shape: tuple[int, ...] | None) -> "Mixture":
        """Broadcast an independent mixture of scalars to `shape`. Return any other mixture unchanged."""
        if self.shape or not self.independent:
            return self
        return Mixture(self.weights, self.stack, True, shape=shape)

    def expand_combinations(self) -> "Mixture":
        """Convert an independent mixture to a joint one, with a component for each combination of choices."""
        component_count, size = len(self.weights), math.prod(self.shape)
        choices = np.array(list(itertools.product(range(component_count), repeat=size)))
        means, stds = (
            jnp.take_along_axis(x, choices.reshape(-1, *self.shape), 0) for x in (self.means, self.stds)
        )
        is_discrete = self.stack.stds is None
        return Mixture(
            self.probabilities[choices].prod(axis=1), Components(means, None if is_discrete else stds)
        )

    def _insert_signal_axes(self, x: Array) -> Array:
        return x.reshape(len(x), *[1] * (len(self.shape) + 1 - x.ndim), *x.shape[1:])
