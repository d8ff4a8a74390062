"""Small edge-case inputs, and failures that must raise an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji

GAP_MASK = 1.0 - ((np.arange(100) >= 25) & (np.arange(100) < 80))


def amplitude(k):
    return 2.5 / (5 + k**2)


def make_example_prior():
    return ji.CorrelatedField(ji.Grid(100, spacing=0.01, periodic=True), ji.Amplitude(amplitude))


def test_amplitude_convention():
    def compute_std(noise, mask):
        return ji.wiener_filter(
            make_example_prior(), ji.Gaussian(np.zeros(100), std=noise).amend(lambda s: mask * s)
        ).std

    np.testing.assert_allclose(compute_std(0.3, 0 * GAP_MASK) ** 2, 0.8780894880, rtol=1e-9)
    np.testing.assert_allclose(compute_std(0.3, 1 + 0 * GAP_MASK), 0.1328415487, rtol=1e-9)
    np.testing.assert_allclose(compute_std(0.1, GAP_MASK)[50], 0.9245698233, rtol=1e-9)


def make_low_noise_problem(rng, shape, noise):
    cov, mask = reference.periodic_cov(shape, 1 / shape[0], amplitude), np.ones(shape)
    mask[shape[0] // 4 : shape[0] * 4 // 5] = 0
    data = mask * reference.draw(rng, cov).reshape(shape) + noise * rng.normal(size=shape)
    prior = ji.CorrelatedField(ji.Grid(shape, 1 / shape[0], periodic=True), ji.Amplitude(amplitude))
    likelihood = ji.Gaussian(data, std=noise).amend(ji.Diagonal(mask))
    return prior, likelihood, *reference.posterior(cov, np.diag(mask.ravel()), noise**2, data)


@pytest.mark.parametrize(("shape", "method"), [((100,), "auto"), ((100,), "cg"), ((32, 32), "auto")])
def test_low_noise_converges(rng, shape, method):
    for noise in (1e-3, 1e-4, 1e-6):
        prior, likelihood, mean, cov = make_low_noise_problem(rng, shape, noise)
        assert reference.sigmas_off(ji.wiener_filter(prior, likelihood, method=method).mean, mean, cov) < 0.01


@pytest.mark.parametrize(("shape", "method"), [((100,), "auto"), ((100,), "cg"), ((32, 32), "auto")])
def test_float32_is_accurate_or_error_recommends_float64(rng, float32, shape, method):
    for noise in (0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8):
        prior, likelihood, mean, cov = make_low_noise_problem(rng, shape, noise)
        try:
            actual = ji.wiener_filter(prior, likelihood, method=method).mean
        except ji.InferenceError as error:
            assert noise < 1e-3 and "float64" in str(error)
        else:
            assert actual.dtype == jnp.float32
            assert reference.sigmas_off(actual, mean, cov) < 0.1


def test_float32_cg_is_accurate_in_a_gap(float32):
    for seed in range(6):
        prior, likelihood, mean, cov = make_low_noise_problem(np.random.default_rng(seed), (100,), 1e-4)
        posterior = ji.wiener_filter(prior, likelihood, method="cg")
        assert reference.sigmas_off(posterior.mean, mean, cov) < 0.02


def test_default_grid_edges_do_not_wrap():
    ramp = np.linspace(-1, 1, 100)
    for spectrum in (ji.Amplitude(amplitude), ji.Matern(1, 0.3, 1.5)):
        mean = ji.wiener_filter(
            ji.CorrelatedField(ji.Grid(100, 0.01), spectrum), ji.Gaussian(ramp, std=0.1)
        ).mean
        np.testing.assert_allclose(mean, ramp, atol=0.06)


def test_large_mean_in_float32(float32):
    posterior = ji.wiener_filter(ji.Normal([300.0] * 3, std=10), ji.Gaussian([301.0, 299, 300], std=0.01))
    np.testing.assert_allclose(posterior.std, 0.01, rtol=1e-5)
    np.testing.assert_allclose(posterior.mean, [301, 299, 300], atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "dense", "cg"])
def test_missing_values(method):
    def run_estimator(data, std=1.0):
        return ji.wiener_filter(ji.Normal([0, 0], std=1), ji.Gaussian(data, std=std), method=method)

    for posterior in (
        run_estimator([2, np.nan]),
        run_estimator(np.ma.array([2, 7], mask=[0, 1])),
        run_estimator([2, 7], [1, np.inf]),
    ):
        np.testing.assert_allclose(posterior.mean, [1, 0], atol=1e-9)
        np.testing.assert_allclose(posterior.std**2, [0.5, 1], rtol=8 * posterior.info.std_error + 1e-9)
    np.testing.assert_array_equal(run_estimator([np.nan, np.nan]).mean, 0)
    gradients = jax.grad(lambda d, s: run_estimator(d, s).mean.sum(), (0, 1))(
        jnp.array([2, np.nan]), jnp.ones(2)
    )
    np.testing.assert_allclose(gradients, [[0.5, 0], [-1, 0]], atol=1e-6)


def test_no_data_on_a_large_field_gives_the_prior():
    prior = ji.CorrelatedField(ji.Grid((40, 40)), ji.Matern(2, 5, 1.5), mean=7)
    posterior = ji.wiener_filter(prior, ji.Gaussian(np.full((40, 40), np.nan), std=1))
    np.testing.assert_array_equal(posterior.mean, 7)


@pytest.mark.parametrize("method", ["auto", "dense"])
@pytest.mark.parametrize(
    ("prior", "noise", "data", "mean", "variance"),
    [
        (1, [1e-8, 1], [0, 0], [0, 0], [1e-8, 0.5]),
        (1e8, 1, [3], [3], [1]),
        (1e-12, 1e-12, [2e-6], [1e-6], [5e-13]),
        (1, 1, [1 + 0j], [2 / 3], [1 / 3]),
    ],
)
def test_extreme_variances_and_complex_data_in_float32(float32, method, prior, noise, data, mean, variance):
    likelihood = ji.Gaussian(data, std=np.sqrt(noise))
    posterior = ji.wiener_filter(ji.Normal(np.zeros(len(data)), std=prior**0.5), likelihood, method=method)
    np.testing.assert_allclose(posterior.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(posterior.std**2, variance, rtol=1e-3)


def test_scalar_with_two_measurements():
    likelihood = ji.Gaussian([10, 12], std=[1, 2]).amend(lambda s: jnp.stack([s, s]))
    assert ji.wiener_filter(ji.Normal(0, std=1), likelihood).mean == pytest.approx(13 / 2.25)


def test_results_do_not_depend_on_units(rng, float32):
    data = np.where(rng.random((40, 40)) < 0.3, rng.normal(size=(40, 40)), np.nan)

    def run_estimator(unit):
        prior = ji.CorrelatedField(ji.Grid((40, 40)), ji.Matern(unit, 5, 1.5), mean=3 * unit)
        posterior = ji.wiener_filter(prior, ji.Gaussian(data * unit, std=0.3 * unit))
        return np.array([posterior.mean, posterior.error_bars(8)[0]], float) / unit

    for unit in (1e-24, 1e24):
        np.testing.assert_allclose(run_estimator(unit), run_estimator(1.0), atol=2e-3)


@pytest.mark.filterwarnings("ignore:overflow")
def test_values_outside_float32_range_raise(float32):
    for data, std in [(1e40, 1), (1e-46, 1e-47)]:
        with pytest.raises(ji.InferenceError, match="change the units"):
            ji.wiener_filter(ji.Normal(0, std=1), ji.Gaussian(data, std=std))


def test_empty_data_give_the_prior():
    prior = make_example_prior()
    empty_response = ji.Interpolate(prior.grid, np.zeros((0, 1)))
    posterior = ji.wiener_filter(prior, ji.Gaussian([], std=0.1).amend(empty_response))
    np.testing.assert_allclose(posterior.mean, 0)
    np.testing.assert_allclose(posterior.std**2, 0.8780894880, rtol=1e-9)


def test_runs_with_jit_disabled():
    with jax.disable_jit():
        posterior = ji.wiener_filter(ji.Normal([0, 0], std=1), ji.Gaussian([2, np.nan], std=1))
    np.testing.assert_allclose(posterior.mean, [1, 0])


def test_overwriting_a_buffer_does_not_change_earlier_posterior():
    def run_estimator(gain):
        return ji.wiener_filter(ji.Normal([0, 0], 1), ji.Gaussian([1, 2], std=1).amend(lambda s: gain * s))

    buffer = np.ones(16)  # one of its slices is aligned so that JAX can share it
    posteriors = [run_estimator(buffer[i : i + 2]) for i in range(8)]
    buffer[:] = 10
    np.testing.assert_allclose([p.std for p in posteriors], 0.5**0.5)


def test_complex_std_and_big_endian_closure_raise():
    with pytest.raises(ValueError, match="std must be real"):
        ji.Gaussian([1j], std=1 + 1j)
    big_endian_gain = np.ones(2, ">f4")
    with pytest.raises(ValueError, match="big-endian"):
        ji.wiener_filter(
            ji.Normal([0, 0], 1), ji.Gaussian([1, 2], std=1).amend(lambda s: s * big_endian_gain)
        )


@pytest.mark.parametrize("limit", [2**31, 1e12, np.inf])
def test_max_steps_above_int32_range_is_accepted(float32, limit):
    prior, likelihood = ji.Normal([0, 0], 1), ji.Gaussian([1, 2], std=1)
    posterior = ji.wiener_filter(prior, likelihood, method="cg", max_steps=limit)
    np.testing.assert_allclose(posterior.mean, [0.5, 1], rtol=1e-4)


def test_integer_seed_is_rejected_as_key():
    with pytest.raises(ValueError, match=r"jax\.random\.key"):
        ji.wiener_filter(ji.Normal(0, std=1), ji.Gaussian(1, std=1), key=0, n_samples=2)


def test_accepts_array_like_data():
    values = np.arange(100.0) % 7
    expected = ji.wiener_filter(make_example_prior(), ji.Gaussian(values, std=1.0)).mean
    for data in (
        values.tolist(),
        values.astype(np.uint8),
        values.astype(">f4"),
        jnp.asarray(values, jnp.int32),
    ):
        np.testing.assert_array_equal(
            ji.wiener_filter(make_example_prior(), ji.Gaussian(data, std=1)).mean, expected
        )


FAILURES = {
    "positive": lambda x: (make_example_prior(), ji.Gaussian(np.ones(100), std=-x), {}),
    "not zero": lambda x: (make_example_prior(), ji.Gaussian(np.ones(100), std=0 * x), {}),
    "infinity. Mark": lambda x: (make_example_prior(), ji.Gaussian(np.inf * x * np.ones(100), std=1), {}),
    "response or the prior gives NaN": lambda x: (
        make_example_prior(),
        ji.Gaussian(np.ones(100), std=1).amend(lambda s: x * np.nan * s),
        {},
    ),
    "position=": lambda x: (make_example_prior(), ji.Gaussian(np.ones(100), std=x).amend(jnp.exp), {}),
    "not linear": lambda x: (
        make_example_prior(),
        ji.Gaussian(50 * np.ones(100), std=x).amend(lambda s: jnp.clip(s, -20, 20)),
        {},
    ),
    "max_steps": lambda x: (
        ji.Normal(np.zeros(100), 1),
        ji.Gaussian(np.ones(100), std=x).amend(jnp.cumsum),
        {"method": "cg", "max_steps": 1},
    ),
    "k = 0": lambda x: (
        ji.CorrelatedField(ji.Grid(9, periodic=True), ji.Amplitude(lambda k: x / k)),
        ji.Gaussian(np.ones(9), std=1),
        {},
    ),
    "length must be positive": lambda x: (
        ji.CorrelatedField(ji.Grid(9), ji.Matern(1, -x, 1.5)),
        ji.Gaussian(np.ones(9), std=1),
        {},
    ),
    "positive definite": lambda x: (
        ji.Normal([0, 0], std=1),
        ji.Gaussian([1, 2], cov=x * np.array([[1, 2], [2, 1]])),
        {},
    ),
    "symmetric": lambda x: (
        ji.Normal([0, 0], cov=x * np.array([[1, 0.5], [0, 1]])),
        ji.Gaussian([1, 2], std=1),
        {},
    ),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_failure_raises_with_its_cause(cause):
    def run_estimator(x, **extra_options):
        prior, likelihood, options = FAILURES[cause](x)
        return ji.wiener_filter(prior, likelihood, **options, **extra_options)

    with pytest.raises(ji.InferenceError, match=cause):
        run_estimator(1.0)
    if cause in ("positive", "position=", "max_steps"):
        assert not run_estimator(1.0, throw=False).info.converged
        with pytest.raises(RuntimeError, match=cause):
            jax.jit(lambda x: run_estimator(x).mean)(1.0).block_until_ready()


def test_unintended_broadcasting_is_rejected():
    with pytest.raises(ValueError, match=r"\(100, 1\).*\(100,\)"):
        ji.wiener_filter(make_example_prior(), ji.Gaussian(np.ones((100, 1)), std=1))
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        ji.Gaussian(np.ones(3), std=np.ones((3, 1)))
    with pytest.raises(ValueError, match=r"Sensor 1.*\(5,\).*\(100,\)"):
        ji.wiener_filter(
            make_example_prior(), ji.Gaussian(np.ones(100), std=1) + ji.Gaussian(np.ones(5), std=1)
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_samples": 3}, "even"),
        ({"n_samples": 2}, "key"),
        ({"method": "lu"}, "method"),
        ({"tol": 0}, "tol"),
        ({"position": np.ones(3)}, "position"),
    ],
)
def test_error_names_the_invalid_option(options, cause):
    with pytest.raises(ValueError, match=cause):
        ji.wiener_filter(make_example_prior(), ji.Gaussian(np.ones(100), std=1), **options)


def test_oversized_dense_solve_is_rejected():
    prior = ji.CorrelatedField(ji.Grid((512, 512), periodic=True), ji.Matern(1, 5, 0.5))
    with pytest.raises(ValueError, match="GB"):
        ji.wiener_filter(prior, ji.Gaussian(np.ones((512, 512)), std=1), method="dense")
