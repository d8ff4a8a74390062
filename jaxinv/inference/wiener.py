"""The Wiener filter: the exact posterior of a linear Gaussian model."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import PyTree, count_reals, is_eager, unflatten
from jaxinv.core.compilation import jit, jit_stage
from jaxinv.core.faults import Faults, merge_faults, raise_on_fault
from jaxinv.core.info import Info
from jaxinv.core.random import make_seed
from jaxinv.inference.posterior import GaussianPosterior
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import Model
from jaxinv.problem.checks import (
    check_sample_count,
    check_sample_memory,
    check_solution,
)
from jaxinv.problem.conditioning import expand_earlier_data
from jaxinv.problem.fusion import fuse_first_sensor
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import RightHandSide, Solution
from jaxinv.solvers.escalation import allow_escalation, solve_or_escalate
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.rounding import find_rounding_faults
from jaxinv.solvers.settings import Method, Settings
from jaxinv.solvers.stages import SetUp, can_run_in_stages, set_up_problem
from jaxinv.tracing.batching import map_solves


def wiener_filter(
    prior: Model | dict[str, Model],
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    n_samples: int = 0,
    tol: float = 0.01,
    position: PyTree = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> GaussianPosterior:
    """Compute the posterior of the linear model `d = R s + n`, with `s ~ N(mu, S)` and `n ~ N(0, N)`.

        D = (S^-1 + R^H N^-1 R)^-1        m = mu + D R^H N^-1 (d - R mu)

    Args:
        prior: A `Model`, or a dict of them, that is linear in its latents.
        likelihood: Gaussian, with linear responses.
        key: A random key. Samples need one; otherwise it is optional.
        n_samples: An even number, 0 by default. Samples come in antithetic pairs about the latent mean.
        tol: The error allowed in the mean and in each sample, in posterior standard deviations of any
            pixel or linear summary; 0.01 by default.
        position: Latents, with the shapes of `prior.domain`, at which to linearise a model that is not
            linear and Gaussian. By default the model must be linear.
        method: `"auto"` (the default), `"dense"`, `"cg"`, `"data"` or a `CG`.
        max_steps: The most CG steps for one solve; 5,000 by default.
        throw: If false, a failure sets `.info.status` and raises no error. True by default.

    Returns:
        The posterior, with the signal's shape in `mean` and `std`, and `(n_samples, *shape)` in `samples`.

    Raises:
        ValueError: If a shape or an option is invalid, or a parameter is a distribution.
        InferenceError: If a value is invalid, the model is not linear, or a solve does not reach `tol`.
    """
    check_sample_count(n_samples, key)
    prior, likelihood, readout, earlier = expand_earlier_data(prior, likelihood)
    problem = Problem.build(prior, likelihood, position)
    problem = problem if earlier is None else fuse_first_sensor(problem)
    settings = Settings(tol, max_steps, method, throw, lambda: problem.prior.domain)
    check_sample_memory(n_samples, count_reals(problem.prior.domain))
    arguments = problem, settings, key if n_samples else None, n_samples
    is_staged = can_run_in_stages(problem, (settings, key))
    build_result: Any = _run_solves(*arguments) if is_staged else functools.partial(solve_problem, *arguments)
    # An eager call compiles the diagnosis of a failure only after one.
    result = build_result(True)[0] if is_eager(arguments) else None
    if result is None or not result[-1].converged:
        result = raise_on_fault(*build_result(False), throw=throw)
    mean, latent, samples, info = result
    labels = likelihood.get_signal_labels()
    seed = None if key is None else make_seed(key)
    return GaussianPosterior(mean, latent, samples, info, problem, settings, seed, labels).apply_readout(
        readout
    )


@jit(static_argnums=(3, 4))
def solve_problem(
    problem: Problem, settings: Settings, key: Array | None, n_samples: int, is_screening: bool = False
) -> tuple[PyTree, Faults]:
    """Return the posterior's mean, latent mean, samples and `Info`, and the faults."""
    return _run_solves(problem, settings, key, n_samples)(is_screening)


def _run_solves(
    problem: Problem, settings: Settings, key: Array | None, n_samples: int
) -> Callable[[bool], tuple[PyTree, Faults]]:
    """Solve for the mean and the draws. Return the last stage, as a function of `is_screening`."""
    set_up = set_up_problem(problem, settings)
    inverse, centre = set_up.inverse.specialise(), None if set_up.shift is None else -set_up.shift
    mean_rhs, mean = RightHandSide(centre, cast("Array", np.ones(()))), None
    inverse = allow_escalation(inverse if key is None else inverse.prepare())
    if key is None or inverse.is_concrete:
        inverse, mean = solve_or_escalate(inverse, mean_rhs, 1 + n_samples // 2)
        mean = mean._replace(approximation=None)
    if key is None:
        return functools.partial(_build_result, problem, set_up, mean)

    # Under `jit` the mean and the draws share one loop, and so one compiled solver.
    def solve_member(index: Array) -> Solution:
        if mean is not None and index == 0:
            return mean
        return inverse.solve(_draw_rhs(inverse, centre, key, index))._replace(approximation=None)

    members = np.arange(n_samples // 2 + 1)
    return functools.partial(_build_result, problem, set_up, inverse.map_members(solve_member, members))


@jit_stage
def _draw_rhs(inverse: Inverse, centre: Array | None, key: Array, index: Array) -> RightHandSide:
    """Return the right-hand side of the mean for `index` 0, and otherwise that of a draw."""
    is_mean, draw = index == 0, inverse.draw_rhs(jax.random.fold_in(key, index))
    latent = jnp.where(is_mean, 0 if centre is None else centre, cast("Array", draw.latent))
    return RightHandSide(latent, is_mean.astype(float), None if draw.data is None else ~is_mean * draw.data)


@jit_stage(static_argnums=3)
def _build_result(
    problem: Problem, set_up: SetUp, solution: Solution, is_screening: bool
) -> tuple[PyTree, Faults]:
    """Map the `solution` for the mean, and for any draws after it, to signals, and check it."""
    (inverse, shift, unshifted), (x, report, route_codes, _) = set_up, solution
    system, latent = inverse.system, x if x.ndim == 1 else x[0]
    mean = system.compute_signal(latent)
    if x.ndim == 1:
        samples = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), mean)
    else:
        pairs = map_solves(
            lambda draw: jax.vmap(system.compute_signal)(jnp.stack([latent + draw, latent - draw])),
            x[1:],
            latent.size,
        )
        samples = jax.tree.map(lambda x: x.reshape(2 * len(x), *x.shape[2:]), pairs)
    rounding = find_rounding_faults(problem, inverse, latent, mean, is_screening)
    latent = latent if shift is None else latent + shift
    faults = check_solution(
        problem, unshifted or system, latent, inverse.find_faults(report), is_screening=is_screening
    )
    faults, route_code = merge_faults(faults, rounding), route_codes.reshape(-1, route_codes.shape[-1])[0]
    info = Info.from_faults(faults, jnp.max(report.steps), jnp.max(report.error), route_code=route_code)
    return (mean, unflatten(system.core.domain, latent), samples, info), faults
