"""The maximum of the posterior density."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Fault, Faults, merge_faults, raise_on_fault
from jaxinv.core.info import Info, encode_route
from jaxinv.core.status import Status
from jaxinv.inference.mode.denoised import find_denoised_mode
from jaxinv.inference.mode.sparse import find_sparse_mode
from jaxinv.inference.variational.laplace import laplace
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.priors.sparsity import SparsityPrior
from jaxinv.problem.checks import NOT_FINITE
from jaxinv.problem.signal_space import SignalProblem
from jaxinv.solvers.settings import Settings, convert_max_steps

DEFAULT_MAX_STEPS = 20_000
UNFINISHED = Fault(
    Status.max_steps_reached,
    "The search for the mode did not converge within max_steps. Raise max_steps or tol.",
)


class ModeEstimate(eqx.Module):
    """The result of `estimate_map`.

    Attributes:
        mode: With the signal's shape.
        info: How the search ended.
    """

    mode: PyTree
    info: Info


def estimate_map(
    prior: Any, likelihood: Likelihood, *, tol: float = 0.01, max_steps: int | None = None, throw: bool = True
) -> ModeEstimate:
    """Find the signal of the greatest posterior density. It has implicit derivatives.

    With `dof`, or with a denoiser, the density may have several modes, and this is one of them.

    Args:
        prior: A `SparsityPrior`, a `TotalVariation` or a `DenoiserPrior`, whose density is taken at
            `min_std`. For a `Model`, or a dict of them, the result is the signal at the latent mode, as in
            `laplace`.
        likelihood: Any, with any differentiable responses.
        tol: The error allowed, in posterior standard deviations; 0.01 by default. For a prior with no
            generative map, it is the rms over the signal, as estimated from the objective.
        max_steps: The most steps; 20,000 by default, or for a `Model` as in `laplace`.
        throw: If false, a failure sets `.info.status` and raises no error. True by default.

    Returns:
        A `ModeEstimate`.

    Raises:
        ValueError: If a shape or an option is invalid, or the scale of a `SparsityPrior` is a distribution.
        InferenceError: If a value is invalid or the search does not converge.
    """
    if not isinstance(prior, SignalPrior):
        posterior = laplace(prior, likelihood, tol=tol, max_steps=max_steps, throw=throw)
        return ModeEstimate(posterior.mean, posterior.convergence)
    if isinstance(prior, SparsityPrior) and prior.is_learnt:
        raise ValueError(
            "The prior's scale is a distribution, and the joint mode would have a scale of zero. Learn it "
            'with sample_posterior, and pass the mean of .parameters["prior.scale"].'
        )
    settings = Settings(tol, convert_max_steps(max_steps, DEFAULT_MAX_STEPS), throw=throw)
    return raise_on_fault(*_find_mode(SignalProblem.build(prior, likelihood), settings), throw=throw)


@jit
def _find_mode(problem: SignalProblem, settings: Settings) -> tuple[ModeEstimate, Faults]:
    is_sparse = isinstance(problem.prior, SparsityPrior)
    x, steps, error = (find_sparse_mode if is_sparse else find_denoised_mode)(problem, settings)
    finite: Array = jnp.where(jnp.isfinite(x).all(), x, problem.find_start())
    faults = merge_faults(
        problem.find_faults(finite), {NOT_FINITE: jnp.isnan(error), UNFINISHED: error > 1.001 * settings.tol}
    )
    info = Info.from_faults(
        faults, steps, error, route_code=encode_route("admm" if is_sparse else "annealing")
    )
    return ModeEstimate(x.reshape(problem.prior.shape), info), faults
