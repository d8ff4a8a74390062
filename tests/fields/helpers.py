"""The covariance that a field realises, for comparison with dense references."""

import jax
import jax.numpy as jnp


@jax.jit
def compute_covariance(field):
    root = jax.jacrev(lambda xi: field(xi).ravel())(jnp.zeros(field.domain.shape)).reshape(
        field.grid.size, -1
    )
    return root @ root.T
