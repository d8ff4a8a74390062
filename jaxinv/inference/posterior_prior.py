"""A Gaussian posterior as a generative model."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, flatten, infer_shapes
from jaxinv.priors.model import Model
from jaxinv.problem.conditioning import ConditionedModel
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.base import MANY_SOLVES
from jaxinv.solvers.convergence import check_derivative, make_derivative_criteria
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Settings


class PosteriorPrior(ConditionedModel):
    """The signal at the latents `centre + A^-1 (xi + J^T n)`, for the standard-normal `xi` and `n`."""

    centre: PyTree
    settings: Settings
    inverse: Inverse | None = None

    @property
    def domain(self) -> PyTree:
        return infer_shapes(_make_zero_inputs, self.problem)

    def __call__(self, xi: dict[str, Float[Array, " _"]]) -> PyTree:
        inverse = self.inverse or self._invert()
        rhs = inverse.solver.make_rhs(inverse.system, xi["latent"], xi["noise"])
        x, report, *_ = inverse.solve(rhs, make_derivative_criteria(self.settings, xi["latent"]).rtol)
        x = check_derivative(x, report, xi["latent"], self.settings)
        return inverse.system.compute_signal(flatten(self.centre) + x)

    def prepare(self) -> Model:
        return self if self.inverse else dataclasses.replace(self, inverse=self._invert())

    def convert_closures(self) -> Model:
        return self

    def _invert(self) -> Inverse:
        return invert_system(LinearSystem.from_problem(self.problem), self.settings, MANY_SOLVES)


def _make_zero_inputs(problem: Problem) -> dict[str, Array]:
    system = LinearSystem.from_problem(problem)
    return {"latent": jnp.zeros(system.latent.shape), "noise": jnp.zeros(system.data_size)}
