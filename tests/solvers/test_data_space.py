"""The data-space solver and the escalation to it, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from jaxinv.linalg.neighbours import find_groups, rank_points
from jaxinv.preconditioners import data_space
from jaxinv.solvers import escalation, stages

GRID = ji.Grid((30, 26))


def test_hilbert_curve_visits_adjacent_cells():
    points = np.indices((8, 8, 8)).reshape(3, -1).T * 1.0
    order = rank_points(jnp.asarray(points), jnp.ones(len(points), bool))
    np.testing.assert_array_equal(np.abs(np.diff(points[order], axis=0)).sum(1), 1)


def test_groups_hold_each_point_once_with_its_nearest_predecessor(rng):
    points, valid_count = rng.random((5000, 2)) ** 2, 4700
    points = points[rank_points(jnp.asarray(points), jnp.arange(5000) < valid_count)]
    members, neighbours = map(
        np.asarray, jax.jit(find_groups, static_argnums=(2, 3))(points, valid_count, 8, 32)
    )
    order, is_found = members[members < 5000], []
    assert sorted(order) == list(range(valid_count))
    for group in range(1, len(members)):
        earlier = members[:group][members[:group] < 5000]
        assert np.isin(neighbours[group], [*earlier, 5000]).all()
        for member in members[group][members[group] < 5000]:
            is_found.append(
                earlier[np.sum((points[earlier] - points[member]) ** 2, 1).argmin()] in neighbours[group]
            )
    assert np.mean(is_found) > 0.99


def test_traced_masks_match_dense_algebra(rng):
    cov, prior = reference.matern_cov(GRID.points, 1, 6, 1.5), ji.CorrelatedField(GRID, ji.Matern(1, 6, 1.5))
    data = (rng.normal(size=(3, GRID.size)) @ np.linalg.cholesky(cov).T).reshape(3, *GRID.shape)
    data[0, 8:20], data[1][rng.random(GRID.shape) < 0.8], data[2] = np.nan, np.nan, np.nan
    actual = jax.vmap(lambda d: ji.wiener_filter(prior, ji.Gaussian(d, std=0.01), method="data"))(data)
    assert actual.info.route == ["vecchia-cg"] * 3 and actual.info.steps.max() < 20
    np.testing.assert_array_equal(actual.mean[2], 0)
    for mean, member in zip(actual.mean[:2], data, strict=False):
        assert reference.sigmas_off(mean, *reference.posterior(cov, np.eye(GRID.size), 1e-4, member)) < 0.05


def test_evidence_and_gradient_at_interpolated_points_match_dense_solver(rng):
    grid = ji.Grid((20, 18), periodic=True)
    response, data = ji.Interpolate(grid, 20 * rng.random((300, 2))), 0.2 * rng.normal(size=300)

    def compute_evidence(std, method):
        prior, likelihood = ji.CorrelatedField(grid, ji.Matern(std, 4, 1.5)), ji.Gaussian(data, std=0.2)
        return ji.log_evidence(prior, likelihood.amend(response), method=method, return_error=True)

    ((actual, error), gradient), ((expected, _), expected_gradient) = (
        jax.value_and_grad(compute_evidence, has_aux=True)(1.0, method) for method in ("data", "dense")
    )
    assert abs(actual - expected) < 4 * error < 0.5
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0.05)


@pytest.mark.usefixtures("float32")
def test_float32_mean_and_its_gradient_match_dense_solver(rng):
    prior = ji.CorrelatedField(ji.Grid(200, periodic=True), ji.Matern(1, 20, 1.5))
    data = np.where(np.arange(200) % 70 < 40, np.sin(np.arange(200) / 9), np.nan)

    def compute_loss(std, method):
        mean = ji.wiener_filter(prior, ji.Gaussian(data, std=std), method=method).mean
        return jnp.sum(mean**2)

    actual, expected = (jax.value_and_grad(compute_loss)(0.05, method) for method in ("data", "dense"))
    np.testing.assert_allclose(actual, expected, rtol=5e-3)


@pytest.mark.usefixtures("optimised")
def test_slow_solve_escalates_to_a_dense_factor(monkeypatch, rng):
    monkeypatch.setattr(stages, "MIN_STAGED_LATENTS", 0)
    prior, radon = ji.CorrelatedField(GRID, ji.Matern(1, 6, 1.5)), ji.Radon(GRID, np.arange(7) * np.pi / 7)
    matrix = np.asarray(jax.vmap(radon)(np.eye(GRID.size).reshape(-1, *GRID.shape))).reshape(GRID.size, -1).T
    data = np.asarray(radon(np.sin(GRID.points.sum(-1) / 7))) + 0.01 * rng.normal(
        size=(7, len(radon.detectors))
    )
    # A dict of priors has no sketch of the response, which would solve so small a problem at once.
    likelihood = ji.Gaussian(data, std=0.01).amend(lambda s: radon(s["image"]))
    posterior = ji.wiener_filter(
        {"image": prior}, likelihood, method="cg", key=jax.random.key(0), n_samples=40
    )
    mean, cov = reference.posterior(reference.matern_cov(GRID.points, 1, 6, 1.5), matrix, 1e-4, data)
    assert posterior.info.route == "cholesky-cg"
    assert reference.sigmas_off(posterior.mean["image"], mean, cov) < 0.05
    deviations = (posterior.samples["image"].reshape(40, -1) - mean) / np.sqrt(np.diag(cov))
    assert 0.9 < deviations.std() < 1.1
    forced = ji.wiener_filter({"image": prior}, likelihood, method=ji.CG(), max_steps=500, throw=False)
    assert forced.info.route == "multigrid-cg"


@pytest.mark.usefixtures("optimised")
def test_line_integrals_escalate_to_a_nystrom_factor_under_jit(monkeypatch, rng):
    monkeypatch.setattr(escalation, "MIN_TRACED_LATENTS", 0)
    for name, value in {"MAX_DENSE_DATA": 0, "NYSTROM_RANK": 96, "NYSTROM_STEP_COUNT": 100}.items():
        monkeypatch.setattr(data_space, name, value)
    grid = ji.Grid((32, 32), periodic=True)
    prior, radon = (
        {"image": ji.CorrelatedField(grid, ji.Matern(1, 6, 1.5))},
        ji.Radon(grid, np.arange(7) * 0.45),
    )
    clean = radon(np.sin(grid.points.sum(-1) / 7))
    data = np.where(np.arange(clean.shape[1]) % 9, clean + 0.01 * rng.normal(size=clean.shape), np.nan)

    def build_likelihood(std):
        return ji.Gaussian(data, std=std).amend(lambda s: radon(s["image"]))

    solve = jax.jit(
        lambda std, method: ji.wiener_filter(prior, build_likelihood(std), method=method), static_argnums=1
    )
    for std, route in [(0.01, "nystrom-cg"), (2.0, "multigrid-cg"), (20.0, "multigrid-cg")]:
        actual, expected = solve(std, "cg"), solve(std, "dense")
        assert actual.info.route == route
        assert np.abs((actual.mean["image"] - expected.mean["image"]) / expected.std["image"]).max() < 0.02
    model, keys = (prior, build_likelihood(0.1)), jax.random.split(jax.random.key(0), 4)
    values, errors = np.transpose(
        [ji.log_evidence(*model, key=k, method="data", return_error=True) for k in keys]
    )
    assert abs(values.mean() - ji.log_evidence(*model, method="dense")) < 3 * errors.mean() / 2 < 2


def test_too_many_data_without_positions_are_rejected():
    prior = ji.CorrelatedField(ji.Grid(40_000, periodic=True), ji.Matern(1, 6, 1.5))
    with pytest.raises(ValueError, match="too many for a dense factor"):
        ji.wiener_filter(prior, ji.Gaussian(np.ones(40_000), std=1).amend(jnp.cumsum), method="data")


def test_complex_data_with_correlated_noise_match_dense_solver(rng):
    grid = ji.Grid(24, periodic=True)
    prior, noise = (ji.CorrelatedField(grid, ji.Matern(std, 2, 0.5)) for std in (1, 0.1))
    data = np.where(np.arange(24) % 5, rng.normal(size=24), np.nan)
    spectrum = ji.Gaussian(np.r_[np.nan, 1j + rng.normal(size=12)], std=2).amend(jnp.fft.rfft)
    likelihood = ji.Gaussian(data, cov=noise) + spectrum
    actual, expected = (ji.wiener_filter(prior, likelihood, method=method) for method in ("data", "dense"))
    assert actual.info.route == "cholesky-cg"
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-5)
    np.testing.assert_allclose(actual.std, expected.std, rtol=0.12)


@pytest.mark.usefixtures("optimised")
def test_fourier_mask_escalates_to_a_diagonal_in_data_space(monkeypatch, rng):
    for name in ("MIN_STAGED_LATENTS", "MIN_STAGED_PROBE_LATENTS"):
        monkeypatch.setattr(stages, name, 1)
    monkeypatch.setattr(data_space, "MAX_DENSE_DATA", 0)
    field = ji.CorrelatedField(GRID, ji.Matern(1, 6, 1.5))
    modes = np.fft.rfft2(field.sample(jax.random.key(0)), norm="ortho")
    data = np.where(rng.random(modes.shape) < 0.3, modes + 0.003 * rng.normal(size=modes.shape), np.nan)
    likelihood = ji.Gaussian(data, std=0.003).amend(lambda s: jnp.fft.rfft2(s["image"], norm="ortho"))
    model = {"image": field}, likelihood
    actual, expected = (ji.wiener_filter(*model, method=method) for method in ("cg", "dense"))
    assert actual.info.route == "data-jacobi-cg"
    assert np.abs((actual.mean["image"] - expected.mean["image"]) / expected.std["image"]).max() < 0.02
    value, error = ji.log_evidence(*model, method="cg", return_error=True)
    assert abs(value - ji.log_evidence(*model, method="dense")) < 3 * error < 4
