"""The gradient and the curvature of the log evidence in the hyperparameters, which need no log-determinant.

For data with mean `μ` and covariance `C = G G^T`, and `α = C^-1 (d - μ)`:

    d log p(d) = α·dμ + α·dC α / 2 - tr(C^-1 dC) / 2

Unless the solver is exact, the trace is the mean of `α·dC α` over data simulated from the model. With `n`
simulations this moves the optimum by at most `1 / √n` of each parameter's own error bar, however ill
conditioned `C` is. The curvature is the average information, with `u = dμ + dC α / √2`.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxinv.core.arrays import PyTree, infer_shapes, matmul
from jaxinv.core.compilation import jit
from jaxinv.core.faults import merge_faults
from jaxinv.core.memory import check_memory
from jaxinv.core.random import Seed
from jaxinv.inference.evidence.sparse_likelihood import evaluate_sparse_likelihood
from jaxinv.linalg.neighbours import Groups
from jaxinv.optimize.trust_region import QuadraticModel
from jaxinv.problem.checks import check_solution
from jaxinv.problem.family import ProblemFamily, Theta
from jaxinv.problem.information import build_information_factor
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import MANY_SOLVES
from jaxinv.solvers.data_decomposition import (
    DataDecomposition,
    decompose_data,
    simulate_innovations,
)
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Settings
from jaxinv.spaces.embedding_faults import drop_embedding_faults
from jaxinv.tracing.adjoints import build_adjoint

# The most data in all simulations of one step, which bounds the default's cost on large problems.
MAX_SIMULATED_DATA = 2**18
# The least distance that a float32 gradient is asked to resolve, in the parameters' σ.
FLOAT32_RESOLUTION = 0.03


class EvidenceObjective(eqx.Module):
    """`log p(d | θ)`, with the options and the random numbers that make it deterministic."""

    family: ProblemFamily
    settings: Settings
    seed: Seed
    probe_count: int | None = eqx.field(static=True)
    groups: Groups | None = None
    """Of data whose covariance is known entry by entry: see `sparse_likelihood`."""


@jit
def evaluate_objective(
    objective: EvidenceObjective, theta: Theta, needs_curvature: Bool[Array, ""]
) -> QuadraticModel:
    """Return the log evidence about `theta`, with no derivatives.

    The curvature costs a solve per parameter.
    """
    objective, theta = jax.lax.stop_gradient((objective, theta))
    family, settings, seed = objective.family, objective.settings, objective.seed
    least_resolution = jnp.maximum(settings.tol, FLOAT32_RESOLUTION * (theta.dtype == jnp.float32))
    if objective.groups is not None:
        return evaluate_sparse_likelihood(family, objective.groups, theta, needs_curvature, least_resolution)
    arrays, push_forward, static = jax.linearize(
        lambda theta: eqx.partition(
            LinearSystem.from_problem(family.build_problem(theta)), eqx.is_inexact_array
        ),
        theta,
        has_aux=True,
    )
    system = eqx.combine(arrays, static)
    inverse = invert_system(system, settings, MANY_SOLVES)
    is_exact, compute_logdet = inverse.solver.find_exact_logdet()
    default_count = max(2, min(64, MAX_SIMULATED_DATA // system.data_size))
    probe_count = 1 if is_exact is True else objective.probe_count or default_count
    check_memory(f"n_probes={probe_count}", probe_count * system.data_size, "Use fewer probes.")
    scatter = jnp.where(is_exact, 0, 0.3 * math.sqrt(theta.size / probe_count))
    resolution = jnp.maximum(least_resolution, scatter)

    # These hold the whitening fixed, so that the noise is one more part of `G`.
    def compute_mean(arrays: PyTree) -> Array:
        return -system.whiten_data([term.innovation for term in eqx.combine(arrays, static).terms])

    def build_root(arrays: PyTree) -> Callable[[PyTree], Array]:
        return lambda white: system.whiten_data(simulate_innovations(eqx.combine(arrays, static), *white))

    def apply_root_transpose(arrays: PyTree, alpha: Array) -> PyTree:
        return build_adjoint(build_root(arrays), infer_shapes(lambda: system.draw_white_signs(seed, 0)))(
            alpha
        )

    def compute_sensitivity(index: Array, alphas: Array) -> Array:
        # The data's information alone overshoots a variance that is too large, and a simulation's one that
        # is too small. With half of each, a Newton step changes a variance by at most e².
        alpha = (alphas[0] + alphas[1]) / 2
        tangent = push_forward(jax.nn.one_hot(index, theta.size, dtype=theta.dtype))
        return jax.jvp(
            lambda a: compute_mean(a) + build_root(a)(apply_root_transpose(a, alpha)), (arrays,), (tangent,)
        )[1]

    def solve_row(index: Array, rows: DataDecomposition) -> DataDecomposition:
        """Row 0 is for the data, the next for the simulations, and the last for the parameters."""
        sources = (
            lambda: system.whitened_data,
            lambda: build_root(arrays)(system.draw_white_signs(seed, index)),
            lambda: compute_sensitivity(index - 1 - probe_count, rows.residual),
        )
        data = jax.lax.switch(jnp.sign(index) + (index > probe_count), sources)
        row = decompose_data(inverse, data, jnp.minimum(resolution, 1), is_energy_only=index > probe_count)
        return jax.tree.map(lambda stacked, new: stacked.at[index].set(new), rows, row)

    # One loop for all the solves, so that the solver is compiled once.
    row_shapes = infer_shapes(lambda: decompose_data(inverse, system.whitened_data, resolution))
    used_count = 1 + jnp.where(is_exact, 1, probe_count)
    rows = jax.lax.fori_loop(
        0,
        used_count + needs_curvature * theta.size,
        lambda j, rows: solve_row(j + (j >= used_count) * (1 + probe_count - used_count), rows),
        jax.tree.map(lambda x: jnp.zeros((1 + probe_count + theta.size, *x.shape), x.dtype), row_shapes),
    )

    def compute_surrogate(arrays: PyTree) -> tuple[Array, Array]:
        """Return a function with the evidence's gradient, and `log det C` where that is exact."""
        alphas = rows.residual[: 1 if is_exact is True else 1 + probe_count]
        squares = jax.lax.map(
            lambda alpha: sum(jnp.sum(x**2) for x in apply_root_transpose(arrays, alpha)), alphas
        )
        varied = eqx.combine(arrays, static)
        logdet = (
            jnp.zeros(()) if is_exact is False else _compute_noise_logdet(varied) + compute_logdet(varied)
        )
        trace = jnp.where(is_exact, logdet, squares[1:].sum() / probe_count)
        return jnp.sum(alphas[0] * compute_mean(arrays)) + (squares[0] - trace) / 2, logdet

    cotangent, logdet = jax.grad(compute_surrogate, has_aux=True)(arrays)
    energy = jnp.sum(rows.latent[0] ** 2) + jnp.sum(rows.residual[0] ** 2)
    factor = build_information_factor(rows.latent[1 + probe_count :], rows.residual[1 + probe_count :])
    failures = jax.tree.map(jnp.any, rows.faults)
    faults = check_solution(
        family.build_problem(theta), system, rows.latent[0], failures, always_diagnose=True
    )
    has_value = is_exact & jnp.array([term.noise.has_exact_determinant for term in system.terms]).all()
    assert family.hyperprior is not None
    return QuadraticModel(
        jnp.where(has_value, -(energy + logdet) / 2, jnp.nan),
        jax.linear_transpose(push_forward, theta)(cotangent)[0],
        matmul(factor, factor.T),
        resolution,
        rows.steps.sum(),
        merge_faults(family.hyperprior.faults(), drop_embedding_faults(faults)),
    )


def _compute_noise_logdet(system: LinearSystem) -> Array:
    return jnp.asarray(
        sum((1 + jnp.iscomplexobj(t.innovation)) * t.noise.compute_logdet() for t in system.terms)
    )
