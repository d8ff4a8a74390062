"""The deferred choice of code by platform, under each transformation."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinv.tracing.platforms import hoist_constants, run_on_platform


def test_cpu_never_traces_the_default_branch():
    def fail(*_):
        raise AssertionError("the default branch was traced")

    function = jax.jit(jax.vmap(lambda x: run_on_platform({"a": x}, cpu=lambda t: 2 * t["a"], default=fail)))
    np.testing.assert_array_equal(function(np.arange(3.0)), [0, 2, 4])


def test_lowering_selects_the_branch():
    traced = jax.jit(jax.vmap(lambda x: run_on_platform(x, cpu=jnp.sin, default=jnp.cos))).trace(np.ones(3))
    for platform, expected, absent in ("cpu", "sine", "cosine"), ("cuda", "cosine", "sine"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert f"stablehlo.{expected}" in text and f"stablehlo.{absent}" not in text


def test_derivatives_reach_hoisted_constants():
    def compute(x, power):
        function, constants = hoist_constants(lambda y: x**power * y, x)
        return run_on_platform(constants, x, cpu=function, default=function)

    assert jax.jit(jax.grad(jax.grad(compute)))(2.0, 3) == 48
