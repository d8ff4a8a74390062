"""In float32 a mean is within 0.1 σ or the call fails, and a result keeps its precision."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji

SIZE = 1024


def solve_periodic(length, noise_std, offset, prior_mean):
    """Return the float32 posterior, and its largest error in σ against the closed form."""
    rng, k = np.random.default_rng(0), np.fft.fftfreq(SIZE)
    power = np.sqrt(2 * np.pi) * length * np.exp(-2 * (np.pi * length * k) ** 2)
    signal = np.fft.ifft(np.sqrt(power) * np.fft.fft(rng.normal(size=SIZE))).real
    data, gain = offset + signal + noise_std * rng.normal(size=SIZE), power / (power + noise_std**2)
    expected = prior_mean + np.fft.ifft(gain * np.fft.fft(data - prior_mean)).real
    prior = ji.CorrelatedField(ji.Grid(SIZE, periodic=True), ji.Matern(1, length, np.inf), mean=prior_mean)
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=noise_std), throw=False)
    return posterior, np.abs(np.asarray(posterior.mean) - expected).max() / (noise_std * np.sqrt(gain.mean()))


@pytest.mark.usefixtures("float32")
def test_fourier_route_is_right_or_fails(rng):
    outcomes = []
    for _ in range(60):
        length, noise_std, offset = 10 ** rng.uniform([0.5, -6, 0], [1.8, -1, 5])
        posterior, error = solve_periodic(length, noise_std, offset, rng.integers(2) * offset)
        outcomes.append((bool(posterior.info.converged), error))
    assert max(error for converged, error in outcomes if converged) < 0.1
    assert min(error for converged, error in outcomes if not converged) > 0.015


@pytest.mark.usefixtures("float32")
def test_an_offset_in_the_data_alone_costs_no_accuracy():
    posterior, error = solve_periodic(5.0, 1e-3, 293.0, 0.0)
    assert posterior.info.converged and error < 0.07


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("method", ["auto", "dense", "cg"])
def test_small_routes_are_right_or_fail(rng, method):
    outcomes = []
    for _ in range(40):
        offset, prior_std, noise_std = 10 ** rng.uniform([2, -2, -2], [7, 1, 1])
        change = np.hypot(prior_std, noise_std) * rng.normal(size=6)
        prior, likelihood = (
            ji.Normal(np.full(6, offset), prior_std),
            ji.Gaussian(offset + change, std=noise_std),
        )
        posterior, gain = ji.wiener_filter(prior, likelihood, method=method, throw=False), prior_std**2
        gain /= prior_std**2 + noise_std**2
        error = np.abs(np.asarray(posterior.mean) - (offset + gain * change)).max() / (noise_std * gain**0.5)
        outcomes.append((bool(posterior.info.converged), error))
    assert max(error for converged, error in outcomes if converged) < 0.1
    assert min(error for converged, error in outcomes if not converged) > 0.015


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("estimate", [ji.wiener_filter, ji.lmmse, ji.tweedie])
def test_an_offset_in_the_response_names_the_remedy(estimate):
    with pytest.raises(ji.InferenceError, match="jax_enable_x64"):
        estimate(ji.Normal(np.zeros(2), 1), ji.Gaussian([4e6 + 0.1, 4e6], std=0.1).amend(lambda s: s + 4e6))


@pytest.mark.parametrize("x64", [False, True])
def test_results_keep_their_precision(tmp_path, x64):
    with jax.enable_x64(x64):
        model = ji.Normal(np.zeros(2), 1), ji.Gaussian([1, 2], std=1)
        posterior, linear = ji.wiener_filter(*model), ji.lmmse(*model)
        estimate = ji.least_squares(model[1].amend(lambda s: 2**0.5 * s), 2)
    with jax.enable_x64(not x64):
        ji.save(tmp_path / "file", posterior)
        loaded = ji.load(tmp_path / "file")
        stds = [posterior.std, posterior.summary(lambda s: s).std, estimate.std, loaded.std]
        variances = [linear.cov, estimate.cov, posterior.apply_cov([1, 1]), loaded.apply_cov([1, 1])]
    assert {x.dtype for x in stds + variances} == {np.dtype("float64" if x64 else "float32")}
    assert_allclose([np.max(x) ** 2 for x in stds] + list(map(np.max, variances)), 0.5, rtol=1e-6)
