"""`FanBeam` against the closed form for a Gaussian."""

import jax
import numpy as np
import pytest

import jaxinv as ji

GRID = ji.Grid((90, 60), (0.1, 0.15), origin=(5.0, -2.0))


@pytest.mark.parametrize(("source_distance", "detector_distance"), [(12, 8), (6, 0), (1e9, 3)])
def test_gaussian_matches_closed_form(source_distance, detector_distance):
    angles, detectors, offset = np.linspace(0, 6, 7), np.linspace(-5, 5, 21), np.array([0.8, -0.5])
    points = GRID.points - GRID.points.mean((0, 1))
    image = np.exp(-np.sum((points - offset) ** 2, -1) / (2 * 0.7**2))
    u, v = (np.stack([np.cos(angles + turn), np.sin(angles + turn)], 1)[:, None] for turn in (0, np.pi / 2))
    rays = (source_distance + detector_distance) * v + detectors[:, None] * u
    to_centre = offset + source_distance * v
    distances = (rays[..., 0] * to_centre[..., 1] - rays[..., 1] * to_centre[..., 0]) / np.linalg.norm(
        rays, axis=-1
    )
    expected = 0.7 * np.sqrt(2 * np.pi) * np.exp(-(distances**2) / (2 * 0.7**2))
    actual = ji.FanBeam(GRID, angles, source_distance, detector_distance, detectors)(image)
    np.testing.assert_allclose(actual, expected, atol=0.012)


def test_geometry_is_differentiable():
    image = np.exp(-np.sum((GRID.points - GRID.points.mean((0, 1))) ** 2, -1))

    def compute_total(distance):
        return ji.FanBeam(GRID, [0.3, 1.1], distance, 5, [-1.0, 0.7])(image).sum()

    expected = (compute_total(10.0001) - compute_total(9.9999)) / 2e-4
    np.testing.assert_allclose(jax.grad(compute_total)(10.0), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], 2, 5, [0]), "source_distance must exceed 4.5"),
        (([0], 9, 5, 64), "one position for each detector"),
        ((np.arange(0, 360, 10), 9, 5, [0]), "degrees"),
    ],
)
def test_invalid_geometry_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        ji.FanBeam(GRID, *arguments)


def test_round_trips_through_a_file(tmp_path, rng):
    scanner, image = ji.FanBeam(GRID, [0, 1], 90, 40, [-1, 0, 2]), rng.normal(size=GRID.shape)
    ji.save(tmp_path / "scanner.npz", scanner)
    np.testing.assert_array_equal(ji.load(tmp_path / "scanner.npz")(image), scanner(image))
