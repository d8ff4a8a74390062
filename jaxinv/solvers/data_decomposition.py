"""Split whitened data into signal and noise, `d = J x + α`, with both parts accurate.

The whitened data have the covariance `C = 1 + J J^T`, and `α = C^-1 d`. Computed as `d - J x`, it would lose
as many digits as the signal-to-noise ratio has, so it is refined together with `x` instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import infer_shapes, make_zeros, norm
from jaxinv.core.faults import Faults, has_fault, merge_faults
from jaxinv.linalg.refinement import Correction, SolveReport, refine_solution
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import RightHandSide
from jaxinv.solvers.inverse import Inverse

MAX_REFINEMENT_PASSES = 6  # each gains up to 3.5 digits, so together they cover float64


class DataDecomposition(NamedTuple):
    """`x` and `α`, the CG steps that they took, and the solver's faults."""

    latent: Float[Array, " latent"]
    residual: Float[Array, " data"]
    steps: Int[Array, ""]
    faults: Faults


def decompose_data(
    inverse: Inverse, data: Float[Array, " data"], tol: Array, is_energy_only: Array | bool = False
) -> DataDecomposition:
    """Refine until `|J^T α - x| <= tol` or, if `is_energy_only`, until `|x|² + |α|²` is accurate to 1%."""
    system = inverse.system

    def compute_relative_error(parts: DataDecomposition, residual: Array, solve_error: Array) -> Array:
        energy = 1 + jnp.sum(parts.latent**2) + jnp.sum(parts.residual**2)
        return jnp.where(is_energy_only, 10 * solve_error / jnp.sqrt(energy), norm(residual) / tol)

    def correct(state: tuple[DataDecomposition, Array], previous: SolveReport, is_first: Array) -> Correction:
        parts, residual = state
        last_error = jnp.where(is_first, initial_error, previous.error)
        step, report, *_ = inverse.solve(RightHandSide(residual), jnp.clip(0.5 / last_error, 3e-4, 0.03))
        faults = inverse.find_faults(report, relative=True)
        alpha = parts.residual - system.apply_jacobian(step)
        parts = DataDecomposition(parts.latent + step, alpha, parts.steps + report.steps, faults)
        residual, pass_count = system.apply_adjoint(alpha) - parts.latent, previous.steps + 1
        error = compute_relative_error(parts, residual, report.error)
        is_exhausted = (pass_count >= MAX_REFINEMENT_PASSES) | has_fault(faults)
        return Correction((parts, residual), error, error, 1.0, pass_count, is_exhausted)

    b = system.apply_adjoint(data)
    fault_shapes = infer_shapes(
        lambda: inverse.find_faults(inverse.solve(RightHandSide(b), 0.1).report, relative=True)
    )
    start = DataDecomposition(jnp.zeros_like(b), data, jnp.asarray(0), make_zeros(merge_faults(fault_shapes)))
    initial_error = compute_relative_error(start, b, norm(data))
    # The error is not in the norm that CG reduces, so a pass may raise it.
    return refine_solution(correct, (start, b), b.dtype, stall_ratio=jnp.inf)[0][0]


def simulate_innovations(
    system: LinearSystem, latent: Float[Array, " latent"], noise: Float[Array, " data"]
) -> list[Array]:
    """Return each sensor's innovation for these latents and this flat white noise."""
    signal, pairs = system.synthesise(latent), zip(system.terms, system.split_by_sensor(noise), strict=True)
    return [term.respond(signal) + term.noise.colour(white) for term, white in pairs]
