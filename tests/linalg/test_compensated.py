"""Compensated float32 arithmetic against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxinv.linalg.compensated import Pair, add_exactly, compute_conversion_error, make_pair

pytestmark = pytest.mark.usefixtures("float32")


def split_float64(x):
    high = x.astype(np.float32)
    return Pair(high, (x - high).astype(np.float32))


def sum_in_float64(pair):
    return np.asarray(pair.high, float) + np.asarray(pair.low, float)


def test_two_sum_is_exact(rng):
    a, b = (rng.normal(size=(2, 100)) * 10 ** rng.uniform(-2, 2, (2, 100))).astype(np.float32)
    assert_array_equal(sum_in_float64(jax.jit(add_exactly)(a, b)), a.astype(float) + b)


@pytest.mark.parametrize("column_count", [3, 12])
def test_product_has_twice_the_precision_of_float32(rng, column_count):
    offset, matrix, vector = (rng.normal(size=shape) for shape in (4, (4, column_count), column_count))
    result = jax.jit(Pair.add_product)(*map(split_float64, (offset, matrix, vector)))
    assert_allclose(sum_in_float64(result), offset + matrix @ vector, atol=1e-12, rtol=0)


def test_conversion_error_restores_float64_values():
    original = np.array([1e8 + 0.3, 0.1, np.nan, np.inf])
    converted = jnp.asarray(original)
    error = compute_conversion_error(original, converted)
    assert_allclose(sum_in_float64(Pair(converted, error)), original, rtol=1e-14)
    assert_array_equal(error[2:], 0)


def test_stale_conversion_error_is_discarded():
    high = jnp.ones(2)
    assert_array_equal(make_pair(high, jnp.array([2.0**-30, 0.5])).low, [2.0**-30, 0])
    assert_array_equal(make_pair(high, jnp.full(3, 2.0**-30)).low, [0, 0])
