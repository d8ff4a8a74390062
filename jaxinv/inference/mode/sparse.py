"""The mode under a sparsity prior, by ADMM, inside Gauss-Newton steps unless the energy is quadratic."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.arrays import compute_scale
from jaxinv.core.compilation import allow_promotion
from jaxinv.core.faults import Fault, mask_faults, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.linalg.cg import Operator
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.optimize.admm import AdmmState, SplitObjective, run_admm
from jaxinv.preconditioners.circulant import divide_by_symbol, estimate_symbol
from jaxinv.priors.sparsity import SparsityPrior
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.signal_space import Signal, SignalProblem, apply_information
from jaxinv.solvers.settings import Settings

DIAGONAL_PROBE_COUNT = 8
PROX_STEP_COUNT = 6  # of the fixed point for Student's t, which contracts by at least 1/3 at `min_rho`
HALVING_COUNT = 20  # the shortest Gauss-Newton step is 1e-6 of the full one
STIFFNESS = 1e5  # times ρ is the curvature that holds a zero coefficient at zero in a derivative
DERIVATIVE_RTOL = 1e-4
UNFINISHED_DERIVATIVE = Fault(
    Status.max_steps_reached, "The derivative of the mode did not converge. Raise max_steps, or lower tol."
)


def find_sparse_mode(problem: SignalProblem, settings: Settings) -> tuple[Signal, Array, Array]:
    """Return the mode, the steps, and its estimated rms error in posterior σ."""
    constant, settings = jax.lax.stop_gradient((problem, settings))
    prior, x = constant.prior, constant.find_start()
    z, max_gap = prior.apply(x), settings.tol**2 * x.size / 2
    state = AdmmState(x, z, 0 * z, prior.scale**-2, jnp.full((), jnp.inf, x.dtype), jnp.asarray(0))

    def descend(index: Array, state: AdmmState) -> AdmmState:
        """Student's t has local modes, so it starts from the convex problem's, where `index` is 0."""
        is_convex = prior.dof is None or index == 0
        return _minimise_objective(
            constant,
            state,
            is_convex,
            jnp.where(is_convex & (prior.dof is not None), 100, 1) * max_gap,
            settings.max_steps,
        )

    state = jax.lax.fori_loop(0, 1 + (prior.dof is not None), descend, state)
    return _attach_derivative(problem, state, settings), state.steps, jnp.sqrt(2 * state.gap / x.size)


def _minimise_objective(
    problem: SignalProblem, state: AdmmState, is_convex: Any, max_gap: Array, max_steps: Array
) -> AdmmState:
    prior: SparsityPrior = problem.prior

    def compute_penalty(c: Array) -> Array:
        return jnp.where(is_convex, jnp.abs(c) / prior.scale, prior.compute_penalty(c, prior.scale))

    def apply_prox(v: Array, rho: Array) -> Array:
        z, dof = v - jnp.clip(v, -1 / (rho * prior.scale), 1 / (rho * prior.scale)), prior.dof
        if dof is None:
            return z
        rounded = v
        for _ in range(PROX_STEP_COUNT):
            rounded = v / (1 + (dof + 1) / (rho * (dof * prior.scale**2 + rounded**2)))
        return jnp.where(is_convex, z, rounded)

    def compute_gap(c: Array, z: Array, multipliers: Array) -> Array:
        return jnp.sum(jnp.abs(compute_penalty(c) - compute_penalty(z) - multipliers * (c - z)))

    def solve_linearised(state: AdmmState, max_gap: Array) -> AdmmState:
        system = problem.linearise(state.x)
        min_rho = 0 if prior.dof is None else jnp.where(is_convex, 0, (1 + 1 / prior.dof) / prior.scale**2)
        b = system.compute_normal_residual(None, jnp.ones(()))
        objective = _build_objective(
            prior, system, lambda v: apply_information(system, v), b, apply_prox, compute_gap, min_rho
        )
        return run_admm(objective, state._replace(rho=jnp.maximum(state.rho, min_rho)), max_gap, max_steps)

    if problem.is_quadratic:
        return solve_linearised(state, max_gap)

    def compute_objective(x: Array) -> Array:
        return problem.compute_energy(x) + compute_penalty(prior.apply(x)).sum()

    def take_newton_step(state: AdmmState) -> AdmmState:
        new = solve_linearised(state, jnp.clip(state.gap / 100, max_gap / 4, 1e4 * max_gap))
        trials = state.x + 0.5 ** jnp.arange(HALVING_COUNT)[:, None] * (new.x - state.x)
        values = jax.lax.map(compute_objective, trials)
        decrease = jnp.abs(compute_objective(state.x) - values.min())
        return new._replace(x=trials[values.argmin()], gap=new.gap + decrease)

    start = state._replace(gap=jnp.full((), jnp.inf, state.x.dtype))
    return jax.lax.while_loop(lambda s: (s.gap > max_gap) & (s.steps < max_steps), take_newton_step, start)


def _build_objective(
    prior: SparsityPrior,
    system: LinearSystem,
    apply_hessian: Operator,
    b: Array,
    apply_prox: Callable[..., Array],
    compute_gap: Callable[..., Array],
    min_rho: Any,
) -> SplitObjective:
    diagonal = estimate_diagonal(system.apply_jacobian, system.latent, DIAGONAL_PROBE_COUNT)
    data_symbol = estimate_symbol(lambda v: apply_information(system, v), diagonal.reshape(prior.shape))
    diagonal = prior.compute_normal_diagonal(jnp.ones_like(prior.apply(diagonal)))
    prior_symbol = estimate_symbol(
        lambda v: prior.apply_adjoint(prior.apply(v)), diagonal.reshape(prior.shape)
    )

    def precondition(r: Array, rho: Array) -> Array:
        return divide_by_symbol(r, data_symbol + rho * prior_symbol, prior.shape)

    return SplitObjective(
        apply_hessian, b, prior.apply, prior.apply_adjoint, precondition, apply_prox, compute_gap, min_rho
    )


@eqx.filter_custom_jvp
def _attach_derivative(problem: SignalProblem, state: AdmmState, settings: Settings) -> Signal:
    return state.x


@_attach_derivative.def_jvp
@allow_promotion()
def _differentiate_mode(primals: Any, tangents: Any) -> Any:
    """The gradient of the objective stays zero, and so do the coefficients that are zero."""
    x, (constant, state, settings) = _attach_derivative(*primals), jax.lax.stop_gradient(primals)
    prior, c = constant.prior, constant.prior.apply(state.x)

    def compute_slopes(prior: SparsityPrior, varied: Array) -> Array:
        if prior.dof is not None:
            return jax.grad(lambda c: prior.compute_penalty(c, prior.scale).sum())(varied)
        held = state.multipliers + STIFFNESS * state.rho * (varied - c)
        return jnp.where(state.z == 0, held, jnp.sign(state.z) / prior.scale)

    def compute_gradient(problem: SignalProblem, x: Array) -> Array:
        slopes = compute_slopes(problem.prior, problem.prior.apply(x))
        return jax.grad(problem.compute_energy)(x) + problem.prior.apply_adjoint(slopes)

    curvatures = jax.jvp(lambda c: compute_slopes(prior, c), (c,), (jnp.ones_like(c),))[1]
    apply_hessian = jax.linearize(jax.grad(constant.compute_energy), state.x)[1]

    def solve(_: Any, b: Array) -> Array:
        unit, zeros = compute_scale(b) / jnp.sqrt(state.rho), 0 * state.z
        objective = _build_objective(
            prior,
            constant.linearise(state.x),
            apply_hessian,
            b / unit,
            lambda v, rho: v * rho / (rho + curvatures),
            lambda c, z, _: state.rho * jnp.sum((c - z) ** 2),
            jnp.maximum(-4 * curvatures.min(), state.rho / 100),
        )
        rtol = jnp.maximum(DERIVATIVE_RTOL, 3000 * jnp.finfo(b.dtype).eps)
        max_gap = rtol**2 * jnp.sum(objective.b * objective.precondition(objective.b, state.rho))
        end = run_admm(
            objective,
            AdmmState(0 * b, zeros, zeros, state.rho, state.gap, jnp.asarray(0)),
            max_gap,
            settings.max_steps,
        )
        faults = mask_faults({UNFINISHED_DERIVATIVE: ~(end.gap <= max_gap)}, jnp.isfinite(b).all())
        return raise_on_fault(jnp.where(end.gap <= max_gap, end.x * unit, jnp.nan), faults, settings.throw)

    _, change = eqx.filter_jvp(lambda problem: compute_gradient(problem, state.x), primals[:1], tangents[:1])
    if change is None:
        return x, None
    apply = jax.linearize(lambda x: compute_gradient(primals[0], x), x)[1]
    return x, jax.lax.custom_linear_solve(apply, -change, solve, symmetric=True)
