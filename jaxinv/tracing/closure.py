"""Closure conversion: a user's function as a hashable program and the values that it closes over."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import allow_promotion, jit
from jaxinv.tracing.conversion import MAX_RULE_ORDER, convert_jaxpr
from jaxinv.tracing.evaluation import evaluate_program
from jaxinv.tracing.program import Program


class ClosedFunction(eqx.Module):
    """A function of fixed input shapes whose closed-over arrays and scalars are pytree leaves.

    Attributes:
        constants: The closed-over values.
        program: The operations, which are the static key of compiled code.
        output_structure: The pytree structure of the result.
        perturbed: None except during the index check: see `perturb_result`.
    """

    constants: tuple[Array, ...]
    program: Program = eqx.field(static=True)
    output_structure: Any = eqx.field(static=True)
    perturbed: Bool[Array, ""] | None = None

    def __call__(self, *args: PyTree) -> PyTree:
        flat = _evaluate(self.program, self.constants, self.perturbed, *jax.tree.leaves(args))
        return self.output_structure.unflatten(flat)


_evaluate = jit(evaluate_program, static_argnums=0)


@allow_promotion()
def convert_closure(
    function: Callable[..., PyTree], *shapes: PyTree, differentiable: bool = True
) -> ClosedFunction:
    """Trace `function` at `shapes` without a cache, so that it reads the current closed-over values.

    Its custom derivative rules are traced too, unless `differentiable` is False.
    """
    if isinstance(function, ClosedFunction):
        return function
    jaxpr, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*shapes)
    program, constants = convert_jaxpr(jaxpr, MAX_RULE_ORDER * differentiable)
    copies = {id(x): x for x in constants}
    copies = {address: _copy_constant(x) for address, x in copies.items()}
    return ClosedFunction(tuple(copies[id(x)] for x in constants), program, jax.tree.structure(outputs))


def _copy_constant(x: Any) -> Any:
    """Copy a NumPy constant, since a device array may share memory that the caller later overwrites."""
    if isinstance(x, jax.Array):
        return x
    return jax.device_put(np.array(x)) if np.ndim(x) else np.array(x)
