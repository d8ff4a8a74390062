"""Priors under which a linear transform of the signal is sparse."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinv.core.arrays import PyTree, as_array, flatten, infer_shapes, make_zeros, norm
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.hyperparameters import Hyperparameter, convert_parameter, get_parameter_struct
from jaxinv.core.modules import replace_fields
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.core.status import Status
from jaxinv.linalg.cg import solve_cg
from jaxinv.priors.signal_prior import SignalPrior, convert_shape
from jaxinv.responses.base import Chain, Response, chain
from jaxinv.tracing.adjoints import build_adjoint, linearise
from jaxinv.tracing.checks import find_function_faults

DIAGONAL_PROBE_COUNT = 8
NOT_LINEAR = Fault(Status.invalid_prior, "SparsityPrior's transform must be linear, with transform(0) = 0.")
NOT_INVERTIBLE = Fault(Status.invalid_prior, "sample needs an invertible transform, such as Wavelet.")

type Coefficients = Float[Array, " coefficient"]


class SparsityPrior(SignalPrior):
    """The density `exp(-sum(abs(c)) / scale)` of `c = transform(s)` or, with `dof`, Student's t for each `c`.

    Args:
        transform: A linear JAX function from the signal to a real array or a pytree of them, such as
            `Wavelet()`.
        shape: The signal's shape.
        scale: A positive scalar in the coefficients' unit, or a distribution, which `sample_posterior`
            learns.
        dof: The positive degrees of freedom; fewer preserve sharper edges. None by default.

    Raises:
        TypeError: If `transform` is not callable.
        ValueError: If `shape` is invalid, `scale` or `dof` is not a scalar, or `transform` is complex.
    """

    transform: Chain
    shape: tuple[int, ...] = eqx.field(static=True)
    scale: Float[Array, ""]
    dof: Float[Array, ""] | None

    def __init__(self, transform: Callable[[Array], PyTree], shape: Any, scale: Any, dof: Any = None) -> None:
        name = type(self).__name__
        self.transform, self.shape = chain(transform), convert_shape(name, shape)
        self.scale = convert_parameter(scale, f"{name}'s scale")
        self.dof = None if dof is None else as_array(dof, f"{name}'s dof")
        shapes = [x.shape for x in (get_parameter_struct(self.scale), self.dof) if x is not None]
        if any(shapes):
            raise ValueError(
                f"{name}'s scale and dof must be scalars, got shapes {shapes}. Put weights in a transform."
            )

    def convert_closures(self) -> "SparsityPrior":
        transform = self.transform.convert_closures(self.infer_value_shapes())
        if any(map(jnp.iscomplexobj, jax.tree.leaves(infer_shapes(transform, self.infer_value_shapes())))):
            raise ValueError("SparsityPrior's transform must be real. Return the real and imaginary parts.")
        scale = Hyperparameter(self.scale.prior.convert_closures()) if self.is_learnt else self.scale  # pyright: ignore
        return replace_fields(self, transform=transform, scale=scale)

    @property
    def is_learnt(self) -> bool:
        """Whether `scale` is a distribution."""
        return isinstance(self.scale, Hyperparameter)

    @property
    def rank(self) -> int:
        """The rank of the transform, assumed full. The density's normalisation is `scale ** rank`."""
        size = math.prod(self.shape)
        return min(infer_shapes(self.apply, jnp.zeros(size)).size, size)

    def compute_scale(self, latent: Float[Array, ""]) -> Float[Array, ""]:
        """Return `scale`, at this standard-normal `latent` if it is a distribution."""
        return self.scale.prior(latent) if isinstance(self.scale, Hyperparameter) else self.scale

    def apply(self, x: Float[Array, " size"]) -> Coefficients:
        """Return the flat coefficients `K x` of a flat signal."""
        return linearise(lambda x: flatten(self.transform(x.reshape(self.shape))), jnp.zeros_like(x))[1](x)

    def apply_adjoint(self, c: Coefficients) -> Float[Array, " size"]:
        """Return `K^T c`."""
        return build_adjoint(self.apply, jnp.zeros(math.prod(self.shape)))(c)

    def compute_normal_diagonal(self, weights: Coefficients) -> Float[Array, " size"]:
        """Return an estimate of `diag(K^T diag(weights) K)`."""
        signs = draw_signs(FIXED_SEED, 0, (DIAGONAL_PROBE_COUNT, len(weights)), float)
        return jnp.mean(jax.lax.map(lambda z: self.apply_adjoint(jnp.sqrt(weights) * z) ** 2, signs), 0)

    def compute_penalty(self, c: Coefficients, scale: Array) -> Coefficients:
        """Return each coefficient's negative log density, up to a constant and `log scale`."""
        return (
            jnp.abs(c) / scale
            if self.dof is None
            else (self.dof + 1) / 2 * jnp.log1p((c / scale) ** 2 / self.dof)
        )

    def sample(self, key: PRNGKeyArray) -> Array:
        """Draw one signal.

        Raises:
            ValueError: If the transform does not have as many coefficients as the signal has values.
            InferenceError: If it is not invertible, or a parameter is invalid.
        """
        prior, size, (scale_key, key) = self.convert_closures(), math.prod(self.shape), jax.random.split(key)
        if (count := infer_shapes(prior.apply, jnp.zeros(size)).size) != size:
            raise ValueError(f"{NOT_INVERTIBLE} This one maps {size} values to {count}.")
        c = jax.random.laplace(key, (size,)) if self.dof is None else jax.random.t(key, self.dof, (size,))
        rtol = float(jnp.finfo(c.dtype).eps) ** 0.75
        x = solve_cg(
            lambda x: prior.apply_adjoint(prior.apply(x)),
            prior.apply_adjoint(c),
            lambda r: r,
            atol=jnp.inf,
            rtol=rtol,
            max_steps=20 * size,
        ).x
        faults = merge_faults(prior.faults(), {NOT_INVERTIBLE: ~(norm(prior.apply(x) - c) <= 1e-3 * norm(c))})
        return raise_on_fault(
            prior.compute_scale(jax.random.normal(scale_key)) * x.reshape(self.shape), faults
        )

    def faults(self) -> Faults:
        scale, name = self.compute_scale(jnp.zeros(())), type(self).__name__
        is_valid = (
            (scale > 0) & (scale < jnp.inf) & (self.dof is None or (self.dof > 0) & (self.dof < jnp.inf))
        )
        x = 3 * draw_signs(FIXED_SEED, 0, self.shape, float)
        expected = self.apply(x.ravel())
        return merge_faults(
            self.scale.prior.faults() if isinstance(self.scale, Hyperparameter) else {},
            {
                Fault(
                    Status.invalid_prior, f"{name}'s scale and any dof must be positive and finite."
                ): ~is_valid
            },
            self.transform.faults(),
            find_function_faults(self.transform, make_zeros(self.infer_value_shapes())),
            {NOT_LINEAR: ~(norm(flatten(self.transform(x)) - expected) <= 1e-3 * norm(expected))},
        )


class Differences(Response):
    """The differences of adjacent values, as one array for each axis."""

    def __call__(self, signal: Array) -> list[Array]:
        return [jnp.diff(signal, axis=axis) for axis in range(signal.ndim)]


class TotalVariation(SparsityPrior):
    """The `SparsityPrior` of the differences of adjacent pixels along each axis, with no wrap.

    It does not constrain a constant offset, so the data must, and it has no samples of its own.

    Args:
        shape, scale, dof: As for `SparsityPrior`.
    """

    def __init__(self, shape: Any, scale: Any, dof: Any = None) -> None:
        super().__init__(Differences(), shape, scale, dof)

    @property
    def rank(self) -> int:
        return math.prod(self.shape) - 1

    def compute_normal_diagonal(self, weights: Coefficients) -> Float[Array, " size"]:
        # Adjacent pixels have opposite signs on a chequerboard, so no term cancels.
        signs = 1.0 - 2 * (jnp.indices(self.shape).sum(0).ravel() % 2)
        return signs * self.apply_adjoint(weights * self.apply(signs)) / 2
