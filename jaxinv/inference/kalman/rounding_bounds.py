"""Cheap, pessimistic bounds on a float32 filter's rounding errors, which decide whether to measure them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.inference.kalman.passes import StateEstimates
from jaxinv.inference.kalman.sequential import FilterResult, delay_series
from jaxinv.inference.kalman.system import KalmanSystem, compute_std
from jaxinv.linalg.compensated import EPSILON
from jaxinv.linalg.small_matrices import MAX_UNROLLED_SIZE, multiply_small
from jaxinv.priors.state_space import StateSpace

# The weight of the worst step in the total bound. A single step has no averaging, so its error is nearer to
# its bound than that of a sum of steps. The value is a chosen margin.
WORST_STEP_WEIGHT = 30
# The deviation from the reference path, in standard deviations, that needs no refinement. It is a chosen
# margin above the normal distance between a smoothed mean and the filtered one.
MAX_UNREFINED_DEVIATION = 5


def bound_rounding_errors(
    model: StateSpace, system: KalmanSystem, filtered: FilterResult, states: StateEstimates
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Bound the errors of `states.mean`, in standard deviations, assuming that none of them decays.

    Returns:
        The error that a better reference path would remove, and the total error. A step rounds its
        covariance at the magnitude that the prediction would have without cancellation. The second bound
        compares that with the conditional and the resulting standard deviations and with the noise, and
        weights it by the normalised innovations.
    """
    start, transitions, (rows, _, noise_variance) = system
    steps = start.steps + system.step_indices
    std, filtered_std, noise_std = (
        compute_std(states.cov),
        compute_std(filtered.cov),
        jnp.sqrt(noise_variance),
    )

    pivot = filtered.pivot
    assert pivot is not None

    def compute_ratios(magnitude: Array) -> tuple[Array, Array]:
        observed = _multiply_absolute(rows, magnitude)
        marginal = jnp.maximum(_compute_max_ratio(magnitude, std), _compute_max_ratio(observed, noise_std))
        conditional = _reduce_last_axis(jnp.maximum, jnp.max, jnp.where(magnitude > 0, magnitude / pivot, 0))
        return marginal, conditional

    is_first, previous_std = (steps == 0)[:, None], delay_series(compute_std(start.cov), filtered_std)
    predicted = jnp.where(
        is_first,
        previous_std,
        _multiply_absolute(transitions.matrix, previous_std) + compute_std(transitions.cov),
    )
    # Input covariances are rounded before they are factorised, so their ratios are squared.
    correlated_std = jnp.where(is_first, _get_correlated_std(start.cov), _get_correlated_std(transitions.cov))
    is_measured = _reduce_last_axis(jnp.logical_or, jnp.any, rows != 0)
    decorrelation_ratio = _compute_max_ratio(
        jnp.where(is_measured, compute_std(model.get_array("noise_cov", steps)), 0), noise_std
    )
    marginal, conditional = compute_ratios(predicted)
    conditioning = (
        marginal + conditional**2 + jnp.maximum(*compute_ratios(correlated_std)) ** 2 + decorrelation_ratio**2
    )
    residual = jnp.maximum(
        _compute_max_ratio(filtered.innovation, jnp.sqrt(filtered.variance)),
        _compute_max_ratio(states.mean - filtered.mean, filtered_std),
    )
    step_ratios = jax.lax.optimization_barrier((conditioning, residual, _compute_max_ratio(states.mean, std)))
    conditioning, residual, deviation = step_ratios
    accumulated = conditioning.sum() * jnp.maximum(1, residual.mean())
    worst_step_error = WORST_STEP_WEIGHT * conditioning.max() * (1 + residual.max())
    refinement_error = jnp.maximum(deviation - MAX_UNREFINED_DEVIATION, 0).sum()
    return EPSILON * refinement_error, EPSILON / 2 * (accumulated + worst_step_error + deviation.sum())


def _get_correlated_std(cov: Float[Array, "*time n n"]) -> Float[Array, "*time n"]:
    """Return the standard deviation of each entry that is correlated with another, and otherwise zero."""
    return jnp.where(jnp.count_nonzero(cov, axis=-1) > 1, compute_std(cov), 0)


def _compute_max_ratio(x: Float[Array, "time n"], std: Float[Array, "*#time n"]) -> Float[Array, " time"]:
    """Return the largest `|x| / std` along the last axis, among the entries with a positive `std`."""
    return _reduce_last_axis(jnp.maximum, jnp.max, jnp.where(std > 0, jnp.abs(x) / std, 0))


def _multiply_absolute(
    matrix: Float[Array, "*#time m n"], vector: Float[Array, "time n"]
) -> Float[Array, "time m"]:
    """Return `|matrix| @ vector` for each step."""
    return jax.vmap(multiply_small, (0 if matrix.ndim == 3 else None, 0))(jnp.abs(matrix), vector)


def _reduce_last_axis(combine: Callable[..., Array], reduce: Callable[..., Array], x: Array) -> Array:
    """Unroll a short reduction, which then fuses with its operands."""
    return (
        reduce(x, axis=-1)
        if x.shape[-1] > MAX_UNROLLED_SIZE
        else functools.reduce(combine, jnp.unstack(x, axis=-1))
    )
