"""The evidence of data with a known covariance, as a product over groups of their densities given neighbours.

One group of all the data is exact. Otherwise it is Vecchia's approximation, whose gradient has zero mean at
the true parameters. It needs no solve. For a group's covariance `C = L L^T`, with `R` the members' rows of
`L^-1`, `α = C^-1 d`, and `β` likewise for the neighbours alone:

    d log p = (α·dC α - β·dC β - tr(R dC R^T)) / 2 - (α - β)·dd
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import flatten, make_zeros, matmul
from jaxinv.core.compilation import jit
from jaxinv.core.faults import merge_faults
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.fields.point_factor import NOT_DEFINITE
from jaxinv.fields.product_field import ProductField
from jaxinv.fields.regrid import find_parts
from jaxinv.linalg.chunks import split_into_chunks
from jaxinv.linalg.neighbours import Groups
from jaxinv.linalg.point_search import group_points
from jaxinv.linalg.sparse_root import compute_jittered_root
from jaxinv.optimize.trust_region import QuadraticModel
from jaxinv.problem.checks import find_input_faults
from jaxinv.problem.data_covariance import DataCovariance, compute_data_block, has_data_covariance
from jaxinv.problem.family import ProblemFamily, Theta
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.spaces.embedding_faults import drop_embedding_faults
from jaxinv.spaces.grid import Grid
from jaxinv.tracing.linearity import Linearity, classify_linearity

# The curvature is from so many of the first groups, which span long distances, and as many of the others.
CURVATURE_GROUP_COUNT = 96
CURVATURE_PROBE_COUNT = 32  # estimate the traces of each group, to 25% for a parameter that sets one mode


class _Inputs(NamedTuple):
    """What depends on the parameters. The data are whitened by a constant, so the noise is part of `C`."""

    kernels: Any
    """Only their floating-point arrays."""
    columns: Float[Array, "data column"]
    """The value, the noise variance and the weights of each datum."""


class _Located(eqx.Module):
    positions: Float[Array, "data coordinate"]
    is_measured: Bool[Array, " data"]
    group_shape: tuple[int, int] = eqx.field(static=True)


def group_data(prior: Any, family: ProblemFamily) -> Groups | None:
    """Return the groups of the data at the parameters' medians, or None if this method does not apply."""
    has_kernel = any(
        isinstance(x, ProductField) or (isinstance(x, CorrelatedField) and not isinstance(x.grid, Grid))
        for x in find_parts(prior).values()
    )
    if not has_kernel or (located := _locate_data(family)) is None:
        return None
    return group_points(located.positions, located.is_measured, located.group_shape)


@jit
def _locate_data(family: ProblemFamily) -> _Located | None:
    problem = jax.lax.stop_gradient(family).build_problem(jnp.zeros(family.parameter_count))
    system = LinearSystem.from_problem(problem)
    if not has_data_covariance(system) or not problem.likelihood.is_gaussian:
        return None
    if (
        classify_linearity(lambda s: problem.likelihood.predict(system.outer(s)), system.point)
        > Linearity.AFFINE
    ):
        return None
    data = DataCovariance.from_system(system)
    return _Located(data.positions, data.is_measured, data.group_shape)


def evaluate_sparse_likelihood(
    family: ProblemFamily, groups: Groups, theta: Theta, needs_curvature: Array, resolution: Array
) -> QuadraticModel:
    """Return the log evidence about `theta`. Its curvature is the Fisher information."""

    def describe_data(theta: Theta) -> tuple[tuple[_Inputs, Array], Any]:
        system = LinearSystem.from_problem(family.build_problem(theta))
        data, scales = (
            DataCovariance.from_system(system),
            flatten([t.noise.inverse_std for t in system.terms]),
        )
        scales = jnp.where(scales != 0, scales, 1)
        stds, (arrays, static) = (
            jax.lax.stop_gradient(scales) / scales,
            eqx.partition(data.kernels, eqx.is_inexact_array),
        )
        columns = jnp.column_stack([system.whitened_data * stds, stds**2, data.weights * stds[:, None]])
        # A datum with no gain is in no group, but its noise counts.
        unused = jnp.sum(~data.is_measured * (system.whitened_data**2 / 2 + jnp.log(stds)))
        locations = [part.locations for part in data.parts]
        return (_Inputs(arrays, columns), -unused), (system, static, locations, jnp.log(scales).sum())

    (inputs, value), push_forward, (system, static, locations, constant) = jax.linearize(
        describe_data, theta, has_aux=True
    )
    size, start, width = len(inputs.columns), groups.neighbours.shape[1], groups.columns.shape[1]

    def select_blocks(kernel: Any, columns: Array, index: Array) -> tuple[Array, Array]:
        """Return the covariances and the data of groups whose `columns` are already gathered."""
        columns = jnp.where(index[..., None] < size, columns, np.arange(columns.shape[-1]) == 1)
        points = [x.at[index].get(mode="clip") for x in locations]
        arguments = eqx.combine(kernel, static), points, columns[..., 2:], columns[..., 1]
        return jax.vmap(compute_data_block, (None, 0, 0, 0))(*arguments), columns[..., 0]

    def add_chunk(sums: tuple[Array, _Inputs], index: Array) -> tuple[tuple[Array, _Inputs], None]:
        value, gradient = sums
        columns = inputs.columns.at[index].get(mode="clip")
        blocks, pull_back = jax.vjp(
            lambda kernel, columns: select_blocks(kernel, columns, index), inputs.kernels, columns
        )
        values, cotangents = jax.vmap(lambda *x: _differentiate_group(*x, start))(*blocks)  # pyright: ignore
        kernel, columns = pull_back(cotangents)
        gradient = _Inputs(
            jax.tree.map(jnp.add, gradient.kernels, kernel),
            gradient.columns.at[index].add(columns, mode="drop"),
        )
        return (value + values.sum(), gradient), None

    def compute_information() -> Array:
        index, weights = _sample_groups(groups.columns)

        def select_sample(inputs: _Inputs) -> tuple[Array, Array]:
            return select_blocks(inputs.kernels, inputs.columns.at[index].get(mode="clip"), index)

        roots = jax.vmap(compute_jittered_root)(select_sample(inputs)[0])
        shares = np.where(np.arange(width) < start, 1, 0.5**0.5)[:, None] / CURVATURE_PROBE_COUNT**0.5
        probes = shares * draw_signs(FIXED_SEED, 0, (len(roots), width, CURVATURE_PROBE_COUNT), float)
        solve = functools.partial(jax.scipy.linalg.solve_triangular, roots, lower=True)
        probes = solve(probes, trans="T")

        def compute_features(direction: Array) -> Array:
            block, data = jax.jvp(select_sample, (inputs,), (push_forward(direction)[0],))[1]
            whitened = solve(jnp.concatenate([matmul(block, probes), data[..., None]], 2))
            return (weights[:, None, None] * whitened[:, start:]).ravel()

        features = jax.lax.map(compute_features, jnp.eye(theta.size))
        return matmul(features, features.T)

    chunks = split_into_chunks(groups.columns, width, size)
    (value, gradient), _ = jax.lax.scan(add_chunk, (value + constant, make_zeros(inputs)), chunks)
    curvature = jax.lax.cond(
        needs_curvature, compute_information, lambda: jnp.zeros((theta.size, theta.size))
    )
    # The field's own factor is not needed here, so its test is replaced by that of the data's.
    has_failed = ~jnp.isfinite(value)
    causes = find_input_faults(family.build_problem(theta), system, has_failed, excluded=NOT_DEFINITE)
    assert family.hyperprior is not None
    faults = merge_faults(
        family.hyperprior.faults(), drop_embedding_faults(causes), {NOT_DEFINITE: has_failed}
    )
    (slope,) = jax.linear_transpose(push_forward, theta)((gradient, jnp.ones(())))
    return QuadraticModel(value, slope, curvature, resolution, jnp.asarray(0), faults)


def _differentiate_group(block: Array, data: Array, start: int) -> tuple[Array, tuple[Array, Array]]:
    """Return the log density of the data from `start` on, given the earlier ones, and its gradient."""
    root, size = compute_jittered_root(block), len(data)
    whitened = jax.lax.linalg.triangular_solve(root, data[None], lower=True, transpose_a=True)[0]
    earlier = whitened * (np.arange(size) < start)
    solutions = jax.lax.linalg.triangular_solve(
        root, jnp.vstack([earlier, whitened - earlier, jnp.eye(size)[start:]]), lower=True
    )
    beta, change, rows = solutions[0], solutions[1], solutions[2:]
    value = -jnp.sum(whitened[start:] ** 2 / 2 + jnp.log(jnp.diagonal(root)[start:]))
    # The derivative of `C` is symmetric, so this gradient need not be.
    return value, (jnp.outer(change, beta + change / 2) - matmul(rows.T, rows) / 2, -change)


def _sample_groups(columns: Array) -> tuple[Array, Array]:
    """Return some of the groups, and the root of the number that each represents."""
    count, first = len(columns), CURVATURE_GROUP_COUNT
    if count <= 2 * first:
        return columns, jnp.ones(count)
    edges = np.unique(np.r_[np.arange(first), np.geomspace(first, count, first + 1).round()].astype(int))
    return columns[(edges[:-1] + edges[1:]) // 2], jnp.asarray(np.diff(edges) ** 0.5)
