"""The marginal under a prior with a denoiser, and the selection of the marginal for a prior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, count_reals, flatten, matmul
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.inference.tweedie.marginal import GaussianMarginal, Marginal, PriorMarginal
from jaxinv.linalg.complex_matrices import as_complex
from jaxinv.linalg.dense import build_matrix
from jaxinv.priors.base import DenoisingPrior, DensityPrior
from jaxinv.priors.conditioning import check_result_size
from jaxinv.priors.density import Density
from jaxinv.priors.distributions import Normal
from jaxinv.priors.model import MappedModel
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import linearise
from jaxinv.tracing.linearity import Linearity, classify_linearity

OVERFLOW_FAULT = Fault(
    Status.not_finite,
    "The posterior is not finite: the data are too far from the prior for this precision. Check their units.",
)


class DenoiserMarginal(PriorMarginal):
    """The marginal under a prior with a denoiser.

    The prior of `problem` is `Normal(0, unit)`, so its latents are `flatten(s / unit)`.
    """

    prior: DenoisingPrior
    unit: Float[Array, ""]
    prior_faults: Faults

    def condition(self, system: LinearSystem) -> tuple[Array, Array, Faults]:
        moments = self.prior.denoise(system, self.unit)
        return moments.log_marginal, moments.mean, moments.faults

    def faults(self, system: LinearSystem, latent: Float[Array, " unknown"], solver_faults: Faults) -> Faults:
        solver_faults = merge_faults(solver_faults, {OVERFLOW_FAULT: ~jnp.isfinite(latent).all()})
        return merge_faults(self.prior_faults, super().faults(system, latent, solver_faults))

    def compute_cov(self, space: str, diagonal: bool) -> tuple[PyTree, Faults]:
        system = LinearSystem.from_problem(self.problem)
        moments = self.prior.denoise(system, self.unit)
        shapes, project = linearise(
            lambda x: self.project_signal(system.compute_signal(x), space), moments.mean
        )
        faults, size = self.faults(system, moments.mean, moments.faults), count_reals(shapes)

        # The covariance is the sum of `A A^H` over these linear maps `A`, each listed with its input size.
        roots: list[tuple[Callable[[Array], PyTree], int]] = []
        if (rows := moments.rows) is not None:
            roots.append((lambda xi: project(matmul(xi, rows)), len(rows)))
        if (std := moments.std) is not None:
            phases = (0.5**0.5 + 0j, 0.5**0.5 * 1j) if jnp.iscomplexobj(system.core.domain) else (1,)
            scales = [phase * std.ravel() for phase in phases]
            roots += [(lambda xi, s=scale: project(flatten(s * xi)), std.size) for scale in scales]
        if diagonal:
            return jax.tree.map(
                lambda *parts: sum(parts), *(_compute_variance(*root) for root in roots)
            ), faults
        check_result_size(
            "The covariance", "Pass diagonal=True.", (size, size), (size, sum(n for _, n in roots))
        )
        root = jnp.hstack([build_matrix(lambda xi, f=f: flatten(f(xi)), n) for f, n in roots])
        return as_complex(matmul(root, root.T), shapes, shapes), faults


def _compute_variance(root: Callable[[Array], PyTree], size: int) -> PyTree:
    """Return `diag(A A^H)` for the linear map `A = root` of `size` inputs."""

    def compute_squares(xi: Array) -> PyTree:
        return jax.tree.map(lambda y: (y * y.conj()).real, root(xi))

    def add_column(i: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, compute_squares(jax.nn.one_hot(i, size)))

    if classify_linearity(root, jnp.ones(size)) <= Linearity.POINTWISE:
        return compute_squares(jnp.ones(size))
    return jax.lax.fori_loop(0, size, add_column, compute_squares(jnp.zeros(size)))


def select_marginal(problem: Problem, settings: Settings) -> Marginal:
    """Return the marginal of the data, from the prior's denoiser, its density, or else its linear map."""
    core, outer = problem.prior.split_maps()
    if isinstance(core, DensityPrior) and not isinstance(core, DenoisingPrior):
        core = Density(**core.describe_density()._asdict())
    if not isinstance(core, DenoisingPrior):
        return GaussianMarginal(problem, settings)
    signal, unit = core.signal_struct, core.compute_signal_scale()
    scaling = MappedModel(Normal(jnp.zeros(signal.shape, signal.dtype), unit), outer)
    prior_faults = merge_faults(problem.prior.faults())
    return DenoiserMarginal(Problem(scaling, problem.likelihood, None), core, unit, prior_faults)
