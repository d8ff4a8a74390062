"""Users' functions: their compiled programs, their custom derivatives, and the checks on them."""

import functools
import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxinv as ji
from jaxinv.inference.wiener import solve_problem
from jaxinv.tracing.closure import convert_closure

PRIOR, DATA = ji.Normal([0.5, -1], 1), np.array([1.0, -2.0])
MATRICES = np.array([[[1.0, 2], [0, 1]], [[3.0, 0], [1, -1]]])


def run_estimator(response, prior=PRIOR, std=1.0, **options):
    return ji.wiener_filter(prior, ji.Gaussian(DATA, std=std).amend(response), **options)


def solve_dense(matrix, mean=PRIOR.mean):
    return jnp.linalg.solve(jnp.eye(2) + matrix.T @ matrix, mean + matrix.T @ DATA)


def make_vjp_operator(matrix, adjoint=None):
    adjoint = matrix.T if adjoint is None else adjoint
    operator = jax.custom_vjp(lambda s: matrix @ s)
    operator.defvjp(lambda s: (operator(s), None), lambda _, y: (adjoint @ y,))
    return operator


def make_jvp_operator(matrix):
    operator = jax.custom_jvp(lambda s: matrix @ s)
    operator.defjvp(lambda primals, tangents: (operator(*primals), operator(*tangents)))
    return operator


def call_host(function, *arrays):
    return jax.pure_callback(
        lambda *x: np.asarray(function(*map(np.asarray, x)), x[0].dtype), arrays[0], *arrays
    )


def make_host_operator(matrix, adjoint=None):
    matrix, adjoint = np.asarray(matrix), np.asarray(matrix.T if adjoint is None else adjoint)
    operator = jax.custom_vjp(lambda s: call_host(lambda x: matrix @ x, s))
    operator.defvjp(lambda s: (operator(s), None), lambda _, y: (call_host(lambda x: adjoint @ x, y),))
    return operator


def make_filtered_operator(matrix):
    operator = eqx.filter_custom_vjp(lambda s, a: a @ s)
    operator.def_fwd(lambda _, s, a: (a @ s, None))
    operator.def_bwd(lambda _, y, __, s, a: a.T @ y)
    return lambda s: operator(s, matrix)


def make_sharded_operator(matrix):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(
        make_vjp_operator(np.asarray(matrix)), mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
    )


FACTORIES = {
    "custom_vjp": make_vjp_operator,
    "custom_jvp": make_jvp_operator,
    "jit of custom_vjp": lambda matrix: jax.jit(make_vjp_operator(matrix)),
    "scan of custom_jvp": lambda matrix: lambda s: jax.lax.map(make_jvp_operator(matrix), s[None])[0],
    "vmap of jit": lambda matrix: lambda s: jax.vmap(jax.jit(make_vjp_operator(matrix)))(s[None])[0],
    "filter_custom_vjp": make_filtered_operator,
    "callback": make_host_operator,
    "shard_map": make_sharded_operator,
}


@pytest.mark.parametrize("name", FACTORIES)
def test_each_operator_of_a_factory_has_its_own_derivative(name):
    for matrix in MATRICES:
        operator = FACTORIES[name](jnp.asarray(matrix))
        assert_allclose(run_estimator(operator).mean, solve_dense(matrix), rtol=1e-9)


@pytest.mark.parametrize("make_operator", [make_vjp_operator, make_jvp_operator])
def test_gradient_in_matrix_closed_over_by_a_rule(make_operator):
    compute_gradient = jax.jit(jax.grad(lambda matrix: run_estimator(make_operator(matrix)).mean[0]))
    for matrix in MATRICES:
        assert_allclose(compute_gradient(matrix), jax.grad(lambda a: solve_dense(a)[0])(matrix), atol=1e-9)


def test_custom_rules_apply_to_higher_derivatives():
    function = convert_closure(jax.nn.softplus, jnp.zeros(()))
    assert_allclose([jax.grad(function)(0.0), jax.hessian(function)(0.0)], [0.5, 0.25])


@pytest.mark.parametrize(
    "make_response",
    [
        lambda gain: lambda s: gain * s,
        lambda gain: jax.jit(lambda s: gain * s),
        lambda gain: lambda s: jax.lax.scan(lambda x, _: (gain * x, None), s, length=1)[0],
        lambda gain: lambda s: jnp.where(jnp.arange(2) < round(10 * gain), gain, 0.0) * s,
        lambda gain: make_vjp_operator(gain * np.eye(2)),
    ],
)
def test_new_scalars_do_not_recompile(make_response):
    cache_sizes = set()
    for gain in (1.5, 1.0, 2.0, 0.25):
        assert_allclose(run_estimator(make_response(gain)).mean, solve_dense(gain * np.eye(2)))
        cache_sizes.add(solve_problem._cache_size())
    assert len(cache_sizes) == 1


def test_callback_operator_compiles_once():
    operator, cache_sizes = make_host_operator(MATRICES[0]), set()
    for _ in range(3):
        run_estimator(operator)
        cache_sizes.add(solve_problem._cache_size())
    assert len(cache_sizes) == 1


def test_callback_operator_on_a_field(rng):
    matrix, data = rng.normal(size=(30, 30)), rng.normal(size=30)
    operator = make_host_operator(matrix)

    def compute_loss(std, make_response, method):
        prior = ji.CorrelatedField(ji.Grid(30, periodic=True), ji.Matern(std, 4, 1.5), mean=std)
        likelihood = ji.Gaussian(data, std=0.5).amend(make_response)
        return jnp.sum(ji.wiener_filter(prior, likelihood, method=method, tol=1e-6).mean ** 2)

    compute = jax.value_and_grad(compute_loss)
    assert_allclose(compute(1.3, operator, "cg"), compute(1.3, ji.Matrix(matrix), "dense"), rtol=1e-5)


def test_callback_in_single_precision_is_linear():
    operator = jax.custom_vjp(lambda s: call_host(lambda x: np.float32(MATRICES[0] @ x), s))
    operator.defvjp(lambda s: (operator(s), None), lambda _, y: (call_host(lambda x: MATRICES[0].T @ x, y),))
    assert_allclose(run_estimator(operator).mean, solve_dense(MATRICES[0]), rtol=1e-5)


def test_nonlinear_simulator():
    simulate = jax.custom_vjp(lambda s: call_host(np.sinh, s))
    simulate.defvjp(lambda s: (simulate(s), s), lambda s, y: (call_host(lambda s, y: np.cosh(s) * y, s, y),))
    likelihood = ji.Gaussian(DATA, std=0.1).amend(simulate)
    result = ji.least_squares(likelihood, 2, position=np.zeros(2))
    assert_allclose([result.mean, result.std], [np.arcsinh(DATA), 0.1 / np.hypot(1, DATA)], rtol=1e-5)
    expected = scipy.optimize.least_squares(
        lambda s: np.r_[(np.sinh(s) - DATA) / 0.1, s - PRIOR.mean], DATA
    ).x
    assert_allclose(ji.laplace(PRIOR, likelihood, tol=1e-4).mean, expected, atol=1e-4)


def integrate(rate, s):
    return odeint(lambda y, t, rate: -rate * MATRICES[0] @ y, s, jnp.array([0.0, 1.0]), rate)[-1]


def test_odeint_and_the_gradient_of_its_rate():
    actual = jax.value_and_grad(
        lambda rate: run_estimator(functools.partial(integrate, rate), std=1).mean[0]
    )(0.7)
    expected = jax.value_and_grad(lambda rate: solve_dense(jax.scipy.linalg.expm(-rate * MATRICES[0]))[0])(
        0.7
    )
    assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("make_operator", [make_vjp_operator, make_host_operator])
@pytest.mark.parametrize("adjoint", [2 * MATRICES[0].T, MATRICES[0], 1.02 * MATRICES[0].T])
def test_wrong_adjoint_raises(make_operator, adjoint):
    with pytest.raises(ji.InferenceError, match=r"dot test.*adjoint"):
        run_estimator(make_operator(MATRICES[0], adjoint), std=0.1)


def test_least_squares_reports_wrong_adjoint():
    with pytest.raises(ji.InferenceError, match="adjoint"):
        ji.least_squares(ji.Gaussian(DATA, std=1).amend(make_vjp_operator(MATRICES[0], MATRICES[1])), 2)


def test_wrong_jvp_rule_raises():
    operator = jax.custom_jvp(lambda s: 2 * s)
    operator.defjvp(lambda primals, tangents: (2 * primals[0], tangents[0]))
    with pytest.raises(ji.InferenceError, match="custom_jvp"):
        run_estimator(operator)


def test_mutable_arrays():
    def copy_through_buffer(s):
        buffer = jax.new_ref(jnp.zeros(2))
        buffer[...] += s[np.arange(2)]
        return buffer[...]

    assert_allclose(run_estimator(copy_through_buffer).mean, solve_dense(np.eye(2)))


@pytest.mark.parametrize("x64", [False, True])
def test_nonlinearity_is_detected_in_any_units(x64):
    with jax.enable_x64(x64):
        for scale in (1e-12, 1.0, 1e5, 1e12):
            likelihood = ji.Gaussian([0.5 * scale, 2], std=[0.01 * scale, 0.01])
            likelihood = likelihood.amend(
                lambda s, scale=scale: jnp.stack([scale * s[0], 3 * jnp.tanh(s[1])])
            )
            with pytest.raises(ji.InferenceError, match="not linear"):
                ji.wiener_filter(ji.Normal(np.zeros(2), 1), likelihood)


@pytest.mark.parametrize(
    "get_output",
    [
        lambda likelihood: ji.wiener_filter(PRIOR, likelihood).std,
        lambda likelihood: ji.wiener_filter(PRIOR, likelihood).summary(jnp.sum).std,
        lambda likelihood: ji.wiener_filter(PRIOR, likelihood).apply_cov(DATA),
        lambda likelihood: ji.lmmse(PRIOR, likelihood).gain,
        lambda likelihood: ji.least_squares(likelihood, 2).std,
        lambda likelihood: ji.least_squares(likelihood, 2).cov,
    ],
)
def test_every_output_raises_under_jit(get_output):
    with pytest.raises(jax.errors.JaxRuntimeError, match="not linear"):
        jax.block_until_ready(jax.jit(lambda d: get_output(ji.Gaussian(d, std=1).amend(jnp.exp)))(DATA))


def test_eqx_on_error_nan_gives_nan_outputs():
    script = """
import jax, numpy as np, jaxinv as ji
def run_estimator(std):
    posterior = ji.wiener_filter(ji.Normal([0, 0], 1), ji.Gaussian([1, 5], std=std).amend(jax.numpy.exp))
    return posterior.mean, posterior.std, posterior.info.converged
mean, std, converged = jax.jit(run_estimator)(0.5)
assert np.isnan(mean).all() and np.isnan(std).all() and not converged
"""
    environment = os.environ | {"EQX_ON_ERROR": "nan", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("flag", ["jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3"])
def test_custom_rules_under_experimental_flags(flag):
    previous = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        for matrix in MATRICES:
            response = ji.chain(jax.checkpoint(make_vjp_operator(matrix)), make_jvp_operator(matrix))
            assert_allclose(run_estimator(response).mean, solve_dense(matrix @ matrix), rtol=1e-9)
    finally:
        jax.config.update(flag, previous)
