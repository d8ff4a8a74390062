"""Quantile residuals (Dunn and Smyth 1996), which are standard normal under a correct model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

type Probability = Float[Array, "*data"]


def convert_tails(lower: Probability, upper: Probability) -> Float[Array, "*data"]:
    """Return the standard-normal value with these two tail probabilities, from the one that is accurate."""
    tail = jnp.maximum(jnp.minimum(lower, upper), jnp.finfo(lower.dtype).tiny)
    return jnp.where(lower < upper, 1, -1) * jax.scipy.special.ndtri(tail)


def randomise_quantile(
    key: PRNGKeyArray, below: Probability, equal: Probability, above: Probability
) -> Float[Array, "*data"]:
    """Return the residual of a discrete datum, from the probabilities of smaller, equal and larger values."""
    share = jax.random.uniform(key, equal.shape)
    return convert_tails(below + share * equal, above + (1 - share) * equal)
