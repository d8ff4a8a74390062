"""Preconditioned conjugate gradients, stopped on the error in the operator's own norm."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import compute_scale
from jaxinv.linalg.refinement import Correction, SolveReport, refine_solution

type Operator = Callable[[Array], Array]


class _RitzEstimate(NamedTuple):
    """A running estimate of the largest eigenvalue of `(MA)^-1` (Meurant and Tichý 2019)."""

    value: Array
    tau: Array
    carry: Array
    alpha: Array

    def update(self, alpha: Array, beta: Array) -> "_RitzEstimate":
        ratio = alpha * beta / self.alpha
        sigma, tau = -jnp.sqrt(ratio) * self.carry, ratio * self.tau + alpha
        chi = jnp.hypot(self.value - tau, 2 * sigma)
        cos2 = jnp.clip(0.5 - 0.5 * (self.value - tau) / jnp.where(chi > 0, chi, 1), 0, 1)
        carry = jnp.sqrt(1 - cos2) * sigma + jnp.sqrt(cos2) * jax.lax.select(sigma > 0, tau, -tau)
        return _RitzEstimate(self.value + chi * cos2, tau, carry, alpha)


class CGResult(NamedTuple):
    """The solution `x`, how the solve ended, and `M b`, the preconditioner's approximation of `x`."""

    x: Array
    report: SolveReport
    approximation: Array


class _CGState(NamedTuple):
    x: Array
    approximation: Array
    r: Array
    p: Array
    rz: Array
    radau_factor: Array
    ritz: _RitzEstimate
    energy: Array
    bound: Array
    steps: Array


def solve_cg(
    apply: Operator,
    b: Array,
    precondition: Operator,
    *,
    atol: Array | float,
    rtol: Array | float,
    max_steps: Array | int,
    residual: Operator | None = None,
    safety_factor: Array | float = 0.01,
    min_eigenvalue: Array | float | None = None,
    is_apply_exact: bool = True,
) -> CGResult:
    """Solve `A x = b` until the error is below both `atol` and `rtol * size`.

    Wherever rounding could matter, the solve is repeated on the true residual until the correction is
    small. If corrections stop shrinking first, the report says `stalled`.

    Args:
        apply: The symmetric positive definite `A`.
        b: A real array, in any units.
        precondition: A symmetric positive definite `M`, near `A^-1`.
        atol: Absolute target for `sqrt(e A e)`.
        rtol: The same, relative to `sqrt(x A x)`.
        max_steps: The most steps, in all passes.
        residual: `x -> b - A x`, if there is a more accurate way than that.
        safety_factor: The least eigenvalue of `MA` is taken to be at least this share of the least one seen.
        min_eigenvalue: A lower bound on the eigenvalues of `A`, if one is known.
        is_apply_exact: False if `apply` is only close to the `A` in `residual`.
    """
    unit = compute_scale(b)  # solving for x / unit keeps squares in range
    atol, true_residual = atol / unit, residual or (lambda x: b - apply(x))
    one, zero = jnp.ones((), b.dtype), jnp.zeros((), b.dtype)

    def compute_target(size: Array) -> Array:
        return jnp.minimum(atol, rtol * size)

    def run_pass(
        r: Array, previous: SolveReport, x: Array, approximation: Array, max_ritz: Array
    ) -> _CGState:
        is_first = previous.steps == 0

        def is_running(s: _CGState) -> Array:
            max_bound = jnp.where(
                is_first,
                compute_target(jnp.sqrt(s.energy)) ** 2,
                jnp.maximum(compute_target(previous.size) ** 2, 1e-3 * s.energy),
            )
            return (s.bound > max_bound) & (s.steps < max_steps)

        def take_step(s: _CGState) -> _CGState:
            z = precondition(s.r)
            rz = _compute_dot(s.r, z)
            beta = rz / s.rz
            p = z + beta * s.p
            q = apply(p)
            alpha = jnp.where(rz == 0, 0, rz / _compute_dot(p, q))
            r = s.r - alpha * q
            radau_factor, ritz = s.radau_factor / (s.radau_factor + beta), s.ritz.update(alpha, beta)
            # The Gauss-Radau bound on the squared error, less what this step removed. A residual that is
            # mostly rounding hides the least eigenvalues, so those that earlier passes saw count too.
            bound = rz * (
                radau_factor * jnp.maximum(ritz.value, max_ritz) / jnp.where(is_first, safety_factor, 0.5)
                - alpha
            )
            bound = jnp.where(rz * alpha < 0, jnp.nan, jnp.where(rz < 0, jnp.nan, bound))
            square = _compute_dot(r, r)
            bound = jnp.where((rz == 0) & (square > 0), jnp.inf, bound)  # rounding has made `M` singular
            if min_eigenvalue is not None:
                bound = jnp.minimum(bound, jnp.where(min_eigenvalue > 0, square / min_eigenvalue, jnp.inf))
            first_z = jnp.where(s.steps == 0, z, s.approximation)
            return _CGState(
                s.x + alpha * p,
                first_z,
                r,
                p,
                rz,
                radau_factor,
                ritz,
                s.energy + alpha * rz,
                bound,
                s.steps + 1,
            )

        infinity = jnp.inf * one
        start = _CGState(
            x,
            approximation,
            r,
            jnp.zeros_like(r),
            infinity,
            one,
            _RitzEstimate(zero, zero, zero, one),
            zero,
            infinity,
            previous.steps,
        )
        return jax.lax.while_loop(is_running, take_step, start)

    rounding = (
        100 * jnp.finfo(b.dtype).eps * jnp.sqrt(_compute_dot(b / unit, b / unit) / min_eigenvalue)
        if min_eigenvalue is not None
        else jnp.inf
    )

    def correct(state: tuple[Array, Array, Array], previous: SolveReport, is_first: Array) -> Correction:
        x, _, max_ritz = state
        r = jax.lax.cond(is_first, lambda: b, lambda: true_residual(x * unit)) / unit
        s = run_pass(r, previous, *state)
        correction, bound = jnp.sqrt(s.energy), jnp.sqrt(s.bound)
        size = jnp.maximum(previous.size, correction)
        is_bound_valid = is_first & is_apply_exact & (rounding < compute_target(size))
        error = jnp.where(is_bound_valid, bound, jnp.maximum(correction, bound))
        state = s.x, s.approximation, jnp.maximum(s.ritz.value, max_ritz)
        return Correction(state, error, size, compute_target(size), s.steps, s.steps >= max_steps)

    zeros = jnp.zeros_like(b)
    (x, approximation, _), report = refine_solution(correct, (zeros, zeros, zero), b.dtype)
    report = report._replace(error=report.error * unit, size=report.size * unit)
    return CGResult(x * unit, report, approximation * unit)


def bound_quadratic_form(
    apply: Operator, b: Array, precondition: Operator, target: float, max_steps: int
) -> Array:
    """Return a lower bound on `b A^-1 b`, which CG raises until it reaches `target` or converges."""

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        r, p, previous, bound, steps = state
        z = precondition(r)
        rz = _compute_dot(r, z)
        p = z + rz / previous * p
        q = apply(p)
        alpha = jnp.where(rz > 0, rz / _compute_dot(p, q), 0)
        return r - alpha * q, p, rz, bound + alpha * rz, steps + 1

    start = b, jnp.zeros_like(b), jnp.full((), jnp.inf, b.dtype), jnp.zeros((), b.dtype), jnp.asarray(0)
    return jax.lax.while_loop(lambda s: (s[3] < target) & (s[2] > 0) & (s[4] < max_steps), take_step, start)[
        3
    ]


def _compute_dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)
