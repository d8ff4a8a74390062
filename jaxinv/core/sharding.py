"""The mesh of devices that `jax.set_mesh` has set, and the two axes of it that have a meaning here."""

from collections.abc import Callable

import jax
from jax import Array

from jaxinv.core.arrays import PyTree

GRID_AXIS = "grid"  # divides a field along its first axis
SAMPLE_AXIS = "samples"  # divides samples, and any other independent solves


def count_devices(axis: str) -> int:
    """Return the number of devices along the mesh axis `axis`, or 1 if there is no such axis."""
    mesh = jax.sharding.get_abstract_mesh()
    if axis in mesh.explicit_axes:
        raise ValueError(
            f"The mesh axis {axis!r} must leave the layout to the compiler. "
            "Make the mesh with jax.make_mesh(..., axis_types=(jax.sharding.AxisType.Auto, ...))."
        )
    return mesh.shape[axis] if axis in mesh.auto_axes else 1


def shard_field(field: Array) -> Array:
    """Shard `field` along the grid axis. One that does not depend on the data would be replicated."""
    return (
        jax.lax.with_sharding_constraint(field, jax.P(GRID_AXIS)) if count_devices(GRID_AXIS) > 1 else field
    )


def is_sharded(tree: PyTree) -> bool:
    """Whether the compiler may divide any of these arrays among devices."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)


def map_shards(function: Callable[[PyTree], PyTree], axis: str, spec: jax.P) -> Callable[[PyTree], PyTree]:
    """Return the function that applies `function` to each device's shard, as `spec` defines them."""
    return jax.shard_map(function, in_specs=(spec,), out_specs=spec, axis_names={axis}, check_vma=False)
