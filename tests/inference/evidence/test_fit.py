"""`fit` against the optimum of a dense Gaussian process, found by SciPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
from reference import draw, matern_cov, periodic_cov

import jaxinv as ji

SIZE, KEY = 100, jax.random.key(0)
POINTS = np.arange(float(SIZE))[:, None]
NAMES = ["prior.spectrum.std", "prior.spectrum.length", "likelihood.std", "prior.mean"]


def transform_log_normal(mean, x):
    """Map the standard normal `x` to `LogNormal(mean, 2 * mean)`."""
    return mean * np.exp(np.log(5) ** 0.5 * x) / 5**0.5


def find_optimum(values, log_evidence, size):
    """Return the values that maximise evidence plus hyperprior, and their standard deviations."""

    def compute_loss(x):
        return x @ x / 2 - log_evidence(*values(x))

    options = {"method": "L-BFGS-B", "bounds": [(-4, 4)] * size, "tol": 1e-12}
    runs = [scipy.optimize.minimize(compute_loss, np.full(size, start), **options) for start in (0.1, 0.6)]
    x = min(runs, key=lambda run: run.fun).x  # a first step that lands on a bound can stay there
    steps = 1e-3 * np.eye(size)
    hessian = [
        [
            compute_loss(x + a + b)
            - compute_loss(x + a - b)
            - compute_loss(x - a + b)
            + compute_loss(x - a - b)
            for a in steps
        ]
        for b in steps
    ]
    slopes = np.array([values(x + a) - values(x - a) for a in steps])
    return values(x), np.sqrt(np.diag(slopes.T @ np.linalg.solve(hessian, slopes)))


def compute_log_density(data, mean, cov):
    is_measured = ~np.isnan(data)
    cov = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(cov[np.ix_(is_measured, is_measured)]))
    return scipy.stats.multivariate_normal(None, cov).logpdf(data[is_measured] - mean)


def compute_evidence(data, std, length, noise, mean):
    return compute_log_density(data, mean, matern_cov(POINTS, std, length, 1.5) + noise**2 * np.eye(SIZE))


def find_reference_optimum(data, offset_factor=1.0):
    def values(x):
        return np.r_[
            transform_log_normal(
                np.array([2 * offset_factor, 6 / offset_factor, 0.3 * offset_factor]), x[:3]
            ),
            10 * x[3],
        ]

    return find_optimum(values, lambda *v: compute_evidence(data, *v), 4)


def make_model(data, offset_factor=1.0):
    std, length, noise = (
        ji.LogNormal(mean, 2 * mean) for mean in (2 * offset_factor, 6 / offset_factor, 0.3 * offset_factor)
    )
    prior = ji.CorrelatedField(ji.Grid(SIZE), ji.Matern(std, length, 1.5), ji.Normal(0, 10))
    return prior, ji.Gaussian(data, std=noise)


def stack_parameters(values, names=NAMES):
    return np.array([values[name] for name in names])


@pytest.fixture
def data(rng):
    data = 3 + draw(rng, matern_cov(POINTS, 2, 6, 1.5)) + 0.3 * rng.standard_normal(SIZE)
    data[40:52] = np.nan
    return data


@pytest.mark.parametrize("offset_factor", [1.0, 10.0, 0.1])
def test_reaches_dense_optimum_from_distant_start(data, offset_factor):
    result, (expected_values, std) = (
        ji.fit(*make_model(data, offset_factor), key=KEY),
        find_reference_optimum(data, offset_factor),
    )
    assert result.info.converged and result.info.steps < 20
    assert np.abs((stack_parameters(result.parameters) - expected_values) / std).max() < 0.02
    np.testing.assert_allclose(stack_parameters(result.std), std, rtol=0.02)


def test_result_contains_fitted_values_and_evidence(data):
    result = ji.fit(*make_model(data), key=KEY)
    assert isinstance(result.likelihood, ji.Gaussian)
    spectrum = result.prior.spectrum
    values = np.array([spectrum.std, spectrum.length, result.likelihood.std, result.prior.mean])
    np.testing.assert_array_equal(values, stack_parameters(result.parameters))
    assert result.log_evidence == pytest.approx(compute_evidence(data, *values), abs=0.01)


@pytest.mark.parametrize("offset_factor", [10.0, 0.1])
def test_float32_cg_optimum_is_within_probe_error(data, offset_factor, float32):
    result, (expected_values, std) = (
        ji.fit(*make_model(data, offset_factor), key=KEY, method="cg"),
        find_reference_optimum(data, offset_factor),
    )
    assert result.info.solver_steps > 0
    assert np.abs((stack_parameters(result.parameters) - expected_values) / std).max() < 3 / 64**0.5
    np.testing.assert_allclose(stack_parameters(result.std), std, rtol=0.3)


def test_fits_psf_width_and_gain(rng):
    lags = np.fft.fftshift(np.fft.fftfreq(SIZE, 1 / SIZE))

    def amplitude(k):
        return 30 / (1 + 20 * k)

    def apply_blur(width, gain, signal):
        return ji.Convolution(gain * jnp.exp(-((lags / width) ** 2) / 2), "wrap")(signal)

    def compute_cov(width, gain):
        matrix = scipy.linalg.circulant(np.fft.ifftshift(gain * np.exp(-((lags / width) ** 2) / 2)))
        return matrix @ periodic_cov((SIZE,), 1.0, amplitude) @ matrix.T + 0.01 * np.eye(SIZE)

    data = draw(rng, compute_cov(2.0, 0.7))
    response = jax.tree_util.Partial(apply_blur, ji.LogNormal(1, 2), ji.Normal(0, 1))  # a gain starts at zero
    prior = ji.CorrelatedField(ji.Grid(SIZE, periodic=True), ji.Amplitude(amplitude))
    result = ji.fit(prior, ji.Gaussian(data, std=0.1).amend(response), key=KEY)
    expected_values, std = find_optimum(
        lambda x: np.r_[transform_log_normal(1, x[0]), x[1]],
        lambda *v: compute_log_density(data, 0, compute_cov(*v)),
        2,
    )
    assert np.abs((np.abs(list(result.parameters.values())) - np.abs(expected_values)) / std).max() < 0.02


def test_resumes_from_saved_state(data, tmp_path):
    problem = make_model(data)
    start = ji.fit_start(*problem, key=KEY)
    assert all(map(eqx.is_array, jax.tree.leaves(start)))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", ji.fit_step(ji.fit_step(start)))
    state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", start)
    assert state.optimiser.steps == 2
    while not state.done:
        state = ji.fit_step(state)
    resumed = ji.fit_result(*problem, ji.fit_step(state))
    np.testing.assert_array_equal(
        stack_parameters(resumed.parameters), stack_parameters(ji.fit(*problem, key=KEY).parameters)
    )


def test_failures_raise_with_their_cause(data):
    with pytest.raises(ji.InferenceError, match="did not converge"):
        ji.fit(*make_model(data), key=KEY, max_steps=1)
    with pytest.raises(ji.InferenceError, match="infinity"):
        ji.fit(*make_model(np.where(np.arange(SIZE) == 3, np.inf, data)), key=KEY)
    with pytest.raises(ValueError, match="nothing to fit"):
        ji.fit(ji.Normal(np.zeros(SIZE), 1), ji.Gaussian(data, std=1), key=KEY)


def fit_noise(data, **options):
    return ji.fit(ji.Normal(np.zeros(20), 1), ji.Gaussian(data, std=ji.LogNormal(1, 2)), key=KEY, **options)


def find_optimal_noise(data):
    def compute_slope(x):
        noise = transform_log_normal(1, x) ** 2
        return np.log(5) ** 0.5 * noise * np.sum(data**2 / (1 + noise) ** 2 - 1 / (1 + noise)) - x

    return transform_log_normal(1, scipy.optimize.brentq(compute_slope, 0, 4))


def test_batch_members_fail_independently_under_jit(rng):
    batch = 3 * rng.standard_normal((3, 20))
    batch[1, 0] = np.inf
    result = jax.jit(jax.vmap(lambda data: fit_noise(data, throw=False)))(batch)
    assert result.info.converged.tolist() == [True, False, True]
    for i in (0, 2):
        noise = find_optimal_noise(batch[i])
        assert result.likelihood.std[i] == pytest.approx(noise, rel=2e-3)
        expected = scipy.stats.norm(0, np.hypot(1, noise)).logpdf(batch[i]).sum()
        assert result.log_evidence[i] == pytest.approx(expected, abs=0.01)


def test_optimum_is_differentiable(rng):
    data = 3 * rng.standard_normal(20)
    actual = jax.grad(lambda data: fit_noise(data, tol=1e-4).likelihood.std)(data)
    expected = [
        (find_optimal_noise(data + step) - find_optimal_noise(data - step)) / 2e-4
        for step in 1e-4 * np.eye(20)
    ]
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_second_derivative_and_std_derivative(rng):
    data = 3 * rng.standard_normal(20)

    def run_fit(scale):
        return fit_noise(scale * data, tol=1e-5)

    def compute_reference_std(scale):
        def log_evidence(noise):
            return scipy.stats.norm(0, np.hypot(1, noise)).logpdf(scale * data).sum()

        return find_optimum(lambda x: transform_log_normal(1, x), log_evidence, 1)[1]

    second_difference = (
        find_optimal_noise(1.01 * data) - 2 * find_optimal_noise(data) + find_optimal_noise(0.99 * data)
    ) / 1e-4

    def compute_slope_and_std(scale):
        _, slope, fit = jax.jvp(lambda x: ((fit := run_fit(x)).likelihood.std, fit), (scale,), (1.0,), True)
        return slope, fit.std["likelihood.std"]

    second_derivative, std_derivative = jax.jit(jax.jacfwd(compute_slope_and_std))(1.0)
    assert second_derivative == pytest.approx(second_difference, rel=1e-3)
    assert std_derivative == pytest.approx(
        (compute_reference_std(1.01) - compute_reference_std(0.99)).item() / 0.02, rel=0.01
    )


def test_info_repr_contains_values(rng):
    info = fit_noise(3 * rng.standard_normal(20)).info
    assert f"converged=True, steps={int(info.steps)}, solver_steps=0" in repr(info)


def test_parameter_names_ignore_map(data):
    prior, likelihood = make_model(data)
    gain = ji.Diagonal(ji.LogNormal(1, 1))
    assert set(ji.log_density(prior.map(jnp.sinh), likelihood).parameters(np.zeros(204))) == set(NAMES)
    names = ji.log_density(prior.map(gain).map(gain), likelihood).parameters(np.zeros(206))
    assert set(names) - set(NAMES) == {"prior.outer.steps[0].weights", "prior.inner.outer.steps[0].weights"}
