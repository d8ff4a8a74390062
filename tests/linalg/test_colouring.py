"""Probe colourings, and the variance of a trace estimate."""

import itertools

import jax
import numpy as np
import pytest
import scipy.spatial.distance
from numpy.testing import assert_allclose

from jaxinv.linalg.colouring import assign_colours, compute_variance_moments, estimate_trace_error

compute_colours = jax.jit(assign_colours, static_argnums=(0, 1, 2))


@pytest.mark.parametrize(
    ("shape", "count", "min_distance"), [((32,), 8, 8), ((16, 16), 16, 3.1), ((8, 1, 8), 8, 2.8)]
)
def test_colours_are_balanced_and_separated(shape, count, min_distance):
    colours = np.asarray(compute_colours(shape, count, 0))
    assert np.bincount(colours.ravel()).tolist() == [colours.size // count] * count
    for colour in range(count):
        assert scipy.spatial.distance.pdist(np.argwhere(colours == colour)).min() >= min_distance


def test_layers_have_different_colours_at_each_index():
    assert np.all(np.asarray(compute_colours((16, 16), 16, 0)) != compute_colours((16, 16), 16, 1))


def test_variance_estimate_is_unbiased_over_all_pairs_of_probes(rng):
    matrix = rng.normal(size=(3, 3))
    signs = np.array(list(itertools.product([-1.0, 1.0], repeat=6))).reshape(-1, 2, 3)
    entries = signs * (signs @ (matrix + matrix.T))
    variances = np.asarray(jax.jit(jax.vmap(compute_variance_moments))(entries))[:, 0]
    assert_allclose(variances.mean(), entries.sum(axis=2).mean(axis=1).var())


def test_error_widens_when_one_term_dominates():
    errors = jax.jit(estimate_trace_error)(np.array([4.0, 4, 0]), np.array([0.0, 16, 0]))
    assert_allclose(errors, [2, 4, 0])
