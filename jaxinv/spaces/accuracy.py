"""The accuracy that is required of an embedding."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

# A correlation matrix with an eigenvalue below minus this value is reported as indefinite. A chosen margin
# above rounding error.
MAX_NEGATIVE_EIGENVALUE = 0.01


class Accuracy(NamedTuple):
    """The accuracy that an embedding must reach. The two noise levels add in quadrature."""

    tolerance: Float[Any, ""]
    """The allowed posterior error, in posterior standard deviations."""
    noise_std: Float[Any, ""] = 0.0
    """The noise standard deviation of each pixel, in the field's units."""
    relative_noise: Float[Any, ""] = 0.0
    """The noise standard deviation of each pixel, as a fraction of the field's."""

    def compute_relative_noise(self, xp: ModuleType, std: Float[Any, ""]) -> Float[Any, ""]:
        """Return the total noise level as a fraction of `std`. The share of `noise_std` is capped at 1e6."""
        return xp.hypot(self.relative_noise, xp.minimum(self.noise_std / xp.maximum(std, 1e-30), 1e6))


# Bounds the posterior error that an embedding may cause, in posterior σ; a larger error raises. This is the
# documented accuracy guarantee.
EMBEDDING_TOLERANCE = 0.05

# The same bound for automatic selection. The factor of 2 is a chosen margin, so that a selected embedding
# passes the later check.
SELECTION_TOLERANCE = 0.025

# The accuracy that is checked without data, as in `sample`. The noise level is a chosen, lenient value.
PRIOR_ACCURACY = Accuracy(EMBEDDING_TOLERANCE, relative_noise=0.3)


def is_single_precision() -> bool:
    """Return whether JAX computes in float32."""
    return jax.dtypes.canonicalize_dtype(float) == np.float32


def get_default_accuracy() -> Accuracy:
    """Return the accuracy for an unknown noise level: half the lowest that the precision can solve for."""
    return Accuracy(SELECTION_TOLERANCE, relative_noise=5e-4 if is_single_precision() else 5e-6)


def compute_jitter(term_count: int) -> float:
    """Return the relative increase of each variance that covers the rounding of `term_count` terms."""
    return JITTER_FACTOR * math.sqrt(term_count) * float(jnp.finfo(jax.dtypes.canonicalize_dtype(float)).eps)


# The jitter of a Cholesky factor, in units of the typical rounding error `eps * sqrt(term_count)` of a sum. A
# chosen margin that keeps the factorisation of a singular covariance finite.
JITTER_FACTOR = 8
