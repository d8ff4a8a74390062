"""The positions of data that sample a field on a grid, and the prior covariance of such data."""

import functools
import itertools
import math
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import reshape_along_axis
from jaxinv.fields.grid_field import GridField
from jaxinv.likelihoods.noise import DiagonalNoise
from jaxinv.problem.indexed_data import is_pointwise_term
from jaxinv.problem.linear_system import LinearSystem, SensorTerm
from jaxinv.spaces.embedding import DenseGrid, get_padded_axes

MAX_PADDED_AXIS_LENGTH = 2**17  # the table of lags takes about 3 kB for each pixel of such an axis


def has_positions(system: LinearSystem) -> bool:
    """Return whether each real datum is proven to be a pixel of one field, or its multilinear interpolant."""
    field = system.source
    if not isinstance(field, GridField) or isinstance(field.grid, DenseGrid):
        return False
    if any(field.grid.shape[axis] > MAX_PADDED_AXIS_LENGTH for axis in get_padded_axes(field.grid)):
        return False

    def is_sample(term: SensorTerm) -> bool:
        is_real = isinstance(term.noise, DiagonalNoise) and not jnp.iscomplexobj(term.innovation)
        return (is_real and term.is_interpolation) or is_pointwise_term(term, field.compute_centre())

    return all(map(is_sample, system.terms))


class LocatedData(eqx.Module):
    """Whitened data as `gain * s(position)` plus unit noise, for a system that `has_positions`."""

    positions: Float[Array, "data axis"]
    """In pixels."""
    gains: Float[Array, " data"]
    """For the field divided by its `unit`; zero where nothing is measured."""
    is_interpolated: bool = eqx.field(static=True)

    @classmethod
    def from_system(cls, system: LinearSystem) -> "LocatedData":
        """Read the positions from the responses to a constant and to each coordinate."""
        field = system.source
        assert isinstance(field, GridField)
        shape, is_interpolated = field.grid.shape, any(term.is_interpolation for term in system.terms)

        def respond(axis: int, values: np.ndarray) -> Array:
            signal = jnp.broadcast_to(reshape_along_axis(field.unit * values, axis, len(shape)), shape)
            return system.respond(signal)

        gains, positions = respond(0, np.ones(1)), []
        for axis, (n, is_periodic) in enumerate(zip(shape, field.grid.periodic, strict=True)):
            position = respond(axis, np.arange(n))
            if is_periodic and is_interpolated:  # between the last pixel and the first, which is at `n`
                position += n * respond(axis, np.arange(n) == 0) * (respond(axis, np.arange(n) == n - 1) != 0)
            positions.append(jnp.clip(position / jnp.where(gains != 0, gains, 1), 0, n))
        return cls(jnp.stack(positions, 1), gains, is_interpolated)

    def compute_covariance(self, lags: Float[Array, " *lag"], index: Int[Array, " datum"]) -> Array:
        """Return the covariance of the data at `index`, from the field's `compute_lag_covariance`."""
        strides = np.array([math.prod(lags.shape[axis + 1 :]) for axis in range(lags.ndim)], np.int32)
        positions, gains = (x.at[index].get(mode="clip") for x in (self.positions, self.gains))
        limits = np.array(lags.shape) // 2 - 1
        pixels = jnp.minimum(jnp.floor(positions), limits) if self.is_interpolated else jnp.round(positions)
        offsets = jnp.sum(pixels.astype(jnp.int32) * strides, 1, dtype=jnp.int32)
        differences = offsets[:, None] - offsets + lags.size // 2

        def get_entries(shift: int) -> Array:
            return lags.ravel().at[differences + shift].get(mode="clip", wrap_negative_indices=False)

        if not self.is_interpolated:
            return gains[:, None] * get_entries(0) * gains + jnp.eye(len(index))
        # Along each axis, two pairs of taps differ by -1, 0 or 1 pixel more than their corners.
        factors = [
            {-1: jnp.outer(1 - t, t), 0: jnp.outer(t, t) + jnp.outer(1 - t, 1 - t), 1: jnp.outer(t, 1 - t)}
            for t in (positions - pixels).T
        ]
        terms = (
            functools.reduce(
                jnp.multiply, map(operator.getitem, factors, shifts), get_entries(int(strides @ shifts))
            )
            for shifts in itertools.product((-1, 0, 1), repeat=lags.ndim)
        )
        return gains[:, None] * sum(terms) * gains + jnp.eye(len(index))

    def select(self, index: Int[Array, " datum"]) -> "LocatedData":
        """Return the data at `index`."""
        return jax.tree.map(lambda x: x[index], self)
