"""Lookup of the fields in a composite prior, and replacement of their embeddings."""

import collections
from typing import Any

import jax
import numpy as np

from jaxinv.core.arrays import PyTree
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.fields.grid_field import GridModel
from jaxinv.fields.point_factor import order_points
from jaxinv.priors.model import JointModel, MappedModel, ModelLike
from jaxinv.spaces.embedding import DenseGrid, compute_latent_shape
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import rebuild_grid
from jaxinv.spaces.points import PointSet

type FieldPath = tuple[str, ...]
"""The keys of the nested dicts that lead to a field, and to its latents."""


def find_parts(prior: Any) -> dict[FieldPath, Any]:
    """Return the models nested in any `map` and dicts, in the order of `Model.find_components`."""
    if isinstance(prior, MappedModel | JointModel):
        return find_parts(prior.inner if isinstance(prior, MappedModel) else prior.parts)
    if isinstance(prior, dict):
        return {(key, *path): part for key in sorted(prior) for path, part in find_parts(prior[key]).items()}
    return {(): prior}


def find_fields(prior: Any) -> dict[FieldPath, GridModel]:
    """Return the parts that are real fields on a grid."""
    return {
        path: x
        for path, x in find_parts(prior).items()
        if (x.is_embedded if isinstance(x, CorrelatedField) else isinstance(x, GridModel))
    }


def reorder_points(prior: Any) -> Any:
    """Return `prior` with each field on points in the order that suits the ratios of its present lengths."""

    def reorder(x: Any) -> Any:
        if isinstance(x, CorrelatedField) and isinstance(x.grid, PointSet) and max(x.grid.coordinate_axes):
            return x.replace_grid(order_points(x.grid, x.spectrum))  # pyright: ignore
        return x

    return jax.tree.map(reorder, prior, is_leaf=lambda x: isinstance(x, CorrelatedField))


def replace_grids(prior: Any, grids: dict[FieldPath, Grid]) -> Any:
    """Return `prior` with these embeddings for the fields at these paths."""
    if not grids:
        return prior
    if isinstance(prior, MappedModel):
        return MappedModel(replace_grids(prior.inner, grids), prior.outer)
    if isinstance(prior, JointModel):
        return JointModel(replace_grids(prior.parts, grids))
    if isinstance(prior, dict):
        return {
            key: replace_grids(part, {path[1:]: grid for path, grid in grids.items() if path[0] == key})
            for key, part in prior.items()
        }
    return prior.replace_grid(grids[()]) if isinstance(prior, CorrelatedField) else prior


def copy_grids(prior: ModelLike, source: Any) -> ModelLike:
    """Return `prior` with the embeddings of the corresponding fields of `source`, where the pixels agree."""
    fields, grids = find_fields(prior), {path: field.grid for path, field in find_fields(source).items()}

    def differs_only_in_embedding(first: Grid, second: Grid) -> bool:
        return first != second and rebuild_grid(first, Grid, None) == rebuild_grid(second, Grid, None)

    return replace_grids(
        prior,
        {
            path: grid
            for path, grid in grids.items()
            if path in fields and differs_only_in_embedding(fields[path].grid, grid)
        },
    )


def match_position(prior: Any, position: PyTree) -> Any:
    """Return `prior` with the embeddings of the latents `position`, or shared ones if it is None."""
    if position is None:
        return share_embeddings(prior)
    latents = {path: get_latent(position, path) for path in find_fields(prior)}
    return _match_shapes(prior, {path: np.shape(x) for path, x in latents.items() if x is not None})


def share_embeddings(prior: Any) -> Any:
    """Return a dict of models in which fields on the same pixels share the largest selected embedding.

    Only then can the preconditioner separate them. A `JointModel` is returned unchanged.
    """
    groups: dict[Grid, dict[FieldPath, Grid]] = collections.defaultdict(dict)
    for path, field in find_fields(prior).items() if isinstance(prior, dict) else ():
        groups[rebuild_grid(field.grid, Grid, None)][path] = field.grid
    shapes = {}
    for grids in groups.values():
        if any(type(grid) is not Grid for grid in grids.values()):
            largest = [grid for grid in grids.values() if isinstance(grid, DenseGrid)] or grids.values()
            shape = tuple(map(max, zip(*map(compute_latent_shape, largest), strict=True)))
            shapes |= dict.fromkeys(grids, shape)
    return _match_shapes(prior, shapes)


def _match_shapes(prior: Any, shapes: dict[FieldPath, tuple[int, ...]]) -> Any:
    """Return `prior` with the embeddings whose latents have these `shapes`."""
    fields = {
        path: field
        for path, field in find_fields(prior).items()
        if path in shapes and isinstance(field, CorrelatedField)
    }
    grids = {path: field.match_latents(shapes[path]).grid for path, field in fields.items()}
    return replace_grids(prior, {path: grid for path, grid in grids.items() if grid is not fields[path].grid})


def get_latent(position: PyTree, path: FieldPath) -> Any:
    """Return the entry of `position` at `path`, or None if it has none."""
    for key in path:
        position = position.get(key) if isinstance(position, dict) else None
    return position


def replace_latent(position: PyTree, path: FieldPath, latent: Any) -> PyTree:
    """Return `position` with `latent` at `path`."""
    return position | {path[0]: replace_latent(position[path[0]], path[1:], latent)} if path else latent
