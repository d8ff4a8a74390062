"""Chi-squared tests of the residuals of the posterior mean."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxinv.core.arrays import PyTree, count_reals, flatten
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, compute_checked
from jaxinv.core.memory import check_memory
from jaxinv.diagnostics.chi_squared import Residuals, compare_with_moments
from jaxinv.diagnostics.sample_residuals import compute_sample_residuals
from jaxinv.diagnostics.subject import Subject, check_diagnostic
from jaxinv.inference.posterior import Posterior
from jaxinv.inference.variational.optimize_kl import optimize_kl
from jaxinv.inference.variational.sample_posterior import SamplePosterior
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import ModelLike
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.data_decomposition import decompose_data
from jaxinv.solvers.probes import Probes
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Method, Settings
from jaxinv.tracing.batching import map_solves


def residuals(
    prior: ModelLike | Posterior,
    likelihood: Likelihood | None = None,
    *,
    key: PRNGKeyArray | None = None,
    n_probes: int = 16,
    tol: float | None = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> Residuals:
    """Compute the whitened residuals and χ² of each sensor, and of the prior.

    The posterior mean fits part of the noise, so in a linear Gaussian model the residuals have the covariance
    `B = (1 + J J^T)^-1`. A sensor's χ² has the mean `tr B` and the variance `2 tr B²` over its own block,
    and is compared with the gamma distribution of those moments. A complex datum counts twice.

    Any other model is tested by the samples of `optimize_kl`: those of the given result, or `2 n_probes` new
    ones. Its residuals are the normal quantiles of the data, and its p-values are conservative.

    Args:
        prior: A `Model`, a dict of them, or a posterior, which holds its own model and data.
        likelihood: Any likelihood, unless `prior` is a posterior.
        key: A JAX random key for the estimates; a fixed one by default.
        n_probes: The number of solves for each sensor; 16 by default. The error of `dof` is typically
            below `1 / sqrt(n_probes)` times the standard deviation of χ².
        tol: In posterior standard deviations; by default that of `wiener_filter` or `optimize_kl`.
        method: The name of a solver, or a `CG`, as for `wiener_filter`; `"auto"` by default.
        max_steps: The limit on the steps of that estimator.
        throw: If false, a failure gives NaN instead of an error. True by default.

    Returns:
        A `Residuals`.

    Raises:
        ValueError: If `n_probes` is not positive.
        InferenceError: If `throw` is true and a value is invalid or a solve fails. Under `jit`, also if a
            model with Gaussian noise is nonlinear: pass its posterior.
    """
    if n_probes < 1:
        raise ValueError(f"n_probes must be positive, not {n_probes}.")
    subject = Subject(prior, likelihood, tol=tol, method=method, max_steps=max_steps, throw=throw)
    key = jax.random.key(0) if key is None else key

    def check_linear(problem: Problem, settings: Settings) -> tuple[Residuals, Faults]:
        size = len(problem.likelihood.parts) * count_reals(problem.prior.domain)
        check_memory(f"n_probes={n_probes}", n_probes * size, "Reduce n_probes.")
        return _compute_residuals(problem, settings, key, n_probes)

    def check_variational() -> Residuals:
        if isinstance(prior, SamplePosterior) and prior.approximation is not None:
            posterior = prior
        else:
            options = subject.options | {"n_samples": 2 * n_probes, "position": subject.position}
            posterior = optimize_kl(subject.prior, subject.sensors, key=jax.random.fold_in(key, 1), **options)
        info = posterior.convergence
        inputs = posterior.approximation, jnp.broadcast_to(key, info.error.shape + key.shape)
        return compute_checked(
            compute_sample_residuals, inputs, jnp.where(info.converged, info.error, jnp.nan), throw
        )

    return subject.run_check(check_linear, check_variational)


@jit(static_argnums=3)
def _compute_residuals(
    problem: Problem, settings: Settings, key: PRNGKeyArray, probe_count: int
) -> tuple[Residuals, Faults]:
    system = LinearSystem.from_problem(problem)
    solver = invert_system(system, settings)
    sensor_count = len(system.terms)
    probes = Probes(system, key, probe_count)

    def solve_probe(i: Int[Array, ""]) -> PyTree:
        """Solve for the data if `i` is -1, and otherwise for a probe of sensor `i // probe_count`."""
        signs = system.split_by_sensor(probes.make_data(system, i % probe_count))
        pairs = enumerate(zip(system.terms, signs, strict=True))
        z = system.whiten_data(
            [(i // probe_count == j) * term.noise.colour(sign) for j, (term, sign) in pairs]
        )
        decomposition = decompose_data(solver, jnp.where(i < 0, system.whitened_data, z), settings.tol)
        sensor_chi2 = jnp.stack(
            [jnp.sum(flatten(part) ** 2) for part in system.split_by_sensor(decomposition.residual)]
        )[i // probe_count]
        fitted = z - decomposition.residual
        return decomposition, jnp.stack(
            [jnp.sum(z * decomposition.residual), sensor_chi2, jnp.sum(z * fitted), jnp.sum(fitted**2)]
        )

    decomposition, traces = map_solves(
        solve_probe, jnp.arange(-1, sensor_count * probe_count), system.latent.size
    )
    traces = traces[1:].reshape(sensor_count, probe_count, 4).sum(1)
    parts = zip(system.split_by_sensor(decomposition.residual[0]), traces, strict=True)
    result = Residuals(
        tuple(compare_with_moments(values, *moments[:2]) for values, moments in parts),
        compare_with_moments(decomposition.latent[0], *traces[:, 2:].sum(0)),
    )
    return check_diagnostic(result, problem, system, decomposition.latent[0], decomposition.faults)
