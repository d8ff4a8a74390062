"""Closure conversion preserves values and derivatives, and separates constants from the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.tracing.closure import convert_closure

SHAPE, X = jax.ShapeDtypeStruct((3,), float), np.array([0.5, -1, 2])

FACTORIES = {
    "plain": lambda gain: lambda x: gain**2 * x,
    "jit": lambda gain: jax.jit(lambda x: gain**2 * x),
    "checkpoint": lambda gain: jax.checkpoint(lambda x: gain**2 * x),
    "scan": lambda gain: lambda x: jax.lax.scan(lambda y, _: (gain * y, None), x, length=2)[0],
    "while": lambda gain: (
        lambda x: jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, gain * c[1]), (0, x))[1]
    ),
    "cond": lambda gain: lambda x: jax.lax.cond(x[0] > 0, lambda: gain**2 * x, lambda: x),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_new_constant_changes_the_value_but_not_the_program(name):
    first, second = (convert_closure(FACTORIES[name](gain), SHAPE) for gain in (2.0, 3.0))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert_allclose([first(X), second(X)], [4 * X, 9 * X])


def test_different_operations_give_different_programs():
    assert convert_closure(jnp.sin, SHAPE).program != convert_closure(jnp.cos, SHAPE).program


def test_closed_over_array_is_copied():
    weights = np.arange(3.0)
    function = convert_closure(lambda x: {"product": weights * x}, SHAPE)
    weights[:] = 7
    assert_allclose(function(X)["product"], np.arange(3) * X)


def test_gradient_in_a_closed_over_tracer():
    def compute_loss(weights):
        return convert_closure(lambda x: jnp.sin(weights @ x), SHAPE)(X)

    assert_allclose(jax.jit(jax.grad(compute_loss))(np.ones(3)), np.cos(X.sum()) * X)


def test_custom_vjp_gains_forward_mode():
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, y: (jnp.cos(x) * y,))
    assert_allclose(jax.jit(jax.jacfwd(convert_closure(function, SHAPE)))(X), np.diag(np.cos(X)))


def test_converted_function_is_returned_unchanged():
    function = convert_closure(jnp.sin, SHAPE)
    assert convert_closure(function, SHAPE) is function
