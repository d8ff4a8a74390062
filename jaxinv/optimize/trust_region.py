"""Trust-region Newton ascent of `f(θ) - |θ|² / 2`, which needs only the gradient of `f`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import matmul, norm, select_tree
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, has_fault

MAX_SECANT_STEP = 0.25  # in the hyperprior's σ: after a shorter step, BFGS updates the curvature for free

type Vector = Float[Array, " n"]
type Matrix = Float[Array, "n n"]


class QuadraticModel(NamedTuple):
    """The function `f` to second order about one point."""

    value: Float[Array, ""]
    """Up to a constant; NaN if it is unknown."""
    gradient: Vector
    curvature: Matrix
    """A positive semi-definite approximation of the negative Hessian; zero unless it was requested."""
    resolution: Float[Array, ""]
    """The distance from the optimum, in standard deviations, that this gradient can resolve."""
    solver_steps: Int[Array, ""]
    faults: Faults


class TrustRegionState(NamedTuple):
    """The best point so far, the objective about it, and the point to evaluate next."""

    theta: Vector
    value: Float[Array, ""]
    gradient: Vector
    curvature: Matrix
    faults: Faults
    trial: Vector
    needs_curvature: Bool[Array, ""]
    """Whether the evaluation at `trial` should include the curvature."""
    radius: Float[Array, ""]
    error: Float[Array, ""]
    """The distance to the optimum, in standard deviations."""
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    solver_steps: Int[Array, ""]

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether further steps would change nothing."""
        return self.converged | has_fault(self.faults)


def compute_gain_ratio(
    predicted: Array, actual: Array, gradients: tuple[Vector, Vector], step: Vector, rounding: Array
) -> Float[Array, ""]:
    """Return the actual over the `predicted` increase of an objective along `step`.

    Where `predicted` is below `rounding`, or that is NaN, the difference of values `actual` is meaningless,
    and the trapezoid rule on the `gradients` at both ends of the step replaces it.
    """
    return (
        jnp.where(predicted > rounding, actual, jnp.sum((gradients[0] + gradients[1]) * step) / 2) / predicted
    )


def init_trust_region(shapes: QuadraticModel) -> TrustRegionState:
    """Return the state before the evaluation at zero, which counts as a step of no length."""
    zero, one = np.zeros(shapes.gradient.shape, shapes.gradient.dtype), np.ones((), shapes.gradient.dtype)
    objective = zero, one, zero, np.diag(zero + one), jax.tree.map(lambda _: np.False_, shapes.faults)
    fields: Any = *objective, zero, np.True_, one, one, np.False_, np.int32(-1), np.int32(0)
    return TrustRegionState(*fields)


@jit
def update_trust_region(old: TrustRegionState, model: QuadraticModel) -> TrustRegionState:
    """Accept or reject `old.trial`, where `f` has this `model`, and propose the next trial."""
    value, gradient, curvature = _add_standard_normal(model, old.trial)
    step = old.trial - old.theta
    predicted = jnp.sum((old.gradient - matmul(old.curvature, step) / 2) * step)
    rounding = 1e3 * jnp.finfo(value.dtype).eps * (jnp.abs(value) + jnp.abs(old.value))
    ratio = compute_gain_ratio(predicted, value - old.value, (old.gradient, gradient), step, rounding)
    is_valid = ~has_fault(model.faults) & jnp.isfinite(gradient).all() & jnp.isfinite(curvature).all()
    is_first, length = old.steps < 0, norm(step)
    ratio = jnp.where(is_first, 1, jnp.where(is_valid, ratio, 0))
    is_accepted = ratio > 0

    secant = _update_bfgs(old.curvature, step, old.gradient - gradient)
    updated = jnp.where(is_valid & ~old.needs_curvature, secant, old.curvature)
    radius = jnp.where(ratio > 0.7, jnp.maximum(old.radius, 2 * length), old.radius)
    new = old._replace(
        theta=jnp.where(is_accepted, old.trial, old.theta),
        value=jnp.where(is_accepted, value, old.value),
        gradient=jnp.where(is_accepted, gradient, old.gradient),
        curvature=jnp.where(is_accepted & old.needs_curvature, curvature, updated),
        faults=jax.tree.map(lambda applies: is_first & applies, model.faults),
        radius=jnp.where(ratio > 0.2, radius, length / 2.5),
        steps=old.steps + 1,
        solver_steps=old.solver_steps + model.solver_steps.astype(old.solver_steps.dtype),
    )
    # A parameter such as a gain has no gradient or information at zero, so it restarts off zero.
    is_flat = is_first & (length == 0) & (jnp.diagonal(model.curvature) == 0) & ~has_fault(model.faults)
    restarted, proposed = old._replace(trial=old.trial + 0.1 * is_flat), _propose_step(new, model.resolution)
    return select_tree(old.done | is_flat.any(), restarted, proposed)


def _add_standard_normal(model: QuadraticModel, theta: Vector) -> tuple[Array, Vector, Matrix]:
    diagonal = 1 + 10 * jnp.finfo(theta.dtype).eps * jnp.diagonal(model.curvature)
    return model.value - jnp.sum(theta**2) / 2, model.gradient - theta, model.curvature + jnp.diag(diagonal)


def _update_bfgs(curvature: Matrix, step: Vector, decrease: Vector) -> Matrix:
    """Return the BFGS update for this `decrease` of the gradient, with Powell's damping."""
    product = matmul(curvature, step)
    expected, observed = jnp.sum(product * step), jnp.sum(decrease * step)
    weight = jnp.where(observed < 0.3 * expected, 0.7 * expected / (expected - observed), 1)
    y = weight * decrease + (1 - weight) * product
    updated = curvature + jnp.outer(y, y) / jnp.sum(y * step) - jnp.outer(product, product) / expected
    return jnp.where(jnp.isfinite(jnp.linalg.cholesky(updated)).all(), updated, curvature)


def _propose_step(state: TrustRegionState, resolution: Array) -> TrustRegionState:
    size = len(state.gradient)

    def solve_damped(damping: Array) -> Vector:
        return jax.scipy.linalg.solve(
            state.curvature + damping * jnp.eye(size), state.gradient, assume_a="pos"
        )

    # The last of these dampings keeps the step within the radius.
    dampings = jnp.append(0, norm(state.gradient) / state.radius * 1.5 ** jnp.arange(-62.0, 2))
    steps = jax.lax.map(solve_damped, dampings)
    step = steps[jnp.argmax(norm(steps, axis=1) <= state.radius)]
    error = jnp.sqrt(jnp.sum(state.gradient * steps[0]))
    is_far = (norm(step) > MAX_SECANT_STEP) | (state.steps == 0) | (error**2 > 1e3 * size)
    return state._replace(
        trial=state.theta + step,
        needs_curvature=(error**2 > size) & is_far,
        error=error,
        converged=(error <= resolution) & ~has_fault(state.faults),
    )
