"""Data that are each one value of a `KernelField`."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import PyTree
from jaxinv.fields.kernel_field import KernelField, Locations
from jaxinv.likelihoods.noise import DiagonalNoise
from jaxinv.problem.linear_system import LinearSystem, SensorTerm
from jaxinv.tracing.linearity import Linearity, classify_linearity

INDEX_BASE = 2**12  # an index is read as two digits, each of which survives rounding in float32


def is_pointwise_term(
    term: SensorTerm, signal: Array, embed: Callable[[Array], PyTree] = lambda s: s
) -> bool:
    """Return whether each datum is real, has its own noise, and is proven to depend on one value.

    `embed` maps `signal` to the argument of the response, if that has other parts too.
    """
    if not isinstance(term.noise, DiagonalNoise) or jnp.iscomplexobj(term.innovation):
        return False
    return classify_linearity(lambda s: term.respond(embed(s)), signal) <= Linearity.POINTWISE


def has_indexed_data(system: LinearSystem) -> bool:
    """Return whether the prior is one `KernelField`, and each datum is a multiple of one of its values."""
    field = system.source
    return isinstance(field, KernelField) and all(
        is_pointwise_term(t, field.compute_centre()) for t in system.terms
    )


class IndexedData(eqx.Module):
    """Whitened data as `gain * s.ravel()[index]` plus unit noise, for a system that `has_indexed_data`."""

    field: KernelField
    index: Int[Array, " data"]
    gains: Float[Array, " data"]
    """Zero where nothing is measured."""

    @classmethod
    def from_system(cls, system: LinearSystem) -> "IndexedData":
        """Return the data of the system's one field."""
        assert isinstance(system.source, KernelField)
        return cls.from_response(system.source, system.respond)

    @classmethod
    def from_response(cls, field: KernelField, response: Callable[[Array], Array]) -> "IndexedData":
        """Read the indices from the whitened `response` to a constant and to their digits."""

        def respond(values: Array) -> Array:
            return response(values.astype(float).reshape(field.shape))

        indices = jnp.arange(math.prod(field.shape), dtype=jnp.int32)
        gains = respond(jnp.ones_like(indices))
        high, low = (
            jnp.round(jax.lax.stop_gradient(respond(x) / jnp.where(gains != 0, gains, 1))).astype(jnp.int32)
            for x in jnp.divmod(indices, INDEX_BASE)
        )
        return cls(field, high * INDEX_BASE + low, gains)

    @property
    def locations(self) -> Locations:
        """The location of each datum."""
        return self.field.locate(self.index)

    def compute_weights(self) -> Float[Array, " value"]:
        """Return the diagonal of `R^T N^-1 R`, over the field's flat values."""
        return jnp.zeros(math.prod(self.field.shape)).at[self.index].add(self.gains**2)
