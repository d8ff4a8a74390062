"""The synthesis of real spherical harmonics on rings of equally spaced pixels.

Coefficient `ℓ² + ℓ + m` multiplies `√2 P_ℓm cos mφ` for `m > 0`, `P_ℓ0` for `m = 0`, and `√2 P_ℓ|m| sin |m|φ`
for `m < 0`, which are orthonormal on the unit sphere. The sum over `ℓ` is a product with a table that both
hemispheres share. The sum over `m` is Bluestein's convolution, which has one size whatever a ring's length.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Complex, Float, Int

from jaxinv.core.arrays import get_shapes

BLOCK_COUNT = 8  # of orders `m`, each of which omits the degrees below its first: 56% of a full table


class Rings(NamedTuple):
    """Pixel `p` is at the longitude `starts[r] + 2π positions[p] / counts[r]` of ring `r = indices[p]`."""

    latitudes: Float[np.ndarray, " ring"]
    """In radians, ascending or not."""
    counts: Int[np.ndarray, " ring"]
    starts: Float[np.ndarray, " ring"]
    indices: Int[np.ndarray, " pixel"]
    positions: Int[np.ndarray, " pixel"]


class RingSpace(Protocol):
    """A hashable space whose pixels lie on rings."""

    @property
    def rings(self) -> Rings:
        """Its rings."""
        ...


class Synthesis(NamedTuple):
    """The tables of one transform."""

    legendre: tuple[Float[Array, "order latitude degree"], ...]
    coefficient_indices: tuple[Int[Array, "order 2 degree"], ...]
    """For each block, those of the cosine and the sine; beyond the last where there is none."""
    ring_indices: Int[Array, " ring"]
    """Among the northern latitudes, followed by their mirror images."""
    input_chirps: Complex[Array, "ring order"]
    kernels: Complex[Array, "ring frequency"]
    output_chirps: Complex[Array, " pixel"]
    pixel_indices: Int[Array, " pixel"]

    def __call__(self, coefficients: Float[Array, " coefficient"]) -> Float[Array, " pixel"]:
        """Return the flat map of these coefficients."""
        blocks = []
        for table, index in zip(self.legendre, self.coefficient_indices, strict=True):
            rows = coefficients.at[index].get(mode="fill", fill_value=0)
            parity = 1 - 2 * ((np.arange(len(index))[:, None, None] + np.arange(index.shape[2])) % 2)
            blocks.append(
                jnp.einsum("mcl,mrl->mcr", jnp.hstack([rows, parity * rows]), table, precision="highest")
            )
        cosines, sines = jnp.concatenate(jnp.split(jnp.concatenate(blocks), 2, 1), 2).transpose(1, 2, 0)
        modes = jax.lax.complex(cosines, -sines)[self.ring_indices] * self.input_chirps
        sums = jnp.fft.ifft(jnp.fft.fft(modes, self.kernels.shape[1]) * self.kernels)
        values = sums.ravel().at[self.pixel_indices].get(mode="promise_in_bounds", unique_indices=True)
        return (values * self.output_chirps).real


def load_synthesis(space: RingSpace, lmax: int) -> Synthesis:
    """Return the transform up to the degree `lmax`."""
    return load_tables(_build_synthesis, space, lmax)


def load_tables(build: Callable[..., Any], *arguments: Any) -> Any:
    """Return the cached NumPy arrays `build(*arguments)`. As constants, they would slow the compiler."""
    tables = _convert_tables(build, jax.dtypes.canonicalize_dtype(float), *arguments)
    return jax.pure_callback(
        _get_callback(build, jax.dtypes.canonicalize_dtype(float), *arguments), get_shapes(tables)
    )


@functools.cache
def _get_callback(*key: Hashable) -> Callable[[], object]:
    """Return one object for each key, so that equal programs stay equal."""
    return lambda: _convert_tables(*key)


@functools.lru_cache(maxsize=6)
def _convert_tables(build: Callable[..., object], dtype: np.dtype, *arguments: Hashable) -> object:
    dtypes = {"f": dtype, "c": np.result_type(dtype, np.complex64), "i": np.int32}
    return jax.tree.map(lambda x: np.asarray(x, dtypes[x.dtype.kind]), build(*arguments))


def _build_synthesis(space: RingSpace, lmax: int) -> Synthesis:
    rings, orders = space.rings, np.arange(lmax + 1)
    northern, first, ring_indices = np.unique(np.abs(rings.latitudes).round(14), True, True)
    edges = np.unique(np.linspace(0, lmax + 1, min(BLOCK_COUNT, 1 + lmax // 24) + 1).round().astype(int))
    blocks = [orders[start:stop] for start, stop in itertools.pairwise(edges)]

    def list_coefficients(m: np.ndarray) -> np.ndarray:
        degrees, signed = orders[m[0] :], np.stack([m, np.where(m > 0, -m, lmax + 1)], 1)[..., None]
        return np.where(np.abs(signed) <= degrees, degrees**2 + degrees + signed, (lmax + 1) ** 2)

    def compute_chirps(k: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.exp(1j * np.pi * (k**2 % (2 * counts)) / counts)

    size, counts = scipy.fft.next_fast_len(int(lmax + rings.counts.max()), real=True), rings.counts[:, None]
    assert size is not None
    lags = (np.arange(size) + lmax) % size - lmax
    tables: Any = (
        tuple(tabulate_legendre(np.abs(rings.latitudes[first]), m, lmax) for m in blocks),
        tuple(map(list_coefficients, blocks)),
        ring_indices + len(northern) * (rings.latitudes < 0),
        compute_chirps(orders, counts)
        * np.exp(1j * orders * rings.starts[:, None])
        * np.where(orders, 2**0.5, 1),
        np.fft.fft(compute_chirps(lags, counts).conj()),
        compute_chirps(rings.positions, rings.counts[rings.indices]),
        rings.indices * size + rings.positions,
    )
    return Synthesis(*tables)


def tabulate_legendre(
    latitudes: np.ndarray, orders: np.ndarray, lmax: int
) -> Float[np.ndarray, "order latitude degree"]:
    """Return the normalised `P_ℓm`, with Condon and Shortley's phase, for the degrees from `orders[0]` on."""
    m, z = orders[:, None], np.sin(latitudes)
    factors = np.cumprod(np.r_[(4 * np.pi) ** -0.5, -np.sqrt(1 + 0.5 / np.arange(1, lmax + 1))])
    sectoral, table = factors[m] * np.cos(latitudes) ** m, np.zeros((len(m), len(z), lmax + 1 - orders[0]))
    previous, current, last_step = np.zeros_like(sectoral), np.zeros_like(sectoral), 0.0
    for degree in range(orders[0], lmax + 1):
        step = np.sqrt(np.maximum(degree**2 - m**2, 0) / (4 * degree**2 - 1))
        new = (z * current - last_step * previous) / np.where(step > 0, step, 1)
        previous, current, last_step = current, np.where(m == degree, sectoral, new), step
        table[..., degree - orders[0]] = current
    table[np.abs(table) < 1e-30] = 0  # subnormal numbers are slow
    return table
