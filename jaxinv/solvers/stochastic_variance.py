"""The posterior variance of each signal value, from few solves and the preconditioner as a control variate.

A random `b` of covariance `A` gives the draw `x = B A^-1 b` and its approximation `y = B M b`. Then

    E|x|² = V            E[x conj(y)] = diag(B M B^H)

The second is known without solves, so it gives `V` when divided by the regression coefficient of `y` on `x`.
That estimate is independent of the mean of `|x|²`, and its error vanishes as `M` approaches `A^-1`. The two
are averaged by their precisions, and draws are added until the result is accurate.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxinv.core.arrays import PyTree, compute_scale, make_zeros
from jaxinv.core.compilation import allow_promotion, jit, jit_stage
from jaxinv.core.faults import has_fault, merge_faults
from jaxinv.core.random import Seed, get_seed
from jaxinv.linalg.refinement import SolveReport
from jaxinv.preconditioners.base import PROVEN_SAFETY_FACTOR, Preconditioner
from jaxinv.preconditioners.readout import Readout, StdTerm
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import RightHandSide, VarianceEstimate
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.probes import estimate_differentiable_std
from jaxinv.tracing.batching import map_sequentially
from jaxinv.tracing.loop import run_loop

BATCH_SIZE = 8  # draws between two tests of the error
MIN_DRAW_COUNT = 16  # fewer estimate the error too poorly
MAX_DRAW_COUNT = 512  # gives 3.1% with no control variate
# Where solves are slow, the draws end at this many CG steps in total, but not before `SLOW_DRAW_COUNT`.
MAX_TOTAL_STEPS = 2**14
SLOW_DRAW_COUNT = 128
# The draws end at this rms error, once it is unlikely that any entry exceeds the worst error.
TARGET_RMS_ERROR = 0.025
TARGET_WORST_ERROR = 0.11
MAX_OUTLIER_COUNT = 0.5
# Beyond this many steps a draw, CG leaves its error in the gaps, so the tolerance is halved.
SLOW_STEP_COUNT = 6
DRAW_RTOL = 0.01  # of a draw's own size; at twice this, the worst pixel was measurably too small


class _Moments(NamedTuple):
    """Sums over draws of `|x|²`, `Re(x conj(y))` and `|y|²` for one leaf, all divided by `unit²`."""

    unit: Array
    xx: Array
    xy: Array
    yy: Array


class _State(NamedTuple):
    moments: list[_Moments]
    draw_count: Int[Array, ""]
    steps: Int[Array, ""]
    estimate: VarianceEstimate
    outlier_count: Float[Array, ""]
    """The expected number of entries whose error exceeds `TARGET_WORST_ERROR`."""


class _Plan(eqx.Module):
    """The constants of the loop over draws."""

    inverse: Inverse
    control: StdTerm
    seed: Seed
    draw_count: int | None = eqx.field(static=True)
    rtol: float = eqx.field(static=True)
    is_exhaustive: bool = eqx.field(static=True)
    """Whether the draws are the basis vectors of the latents and the data, which leaves no sampling error."""


@jit_stage
def compute_control(system: LinearSystem, preconditioner: Preconditioner, key: Key[Array, ""]) -> StdTerm:
    """Return `sqrt(diag(B M B^H))`, or zeros if the structure of `preconditioner` does not give it."""
    measure = map_sequentially(lambda system, m, seed: m.measure_std(Readout(system, ~seed)))
    return measure(*jax.lax.stop_gradient((system, preconditioner)), get_seed(key))


def estimate_variance(
    inverse: Inverse, control: StdTerm, key: Key[Array, ""], draw_count: int | None, safety_factor: float
) -> VarianceEstimate:
    """Estimate `diag(B A^-1 B^H)` from `draw_count` solves, or by default from as many as are needed.

    `control` and `safety_factor` belong to the preconditioner that the solves use.
    """
    rtol = _compute_draw_rtol(inverse.system, draw_count, safety_factor)
    input_count = inverse.system.latent.size + inverse.system.data_size
    is_exhaustive = input_count <= (draw_count or SLOW_DRAW_COUNT)
    plan = _Plan(
        inverse, control, get_seed(key), input_count if is_exhaustive else draw_count, rtol, is_exhaustive
    )
    if inverse.is_concrete:
        return _run_draws(plan)
    estimate = _run_draws(jax.lax.stop_gradient(plan))
    return estimate._replace(
        std=attach_std_derivative(inverse, plan.seed, estimate.std, plan.draw_count, rtol)
    )


def estimate_uncontrolled_variance(
    inverse: Inverse, key: Key[Array, ""], draw_count: int | None
) -> VarianceEstimate:
    """Return `estimate_variance` for a solver that has no control variate."""
    control = StdTerm.with_uniform_error(Readout(inverse.system, get_seed(key)).make_zeros(), 0.0)
    return estimate_variance(inverse, control, key, draw_count, PROVEN_SAFETY_FACTOR)


def _compute_draw_rtol(system: LinearSystem, draw_count: int | None, safety_factor: float) -> float:
    """Return the error allowed in each draw, relative to its size."""
    # On a larger grid, the modes that converge last, which fill the gaps, are a smaller share of a draw.
    rtol = DRAW_RTOL * min(2**15 / system.latent.size, 1) ** (1 / 3)
    rtol *= min(SLOW_DRAW_COUNT / (draw_count or 1), 1) ** 0.5
    # A probed preconditioner may leave all its error in the null space of the response.
    return rtol / 4 if safety_factor < PROVEN_SAFETY_FACTOR else rtol


def _run_draws(plan: _Plan) -> VarianceEstimate:
    return run_loop(_is_running, _add_batch, _make_initial_state(plan), plan).estimate


@eqx.filter_custom_jvp
def attach_std_derivative(
    inverse: Inverse, seed: Seed, std: PyTree, draw_count: int | None, rtol: float
) -> PyTree:
    """Return `std`, which has no derivative of its own, with the `d log σ` of an estimate from probes."""
    return std


@attach_std_derivative.def_jvp
@allow_promotion()
def _differentiate_std(primals: Any, tangents: Any) -> Any:
    std = attach_std_derivative(*primals)
    probed, tangent = eqx.filter_jvp(
        lambda inverse: estimate_differentiable_std(inverse, primals[1], *primals[3:]),
        primals[:1],
        tangents[:1],
    )
    return std, jax.tree.map(
        lambda std, x, dx: None if dx is None else std / jnp.where(x > 0, x, 1) * dx, std, probed, tangent
    )


@jit
def _make_initial_state(plan: _Plan) -> _State:
    zeros, zero, count = make_zeros(plan.control.std), jnp.zeros(()), jnp.zeros((), int)
    moments = [_Moments(x, x, x, x) for x in jax.tree.leaves(zeros)]
    return _State(
        moments, count, count, VarianceEstimate(zeros, zero, plan.inverse.make_clear_faults()), zero
    )


@jit
def _is_running(plan: _Plan, state: _State) -> Array:
    count = state.draw_count
    if plan.draw_count is not None:
        return count < plan.draw_count
    is_affordable = (count < SLOW_DRAW_COUNT) | ((count < MAX_DRAW_COUNT) & (state.steps < MAX_TOTAL_STEPS))
    is_inaccurate = (
        (count < MIN_DRAW_COUNT)
        | (state.estimate.error > TARGET_RMS_ERROR)
        | (state.outlier_count > MAX_OUTLIER_COUNT)
    )
    return is_affordable & is_inaccurate & ~has_fault(state.estimate.faults)


def _add_batch(plan: _Plan, state: _State) -> _State:
    rtol = _select_rtol(plan, state)

    def draw_pair(offset: Array) -> tuple[PyTree, PyTree, SolveReport]:
        solution = plan.inverse.solve(_draw_rhs(plan, state.draw_count, offset), rtol)
        return *_compute_deviations(plan.inverse.system, solution.x, solution.approximation), solution.report

    offsets = np.arange(min(BATCH_SIZE, plan.draw_count or BATCH_SIZE))
    return _update_state(plan, state, *plan.inverse.map_members(draw_pair, offsets))


@jit
def _select_rtol(plan: _Plan, state: _State) -> Array:
    return jnp.where(state.steps > SLOW_STEP_COUNT * state.draw_count, plan.rtol / 2, plan.rtol)


@jit_stage
def _draw_rhs(plan: _Plan, start: Array, offset: Array) -> RightHandSide:
    """Return `z + J^T n` for random signs `z` and `n`, or zero beyond the last draw."""
    system, index = plan.inverse.system, start + offset
    latent, noise = system.draw_white_signs(plan.seed, index)
    if plan.is_exhaustive:
        size = len(latent) + len(noise)
        latent, noise = jnp.split(size**0.5 * jax.nn.one_hot(index, size), [len(latent)])
    is_used = index < (plan.draw_count or MAX_DRAW_COUNT)
    return plan.inverse.solver.make_rhs(system, is_used * latent, is_used * noise)


@jit_stage
def _compute_deviations(system: LinearSystem, x: Array, y: Array) -> tuple[PyTree, PyTree]:
    signals = jax.lax.map(system.linearise_signal(), jnp.stack([x, y]))
    return jax.tree.map(lambda s: s[0], signals), jax.tree.map(lambda s: s[1], signals)


@jit_stage
def _update_state(plan: _Plan, state: _State, x: PyTree, y: PyTree, reports: SolveReport) -> _State:
    count = jnp.minimum(state.draw_count + len(reports.steps), plan.draw_count or MAX_DRAW_COUNT)
    moments = list(map(_add_moments, state.moments, jax.tree.leaves(x), jax.tree.leaves(y)))
    stds, errors = zip(
        *map(functools.partial(_combine_estimates, count), moments, *map(jax.tree.leaves, plan.control)),
        strict=True,
    )
    if plan.is_exhaustive:
        stds, errors = [m.unit * jnp.sqrt(m.xx / count) for m in moments], make_zeros(errors)
    entry_count = jnp.maximum(sum(jnp.sum(std > 0) for std in stds), 1)
    rms = jnp.sqrt(sum(jnp.sum(e**2) for e in errors) / entry_count)
    outlier_count = jnp.asarray(sum(jax.lax.erfc(TARGET_WORST_ERROR / (2**0.5 * e)).sum() for e in errors))
    faults = merge_faults(state.estimate.faults, plan.inverse.find_faults(reports, True))
    estimate = VarianceEstimate(jax.tree.structure(x).unflatten(stds), jnp.hypot(rms, plan.rtol / 2), faults)
    return _State(moments, count, state.steps + reports.steps.sum(), estimate, outlier_count)


def _add_moments(moments: _Moments, x: Array, y: Array) -> _Moments:
    unit = jnp.where(moments.unit > 0, moments.unit, compute_scale(x, 0)[0])
    x, y = x / unit, y / unit
    sums = (jnp.sum((a * b.conj()).real, 0) for a, b in ((x, x), (x, y), (y, y)))
    return _Moments(unit, *map(jnp.add, moments[1:], sums))


def _combine_estimates(count: Array, moments: _Moments, std: Array, std_error: Array) -> tuple[Array, Array]:
    """Return σ and its relative error, from the draws alone and from their regression."""
    unit, xx, xy, yy = moments
    is_correlated = (xy > 0) & (std > 0)
    # The relative variances of the two estimates of σ².
    plain = 2 / count
    regression = jnp.maximum(xx * (yy / xy) / xy - 1, 0) / (count - 1) + (2 * std_error) ** 2
    weight = jnp.where(is_correlated, plain / (plain + regression), 0)
    correction = jnp.where(is_correlated, (std / unit) ** 2 * count / xy, 1) ** weight
    return unit * jnp.sqrt(xx / count * correction), jnp.where(xx > 0, jnp.sqrt(plain * (1 - weight)) / 2, 0)
