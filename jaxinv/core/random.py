"""Random keys held as plain integers, which a result can store, save and compare."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Key, UInt32

type Seed = UInt32[Array, "2"]

FIXED_SEED: Any = np.array([0x243F6A88, 0x13198A2E], np.uint32)
"""For probes that need no key. They are digits of π, and any value would do."""


def make_seed(key: Key[Array, ""]) -> Seed:
    """Return a seed that depends on `key`, which may be of any implementation."""
    return jax.random.bits(key, (2,), "uint32")


def get_seed(key: Key[Array, ""]) -> Seed:
    """Invert `make_key`. Unlike `make_seed`, it compiles no generator."""
    return jax.random.key_data(key)[-2:]


def make_key(seed: Seed) -> Key[Array, ""]:
    """Return the key of `seed`, whatever JAX's default implementation is."""
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def draw_signs(seed: Seed, stream: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return random signs, which are independent for each integer `stream`.

    They are the top bit of two rounds of MurmurHash3's finaliser. That suffices for probes, and compiles to
    one kernel, where each call of `jax.random` takes about 0.1 s on a CPU.
    """

    def mix_bits(x: Array) -> Array:
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = mix_bits(mix_bits(counter + seed[0]) ^ mix_bits(seed[1] + jnp.asarray(stream, jnp.uint32)))
    return jnp.where(bits >> 31, -1, 1).astype(dtype)
