"""Check each field's embedding at the noise level of the data, and enlarge those that fail."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import flatten, is_traced, norm
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, has_fault, merge_faults
from jaxinv.core.status import Status
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.fields.embedding_selection import compute_required_padding, find_larger_grid
from jaxinv.fields.product_field import ProductField
from jaxinv.fields.regrid import FieldPath, find_fields, find_parts, replace_grids
from jaxinv.priors.model import FieldComponent, Model
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.noise_fields import SIGNAL, has_noise_fields
from jaxinv.problem.problem import Problem
from jaxinv.spaces.accuracy import EMBEDDING_TOLERANCE, Accuracy
from jaxinv.spaces.embedding_faults import drop_embedding_faults


def compute_prior_faults(prior: Model, system: LinearSystem) -> Faults:
    """Return `prior.faults()`, with the embeddings checked at the noise level of `system`."""
    checks = _find_checks(prior, system).values()
    return merge_faults(
        drop_embedding_faults(prior.faults()), *(field.compute_embedding_faults(a) for field, a in checks)
    )


def compute_embedding_faults(problem: Problem) -> Faults:
    """Return only the faults of the embeddings, of the prior's fields and of any noise fields."""
    leaves = jax.tree.leaves(problem, is_leaf=lambda x: isinstance(x, CorrelatedField))
    if all(x.is_verified for x in leaves if isinstance(x, CorrelatedField)):
        return merge_faults()
    system = LinearSystem.from_problem(problem)
    faults = merge_faults(
        compute_prior_faults(problem.prior, system), problem.likelihood.faults(system.outer(system.point))
    )
    return merge_faults(
        {fault: flag for fault, flag in faults.items() if fault.has_status(Status.insufficient_padding)}
    )


def needs_enlarging(faults: Faults) -> bool:
    """Return whether the faults are concrete, and those of the embeddings are the only ones that apply."""
    if is_traced(faults) or not any(fault.has_status(Status.insufficient_padding) for fault in faults):
        return False
    return bool(has_fault(faults) & ~has_fault(drop_embedding_faults(faults)))


def enlarge_fields(prior: Any, problem: Problem) -> Any | None:
    """Return `prior` with the embeddings that the concrete `problem` needs, or None if none is affordable.

    `problem` is made from `prior`, with values for its learnt parameters.
    """
    is_joint = has_noise_fields(problem.likelihood)
    prior = {SIGNAL: prior} if is_joint else prior
    fields, replaceable, grids = find_fields(problem.prior), find_fields(prior), {}
    for path, required in jax.device_get(_compute_required_paddings(problem)).items():
        field = fields[path]
        assert isinstance(field, CorrelatedField)
        if (
            path in replaceable
            and required.any()
            and (grid := find_larger_grid(field.grid, field.spectrum, np.asarray(required, float)))
        ):
            grids[path] = grid
    if not grids:
        return None
    larger = replace_grids(prior, grids)
    return larger[SIGNAL] if is_joint else larger


@jit
def _compute_required_paddings(problem: Problem) -> dict[FieldPath, Array]:
    checks = _find_checks(problem.prior, LinearSystem.from_problem(problem))
    return {
        path: compute_required_padding(field.grid, field.spectrum, a) for path, (field, a) in checks.items()
    }


def _find_checks(prior: Model, system: LinearSystem) -> dict[FieldPath, tuple[CorrelatedField, Accuracy]]:
    """Return each field that is not verified, with the accuracy that the data demand of it."""
    fields = find_fields(prior)
    unverified = {
        path: x for path, x in fields.items() if isinstance(x, CorrelatedField) and not x.is_verified
    }
    if not unverified:
        return {}
    system = jax.lax.stop_gradient(system)
    paths = [
        p
        for p, x in find_parts(prior).items()
        if p in fields or (isinstance(x, ProductField) and x.is_periodic)
    ]
    components = dict(zip(paths, system.components, strict=True))
    return {
        path: (field, Accuracy(EMBEDDING_TOLERANCE, _estimate_noise_std(system, components[path])))
        for path, field in unverified.items()
    }


def _estimate_noise_std(system: LinearSystem, component: FieldComponent) -> Array:
    """Return the std of uniform pixel noise that gives as much information about the field as the data do.

    The probe is a constant plus white noise, so that neither a blur nor a high-pass filter hides it.
    """
    space = component.field.space
    index = jnp.arange(space.size, dtype=jnp.uint32).reshape(space.shape)
    bits = (index * index * np.uint32(2654435761)) >> 31  # a hash compiles much faster than `jax.random`
    signal = component.embed(2 * bits.astype(float))
    return (2 * space.size) ** 0.5 / norm(flatten([term.predict_whitened(signal) for term in system.terms]))
