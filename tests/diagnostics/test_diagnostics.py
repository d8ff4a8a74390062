"""Each diagnostic accepts the model that generated the data, and detects a wrong noise level or spectrum."""

import jax
import numpy as np
import pytest
import scipy.stats
from reference import draw, matern_cov, posterior

import jaxinv as ji

pytestmark = pytest.mark.usefixtures("optimised")

N, NOISE, KEY = 300, 0.3, jax.random.key(0)
COV = matern_cov(np.arange(float(N))[:, None], 1, 6, 1.5)
MISSPECIFICATIONS = {
    "noise too low": {"noise": NOISE / 2},
    "noise too high": {"noise": NOISE * 2},
    "too smooth": {"length": 30.0},
    "too rough": {"length": 1.5},
}


def build_field(length=6.0):
    return ji.CorrelatedField(ji.Grid(N), ji.Matern(1, length, 1.5))


def build_model(data, length=6.0, noise=NOISE):
    return build_field(length), ji.Gaussian(data, std=noise)


def simulate_data(rng):
    data = draw(rng, COV) + NOISE * rng.standard_normal(N)
    data[100:120] = np.nan
    return data


@pytest.fixture
def data(rng):
    return simulate_data(rng)


def test_residuals_of_two_sensors_match_dense_algebra(rng):
    signal = draw(rng, COV)
    first = signal + NOISE * rng.standard_normal(N)
    first[100:120] = np.nan
    second = (1 + 2j) * signal[::3] + 0.5 * (rng.standard_normal((100, 2)) @ [1, 1j]) / 2**0.5
    likelihood = ji.Gaussian(first, std=NOISE) + ji.Gaussian(second, std=0.5).amend(
        lambda s: (1 + 2j) * s[::3]
    )
    actual = ji.residuals(build_field(), likelihood, method="cg")

    measured, selection = ~np.isnan(first), np.eye(N)[::3] * 2**0.5 / 0.5
    response = np.vstack([np.eye(N)[measured] / NOISE, selection, 2 * selection])
    whitened = np.r_[first[measured] / NOISE, np.r_[second.real, second.imag] * 2**0.5 / 0.5]
    inverse = np.linalg.inv(np.eye(len(response)) + response @ COV @ response.T)
    residual = inverse @ whitened
    np.testing.assert_allclose(actual.sensors[0].values[measured], residual[:280], atol=0.01)
    for sensor, rows in zip(actual.sensors, [slice(280), slice(280, None)], strict=True):
        assert sensor.chi2 == pytest.approx(np.sum(residual[rows] ** 2), rel=1e-3)
        assert sensor.dof == pytest.approx(np.trace(inverse[rows, rows]), abs=2)
    assert actual.prior.chi2 == pytest.approx(whitened @ residual - residual @ residual, rel=1e-3)
    assert actual.prior.dof == pytest.approx(len(inverse) - np.trace(inverse), abs=2)


def test_p_values_of_correct_model_are_uniform(rng):
    checks = [ji.residuals(*build_model(simulate_data(rng))) for _ in range(60)]
    for p_values in ([c.sensors[0].p_value for c in checks], [c.prior.p_value for c in checks]):
        assert scipy.stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize("wrong", MISSPECIFICATIONS)
def test_residuals_detect_misspecification(data, wrong):
    assert ji.residuals(*build_model(data)).p_value > 0.05
    assert ji.residuals(*build_model(data, **MISSPECIFICATIONS[wrong])).p_value < 1e-4


def test_cross_validation_matches_dense_algebra(data):
    masks = np.arange(N) // 4 % 5 == np.arange(5)[:, None]
    actual = ji.cross_validate(*build_model(data), key=KEY, folds=masks)
    error, std = np.empty((2, N))
    for held_out in masks:
        mean, cov = posterior(COV, np.eye(N), NOISE**2, np.where(held_out, np.nan, data))
        error[held_out], std[held_out] = (data - mean)[held_out], np.sqrt(np.diag(cov) + NOISE**2)[held_out]
    np.testing.assert_allclose(actual.error, error, atol=2e-3)
    assert np.nanmean(actual.std / std) == pytest.approx(1, abs=0.02)
    assert actual.rmse == pytest.approx(np.sqrt(np.nanmean(error**2)), rel=1e-3)
    assert actual.mae == pytest.approx(np.nanmean(np.abs(error)), rel=1e-3)
    x = np.linspace(-6, 6, 6001)[:, None]
    crps = np.trapezoid((scipy.stats.norm.cdf(x / std) - (x > error)) ** 2, x, axis=0)
    assert actual.crps == pytest.approx(crps[~np.isnan(data)].mean(), rel=0.01)


@pytest.mark.parametrize("wrong", MISSPECIFICATIONS)
def test_cross_validation_detects_misspecification(data, wrong):
    correct, actual = (
        ji.cross_validate(*build_model(data, **changes), key=KEY)
        for changes in ({}, MISSPECIFICATIONS[wrong])
    )
    assert 0.8 < correct.reduced < 1.25 and 0.92 < correct.coverage < 0.98
    assert not 0.6 < actual.reduced < 1.6
    assert actual.crps > correct.crps


@pytest.mark.parametrize("wrong", MISSPECIFICATIONS)
def test_calibration_detects_misspecification(data, wrong):
    correct = ji.calibrate(*build_model(data), key=KEY, truth=build_model(data), n_simulations=40)
    assert correct.p_value > 0.05 and correct.counts["misfit"].sum() == 40
    actual = ji.calibrate(
        *build_model(data, **MISSPECIFICATIONS[wrong]), key=KEY, truth=build_model(data), n_simulations=40
    )
    assert actual.p_value < 1e-6


def test_rejects_invalid_arguments(data):
    with pytest.raises(ValueError, match="must be positive"):
        ji.residuals(*build_model(data, noise=-1.0))
    with pytest.raises(ValueError, match="n_probes"):
        ji.residuals(*build_model(data), n_probes=0)
    with pytest.raises(ValueError, match="boolean masks"):
        ji.cross_validate(*build_model(data), key=KEY, folds=np.ones(N, bool))
    with pytest.raises(ValueError, match="overlap"):
        ji.cross_validate(*build_model(data), key=KEY, folds=np.ones((5, N), bool))
    with pytest.raises(ValueError, match="n_simulations"):
        ji.calibrate(*build_model(data), key=KEY, n_simulations=10)
