"""Linear maps with an explicit transpose, for cases where the automatic one is slow or needs much memory.

Unlike `jax.custom_vjp`, this keeps forward mode, higher derivatives and `jax.linear_transpose`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxinv.core.compilation import allow_promotion

type LinearMap = Callable[..., Array]
"""A function `f(x, *parameters)` that is linear in `x`."""

get_cached_partial: Callable[..., LinearMap] = functools.cache(functools.partial)
"""A `functools.partial` that returns one object for equal arguments, so that compiled code is reused."""

_linear_pair_p = Primitive("linear_pair")


def apply_linear_pair(forward: LinearMap, backward: LinearMap, x: Array, *parameters: Array) -> Array:
    """Return `forward(x, *parameters)`, whose transpose in `x` is `backward(y, *parameters)`."""
    return _linear_pair_p.bind(x, *parameters, forward=forward, backward=backward)


@allow_promotion()
def _evaluate(*args: Array, forward: LinearMap, backward: LinearMap) -> Array:
    return forward(*args)


@allow_promotion()
def _infer_output_type(
    *args: jax.core.AbstractValue, forward: LinearMap, backward: LinearMap
) -> jax.core.AbstractValue:
    return jax.make_jaxpr(forward)(*args).out_avals[0]


@allow_promotion()
def _jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], **maps: LinearMap) -> tuple[Array, Array]:
    terms = []
    if not isinstance(tangents[0], ad.Zero):
        terms.append(_linear_pair_p.bind(tangents[0], *primals[1:], **maps))
    if parameter_tangents := {i: t for i, t in enumerate(tangents) if i and not isinstance(t, ad.Zero)}:

        def apply_with_parameters(replacements: dict[int, Array]) -> Array:
            return maps["forward"](*(replacements.get(i, primal) for i, primal in enumerate(primals)))

        terms.append(
            jax.jvp(
                apply_with_parameters, ({i: primals[i] for i in parameter_tangents},), (parameter_tangents,)
            )[1]
        )
    return _linear_pair_p.bind(*primals, **maps), functools.reduce(jnp.add, terms)


def _transpose_rule(
    y: Any, x: Any, *parameters: Array, forward: LinearMap, backward: LinearMap
) -> list[Array | None]:
    return [
        apply_linear_pair(backward, forward, ad.instantiate_zeros(y), *parameters),
        *[None] * len(parameters),
    ]


def _apply_vmapped(function: LinearMap, axes: tuple[int | None, ...], *args: Array) -> Array:
    return jax.vmap(function, axes)(*args)


def _batching_rule(
    axis_data: Any,
    args: Sequence[Array],
    axes: Sequence[int | None],
    *,
    forward: LinearMap,
    backward: LinearMap,
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return apply_linear_pair(forward, backward, *args), None
    x = jnp.broadcast_to(args[0], (axis_data.size, *args[0].shape)) if axes[0] is None else args[0]
    forward, backward = (get_cached_partial(_apply_vmapped, f, (0, *axes[1:])) for f in (forward, backward))
    return apply_linear_pair(forward, backward, jnp.moveaxis(x, axes[0] or 0, 0), *args[1:]), 0


_linear_pair_p.def_impl(_evaluate)
_linear_pair_p.def_abstract_eval(_infer_output_type)
mlir.register_lowering(_linear_pair_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_pair_p] = _jvp_rule
ad.primitive_transposes[_linear_pair_p] = _transpose_rule
batching.fancy_primitive_batchers[_linear_pair_p] = _batching_rule
