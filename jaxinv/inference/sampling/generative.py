"""Hamiltonian Monte Carlo on a model's latents, whitened by the Gaussian approximation at the chain."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxinv.core.arrays import PyTree, count_reals, flatten, get_shapes, unflatten
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.fields.grid_field import GridField
from jaxinv.inference.sampling.base import Draw
from jaxinv.inference.sampling.chains import ChainSampler
from jaxinv.inference.sampling.hamiltonian import get_step_size, start_adaptation, take_hamiltonian_step
from jaxinv.inference.sampling.metric import DIAGONAL_PROBE_COUNT, MetricRoot
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.problem.embedding_check import compute_embedding_faults
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.problem import Problem
from jaxinv.spaces.embedding import DenseGrid
from jaxinv.spaces.embedding_faults import drop_embedding_faults
from jaxinv.tracing.adjoints import linearise

START_STD = 0.3  # of the first latents, where most models are finite


class _Chain(NamedTuple):
    latents: Float[Array, " latent"]
    """Those of the parameters, and then the signal's."""
    adaptation: Any


class GenerativeSampler(ChainSampler):
    """Its first rounds find the posterior, and renew the metric on the way."""

    route: ClassVar[str] = "hmc"
    warm_up_round_count: ClassVar[int] = 2
    family: ProblemFamily

    def _split_latents(self, latents: Array) -> list[Array]:
        return jnp.split(latents, [self.family.parameter_count])

    def _compute_energy(self, latents: Array) -> Array:
        return self.family.compute_energy(*self._split_latents(latents))

    def init_chain(self, key: Key[Array, ""]) -> _Chain:
        size = self.family.parameter_count + count_reals(self.family.domain)
        latents = START_STD * jax.random.normal(key, (size,))
        return _Chain(
            latents * jnp.isfinite(self._compute_energy(latents)), start_adaptation(0.3 * size**-0.25)
        )

    def tune_kernel(self, chain: _Chain, thinning: Array) -> tuple[MetricRoot, _Chain]:
        family, latents, size = self.family, chain.latents, len(chain.latents)

        def predict(latents: Array) -> PyTree:
            theta, x = self._split_latents(latents)
            return family.build_problem(theta).likelihood.predict(family.compute_signal(theta, x))

        (theta, x), (predictions, derivative) = self._split_latents(latents), linearise(predict, latents)
        sensors = zip(family.build_problem(theta).likelihood.parts, predictions, strict=True)
        noises = [sensor.likelihood.approximate_gaussian(y)[0] for sensor, y in sensors]

        def apply_jacobian(v: Array) -> Array:
            return flatten([noise.whiten_measured(y) for noise, y in zip(noises, derivative(v), strict=True)])

        diagonal, extra = (
            estimate_diagonal(apply_jacobian, get_shapes(latents), DIAGONAL_PROBE_COUNT),
            jnp.ones(size),
        )
        if len(theta):  # the Jacobian of the predictions omits the information on noise levels
            curvatures = jnp.diagonal(jax.jacfwd(jax.grad(family.compute_energy))(theta, x))
            extra = extra.at[: len(theta)].set(jnp.fmax(curvatures - 1.5 * diagonal[: len(theta)], 1))
        core = family.build_prepared_problem(theta).prior.split_maps()[0].prepare()
        roots = {
            len(theta) + start: field.root
            for start, field, _ in core.find_components(unflatten(core.domain, x))
            if isinstance(field, GridField) and not isinstance(field.grid, DenseGrid)
        }
        root = MetricRoot.build(apply_jacobian, diagonal, extra, roots)
        restarted = chain._replace(adaptation=start_adaptation(get_step_size(chain.adaptation)))
        # Slow mixing shows that the posterior is wider than its approximation.
        return dataclasses.replace(root, width=root.width * thinning**0.25), restarted

    def take_step(self, tuning: MetricRoot, chain: _Chain, key: Key[Array, ""], is_adapting: Array) -> _Chain:
        return _Chain(
            *take_hamiltonian_step(self._compute_energy, tuning, tuning.width, *chain, key, is_adapting)
        )

    def read_draw(self, tuning: MetricRoot, chain: _Chain, key: Key[Array, ""]) -> Draw:
        return Draw(*self.family.read_outputs(*self._split_latents(chain.latents)))

    def describe_result(self, carry: PyTree) -> tuple[Problem, PyTree, Faults]:
        theta, x = self._split_latents(carry.chains.latents[0])
        problem = dataclasses.replace(
            self.family.build_problem(theta, x), readout=self.family.build_readout(theta)
        )
        faults = merge_faults(
            drop_embedding_faults(self.family.find_faults(theta, x)), compute_embedding_faults(problem)
        )
        return problem, unflatten(problem.prior.domain, x), faults
