"""Fisher scoring for hyperparameters, with the signal's latents integrated out.

The rows of `K`, the sensitivities, are the changes in the whitened misfit for each hyperparameter. The
latents compensate for each by moving by `-X`, where `A X = J^T K`. What remains gives the average information
of `problem.information`. A parameter of a covariance has twice that, since the signal's scatter is as
informative as its mean.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import flatten, make_zeros, matmul, norm
from jaxinv.inference.variational.state import VariationalState
from jaxinv.problem.family import ProblemFamily, Theta
from jaxinv.problem.information import build_information_factor
from jaxinv.problem.linear_system import LinearSystem, SensorTerm


def whiten_prediction(term: SensorTerm, y: Array) -> Array:
    """Return the measured part of the prediction `y`, in units of the term's noise."""
    return term.noise.whiten_measured(y.astype(term.innovation.dtype))


def whiten_predictions(system: LinearSystem, predictions: tuple[Array, ...]) -> Float[Array, " data"]:
    """Return `whiten_prediction` of every sensor, as flat whitened data."""
    return flatten([whiten_prediction(term, y) for term, y in zip(system.terms, predictions, strict=True)])


def predict_whitened(
    family: ProblemFamily, system: LinearSystem, theta: Theta, x: Array
) -> Float[Array, " data"]:
    """Return the prediction at any point, in units of the system's noise."""
    predictions = family.build_problem(theta).likelihood.predict(family.compute_signal(theta, x))
    return whiten_predictions(system, predictions)


def compute_sensitivities(
    family: ProblemFamily, system: LinearSystem, theta: Theta, x: Array
) -> Float[Array, "parameter data"]:
    """Return `K` at this point."""
    predictions = family.build_problem(theta).likelihood.predict(system.compute_signal(x))

    def compute_misfit(theta: Theta) -> Array:
        pairs = zip(family.build_problem(theta).likelihood.parts, predictions, strict=True)
        parts = (sensor.likelihood.approximate_gaussian(y) for sensor, y in pairs)
        return predict_whitened(family, system, theta, x) - flatten([noise.whiten(y) for noise, y in parts])

    return jax.jacfwd(compute_misfit)(theta).T


def compute_information_root(
    family: ProblemFamily,
    system: LinearSystem,
    theta: Theta,
    sensitivities: Float[Array, "parameter data"],
    compensations: Float[Array, "parameter latent"],
) -> Float[Array, "parameter parameter"]:
    """Return the triangular `R` for which `R^T R` is the posterior precision of `theta`."""
    mean_change = jax.jacfwd(
        lambda theta: predict_whitened(family, system, theta, make_zeros(system.latent))
    )(theta)
    is_in_covariance = ~jnp.any(jnp.abs(mean_change) > 0, axis=0)
    factor = build_information_factor(
        compensations, sensitivities - jax.lax.map(system.apply_jacobian, compensations)
    )
    with_hyperprior = jnp.hstack([jnp.sqrt(1.0 + is_in_covariance)[:, None] * factor, jnp.eye(len(factor))])
    return jnp.linalg.qr(with_hyperprior.T, mode="r")


def compute_state_root(
    family: ProblemFamily, system: LinearSystem, state: VariationalState
) -> Float[Array, "parameter parameter"]:
    """Return `compute_information_root` at `state`. It is stationary in the compensations."""
    sensitivities = compute_sensitivities(family, system, state.theta, state.centre)
    return compute_information_root(family, system, state.theta, sensitivities, state.compensations)


def compute_scoring_step(
    root: Float[Array, "parameter parameter"],
    compensations: Float[Array, "parameter latent"],
    descent: Float[Array, " parameter+latent"],
    x: Float[Array, " latent"],
    previous_step: Theta,
) -> tuple[Float[Array, " parameter+latent"], Float[Array, ""], Bool[Array, ""]]:
    """Return the step for the negative gradient `descent`, its undamped size in σ, and if it was cut."""
    reduced = descent[: len(root)] - matmul(compensations, descent[len(root) :])
    size = norm(jax.scipy.linalg.solve_triangular(root, reduced, trans="T"))
    # Far from the optimum, this damping limits each component to about a prior σ, independently of the
    # others.
    damped_root = jnp.linalg.qr(jnp.vstack([root, jnp.diag(jnp.sqrt(jnp.abs(reduced) / 2))]), mode="r")
    theta_step = jax.scipy.linalg.cho_solve((damped_root, False), reduced)
    latent_step = -matmul(theta_step, compensations)
    # The compensation is a tangent, which holds only while the latents change by less than their own size.
    length = jnp.minimum(1 / jnp.abs(theta_step).max(), (1 + 0.7 * norm(x)) / norm(latent_step))
    current, previous = matmul(root, theta_step), matmul(root, previous_step)
    has_overshot = matmul(current, previous) < -0.5 * matmul(previous, previous)
    length = jnp.minimum(length, jnp.where(has_overshot, 0.5 * norm(previous) / norm(current), 1))
    return length * jnp.concatenate([theta_step, latent_step]), size, length < 1
