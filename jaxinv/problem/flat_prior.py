"""Problems with no prior. The latents are the signal itself, less a centre."""

import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import PyTree, get_shapes, unflatten
from jaxinv.core.memory import check_memory
from jaxinv.core.modules import get_fields
from jaxinv.likelihoods.base import Sensor, Sensors
from jaxinv.priors.distributions import Distribution
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import MIN_WORKING_ARRAYS, Problem
from jaxinv.responses.matrices import Matrix


class FlatPrior(Distribution):
    """The improper uniform prior, as the map `offset + xi` whose latents have no prior term."""

    offset: PyTree

    @property
    def domain(self) -> PyTree:
        return get_shapes(self.offset)

    def __call__(self, xi: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, self.offset, xi)

    def compute_centre(self) -> PyTree:
        return self.offset


class FlatSystem(LinearSystem):
    """The linearisation of a problem with a `FlatPrior`, whose precision is `J^T J`."""

    matrices: tuple[Array | None, ...]
    """For each sensor whose response is a dense `Matrix`, its columns for the flat real unknowns."""
    needs_mean: bool = eqx.field(static=True)
    """False if only the covariance will be computed."""


def build_flat_system(problem: Problem, *, needs_mean: bool = True) -> FlatSystem:
    """Linearise `problem` at its prior's centre."""
    matrices = tuple(_get_matrix(sensor, problem.prior.domain) for sensor in problem.likelihood.parts)
    return FlatSystem(
        **get_fields(LinearSystem.from_problem(problem)), matrices=matrices, needs_mean=needs_mean
    )


def unflatten_std(system: LinearSystem, std: Array) -> PyTree:
    """Return the standard deviations of the signal's entries from those of the flat real unknowns."""
    return jax.tree.map(jnp.abs, unflatten(system.core.domain, std))


def _get_matrix(sensor: Sensor, domain: PyTree) -> Array | None:
    match sensor.response.steps:
        case (Matrix(a=jax.Array() as a),):
            return jnp.hstack([a, 1j * a]) / math.sqrt(2) if jnp.iscomplexobj(domain) else a
    return None


def as_domain(domain: Any) -> PyTree:
    """Return `ShapeDtypeStruct`s of the default precision from an int, a shape or a pytree of structs."""

    def is_shape(x: Any) -> bool:
        return isinstance(x, tuple | list) and all(isinstance(n, int | np.integer) for n in x)

    def convert(x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):
            shape, kind = x.shape, complex if jnp.iscomplexobj(x) else float
        elif is_shape(x) or is_shape([x]):
            shape, kind = tuple(map(operator.index, x if is_shape(x) else [x])), float
        else:
            raise TypeError(
                "domain must be the signal's shape, an int, or a pytree of jax.ShapeDtypeStruct, "
                f"not {type(x).__name__}."
            )
        if min(shape, default=1) < 1:
            raise ValueError(f"Every axis of the domain needs a positive length, not {shape}.")
        check_memory(f"domain={shape}", MIN_WORKING_ARRAYS * math.prod(shape), "Use fewer unknowns.")
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(kind))

    return jax.tree.map(convert, domain, is_leaf=lambda x: is_shape(x) or x is None)


def recentre_problem(problem: Problem, x: Array) -> Problem:
    """Return the problem centred on the flattened signal `x`, so that it is linearised there."""
    return Problem(FlatPrior(unflatten(problem.prior.domain, x)), problem.likelihood, None)


def compute_flat_energy(likelihood: Sensors, domain: PyTree, x: Array) -> Array:
    """Return `-log p(d | s)` up to a constant, for the flattened signal `x`."""
    return likelihood.energy(unflatten(domain, x))
