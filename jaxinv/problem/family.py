"""The one map from hyperparameters to a problem, which `fit`, `optimize_kl` and `log_density` share."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, count_reals, infer_shapes, unflatten
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.priors.model import Model, ModelLike, as_model, infer_signal_shapes
from jaxinv.problem.checks import NOT_FINITE
from jaxinv.problem.conditioning import expand_earlier_data
from jaxinv.problem.hyperparameters import find_hyperparameters, substitute_hyperparameters
from jaxinv.problem.noise_fields import (
    NOISE,
    SelectSignal,
    find_field_parameters,
    find_noise_fields,
    has_noise_fields,
    join_noise_fields,
)
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain, chain
from jaxinv.tracing.closure import ClosedFunction, convert_closure

type Theta = Float[Array, " parameter"]
"""The flat standard-normal latents of the hyperparameters."""


class ProblemFamily(eqx.Module):
    """The problems for all values of `theta`, which may be empty. `x` is the signal's flat latents."""

    problem: Problem | ClosedFunction
    """The problem itself, or the function that builds it from the hyperparameters' values."""
    hyperprior: Model | None
    """The map from `theta` to those values, by attribute path."""
    prepared_prior: Model | None = None

    @classmethod
    def build(
        cls, prior: ModelLike, likelihood: Likelihood, *, is_variational: bool = False
    ) -> "ProblemFamily":
        """Validate the types and shapes, and convert the closures of any functions.

        If `is_variational`, the problems are those of `build_variational_problem`.
        """
        sensors = as_sensors(likelihood)

        def build_problem(values: dict[str, Array]) -> Problem:
            if is_variational:
                return build_variational_problem(prior, sensors, values)
            return Problem.build(
                *(substitute_hyperparameters(prior, sensors, values) if values else (prior, sensors))
            )

        distributions = find_hyperparameters(prior, sensors)
        if is_variational and (fields := find_noise_fields(sensors)):
            distributions = {name: x for name, x in distributions.items() if name not in fields}
            distributions |= find_field_parameters(fields)
        if not distributions:
            return cls(build_problem({}), None)
        hyperprior = as_model(distributions).convert_closures()
        return cls(convert_closure(build_problem, infer_signal_shapes(hyperprior)), hyperprior)

    def prepare(self) -> "ProblemFamily":
        """Return the family for many evaluations: a prior without hyperparameters is prepared once."""
        if not isinstance(self.problem, Problem):
            return self
        return ProblemFamily(self.problem, None, _prepare_prior(self.problem.prior))

    @property
    def parameter_count(self) -> int:
        """The length of `theta`."""
        return 0 if self.hyperprior is None else count_reals(self.hyperprior.domain)

    @property
    def domain(self) -> PyTree:
        """The shapes of the signal's latents."""
        return infer_shapes(lambda: self.build_problem(jnp.zeros(self.parameter_count))).prior.domain

    def compute_parameters(self, theta: Theta) -> dict[str, Array]:
        """Return the hyperparameters' values, by attribute path."""
        return {} if self.hyperprior is None else self.hyperprior(unflatten(self.hyperprior.domain, theta))

    def build_problem(self, theta: Theta, x: Array | None = None) -> Problem:
        """Return the user's problem at `theta`, with `x` as its position."""
        problem = self._substitute(theta)
        position = None if x is None else unflatten(problem.prior.domain, x)
        return Problem(problem.prior, problem.likelihood, position)

    def build_readout(self, theta: Theta) -> Chain | None:
        """Return the map from the signal of `build_problem` to the user's, if they differ."""
        return self._substitute(theta).readout

    def read_outputs(self, theta: Theta, x: Array) -> tuple[PyTree, dict[str, Array]]:
        """Return the user's signal, and the values of all that the user gave as distributions."""
        problem, signal = self._substitute(theta), self.compute_signal(theta, x)
        levels = signal[NOISE] if has_noise_fields(problem.likelihood) else {}
        return (problem.readout or chain())(signal), self.compute_parameters(theta) | levels

    def _substitute(self, theta: Theta) -> Problem:
        return (
            self.problem
            if isinstance(self.problem, Problem)
            else self.problem(self.compute_parameters(theta))
        )

    def build_prepared_problem(self, theta: Theta, x: Array | None = None) -> Problem:
        """Return `build_problem(theta, x)` with the prepared prior, if there is one."""
        problem = self.build_problem(theta, x)
        return Problem(self.prepared_prior or problem.prior, problem.likelihood, problem.position)

    def compute_signal(self, theta: Theta, x: Array) -> PyTree:
        """Return the signal that the prior at `theta` generates from `x`."""
        problem = self.build_prepared_problem(theta, x)
        return problem.prior(problem.position)

    def compute_energy(self, theta: Theta, x: Array) -> Float[Array, ""]:
        """Return `-log p(d, theta, x)`, up to a constant."""
        likelihood = self.build_problem(theta).likelihood
        energy = (jnp.sum(theta**2) + jnp.sum(x**2)) / 2
        for sensor, y in zip(
            likelihood.parts, likelihood.predict(self.compute_signal(theta, x)), strict=True
        ):
            normalisation = sensor.likelihood.compute_normalisation(y) if self.parameter_count else 0
            energy += sensor.likelihood.energy(y) - normalisation
        return energy

    def find_faults(self, theta: Theta, x: Array) -> Faults:
        """Return the faults of the data, the parameters, and the predictions at this point."""
        problem = self.build_problem(theta)
        return merge_faults(
            {} if self.hyperprior is None else self.hyperprior.faults(),
            problem.prior.faults(),
            problem.likelihood.faults(self.compute_signal(theta, x)),
            {NOT_FINITE: ~jnp.isfinite(self.compute_energy(theta, x))},
        )


def build_variational_problem(
    prior: ModelLike, likelihood: Likelihood, values: dict[str, Array], position: PyTree = None
) -> Problem:
    """Return the problem for these `values`, with any earlier data, and any noise fields in its signal."""
    if (fields := find_noise_fields(likelihood)) or values:
        prior, likelihood = substitute_hyperparameters(
            prior, likelihood, values | dict.fromkeys(fields, jnp.ones(()))
        )
    prior, sensors, readout, _ = expand_earlier_data(prior, likelihood)
    if fields:
        prior, sensors = join_noise_fields(prior, sensors, fields, values)
        readout = chain(SelectSignal(), readout or chain())
    problem = Problem.build(prior, sensors, position)
    if readout is None:
        return problem
    return dataclasses.replace(problem, readout=readout.convert_closures(infer_signal_shapes(problem.prior)))


@jit
def _prepare_prior(prior: Model) -> Model:
    return prior.prepare()
