"""Cache keys for the parameters of an equation, which are equal only if they have the same effect."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend import core

# The depth to which nested functions are compared by content; deeper ones are compared by identity. It is a
# chosen limit that ends the comparison of a recursive function.
MAX_CLOSURE_DEPTH = 8


class IdentityKey:
    """A key that compares by identity, and keeps its object alive so that the address is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and self.value is other.value


class FunctionKey:
    """A key that is equal for Python functions with the same code and the same closed-over objects.

    A host callback is usually a lambda that each trace creates anew. The closures are read at each
    comparison, since a compiled program calls the first function with the current contents of its cells.
    """

    def __init__(self, function: types.FunctionType, depth: int) -> None:
        self.function, self.depth = function, depth

    def __hash__(self) -> int:
        return hash(self.function.__code__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionKey) and self._read_state() == other._read_state()

    def _read_state(self) -> Hashable:
        function = self.function
        # A copy of an empty cell cannot be read, but equals any other empty cell.
        cells = [
            None if cell == types.CellType() else cell.cell_contents for cell in function.__closure__ or ()
        ]
        state = cells, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        keys = tuple(_make_object_key(x, self.depth + 1) for part in state for x in part or ())
        return function.__code__, id(function.__globals__), keys


def make_key(value: Any, make_jaxpr_key: Callable[[core.Jaxpr], Hashable]) -> Hashable:
    """Return the key of a parameter, with `make_jaxpr_key(jaxpr)` for each jaxpr in it."""
    if isinstance(value, core.Jaxpr):
        return make_jaxpr_key(value)
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, tuple | list):
        return tuple(make_key(item, make_jaxpr_key) for item in value)
    if callable(value) and dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]  # wraps a host callback
        return type(value), make_key(fields, make_jaxpr_key)
    if callable(value):
        return _make_object_key(value, 0)
    return value if isinstance(value, Hashable) else IdentityKey(value)


def _make_object_key(value: Any, depth: int) -> Hashable:
    """Return the key of a user's object. A mutable object may change, so it is compared by identity."""
    if isinstance(value, bool | int | float | complex | str):
        return type(value), repr(value)
    if depth < MAX_CLOSURE_DEPTH:
        if isinstance(value, types.FunctionType):
            return FunctionKey(value, depth)
        if isinstance(value, types.MethodType):
            return _make_object_key(value.__func__, depth + 1), IdentityKey(value.__self__)
        if isinstance(value, functools.partial):
            return _make_object_key((value.func, value.args, tuple(value.keywords.items())), depth + 1)
        if type(value) is tuple:
            return tuple(_make_object_key(item, depth + 1) for item in value)
    return IdentityKey(value)
