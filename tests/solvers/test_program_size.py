"""Compile time grows with a program's operations, and on a GPU each traced branch waits for the host."""

import jax
import numpy as np
import pytest
from jaxlib.mlir import ir

import jaxinv as ji

DATA = np.zeros((128, 128), np.float32)


def lower_call(function, platform):
    traced = jax.jit(function).trace(DATA)
    return traced.lower(lowering_platforms=(platform,)).compiler_ir()


def iterate_operations(operation, functions):
    """Yield the operations within `operation`, with each call expanded as XLA inlines it."""
    for region in operation.regions:
        for block in region:
            for child in block:
                is_call = child.operation.name == "func.call"
                yield child.operation
                yield from iterate_operations(
                    functions[child.attributes["callee"].value] if is_call else child, functions
                )


def get_functions(module):
    return {ir.StringAttr(function.attributes["sym_name"]).value: function for function in module.body}


def run_estimator(data, periodic, throw=True):
    prior = ji.CorrelatedField(ji.Grid(DATA.shape, periodic=periodic), ji.Matern(1, 9, 0.5))
    return ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), throw=throw)


# Each limit is about 5% above the count. Lower it when the program shrinks.
PROGRAMS = {
    "periodic mean": (lambda data: run_estimator(data, True).mean, 6100),
    "padded mean": (lambda data: run_estimator(data, False).mean, 7000),
    "padded std": (lambda data: run_estimator(data, False).std, 14700),
    "padded gradient": (jax.grad(lambda data: run_estimator(data, False).mean.sum()), 9500),
}


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", PROGRAMS)
def test_operation_count_is_bounded(name):
    function, limit = PROGRAMS[name]
    functions = get_functions(module := lower_call(function, "cpu"))
    with module.context:
        assert sum(1 for _ in iterate_operations(functions["main"], functions)) <= limit


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("periodic", [True, False])
def test_cg_step_has_no_control_flow_on_a_gpu(periodic):
    functions = get_functions(
        module := lower_call(lambda data: run_estimator(data, periodic, False).mean, "cuda")
    )

    def find_operations(parent, *names):
        return [child for child in iterate_operations(parent, functions) if child.name in names]

    with module.context:
        # The outer loop is the iterative refinement, and the inner one is CG.
        loops = find_operations(functions["main"], "stablehlo.while")
        inner_loops = [inner for outer in loops for inner in find_operations(outer, "stablehlo.while")]
        cg_loops = [loop for loop in inner_loops if find_operations(loop, "stablehlo.fft")]
        assert len(cg_loops) >= 1 + periodic
        for loop in cg_loops:
            assert not find_operations(loop, "stablehlo.while")
            # `platform_dependent` leaves a case with one branch, which XLA inlines.
            assert all(len(x.regions) == 1 for x in find_operations(loop, "stablehlo.case", "stablehlo.if"))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(
    ("platform", "member_count", "expected"), [("cpu", 6, None), ("cuda", 6, 6), ("cuda", 5000, 1667)]
)
def test_batch_is_vectorised_in_bounded_groups_on_a_gpu(platform, member_count, expected):
    solve_batch = jax.jit(jax.vmap(lambda data: run_estimator(data, True, False).mean))
    traced = solve_batch.trace(jax.ShapeDtypeStruct((member_count, *DATA.shape), np.float32))
    functions = get_functions(module := traced.lower(lowering_platforms=(platform,)).compiler_ir())
    with module.context:
        shapes = {
            tuple(child.operands[0].type.shape)
            for loop in iterate_operations(functions["main"], functions)
            if loop.name == "stablehlo.while"
            for child in iterate_operations(loop, functions)
            if child.name == "stablehlo.fft" and child.operands[0].type.shape[-1] == DATA.shape[-1]
        }
    assert shapes == {DATA.shape if expected is None else (expected, *DATA.shape)}
