"""`Interpolate` on periodic axes, at edges and at duplicate points."""

import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxinv as ji


def test_periodic_axes_wrap(rng):
    grid = ji.Grid((5, 4, 1), spacing=0.5, periodic=(True, False, False), origin=1.0)
    s, pixels = rng.normal(size=grid.shape), rng.uniform([-12, 0, 0], [12, 3, 0], (30, 3))
    expected = scipy.ndimage.map_coordinates(s, pixels.T, order=1, mode="grid-wrap")
    assert_allclose(ji.Interpolate(grid, 1 + pixels / 2)(s), expected, atol=1e-12)
    assert_allclose(jax.jit(lambda x: ji.Interpolate(grid, x)(s))(1 + pixels / 2), expected, atol=1e-12)


@pytest.mark.parametrize("n", [1, 2, 7])
def test_periodic_cubic_matches_tiled_signal(n, rng):
    s, x = rng.normal(size=n), rng.uniform(-n, 2 * n, 20)
    expected = ji.Interpolate(ji.Grid(7 * n, origin=-3 * n), x, order=3)(np.tile(s, 7))
    assert_allclose(ji.Interpolate(ji.Grid(n, periodic=True), x, order=3)(s), expected, atol=1e-12)


@pytest.mark.parametrize("n", [2, 3, 8])
def test_cubic_reproduces_polynomials_up_to_the_edges(n, rng):
    polynomial, x = np.poly1d(rng.normal(size=min(n, 4))), np.linspace(0, n - 1, 30)
    assert_allclose(ji.Interpolate(ji.Grid(n), x, order=3)(polynomial(np.arange(n))), polynomial(x))


def test_points_within_rounding_of_edge_are_accepted():
    grid, s = ji.Grid(4, spacing=0.3, origin=0.1), np.arange(4.0)
    edges = np.array([np.nextafter(0.1, 0), np.nextafter(1.0, 2)])
    for points in (edges, edges.astype(np.float32)):
        assert_allclose(ji.Interpolate(grid, points)(s), [0, 3], atol=1e-6)
    evaluate = jax.jit(lambda x: (ji.Interpolate(grid, x)(s), ji.Interpolate(grid, x).faults()))
    values, faults = evaluate(edges)
    assert_allclose(values, [0, 3], atol=1e-12)
    assert not any(faults.values())
    values, faults = evaluate(np.array([0.4, 1.001]))
    assert_allclose(values, [1, np.nan])
    assert [applies for message, applies in faults.items() if "outside" in message] == [True]


def test_gradients_at_pixels_and_edges_are_one_sided():
    gradient = jax.jit(jax.grad(lambda x: ji.Interpolate(ji.Grid(3, spacing=0.5), x)([0, 1, 3]).sum()))
    assert_allclose(gradient(np.array([0, 0.5, 1])), [2, 4, 4])


def test_adjoint_sums_duplicate_points():
    _, transpose = jax.vjp(ji.Interpolate(ji.Grid(3), [1, 1]), np.zeros(3))
    assert_array_equal(transpose(np.array([1.0, 3.0]))[0], [0, 4, 0])
