"""Copies and caches for frozen Equinox modules."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

from jaxinv.core.arrays import is_traced


def assemble_module[T: eqx.Module](cls: type[T], **fields: Any) -> T:
    """Return an instance of `cls` with these values for all its fields, without running `__init__`."""
    module = object.__new__(cls)
    for field in dataclasses.fields(cls):
        object.__setattr__(module, field.name, fields[field.name])
    return module


def get_fields(module: eqx.Module) -> dict[str, Any]:
    """Return the value of each field of `module`, static ones included."""
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def replace_fields[T: eqx.Module](module: T, **changes: Any) -> T:
    """Return a copy of `module` with these fields. Unlike `dataclasses.replace` it skips `__init__`."""
    return assemble_module(type(module), **get_fields(module) | changes)


@jax.tree_util.register_pytree_node_class
class ValueCache:
    """Values that a result computes on first use.

    It is a pytree without leaves, so a mapped copy is empty.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`. A traced value is not stored, since it would outlive its trace."""
        if key in self._values:
            return self._values[key]
        value = compute()
        if not is_traced(value):
            self._values[key] = value
        return value

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, metadata: None, leaves: tuple[()]) -> "ValueCache":
        return cls()
