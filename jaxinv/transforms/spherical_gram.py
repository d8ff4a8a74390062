"""The matrix `Y^T diag(w) Y` of the real spherical harmonics `Y`, for any weight `w` on each pixel.

Each harmonic is `P_ℓm(ring) t_m(φ)`, so the sums over the pixels of a ring need only the pairs of orders.
That leaves `rings × lmax⁴` operations, where a product with `Y` takes `pixels × lmax⁴`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import matmul
from jaxinv.transforms.spherical import RingSpace, load_tables, tabulate_legendre


class _Tables(NamedTuple):
    legendre: Float[Array, "order ring degree"]
    """For the orders from `-lmax` to `lmax`."""
    longitudes: Float[Array, "ring position"]
    pixels: Int[Array, "ring position"]
    """Beyond the last where a ring has ended."""


def compute_harmonic_gram(
    space: RingSpace, lmax: int, weights: Float[Array, " pixel"]
) -> Float[Array, "coefficient coefficient"]:
    """Return `Y^T diag(weights) Y`, which is linear in `weights`."""
    legendre, longitudes, pixels = load_tables(_build_tables, space, lmax)
    orders, indices = np.arange(-lmax, lmax + 1), np.arange((lmax + 1) ** 2)
    degrees = np.sqrt(indices).astype(int)
    rows = indices - degrees**2 - degrees + lmax  # of each coefficient's order
    waves = jnp.cos(longitudes[..., None] * orders + np.pi / 2 * (orders < 0)) * np.where(orders, 2**0.5, 1)
    weighted = waves * weights.at[pixels].get(mode="fill", fill_value=0)[..., None]
    pairs, columns = matmul(weighted.mT, waves).transpose(1, 0, 2), legendre[rows, :, degrees].T
    blocks = jax.lax.map(lambda x: matmul(x[0].T, x[1][:, rows] * columns), (legendre, pairs))
    return blocks[rows, degrees]


def _build_tables(space: RingSpace, lmax: int) -> _Tables:
    latitudes, counts, starts, indices, positions = space.rings
    pixels = np.full((len(counts), counts.max()), len(indices))
    pixels[indices, positions] = np.arange(len(indices))
    tables: Any = (
        tabulate_legendre(latitudes, np.arange(lmax + 1), lmax)[np.abs(np.arange(-lmax, lmax + 1))],
        starts[:, None] + 2 * np.pi * np.arange(counts.max()) / counts[:, None],
        pixels,
    )
    return _Tables(*tables)
