"""Derivatives and adjoints of users' functions."""

from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp

from jaxinv.core.arrays import PyTree


def build_adjoint(function: Callable[[PyTree], PyTree], shapes: PyTree) -> Callable[[PyTree], PyTree]:
    """Return the adjoint of the linear `function` of inputs like `shapes`; for real inputs, its real part."""
    transposed = jax.linear_transpose(lambda x: function(x), shapes)
    return lambda y: jax.tree.map(jnp.conj, transposed(jax.tree.map(jnp.conj, y))[0])


def linearise(function: Callable[[PyTree], PyTree], x: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Return `function(x)`, and the derivative at `x` as a linear function that is a pytree."""
    return jax.linearize(lambda x: function(x), x)
