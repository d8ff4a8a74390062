"""Lanczos quadrature of the matrix logarithm against an eigendecomposition."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxinv.linalg.lanczos import probe_logarithm

SIZE = 20


@jax.jit
def probe_matrix(matrix, probe, tolerance):
    return probe_logarithm(lambda x: matrix @ x, probe, tolerance)


@pytest.fixture
def problem(rng):
    basis, eigenvalues = scipy.stats.ortho_group.rvs(SIZE, random_state=rng), np.geomspace(0.1, 100, SIZE)
    return basis * eigenvalues @ basis.T, basis * np.log(eigenvalues) @ basis.T, rng.choice([-1.0, 1.0], SIZE)


@pytest.mark.parametrize("tolerance", [0.1, 1e-8])
def test_value_is_within_the_reported_bias(problem, tolerance):
    matrix, logarithm, probe = problem
    result = probe_matrix(matrix, probe, tolerance)
    assert abs(result.value - probe @ logarithm @ probe) <= result.bias <= SIZE * (tolerance + 2e-7)


def test_entries_match_up_to_a_constant(problem):
    matrix, logarithm, probe = problem
    difference = np.asarray(probe_matrix(matrix, probe, 1e-8).entries) - probe * (logarithm @ probe)
    assert_allclose(difference, difference.mean(), atol=0.005, rtol=0)


def test_zero_probe_gives_zero(problem):
    result = probe_matrix(problem[0], np.zeros(SIZE), 1e-8)
    assert result.value == 0 and not np.any(result.entries)


def test_indefinite_matrix_gives_nan(problem):
    matrix, _, probe = problem
    assert np.isnan(probe_matrix(matrix - np.eye(SIZE), probe, 1e-8).value)
