"""The average information of hyperparameters (Gilmour, Thompson and Cullis 1995).

Let `u_i` be the change of the whitened data for hyperparameter `i`. With the signal integrated out, the data
have the covariance `C = 1 + J J^T`, and the information is `u_i · C^-1 u_j`. Split `u = J x + α` with
`x = A^-1 J^T u`. Then `u_i · C^-1 u_j = α_i · α_j + x_i · x_j`, a sum of squares with no cancellation.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float


def build_information_factor(
    latents: Float[Array, "parameter latent"], residuals: Float[Array, "parameter data"]
) -> Float[Array, "parameter data+latent"]:
    """Return `F` such that `F F^T` is the average information, from the rows `x_i` and `α_i`."""
    return jnp.hstack([residuals, latents])
