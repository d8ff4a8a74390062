"""The model that a diagnostic checks, which is given as a prior and a likelihood, or as a result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, is_traced
from jaxinv.core.faults import Faults, get_status, has_fault, raise_on_fault
from jaxinv.core.status import Status
from jaxinv.inference.posterior import Posterior
from jaxinv.likelihoods.base import Likelihood, Sensors, as_sensors
from jaxinv.priors.model import ModelLike
from jaxinv.problem.checks import check_solution
from jaxinv.problem.hyperparameters import find_hyperparameters
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import Settings


class Subject:
    """The arguments of a diagnostic. `options` are those of the estimators, where None is their default."""

    def __init__(self, source: ModelLike | Posterior, likelihood: Likelihood | None, **options: Any) -> None:
        self.options = {name: value for name, value in options.items() if value is not None}
        self.position: PyTree = None
        if isinstance(source, Posterior):
            if likelihood is not None:
                raise TypeError("`prior` is a posterior, which holds its own data. Omit `likelihood`.")
            source, likelihood, self.position = (
                source.problem.prior,
                source.problem.likelihood,
                source.problem.position,
            )
        elif likelihood is None:
            raise TypeError("`likelihood` is missing. Pass a prior and a likelihood, or one posterior.")
        self.prior: ModelLike = source
        self.sensors: Sensors = as_sensors(likelihood)

    def run_check[T](
        self,
        check_linear: Callable[[Problem, Settings], tuple[T, Faults]],
        check_variational: Callable[[], T],
    ) -> T:
        """Run `check_linear` for a linear Gaussian model, and `check_variational` for any other."""
        if (
            self.position is not None
            or not self.sensors.is_gaussian
            or find_hyperparameters(self.prior, self.sensors)
        ):
            return check_variational()
        problem = Problem.build(self.prior, self.sensors)
        settings = Settings(**self.options, get_domain=lambda: problem.prior.domain)
        result, faults = check_linear(problem, settings)
        if not is_traced(faults) and get_status(faults) == Status.nonlinear_model:
            return check_variational()
        return raise_on_fault(result, faults, settings.throw)


def check_diagnostic[T: PyTree](
    result: T,
    problem: Problem,
    system: LinearSystem,
    latent: Float[Array, " unknown"] | None,
    solver_faults: Faults,
) -> tuple[T, Faults]:
    """Return `result`, or NaN if `problem` is invalid or any solve of a batch failed, and the faults."""
    faults = check_solution(problem, system, latent, jax.tree.map(jnp.any, solver_faults))
    return mark_invalid(result, has_fault(faults)), faults


def mark_invalid[T: PyTree](result: T, is_invalid: Array) -> T:
    """Return `result`, or NaN in all its arrays if `is_invalid`."""
    return jax.tree.map(lambda x: jnp.where(is_invalid, jnp.nan, x), result)
