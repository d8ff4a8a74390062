"""Batched norms against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.linalg.dense import MAX_BATCH_ENTRIES
from jaxinv.linalg.sums_of_squares import accumulate_norm, compute_batched_norm


@pytest.mark.parametrize("batch_size", [3, 100])
def test_batched_norm_neither_overflows_nor_counts_padding(rng, batch_size):
    terms, units = rng.normal(size=(7, 3)), np.array([1e-200, 1, 1e200])
    compute_norm = jax.jit(lambda x: compute_batched_norm(lambda j: x[j], 7, MAX_BATCH_ENTRIES // batch_size))
    assert_allclose(compute_norm(terms * units), np.linalg.norm(terms, axis=0) * units)


def test_accumulated_norm_of_a_pytree(rng):
    terms = rng.normal(size=(5, 3))
    norms = jax.jit(lambda rows: accumulate_norm(lambda x: {"a": 2 * x}, rows))(terms)
    assert_allclose(norms["a"], 2 * np.linalg.norm(terms, axis=0))
