"""The static and the numerical tests of linearity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinv.tracing.linearity import Linearity, classify_linearity
from jaxinv.tracing.nonlinearity import detect_nonlinearity

SHAPE = jax.ShapeDtypeStruct((4,), float)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.ones(4), Linearity.CONSTANT),
        (lambda x: 2 * x - x / 3 + 1, Linearity.POINTWISE),
        (lambda x: x[np.array([2, 0])], Linearity.POINTWISE),
        (jax.jit(lambda x: jnp.where(np.arange(4) < 2, x, 0).reshape(2, 2).T), Linearity.POINTWISE),
        (lambda x: x + x[::-1], Linearity.AFFINE),
        (lambda x: np.tri(4) @ x, Linearity.AFFINE),
        (lambda x: jnp.fft.fft(x).real, Linearity.AFFINE),
        (lambda x: x * x, Linearity.UNKNOWN),
        (lambda x: 1 / x, Linearity.UNKNOWN),
        (lambda x: jnp.where(x > 0, x, 0), Linearity.UNKNOWN),
        (lambda x: x.astype(int), Linearity.UNKNOWN),
    ],
)
def test_static_classification(function, expected):
    assert classify_linearity(function, SHAPE) == expected


@pytest.mark.parametrize("inverse_std", [None, np.ones(4)], ids=["unweighted", "weighted"])
def test_numerical_test_detects_a_quadratic_term(inverse_std):
    def is_nonlinear(curvature):
        return detect_nonlinearity(
            lambda x: 1 + 2 * x + curvature * x**2, lambda x: 2 * x, [inverse_std], SHAPE
        )

    assert jax.jit(jax.vmap(is_nonlinear))(np.array([0, 1e-12, 0.01])).tolist() == [False, False, True]
