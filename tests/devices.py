"""The cases of `core/test_sharding.py` that need a subprocess, since JAX fixes its devices at startup."""

import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import jaxinv as ji

AUTO = jax.sharding.AxisType.Auto
DATA = np.sin(np.arange(46 * 52) / 300).reshape(46, 52) + 0.1 * np.random.default_rng(0).normal(size=(46, 52))
DATA[10:25, 5:30] = np.nan


def compute_posterior(data, length=6.0, **options):
    prior = ji.CorrelatedField(ji.Grid(data.shape, periodic=True), ji.Matern(1, length, 1.5))
    return ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), **options)


def compute_mean_and_gradients(data):
    mean, pull_back = jax.vjp(lambda *args: compute_posterior(*args).mean, data, 6.0)
    return mean, *pull_back(jnp.cos(mean))


def assert_trees_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-6), actual, expected)


def check_sharded_field():
    """Check a shape that four devices do not divide, then inspect a large program without running it."""
    expected = jax.jit(compute_mean_and_gradients)(DATA)
    with jax.set_mesh(jax.make_mesh((4,), ("grid",), (AUTO,))):
        assert_trees_close(jax.jit(compute_mean_and_gradients)(DATA), expected)
        large_input = jax.ShapeDtypeStruct((2048, 2048), float, sharding=jax.P("grid"))
        compiled = jax.jit(compute_mean_and_gradients).lower(large_input).compile()
    text = compiled.as_text()
    max_buffer_size = max(
        math.prod(map(int, shape.split(","))) for shape in re.findall(r"\b[fc]\d+\[([\d,]+)\]", text)
    )
    assert "all-to-all" in text and max_buffer_size <= large_input.size / 2, max_buffer_size
    assert compiled.memory_analysis().temp_size_in_bytes < 40 / 4 * 8 * large_input.size


def check_sharded_samples_and_batches():
    def draw_samples(data):
        return compute_posterior(data, key=jax.random.key(0), n_samples=4).samples

    def compute_means(batch, method="auto"):
        return jax.vmap(lambda data: compute_posterior(data, method=method).mean)(batch)

    expected, batch = draw_samples(DATA), DATA * np.arange(1.0, 5)[:, None, None]
    with jax.set_mesh(jax.make_mesh((2, 2), ("samples", "grid"), (AUTO, AUTO))):
        assert_trees_close(draw_samples(DATA), expected)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        sharded_means = jax.shard_map(
            compute_means, in_specs=jax.P("batch"), out_specs=jax.P("batch"), check_vma=False
        )
        actual = jax.jit(sharded_means)(jax.device_put(batch, jax.P("batch")))
    assert len(actual.addressable_shards[0].data) == 1
    np.testing.assert_allclose(np.asarray(actual)[2], 3 * np.asarray(expected).mean(0), atol=0.01)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("batch",), (AUTO,)), jax.P("batch"))
    in_data_space = jax.jit(compute_means, static_argnums=1)(jax.device_put(batch, sharding), "data")
    np.testing.assert_allclose(np.asarray(in_data_space), np.asarray(actual), atol=0.01)


def check_sharded_chains():
    def draw_samples(data):
        prior, likelihood = ji.TotalVariation(3, 1), ji.Gaussian(data, std=1)
        return ji.sample_posterior(prior, likelihood, key=jax.random.key(0), n_samples=8).samples

    expected = draw_samples(np.arange(3.0))
    with jax.set_mesh(jax.make_mesh((4,), ("samples",), (AUTO,))):
        assert_trees_close(jax.jit(draw_samples)(np.arange(3.0)), expected)


def run_distributed_process(port, rank):
    address, rank = f"127.0.0.1:{port}", int(rank)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), ("grid",), (AUTO,))
    data = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P("grid")), np.split(DATA, 2)[rank]
    )
    expected = jax.jit(compute_mean_and_gradients)(DATA) if rank == 0 else None
    with jax.set_mesh(mesh):
        actual = jax.jit(compute_mean_and_gradients)(data)
    actual = process_allgather(actual, tiled=True)
    if rank == 0:
        assert_trees_close(actual, expected)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 1 if sys.argv[1] == "run_distributed_process" else 4)
    globals()[sys.argv[1]](*sys.argv[2:])
