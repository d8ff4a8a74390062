"""A stochastic estimate of `log det A` from preconditioned solves.

Multigrid has no known determinant, so the estimate integrates over the data's weight `t`:

    log det(1 + J^T J) = ∫₀¹ tr[J (1 + t J^T J)^-1 J^T] dt

Each trace is taken with coloured `Probes` on the data. The reported error combines their variance with the
bias of the solves and of the quadrature.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import make_zeros, matmul, norm
from jaxinv.core.compilation import allow_promotion
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.linalg.colouring import compute_variance_moments, estimate_trace_error
from jaxinv.linalg.refinement import SolveReport
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import LogdetEstimate, PosteriorSolver
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.probes import Probes
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.batching import map_solves

BASE_SPAN = 15  # of log(1 + λ); a longer interval gets more nodes in proportion
# Twice the resulting estimate covered 97% of random spectra with 1 to 3 clusters.
QUADRATURE_ERROR_FACTOR = 0.3
MAX_NODE_COUNT = 24  # covers a span of 30, so eigenvalues up to 1e13
MAX_DERIVATIVE_PROBES = 62

FACTOR_NOT_FINITE = Fault(
    Status.insufficient_precision,
    'The covariance of the data has no finite log-determinant. Enable float64, or use method="auto".',
)


def estimate_logdet(inverse: Inverse, key: Array, probe_count: int | None) -> LogdetEstimate:
    """Estimate `log det A` with solvers like that of `inverse`. The derivative is unbiased."""
    system, settings = jax.lax.stop_gradient((inverse.system, inverse.settings))
    probe_count = _select_probe_count(system, probe_count)
    estimate = _integrate_traces(system, settings, key, probe_count, type(inverse.solver))
    return _attach_derivative(inverse, key, probe_count, estimate)


def make_factor_logdet(
    inverse: Inverse, key: Array, probe_count: int | None, value: Array, error: Array
) -> LogdetEstimate:
    """Return a factor's `value` and `error` of `log det A`, with an unbiased derivative."""
    estimate = LogdetEstimate(value, error, merge_faults({FACTOR_NOT_FINITE: ~jnp.isfinite(value)}))
    return _attach_derivative(inverse, key, _select_probe_count(inverse.system, probe_count), estimate)


def _select_probe_count(system: LinearSystem, probe_count: int | None) -> int:
    """The default is more on small problems, where probes are cheap and one nat matters."""
    return probe_count or int(np.clip(254 * (4096 / system.data_size) ** 2.5, 4, 254))


def _solve_probe(inverse: Inverse, probe: Array, rtol: float) -> tuple[Array, SolveReport]:
    """Return `A^-1 J^T probe`, and how the solve ended."""
    system = inverse.system
    return inverse.solve(inverse.solver.make_rhs(system, jnp.zeros(system.latent.shape), probe), rtol)[:2]


def _integrate_traces(
    system: LinearSystem,
    settings: Settings,
    key: Array,
    probe_count: int,
    solver_class: type[PosteriorSolver],
) -> LogdetEstimate:
    def apply_power_step(_: int, x: Array) -> Array:
        return system.apply_precision(x / norm(x))

    # Gauss-Legendre in log(1 + t λ), where λ is near the largest eigenvalue: there the integrand is smooth.
    max_eigenvalue = norm(
        jax.lax.fori_loop(0, 3, apply_power_step, jax.random.normal(key, system.latent.shape))
    )
    span, node_keys = jnp.log1p(max_eigenvalue), jax.random.split(key, MAX_NODE_COUNT)
    node_count = jnp.ceil((8 if probe_count < 64 else 12) * jnp.fmax(1, span / BASE_SPAN))
    node_count = jnp.minimum(node_count, MAX_NODE_COUNT).astype(int)
    nodes, weights, polynomials = (jnp.asarray(table)[node_count] for table in _tabulate_quadrature())
    t = jnp.expm1(span * (nodes + 1) / 2) / max_eigenvalue

    @jax.jit
    def estimate_trace(index: Array) -> tuple[Array, Faults]:
        scaled = system.scale_weights(t[index])
        inverse = Inverse(scaled, solver_class.build(scaled, settings).prepare(), settings)
        return _estimate_trace(inverse, node_keys[index], probe_count)

    def add_node(index: Array, state: tuple[Array, Faults]) -> tuple[Array, Faults]:
        row, faults = estimate_trace(index)
        return state[0].at[index].set(row), merge_faults(state[1], faults)

    start = jnp.zeros((MAX_NODE_COUNT, 4)), make_zeros(jax.eval_shape(estimate_trace, node_count)[1])
    table, faults = jax.lax.fori_loop(0, node_count, add_node, start)
    factors = weights * span / 2 * (1 + 1 / (t * max_eigenvalue))
    terms, biases, variances, squares = table.T * jnp.stack([factors, factors, factors**2, factors**4])

    # The integrand's poles are π from the real axis, so its Legendre coefficients decay at least this fast.
    decay = 1 / (2 * np.pi / span + jnp.hypot(1, 2 * np.pi / span))
    last, previous = jnp.abs(matmul(polynomials, terms))
    quadrature_error = QUADRATURE_ERROR_FACTOR * (last + decay * previous) * decay ** (node_count + 1)
    rounding = 10 * jnp.finfo(span.dtype).eps * terms.sum()
    probe_error = estimate_trace_error(variances.sum(), squares.sum())
    error = jnp.hypot(probe_error, biases.sum() + quadrature_error + rounding)
    return LogdetEstimate(terms.sum(), error, faults)


def _estimate_trace(inverse: Inverse, key: Array, probe_count: int) -> tuple[Array, Faults]:
    """Return `tr(J A^-1 J^T)`, a bound on the solves' bias, and the variance moments, in one array."""
    system, probes = inverse.system, Probes(inverse.system, key, probe_count // 2, 2)

    def evaluate_probe(index: Array) -> tuple[Array, SolveReport]:
        z = probes.make_data(system, index)
        x, report = _solve_probe(inverse, z, 0.03 / probe_count**0.5)
        return z * system.apply_jacobian(x), report

    def evaluate_colour(colour: Array) -> tuple[Array, Array, SolveReport]:
        entries, reports = jax.vmap(evaluate_probe)(2 * colour + jnp.arange(2))
        return entries.sum() / 2, compute_variance_moments(entries), reports

    traces, moments, reports = map_solves(
        evaluate_colour, jnp.arange(probe_count // 2), 2 * system.latent.size
    )
    summary = [traces.sum(), jnp.sum(reports.error**2) / 2, *moments.sum(0)]
    return jnp.stack(summary), inverse.find_faults(reports, True)


@functools.cache
def _tabulate_quadrature() -> tuple[np.ndarray, ...]:
    """For each node count `n`, padded: the nodes, the weights, and `(2k + 1) P_k` for `k = n - 1, n - 2`."""
    nodes, weights = np.zeros((2, MAX_NODE_COUNT + 1, MAX_NODE_COUNT))
    polynomials = np.zeros((MAX_NODE_COUNT + 1, 2, MAX_NODE_COUNT))
    for n in range(2, MAX_NODE_COUNT + 1):
        nodes[n, :n], weights[n, :n] = np.polynomial.legendre.leggauss(n)
        table = np.polynomial.legendre.legvander(nodes[n, :n], n - 1) * (2 * np.arange(n) + 1)
        polynomials[n, :, :n] = table.T[::-1][:2]
    return nodes, weights, polynomials


@eqx.filter_custom_jvp
def _attach_derivative(
    inverse: Inverse, key: Array, probe_count: int, estimate: LogdetEstimate
) -> LogdetEstimate:
    """Return `estimate`, with entries for the faults of the derivative's solves."""
    return estimate._replace(faults=merge_faults(estimate.faults, inverse.make_clear_faults()))


@_attach_derivative.def_jvp
@allow_promotion()
def _differentiate_logdet(primals: Any, tangents: Any) -> Any:
    """`d log det A = 2 tr(A^-1 J^T dJ)`."""
    (inverse, key, probe_count, _), estimate = primals, _attach_derivative(*primals)
    system, colour_count = inverse.system, min(probe_count, MAX_DERIVATIVE_PROBES) // 2
    probes = Probes(system, key, colour_count, 2)

    def solve_probe(index: Array) -> tuple[Array, Array, SolveReport]:
        z = probes.make_data(system, index)
        return z, *_solve_probe(inverse, z, 1e-3)

    z, x, reports = map_solves(solve_probe, jnp.arange(2 * colour_count), system.latent.size)
    _, change = eqx.filter_jvp(
        lambda s: jnp.sum(z * jax.vmap(s.apply_jacobian)(x)), (system,), (tangents[0].system,)
    )
    estimate = estimate._replace(faults=merge_faults(estimate.faults, inverse.find_faults(reports, True)))
    return estimate, jax.tree.map(lambda _: None, estimate)._replace(value=change)
