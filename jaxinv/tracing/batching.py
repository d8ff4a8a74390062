"""Batches of solves: sequential on a CPU, vectorised on an accelerator, or divided among devices."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxinv.core.arrays import PyTree, infer_shapes, make_zeros
from jaxinv.core.compilation import allow_promotion
from jaxinv.core.sharding import SAMPLE_AXIS, count_devices, is_sharded
from jaxinv.tracing.platforms import hoist_constants, run_on_platform

# The most unknowns that an accelerator solves for at once: 3 GB with multigrid's 24 arrays in float32.
MAX_GROUP_UNKNOWNS = 2**25


def map_sequentially(
    function: Callable[..., PyTree], prepare: Callable[[PyTree], PyTree] | None = None
) -> Callable[..., PyTree]:
    """On a CPU, `vmap` of this runs one member at a time: it stays in cache and takes only its own steps.

    A batch applies `prepare` to the first argument, once for each run of members in which that is equal.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    @allow_promotion()
    def batch_rule(size: int, batched: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        def run_member(first: PyTree, *rest: PyTree) -> PyTree:
            return function(prepare(first) if prepare else first, *rest)

        if is_sharded(args):
            result = _map_vectorised(run_member, batched, args)
        else:
            result = run_on_platform(
                args,
                cpu=functools.partial(_scan_members, function, prepare, size, batched),
                default=functools.partial(_map_groups, run_member, size, batched),
            )
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def _get_member(batched: list[PyTree], args: tuple[PyTree, ...], i: Array | int) -> list[PyTree]:
    return jax.tree.map(lambda b, x: x[i] if b else x, batched, list(args))


def _scan_members(
    function: Callable[..., PyTree],
    prepare: Callable[[PyTree], PyTree] | None,
    count: int,
    batched: list[PyTree],
    args: tuple[PyTree, ...],
) -> PyTree:
    get_member, run = functools.partial(_get_member, batched, args), map_sequentially(function)
    if prepare is None:
        return jax.lax.map(lambda i: run(*get_member(i)), jnp.arange(count))

    def run_member(last: PyTree, i: Array) -> tuple[PyTree, PyTree]:
        first, *rest = get_member(i)
        is_unchanged = (i > 0) & _are_equal(first, get_member(i - 1)[0])
        prepared = jax.lax.cond(is_unchanged, lambda: last, lambda: prepare(first))
        return prepared, run(prepared, *rest)

    return jax.lax.scan(run_member, make_zeros(infer_shapes(prepare, get_member(0)[0])), jnp.arange(count))[1]


def _map_groups(
    function: Callable[..., PyTree],
    count: int,
    batched: list[PyTree],
    args: tuple[PyTree, ...],
    size: int = 0,
) -> PyTree:
    """Vectorise over equal groups of members in turn. `size` defaults to that of the largest result."""
    size = size or max(
        x.size for x in jax.tree.leaves(infer_shapes(function, *_get_member(batched, args, 0)))
    )
    group_count = math.ceil(count / max(MAX_GROUP_UNKNOWNS // size, 1))
    if group_count == 1:
        return _map_vectorised(function, batched, args)
    groups = _divide_members(count, group_count)
    results = jax.lax.map(
        lambda i: _map_vectorised(function, batched, tuple(_get_member(batched, args, i))), groups
    )
    return _join_members(results, count)


def _divide_members(count: int, group_count: int) -> Array:
    """Return the indices of equal groups. The first members are repeated to fill the last."""
    return (jnp.arange(count + -count % group_count) % count).reshape(group_count, -1)


def _join_members(results: PyTree, count: int) -> PyTree:
    """Invert `_divide_members` on the two leading axes of `results`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], results)


def share_if_equal(build: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """`vmap` of this runs `build` once if all members are equal, as they are when only their data differ."""
    wrapped = custom_vmap(build)

    @wrapped.def_vmap
    @allow_promotion()
    def batch_rule(size: int, batched: list[PyTree], x: PyTree) -> tuple[PyTree, PyTree]:
        if any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(x)):
            raise ValueError(
                "JAX cannot vmap this solver along an explicit mesh axis. Wrap the vmap in "
                "jax.shard_map(..., check_vma=False), or make the mesh with AxisType.Auto."
            )
        build_each = functools.partial(_map_vectorised, build, batched, (x,))
        if is_sharded(x):
            result = build_each()
        else:
            (first,) = _get_member(batched, (x,), 0)
            result = jax.lax.cond(
                _are_equal(x, first), lambda: jax.vmap(build, None, axis_size=size)(first), build_each
            )
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def _map_vectorised(
    function: Callable[..., PyTree], batched: list[PyTree], args: tuple[PyTree, ...]
) -> PyTree:
    return jax.vmap(function, tuple(jax.tree.map(lambda b: 0 if b else None, batched)))(*args)


def _are_equal(a: PyTree, b: PyTree) -> Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda x, y: jnp.all(x == y), a, b))).all()


def map_solves(function: Callable[[PyTree], PyTree], batch: PyTree, size: int) -> PyTree:
    """Map a function of solves with `size` unknowns over `batch`, in the largest groups that are faster."""
    count, devices = len(jax.tree.leaves(batch)[0]), count_devices(SAMPLE_AXIS)
    if devices == 1:
        return _map_on_device(function, batch, size)
    members = jax.lax.with_sharding_constraint(_divide_members(count, devices), jax.P(SAMPLE_AXIS))
    parts = jax.tree.map(lambda x: jnp.asarray(x)[members], batch)
    results = jax.vmap(lambda part: _map_on_device(function, part, size))(parts)
    return _join_members(results, count)


def _map_on_device(function: Callable[[PyTree], PyTree], batch: PyTree, size: int) -> PyTree:
    count = len(jax.tree.leaves(batch)[0])
    run_member, constants = hoist_constants(
        function, infer_shapes(lambda: jax.tree.map(lambda x: x[0], batch))
    )
    batched = [[False] * len(constants), jax.tree.map(lambda _: True, batch)]
    return run_on_platform(
        constants,
        batch,
        cpu=lambda constants, batch: jax.lax.map(functools.partial(run_member, constants), batch),
        default=lambda *args: _map_groups(run_member, count, batched, args, size),
    )
