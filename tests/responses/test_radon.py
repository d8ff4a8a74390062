"""`Radon` against closed forms and scikit-image."""

import jax
import jax.numpy as jnp
import numpy as np
import skimage.transform
from numpy.testing import assert_allclose

import jaxinv as ji
from tests.responses.helpers import compute_relative_error


def build_gaussian_image(grid, centre, width):
    x = grid.points - grid.points.mean(axis=tuple(range(grid.ndim)))
    return np.exp(-np.sum((x - centre) ** 2, axis=-1) / (2 * width**2))


def test_radon_of_gaussian_matches_closed_form():
    grid, centre = ji.Grid((60, 91), spacing=(0.15, 0.1), origin=4.0), np.array([0.8, -0.5])
    angles = np.arange(-8, 9) * np.pi / 8
    radon = ji.Radon(grid, angles)
    t = radon.detectors - (centre[0] * np.cos(angles) + centre[1] * np.sin(angles))[:, None]
    assert len(radon.detectors) == np.ceil(np.hypot(9, 9.1) / 0.1)
    assert_allclose(
        radon(build_gaussian_image(grid, centre, 1.0)), np.sqrt(2 * np.pi) * np.exp(-(t**2) / 2), atol=0.01
    )


def test_radon_matches_scikit_image():
    grid, degrees = ji.Grid((43, 43)), np.arange(0, 180, 15)
    image = build_gaussian_image(grid, [5, -3], 4)
    expected = skimage.transform.radon(image, degrees, circle=False).T
    assert compute_relative_error(ji.Radon(grid, np.radians(degrees + 90))(image), expected) < 0.01


def test_radon_has_no_scatter_in_either_direction():
    radon = ji.Radon(ji.Grid((8, 8)), [0.1, 1.0])
    assert (
        "scatter" not in jax.jit(jax.grad(lambda s: jnp.sum(radon(s) ** 2))).lower(np.ones((8, 8))).as_text()
    )
