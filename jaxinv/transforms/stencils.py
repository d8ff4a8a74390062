"""Weighted sums of a few pixels per datum, evaluated in bounded memory. A tap is one term of a sum."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int, Shaped

from jaxinv.tracing.linear_pair import LinearMap, apply_linear_pair, get_cached_partial

# Bounds the taps that are evaluated without a loop. A chosen limit: 32 MiB for each float64 temporary.
MAX_UNBLOCKED_TAPS = 2**22
# The target size of a block on a small field. A chosen value that amortises the loop overhead with
# temporaries of 2 MiB.
MIN_TAPS_PER_BLOCK = 2**18


def gather_in_blocks(
    gather: LinearMap, tap_count: int, field: Inexact[Array, "*grid"], *rows: Shaped[Array, "data ..."]
) -> Inexact[Array, " data"]:
    """Return `gather(field, *rows)`, where datum `i` depends on row `i` and on `tap_count` pixels.

    XLA stores every tap before it scatters them, so large data sets are processed in blocks.
    """
    data_count = len(rows[0])
    if data_count * tap_count <= MAX_UNBLOCKED_TAPS:
        return gather(field, *rows)
    # The transpose may traverse the whole field once per block, so a block must cost more than that.
    block_count = min(data_count, -(-data_count * tap_count // max(MIN_TAPS_PER_BLOCK, 2 * field.size)))
    block_size = -(-data_count // block_count)
    padded_rows = [
        jnp.pad(x, [(0, block_count * block_size - data_count)] + [(0, 0)] * (x.ndim - 1), "edge")
        for x in rows
    ]
    blocks = [x.reshape(block_count, block_size, *x.shape[1:]) for x in padded_rows]
    data = apply_linear_pair(
        get_cached_partial(_gather_blocks, gather),
        get_cached_partial(_scatter_blocks, gather, field.shape),
        field,
        *blocks,
    )
    return data.ravel()[:data_count]


def _gather_blocks(
    gather: LinearMap, field: Inexact[Array, "*grid"], *blocks: Shaped[Array, "block row ..."]
) -> Inexact[Array, "block row"]:
    """Return `gather` applied to each block in sequence."""
    return jax.lax.map(jax.checkpoint(lambda rows: gather(field, *rows)), blocks)


def _scatter_blocks(
    gather: LinearMap,
    shape: tuple[int, ...],
    data: Inexact[Array, "block row"],
    *blocks: Shaped[Array, "block row ..."],
) -> Inexact[Array, "*grid"]:
    """Return the transpose of `_gather_blocks` applied to `data`."""

    def add_block(field: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        return field + jax.linear_transpose(lambda x: gather(x, *block[1:]), field)(block[0])[0], None

    return jax.lax.scan(jax.checkpoint(add_block), jnp.zeros(shape, data.dtype), (data, *blocks))[0]


def sum_windows(
    field: Inexact[Array, "*grid"],
    corners: Sequence[Shaped[Array, " data"]],
    weights: Sequence[Float[Array, "data _width"]],
) -> Inexact[Array, " data"]:
    """Return `sum_ab weights[0][i, a] weights[1][i, b] field[corners[0][i] + a, corners[1][i] + b]`.

    The formula extends to any dimension. Every window must lie within `field`.
    """
    tap_count = math.prod(weight.shape[1] for weight in weights)
    return gather_in_blocks(
        _sum_window_block, tap_count, field, jnp.stack(corners, axis=1).astype(jnp.int32), *weights
    )


def _sum_window_block(
    field: Inexact[Array, "*grid"], corners: Int[Array, "data ndim"], *weights: Float[Array, "data _width"]
) -> Inexact[Array, " data"]:
    """Return `sum_windows` for one block of data."""
    axes = tuple(range(field.ndim))
    layout = jax.lax.GatherDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes)
    values = jax.lax.gather(field, corners, layout, [weight.shape[1] for weight in weights], mode="clip")
    for weight in weights:
        values = jnp.sum(values * jnp.expand_dims(weight, range(2, values.ndim)), axis=1)
    return values
