"""The covariance of a fit's parameters, and the implicit derivatives of both in the data and the model."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul
from jaxinv.core.compilation import allow_promotion, jit
from jaxinv.core.random import make_key
from jaxinv.inference.evidence.gradient import EvidenceObjective, evaluate_objective
from jaxinv.inference.evidence.log_evidence import compute_unchecked_evidence
from jaxinv.optimize.trust_region import Matrix, TrustRegionState
from jaxinv.problem.family import Theta
from jaxinv.tracing.loop import run_loop

NOISY_DIFFERENCE_STEP = 0.3  # in σ: long enough that the solves' errors in a simulated gradient do not matter


@eqx.filter_custom_jvp
def get_optimum(objective: EvidenceObjective, optimiser: TrustRegionState) -> Theta:
    """Return the `θ` at which the optimiser ended, with implicit derivatives."""
    return optimiser.theta


@get_optimum.def_jvp
@allow_promotion()
def _differentiate_optimum(primals: Any, tangents: Any) -> Any:
    """The gradient stays zero, so `dθ = Σ d(gradient)` for the covariance `Σ`."""
    objective, theta = primals[0], get_optimum(*primals)
    root = compute_covariance_root(objective, primals[1]._replace(theta=theta))
    return theta, matmul(root, matmul(_differentiate_gradient(objective, tangents[0], theta), root))


@eqx.filter_custom_jvp
def compute_covariance_root(objective: EvidenceObjective, optimiser: TrustRegionState) -> Matrix:
    """Return a root of `Σ`, from central differences of the gradient along the optimiser's principal axes."""
    size, is_exact = len(optimiser.theta), ~jnp.isnan(optimiser.value)
    axes = _compute_inverse_root(optimiser.curvature)
    step = jnp.where(is_exact, float(jnp.finfo(axes.dtype).eps) ** 0.2, NOISY_DIFFERENCE_STEP).astype(
        axes.dtype
    )
    offsets = step * jnp.concatenate([-axes.T, axes.T])
    start = 0 * optimiser.steps, jnp.zeros_like(offsets)
    _, gradients = run_loop(
        _has_points_left, _evaluate_next_gradient, start, objective, optimiser.theta + offsets
    )
    gradients -= offsets  # the hyperprior's
    root = matmul(axes, _compute_inverse_root(matmul(gradients[:size] - gradients[size:], axes) / (2 * step)))
    # With few simulations, the differences for a poorly constrained parameter can have the wrong sign.
    return jnp.where(is_exact | jnp.isfinite(root).all(), root, axes)


@compute_covariance_root.def_jvp
@allow_promotion()
def _differentiate_covariance_root(primals: Any, tangents: Any) -> Any:
    """The covariance `Σ = (1 - H)^-1` changes by `Σ dH Σ`, half of it through each root."""
    root = compute_covariance_root(*primals)
    _, change = eqx.filter_jvp(
        lambda f, state: jax.jacfwd(_compute_gradient, 1)(f, state.theta), primals, tangents
    )
    return root, matmul(root, matmul(root.T, matmul(change, root))) / 2


def _has_points_left(
    _: EvidenceObjective, points: Float[Array, "point n"], state: tuple[Array, Array]
) -> Array:
    return state[0] < len(points)


def _evaluate_next_gradient(
    objective: EvidenceObjective, points: Float[Array, "point n"], state: tuple[Array, Array]
) -> tuple[Array, Array]:
    index, gradients = state
    return index + 1, gradients.at[index].set(
        evaluate_objective(objective, points[index], jnp.asarray(False)).gradient
    )


@jit
def _compute_inverse_root(matrix: Matrix) -> Matrix:
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix).T, jnp.eye(len(matrix)))


def _compute_gradient(objective: EvidenceObjective, theta: Theta) -> Theta:
    """Without the faults, the compiler removes the solves behind the evidence's value, which are the most."""

    def compute_value(theta: Theta) -> Array:
        problem = objective.family.build_problem(theta)
        return compute_unchecked_evidence(problem, objective.settings, make_key(objective.seed), None)[0]

    return jax.grad(compute_value)(theta)


@jit
def _differentiate_gradient(objective: EvidenceObjective, tangent: EvidenceObjective, theta: Theta) -> Theta:
    _, change = eqx.filter_jvp(
        lambda objective: _compute_gradient(objective, theta), (objective,), (tangent,)
    )
    return jnp.zeros_like(theta) if change is None else change
