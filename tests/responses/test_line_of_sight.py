"""`LineOfSight` against closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji


def test_lines_of_sight_measure_the_length_inside_the_grid():
    rays = [
        ([-9, 1], [9, 1], 4),
        ([1, 9], [1, -9], 6),
        ([-2, -2], [9, 9], 4 * np.sqrt(2)),
        ([1, 1], [1.3, 1.4], 0.5),
        ([2, 2], [2, 20], 3.5),
        ([2, 2], [2, 2], 0),
        ([-1, 0], [-1, 5], 0),
        ([5, 0], [9, 3], 0),
    ]
    starts, ends, lengths = (np.array(column, float) for column in zip(*rays, strict=True))

    def integrate(ends):
        data = ji.LineOfSight(ji.Grid((4, 6)), starts, ends)(np.ones((4, 6)))
        return data.sum(), data

    gradient, data = jax.jit(jax.grad(integrate, has_aux=True))(ends)
    assert_allclose(data, lengths, atol=1e-12)
    assert np.isfinite(gradient).all()
    smooth = np.arange(8) != 2  # The length has a kink where a ray meets a corner.
    assert_allclose(gradient[smooth], np.outer(np.arange(8) == 3, [0.6, 0.8])[smooth], atol=1e-12)


@pytest.mark.parametrize("shape", [(7,), (5, 8, 6)])
def test_lines_of_sight_with_shared_start_are_exact_for_linear_signal(shape, rng):
    grid = ji.Grid(shape, spacing=rng.uniform(0.5, 2, len(shape)), origin=-2.0)
    points = -2 + rng.uniform(0, np.array(shape) - 1, (21, grid.ndim)) * grid.spacing
    start, ends, slope = points[0], points[1:], rng.normal(size=grid.ndim)
    expected = np.linalg.norm(ends - start, axis=1) * ((ends + start) @ slope) / 2
    assert_allclose(ji.LineOfSight(grid, start, ends)(grid.points @ slope), expected, atol=1e-11)
