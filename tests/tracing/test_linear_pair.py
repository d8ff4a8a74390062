"""A linear map with an explicit transpose, under each transformation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.tracing.linear_pair import apply_linear_pair


def multiply_matrix(x, matrix):
    return matrix @ x


def multiply_transposed(y, matrix):
    return matrix.T @ y


def apply_matrix(x, matrix):
    return apply_linear_pair(multiply_matrix, multiply_transposed, x, matrix)


@pytest.fixture
def operands(rng):
    return rng.normal(size=3), rng.normal(size=(4, 3))


def test_transpose_calls_the_backward_function(operands):
    x, matrix = operands

    def apply_with_doubled_transpose(x):
        return apply_linear_pair(multiply_matrix, lambda y, a: 2 * a.T @ y, x, matrix)

    assert_allclose(apply_with_doubled_transpose(x), matrix @ x)
    assert_allclose(jax.linear_transpose(apply_with_doubled_transpose, x)(np.ones(4))[0], 2 * matrix.sum(0))


def test_derivatives_in_the_input_and_the_parameters(operands):
    x, matrix = operands

    def compute_loss(x, matrix):
        return (apply_matrix(x, matrix) ** 2).sum() / 2

    x_gradient, matrix_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(x, matrix)
    assert_allclose(x_gradient, matrix.T @ matrix @ x)
    assert_allclose(matrix_gradient, np.outer(matrix @ x, x))
    assert_allclose(jax.jit(jax.hessian(compute_loss))(x, matrix), matrix.T @ matrix)


@pytest.mark.parametrize(
    ("in_axes", "subscripts"), [((1, None), "jb,ij"), ((None, 0), "j,bij"), ((0, 2), "bj,ijb")]
)
def test_vmap_over_the_input_or_the_parameters(rng, in_axes, subscripts):
    sizes = {"b": 2, "i": 4, "j": 3}
    x, matrix = (rng.normal(size=[sizes[axis] for axis in axes]) for axes in subscripts.split(","))
    assert_allclose(
        jax.jit(jax.vmap(apply_matrix, in_axes))(x, matrix), np.einsum(f"{subscripts}->bi", x, matrix)
    )
