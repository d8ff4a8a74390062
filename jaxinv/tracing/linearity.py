"""Static analysis of a jaxpr: whether a function is constant, pointwise or affine."""

import enum
from collections.abc import Callable, Sequence

import jax
import jax.core
import numpy as np
from jax.extend import core

from jaxinv.core.arrays import PyTree
from jaxinv.tracing.program import CALLS


class Linearity(enum.IntEnum):
    """The property that static analysis proves of a function. Each member includes those before it."""

    CONSTANT = 0
    POINTWISE = 1
    """Affine, and each output depends on at most one input, so that `J^T W J` is diagonal."""
    AFFINE = 2
    UNKNOWN = 3


_SUM_PRIMITIVES = {"add", "add_any", "sub", "complex"}
_ELEMENTWISE_PRIMITIVES = {"neg", "conj", "real", "imag", "copy", "copy_p", "reshard", "sharding_constraint"}
_LAYOUT_PRIMITIVES = {
    "reshape",
    "squeeze",
    "expand_dims",
    "transpose",
    "rev",
    "slice",
    "split",
    "broadcast_in_dim",
}
_MIXING_PRIMITIVES = {
    "fft",
    "reduce_sum",
    "cumsum",
    "concatenate",
    "stack",
    "unstack",
    "pad",
    "tile",
    "reduce_window_sum",
}
_BILINEAR_PRIMITIVES = {"dot_general", "conv_general_dilated", "bcoo_dot_general", "linear_pair"}
_INDEXING_PRIMITIVES = {
    "gather",
    "dynamic_slice",
    "dynamic_update_slice",
    "scatter",
    "scatter-add",
    "scatter_add",
}


def classify_linearity(function: Callable[[PyTree], PyTree], shapes: PyTree) -> Linearity:
    """Return what the primitives in `function` prove. `UNKNOWN` does not imply that it is nonlinear."""
    jaxpr = jax.make_jaxpr(lambda x: function(x))(shapes)
    inputs = [(Linearity.POINTWISE, variable) for variable in jaxpr.invars]
    return max((kind for kind, _ in _propagate_jaxpr(jaxpr, inputs)), default=Linearity.CONSTANT)


# A value's linearity, and a token that pointwise values share if their entries are aligned.
type _ValueState = tuple[Linearity, object]
_CONSTANT_STATE: _ValueState = (Linearity.CONSTANT, None)


def _propagate_jaxpr(jaxpr: core.Jaxpr, inputs: Sequence[_ValueState]) -> list[_ValueState]:
    states = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_state(atom: core.Var | core.Literal) -> _ValueState:
        return _CONSTANT_STATE if isinstance(atom, core.Literal) else states.get(atom, _CONSTANT_STATE)

    for eqn in jaxpr.eqns:
        states.update(
            zip(eqn.outvars, _propagate_equation(eqn, [get_state(atom) for atom in eqn.invars]), strict=True)
        )
    return [get_state(atom) for atom in jaxpr.outvars]


def _propagate_equation(eqn: core.JaxprEqn, states: list[_ValueState]) -> list[_ValueState]:
    name, varying_states = eqn.primitive.name, [state for state in states if state[0]]
    if not varying_states:
        return [_CONSTANT_STATE] * len(eqn.outvars)
    # `CALLS` excludes calls with a custom rule, which may contradict an affine body.
    if name in CALLS:
        return _propagate_jaxpr(next(core.jaxprs_in_params(eqn.params)), states)
    kind, layout = max(kind for kind, _ in varying_states), varying_states[0][1]
    is_inexact = all(jax.dtypes.issubdtype(out.aval.dtype, np.inexact) for out in eqn.outvars)  # pyright: ignore
    is_scaling = name in ("mul", "convert_element_type") or (name == "div" and not states[1][0])
    if not is_inexact:
        kind = Linearity.UNKNOWN
    elif (
        name in _SUM_PRIMITIVES | _ELEMENTWISE_PRIMITIVES
        or name == "select_n"
        or (is_scaling and len(varying_states) == 1)
    ):
        if any(other is not layout for _, other in varying_states):
            kind = max(kind, Linearity.AFFINE)
    elif name in _LAYOUT_PRIMITIVES or (name == "gather" and len(varying_states) == 1):
        return [(kind, object()) for _ in eqn.outvars]
    elif (
        name in _MIXING_PRIMITIVES | _INDEXING_PRIMITIVES
        or (name in _BILINEAR_PRIMITIVES and len(varying_states) == 1)
        or (name == "custom_linear_solve" and not any(k for k, _ in states[: -len(eqn.outvars)]))
    ):
        kind = max(kind, Linearity.AFFINE)
    else:
        kind = Linearity.UNKNOWN
    return [(kind, layout)] * len(eqn.outvars)
