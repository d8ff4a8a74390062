"""The scores of predictions of held-out data."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import scipy.special
from jaxtyping import Array, Bool, Float, Inexact

from jaxinv.core.arrays import norm


class Validation(eqx.Module):
    """The errors of the predictions of one sensor's held-out data. A complex datum counts as two real ones.

    Attributes:
        error: Each datum minus its prediction, with the data's shape; NaN if it was never held out. For
            `Categorical`, it compares the one-hot label with each class's probability, on a last axis.
        std: The standard deviation of `error` under the model, including the noise.
        rmse: The root mean squared error.
        mae: The mean absolute error.
        crps: The mean continuous ranked probability score, in the data's unit. Lower is better.
        coverage: The fraction of the data inside their 95% prediction intervals.
        reduced: The mean of `(error / std)²`, which is near one for a correct model.
    """

    error: Inexact[Array, "*data"]

    std: Float[Array, "*data"]

    rmse: Float[Array, ""]
    mae: Float[Array, ""]
    crps: Float[Array, ""]

    coverage: Float[Array, ""]

    reduced: Float[Array, ""]


def split_parts(x: Inexact[Array, "*shape"]) -> Float[Array, " *shape part"]:
    """Return `x` with a last axis that holds its real part, and any imaginary one."""
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x[..., None]


def score_gaussian_predictions(
    error: Inexact[Array, "*data"],
    std: Float[Array, "*data"],
    is_scored: Bool[Array, "*data"],
    draw_count: int,
) -> Validation:
    """Score normal predictions whose `std` was estimated from `draw_count` simulations."""
    parts = split_parts(error)
    part_std = jnp.where(is_scored, std, 1)[..., None] / math.sqrt(parts.shape[-1])
    z, normal = parts / part_std, jax.scipy.stats.norm
    crps = part_std * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - math.pi**-0.5)
    dof = draw_count * parts.shape[-1]  # of the Student's t distribution that `z` has
    scores = summarise_errors(error, std, is_scored, crps, jnp.abs(z) < scipy.special.stdtrit(dof, 0.975))
    return dataclasses.replace(scores, reduced=scores.reduced * (dof - 2) / dof)


def summarise_errors(
    error: Inexact[Array, "*data"],
    std: Float[Array, "*data"],
    is_scored: Bool[Array, "*data"],
    crps: Float[Array, " *data part"],
    is_covered: Bool[Array, " *data part"],
) -> Validation:
    """Average the scores of each datum that `is_scored`."""
    parts = split_parts(jnp.where(is_scored, error, 0))

    def average_scored(x: Array) -> Float[Array, ""]:
        return jnp.mean(x, where=is_scored[..., None])

    return Validation(
        jnp.where(is_scored, error, jnp.nan),
        jnp.where(is_scored, std, jnp.nan),
        norm(parts) / jnp.sqrt(parts.shape[-1] * is_scored.sum()),
        average_scored(jnp.abs(parts)),
        average_scored(crps),
        average_scored(is_covered.astype(std.dtype)),
        average_scored((parts / jnp.where(is_scored, std, 1)[..., None]) ** 2) * parts.shape[-1],
    )
