"""The results of chi-squared tests."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import flatten


class ChiSquared(eqx.Module):
    """A sum of squares, and its distribution under the model.

    Attributes:
        values: The terms that are squared; zero at unmeasured entries.
        chi2: The sum of squares.
        dof: The effective degrees of freedom, which is the mean of `chi2` under the model.
        p_value: The two-sided p-value of `chi2` under the model.
    """

    values: Inexact[Array, "*data"]

    chi2: Float[Array, ""]
    dof: Float[Array, ""]

    p_value: Float[Array, ""]

    @property
    def reduced(self) -> Float[Array, ""]:
        """The ratio `chi2 / dof`, which is near one for a correct model."""
        return self.chi2 / self.dof


class Residuals(eqx.Module):
    """The data and prior terms of the posterior's energy at its mean `m`.

    Attributes:
        sensors: The test of each sensor's whitened residuals `N^-1/2 (d - R m)`. For any other than a
            linear Gaussian model, those are the quantile residuals, averaged over the samples.
        prior: The test of the flattened latent mean. Its `dof` is the effective number of parameters that
            the data determine.
    """

    sensors: tuple[ChiSquared, ...]

    prior: ChiSquared

    @property
    def p_value(self) -> Float[Array, ""]:
        """The Bonferroni-corrected p-value: the minimum over the tests times their number, at most one."""
        values = jnp.stack([part.p_value for part in (*self.sensors, self.prior)])
        return jnp.minimum(len(values) * values.min(0), 1)


def compare_with_moments(
    values: Inexact[Array, "*data"], trace: Float[Array, ""], trace_of_square: Float[Array, ""]
) -> ChiSquared:
    """Test `values` against a normal distribution whose covariance has these traces."""
    chi2 = jnp.sum(flatten(values) ** 2)
    return ChiSquared(
        values, chi2, trace, jnp.where(trace > 0, compute_p_value(chi2, trace, 2 * trace_of_square), 1)
    )


def compute_p_value(x: Array, mean: Array, variance: Array) -> Array:
    """Return the two-sided p-value of `x` under the gamma distribution of these moments."""
    special, rate = jax.scipy.special, mean / variance
    return 2 * jnp.minimum(special.gammainc(rate * mean, rate * x), special.gammaincc(rate * mean, rate * x))
