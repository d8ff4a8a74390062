"""A jaxpr without its constants: a hashable program that is valid for any of their values."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

CALLS = ("jit", "closed_call", "eval_jaxpr")
"""Primitives that only evaluate their one jaxpr."""


class Body(NamedTuple):
    """A nested program, and the indices of its constants among the values of the enclosing one."""

    program: "Program"
    constants: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Operation:
    """One equation of a jaxpr.

    Attributes:
        kind: A primitive to bind or, for an equation with `bodies`, the name of its evaluation rule.
        operands: Indices of values. The inputs come first, then the results; `~i` is constant `i`.
        params: The keyword arguments of the primitive or of the rule.
        key: A hashable substitute for `params` in comparisons.
        context: The equation's JAX settings, such as its mesh.
    """

    kind: core.Primitive | str
    operands: tuple[int, ...]
    params: dict[str, Any] = dataclasses.field(compare=False)
    key: Hashable
    context: Any
    bodies: tuple[Body, ...] = ()


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations on constants and inputs. Equal programs compute the same function.

    Attributes:
        outputs: Indices of values, like `Operation.operands`.
        has_indexing: Whether it reads or writes an array at an index that may be out of range.
        needs_dot_test: Whether its adjoint may differ from the transpose of its derivative.
    """

    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    has_indexing: bool
    needs_dot_test: bool

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.operations, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"<{len(self.operations)} operations>"


def iterate_equations(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yield `eqn` and every equation of every jaxpr nested in it."""
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from iterate_equations(inner)
