"""One outer step of variational inference: renew the metric, solve, update the hyperparameters, accelerate.

The hyperparameters get their residuals only once the centre has converged. Before that, those would add noise
to their gradient in proportion to the signal-to-noise ratio.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul, norm
from jaxinv.inference.variational.equations import Linearisation, compute_stabilised_change
from jaxinv.inference.variational.inner_solves import solve_subproblems
from jaxinv.inference.variational.parameter_posterior import draw_theta_residuals
from jaxinv.inference.variational.scoring import (
    compute_information_root,
    compute_scoring_step,
    predict_whitened,
)
from jaxinv.inference.variational.state import VariationalState, draw_normals
from jaxinv.problem.family import ProblemFamily
from jaxinv.solvers.selection import invert_for_newton
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import linearise


def take_step(
    family: ProblemFamily, settings: Settings, is_geometric: bool, state: VariationalState
) -> VariationalState:
    """Return the next state of geoVI if `is_geometric`, and otherwise of MGVI."""
    fixed, count = Linearisation.build(family, state), family.parameter_count
    system = fixed.system
    inner = solve_subproblems(fixed, invert_for_newton(system, settings), is_geometric)
    old, new = (jnp.concatenate([state.theta, x]) for x in (state.centre, inner.centre))
    is_regular, root, error = ~state.is_warming_up & ~state.is_centre_fixed, jnp.zeros((0, 0)), inner.error
    if count:
        root = compute_information_root(family, system, state.theta, inner.sensitivities, inner.compensations)
        descent, previous = (
            -compute_mean_gradient(fixed, inner.centre, inner.residuals, is_geometric),
            state.history.steps[0, :count],
        )
        step, size, is_truncated = compute_scoring_step(
            root, inner.compensations, descent, inner.centre, previous
        )
        new += jnp.where(is_regular, step, 0)
        error = jnp.maximum(error, jnp.where(is_regular, size, 0))
        is_regular &= ~is_truncated

    extrapolation, history = state.history.extrapolate(new, new - old)
    is_regular &= jnp.isfinite(family.compute_energy(*jnp.split(new + extrapolation, [count])))
    extrapolation, history = (
        jnp.where(is_regular, extrapolation, 0),
        history._replace(length=is_regular * history.length),
    )
    shift = (
        inner.centre
        - state.centre
        + extrapolation[count:]
        + matmul(extrapolation[:count], inner.compensations)
    )
    distance = norm(
        jnp.concatenate([shift, system.apply_jacobian(shift), matmul(root, extrapolation[:count])])
    )
    error = jnp.maximum(error, distance) + jnp.where(state.is_warming_up, jnp.inf, 0)

    theta_residuals = state.theta_residuals
    if count:
        is_newly_converged = ~state.is_centre_fixed & (error <= settings.tol)
        theta_residuals = jax.lax.cond(
            is_newly_converged, lambda: draw_theta_residuals(*fixed, root)[0], lambda: state.theta_residuals
        )
        error = jnp.where(is_newly_converged, jnp.inf, error)
    theta, centre = jnp.split(new + extrapolation, [count])
    return state._replace(
        centre=centre,
        residuals=inner.residuals,
        has_no_root=inner.has_no_root,
        theta=theta,
        theta_residuals=theta_residuals,
        compensations=inner.compensations,
        history=history,
        steps=state.steps + 1,
        error=error,
        route_code=inner.route_code,
    )


def compute_mean_gradient(
    fixed: Linearisation, centre: Array, residuals: Float[Array, "sample latent"], is_geometric: bool
) -> Array:
    """Return the energy's gradient in `(theta, centre)`, averaged over the samples."""
    (family, system, state), likelihood = fixed, fixed.likelihood
    if not family.parameter_count:
        points = centre + residuals if len(residuals) else centre[None]
        return jax.lax.map(lambda x: jax.grad(family.compute_energy, 1)(state.theta, x), points).mean(0)

    def compute_gradient(sample: tuple[Array, Array]) -> Array:
        (latent, noise), r = draw_normals(system, state.seed, sample[0]), sample[1]
        predictions = likelihood.predict(system.compute_signal(state.centre + r))
        change = (
            compute_stabilised_change(likelihood, system, predictions)
            if is_geometric
            else system.apply_jacobian(r)
        )

        def compute_energy(theta: Array, x: Array) -> Array:
            # Both products estimate the trace of `A^-1 J^T J(theta)`. The one that is subtracted is part of
            # the energy and has a large variance near gaps. The other is a score of simulated data, and does
            # not.
            jacobian = linearise(lambda x: predict_whitened(family, system, theta, x), state.centre)[1]
            control_variate = (change - noise) * jacobian(latent - r) - change * jacobian(r)
            return family.compute_energy(theta, x + r) + control_variate.sum()

        return jnp.concatenate(jax.grad(compute_energy, (0, 1))(state.theta, centre))

    return jax.lax.map(compute_gradient, (jnp.arange(len(residuals)), residuals)).mean(0)
