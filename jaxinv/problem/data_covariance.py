"""The covariance of data that sum one value of each of several `KernelField`s, and a few other unknowns.

    C = 1 + Σ_k diag(g_k) K_k diag(g_k) + F F^T

`g_k` are the gains on field `k`, `K_k` is its kernel at the data's locations, and `F` holds the columns of
`J` for the other latents, such as a trend's.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import PyTree, count_reals, flatten, infer_shapes, make_zeros, matmul, unflatten
from jaxinv.fields.harmonic_root import HarmonicRoot
from jaxinv.fields.kernel_field import (
    GROUP_SHAPES,
    Kernel,
    KernelField,
    Locations,
    compute_block,
    get_group_shape,
)
from jaxinv.linalg.neighbours import Groups
from jaxinv.linalg.point_search import group_points
from jaxinv.priors.model import JointModel
from jaxinv.problem.indexed_data import IndexedData, is_pointwise_term
from jaxinv.problem.linear_system import LinearSystem, linearise_model

HARMONIC_GROUP_SHAPE = 16, 64  # saves a fifth of the steps of the usual shape, and each step is costly
MAX_COLUMN_COUNT = 256  # of `F`, which then takes as much memory as a sparse factor in three dimensions


class _Part(NamedTuple):
    model: Any
    origin: PyTree
    """Its latents at the point of linearisation."""
    embed: Callable[[PyTree], PyTree]
    """Maps its signal to the source's."""


def _list_parts(part: _Part) -> list[_Part]:
    """Return the models in nested dicts."""
    if not isinstance(part.model, JointModel):
        return [part]
    shapes = infer_shapes(part.model.compute_centre)
    return [
        leaf
        for name, model in sorted(part.model.parts.items())
        for leaf in _list_parts(
            _Part(model, part.origin[name], lambda s, name=name: part.embed(make_zeros(shapes) | {name: s}))
        )
    ]


def _split_source(system: LinearSystem) -> tuple[list[_Part], list[_Part]]:
    """Return the fields of which each datum has one value, from the largest, and the other parts."""
    domain, fields, others = system.source.domain, [], []
    origin = unflatten(domain, jnp.zeros(system.latent.shape) if system.origin is None else system.origin)
    for part in _list_parts(_Part(system.source, origin, lambda s: s)):
        is_indexed = isinstance(part.model, KernelField) and all(
            is_pointwise_term(term, part.model.compute_centre(), part.embed) for term in system.terms
        )
        (fields if is_indexed else others).append(part)
    return sorted(fields, key=lambda part: -math.prod(part.model.shape)), others


def has_data_covariance(system: LinearSystem) -> bool:
    """Return whether the covariance of the data is known entry by entry."""
    models = jax.tree.leaves(system.source, is_leaf=lambda x: isinstance(x, KernelField))
    if not any(isinstance(x, KernelField) for x in models):
        return False
    fields, others = _split_source(system)
    return bool(fields) and sum(count_reals(part.model.domain) for part in others) <= MAX_COLUMN_COUNT


class DataCovariance(eqx.Module):
    """`C`, for a system that `has_data_covariance`."""

    parts: tuple[IndexedData, ...]
    weights: Float[Array, "data weight"]
    """The gain on each part, followed by the row of `F`."""

    @classmethod
    def from_system(cls, system: LinearSystem) -> "DataCovariance":
        """Read the indices and the gains from the responses to each part."""

        def compute_columns(part: _Part) -> Float[Array, "data column"]:
            origin = flatten(part.origin)
            synthesise = linearise_model(part.model, origin)[1]
            return jax.vmap(lambda x: system.respond(part.embed(synthesise(x))), out_axes=1)(
                jnp.eye(origin.size)
            )

        fields, others = _split_source(system)
        parts = tuple(
            IndexedData.from_response(x.model, lambda s, x=x: system.respond(x.embed(s))) for x in fields
        )
        return cls(parts, jnp.column_stack([*(x.gains for x in parts), *map(compute_columns, others)]))

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernel of each part."""
        return tuple(part.field.kernel for part in self.parts)

    @property
    def is_measured(self) -> Bool[Array, " data"]:
        """False for the data that are pure noise."""
        return jnp.any(self.weights != 0, 1)

    @property
    def positions(self) -> Float[Array, "data coordinate"]:
        """Each datum's scaled location in the first part that it measures. The parts lie side by side."""
        points = [part.locations * part.field.scales for part in self.parts]
        if len(points) == 1:
            return points[0]
        width, start, shifted = max(x.shape[1] for x in points), 0, []
        for x in points:
            padded = jnp.pad(x - x.min(0), [(0, 0), (0, width - x.shape[1])])
            shifted.append(padded.at[:, 0].add(start))
            start += 2 * padded.max()
        return jnp.select([part.gains[:, None] != 0 for part in self.parts], shifted, shifted[-1])

    @property
    def group_shape(self) -> tuple[int, int]:
        """The members and the neighbours of a group."""
        return get_group_shape(len(self.weights), max(part.field.dimension for part in self.parts))

    def find_groups(self) -> Groups:
        """Return the groups of the measured data, for a preconditioner."""
        shape, is_harmonic = self.group_shape, isinstance(self.parts[0].field.factors[0].root, HarmonicRoot)
        shape = HARMONIC_GROUP_SHAPE if is_harmonic and shape == GROUP_SHAPES[2] else shape
        return group_points(self.positions, self.is_measured, shape)

    def locate(self, index: Int[Array, "*datum"]) -> list[Locations]:
        """Return the locations of these data in each part."""
        return [part.field.locate(part.index.at[index].get(mode="clip")) for part in self.parts]

    def compute_block(self, index: Int[Array, " datum"]) -> Float[Array, "datum datum"]:
        """Return the covariance of these data. An index beyond the last gives pure noise."""
        weights = self.weights.at[index].get(mode="fill", fill_value=0)
        return compute_data_block(self.kernels, self.locate(index), weights, jnp.ones(len(index)))


def compute_data_block(
    kernels: tuple[Kernel, ...],
    locations: list[Locations],
    weights: Float[Array, "datum weight"],
    variances: Float[Array, " datum"],
) -> Float[Array, "datum datum"]:
    """Return the covariance of data with these `weights` and noise `variances`."""
    block, columns = jnp.eye(len(weights)) * variances, weights[:, len(kernels) :]
    for k, (kernel, x) in enumerate(zip(kernels, locations, strict=True)):
        block += weights[:, k, None] * compute_block(kernel, x) * weights[:, k]
    return block + matmul(columns, columns.T) if columns.size else block
