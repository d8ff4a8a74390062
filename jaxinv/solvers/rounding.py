"""Whether float32 can hold a posterior mean to 0.1 σ. A solver's own error estimate cannot tell.

That estimate covers the latents. The data are rounded before the solve, and the signal after it.
"""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, compute_scale, count_reals, flatten, norm, unflatten
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.core.status import Status
from jaxinv.linalg.cg import bound_quadratic_form
from jaxinv.problem.linear_system import LinearSystem, SensorTerm
from jaxinv.problem.problem import Problem
from jaxinv.solvers.inverse import Inverse
from jaxinv.tracing.adjoints import build_adjoint, linearise

TOLERANCE = 0.1  # in posterior σ
# The largest error of a synthesised field, in eps times its largest value: 1.6 to 3.7 was measured on grids
# of 4,096 to 65,536 pixels.
SYNTHESIS_ERROR = 3
MAX_BOUND_STEPS = 500  # of CG, for a lower bound on one entry's σ

BEYOND_FLOAT32 = Fault(
    Status.insufficient_precision,
    "float32 cannot resolve this posterior: rounding errors exceed 0.1 of its error bars. Enable float64 "
    'with jax.config.update("jax_enable_x64", True), subtract a common offset from the data '
    "and the prior's mean, or raise the noise level.",
)


def find_data_rounding_faults(system: LinearSystem) -> Faults:
    """Whether the spacing of float32 numbers near some datum is a noticeable share of its noise."""
    if system.latent.dtype != jnp.float32:
        return {}
    spacings = [
        jnp.spacing(get_data_magnitude(t)) * t.noise.inverse_std for t in jax.lax.stop_gradient(system.terms)
    ]
    return {BEYOND_FLOAT32: jnp.stack([jnp.any(x > TOLERANCE) for x in spacings]).any()}


def get_data_magnitude(term: SensorTerm) -> Array:
    """Return the absolute value of each datum, or zero where it is not measured."""
    return jnp.where(term.noise.measured, jnp.abs(term.prediction + term.innovation), 0)


def find_rounding_faults(
    problem: Problem, inverse: Inverse, latent: Array, mean: PyTree, is_screening: bool = False
) -> Faults:
    """Whether rounding moves the `mean`, which is the signal of `latent`, by more than `TOLERANCE`.

    If `is_screening`, only a cheap test is compiled, which also reports some means that are accurate.
    """
    if latent.dtype != jnp.float32:
        return {}
    problem, inverse, latent, mean = jax.lax.stop_gradient((problem, inverse, latent, mean))
    system, eps = inverse.system, jnp.finfo(latent.dtype).eps
    changes = jax.tree.map(
        lambda m, centre: jnp.abs(m - centre), mean, system.outer(system.core.compute_centre())
    )

    def bound_error(m: Array, change: Array) -> Array:
        # Half a spacing each for the rounded inputs and the result. A transform spreads its errors evenly.
        return jnp.spacing(jnp.abs(m)) + SYNTHESIS_ERROR * eps * (
            change.max() if system.components else change
        )

    # An entry's relative σ is rarely below one over the size of the whitened data or of the whitened signal.
    sizes = [norm(get_data_magnitude(t) * t.noise.inverse_std) for t in system.terms]
    pairs = zip(jax.tree.leaves(mean), jax.tree.leaves(changes), strict=True)
    sizes += [
        jnp.abs(m).max() * (1 + norm(latent)) / (change.max() + eps * compute_scale(m)) for m, change in pairs
    ]
    errors = jax.tree.map(bound_error, mean, changes)
    is_suspect = (1 + SYNTHESIS_ERROR) * eps * jnp.stack(sizes).max() > TOLERANCE
    if not system.outer.steps:
        is_suspect &= flatten(errors).max() > TOLERANCE * inverse.solver.bound_std(system)
    is_unresolved = is_screening or jax.lax.cond(
        eqxi.unvmap_any(is_suspect), lambda: _exceeds_std(problem, inverse, mean, errors), lambda: False
    )
    return {BEYOND_FLOAT32: find_data_rounding_faults(system)[BEYOND_FLOAT32] | (is_suspect & is_unresolved)}


def _exceeds_std(problem: Problem, inverse: Inverse, mean: PyTree, errors: PyTree) -> Array:
    """Compare the error with a lower bound on σ, where their ratio looks largest in each leaf."""
    system = inverse.system
    to_signal, (_, respond) = system.linearise_signal(), linearise(problem.likelihood.predict, mean)

    def whiten(signal: PyTree) -> Array:
        pairs = zip(system.terms, respond(signal), strict=True)
        return flatten([jnp.where(t.noise.measured, y, 0) * t.noise.inverse_std for t, y in pairs])

    # One probe each for the data's precision and the prior's spread, which is exact where they are diagonal.
    signs = draw_signs(FIXED_SEED, 0, jax.eval_shape(whiten, mean).shape, float)
    weights = jnp.abs(flatten(build_adjoint(whiten, mean)(signs)))
    spreads = jnp.abs(flatten(to_signal(draw_signs(FIXED_SEED, 1, system.latent.shape, float))))
    errors = flatten(jax.tree.map(lambda e, m: e * (1 + 1j) if jnp.iscomplexobj(m) else e, errors, mean))
    ratios = unflatten(mean, jnp.where(spreads > 0, errors * jnp.hypot(weights, 1 / spreads), 0))
    starts = jnp.cumsum(jnp.array([0, *map(count_reals, jax.tree.leaves(ratios))]))[:-1]
    indices = starts + jnp.stack([flatten(x).argmax() for x in jax.tree.leaves(ratios)])

    def exceeds_at(index: Array) -> Array:
        impulse = jax.nn.one_hot(index, errors.size) * (TOLERANCE / errors[index])
        row = build_adjoint(lambda x: flatten(to_signal(x)), system.latent)(impulse)
        variance = bound_quadratic_form(
            system.apply_precision, row, inverse.solver.apply_cheap_inverse, 1, MAX_BOUND_STEPS
        )
        return (variance < 1) & (spreads[index] > 0)

    return jax.lax.map(exceeds_at, indices).any()
