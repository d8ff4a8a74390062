"""Searches among scattered points, by k-d trees on the host.

The groups are more compact, and their neighbours nearer, than those of `linalg.neighbours`, which runs on any
device. That saves up to three quarters of the steps on a sphere, and leaves nothing to compile.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import is_traced
from jaxinv.linalg.neighbours import Groups

ENTRIES_PER_QUERY = 2**21  # which bounds the memory

type Points = Float[Array, "point axis"]


def find_nearest(
    points: Points, is_valid: Bool[Array, " point"], targets: Array, count: int
) -> Int[Array, "target neighbour"]:
    """Return the `count` valid points nearest to each target, or `len(points)` where there are too few."""

    def query_tree(*arrays: np.ndarray) -> np.ndarray:
        points, is_valid, targets = map(_convert_array, arrays)
        index = np.append(np.flatnonzero(is_valid), len(points)).astype(np.int32)
        tree, parts = _build_tree(points[index[:-1]]), _split_queries(targets, count)
        return np.concatenate([index[tree.query(x, np.arange(count) + 1, workers=-1)[1]] for x in parts])

    result = jax.ShapeDtypeStruct((len(targets), count), jnp.int32)
    arguments = jax.lax.stop_gradient((points, is_valid, targets))
    return jax.pure_callback(query_tree, result, *arguments, vmap_method="sequential")


def group_points(
    points: Points, is_valid: Bool[Array | np.ndarray, " point"], shape: tuple[int, int], level_ratio: int = 4
) -> Groups:
    """Return groups of the valid points, from coarse to fine. `shape` counts the members and neighbours.

    Each level multiplies the number of points by `level_ratio`. Noisy data take the fewest steps with 4, and
    a smooth field with no noise needs 2.
    """
    count, search = len(points), functools.partial(_search_groups, shape=shape, level_ratio=level_ratio)
    if count <= shape[0]:
        indices = np.arange(count, dtype=np.int32)[None]
        members = (jnp if is_traced(is_valid) else np).where(is_valid, indices, count)
        return Groups(*jax.device_put((members, indices[:, :0])))
    if not is_traced((points, is_valid)):
        return jax.device_put(search(points, is_valid))
    result = Groups._make(jax.ShapeDtypeStruct((-(-count // shape[0]), n), jnp.int32) for n in shape)
    return jax.pure_callback(
        search, result, jax.lax.stop_gradient(points), is_valid, vmap_method="sequential"
    )


def _search_groups(points: Any, is_valid: Any, shape: tuple[int, int], level_ratio: int) -> Groups:
    points, order, (size, count) = _convert_array(points), np.flatnonzero(np.asarray(is_valid)), shape
    groups = Groups(*(np.full((-(-len(points) // size), n), len(points), np.int32) for n in shape))  # pyright: ignore
    edges = [len(order)]
    while edges[-1] > size:  # the earlier levels are an even subset of the points, in whole groups
        stop = edges[-1]
        edges.append(max(stop // level_ratio // size, 1) * size)
        level = order[:stop][_build_tree(points[order[:stop]], level_ratio).indices]
        is_coarse = np.diff((np.arange(stop + 1) + 0.5) * edges[-1] // stop) > 0
        fine = level[~is_coarse]
        order[:stop] = np.r_[level[is_coarse], fine[_partition_points(points[fine], size)]]
    groups.members.ravel()[: len(order)] = order  # pyright: ignore
    indices = np.append(order, len(points))
    for stop, start in itertools.pairwise(edges):
        # The finest level is the most costly, and needs its distant neighbours least.
        query_count = size + (count // 2 if stop == len(order) else count)
        ranks = _find_predecessors(points[order[:stop]], start, shape, query_count)
        groups.neighbours[start // size :][: len(ranks)] = indices[np.where(ranks < stop, ranks, len(order))]  # pyright: ignore
    return groups


def _partition_points(points: np.ndarray, size: int) -> np.ndarray:
    """Return an order in which each run of `size` points is a cell of a k-d tree."""
    order, edges = np.arange(len(points)), np.array([0, -(-len(points) // size)])
    while len(edges) <= edges[-1]:
        starts, ordered = edges[:-1] * size, points[order]
        low = np.minimum.reduceat(ordered, starts)
        extents = np.maximum.reduceat(ordered, starts) - low
        cells = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(points)))
        widest = np.arange(len(starts)), extents.argmax(1)
        offsets = ordered[np.arange(len(points)), widest[1][cells]] - low[widest][cells]
        order = order[
            np.argsort(2 * cells + offsets / np.maximum(extents[widest], 1e-300)[cells], stable=True)
        ]
        edges = np.union1d(edges, (edges[:-1] + edges[1:]) // 2)
    return order


def _find_predecessors(
    points: np.ndarray, start: int, shape: tuple[int, int], query_count: int
) -> np.ndarray:
    """Return `count` earlier points for each group from `start` on, or `len(points)` if there are too few.

    Each is scored by its best rank among the nearest predecessors of a member, so an isolated member gets
    neighbours too.
    """
    tree, unused, (size, count) = _build_tree(points), len(points), shape
    members = np.arange(start, unused + (start - unused) % size).clip(max=unused - 1).reshape(-1, size)

    def select_neighbours(members: np.ndarray) -> np.ndarray:
        nearest = tree.query(points[members], query_count, workers=-1)[1]
        is_earlier = nearest < members[:, :1, None]
        keys = np.where(is_earlier, nearest, unused) * query_count + is_earlier.cumsum(2) - is_earlier
        candidates, scores = np.divmod(np.sort(keys.reshape(len(members), -1)), query_count)
        is_new = (np.diff(candidates, prepend=-1) > 0) & (candidates < unused)
        keys = np.where(is_new, scores * (unused + 1) + candidates, query_count * (unused + 1) + unused)
        return np.sort(keys)[:, :count] % (unused + 1)

    return np.concatenate([select_neighbours(x) for x in _split_queries(members, size * query_count)])


def _build_tree(points: np.ndarray, leaf_size: int = 10) -> Any:
    from scipy.spatial import KDTree  # its import takes 0.2 s

    return KDTree(points, leaf_size)


def _split_queries(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(rows, max(min(1 + len(rows) * width // ENTRIES_PER_QUERY, len(rows)), 1))


def _convert_array(array: Any) -> np.ndarray:
    """Coordinates that are not finite are a fault that the caller reports."""
    return np.nan_to_num(np.asarray(array, np.float64), posinf=0, neginf=0)
