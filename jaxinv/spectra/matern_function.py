"""The Matérn covariance at arbitrary offsets: in closed form, or from a table for any smoothness."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul
from jaxinv.spectra.matern_power import compute_mixture
from jaxinv.transforms.cubics import evaluate_cubics, fit_cubics

# For each smoothness, the polynomial in `z` that multiplies `exp(-z)`.
POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1 / 3, 1.0, 1.0)}
CLOSED_FORMS = (*POLYNOMIALS, math.inf)
# The table's cubics are in `log r²`, and are accurate to 1e-11. Its Gaussians reach a width of 1e-9.
LOG_SQUARE_RANGE, INTERVAL_COUNT = (-44.0, 12.0), 6144
MIXTURE_SIZE, MIXTURE_RESOLUTION = 160, 1e8


class MaternFunction(eqx.Module):
    """`variance * ρ(|scale dx|)`."""

    variance: Float[Array, ""]
    scale: Float[Array, "coordinate ..."]
    """The inverse of the lengths, as a vector or a matrix."""
    table: Float[Array, "interval 4"] | None
    smoothness: float | None = eqx.field(static=True)
    """One of `CLOSED_FORMS`, or None if there is a table."""

    def __call__(self, offsets: Float[Array, "*offset coordinate"]) -> Float[Array, "*offset"]:
        columns = [offsets[..., i] for i in range(len(self.scale))]
        if self.scale.ndim == 2:
            scaled = [sum(row[i] * x for i, x in enumerate(columns)) for row in self.scale]
        else:
            scaled = [self.scale[i] * x for i, x in enumerate(columns)]
        # The floor keeps the derivative finite at zero, and changes no value beyond rounding.
        square = jnp.asarray(sum(x**2 for x in scaled)) + jnp.finfo(offsets.dtype).eps ** 2 / 16
        if self.smoothness == math.inf:
            return self.variance * jnp.exp(-square / 2)
        if self.smoothness is not None:
            z, (polynomial, *rest) = jnp.sqrt(2 * self.smoothness * square), POLYNOMIALS[self.smoothness]
            for coefficient in rest:
                polynomial = polynomial * z + coefficient
            return self.variance * polynomial * jnp.exp(-z)
        assert self.table is not None
        low, high = LOG_SQUARE_RANGE
        correlation = evaluate_cubics(self.table, (jnp.log(square) - low) / (high - low))
        return self.variance * jnp.where(square < jnp.finfo(square.dtype).eps ** 2 / 8, 1, correlation)


def tabulate_correlation(smoothness: Float[Array, ""]) -> Float[Array, "interval 4"]:
    """Return the coefficients of Hermite's cubic on each interval."""
    variances, weights = compute_mixture(jnp, smoothness, jnp.asarray(MIXTURE_RESOLUTION), MIXTURE_SIZE)
    nodes, step = np.linspace(*LOG_SQUARE_RANGE, INTERVAL_COUNT + 1, retstep=True)
    exponents = jnp.maximum(-0.5 * jnp.asarray(np.exp(nodes))[:, None] / variances, -80)
    # The complement of the correlation keeps its relative accuracy at short distances.
    values, slopes = (
        matmul(jnp.expm1(exponents), weights),
        step * matmul(exponents * jnp.exp(exponents), weights),
    )
    return fit_cubics(1 + values, jnp.diff(values), slopes)
