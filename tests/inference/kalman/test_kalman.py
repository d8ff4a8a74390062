"""The Kalman estimators against dense algebra on the stacked problem, and against statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxinv as ji


def make_arrays(rng, n=3, m=2, steps=19):
    """Return time-varying arrays with missing data, and singular covariances and one singular transition."""

    def draw_covariance(*shape):
        root = rng.normal(size=shape)
        return root @ root.mT

    arrays = {
        "mean": rng.normal(size=n),
        "cov": draw_covariance(n, n - 1),
        "transition": rng.normal(size=(steps, n, n)) / np.sqrt(n),
        "process_cov": draw_covariance(steps, n, 1),
        "response": rng.normal(size=(steps, m, n)),
        "noise_cov": draw_covariance(steps, m, m + 2),
        "control": rng.normal(size=(n, 2)),
        "inputs": rng.normal(size=(steps, 2)),
        "offset": rng.normal(size=m),
        "data": rng.normal(size=(steps, m)),
    }
    arrays["transition"][2] = arrays["process_cov"][1] = 0
    arrays["data"][1, 0] = arrays["data"][3] = arrays["data"][4, -1] = np.nan
    return arrays


def build_model_and_data(arrays):
    model_arrays = {name: x for name, x in arrays.items() if name not in ("mean", "cov", "data")}
    return ji.StateSpace(ji.Normal(arrays["mean"], cov=arrays["cov"]), **model_arrays), arrays["data"]


def solve_stacked_problem(arrays, stop_index=None):
    """Return the mean, per-step covariances, evidence and joint covariance, given `data[:stop_index]`."""
    steps, n = len(arrays["data"]), len(arrays["mean"])
    shift = np.zeros((steps * n, steps * n))
    shift[n:, :-n] = block_diag(*arrays["transition"][:-1])
    propagator = np.linalg.inv(np.eye(steps * n) - shift)
    mean = propagator @ np.concatenate([arrays["mean"], *(arrays["inputs"][:-1] @ arrays["control"].T)])
    cov = propagator @ block_diag(arrays["cov"], *arrays["process_cov"][:-1]) @ propagator.T
    data = (arrays["data"] - arrays["offset"])[:stop_index].ravel()
    measured_indices = np.flatnonzero(~np.isnan(data))
    response = block_diag(*arrays["response"])[measured_indices]
    marginal = (
        response @ cov @ response.T
        + block_diag(*arrays["noise_cov"])[np.ix_(measured_indices, measured_indices)]
    )
    residual = data[measured_indices] - response @ mean
    gain = np.linalg.solve(marginal, response @ cov).T
    mean, cov = mean + gain @ residual, cov - gain @ response @ cov
    blocks = np.einsum("titj->tij", cov.reshape(steps, n, steps, n))
    return mean.reshape(steps, n), blocks, multivariate_normal.logpdf(residual, cov=marginal), cov


def get_outputs(result):
    return result.mean, result.cov, result.log_evidence


def assert_all_close(actual, expected, tolerance=1e-9):
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def make_local_level_model(initial_var=1.0, process_var=0.0, noise_var=1.0):
    return ji.StateSpace(ji.Normal(0, initial_var**0.5), 1, process_var, 1, noise_var)


@pytest.mark.parametrize(("n", "m", "method"), [(3, 2, "auto"), (10, 9, "sequential"), (2, 2, "parallel")])
def test_smoother_equals_the_stacked_problem(rng, n, m, method):
    arrays = make_arrays(rng, n, m)
    result = ji.kalman_smoother(*build_model_and_data(arrays), method=method)
    mean, cov, evidence, _ = solve_stacked_problem(arrays)
    assert_all_close(get_outputs(result), (mean, cov, evidence))
    assert_allclose(result.std**2, np.einsum("tii->ti", cov), atol=1e-9)
    assert result.info.converged


def test_filter_equals_the_stacked_problem_up_to_each_step(rng):
    arrays = make_arrays(rng)
    result = jax.device_get(ji.kalman_filter(*build_model_and_data(arrays)))
    for t in range(len(arrays["data"])):
        mean, cov, evidence, _ = solve_stacked_problem(arrays, t + 1)
        actual = result.mean[t], result.cov[t], result.log_predictive[: t + 1].sum()
        assert_all_close(actual, (mean[t], cov[t], evidence))


def test_smoother_equals_statsmodels(rng):
    arrays = make_arrays(rng)
    statsmodels_smoother = KalmanSmoother(2, 3)
    statsmodels_smoother.bind(arrays["data"].copy())
    statsmodels_smoother.initialize_known(arrays["mean"], arrays["cov"])
    names = {
        "transition": "transition",
        "state_cov": "process_cov",
        "design": "response",
        "obs_cov": "noise_cov",
    }
    for statsmodels_name, field_name in names.items():
        statsmodels_smoother[statsmodels_name] = np.moveaxis(arrays[field_name], 0, -1)
    statsmodels_smoother["selection"], statsmodels_smoother["obs_intercept"] = np.eye(3), arrays["offset"]
    statsmodels_smoother["state_intercept"] = arrays["control"] @ arrays["inputs"].T
    statsmodels_smoother = statsmodels_smoother.smooth()
    assert_all_close(
        get_outputs(ji.kalman_smoother(*build_model_and_data(arrays))),
        (
            statsmodels_smoother.smoothed_state.T,
            statsmodels_smoother.smoothed_state_cov.T,
            statsmodels_smoother.llf,
        ),
    )


def test_nile_matches_reference_values(shared_data):
    flow = np.loadtxt(shared_data / "nile.csv", delimiter=",", skiprows=1)[:, 1]
    result = ji.kalman_smoother(make_local_level_model(1e14, 1469.1, 15099), flow)
    assert_allclose(np.asarray(result.mean)[[0, -1], 0], [1111.668319, 798.370293], atol=1e-6, rtol=0)
    assert_allclose(np.asarray(result.cov)[[0, -1], 0, 0], 4032.157942, atol=1e-6, rtol=0)
    assert_allclose(result.log_predictive[1:].sum(), -632.545625, atol=1e-6, rtol=0)

    def compute_gradient(variances):
        gradient = jax.grad(lambda v: ji.kalman_filter(make_local_level_model(1e14, *v), flow).log_evidence)(
            variances
        )
        return gradient, gradient

    compute_hessian_and_gradient, variances = (
        jax.jit(jax.jacfwd(compute_gradient, has_aux=True)),
        np.array([1200.0, 14000.0]),
    )
    for _ in range(6):
        variances = variances - np.linalg.solve(*compute_hessian_and_gradient(variances))
    assert_allclose(variances, [1469.18, 15098.52], atol=0.01, rtol=0)


def test_gradients_with_singular_covariances_and_missing_data(rng):
    arrays = make_arrays(rng, n=2, steps=6)
    weights = rng.normal(size=(6, 2)), rng.normal(size=(6, 2, 2)), 1.0

    def compute_loss(outputs):
        return sum((w * x).sum() for w, x in zip(weights, outputs[:3], strict=True))

    gradient = jax.jit(
        jax.grad(
            lambda a, scale: scale * compute_loss(get_outputs(ji.kalman_smoother(*build_model_and_data(a))))
        )
    )
    gradients, scaled_gradients = gradient(arrays, 1.0), gradient(arrays, 1e-30)
    for name, x in arrays.items():
        # A general direction leaves the cone of singular covariances, where roots have no derivative.
        step = 1e-6 * rng.normal(size=x.shape)
        step = step + step.mT if "cov" in name else step
        above, below = (
            compute_loss(solve_stacked_problem(arrays | {name: x + sign * step})) for sign in (1, -1)
        )
        assert_allclose(np.sum(gradients[name] * step), (above - below) / 2, rtol=1e-6, err_msg=name)
        assert_allclose(scaled_gradients[name] * 1e30, gradients[name], atol=1e-10)
    with pytest.raises(Exception, match="process_cov must be"):
        jax.block_until_ready(gradient(arrays | {"process_cov": -arrays["process_cov"]}, 1.0))


def test_results_do_not_depend_on_units(rng):
    arrays = make_arrays(rng)
    state_units, data_units = np.array([1e-30, 1, 1e25]), np.array([1e20, 1e-40])
    units = {
        "mean": state_units,
        "cov": np.outer(state_units, state_units),
        "transition": np.outer(state_units, 1 / state_units),
        "process_cov": np.outer(state_units, state_units),
        "response": np.outer(data_units, 1 / state_units),
        "noise_cov": np.outer(data_units, data_units),
        "control": state_units[:, None],
        "inputs": 1,
        "offset": data_units,
        "data": data_units,
    }
    result = ji.kalman_smoother(
        *build_model_and_data({name: arrays[name] * unit for name, unit in units.items()})
    )
    jacobian = np.sum(~np.isnan(arrays["data"]) * np.log(data_units))
    assert_all_close(
        (
            result.mean / state_units,
            result.cov / np.outer(state_units, state_units),
            result.log_evidence + jacobian,
        ),
        solve_stacked_problem(arrays)[:3],
    )


def test_masks_and_infinite_variances_mean_not_measured(rng):
    arrays = make_arrays(rng)
    missing = np.isnan(arrays["data"])
    filled, noise = np.where(missing, 99, arrays["data"]), arrays["noise_cov"].copy()
    np.einsum("tii->ti", noise)[missing] = np.inf
    for change in {"data": np.ma.array(filled, mask=missing)}, {"data": filled, "noise_cov": noise}:
        assert_all_close(
            get_outputs(ji.kalman_smoother(*build_model_and_data(arrays | change))),
            solve_stacked_problem(arrays)[:3],
        )


def test_streaming_and_continuing_equal_one_pass(rng):
    model, data = build_model_and_data(make_arrays(rng))
    full_result, state = jax.device_get(ji.kalman_filter(model, data)), ji.kalman_start(model)
    for t, datum in enumerate(data):
        if t == 7:
            continued = ji.kalman_filter(model, data[t:], start=state)
            assert_all_close(
                get_outputs(continued), (full_result.mean[t:], full_result.cov[t:], full_result.log_evidence)
            )
        state = ji.kalman_step(model, state, datum)
        assert_all_close((state.mean, state.cov), (full_result.mean[t], full_result.cov[t]))
    assert_allclose(state.log_evidence, full_result.log_evidence)
    with pytest.raises(ji.InferenceError, match="time axis ends"):
        ji.kalman_step(model, state, data[0])


def test_gradient_through_a_scan_of_steps_at_zero_process_noise():
    def compute_evidence(variance):
        model = make_local_level_model(process_var=variance)
        steps = jax.lax.scan(lambda s, d: (ji.kalman_step(model, s, d), None), ji.kalman_start(model), data)
        return steps[0].log_evidence

    data, precision = np.array([1.0, 4.0]), np.linalg.inv([[2, 1], [1, 2]])
    assert_allclose(
        jax.jit(jax.grad(compute_evidence))(0.0), ((precision @ data)[1] ** 2 - precision[1, 1]) / 2
    )


def test_forecast_equals_the_stacked_problem(rng):
    arrays = make_arrays(rng)
    model, data = build_model_and_data(arrays)
    state = ji.kalman_start(model)
    for datum in data[:15]:
        state = ji.kalman_step(model, state, datum)
    forecast = ji.kalman_forecast(model, state, 4)
    mean, cov = (x[15:] for x in solve_stacked_problem(arrays, 15)[:2])
    response = arrays["response"][15:]
    assert_all_close((forecast.mean, forecast.cov), (mean, cov))
    assert_allclose(forecast.data_mean, np.matvec(response, mean) + arrays["offset"])
    assert_allclose(forecast.data_cov, response @ cov @ response.mT + arrays["noise_cov"][15:])


def test_sample_paths_have_the_joint_posterior_covariance(rng):
    arrays = make_arrays(rng, n=2, steps=6)
    samples = np.asarray(
        ji.kalman_smoother(*build_model_and_data(arrays), key=jax.random.key(0), n_samples=20_000).samples
    )
    mean, _, _, cov = solve_stacked_problem(arrays)
    assert samples.shape == (20_000, 6, 2)
    assert_allclose(samples.mean(axis=0), mean, atol=1e-9)
    error = np.sqrt((np.outer(cov.diagonal(), cov.diagonal()) + cov**2) / 10_000)
    assert np.all(np.abs(np.cov(samples.reshape(20_000, -1).T) - cov) <= 4 * error + 1e-12)


def test_with_sensor_combines_both_sensors():
    model = make_local_level_model().with_sensor(1, [4, 4], offset=100)
    result = ji.kalman_filter(model, [[10, 112], [np.nan, np.nan]])
    assert_all_close((result.mean, result.cov), (13 / 2.25, 1 / 2.25))


def test_missing_values_and_tiny_variances():
    def run_estimator(variances, data):
        return get_outputs(
            ji.kalman_filter(
                ji.StateSpace(
                    ji.Normal(0, cov=[[variances[0]]]), 0, variances[0], 1, np.ones(2) * variances[1]
                ),
                data,
            )
        )

    mean, cov, evidence = run_estimator((1, 1), [2, np.nan])
    assert_all_close((mean[:, 0], cov[:, 0, 0], evidence), ([1, 0], [0.5, 1], -1 - np.log(4 * np.pi) / 2))
    assert_all_close(run_estimator((1, 1), [np.nan, np.nan]), (0, 1, 0))
    mean, cov, _ = run_estimator((1e-12, 1e-12), [2e-6, 2e-6])
    assert_all_close((mean / 1e-6, cov / 5e-13), (1, 1))
    assert_allclose(run_estimator((1, [1e-8, 1]), [0, 0])[1].ravel(), [1e-8, 0.5])


def test_float32_diffuse_start_and_large_mean(float32):
    for variance in 1e8, 1e20:
        result = ji.kalman_filter(make_local_level_model(variance), [3])
        assert result.cov.dtype == np.float32
        assert_all_close((result.mean, result.cov), (3, 1), 1e-6)
    assert_allclose(ji.kalman_filter(make_local_level_model(1e6, noise_var=1e-4), [300]).std, 0.01, rtol=1e-6)


@pytest.mark.usefixtures("optimised")
def test_float32_stays_accurate_and_semi_definite_for_a_million_steps(rng):
    data = rng.normal(size=1_000_000)

    def run_estimator(data):
        model = ji.StateSpace(ji.Normal([0, 0], 1e4), [[1, 1], [0, 1]], np.diag([0, 1e-4]), [[1, 0]], 1)
        return jax.device_get(ji.kalman_smoother(model, data))

    with jax.enable_x64(False):
        float32_result = run_estimator(data)
    (a, b), (_, c) = float32_result.cov.T
    assert np.all((a > 0) & (a * c > b * b))
    # The filter's memory is a few hundred steps, so short float64 runs are references for both ends.
    for window, end in (np.s_[:2000], np.s_[:1000]), (np.s_[-2000:], np.s_[-1000:]):
        float64_result = run_estimator(data[window])
        std = np.asarray(float64_result.std)[end]
        assert np.abs((float32_result.mean[end] - float64_result.mean[end]) / std).max() < 1e-3
        assert (
            np.abs((float32_result.cov[end] - float64_result.cov[end]) / std[:, None] / std[..., None]).max()
            < 1e-3
        )
    assert_allclose(float32_result.log_evidence, float32_result.log_predictive.sum(dtype=float), rtol=1e-5)


def test_gradient_of_a_batch_of_smoothers_and_their_samples():
    def compute_loss(variance, datum):
        model = make_local_level_model(noise_var=variance)
        result = ji.kalman_smoother(model, datum[None], key=jax.random.key(0), n_samples=2)
        return result.mean.sum() + result.samples.std()

    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(lambda v: jax.vmap(compute_loss, (None, 0))(v, jnp.arange(2.0)).sum())
    )
    assert_allclose(
        compute_value_and_gradient(2.0)[1],
        (compute_value_and_gradient(2 + 1e-6)[0] - compute_value_and_gradient(2 - 1e-6)[0]) / 2e-6,
        rtol=1e-6,
    )


def test_batch_members_fail_independently():
    def run_estimator(noise, data):
        return ji.kalman_filter(make_local_level_model(noise_var=noise), data, throw=False)

    scales = np.array([0, 1e-8, 1, 1])
    result = jax.jit(jax.vmap(run_estimator))(np.array([1.0, 1, 1, -1]), np.outer(scales, [2, 4]))
    assert result.info.converged.tolist() == [True, True, True, False]
    assert_allclose(result.mean[:3, :, 0], np.outer(scales[:3], [1, 2]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mean", np.nan, "mean holds NaN"),
        ("cov", -1, "cov must be symmetric"),
        ("transition", np.nan, "transition holds NaN"),
        ("transition", 1e200, "overflowed"),
        ("process_cov", -1, "process_cov must be"),
        ("process_cov", np.tri(3), "process_cov must be"),
        ("response", np.nan, "response or offset"),
        ("noise_cov", 0, "noise_cov must be"),
        ("noise_cov", -1, "noise_cov must be"),
        ("noise_cov", np.tri(2), "noise_cov must be"),
        ("inputs", np.nan, "inputs or the control"),
        ("data", np.inf, "data infinity"),
    ],
)
def test_invalid_values_raise(rng, name, value, message):
    arrays = make_arrays(rng)
    with pytest.raises(ji.InferenceError, match=message):
        ji.kalman_filter(*build_model_and_data(arrays | {name: arrays[name] * value}))


@pytest.mark.parametrize(
    ("change", "shapes"),
    [
        ({"process_cov": np.ones(2)}, r"\(2, 2\).*not \(2,\)"),
        ({"process_cov": np.ones((1, 1))}, r"\(2, 2\).*not \(1, 1\)"),
        ({"response": np.ones((2, 3))}, r"\(2, 2\).*not \(2, 3\)"),
        ({"noise_cov": 1}, r"\(2, 2\).*not \(\)"),
        ({"data": np.ones((19, 1))}, r"\(19, 2, 2\).*not \(19, 1\)"),
        ({"data": np.ones(19)}, r"\(19, 2, 2\).*not \(19,\)"),
        ({"transition": np.ones((25, 2, 2))}, r"\(19, 2\).*\(25, 2, 2\)"),
    ],
)
def test_shape_errors_give_both_shapes(rng, change, shapes):
    with pytest.raises(ValueError, match=shapes):
        ji.kalman_filter(*build_model_and_data(make_arrays(rng, n=2) | change))


def test_dynamics_may_omit_their_last_step(rng):
    arrays = make_arrays(rng)
    truncated = {name: arrays[name][:-1] for name in ("transition", "process_cov", "inputs")}
    assert_allclose(
        ji.kalman_filter(*build_model_and_data(arrays | truncated)).log_evidence,
        solve_stacked_problem(arrays)[2],
    )
