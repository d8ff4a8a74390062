"""Tests run in float64 unless they ask for `float32`, and compile quickly unless they ask for `optimised`."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest

# The test workers already fill the cores, so splitting a compilation among threads only adds work.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing allocates many long-lived objects, so frequent collections free little.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each compiled kernel holds memory mappings, of which Linux allows a process 65,530 by default."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def shared_data():
    data_directory = Path(__file__).parents[2] / "shared" / "data"
    if not data_directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout, in ../shared/data")
    return data_directory


@pytest.fixture
def optimised():
    """Enable XLA's optimisations, for programs whose run time exceeds their compile time."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
