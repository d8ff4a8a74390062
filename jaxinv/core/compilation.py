"""The library's `jit`, and the JAX settings under which its own code is traced."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

NAME_PREFIX = "jaxinv_"
"""Of every function that `jit` compiles, by which `tracing` recognises library code in a user's jaxpr."""

# This level compiles the multigrid solver 10% to 17% faster, and it runs equally fast. Earlier releases of
# JAX refuse compiler options on a nested `jit`.
STAGE_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1} if jax.__version_info__ >= (0, 12, 2) else None


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Use standard rank and dtype promotion in this thread, whatever strict flags the caller has set.

    It is also a decorator. Derivative and batching rules need it, since JAX traces them later.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def match_precision(array: Any) -> Iterator[None]:
    """Compute in the precision of a result's floating-point `array`, whatever the default is now."""
    with jax.enable_x64(jnp.finfo(array.dtype).bits == 64), allow_promotion():
        yield


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit(function, **options)`, traced under `allow_promotion`. Without `function`, a decorator."""
    if function is None:
        return functools.partial(jit, **options)
    wrapper = allow_promotion()(function)
    wrapper.__name__ = NAME_PREFIX + function.__name__
    return jax.jit(wrapper, **options)


def jit_stage(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jit` for a stage of an eager call on a CPU: see `solvers.stages`.

    Inside another `jit` it is the same.
    """
    return jit(function, compiler_options=STAGE_COMPILER_OPTIONS, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _DistinctLeaves:
    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    indices: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """In `leaves`, of each leaf of `structure`."""


def jit_without_copies(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jit_stage` for a result that holds one array several times, each of which XLA would copy."""
    if function is None:
        return functools.partial(jit_without_copies, **options)

    @jit_stage(**options)
    @functools.wraps(function)
    def compute_distinct(*arguments: Any) -> _DistinctLeaves:
        leaves, structure = jax.tree.flatten(function(*arguments))
        distinct = {id(x): x for x in leaves}
        indices = {key: index for index, key in enumerate(distinct)}
        return _DistinctLeaves(list(distinct.values()), structure, tuple(indices[id(x)] for x in leaves))

    @functools.wraps(function)
    def restore_result(*arguments: Any) -> Any:
        result = compute_distinct(*arguments)
        return result.structure.unflatten([result.leaves[index] for index in result.indices])

    return restore_result
