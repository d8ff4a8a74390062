"""JAX accepts an index out of range and gives a wrong adjoint. jaxinv raises if it affects the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

import jaxinv as ji

PRIOR, ONE_BASED = ji.Normal(np.zeros(3), 1), np.array([1, 2, 3])

WEIGHTS = jax.device_put(np.arange(1.0, 4))
read_with_jvp = jax.custom_jvp(lambda s: s[ONE_BASED])
read_with_jvp.defjvp(lambda primals, tangents: (primals[0][ONE_BASED], tangents[0][ONE_BASED]))
read_with_vjp = jax.custom_vjp(lambda s: s[ONE_BASED])
read_with_vjp.defvjp(lambda s: (s[ONE_BASED], None), lambda _, y: (jnp.zeros(3).at[ONE_BASED].add(y),))


def make_likelihood(response, data=(2.0, 4.0, 6.0)):
    return ji.Gaussian(data, std=1).amend(response)


class OutOfRangeModel(ji.Model):
    domain = jax.ShapeDtypeStruct((3,), float)

    def __call__(self, xi):
        return jnp.arange(1.0, 4)[ONE_BASED] * xi


@pytest.mark.parametrize(
    "response",
    [
        lambda s: s[ONE_BASED],
        jax.jit(lambda s: s[-ONE_BASED - 1]),
        lambda s: jnp.stack([s[1], s[2], s[3]]),
        lambda s: jnp.outer(s, np.ones(3))[0, ONE_BASED],
        lambda s: jnp.take(s, ONE_BASED),
        lambda s: jnp.take_along_axis(s, ONE_BASED, 0),
        lambda s: jax.vmap(lambda i: s[i])(ONE_BASED),
        jax.checkpoint(lambda s: s[ONE_BASED]),
        lambda s: jax.lax.map(lambda i: s[i], ONE_BASED),
        lambda s: jax.lax.fori_loop(0, 3, lambda i, y: y.at[i].set(s[i + 1]), 0 * s),
        lambda s: jax.lax.cond(jnp.asarray(True), lambda: s[ONE_BASED], lambda: s),
        lambda s: (
            s * jax.lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, WEIGHTS[c[0]]), (0, 1.0))[1]
        ),
        lambda s: jax.scipy.sparse.linalg.cg(lambda x: WEIGHTS[ONE_BASED] * x, s)[0],
        lambda s: WEIGHTS[ONE_BASED] * s,
        lambda s: s[jnp.arange(3)[ONE_BASED]],
        lambda s: jnp.zeros(3).at[ONE_BASED].add(s),
        read_with_jvp,
        read_with_vjp,
    ],
)
def test_one_based_index_in_response_raises(response):
    with pytest.raises(ji.InferenceError, match="out of range"):
        ji.wiener_filter(PRIOR, make_likelihood(response))


@pytest.mark.parametrize("prior", [PRIOR.map(lambda s: s[ONE_BASED]), OutOfRangeModel()])
def test_one_based_index_in_prior_raises(prior):
    with pytest.raises(ji.InferenceError, match="out of range"):
        prior.sample(jax.random.key(0))


def test_index_error_precedes_rank_error():
    with pytest.raises(ji.InferenceError, match="out of range"):
        ji.least_squares(make_likelihood(lambda s: s[ONE_BASED]), 3)


@pytest.mark.parametrize(
    ("likelihood", "mean"),
    [
        (make_likelihood(lambda s: s[ONE_BASED], [2, 4, np.nan]), [0, 1, 2]),
        (make_likelihood(lambda s: jnp.where(ONE_BASED < 3, s[ONE_BASED], 0)), [0, 1, 2]),
        (make_likelihood(lambda s: map_coordinates(s, [ONE_BASED * 1.0], 1)), [0, 1, 2]),
        (
            make_likelihood(
                lambda s: s * jax.pure_callback(np.sqrt, PRIOR.domain, jnp.ones(3)[ONE_BASED - 1])
            ),
            [1, 2, 3],
        ),
        (make_likelihood(lambda s: s.at[ONE_BASED].get(mode="clip")), [0, 1, 10 / 3]),
        (make_likelihood(lambda s: jax.vmap(lambda i: s.at[i].get(mode="clip"))(ONE_BASED)), [0, 1, 10 / 3]),
        (make_likelihood(lambda s: jnp.take(s, ONE_BASED, fill_value=0)), [0, 1, 2]),
        (make_likelihood(lambda s: (ONE_BASED < 3) * s[ONE_BASED]), [0, 1, 2]),
        (make_likelihood(lambda s: jnp.zeros(3).at[ONE_BASED].add(s, mode="drop")), [2, 3, 0]),
        (make_likelihood(lambda s: jax.ops.segment_sum(s, ONE_BASED, 3)), [2, 3, 0]),
    ],
)
def test_masked_or_explicit_out_of_range_index_is_accepted(likelihood, mean):
    np.testing.assert_allclose(ji.wiener_filter(PRIOR, likelihood).mean, mean, atol=1e-12)


def test_summary_checks_its_function():
    with pytest.raises(ji.InferenceError, match="out of range"):
        ji.wiener_filter(PRIOR, make_likelihood(lambda s: s)).summary(lambda s: s[ONE_BASED])


def test_noise_covariance_checks_its_function():
    with pytest.raises(ji.InferenceError, match="out of range"):
        ji.wiener_filter(PRIOR, ji.Gaussian(np.ones(3), cov=lambda y: WEIGHTS[ONE_BASED] * y))


def test_traced_index_fails_only_its_batch_member():
    def is_converged(index):
        return ji.wiener_filter(PRIOR, make_likelihood(lambda s: s[index]), throw=False).info.converged

    assert jax.jit(jax.vmap(is_converged))(np.array([ONE_BASED, ONE_BASED - 1])).tolist() == [False, True]
