"""Fields on points, and predictions, against dense algebra."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import reference
import scipy.linalg
import scipy.optimize
import xarray as xr

import jaxinv as ji
from jaxinv.fields import kernel_field, point_factor
from jaxinv.solvers import kernel


def krige_densely(cov, noise, data):
    """Return the mean and σ of all the points of `cov`, given data at the first ones."""
    mean, cov = reference.posterior(cov, np.eye(len(data), len(cov)), noise**2, data)
    return mean, np.sqrt(np.diag(cov))


def join_results(posterior, prediction):
    return np.r_[posterior.mean, prediction.mean], np.r_[posterior.std, prediction.std]


@pytest.fixture
def sparse(monkeypatch):
    """Use the sparse factor at sizes that dense algebra checks quickly."""
    for module in (kernel_field, point_factor, kernel):
        monkeypatch.setattr(module, "MAX_EXACT_SIZE", 100)


@pytest.mark.parametrize(("length", "smoothness"), [([[0.3, 0], [0.1, 0.2]], 1.5), ([0.3, 0.1], 0.8)])
def test_kriging_with_duplicates_is_exact(rng, tmp_path, length, smoothness):
    points = rng.random((70, 2))
    points[1], points[60] = points[0], points[2]
    cov = reference.matern_cov(points, 2, length, smoothness)
    data = np.r_[reference.draw(rng, cov)[:45] + 0.05 * rng.normal(size=45), [np.nan] * 5]
    prior = ji.CorrelatedField(ji.PointSet(points[:50]), ji.Matern(2, length, smoothness), mean=3)
    posterior = ji.wiener_filter(prior, ji.Gaussian(3 + data, std=0.05))
    mean, std = krige_densely(cov, 0.05, data)
    np.testing.assert_allclose(
        join_results(posterior, posterior.predict(points[50:])), (3 + mean, std), atol=1e-7
    )
    ji.save(tmp_path / "file", posterior)
    loaded = ji.load(tmp_path / "file").predict(tuple(points[50:].T))
    np.testing.assert_allclose((loaded.mean, loaded.std), (3 + mean[50:], std[50:]), atol=1e-7)


@pytest.mark.usefixtures("sparse", "optimised")
def test_sparse_factor_on_the_globe_matches_dense_algebra(rng, tmp_path):
    rows = np.c_[np.rad2deg(np.arcsin(rng.uniform(-1, 1, 900))), rng.uniform(-400, 400, 900), rng.random(900)]
    lat, lon = np.deg2rad(rows.T[:2])
    cartesian = np.c_[
        2 * np.cos(lat) * np.cos(lon), 2 * np.cos(lat) * np.sin(lon), 2 * np.sin(lat), rows[:, 2]
    ]
    cov = reference.matern_cov(cartesian, 1, [1.5, 1.5, 1.5, 4], 1.5)
    data = np.where(rows[:, 0] < 40, reference.draw(rng, cov) + 0.3 * rng.normal(size=900), np.nan)[:800]
    points = ji.PointSet.from_lat_lon(rows[:800, 0], rows[:800, 1], radius=2, times=rows[:800, 2])
    model = ji.CorrelatedField(points, ji.Matern(1, [1.5, 4], 1.5)), ji.Gaussian(data, std=0.3)
    posterior = ji.wiener_filter(*model, method="cg")
    assert posterior.info.route == "vecchia-cg" and model[0].grid.groups is not None
    (mean, std), expected = (
        join_results(posterior, posterior.predict(rows[800:])),
        krige_densely(cov, 0.3, data),
    )
    assert np.sqrt(np.mean(((mean - expected[0]) / expected[1]) ** 2)) < 0.05
    assert np.sqrt(np.mean((std / expected[1] - 1) ** 2)) < 0.04
    ji.save(tmp_path / "file", model[0])
    np.testing.assert_allclose(ji.load(tmp_path / "file")(posterior.latent), posterior.mean, atol=1e-6)


@pytest.mark.usefixtures("sparse")
def test_derivatives_of_the_sparse_root_match_finite_differences(rng):
    field = ji.CorrelatedField(ji.PointSet(rng.random(150)), ji.Matern(1, 0.2, 0.5))
    xi, weights = rng.normal(size=(2, 150))

    @jax.jit
    def evaluate(length, scale):
        return weights @ ji.CorrelatedField.restore(field.grid, ji.Matern(1, length, 0.5), 0)(scale * xi)

    expected = (evaluate(0.2 + 1e-6, 1.0) - evaluate(0.2 - 1e-6, 1.0)) / 2e-6, evaluate(0.2, 1.0)
    np.testing.assert_allclose(jax.grad(evaluate, (0, 1))(0.2, 1.0), expected, rtol=1e-6)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_fit_reaches_the_dense_optimum(request, rng, is_sparse):
    if is_sparse:
        request.getfixturevalue("sparse")
    points = rng.random((300, 2))
    data = 1 + reference.draw(rng, reference.matern_cov(points, 1, 0.2, 1.5)) + 0.1 * rng.normal(size=300)
    data[:20] = np.nan
    distributions = ji.LogNormal(0.3, 0.3), ji.Normal(0, 2), ji.LogNormal(0.3, 0.3)

    def compute_loss(theta):
        length, mean, noise = (float(model(x)) for model, x in zip(distributions, theta, strict=True))
        cov = reference.matern_cov(points[20:], 1, length, 1.5) + noise**2 * np.eye(280)
        residual = data[20:] - mean
        return (residual @ np.linalg.solve(cov, residual) + np.linalg.slogdet(cov)[1] + theta @ theta) / 2

    prior = ji.CorrelatedField(ji.PointSet(points), ji.Matern(1, distributions[0], 1.5), distributions[1])
    fit = ji.fit(prior, ji.Gaussian(data, std=distributions[2]), key=jax.random.key(0))
    optimum = scipy.optimize.minimize(compute_loss, np.zeros(3), method="L-BFGS-B").x
    for name, model, x in zip(
        ["prior.spectrum.length", "prior.mean", "likelihood.std"], distributions, optimum, strict=True
    ):
        assert abs(fit.parameters[name] - model(x)) < (0.2 if is_sparse else 0.03) * fit.std[name]


@pytest.mark.usefixtures("sparse")
def test_sum_of_fields_and_a_trend_matches_dense_algebra(rng):
    """One sensor measures a field plus a trend, and another a second field on other points."""
    sites, days = rng.random((200, 2)), rng.random((150, 1))
    design = np.c_[np.ones(200), sites]
    distributions = ji.LogNormal(0.3, 0.3), ji.LogNormal(2, 2), ji.LogNormal(0.3, 0.3)

    def compute_cov(length, trend_std, period):
        spatial = reference.matern_cov(sites, 1, length, 0.5) + trend_std**2 * design @ design.T
        return scipy.linalg.block_diag(spatial, 4 * reference.matern_cov(days, 1, period, 0.5))

    def compute_loss(theta):
        values = (float(model(x)) for model, x in zip(distributions, theta, strict=True))
        cov = compute_cov(*values) + 0.01 * np.eye(350)
        return (data @ np.linalg.solve(cov, data) + np.linalg.slogdet(cov)[1] + theta @ theta) / 2

    data = reference.draw(rng, compute_cov(0.2, 3, 0.1) + 0.01 * np.eye(350))
    prior = {
        "field": ji.CorrelatedField(ji.PointSet(sites), ji.Matern(1, distributions[0], 0.5)),
        "trend": ji.Normal(np.zeros(3), distributions[1]),
        "series": ji.CorrelatedField(ji.PointSet(days), ji.Matern(1, distributions[2], 0.5)),
    }
    likelihood = ji.Gaussian(data[:200], std=0.1).amend(lambda s: s["field"] + design @ s["trend"])
    likelihood += ji.Gaussian(data[200:], std=0.1).amend(lambda s: 2 * s["series"])
    fit = ji.fit(prior, likelihood, key=jax.random.key(0))
    optimum = scipy.optimize.minimize(compute_loss, np.zeros(3), method="L-BFGS-B").x
    names = "prior['field'].spectrum.length", "prior['trend'].std", "prior['series'].spectrum.length"
    assert fit.info.solver_steps == 0
    for name, model, x in zip(names, distributions, optimum, strict=True):
        assert abs(fit.parameters[name] - model(x)) < 0.2 * fit.std[name]

    posterior = ji.wiener_filter(fit.prior, fit.likelihood, method="cg")
    signal = posterior.mean
    mean, std = krige_densely(compute_cov(*(float(fit.parameters[name]) for name in names)), 0.1, data)
    actual = np.r_[signal["field"] + design @ signal["trend"], 2 * signal["series"]]
    assert posterior.info.route == "vecchia-cg" and posterior.info.steps < 15
    assert np.sqrt(np.mean(((actual - mean) / std) ** 2)) < 0.05


def test_prediction_on_a_grid_includes_the_variance_within_a_pixel(rng):
    grid, points = ji.Grid((9, 10), spacing=(1, 0.5), origin=3), 3 + rng.random((30, 2)) * [8, 4.5]
    cov = reference.matern_cov(np.r_[grid.points.reshape(-1, 2), points], 1, 2, 0.5)
    data = np.where(rng.random(90) < 0.7, reference.draw(rng, cov)[:90], np.nan)
    prior = ji.CorrelatedField(grid, ji.Matern(1, 2, 0.5), mean=grid.points[..., 0])
    likelihood = ji.Gaussian(data.reshape(grid.shape) + grid.points[..., 0], std=0.05)
    actual, (mean, std) = ji.wiener_filter(prior, likelihood).predict(points), krige_densely(cov, 0.05, data)
    assert np.abs((actual.mean - points[:, 0] - mean[90:]) / std[90:]).max() < 0.05
    np.testing.assert_allclose(actual.std, std[90:], rtol=0.01)


def test_predictions_under_vmap_and_grad(rng):
    points, data = rng.random(12), rng.normal(size=9)

    def predict(length):
        prior = {"field": ji.CorrelatedField(ji.PointSet(points[:9]), ji.Matern(1, length, 2.5))}
        likelihood = ji.Gaussian(data, std=0.3).amend(lambda s: s["field"])
        prediction = ji.wiener_filter(prior, likelihood).predict(points[9:], part="field")
        return jnp.sum(prediction.mean + prediction.std)

    def predict_densely(length):
        return np.sum(
            np.add(*krige_densely(reference.matern_cov(points[:, None], 1, length, 2.5), 0.3, data))[9:]
        )

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(predict)))(np.array([0.2, 0.5]))
    np.testing.assert_allclose(values, [predict_densely(x) for x in (0.2, 0.5)], atol=1e-6)
    np.testing.assert_allclose(
        slopes[0], (predict_densely(0.2001) - predict_densely(0.1999)) / 2e-4, rtol=1e-4
    )


@pytest.mark.usefixtures("float32")
def test_float32_is_accurate_at_map_coordinates_or_raises(rng):
    table = pd.DataFrame(4e6 + 20 * rng.random((60, 2)), columns=["north", "east"])
    cov = reference.matern_cov(table.to_numpy() - 4e6, 1, 8, 2.5)
    prior, data = (
        ji.CorrelatedField(ji.PointSet(table[:50]), ji.Matern(1, 8, 2.5)),
        reference.draw(rng, cov)[:50],
    )
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.05))
    (mean, std), expected = (
        join_results(posterior, posterior.predict(table[50:][["east", "north"]])),
        krige_densely(cov, 0.05, data),
    )
    assert np.abs((mean - expected[0]) / expected[1]).max() < 0.05 > np.abs(std / expected[1] - 1).max()
    smooth = ji.CorrelatedField(prior.grid, ji.Matern(1, 300, 2.5))
    with pytest.raises(ji.InferenceError, match="float64"):
        ji.wiener_filter(smooth, ji.Gaussian(data, std=0.003))
    with pytest.raises(ji.InferenceError, match="not small beside the noise"):
        ji.fit(smooth, ji.Gaussian(np.ones(50), std=ji.Uniform(0.002, 0.004)), key=jax.random.key(0))


def test_uneven_axes_become_points(rng):
    array = xr.DataArray(rng.normal(size=(4, 3)), {"depth": [9.0, 4, 1, 0], "x": [0, 1, 2]})
    space, array = ji.from_xarray(array)
    posterior = ji.wiener_filter(ji.CorrelatedField(space, ji.Matern(1, 3, 1.5)), ji.Gaussian(array, std=0.5))
    points = np.stack(np.meshgrid([0, 1, 4, 9], [0, 1, 2], indexing="ij"), -1)
    expected = krige_densely(reference.matern_cov(points, 1, 3, 1.5), 0.5, array.values.ravel())[0]
    np.testing.assert_allclose(ji.to_xarray(posterior, array)["mean"].values.ravel(), expected, atol=1e-8)
    np.testing.assert_allclose(ji.plot(posterior)[1].collections[0].get_array(), expected, atol=1e-8)
    plt.close("all")


def test_points_on_a_line_are_plotted_in_order():
    prior = ji.CorrelatedField(ji.PointSet([3, 1, 2]), ji.Matern(1, 3, 1.5))
    posterior = ji.wiener_filter(prior, ji.Gaussian([1, 2, 3], std=0.5))
    line = ji.plot(posterior).lines[-1]
    np.testing.assert_allclose(line.get_data(), [[1, 2, 3], np.asarray(posterior.mean)[[1, 2, 0]]])
    plt.close("all")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda _: ji.PointSet([[0, 1], [np.nan, 2]]), "first in row 1"),
        (lambda _: ji.PointSet.from_lat_lon([0, 120], [0, 0]), "120 in row 1"),
        (lambda _: ji.PointSet.from_lat_lon([0, 1], [0]), "longitudes must be a vector"),
        (lambda points: ji.Radon(points, [0.0]), "must be a Grid"),
        (lambda points: ji.Interpolate(points, [0.0]), "must be a Grid"),
        (lambda points: ji.CorrelatedField(points, ji.Amplitude(jnp.exp)), "Amplitude is defined by"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(ji.PointSet([0, 1]))
