"""Interpolation on the sphere: linear along the two nearest rings, and between them."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.spaces.sphere import Sphere


def find_sphere_taps(
    space: Sphere, points: Float[Array, "data 2"]
) -> tuple[Int[Array, "data 4"], Float[Array, "data 4"]]:
    """Return the flat pixels about each latitude and longitude, in degrees, and their weights.

    Beyond the outermost ring, the second ring is that one itself, across the pole.
    """
    rings, (latitudes, longitudes) = space.rings, jnp.deg2rad(points).T
    order = np.argsort(rings.latitudes)
    ordered = rings.latitudes[order]
    edges = jnp.asarray(np.r_[-np.pi - ordered[0] - 1e-6, ordered, np.pi - ordered[-1] + 1e-6])
    lower = jnp.clip(jnp.searchsorted(edges, latitudes, "right") - 1, 0, len(order))[:, None]
    rise = (latitudes[:, None] - edges[lower]) / (edges[lower + 1] - edges[lower])
    sides = lower + np.arange(2)
    ring = jnp.asarray(np.pad(order, 1, "edge"))[sides]
    counts, turns = jnp.asarray(rings.counts)[ring], 0.5 * (sides % (len(order) + 1) == 0)
    positions = counts * ((longitudes[:, None] - jnp.asarray(rings.starts)[ring]) / (2 * np.pi) + turns)
    left = jnp.floor(positions)
    columns = (left.astype(int)[..., None] + np.arange(2)) % counts[..., None]
    offsets = rings.counts.cumsum() - rings.counts
    pixels = jnp.asarray(np.argsort(offsets[rings.indices] + rings.positions))[
        jnp.asarray(offsets)[ring][..., None] + columns
    ]
    weights = jnp.hstack([1 - rise, rise])[..., None] * jnp.stack(
        [1 - positions + left, positions - left], -1
    )
    return pixels.reshape(-1, 4), weights.reshape(-1, 4)
