"""Blocked evaluation of stencil sums."""

import jax
import jax.numpy as jnp
from numpy.testing import assert_allclose

from jaxinv.transforms import stencils


def test_blocking_preserves_values_and_derivatives(rng, monkeypatch):
    field = rng.normal(size=7) + 1j * rng.normal(size=7)
    corners, weights = rng.integers(0, 5, 23), rng.normal(size=(23, 3))

    def evaluate():
        def compute_loss(field, weights):
            return jnp.sum(abs(stencils.sum_windows(field, [corners], [weights])) ** 4)

        def compute_penalty(*x):
            return compute_loss(*x) + jnp.sum(abs(jax.grad(compute_loss)(*x)) ** 2)

        return jax.jit(jax.value_and_grad(compute_penalty, (0, 1)))(field, weights)

    expected = evaluate()
    monkeypatch.setattr(stencils, "MAX_UNBLOCKED_TAPS", 0)
    monkeypatch.setattr(stencils, "MIN_TAPS_PER_BLOCK", 16)
    jax.tree.map(assert_allclose, evaluate(), expected)
