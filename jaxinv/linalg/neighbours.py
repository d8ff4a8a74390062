"""A coarse-to-fine ordering of points, in groups, with each group's nearest predecessors.

Points are ranked along a Hilbert curve. Those whose rank is an odd multiple of `2^j` form level `j`, which
covers the points evenly, and higher levels come first. A node is a run of ranks that holds one group of a
level and as many points of higher levels. The nodes form a binary tree, so the neighbours of a node are found
among the children of its parent's neighbours. All shapes are static, and the time is linear but for one sort.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

NODES_PER_CHUNK = 256  # searched at once, which bounds the memory
SAMPLES_PER_NODE = 4  # points that represent a node, whose run of the curve may cross a gap
CODE_BITS = 30
SCALE_RANK = 4  # the neighbour whose distance is the unit for a point
MIN_SQUARED_DISTANCE = 1e-12  # that unit among duplicate points


class Groups(NamedTuple):
    """Indices in the ranked points. An index of `len(points)` marks an unused slot."""

    members: Int[Array, "group member"]
    neighbours: Int[Array, "group neighbour"]
    """Points that precede all the group's members."""

    @property
    def columns(self) -> Int[Array, "group column"]:
        """The neighbours, followed by the members."""
        return jnp.concatenate([self.neighbours, self.members], 1)


def rank_points(points: Float[Array, "point axis"], is_valid: Bool[Array, " point"]) -> Int[Array, " point"]:
    """Return the indices of the valid points along a Hilbert curve, followed by those of the others."""
    bit_count = CODE_BITS // points.shape[1]
    offsets = jnp.where(is_valid[:, None], points - jnp.where(is_valid[:, None], points, jnp.inf).min(0), 0)
    extent = jnp.maximum(offsets.max(), jnp.finfo(points.dtype).tiny)
    cells = jnp.minimum((offsets / extent * 2**bit_count).astype(jnp.uint32), 2**bit_count - 1)
    return jnp.argsort(jnp.where(is_valid, _encode_hilbert(cells.T, bit_count), np.uint32(2**CODE_BITS)))


def _encode_hilbert(cells: UInt32[Array, "axis point"], bit_count: int) -> UInt32[Array, " point"]:
    """Return each cell's distance along the curve (Skilling 2004, with the Gray code undone at the end)."""

    def add_digit(i: Array, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        x, code = state
        bit = jnp.uint32(1 << (bit_count - 1)) >> i.astype(jnp.uint32)
        for axis in range(len(x)):
            is_set = x[axis] & bit != 0
            code = code << 1 | (is_set ^ (code & 1))
            exchanged = jnp.where(is_set, 0, (x[0] ^ x[axis]) & (bit - 1))
            x[axis] ^= exchanged
            x[0] ^= jnp.where(is_set, bit - 1, exchanged)
        return x, code

    return jax.lax.fori_loop(0, bit_count, add_digit, (list(cells), jnp.zeros_like(cells[0])))[1]


def find_groups(
    points: Float[Array, "point axis"], valid_count: Int[Array, ""], group_size: int, neighbour_count: int
) -> Groups:
    """Group the first `valid_count` of these ranked `points`, and find each group's nearest predecessors."""
    count, span = len(points), 2 * group_size
    top_level = max(math.ceil(math.log2(count / span)), 0)
    node_counts = [math.ceil(count / (span << level)) for level in range(top_level, -1, -1)]
    starts, depths = np.cumsum([0, *node_counts]), np.repeat(np.arange(top_level + 1), node_counts)
    indices = np.arange(starts[-1]) - starts[depths]
    parents = starts[np.maximum(depths - 1, 0)] + indices // 2
    table = jnp.asarray(np.stack([top_level - depths, indices, parents]), jnp.int32)
    beam_width = 2 * math.ceil(neighbour_count / group_size) + 8
    coordinates = points.T.astype(jnp.float32)

    def get_ranks(level: Array, nodes: Array, slots: np.ndarray) -> Array:
        ranks = (nodes[..., None] * span + slots.astype(np.int32)) << level
        return jnp.where((nodes[..., None] >= 0) & (ranks < valid_count), ranks, count)

    def compute_distances(candidates: Array, targets: Array) -> Array:
        """Return the squared distances, with the shape `(target, candidate)`."""
        squares = sum(
            (x.at[candidates].get(mode="clip") - x.at[targets].get(mode="clip")[:, None]) ** 2
            for x in coordinates
        )
        return jnp.where((candidates < count) & (targets[:, None] < count), squares, jnp.inf)

    def select_nearest(candidates: Array, distances: Array, k: int, unused: int) -> Array:
        """Distances are relative to each target's own nearest, so an isolated one gets neighbours too."""
        nearest = -jax.lax.top_k(-distances, SCALE_RANK)[0]
        scales = jnp.where(nearest < jnp.inf, nearest, 0).max(1, keepdims=True) + MIN_SQUARED_DISTANCE
        closeness, index = jax.lax.top_k(-(distances / scales).min(0), k)
        return jnp.where(closeness > -jnp.inf, candidates[index], unused)

    def search_node(beams: Array, node: Array) -> tuple[Array, Groups]:
        level, index, parent = table[:, node]
        children = (2 * beams[parent][:, None] + np.arange(2, dtype=np.int32)).ravel()
        slots = np.arange(SAMPLES_PER_NODE) * span // SAMPLES_PER_NODE
        targets = get_ranks(level, index, np.arange(span))
        distances = compute_distances(get_ranks(level, children, slots).ravel(), targets)
        beam = select_nearest(children, distances.reshape(span, len(children), -1).min(2), beam_width, -1)
        members, candidates = (
            get_ranks(level, index, np.arange(1, span, 2)),
            get_ranks(level, beam, np.arange(span)),
        )
        precedes = (np.arange(span) % 2 == 0) | (beam[:, None] < index)
        candidates = jnp.where(precedes, candidates, count).ravel()
        neighbours = select_nearest(
            candidates, compute_distances(candidates, members), neighbour_count, count
        )
        return beam, Groups(members, neighbours)

    chunk_size = min(NODES_PER_CHUNK, len(depths))
    chunk_starts, done = [], 0
    while done < len(depths):  # a node is done after a pass in which its parent already was
        chunk_starts.append(min(done, len(depths) - chunk_size))
        done = min(int(np.searchsorted(parents, done)) if done else 1, chunk_starts[-1] + chunk_size)

    def search_chunk(state: tuple[Array, Groups], start: Array) -> tuple[tuple[Array, Groups], None]:
        results = jax.vmap(search_node, (None, 0))(state[0], start + np.arange(chunk_size))
        state = jax.tree.map(
            lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, start, 0), state, results
        )
        return state, None

    beams = jnp.full((len(depths), beam_width), -1, jnp.int32).at[0, 0].set(0)
    unused = Groups(*(jnp.full((len(depths), n), count, jnp.int32) for n in (group_size, neighbour_count)))
    (_, groups), _ = jax.lax.scan(search_chunk, (beams, unused), jnp.asarray(chunk_starts))
    first = Groups(
        get_ranks(jnp.int32(top_level), jnp.zeros(1, jnp.int32), np.arange(0, span, 2)), unused[1][:1]
    )
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, groups)
