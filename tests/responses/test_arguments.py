"""Argument validation and coordinate precision, across the responses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ji.Convolution([1], mode="full"), "mode must be"),
        (lambda: ji.Convolution(1.0, mode="same"), "at least one axis"),
        (lambda: ji.Interpolate(ji.Grid(4), [1], order=2), "order must be"),
        (lambda: ji.Interpolate(ji.Grid((4, 5)), np.ones((2, 7))), r"\(4, 5\), got \(2, 7\)"),
        (lambda: ji.Interpolate(ji.Grid(4), [1, 3.0001]), r"outside.*3\.0001"),
        (lambda: ji.Interpolate(ji.Grid((4, 4), periodic=(True, False)), [[1, -0.1]]), "outside"),
        (lambda: ji.Fourier(ji.Grid(4), [1j]), "must be real"),
        (lambda: ji.Bin(0), "positive integer"),
        (lambda: ji.Bin(1.5), "positive integer"),
        (lambda: ji.Bin(2)(np.ones(5)), r"\(2,\).*\(5,\)"),
        (lambda: ji.Radon(ji.Grid(4), [0]), "two axes"),
        (lambda: ji.Fourier(ji.Grid(3), [0.1]).normal(np.ones(5)), r"\(1,\).*\(5,\)"),
        (lambda: ji.LineOfSight(ji.Grid(4), [0, 1], [1, 2, 3]), r"\(2, 1\).*\(3, 1\)"),
        (lambda: ji.Matrix([1, 2]), r"got \(2,\)"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_large_origin_preserves_float32_accuracy(rng, float32):
    grid = ji.Grid((9, 8), spacing=0.1, origin=(512_345.67, 5_412_345.67))
    offsets, slope = rng.uniform(0, 0.7, (10, 2)), np.array([2.0, -3.0])
    points, ramp = grid.origin + offsets, (grid.points - grid.origin) @ slope
    assert_allclose(ji.Interpolate(grid, points)(ramp), offsets @ slope, atol=1e-6)
    lengths = np.linalg.norm(offsets - offsets[::-1], axis=1)
    expected = lengths * ((offsets + offsets[::-1]) @ slope) / 2
    assert_allclose(ji.LineOfSight(grid, points, points[::-1])(ramp), expected, atol=1e-6)
