"""Evaluate a converted `custom_jvp` or `custom_vjp` call, with the derivative that `trace_rule` found."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxinv.core.arrays import flatten, get_shapes, unflatten
from jaxinv.core.compilation import allow_promotion
from jaxinv.tracing.external import push_forward_external
from jaxinv.tracing.rules import find_inexact, restrict_function

CLOSED_OVER_MESSAGE = (
    "A custom_vjp function is differentiated in an array that it closes over. "
    "Pass that array as an argument, and return its cotangent from the backward rule."
)


class CustomCall(NamedTuple):
    """A function and its rule. Both take all `inputs`: their constants, then the call's operands.

    Attributes:
        kind: See `TracedRule`.
        body: The function itself.
        rule: The derivative, which takes the tangents or the cotangent after the inputs.
        arguments: The indices of the inputs that the rule covers.
        message: The error from tracing the rule, or an empty string.
    """

    kind: str
    body: Callable[..., list[Array]]
    rule: Callable[..., list[Array]]
    arguments: list[int]
    message: str

    def evaluate(self, inputs: list[Array]) -> list[Array]:
        """Return `body(*inputs)`, differentiable in forward and in reverse mode."""
        call = jax.custom_jvp(lambda inputs: self.body(*inputs))

        @allow_promotion()
        def differentiate(
            primals: tuple[list[Array]], tangents: tuple[list[Any]]
        ) -> tuple[list[Array], list[Any]]:
            results = call(*primals)
            result_tangents: list[Any] = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results]
            if terms := self._push_forward(primals[0], tangents[0], results):
                for i, *parts in zip(find_inexact(results), *terms, strict=True):
                    result_tangents[i] = sum(parts[1:], parts[0])
            return results, result_tangents

        call.defjvp(differentiate, symbolic_zeros=True)
        return call(inputs)

    def _push_forward(
        self, inputs: list[Array], tangents: list[Any], results: list[Array]
    ) -> list[list[Array]]:
        """Return the terms that sum to the tangents of the inexact results."""
        active_indices = [i for i in find_inexact(inputs) if not isinstance(tangents[i], SymbolicZero)]
        closed_indices, terms = [i for i in active_indices if i not in self.arguments], []
        if active_indices and self.kind == "nondifferentiable":
            raise TypeError(f"A function's custom derivative rule failed. {self.message}")
        if closed_indices and self.kind == "external":
            raise TypeError(CLOSED_OVER_MESSAGE)
        # JAX would treat the closed-over inputs as constants, so differentiate the body for them.
        if closed_indices:
            function = restrict_function(self.body, inputs, closed_indices)
            terms.append(
                jax.jvp(
                    function, ([inputs[i] for i in closed_indices],), ([tangents[i] for i in closed_indices],)
                )[1]
            )
        if active_indices == closed_indices:
            return terms
        argument_tangents = [
            tangents[i] if i in active_indices else jnp.zeros_like(inputs[i]) for i in self.arguments
        ]
        if self.kind == "external":
            return [self._push_forward_external(inputs, argument_tangents, results)]
        return [*terms, self.rule(*inputs, *argument_tangents)]

    def _push_forward_external(
        self, inputs: list[Array], argument_tangents: list[Array], results: list[Array]
    ) -> list[Array]:
        arguments = self.arguments
        values, outputs = [inputs[i] for i in arguments], [results[i] for i in find_inexact(results)]
        shapes = get_shapes(values)

        def evaluate_flat(x: Array, *constant_inputs: Array) -> Array:
            return flatten(restrict_function(self.body, constant_inputs, arguments)(unflatten(shapes, x)))

        def pull_back(x: Array, cotangent: Array, *constant_inputs: Array) -> Array:
            return restrict_function(self.rule, [*constant_inputs, cotangent], arguments)(
                unflatten(shapes, x)
            )[0]

        point, constant_inputs = (flatten(values), flatten(outputs)), jax.lax.stop_gradient(inputs)
        return unflatten(
            outputs,
            push_forward_external(
                evaluate_flat, pull_back, *point, flatten(argument_tangents), constant_inputs
            ),
        )
