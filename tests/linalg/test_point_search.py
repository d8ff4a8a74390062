"""Groups of scattered points, against a search of all pairs."""

import jax
import numpy as np
import pytest
import scipy.spatial

from jaxinv.linalg.point_search import group_points


@pytest.mark.parametrize("dimension", [1, 2, 4])
@pytest.mark.parametrize("valid_count", [0, 5, 9, 333])
def test_groups_partition_the_points_and_hold_each_nearest_predecessor(rng, dimension, valid_count):
    points = rng.normal(size=(400, dimension)) ** 3
    is_valid = rng.permutation(400) < valid_count
    members, neighbours = map(np.asarray, group_points(points, is_valid, (8, 24)))
    np.testing.assert_array_equal(np.sort(members[members < 400]), np.flatnonzero(is_valid))
    distances, misses = scipy.spatial.distance.cdist(points, points), []
    for index in range(1, -(-valid_count // 8)):
        earlier, own = members[:index].ravel(), members[index][members[index] < 400]
        used = neighbours[index][neighbours[index] < 400]
        assert len(set(used)) == len(used) and set(used) <= set(earlier)
        misses.extend(~np.isin(earlier[distances[own][:, earlier].argmin(1)], used))
    assert sum(misses) <= 0.01 * len(misses)


def test_traced_and_duplicate_points_give_the_same_groups(rng):
    points, is_valid = rng.integers(3, size=(100, 2)).astype(float), rng.random(100) < 0.8
    expected = group_points(points, is_valid, (8, 16))
    actual = jax.jit(group_points, static_argnums=2)(points, is_valid, (8, 16))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert np.sum(expected.members < 100) == is_valid.sum()
