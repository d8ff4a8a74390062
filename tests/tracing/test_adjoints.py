"""Adjoints and linearisations against explicit matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.tracing.adjoints import build_adjoint, linearise


@pytest.mark.parametrize("dtype", [float, complex])
def test_adjoint_is_the_conjugate_transpose(rng, dtype):
    matrix, y = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in ((4, 3), 4))
    adjoint, expected = (
        build_adjoint(lambda x: matrix @ x, jax.ShapeDtypeStruct((3,), dtype)),
        matrix.conj().T @ y,
    )
    assert_allclose(jax.jit(adjoint)(y), expected.real if dtype is float else expected)


def test_adjoint_of_a_function_of_a_pytree(rng):
    shapes, y = (
        {"offset": jax.ShapeDtypeStruct((), float), "steps": jax.ShapeDtypeStruct((3,), float)},
        rng.normal(size=3),
    )
    result = jax.jit(build_adjoint(lambda x: x["offset"] + jnp.cumsum(x["steps"]), shapes))(y)
    assert_allclose(result["offset"], y.sum())
    assert_allclose(result["steps"], np.tri(3).T @ y)


def test_linearisation_is_a_pytree_that_applies_the_jacobian(rng):
    x, tangent = rng.normal(size=(2, 3))
    value, derivative = linearise(jnp.sin, x)
    assert_allclose(value, np.sin(x))
    assert_allclose(jax.jit(lambda function: function(tangent))(derivative), np.cos(x) * tangent)
