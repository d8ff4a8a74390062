"""In float32 the Kalman estimators are within 0.1 σ of closed forms and of statsmodels, or they fail."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import jaxinv as ji
from jaxinv.linalg.compensated import make_pair

pytestmark = pytest.mark.usefixtures("float32")

STEP_COUNT, NOISE_STD, INITIAL_STD = 2000, 0.01, 1.0
TIMES = np.arange(STEP_COUNT)
TRANSITION = np.array([[1.0, 1], [0, 1]])


def make_model(std=INITIAL_STD, transition=TRANSITION, noise_cov=NOISE_STD**2, **changes):
    """All models have the same shapes, so that they share one compiled program."""
    arrays = {
        "process_cov": np.zeros((2, 2)),
        "response": [[1, 0]],
        "inputs": [0, 0],
        "offset": [0],
    } | changes
    return ji.StateSpace(ji.Normal([0, 0], std=np.ones(2) * std), transition, noise_cov=noise_cov, **arrays)


def simulate_line(rng, speed=0.33):
    return speed * TIMES + NOISE_STD * rng.normal(size=STEP_COUNT)


def fit_line(data, noise_std=NOISE_STD):
    """Return the mean and std of position and velocity at all times, and the log evidence, by regression."""
    design = np.c_[np.ones(len(data)), TIMES[: len(data)]]
    precision = design.T @ design / noise_std**2 + np.eye(2) / INITIAL_STD**2
    cov = np.linalg.inv(precision)
    start = cov @ design.T @ data / noise_std**2
    energy = np.sum((data - design @ start) ** 2) / noise_std**2 + start @ start / INITIAL_STD**2
    log_determinant = np.linalg.slogdet(precision * INITIAL_STD**2)[1] + len(data) * np.log(
        2 * np.pi * noise_std**2
    )
    propagators = np.array([[[1, t], [0, 1]] for t in TIMES])
    return (
        propagators @ start,
        np.sqrt(np.einsum("tij,jk,tik->ti", propagators, cov, propagators)),
        -(energy + log_determinant) / 2,
    )


def filter_with_statsmodels(data, std, transition, process_cov, response, noise_cov, inputs, offset):
    statsmodels_filter = KalmanFilter(1, 2, tolerance=0)
    statsmodels_filter.bind(data - offset)
    statsmodels_filter.initialize_known(np.zeros(2), np.diag(np.ones(2) * std**2))
    statsmodels_filter["transition"], statsmodels_filter["state_cov"], statsmodels_filter["selection"] = (
        transition,
        process_cov,
        np.eye(2),
    )
    statsmodels_filter["design"], statsmodels_filter["obs_cov"], statsmodels_filter["state_intercept"] = (
        response,
        [[noise_cov]],
        inputs,
    )
    result = statsmodels_filter.filter()
    return result.filtered_state.T, np.sqrt(np.diagonal(result.filtered_state_cov))


def compute_error(actual, mean, std):
    return np.max(np.abs(np.asarray(actual) - mean) / std)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("column_count", [3, 12])
def test_compiler_preserves_compensation_with_constant_operands(rng, column_count):
    matrix, vectors = (rng.normal(size=(n, column_count)).astype(np.float32) for n in (4, 100))
    exact = vectors.astype(float) @ matrix.T.astype(float)
    rounded = exact.astype(np.float32)
    subtract = jax.jit(lambda x: make_pair(-rounded).add_product(make_pair(matrix), make_pair(x)).evaluate())
    assert_allclose(subtract(vectors), exact - rounded, rtol=0, atol=1e-12)


@pytest.mark.parametrize("offset", [0, 1e8 + 0.3])
def test_filter_equals_regression_for_float64_data(rng, offset):
    data = simulate_line(rng)
    result = ji.kalman_filter(make_model(offset=[offset]), data + offset)
    assert result.mean.dtype == np.float32
    for count in 1, 10, 700, STEP_COUNT:
        mean, std, evidence = fit_line(data[:count])
        assert compute_error(result.mean[count - 1], mean[count - 1], std[count - 1]) < 0.1
    assert_allclose(result.log_evidence, evidence, atol=0.01, rtol=0)


@pytest.mark.parametrize(("method", "sample_count"), [("sequential", 4), ("parallel", 0)])
def test_smoother_and_samples_equal_regression(rng, method, sample_count):
    data = simulate_line(rng, 0.11)
    result = ji.kalman_smoother(
        make_model(), data, method=method, key=jax.random.PRNGKey(0), n_samples=sample_count
    )
    mean, std, evidence = fit_line(data)
    assert compute_error(result.mean, mean, std) < 0.1
    assert_allclose(result.log_evidence, evidence, atol=0.01, rtol=0)
    for sample in np.asarray(result.samples, float) if sample_count else []:
        line = np.polyval(np.polyfit(TIMES, sample[:, 0], 1), TIMES)
        assert compute_error(sample[:, 0], line, std[:, 0]) < 0.1 < compute_error(sample, mean, std) < 5


def test_steps_and_forecast_equal_regression(rng):
    model, data = make_model(), simulate_line(rng).astype(np.float32)
    start = ji.kalman_start(model)
    state, _ = jax.lax.scan(lambda s, d: (ji.kalman_step(model, s, d), None), start, data[:-10])
    forecast = ji.kalman_forecast(model, state, 10)
    mean, std, evidence = fit_line(data[:-10].astype(float))
    assert compute_error(state.mean, mean[-11], std[-11]) < 0.1
    assert compute_error(forecast.mean, mean[-10:], std[-10:]) < 0.1
    assert compute_error(forecast.data_mean[:, 0], mean[-10:, 0], NOISE_STD) < 0.1
    assert_allclose(state.log_evidence, evidence, atol=0.01, rtol=0)
    with pytest.raises(ji.InferenceError, match="rounding the mean"):
        ji.kalman_forecast(make_model(offset=[1e8 + 0.3]), state, 10)


def test_gradient_equals_regression(rng):
    data = simulate_line(rng)
    gradient = jax.grad(lambda std: ji.kalman_filter(make_model(noise_cov=std**2), data).log_evidence)(0.011)
    assert_allclose(gradient, (fit_line(data, 0.011001)[2] - fit_line(data, 0.010999)[2]) / 2e-6, rtol=1e-3)


def test_unrepresentable_mean_fails_with_the_remedy(rng):
    data = simulate_line(rng, 3.3)
    with pytest.raises(ji.InferenceError, match=r"rounding the mean.*float64.*subtract an offset"):
        ji.kalman_filter(make_model(), data)
    result = ji.kalman_filter(make_model(), data, throw=False)
    assert not result.info.converged
    assert_allclose(result.mean[-1], fit_line(data)[0][-1], rtol=1e-7)


def test_too_diffuse_start_fails_with_the_remedy(rng):
    with pytest.raises(ji.InferenceError, match=r"covariances.*float64.*initial std"):
        ji.kalman_filter(make_model(1e8, response=[[0.3, 0.7]]), simulate_line(rng, 0))


def test_state_with_zero_variance_is_accepted(rng):
    model = make_model([1, 0], np.eye(2), process_cov=np.diag([1e-4, 0]), inputs=[0, 0.1])
    result = ji.kalman_filter(model, simulate_line(rng, 0))
    assert_allclose(result.mean[:, 1], 0.1 * TIMES, rtol=1e-7)
    assert not result.std[:, 1].any()


def test_state_with_underflowing_variance_is_accepted(rng):
    model = make_model(1, np.diag([1, 0.9]), process_cov=np.diag([1e-4, 0]), response=[[1, 1]])
    result = ji.kalman_filter(model, simulate_line(rng, 0))
    assert result.std[300, 1] > 0 == result.std[-1, 1]


def test_added_sensor_preserves_conversion_errors_of_both_offsets():
    model = make_model(offset=[1e8 + 0.3]).with_sensor([[0, 1]], 1, offset=[1e9 + 0.7])
    assert_allclose(
        np.asarray(model.offset, float) + np.asarray(model.conversion_errors["offset"]),
        [1e8 + 0.3, 1e9 + 0.7],
        rtol=1e-14,
    )


def test_random_models_are_accurate_or_fail(rng):
    accepted_count = 0
    for index in range(90):
        angle, process_root = (
            rng.uniform(0, 3),
            rng.normal(size=(2, 1)) * 10 ** rng.uniform(-6, -1) * (index % 2),
        )
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        arrays = {
            "std": 10 ** rng.uniform(0, 3),
            "transition": [rotation, np.diag([0.9999, 0.99]), np.array([[1, 1e-3], [0, 1]])][index % 3],
            "process_cov": process_root @ process_root.T,
            "response": rng.normal(size=(1, 2)),
            "noise_cov": NOISE_STD**2,
            "inputs": 1e-3 * rng.normal(size=2),
            "offset": 10 ** rng.uniform(0, 7, 1),
        }
        state, data = arrays["std"] * rng.normal(size=2), NOISE_STD * rng.normal(size=STEP_COUNT)
        for t in TIMES:
            data[t] += (arrays["response"] @ state + arrays["offset"])[0]
            state = arrays["transition"] @ state + arrays["inputs"] + process_root[:, 0] * rng.normal()
        result = ji.kalman_filter(make_model(**arrays), data, throw=False)
        mean, std = filter_with_statsmodels(data, **arrays)
        if result.info.converged:
            accepted_count += 1
            assert compute_error(result.mean, mean, std) < 0.1
        else:
            assert compute_error(mean.astype(np.float32), mean, std) > 0.01
    assert accepted_count > 45
