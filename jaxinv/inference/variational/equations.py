"""The equations of one step of MGVI (Knollmüller and Enßlin 2019) or geoVI (Frank, Leike and Enßlin 2021).

With the Fisher metric `A = 1 + J^T J` at the centre `m`, and fixed draws `z = xi + J^T n` of covariance `A`,
each sample is `m + r` for the residual that solves

    MGVI:   A r = z                geoVI:   r + J^T (t(m + r) - t(m)) = z

where `t` is the prediction in coordinates in which the noise is white. The centre then minimises the mean of
the joint energy over the samples. With no samples, that is Newton-CG for the posterior's mode.

Where `t` folds, geoVI's equation has no root for some draws. Those samples minimise
`|r - xi|² + |t(m + r) - t(m) - n|²` instead, which is the same for a linear model.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import PyTree, flatten, unflatten
from jaxinv.inference.variational.scoring import whiten_prediction
from jaxinv.inference.variational.state import VariationalState, draw_normals
from jaxinv.likelihoods.base import Sensors
from jaxinv.optimize.line_search import Equation
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.linear_system import LinearSystem

type Latent = Float[Array, " latent"]


class Linearisation(NamedTuple):
    """What stays fixed within one step."""

    family: ProblemFamily
    system: LinearSystem
    state: VariationalState

    @classmethod
    def build(cls, family: ProblemFamily, state: VariationalState) -> "Linearisation":
        """Linearise `family` at the centre of `state`."""
        problem = family.build_prepared_problem(state.theta, state.centre)
        return cls(family, LinearSystem.from_problem(problem), state)

    @property
    def likelihood(self) -> Sensors:
        """At the centre of the hyperparameters."""
        return self.family.build_problem(self.state.theta).likelihood


def build_centre_equation(fixed: Linearisation, residuals: Float[Array, "row latent"]) -> Equation:
    """Return the negative gradient of the samples' mean energy. The first rows of `residuals` are theirs."""
    likelihood, sample_count = fixed.likelihood, len(fixed.state.residuals)
    term_count = jnp.where(fixed.state.is_warming_up, 1, max(sample_count, 1))

    def compute_energy(x: Latent) -> Array:
        return likelihood.energy(fixed.system.compute_signal(x)) + jnp.sum(x**2) / 2

    def evaluate(x: Latent) -> tuple[Latent, Array]:
        def add_sample(index: Array, total: tuple[Latent, Array]) -> tuple[Latent, Array]:
            value, gradient = jax.value_and_grad(compute_energy)(x + residuals[index] if sample_count else x)
            return total[0] - gradient / term_count, total[1] + value / term_count

        return jax.lax.fori_loop(0, term_count, add_sample, (jnp.zeros_like(x), jnp.zeros(())))

    return evaluate


def build_linear_equation(system: LinearSystem, b: Latent) -> Equation:
    """Return the residual of `A x = b`, for an MGVI sample or a hyperparameter's compensation."""
    return lambda x: (b - system.apply_precision(x), jnp.zeros(()))


def build_geometric_equation(
    fixed: Linearisation,
    index: Array,
    normals: tuple[Latent, Array],
    has_no_root: Bool[Array, ""],
    select: Callable[..., Latent] = jax.lax.cond,
) -> Equation:
    """Return the residual of geoVI's equation for sample `index`. `select` acts like `lax.cond`."""
    (latent, noise), compute_change = normals, build_change_function(fixed, index)

    def evaluate(r: Latent) -> tuple[Latent, Array]:
        change, pull_back = jax.vjp(compute_change, r)
        misfit = noise - change
        gradient = select(
            has_no_root, lambda: pull_back(misfit)[0], lambda: fixed.system.apply_adjoint(misfit)
        )
        return latent - r + gradient, has_no_root * (jnp.sum((r - latent) ** 2) + jnp.sum(misfit**2)) / 2

    return evaluate


def build_change_function(fixed: Linearisation, index: Array) -> Callable[[Latent], Float[Array, " data"]]:
    """Return `r -> t(m + r) - t(m)`, where the first term has the hyperparameters of sample `index`."""
    (family, system, state), likelihood = fixed, fixed.likelihood
    has_parameters = family.parameter_count > 0
    problem = family.build_prepared_problem(
        state.theta + state.theta_residuals[index] if has_parameters else state.theta
    )
    core, outer = problem.prior.split_maps()
    core = core.prepare() if has_parameters else system.core

    def compute_change(r: Latent) -> Array:
        signal = outer(core(unflatten(core.domain, state.centre + r)))
        return compute_stabilised_change(likelihood, system, problem.likelihood.predict(signal))

    return compute_change


def evaluate_sample_equations(fixed: Linearisation, is_geometric: bool) -> Float[Array, "sample latent"]:
    """Return the residual of each sample's equation at `fixed.state`."""
    _, system, state = fixed

    def evaluate(sample: tuple[Array, Latent, Array]) -> Latent:
        index, r, has_no_root = sample
        latent, noise = draw_normals(system, state.seed, index)
        if is_geometric:
            return build_geometric_equation(fixed, index, (latent, noise), has_no_root, _evaluate_both)(r)[0]
        return latent - r + system.apply_adjoint(noise - system.apply_jacobian(r))

    if not len(state.residuals):
        return state.residuals
    return jax.lax.map(evaluate, (jnp.arange(len(state.residuals)), state.residuals, state.has_no_root))


def _evaluate_both(condition: Array, if_true: Callable[[], Latent], if_false: Callable[[], Latent]) -> Latent:
    """JAX cannot transpose the derivative of a `lax.cond` that `vmap` has batched after it."""
    return jnp.where(condition, if_true(), if_false())


def compute_stabilised_change(
    likelihood: Sensors, system: LinearSystem, predictions: PyTree
) -> Float[Array, " data"]:
    """Return `t(m + r) - t(m)`, from the `predictions` at `m + r`."""
    parts = []
    for sensor, term, y in zip(likelihood.parts, system.terms, predictions, strict=True):
        new, old = (sensor.likelihood.stabilise_variance(x) for x in (y, term.prediction))
        parts.append(
            whiten_prediction(term, y - term.prediction) if new is None or old is None else new - old
        )
    return flatten(parts)
