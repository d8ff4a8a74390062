"""The posterior covariance, applied to a vector or projected on linear functions of the signal."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, compute_scale, flatten, safe_sqrt, unflatten
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain
from jaxinv.solvers.base import RightHandSide
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import build_adjoint, linearise
from jaxinv.tracing.batching import map_solves
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.nonlinearity import detect_nonlinearity

MAX_SUMMARY_VALUES = 20_000  # their covariance takes 3.2 GB in float64


class Summary(eqx.Module):
    """The Gaussian posterior of a linear function `F` of the signal.

    Attributes:
        mean: `F m`, with the shape of the function's result.
        std: The standard deviation of each value, with the same shape.
        cov: `F D F^H`, of shape `(size, size)`, over the flattened values.
    """

    mean: Array
    std: Array
    cov: Array


@jit
def apply_covariance(problem: Problem, settings: Settings, v: PyTree) -> tuple[PyTree, Faults]:
    """Return `B A^-1 B^H v`."""
    inverse = invert_system(LinearSystem.from_problem(problem), settings)
    to_signal = inverse.system.linearise_signal()
    v = jax.tree.map(
        lambda x, s: (1 + jnp.iscomplexobj(s)) * x.astype(s.dtype),
        v,
        to_signal(jnp.zeros(inverse.system.latent.shape)),
    )
    x, report, *_ = inverse.solve(
        RightHandSide(build_adjoint(to_signal, inverse.system.latent)(v)), settings.tol * 1e-3
    )
    return to_signal(x), inverse.find_faults(report, relative=True)


@jit
def compute_summary(
    problem: Problem, settings: Settings, function: Chain, mean: PyTree
) -> tuple[Summary, Faults]:
    """Return the summary with the covariance `F B A^-1 B^H F^H`, for the derivative `F` of `function`."""
    inverse = invert_system(LinearSystem.from_problem(problem), settings)
    to_signal, latent = inverse.system.linearise_signal(), inverse.system.latent
    value, derivative = linearise(lambda s: jnp.asarray(function(s)), mean)
    if value.size > MAX_SUMMARY_VALUES:
        raise ValueError(
            f"A summary takes a solve for each value, and at most {MAX_SUMMARY_VALUES}, not {value.size}. "
            "Use .std or samples."
        )

    def project(x: Array) -> Array:
        return flatten(derivative(to_signal(x)))

    def compute_column(j: Array) -> tuple[tuple[Array, Array], PyTree]:
        rhs = build_adjoint(project, latent)(jax.nn.one_hot(j, count))
        x, report, *_ = inverse.solve(RightHandSide(rhs / compute_scale(rhs)), settings.tol / 100)
        return (project(x), compute_scale(rhs)), report

    count = flatten(value).size
    (columns, units), reports = map_solves(compute_column, jnp.arange(count), latent.size)
    std, cov = safe_sqrt(jnp.diagonal(columns)) * jnp.sqrt(units), columns * units[:, None]
    cov = (cov + cov.T) / 2
    if jnp.iscomplexobj(value):
        (real, mixed), (_, imaginary) = cov.reshape(2, value.size, 2, value.size).transpose(0, 2, 1, 3)
        std, cov = jnp.hypot(*std.reshape(2, -1)) / 2**0.5, (real + imaginary + 1j * (mixed.T - mixed)) / 2

    def evaluate_shifted(x: Array) -> Array:
        return jnp.asarray(function(jax.tree.map(jnp.add, mean, to_signal(x))))

    weights = [1 / jnp.where(std > 0, std, compute_scale(std))]
    is_nonlinear = detect_nonlinearity(
        evaluate_shifted, lambda x: unflatten(value, project(x)), weights, latent
    )
    fault = Fault(
        Status.nonlinear_model,
        "summary takes a linear function of the signal. Apply any other to posterior.samples.",
    )
    return Summary(value, std.reshape(value.shape), cov), merge_faults(
        function.faults(),
        find_function_faults(function, mean),
        {fault: is_nonlinear},
        inverse.find_faults(reports, True),
    )
