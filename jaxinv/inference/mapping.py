"""Apply a user's function to a posterior's mean and samples, for `Posterior.map`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.arrays import PyTree, as_array
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain
from jaxinv.tracing.adjoints import linearise
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.nonlinearity import detect_nonlinearity

NEEDS_SAMPLES = Fault(
    Status.nonlinear_model,
    "map got a function that is not linear, which needs samples. Pass key= and n_samples= to the estimator.",
)


@jit
def is_map_nonlinear(problem: Problem, mean: PyTree, response: Chain) -> tuple[Array, Faults]:
    """Return whether `response` differs from its linearisation at the mean, over the range of the prior."""
    system = LinearSystem.from_problem(problem)
    to_signal, (value, derivative) = system.linearise_signal(), linearise(response, mean)

    def evaluate(x: Array) -> PyTree:
        return response(jax.tree.map(jnp.add, mean, to_signal(x)))

    weights = [None] * len(jax.tree.leaves(value))
    return detect_nonlinearity(
        evaluate, lambda x: derivative(to_signal(x)), weights, system.latent
    ), merge_faults()


@jit(static_argnums=4)
def map_values(
    problem: Problem, mean: PyTree, samples: PyTree, response: Chain, is_affine: bool
) -> tuple[tuple[PyTree, PyTree], Faults]:
    """Return the mean and the samples of `response(s)`."""
    samples = jax.vmap(lambda s: jax.tree.map(as_array, response(s)))(samples)
    faults = merge_faults(response.faults(), find_function_faults(response, mean))
    if not is_affine:
        return (jax.tree.map(lambda x: x.mean(0), samples), samples), faults
    if not len(jax.tree.leaves(samples)[0]):  # otherwise `Posterior.map` has tested it
        faults = merge_faults(faults, {NEEDS_SAMPLES: is_map_nonlinear(problem, mean, response)[0]})
    return (jax.tree.map(as_array, response(mean)), samples), faults
