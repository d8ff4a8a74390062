"""Modes against SciPy's solvers and closed forms, and their derivatives against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.optimize

import jaxinv as ji


@pytest.mark.parametrize("order", [1, 2, 4])
def test_wavelet_is_orthogonal_and_annihilates_polynomials(order):
    matrix = np.asarray(jax.vmap(ji.Wavelet(order))(np.eye(48).reshape(48, 8, 6))).reshape(48, 48)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(48), atol=1e-12)
    np.testing.assert_allclose(
        ji.Wavelet(order, 1)(np.linspace(0, 1, 32) ** (order - 1))[16:28], 0, atol=1e-12
    )


def test_total_variation_reaches_the_optimum_of_the_dual_problem(rng):
    image = np.kron(rng.normal(size=(2, 2)), np.ones((4, 3)))
    matrix = rng.normal(size=(60, 48)) / 7
    data = matrix @ image.ravel() + 0.2 * rng.normal(size=60)
    likelihood = ji.Gaussian(data[:20], std=0.2).amend(lambda s: matrix[:20] @ s.ravel())
    likelihood += ji.Gaussian(data[20:], std=0.2).amend(lambda s: matrix[20:] @ s.ravel())
    mode = np.ravel(ji.estimate_map(ji.TotalVariation((8, 6), 0.3), likelihood).mode)
    differences = reference.matrix_of(
        lambda s: np.r_[np.diff(s, axis=0).ravel(), np.diff(s, axis=1).ravel()], (8, 6)
    )
    q, r = np.linalg.qr(matrix / 0.2)
    dual = scipy.optimize.lsq_linear(
        np.linalg.solve(r.T, differences.T), q.T @ data / 0.2, (-1 / 0.3, 1 / 0.3), "bvls"
    )
    optimum = np.sum((data / 0.2) ** 2) / 2 - dual.cost
    objective = np.sum((matrix @ mode - data) ** 2) / 0.08 + np.abs(differences @ mode).sum() / 0.3
    assert 0 <= objective / optimum - 1 < 1e-4


def test_soft_threshold_and_its_derivatives():
    def find_mode(data, scale):
        return ji.estimate_map(
            ji.SparsityPrior(lambda s: s, 3, scale), ji.Gaussian(data, std=0.5), tol=1e-4
        ).mode

    data = jnp.array([2, 0.3, -1])
    np.testing.assert_allclose(find_mode(data, 0.5), [1.5, 0, -0.5], atol=1e-3)
    in_data, in_scale = jax.jacrev(find_mode, (0, 1))(data, 0.5)
    np.testing.assert_allclose(
        np.c_[in_data, in_scale], [[1, 0, 0, 1], [0, 0, 0, 0], [0, 0, 1, -1]], atol=2e-3
    )


def test_student_differences_with_counts_reach_a_stationary_point():
    counts = np.array([20, 25, 18, 90, 100, 85.0])

    def compute_objective(x, exposure):
        return np.sum(exposure * np.exp(x) - counts * x) + np.sum(1.5 * np.log1p(np.diff(x) ** 2 / 0.02))

    def find_mode(exposure):
        likelihood = ji.Poisson(counts).amend(lambda s: exposure * jnp.exp(s))
        return ji.estimate_map(ji.TotalVariation(6, 0.1, dof=2), likelihood, tol=1e-3).mode

    mode, slope = jax.jvp(find_mode, (2.0,), (1.0,))
    np.testing.assert_allclose(
        mode, scipy.optimize.minimize(compute_objective, np.log(counts / 2), (2,)).x, atol=2e-3
    )
    np.testing.assert_allclose(slope, -0.5, atol=2e-3)


def test_gaussian_denoiser_and_model_give_the_wiener_mean(rng, tmp_path):
    data, variances = np.r_[rng.normal(size=3), np.nan], np.array([1, 2, 3, 4.0])
    prior = ji.DenoiserPrior(lambda x, std: 1 + (x - 1) * variances / (variances + std**2), 4, 0.01, 20)
    gains = np.isfinite(data) * variances / (variances + 0.25)
    mode, slope = jax.jvp(
        lambda d: ji.estimate_map(prior, ji.Gaussian(d, std=0.5)).mode, (data,), (np.ones(4),)
    )
    expected = 1 + gains * np.nan_to_num(data - 1)
    np.testing.assert_allclose([mode, slope], [expected, gains], atol=5e-3)
    ji.save(
        tmp_path / "file", ji.estimate_map(ji.Normal(np.ones(4), variances**0.5), ji.Gaussian(data, std=0.5))
    )
    np.testing.assert_allclose(ji.load(tmp_path / "file").mode, expected, atol=5e-3)
