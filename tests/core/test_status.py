"""With `throw=False`, `.info.status` keeps the cause of a failure."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.core.faults import Fault

KEY = jax.random.key(0)
PRIOR = ji.Normal(np.zeros(3), 1)
MATRIX = np.array([[1.0, 2, 0], [0, 30, 1], [5, 0, 400]])


def run_estimator(likelihood, prior=PRIOR, **options):
    return ji.wiener_filter(prior, likelihood, throw=False, **options)


def build_gaussian(data=(1, 2, 3), std=1):
    return ji.Gaussian(data, std=std)


CASES = {
    "success": lambda: run_estimator(build_gaussian()),
    "invalid_noise": lambda: run_estimator(build_gaussian(std=-1)),
    "invalid_data": lambda: run_estimator(build_gaussian([1, np.inf, 3])),
    "invalid_prior": lambda: ji.ridge(ji.Gaussian([1], std=1).amend(ji.Matrix([[1, 2]])), 2, -1, throw=False),
    "nonlinear_model": lambda: run_estimator(build_gaussian().amend(jnp.tanh)),
    "index_out_of_range": lambda: run_estimator(build_gaussian().amend(lambda s: s[np.array([0, 1, 3])])),
    "max_steps_reached": lambda: run_estimator(
        build_gaussian().amend(ji.Matrix(MATRIX)), method="cg", max_steps=1
    ),
    "rank_deficient": lambda: ji.least_squares(
        build_gaussian().amend(ji.Matrix(np.ones((3, 2)))), 2, throw=False
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_status_names_the_cause(name):
    info, expected = CASES[name]().info, getattr(ji.Status, name)
    assert type(info) is ji.Info and info.status == expected and info.converged == (name == "success")
    assert ji.Status[expected] in str(info.status) and ji.Status[expected][:20] in repr(info)


def test_status_passes_through_jit_and_vmap():
    info = jax.jit(jax.vmap(lambda std: run_estimator(build_gaussian(std=std)).info))(np.array([1.0, -1.0]))
    assert (info.status == ji.Status.success).tolist() == [True, False]
    assert (info.status == ji.Status.invalid_noise).tolist() == [False, True]


def test_status_read_alone_under_jit_raises():
    get_status = jax.jit(lambda std: ji.wiener_filter(PRIOR, build_gaussian(std=std)).info.status)
    with pytest.raises(Exception, match="noise std"):
        jax.block_until_ready(get_status(-1.0))


def test_iterative_estimators_report_their_status():
    likelihood = build_gaussian([9, -14, 3], ji.LogNormal(1, 3))
    assert (
        ji.fit(PRIOR, likelihood, key=KEY, max_steps=1, throw=False).info.status
        == ji.Status.max_steps_reached
    )
    assert ji.laplace(PRIOR, build_gaussian(std=-1), throw=False).info.status == ji.Status.invalid_noise
    model = ji.StateSpace(ji.Normal([0], std=1), 1, 1, 1, -1)
    assert ji.kalman_filter(model, [2.0], throw=False).info.status == ji.Status.invalid_noise


def test_copied_fault_keeps_its_status():
    assert copy.deepcopy(Fault(ji.Status.invalid_data, "message")).has_status(ji.Status.invalid_data)
