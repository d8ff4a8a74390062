"""A choice of code by the platform being lowered, which costs a CPU nothing.

`lax.platform_dependent` traces every branch, and the vectorised branch of a solver takes up to two seconds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import allow_promotion

_platform_call_p = core.Primitive("platform_call")
_platform_call_p.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _DeferredBranch:
    """A function of flat arrays, and the precision in which to trace it."""

    function: Callable[..., Sequence[Array]] = dataclasses.field(repr=False)
    is_x64: bool

    def __call__(self, *operands: Array) -> Sequence[Array]:
        with jax.enable_x64(self.is_x64), allow_promotion():
            return self.function(*operands)


def run_on_platform(*args: PyTree, cpu: Callable[..., PyTree], default: Callable[..., PyTree]) -> PyTree:
    """Like `lax.platform_dependent`, but trace `default` only for a derivative or another platform.

    Neither function may close over a traced value: see `hoist_constants`.
    """
    operands, structure = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(cpu, return_shape=True)(*args)
    deferred = _DeferredBranch(
        lambda *x: jax.tree.leaves(default(*structure.unflatten(x))), jax.config.read("jax_enable_x64")
    )
    return jax.tree.structure(shapes).unflatten(_platform_call_p.bind(*operands, cpu=jaxpr, default=deferred))


def hoist_constants(
    function: Callable[..., PyTree], *args: PyTree
) -> tuple[Callable[..., PyTree], list[Array]]:
    """Return `f` and `constants` with `f(constants, *args) = function(*args)`, where `f` is free of arrays.

    Unlike `jax.closure_convert`, it hoists integers too.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    structure = jax.tree.structure(shapes)

    def evaluate(constants: list[Array], *args: PyTree) -> PyTree:
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))

    return evaluate, list(jaxpr.consts)


def _evaluate_both(*operands: Array, cpu: core.Jaxpr, default: _DeferredBranch) -> Sequence[Array]:
    return jax.lax.platform_dependent(*operands, cpu=core.jaxpr_as_fun(cpu), default=default)


def _jvp_rule(primals: Sequence[Array], tangents: Sequence[Any], **branches: Any) -> Any:
    perturbed = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def evaluate(replacements: dict[int, Array]) -> Sequence[Array]:
        return _evaluate_both(*(replacements.get(i, x) for i, x in enumerate(primals)), **branches)

    return jax.jvp(evaluate, ({i: primals[i] for i in perturbed},), (perturbed,))


def _batching_rule(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], cpu: core.Jaxpr, default: Any
) -> tuple[Sequence[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return _platform_call_p.bind(*operands, cpu=cpu, default=default), [None] * len(cpu.out_avals)
    vectorise = functools.partial(jax.vmap, in_axes=tuple(axes))
    results = run_on_platform(*operands, cpu=vectorise(core.jaxpr_as_fun(cpu)), default=vectorise(default))
    return results, [0] * len(results)


# Its lowering traces the branch again, which expands any high-level primitive, such as `searchsorted`.
_platform_call_p.is_high = lambda *_, **__: False
_platform_call_p.def_impl(_evaluate_both)
_platform_call_p.def_effectful_abstract_eval(lambda *_, cpu, default: (cpu.out_avals, cpu.effects))
mlir.register_lowering(_platform_call_p, mlir.lower_fun(lambda *x, cpu, default: default(*x)))
mlir.register_lowering(
    _platform_call_p, mlir.lower_fun(lambda *x, cpu, default: core.jaxpr_as_fun(cpu)(*x)), platform="cpu"
)
ad.primitive_jvps[_platform_call_p] = _jvp_rule
batching.fancy_primitive_batchers[_platform_call_p] = _batching_rule
