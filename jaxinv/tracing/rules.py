"""Trace the rule of a `custom_jvp` or `custom_vjp` call, which JAX itself traces only when it is needed.

By then a compiled program may have been reused for another function with the same body.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import partial_eval

from jaxinv.core.arrays import count_reals, flatten, unflatten


class CustomRule(NamedTuple):
    """A call with its own derivative.

    Attributes:
        body: The function itself.
        closed_count: How many leading operands it closes over. The rule does not cover them.
        is_reverse: Whether the rule is a `custom_vjp`.
    """

    body: core.Jaxpr
    closed_count: int
    is_reverse: bool


class TracedRule(NamedTuple):
    """The derivative of a call in its operands at `indices`.

    Attributes:
        kind: The meaning of `derivative`.
            `"custom_jvp"`: a jaxpr from the operands and those tangents to the tangents of the inexact
            results. A backward rule is transposed to this where JAX can do that.
            `"external"`: a jaxpr from the operands and a flat cotangent to a flat cotangent.
            `"nondifferentiable"`: the tracing error, which is raised only if the call is differentiated.
    """

    kind: str
    indices: tuple[int, ...]
    derivative: core.Jaxpr | str


def find_custom_rule(eqn: core.JaxprEqn) -> CustomRule | None:
    """Return the rule of `eqn`, also under the flags `jax_custom_vjp3` and `jax_custom_jvp3`."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return CustomRule(params["call_jaxpr"], params["num_consts"], name == "custom_vjp_call")
    call = params.get("_prim")
    if call is not None and (name := type(call).__name__) in ("CustomJVPTraced", "CustomVJPTraced"):
        return CustomRule(
            call.traced.jaxpr, len(jax.tree.leaves(call.in_avals[0])), name == "CustomVJPTraced"
        )
    return None


def find_inexact(values: Sequence[Any], start: int = 0) -> list[int]:
    """Return the indices, from `start`, of the arrays or abstract values that can have a derivative."""
    return [i for i in range(start, len(values)) if jnp.issubdtype(values[i].dtype, jnp.inexact)]


def restrict_function(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], indices: Sequence[int]
) -> Callable[[Sequence[Array]], list[Array]]:
    """Return the inexact results of `function` as a function of the operands at `indices`."""

    def call_restricted(values: Sequence[Array]) -> list[Array]:
        replaced = dict(zip(indices, values, strict=True))
        results = function(*(replaced.get(i, x) for i, x in enumerate(operands)))
        return [results[i] for i in find_inexact(results)]

    return call_restricted


def bind_equation(eqn: core.JaxprEqn) -> core.Jaxpr:
    """Return a jaxpr that contains only `eqn`."""
    return _trace_pruned(
        lambda *operands: _evaluate_equation(eqn, *operands), *(atom.aval for atom in eqn.invars)
    )


def trace_rule(eqn: core.JaxprEqn, indices: tuple[int, ...], is_reverse: bool) -> TracedRule:
    """Trace the derivative of `eqn` in the operands at `indices`, or in those that its rule allows."""
    rule = _trace_derivative(eqn, indices, is_reverse)
    if isinstance(rule.derivative, str) and len(indices) > 1:
        rules = (_trace_derivative(eqn, (i,), is_reverse) for i in indices)
        if supported_indices := tuple(x.indices[0] for x in rules if not isinstance(x.derivative, str)):
            return _trace_derivative(eqn, supported_indices, is_reverse)
    return rule


def _trace_derivative(eqn: core.JaxprEqn, indices: tuple[int, ...], is_reverse: bool) -> TracedRule:
    avals, results = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    outputs = [results[i] for i in find_inexact(results)]

    def restrict_equation(operands: Sequence[Array]) -> tuple[Callable[..., Any], list[Array]]:
        return restrict_function(lambda *x: _evaluate_equation(eqn, *x), operands, indices), [
            operands[i] for i in indices
        ]

    def push_forward(operands: Sequence[Array], tangents: list[Array]) -> list[Array]:
        function, primals = restrict_equation(operands)
        if not is_reverse:
            return jax.jvp(function, (primals,), (tangents,))[1]
        values, backward = jax.vjp(function, primals)
        return jax.linear_transpose(lambda y: backward(y)[0], values)(tangents)[0]

    def pull_back(operands: Sequence[Array], cotangent: Array) -> Array:
        function, primals = restrict_equation(operands)
        value, backward = jax.vjp(lambda x: flatten(function(unflatten(primals, x))), flatten(primals))
        return backward(cotangent.astype(value.dtype))[0]

    # A rule is the user's code, and transposing it may fail in any primitive with any exception.
    try:
        return TracedRule(
            "custom_jvp", indices, _trace_pruned(push_forward, avals, [avals[i] for i in indices])
        )
    except Exception as error:
        failure = error
    if is_reverse:
        try:
            dtype = jnp.finfo(jnp.result_type(*(aval.dtype for aval in outputs))).dtype  # pyright: ignore
            cotangent = jax.ShapeDtypeStruct((count_reals(outputs),), dtype)
            return TracedRule("external", indices, _trace_pruned(pull_back, avals, cotangent))
        except Exception as error:
            failure = error
    return TracedRule("nondifferentiable", indices, f"{type(failure).__name__}: {failure}")


def _evaluate_equation(eqn: core.JaxprEqn, *operands: Array) -> list[Array]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _trace_pruned(function: Callable[..., Any], *avals: Any) -> core.Jaxpr:
    """Trace without dead code, such as the function's own value in its rule."""
    jaxpr = jax.make_jaxpr(function)(*avals)
    is_required = [False] * len(jaxpr.consts) + [True] * len(jaxpr.invars)
    pruned, is_kept = partial_eval.dce_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr), True, is_required)
    return pruned.with_consts([x for x, keep in zip(jaxpr.consts, is_kept, strict=False) if keep])
