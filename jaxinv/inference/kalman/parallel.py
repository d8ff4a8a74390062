"""The square-root filter and smoother as associative scans, whose depth is logarithmic in time.

Two consecutive segments combine into one `Segment`. The prefix of a step gives the filter; its suffix gives
the likelihood of later data, which the smoother needs.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.inference.kalman.sequential import (
    FilterResult,
    Segment,
    add_roots,
    apply_measurements,
    centre_step,
    compute_smoothed_state,
    condition_segment,
    make_pseudo_measurements,
    make_segment,
    run_filter_step,
    select_centres,
    update_mean,
)
from jaxinv.inference.kalman.system import KalmanSystem
from jaxinv.linalg.small_matrices import multiply_small

# The number of steps that one block scans sequentially. It is a chosen trade-off: larger blocks add depth,
# and smaller ones add work to the doubling across blocks.
SCAN_BLOCK_SIZE = 8


def run_filter(system: KalmanSystem) -> FilterResult:
    """Run the square-root filter in parallel over time."""
    start = system.start

    def build_segment(t: Array) -> Segment:
        transition, measurements = system.get_step(t)
        return condition_segment(make_segment(transition), measurements)

    def filter_from_prefix(t: Array, prefix: Segment) -> FilterResult:
        (mean, root), _ = apply_measurements(
            start.mean, start.root, make_pseudo_measurements(prefix.residual_map)
        )
        matrix = prefix.affine[:, :-1]
        mean, root = (
            multiply_small(matrix, mean) + prefix.affine[:, -1],
            add_roots(multiply_small(matrix, root), prefix.root),
        )
        return run_filter_step(mean, root, *system.get_step(t))

    return jax.vmap(filter_from_prefix)(
        system.step_indices, _scan_exclusive(_combine_segments, jax.vmap(build_segment)(system.step_indices))
    )


def update_means(
    system: KalmanSystem, gains: Float[Array, "time sensor state"], variances: Float[Array, "time sensor"]
) -> tuple[Float[Array, "time state"], Float[Array, "time sensor"]]:
    """Return the filter's means and innovations from known gains, in parallel over time."""

    def update_step_mean(t: Array, mean: Array) -> tuple[Array, Array]:
        return update_mean(mean, *system.get_step(t), gains[t], variances[t])

    def linearise_step(t: Array) -> Segment:
        shift, linear = jax.linearize(lambda mean: update_step_mean(t, mean)[0], jnp.zeros_like(start))
        affine = jnp.column_stack(
            [jax.vmap(linear, out_axes=1)(jnp.eye(len(start), dtype=start.dtype)), shift]
        )
        return Segment(affine, affine[:, :0], affine[:0])

    def compose_segments(earlier: Segment, later: Segment) -> Segment:
        return earlier._replace(affine=_compose_affine(earlier.affine, later.affine))

    start = system.start.mean
    prefixes = _scan_exclusive(compose_segments, jax.vmap(linearise_step)(system.step_indices)).affine
    return jax.vmap(update_step_mean)(
        system.step_indices, multiply_small(prefixes[..., :-1], start) + prefixes[..., -1]
    )


def run_smoother(
    system: KalmanSystem, filtered: FilterResult
) -> tuple[Float[Array, "time state"], Float[Array, "time state state"]]:
    """Return the smoothed means and covariances, in parallel over time."""

    def build_segment(t: Array, previous_centre: Array, centre: Array) -> Segment:
        transition, measurements = centre_step(*system.get_step(t), previous_centre, centre)
        return condition_segment(make_segment(transition), measurements)

    centres = select_centres(system, filtered)
    segments = jax.vmap(build_segment)(system.step_indices, *centres)
    suffixes = _scan_exclusive(
        lambda later, earlier: _combine_segments(earlier, later), Segment(*(x[::-1] for x in segments))
    )
    return jax.vmap(compute_smoothed_state)(
        filtered.mean, filtered.root, suffixes.residual_map[::-1], centres[1]
    )


def _combine_segments(earlier: Segment, later: Segment) -> Segment:
    earlier, matrix = (
        condition_segment(earlier, make_pseudo_measurements(later.residual_map)),
        later.affine[:, :-1],
    )
    affine = _compose_affine(earlier.affine, later.affine)
    return Segment(affine, add_roots(multiply_small(matrix, earlier.root), later.root), earlier.residual_map)


def _compose_affine(earlier: Float[Array, "n n+1"], later: Float[Array, "n n+1"]) -> Float[Array, "n n+1"]:
    return multiply_small(later[:, :-1], earlier) + jnp.pad(later[:, -1:], ((0, 0), (len(later), 0)))


def _scan_exclusive(combine: Callable[[Segment, Segment], Segment], segments: Segment) -> Segment:
    """Return the exclusive prefix scan of `segments` under the associative operator `combine`.

    `lax.associative_scan` compiles `combine` twice for each doubling of the length. This compiles it three
    times in total: within short blocks, across the blocks by doubling, and to merge those two results.
    """
    length, size, dtype = *segments.root.shape[:2], segments.root.dtype
    block_count, combine = -(-length // SCAN_BLOCK_SIZE), jax.vmap(combine)
    identity = Segment(jnp.eye(size, size + 1, dtype=dtype), *(jnp.zeros_like(x[0]) for x in segments[1:]))

    def shift_blocks(series: Segment, offset: Array | int) -> Segment:
        is_padding = (jnp.arange(block_count) < offset)[:, None, None]
        return jax.tree.map(
            lambda fill, x: jnp.where(is_padding, fill, jnp.roll(x, offset, 0)), identity, series
        )

    def split_into_blocks(x: Array) -> Array:
        x = jnp.pad(x, ((0, block_count * SCAN_BLOCK_SIZE - length), (0, 0), (0, 0)))
        return x.reshape(block_count, SCAN_BLOCK_SIZE, *x.shape[1:]).swapaxes(0, 1)

    identities = jax.tree.map(lambda x: jnp.broadcast_to(x, (block_count, *x.shape)), identity)
    block_totals, inner_prefixes = jax.lax.scan(
        lambda a, b: (combine(a, b), a), identities, jax.tree.map(split_into_blocks, segments)
    )
    block_totals = jax.lax.fori_loop(
        0, (block_count - 1).bit_length(), lambda i, x: combine(shift_blocks(x, 1 << i), x), block_totals
    )
    block_prefixes = jax.tree.map(
        lambda x: jnp.repeat(x, SCAN_BLOCK_SIZE, axis=0)[:length], shift_blocks(block_totals, 1)
    )
    return combine(
        block_prefixes,
        jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(block_count * SCAN_BLOCK_SIZE, *x.shape[2:])[:length],
            inner_prefixes,
        ),
    )
