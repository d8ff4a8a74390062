"""Linear least squares and ridge against NumPy, SciPy, closed forms and NIST's certified values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxinv as ji

METHODS = ["dense", "cg"]


@pytest.fixture
def problem(rng):
    return rng.normal(size=(12, 3)), rng.normal(size=12), rng.uniform(0.5, 2, 12)


def make_likelihood(matrix, data, std):
    return ji.Gaussian(data, std=std).amend(ji.Matrix(matrix))


def solve_closed_form(matrix, data, std, strength=0.0, xp=np):
    whitened = matrix / std[:, None]
    cov = xp.linalg.inv(whitened.conj().T @ whitened + strength * np.eye(matrix.shape[1]))
    return cov @ whitened.conj().T @ (data / std), cov


@pytest.mark.parametrize("method", METHODS)
def test_weighted_with_missing_data(problem, method):
    matrix, data, std = problem
    mean, cov = solve_closed_form(matrix[2:], data[2:], std[2:])
    data[0], std[1] = np.nan, np.inf
    result = ji.least_squares(make_likelihood(matrix, data, std), 3, method=method)
    assert result.info.converged and result.info.route == method and result.info.std_error == 0
    assert_allclose(result.mean, mean, rtol=1e-9)
    assert_allclose(result.cov, cov, rtol=1e-9)


def test_scalar_with_two_measurements():
    likelihood = ji.Gaussian(10, std=1) + ji.Gaussian(12, std=2)
    assert_allclose(ji.least_squares(likelihood, ()).mean, 10.4)
    assert_allclose(ji.ridge(likelihood, (), 1).mean, 52 / 9)


def test_fused_correlated_sensors_of_a_dict_with_an_offset(problem, rng):
    matrix, data, std = problem
    root = rng.normal(size=(8, 8))
    noise = scipy.linalg.block_diag(root @ root.T, np.diag(std[8:] ** 2))
    likelihood = ji.Gaussian(data[:8] + 5, cov=noise[:8, :8]).amend(lambda s: matrix[:8] @ s + 5)
    likelihood += make_likelihood(matrix[8:], data[8:], std[8:])
    result = ji.least_squares(likelihood.amend(lambda s: jnp.append(s["a"], s["b"])), {"a": 2, "b": ()})
    cov = np.linalg.inv(matrix.T @ np.linalg.solve(noise, matrix))
    assert_allclose(
        np.append(result.mean["a"], result.mean["b"]), cov @ matrix.T @ np.linalg.solve(noise, data)
    )
    assert_allclose(result.cov, cov)


def test_complex_signal(problem, rng):
    matrix, data, std = problem
    matrix, data = matrix + 1j * rng.normal(size=matrix.shape), data + 1j * rng.normal(size=12)
    result = ji.least_squares(make_likelihood(matrix, data, std), jax.ShapeDtypeStruct((3,), complex))
    mean, cov = solve_closed_form(matrix, data, std)
    assert_allclose(result.mean, mean)
    assert_allclose(result.cov, cov)
    assert_allclose(result.std, np.sqrt(np.diag(cov).real))


def test_complex_datum_counts_as_two_real_data():
    likelihood = ji.Gaussian(1 + 0j, std=1)
    result = ji.least_squares(likelihood, ())
    assert_allclose([result.mean, result.std**2], [1, 0.5])
    assert_allclose(ji.ridge(likelihood, (), 1).mean, 2 / 3)


@pytest.mark.parametrize("method", METHODS)
def test_extreme_units_in_float32(problem, float32, method):
    matrix, data, std = problem
    units = np.array([1e-22, 1, 1e22])
    result = ji.least_squares(
        make_likelihood(1e-12 * matrix * units, 1e-12 * data, 1e-12 * std), 3, method=method
    )
    whitened = matrix / std[:, None]
    assert_allclose(np.asarray(result.mean) * units, np.linalg.lstsq(whitened, data / std)[0], atol=1e-5)
    assert_allclose(
        np.asarray(result.std) * units, np.linalg.norm(np.linalg.pinv(whitened), axis=1), rtol=1e-4
    )


def test_float32_fails_where_rounding_exceeds_the_error_bars(problem, float32):
    matrix, data, std = problem
    with pytest.raises(ji.InferenceError, match="float64"):
        ji.least_squares(make_likelihood(matrix, data, 1e-10 * std), 3, method="dense")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fault", ["dependent", "zero_column", "missing"])
def test_rank_deficiency_suggests_a_prior(problem, method, fault):
    matrix, data, std = problem
    if fault == "missing":
        data[2:] = np.nan
    else:
        matrix[:, 2] = 1e9 * (matrix[:, 0] - matrix[:, 1] / 3) if fault == "dependent" else 0
    with pytest.raises(ji.InferenceError, match=r"is rank-deficient.*prior"):
        ji.least_squares(make_likelihood(matrix, data, std), 3, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_error_names_the_invalid_value(problem, method):
    matrix, data, std = problem
    with pytest.raises(ji.InferenceError, match="std must be positive"):
        ji.least_squares(make_likelihood(matrix, data, -std), 3, method=method)
    matrix[0, 0] = np.nan
    with pytest.raises(ji.InferenceError, match="NaN"):
        ji.least_squares(make_likelihood(matrix, data, std), 3, method=method)


def test_invalid_arguments(problem):
    likelihood = make_likelihood(*problem)
    with pytest.raises(ji.InferenceError, match="max_steps"):
        ji.least_squares(likelihood, 3, method="cg", max_steps=1)
    with pytest.raises(TypeError, match="domain"):
        ji.least_squares(likelihood, 3.0)
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        ji.least_squares(ji.Gaussian(np.ones((3, 1)), std=1), 3)
    with pytest.raises(ValueError, match=r"position has shape \(2,\).*\(3,\)"):
        ji.least_squares(likelihood, 3, position=[1, 2])
    for strength in (-1, np.nan, [1, 2, 3]):
        with pytest.raises(ValueError, match="strength"):
            ji.ridge(likelihood, 3, strength)


def test_matrix_free_batch_members_fail_independently(problem):
    matrix, data, std = problem
    factors = np.array([0, 1e-8, 1, 1])
    matrices = np.stack([matrix, matrix, matrix, matrix[:, [0, 1, 1]]])
    compute_estimate = jax.jit(
        jax.vmap(
            lambda matrix, d: ji.least_squares(make_likelihood(matrix, d, std), 3, method="cg", throw=False)
        )
    )
    result = compute_estimate(matrices, factors[:, None] * data)
    assert result.info.converged.tolist() == [True, True, True, False]
    assert_allclose(result.mean[:3], factors[:3, None] * solve_closed_form(matrix, data, std)[0])


def test_failure_raises_under_jit(problem):
    matrix, data, std = problem
    with pytest.raises(Exception, match="rank-deficient"):
        jax.jit(lambda matrix: ji.least_squares(make_likelihood(matrix, data, std), 3, method="dense").mean)(
            matrix[:, [0, 1, 1]]
        ).block_until_ready()


@pytest.mark.parametrize("method", METHODS)
def test_gradients_of_a_tiny_loss(problem, method):
    def compute_loss(*args):
        result = ji.least_squares(make_likelihood(*args), 3, method=method)
        return 1e-30 * jnp.sum(result.mean**3 + result.std)

    def compute_reference_loss(*args):
        mean, cov = solve_closed_form(*args, xp=jnp)
        return 1e-30 * jnp.sum(mean**3 + jnp.sqrt(jnp.diag(cov)))

    results = [
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*problem))
        for f in (compute_loss, compute_reference_loss)
    ]
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-6)


def test_explicit_matrix_is_factorised_without_forming_q(rng):
    matrix, data = rng.normal(size=(40, 12)), rng.normal(size=40)
    compute_estimate = (
        jax.jit(lambda matrix, data: ji.least_squares(make_likelihood(matrix, data, 1), 12).mean)
        .lower(matrix, data)
        .compile()
    )
    assert_allclose(compute_estimate(matrix, data), scipy.linalg.lstsq(matrix, data)[0])
    assert "geqrf" in compute_estimate.as_text() and "orgqr" not in compute_estimate.as_text()


def test_large_problem_is_matrix_free(rng):
    size, kernel = 24_576, np.array([0.05, 1, 0.1])
    data = rng.normal(size=size)
    likelihood = ji.Gaussian(data, std=0.1).amend(ji.Convolution(kernel, mode="wrap"))
    result = ji.least_squares(likelihood, size)
    transfer = np.fft.fft(np.roll(np.pad(kernel, (0, size - 3)), -1))
    error = np.fft.ifft(transfer * np.fft.fft(result.mean)).real - data
    assert result.info.route == "cg" and np.linalg.norm(error) / 0.1 <= 0.01
    ratio = np.asarray(result.std) / (0.1 * np.sqrt(np.mean(np.abs(transfer) ** -2)))
    assert_allclose([ratio.mean(), ratio.std()], [1, result.info.std_error], atol=0.01)
    column = result.apply_cov(np.arange(size) == 0)
    assert_allclose(column, 0.01 * np.fft.ifft(np.abs(transfer) ** -2).real, atol=1e-7)
    with pytest.raises(ValueError, match=r"4.8 GB.*apply_cov"):
        _ = result.cov
    with pytest.raises(ValueError, match=r"dense.*4\.8 GB"):
        ji.least_squares(likelihood, size, method="dense")


def test_large_diagonal_problem_has_exact_error_bars(rng):
    weights, data = rng.lognormal(size=(2, 30_000))
    result = ji.least_squares(ji.Gaussian(data, std=2).amend(ji.Diagonal(weights)), len(data))
    assert_allclose(result.mean, data / weights)
    assert_allclose(result.std, 2 / weights)


@pytest.mark.parametrize("name", ["Norris", "Pontius", "Longley", "Filip", "Wampler1", "Wampler5"])
def test_nist_within_a_digit_of_householder(shared_data, name):
    path = shared_data / "nist" / f"{name}.dat"
    mean, std = np.array(re.findall(r"^ +B\d+ +(\S+) +(\S+)\s*$", path.read_text(), re.M), float).T
    y, *x = np.loadtxt(path, skiprows=60).T
    matrix = np.vander(x[0], len(mean), increasing=True) if len(x) == 1 else np.c_[np.ones(len(y)), *x]
    certified = float(re.findall(r"Standard Deviation +(\d\S*)", path.read_text())[0])

    def compute_errors(estimate, unit_std):
        sigma = certified or np.linalg.norm(y - matrix @ estimate) / np.sqrt(len(y) - len(mean))
        return np.abs(estimate / mean - 1).max(), (
            np.abs(sigma * unit_std - std) / np.where(std, std, 1)
        ).max()

    q, r = np.linalg.qr(matrix)
    inverse = scipy.linalg.solve_triangular(r, np.eye(len(r)))
    householder_errors = compute_errors(
        scipy.linalg.solve_triangular(r, q.T @ y), np.linalg.norm(inverse, axis=1)
    )
    result = ji.least_squares(make_likelihood(matrix, y, 1), len(mean))
    actual_errors = compute_errors(np.asarray(result.mean), np.asarray(result.std))
    assert np.all(np.array(actual_errors) <= 10 * np.array(householder_errors))


def test_ridge_is_the_wiener_mean_which_tends_to_least_squares(problem):
    matrix, data, _ = problem

    def compute_wiener_mean(prior_std):
        return ji.wiener_filter(ji.Normal(np.zeros(3), prior_std), make_likelihood(matrix, data, 0.7)).mean

    assert_allclose(
        ji.ridge(make_likelihood(matrix, data, 1), 3, (0.7 / 0.2) ** 2).mean, compute_wiener_mean(0.2)
    )
    assert_allclose(compute_wiener_mean(1e6), np.linalg.lstsq(matrix, data)[0])


def test_ridge_path_and_its_derivative_down_to_zero_strength(problem):
    def compute_path(mean):
        return jax.jit(jax.vmap(lambda s: jax.jvp(mean, (s,), (1.0,))))(jnp.array([0, 0.1, 30]))

    actual = compute_path(lambda strength: ji.ridge(make_likelihood(*problem), 3, strength).mean)
    assert_allclose(actual, compute_path(lambda strength: solve_closed_form(*problem, strength, jnp)[0]))


def test_constant_strength_gives_the_same_ridge_under_jit(problem):
    matrix, data, std = problem
    duplicated = np.hstack([matrix, matrix])

    def compute_estimate(data):
        return ji.ridge(make_likelihood(duplicated, data, std), 6, 0.5, method="cg")

    eager, jitted = compute_estimate(data), jax.jit(compute_estimate)(data)
    assert jitted.info.steps == eager.info.steps
    assert_allclose(jitted.mean, eager.mean, rtol=1e-9)
    assert_allclose(jitted.mean, solve_closed_form(duplicated, data, std, 0.5)[0], rtol=1e-3)


def test_rank_is_checked_only_for_small_traced_strength(problem):
    matrix, data, std = problem
    duplicated = np.hstack([matrix, matrix])

    def compute_estimate(strength):
        return ji.ridge(make_likelihood(duplicated, data, std), 6, strength, method="cg", throw=False)

    result = jax.jit(jax.vmap(compute_estimate))(jnp.array([0.5, 1e-30, 0]))
    assert result.info.converged.tolist() == [True, False, False]
    assert_allclose(result.mean[0], solve_closed_form(duplicated, data, std, 0.5)[0], rtol=1e-3)


def test_ridge_with_fewer_data_than_unknowns(problem):
    matrix, data, std = (x[:2] for x in problem)
    compute_estimate = jax.jit(
        jax.vmap(lambda strength: ji.ridge(make_likelihood(matrix, data, std), 3, strength, throw=False))
    )
    result = compute_estimate(jnp.array([0.5, 0, -1]))
    assert result.info.converged.tolist() == [True, False, False]
    assert_allclose(result.mean[0], solve_closed_form(matrix, data, std, 0.5)[0])
    with pytest.raises(ji.InferenceError, match="strength must be positive"):
        ji.ridge(make_likelihood(matrix, data, std), 3, 0)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_weak_ridge_splits_duplicate_columns_equally(method, rng):
    column, data = rng.normal(size=(2, 30))
    likelihood = ji.Gaussian(data, std=1).amend(ji.Matrix(np.stack([column, column], 1)))
    estimate = ji.ridge(likelihood, 2, 1e-6, method=method)
    np.testing.assert_allclose(estimate.mean.sum(), column @ data / (column @ column), rtol=1e-4)
    assert abs(estimate.mean[0] - estimate.mean[1]) < 0.01 * np.sqrt(2 / 1e-6)  # tol times its σ
