"""Identify the code that an equation was traced from: the user's, JAX's or this library's."""

import dis
import functools
import os
import types

import jax
from jax.extend import core

from jaxinv.core.compilation import NAME_PREFIX

_JAX_DIRECTORY = os.path.join(os.path.dirname(jax.__file__), "_src")


def is_library_call(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` calls one of this library's compiled functions."""
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(NAME_PREFIX)


def is_jax_call(eqn: core.JaxprEqn) -> bool:
    """Return whether `eqn` calls one of JAX's own compiled functions, such as `jnp.where`."""
    if eqn.primitive.name != "jit":
        return False
    return (eqn.params["jaxpr"].debug_info.func_filename or "").startswith(_JAX_DIRECTORY)


def find_index_call(eqn: core.JaxprEqn) -> tuple[str, bool] | None:
    """If a user's `x.at[index].method(...)` made `eqn`, return the method and whether it passed `mode=`.

    A jaxpr does not record this: `mode="drop"` gives the same scatter as the default, and `mode="clip"`
    with a scalar index the same slice.
    """
    traceback, callee = eqn.source_info.traceback, ""
    for code, offset in zip(*(traceback.raw_frames() if traceback else ((), ())), strict=True):
        if not code.co_filename.startswith(_JAX_DIRECTORY):
            owner, _, method = callee.partition(".")
            return (method, _has_mode_keyword(code, offset)) if owner == "_IndexUpdateRef" else None
        callee = code.co_qualname
    return None


@functools.lru_cache
def _has_mode_keyword(code: types.CodeType, offset: int) -> bool:
    """Return whether the call at this bytecode offset has a keyword `mode`. The names precede the call."""
    names = [item.argval for item in dis.get_instructions(code) if item.offset <= offset][-2]
    return isinstance(names, tuple) and "mode" in names
