"""Colours that keep neighbouring entries in different probes, and the error of a trace from such probes."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# The largest lattice generator that is tried. It is a chosen limit on the search time during tracing.
MAX_GENERATOR = 256
# The number of layers with distinct colour shifts, after which they repeat; a chosen limit.
MAX_LAYER_SHIFTS = 16


def assign_colours(shape: tuple[int, ...], count: int, layer: int = 0) -> Int[Array, " *shape"]:
    """Return each entry's colour, below `count`. Arrays that are coupled should differ in `layer`.

    The colours form a slanted lattice, so that no row, column or regular stride has few of them.
    """
    steps, shifts = _select_lattice(shape, count)
    terms = zip(np.indices(shape, sparse=True), steps, strict=True)
    total = sum(jnp.asarray(index * step % count, jnp.int32) for index, step in terms)
    return jax.lax.rem(jnp.asarray(total + shifts[layer % len(shifts)], jnp.int32), np.int32(count))


def assign_periodic_colours(shape: tuple[int, ...], period: int) -> Int[Array, " *shape"]:
    """Return each entry's position within its cell, where cells of at most `period` entries tile each axis.

    Unlike those of `assign_colours`, entries of one colour are also apart across a periodic boundary. The
    colours are below the product of `min(n, period)` over the axes.
    """
    colours = jnp.zeros((), jnp.int32)
    for index, n in zip(np.indices(shape, sparse=True), shape, strict=True):
        cell_count = math.ceil(n / period)
        cell_start = -(-(index * cell_count // n) * n // cell_count)
        colours = colours * min(n, period) + (index - cell_start).astype(np.int32)
    return colours


def compute_variance_moments(entries: Float[Array, "probe entry"]) -> Float[Array, " 2"]:
    """Return two sums, additive over independent probes, from which `estimate_trace_error` works.

    Each row of `entries` is `z * M z`, for a symmetric `M` and independent signs `z` on the same entries.
    Entry `i` has the variance `Σ M_ij²` over the other entries `j` of its colour, and the trace has twice
    the sum of those. So the first sum is an unbiased variance of the rows' mean trace, with many more
    degrees of freedom than the scatter of their traces. The second sum is of the squares of its terms.
    """
    terms = 2 * jnp.var(entries, axis=0, ddof=1) / len(entries)
    return jnp.stack([terms.sum(), jnp.sum(terms**2)])


def estimate_trace_error(variance: Float[Array, ""], square_sum: Float[Array, ""]) -> Float[Array, ""]:
    """Return the standard error, widened like Student's t where few terms dominate the `variance`."""
    concentration = square_sum / jnp.where(variance > 0, variance, 1) ** 2
    return jnp.sqrt(variance) * (1 + concentration)


@functools.cache
def _select_lattice(shape: tuple[int, ...], count: int) -> tuple[list[int], list[int]]:
    """Return the colour steps `1, g, g², ...` along the axes, and a colour shift for each layer.

    The generator `g` and the shifts maximise the distance between entries of the same colour.
    """
    long_axes = [axis for axis, n in enumerate(shape) if n > 1]
    radius = math.ceil(count ** (1 / max(len(long_axes), 1))) + 1
    offsets = np.array(list(itertools.product(range(-radius, radius + 1), repeat=len(long_axes))), int)
    squared_lengths = np.sum(offsets**2, axis=1)

    def compute_distances(generator: int) -> np.ndarray:
        """Return the squared distance from an entry of colour 0 to the nearest other one of each colour."""
        nearest, steps = (
            np.full(count, squared_lengths.max() + 1),
            np.array([pow(generator, axis, count) for axis in range(len(long_axes))], int),
        )
        np.minimum.at(
            nearest, (offsets @ steps % count)[squared_lengths > 0], squared_lengths[squared_lengths > 0]
        )
        return nearest

    generator = max(
        (
            generator
            for generator in range(1, min(count, MAX_GENERATOR) + 1)
            if math.gcd(generator, count) == 1
        ),
        key=lambda generator: compute_distances(generator)[0],
    )
    separations, shifts = compute_distances(generator) * (np.arange(count) > 0), [0]
    for _ in range(min(count, MAX_LAYER_SHIFTS) - 1):
        shifts.append(int(np.min([np.roll(separations, shift) for shift in shifts], axis=0).argmax()))
    return [
        pow(generator, long_axes.index(axis), count) if axis in long_axes else 0 for axis in range(len(shape))
    ], shifts
