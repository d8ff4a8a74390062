"""Convert a jaxpr, with every nested jaxpr and derivative rule, to a `Program`, and hoist its constants.

Arrays and scalars become constants of the outermost program, so a new value causes no recompilation.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend import core

from jaxinv.tracing.indices import is_unchecked_index
from jaxinv.tracing.keys import IdentityKey, make_key
from jaxinv.tracing.program import CALLS, Body, Operation, Program, iterate_equations
from jaxinv.tracing.rules import bind_equation, find_custom_rule, find_inexact, trace_rule
from jaxinv.tracing.sources import is_jax_call, is_library_call

# The highest derivative order that uses custom rules; higher orders differentiate the body. Rules are often
# recursive, so a limit is needed, and this one is chosen to cover the gradient of a Hessian.
MAX_RULE_ORDER = 3
# The exponents that stay literal, because XLA then replaces `pow` with cheaper operations.
LITERAL_EXPONENTS = (-1, -0.5, 0.5, 1, 2, 3)


class Conversion(NamedTuple):
    """A program and the values of its constants."""

    program: Program
    constants: list[Any]


_converted_calls: weakref.WeakKeyDictionary[core.Jaxpr, dict[Hashable, Conversion]]
_converted_calls = weakref.WeakKeyDictionary()


def convert_jaxpr(jaxpr: core.Jaxpr, order: int = MAX_RULE_ORDER, hoist: bool = True) -> Conversion:
    """Convert `jaxpr`, with its derivative rules up to `order`. Scalars stay literal unless `hoist`."""
    if any(eqn.primitive.name == "new_ref" for eqn in jaxpr.eqns):
        # `jax.linear_transpose` fails on mutable arrays, and JAX has no public way to remove them.
        from jax._src.state.discharge import discharge_state

        jaxpr = discharge_state(jaxpr, should_discharge=False, lower=False)
    builder = _ProgramBuilder(order, hoist)
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        builder.indices[variable] = builder.add_constant(value)
    builder.define_variables(jaxpr.invars)
    for eqn in jaxpr.eqns:
        builder.add_equation(eqn)
    outputs = tuple(builder.get_atom_index(atom) for atom in jaxpr.outvars)
    flags = builder.has_indexing, builder.needs_dot_test
    return Conversion(Program(tuple(builder.operations), outputs, *flags), builder.constants)


class _ProgramBuilder:
    """The state of one jaxpr's conversion."""

    def __init__(self, order: int, hoist: bool) -> None:
        self.order, self.hoist = order, hoist
        self.constants: list[Any] = []
        self.operations: list[Operation] = []
        self.indices: dict[core.Var, int] = {}
        self.value_count = 0
        self.has_indexing = self.needs_dot_test = False

    def define_variables(self, variables: Sequence[core.Var]) -> None:
        for variable in variables:
            self.indices[variable] = self.value_count
            self.value_count += 1

    def add_constant(self, value: Any) -> int:
        # A rule may close over a value that the function itself computes. Its trace has ended by now.
        variable = getattr(value, "val", None) if isinstance(value, jax.core.Tracer) else None
        if isinstance(variable, core.Var) and variable in self.indices:
            return self.indices[variable]
        self.constants.append(value)
        return ~(len(self.constants) - 1)

    def get_atom_index(self, atom: Any, is_exponent: bool = False) -> int:
        """Return the index of a variable or of a literal."""
        if not isinstance(atom, core.Literal):
            return self.indices[atom]
        value = np.asarray(atom.val, atom.aval.dtype)  # pyright: ignore
        if value.ndim or (self.hoist and not (is_exponent and value in LITERAL_EXPONENTS)):
            return self.add_constant(value)
        self.operations.append(
            Operation("literal", (), {"value": value}, (value.dtype, value.tobytes()), None)
        )
        self.value_count += 1
        return self.value_count - 1

    def add_equation(self, eqn: core.JaxprEqn) -> None:
        is_power = eqn.primitive.name == "pow"
        operands = tuple(self.get_atom_index(atom, is_power and i == 1) for i, atom in enumerate(eqn.invars))
        kind, params, conversions = self._convert_equation(eqn)
        bodies = []
        for program, constants in conversions:
            bodies.append(Body(program, tuple(map(self.add_constant, constants))))
            self.has_indexing |= program.has_indexing
            self.needs_dot_test |= program.needs_dot_test
        # The library's jit returns the same jaxpr for the same arguments' types.
        key = IdentityKey(params["jaxpr"]) if is_library_call(eqn) else make_key(params, _make_jaxpr_key)
        self.operations.append(Operation(kind, operands, params, key, eqn.ctx, tuple(bodies)))
        self.define_variables(eqn.outvars)

    def _convert_equation(self, eqn: core.JaxprEqn) -> tuple[Any, dict[str, Any], list[Conversion]]:
        """Return the operation's kind, its parameters and its bodies."""
        name, params = eqn.primitive.name, eqn.params

        def convert_bodies(kind: str, jaxprs: Sequence[core.Jaxpr], **options: Any) -> Any:
            return kind, options, [convert_jaxpr(jaxpr, self.order, self.hoist) for jaxpr in jaxprs]

        if is_library_call(eqn):
            return eqn.primitive, params, []
        if is_unchecked_index(eqn):
            self.has_indexing = True
            return "index", {"primitive": eqn.primitive, "params": params}, []
        if name in CALLS:
            (jaxpr,), options = (
                core.jaxprs_in_params(params),
                (self.order, self.hoist and not is_jax_call(eqn)),
            )
            cache = _converted_calls.setdefault(jaxpr, {})
            if options not in cache:
                cache[options] = convert_jaxpr(jaxpr, *options)
            return "call", {}, [cache[options]]
        if name == "remat2" or type(params.get("_prim")).__name__ == "RematTraced":
            params = params["_prim"].params if "_prim" in params else params
            prevent_cse = bool(np.any(params["prevent_cse"]))
            return convert_bodies(
                "checkpoint", [params["jaxpr"]], policy=params["policy"], prevent_cse=prevent_cse
            )
        if name == "scan":
            constants, carry, _ = params["ft_in"].update(eqn.invars).unpack()
            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            return convert_bodies("scan", [params["jaxpr"]], counts=(len(constants), len(carry)), **options)
        if name == "while":
            counts = params["cond_nconsts"], params["body_nconsts"]
            return convert_bodies("while", [params["cond_jaxpr"], params["body_jaxpr"]], counts=counts)
        if name == "cond" and not params.get("branches_platforms"):
            return convert_bodies("cond", params["branches"])
        if name == "custom_linear_solve":
            matvec, _, solve, transposed = params["jaxprs"]
            jaxprs = [matvec, solve] if transposed is None else [matvec, solve, transposed]
            symmetric = params["jaxprs"].vecmat is matvec
            return convert_bodies(
                "linear_solve", jaxprs, counts=tuple(params["const_lengths"]), symmetric=symmetric
            )
        if rule := find_custom_rule(eqn):
            return self._convert_rule(
                eqn, lambda: convert_jaxpr(rule.body, self.order, self.hoist), *rule[1:]
            )
        # Dense solvers apply `vmap` to a response.
        if name == "pure_callback" and params["vmap_method"] is None:
            params = params | {"vmap_method": "sequential"}
        nested = list(iterate_equations(eqn))[1:]
        # Indexing inside an unconverted primitive cannot be perturbed, so the dot test checks it.
        self.needs_dot_test |= any(map(is_unchecked_index, nested))
        if self.order and any(inner.primitive.name == "custom_vjp_call" for inner in nested):
            return self._convert_rule(eqn, lambda: convert_jaxpr(bind_equation(eqn), 0), 0, True)
        return eqn.primitive, params, []

    def _convert_rule(
        self, eqn: core.JaxprEqn, convert_body: Callable[[], Conversion], closed_count: int, is_reverse: bool
    ) -> tuple[str, dict[str, Any], list[Conversion]]:
        body = convert_body()
        if not self.order:
            return "call", {}, [body]
        self.needs_dot_test |= is_reverse
        arguments = find_inexact([atom.aval for atom in eqn.invars], closed_count)
        # Inside a rule, JAX no longer records which operands a call closes over.
        if self.order < MAX_RULE_ORDER:
            is_constant = [isinstance(x, core.Var) and self.indices[x] < 0 for x in eqn.invars]
            arguments = [i for i in arguments if not is_constant[i]]
        kind, arguments, traced = trace_rule(eqn, tuple(arguments), is_reverse)
        if isinstance(traced, str):
            return kind, {"message": traced}, [body]
        order = self.order - 1 if kind == "custom_jvp" else 0
        return kind, {"arguments": arguments}, [body, convert_jaxpr(traced, order, self.hoist)]


def _make_jaxpr_key(jaxpr: core.Jaxpr) -> Hashable:
    """Return the key of a jaxpr that stays inside its primitive. The key includes its constants' values."""
    program, constants = convert_jaxpr(jaxpr, hoist=False)

    def make_constant_key(x: Any) -> Hashable:
        if isinstance(x, jax.Array | jax.core.Tracer):
            return IdentityKey(x)
        return np.shape(x), np.asarray(x).dtype, hashlib.sha256(np.asarray(x).tobytes()).digest()

    return program, tuple(jaxpr.in_avals), tuple(map(make_constant_key, constants))
