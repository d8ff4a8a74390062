"""Probes of the logarithm of an operator, by Lanczos quadrature on `log λ = ∫ [1/(1+s) - 1/(λ+s)] ds`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from jaxinv.linalg.cg import Operator

# The maximum number of iterations; a chosen limit. Any remaining truncation error is in
# `LogarithmEstimate.bias`.
MAX_LANCZOS_STEPS = 10_000
# The largest shift for which a solution vector is kept. Beyond it `(A + s)^-1 z` is nearly `z / s`, which
# adds only a constant to `LogarithmEstimate.entries`. It is a chosen limit on memory.
MAX_VECTOR_SHIFT = 1e9


class LogarithmEstimate(NamedTuple):
    """The estimates of `log A` from one real probe `z`."""

    value: Float[Array, ""]
    """`z · log(A) z`."""
    entries: Float[Array, " *shape"]
    """`z * log(A) z` to about three digits, plus a constant times `z**2`."""
    bias: Float[Array, ""]
    """A bound on the error of `value` from truncation and rounding."""


class _LanczosState(NamedTuple):
    previous: Inexact[Array, " *shape"]
    current: Inexact[Array, " *shape"]
    beta: Float[Array, ""]
    ratios: Float[Array, " shift"]
    """For each shift `s`, `beta` over the last pivot of the tridiagonal matrix plus `s`."""
    residuals: Float[Array, " shift"]
    """For each shift, the coefficient of `current` in the residual of `(A + s) x = z`."""
    quadratic_forms: Float[Array, " shift"]
    """For each shift, `s z·x`."""
    directions: Inexact[Array, " subset *shape"]
    """For a subset of the shifts, the search direction of CG."""
    integral: Inexact[Array, " *shape"]
    """`∫ x ds`, from that subset."""
    step_count: Int[Array, ""]


def probe_logarithm(
    operator: Operator, probe: Inexact[Array, " *shape"], tolerance: float
) -> LogarithmEstimate:
    """Iterate until the truncation error of `probe · log(A) probe` is below `tolerance * |probe|²`.

    One Krylov space solves `(A + s) x = probe` for all shifts `s`. The result is NaN unless the Hermitian
    `A` is positive definite. Its eigenvalues must be within a factor of `1 / eps` of one.
    """
    dtype = probe.real.dtype
    eps = float(jnp.finfo(dtype).eps)
    # The trapezoid rule in log s has the error 4π exp(-2π² / step): 3e-8 for a step of 1, and 7e-4 for 2.
    log_shift_limit = math.ceil(8 - math.log(eps))
    shifts = np.exp(np.arange(-log_shift_limit, log_shift_limit + 1.0)).astype(dtype)
    subset = np.flatnonzero((shifts > eps) & (shifts < MAX_VECTOR_SHIFT))[::2]
    column_shape = (-1,) + (1,) * probe.ndim

    def bound_truncation(state: _LanczosState) -> Array:
        """Sum the bounds `|r|² / (eps + s)` on the term `r (A + s)^-1 r` that each quadratic form lacks."""
        return jnp.sum(state.residuals**2 * (shifts / (shifts + eps)))

    def take_step(state: _LanczosState) -> _LanczosState:
        next_vector = operator(state.current) - state.beta * state.previous
        alpha = _compute_real_dot(state.current, next_vector)
        next_vector -= alpha * state.current
        beta = jnp.sqrt(_compute_real_dot(next_vector, next_vector))
        pivots = alpha + shifts - state.beta * state.ratios
        pivots = jnp.where(pivots > 0, pivots, jnp.nan)
        step_lengths = shifts / pivots * state.residuals
        directions = state.current - state.ratios[subset].reshape(column_shape) * state.directions
        return _LanczosState(
            state.current,
            next_vector / jnp.where(beta > 0, beta, 1),
            beta,
            beta / pivots,
            -beta / pivots * state.residuals,
            state.quadratic_forms + step_lengths * state.residuals,
            directions,
            state.integral + 2 * jnp.sum(step_lengths[subset].reshape(column_shape) * directions, axis=0),
            state.step_count + 1,
        )

    squared_norm, zero, zeros = (
        _compute_real_dot(probe, probe),
        jnp.zeros_like(probe),
        jnp.zeros(len(shifts), dtype),
    )
    probe_norm = jnp.sqrt(squared_norm)
    unit_probe = probe / jnp.where(probe_norm > 0, probe_norm, 1)
    directions = jnp.zeros((len(subset), *probe.shape), probe.dtype)
    initial_state = _LanczosState(
        zero, unit_probe, zeros[0], zeros, zeros + (probe_norm > 0), zeros, directions, zero, jnp.asarray(0)
    )
    final_state = jax.lax.while_loop(
        lambda state: (bound_truncation(state) > tolerance) & (state.step_count < MAX_LANCZOS_STEPS),
        take_step,
        initial_state,
    )
    rounding = eps * log_shift_limit * jnp.sqrt(final_state.step_count.astype(dtype))
    return LogarithmEstimate(
        squared_norm * jnp.sum(shifts / (1 + shifts) - final_state.quadratic_forms),
        -probe_norm * (probe * final_state.integral).real,
        squared_norm * (bound_truncation(final_state) + rounding + 1e-7),
    )


def _compute_real_dot(a: Array, b: Array) -> Array:
    return jnp.sum(a.conj() * b).real
