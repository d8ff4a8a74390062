"""The Wiener filter under jit, vmap, scan and derivatives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji

SIZE = 24
WAVENUMBERS = np.abs(np.fft.fftfreq(SIZE, 1 / SIZE))
DATA = np.where(np.arange(SIZE) % 12 < 7, np.sin(np.arange(SIZE)), np.nan)
PARAMETERS = {
    "data": np.nan_to_num(DATA),
    "noise": 0.2,
    "slope": 1.1,
    "gain": 1 + np.arange(SIZE) / SIZE,
    "mean": 0.4,
}


def run_estimator(parameters, **options):
    spectrum = ji.Amplitude(lambda k: (1 + k**2) ** -parameters["slope"])
    prior = ji.CorrelatedField(ji.Grid(SIZE, 1 / SIZE, periodic=True), spectrum, parameters["mean"])
    likelihood = ji.Gaussian(parameters["data"] + 0 * DATA, std=parameters["noise"]).amend(
        lambda s: parameters["gain"] * s
    )
    return ji.wiener_filter(prior, likelihood, **options)


def solve_dense(parameters):
    """Return the mean and standard deviation by matrix inverses."""
    fourier_matrix = np.exp(2j * np.pi * np.outer(np.arange(SIZE), np.arange(SIZE)) / SIZE)
    prior = (
        (fourier_matrix * (1 + WAVENUMBERS**2) ** (-2 * parameters["slope"])) @ fourier_matrix.conj()
    ).real
    weight = np.isfinite(DATA) * parameters["gain"] / parameters["noise"] ** 2
    cov = jnp.linalg.inv(jnp.linalg.inv(prior) + jnp.diag(weight * parameters["gain"]))
    return parameters["mean"] + cov @ (
        weight * (parameters["data"] - parameters["gain"] * parameters["mean"])
    ), jnp.sqrt(jnp.diag(cov))


def compute_loss(x):
    return jnp.sum(jnp.cos(np.arange(SIZE)) * x**2)


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_first_and_second_derivatives_of_the_mean(method):
    def compute_derivatives(function):
        return jax.jit(
            lambda parameters: jax.jvp(jax.value_and_grad(function), (parameters,), (parameters,))
        )(PARAMETERS)

    actual = compute_derivatives(
        lambda parameters: compute_loss(run_estimator(parameters, method=method, tol=1e-6).mean)
    )
    chex.assert_trees_all_close(
        actual,
        compute_derivatives(lambda parameters: compute_loss(solve_dense(parameters)[0])),
        rtol=1e-5,
        atol=1e-6,
    )


def test_reverse_over_reverse():
    def compute_curvature(compute_mean):
        return jax.jit(
            jax.grad(jax.grad(lambda noise: compute_loss(compute_mean(PARAMETERS | {"noise": noise}))))
        )(0.2)

    expected = compute_curvature(lambda parameters: solve_dense(parameters)[0])
    assert compute_curvature(lambda parameters: run_estimator(parameters, method="cg").mean) == pytest.approx(
        float(expected), rel=0.01
    )


def test_gradient_of_exact_std():
    actual = jax.jit(jax.grad(lambda parameters: compute_loss(run_estimator(parameters).std)))(PARAMETERS)
    chex.assert_trees_all_close(
        actual,
        jax.grad(lambda parameters: compute_loss(solve_dense(parameters)[1]))(PARAMETERS),
        rtol=1e-6,
        atol=1e-9,
    )


def test_gradient_through_samples_on_padded_grid():
    @jax.jit
    @jax.value_and_grad
    def function(parameters):
        prior = ji.CorrelatedField(ji.Grid(SIZE), ji.Matern(*parameters[:3]))
        options = {"key": jax.random.key(0), "n_samples": 4, "method": "cg", "tol": 1e-8}
        return compute_loss(ji.wiener_filter(prior, ji.Gaussian(DATA, std=parameters[3]), **options).samples)

    parameters = np.array([1.3, 5.0, 1.2, 0.2])
    differences = [
        (function(parameters + 1e-5 * direction)[0] - function(parameters - 1e-5 * direction)[0]) / 2e-5
        for direction in np.eye(4)
    ]
    np.testing.assert_allclose(function(parameters)[1], differences, rtol=1e-4)


def test_tiny_cotangents_scale_the_gradient(float32):
    compute_gradient = jax.jit(
        jax.grad(
            lambda d, scale: scale * compute_loss(run_estimator(PARAMETERS | {"data": d}, method="cg").mean)
        )
    )
    for scale in (1e-8, 1e-30):
        np.testing.assert_allclose(
            compute_gradient(PARAMETERS["data"], scale) / scale,
            compute_gradient(PARAMETERS["data"], 1.0),
            atol=1e-4,
        )


def test_failed_backward_solve_raises():
    def function(data):  # zero data need no steps, but the cotangent does
        likelihood = ji.Gaussian(data, std=0.1).amend(jnp.cumsum)
        return ji.wiener_filter(ji.Normal(np.zeros(SIZE), std=1), likelihood, method="cg", max_steps=2).mean[
            9
        ]

    assert function(np.zeros(SIZE)) == 0
    with pytest.raises(RuntimeError, match="max_steps"):
        jax.grad(function)(np.zeros(SIZE)).block_until_ready()


@pytest.mark.parametrize("method", ["dense", "cg"])
def test_batch_members_converge_and_fail_independently(method):
    def solve_member(scale, noise):
        return run_estimator(
            PARAMETERS | {"data": scale * PARAMETERS["data"], "mean": 0.0, "noise": noise},
            method=method,
            throw=False,
        )

    batch = jax.vmap(solve_member)(jnp.array([0, 1e-8, 1, 1]), jnp.array([0.2, 0.2, 0.2, -1]))
    mean, std = solve_dense(PARAMETERS | {"mean": 0.0})
    assert batch.info.converged.tolist() == [True, True, True, False]
    np.testing.assert_array_equal(batch.mean[0], 0)
    np.testing.assert_allclose([batch.mean[1] * 1e8, batch.mean[2]], [mean, mean], atol=1e-3)
    np.testing.assert_allclose(batch.std[:3], [std] * 3, rtol=0.2 if method == "cg" else 1e-8)


def test_gradient_of_scanned_batch():
    def compute_total_loss(compute_mean, noise):
        def step(carry, scales):
            means = jax.vmap(
                lambda scale: compute_mean(PARAMETERS | {"noise": noise, "data": scale * PARAMETERS["data"]})
            )(scales)
            return carry + compute_loss(means), None

        return jax.lax.scan(step, 0.0, jnp.arange(4.0).reshape(2, 2))[0]

    actual = jax.grad(compute_total_loss, 1)(
        lambda parameters: run_estimator(parameters, method="cg", tol=1e-5).mean, 0.2
    )
    assert actual == pytest.approx(
        float(jax.grad(compute_total_loss, 1)(lambda parameters: solve_dense(parameters)[0], 0.2)), rel=1e-4
    )


def test_new_data_and_new_closures_do_not_recompile(caplog):
    start = jax.tree.map(np.asarray, PARAMETERS)
    run_estimator(start)
    changed = start | {"data": -start["data"], "gain": 2 * start["gain"]}
    with jax.log_compiles():
        mean = run_estimator(changed).mean
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(mean, solve_dense(changed)[0], atol=1e-8)


def test_function_reads_current_closure_values():
    state = {"gain": 1.0}
    likelihood = ji.Gaussian([2.0], std=1).amend(lambda s: state["gain"] * s)
    assert ji.wiener_filter(ji.Normal([0.0], std=1), likelihood).mean == pytest.approx(1)
    state["gain"] = 3.0
    assert ji.wiener_filter(ji.Normal([0.0], std=1), likelihood).mean == pytest.approx(0.6)


def test_priors_likelihoods_and_posteriors_pass_through_plain_jit():
    prior = ji.CorrelatedField(
        ji.Grid(SIZE, 1 / SIZE, periodic=True), ji.Amplitude(lambda k: (1 + k**2) ** -1.1), 0.4
    )
    likelihood = ji.Gaussian(DATA, std=0.2).amend(lambda s: PARAMETERS["gain"] * s)
    posterior = jax.jit(ji.wiener_filter)(prior, likelihood)
    chex.assert_trees_all_close(
        (posterior.mean, jax.jit(lambda result: result.std)(posterior)),
        solve_dense(PARAMETERS),
        atol=1e-8,
    )


def test_response_with_only_a_vjp_rule():
    @jax.custom_vjp
    def cumulative_sum(s):
        return jnp.cumsum(s)

    cumulative_sum.defvjp(lambda s: (cumulative_sum(s), None), lambda _, y: (jnp.cumsum(y[::-1])[::-1],))
    mean = ji.wiener_filter(
        ji.Normal(np.zeros(3), std=1), ji.Gaussian([1, 2, 4], std=1).amend(cumulative_sum)
    ).mean
    np.testing.assert_allclose(
        mean, np.linalg.solve(np.eye(3) + np.tri(3).T @ np.tri(3), np.tri(3).T @ [1, 2, 4])
    )
