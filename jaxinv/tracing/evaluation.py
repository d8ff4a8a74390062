"""Evaluate a `Program` through JAX's own control flow, so that every transformation applies to it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool

from jaxinv.tracing.custom_calls import CustomCall
from jaxinv.tracing.indices import perturb_result
from jaxinv.tracing.program import Operation, Program

type FlatFunction = Callable[..., list[Array]]


def evaluate_program(
    program: Program, constants: Sequence[Array], perturbed: Bool[Array, ""] | None, *inputs: Array
) -> list[Array]:
    """Return the program's outputs. `perturbed` is None except in the index check: see `perturb_result`."""
    values = list(inputs)

    def get_value(index: int) -> Array:
        return constants[~index] if index < 0 else values[index]

    for operation in program.operations:
        operands = [get_value(index) for index in operation.operands]
        body_constants = [[get_value(index) for index in body.constants] for body in operation.bodies]
        with operation.context.manager if operation.context else contextlib.nullcontext():
            values += _evaluate_operation(operation, body_constants, perturbed, operands)
    return [get_value(index) for index in program.outputs]


def _evaluate_operation(
    operation: Operation, body_constants: list[list[Array]], perturbed: Array | None, operands: list[Array]
) -> Sequence[Any]:
    """Return the results of `operation`. `body_constants` holds the constants of each of its bodies."""
    kind, params = operation.kind, operation.params
    if kind == "literal":
        return [params["value"]]
    if kind == "index":
        if perturbed is not None:
            return [perturb_result(**params, operands=operands, perturbed=perturbed)]
        kind, params = params["primitive"], params["params"]
    if not isinstance(kind, str):
        results = kind.bind(*operands, **kind.get_bind_params(params))
        return list(results) if kind.multiple_results else [results]
    programs = [program for program, _ in operation.bodies]
    if kind not in _CONTROL_FLOW and perturbed is None:
        return _evaluate_custom_call(kind, programs, body_constants, operands, **params)
    bodies = [
        functools.partial(evaluate_program, *pair, perturbed)
        for pair in zip(programs, body_constants, strict=True)
    ]
    return _CONTROL_FLOW[kind](bodies, operands, **params) if kind in _CONTROL_FLOW else bodies[0](*operands)


def _split_by_counts(values: Sequence[Array], counts: Sequence[int]) -> list[list[Array]]:
    """Split `values` into lists of the lengths `counts`, followed by the remainder."""
    boundaries = [0, *np.cumsum(counts).tolist(), len(values)]
    return [list(values[boundaries[i] : boundaries[i + 1]]) for i in range(len(counts) + 1)]


def _evaluate_scan(
    bodies: list[FlatFunction], operands: list[Array], counts: tuple[int, int], **options: Any
) -> list[Array]:
    constants, initial, xs = _split_by_counts(operands, counts)

    def run_step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        carry, y = _split_by_counts(bodies[0](*constants, *carry, *x), counts[1:])
        return carry, y

    carry, ys = jax.lax.scan(run_step, initial, xs, **options)
    return [*carry, *ys]


def _evaluate_while(
    bodies: list[FlatFunction], operands: list[Array], counts: tuple[int, int]
) -> list[Array]:
    (condition, step), (condition_constants, step_constants, initial) = (
        bodies,
        _split_by_counts(operands, counts),
    )
    return jax.lax.while_loop(
        lambda x: condition(*condition_constants, *x)[0], lambda x: step(*step_constants, *x), initial
    )


def _evaluate_linear_solve(
    bodies: list[FlatFunction], operands: list[Array], counts: tuple[int, ...], symmetric: bool
) -> list[Array]:
    matvec_constants, _, solve_constants, transposed_constants, b = _split_by_counts(operands, counts)

    def make_solver(body: FlatFunction, constants: list[Array]) -> Callable[..., tuple[list[Array], ...]]:
        """Return a solver that gives the solution and a list of auxiliary results."""
        return lambda _, b: tuple(_split_by_counts(body(*constants, *b), [len(b)]))

    solve = make_solver(bodies[1], solve_constants)
    transposed = make_solver(bodies[2], transposed_constants) if bodies[2:] else None
    x, auxiliary = jax.lax.custom_linear_solve(  # pyright: ignore
        lambda x: bodies[0](*matvec_constants, *x), b, solve, transposed, symmetric, has_aux=True
    )
    return [*x, *auxiliary]


_CONTROL_FLOW: dict[str, Callable[..., Sequence[Array]]] = {
    "call": lambda bodies, operands: bodies[0](*operands),
    "checkpoint": lambda bodies, operands, **options: jax.checkpoint(  # pyright: ignore
        lambda *x: bodies[0](*x), **options
    )(*operands),
    "cond": lambda bodies, operands: jax.lax.switch(operands[0], bodies, *operands[1:]),
    "scan": _evaluate_scan,
    "while": _evaluate_while,
    "linear_solve": _evaluate_linear_solve,
}


def _evaluate_custom_call(
    kind: str,
    programs: list[Program],
    constants: list[list[Array]],
    operands: list[Array],
    arguments: tuple[int, ...] = (),
    message: str = "",
) -> list[Array]:
    counts = [len(part) for part in constants]

    def evaluate_body(*inputs: Array) -> list[Array]:
        *parts, remaining = _split_by_counts(inputs, counts)
        return evaluate_program(programs[0], parts[0], None, *remaining)

    def evaluate_rule(*inputs: Array) -> list[Array]:
        _, rule_constants, remaining = _split_by_counts(inputs, counts)
        return evaluate_program(programs[1], rule_constants, None, *remaining)

    call = CustomCall(kind, evaluate_body, evaluate_rule, [sum(counts) + i for i in arguments], message)
    return call.evaluate([*itertools.chain(*constants), *operands])
