"""Sharded results equal single-device results, and the main estimators lower for accelerators."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxinv as ji
from jaxinv.preconditioners.field_multigrid import WeightedField
from jaxinv.tracing import batching


def start_subprocess(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.devices", *arguments], cwd=Path(__file__).parents[2]
    )


@pytest.mark.parametrize(
    "case", ["check_sharded_field", "check_sharded_samples_and_batches", "check_sharded_chains"]
)
def test_four_devices(case):
    assert start_subprocess(case).wait() == 0


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    assert [
        process.wait()
        for process in [start_subprocess("run_distributed_process", port, rank) for rank in "01"]
    ] == [0, 0]


def test_explicit_grid_axis_is_rejected():
    with jax.set_mesh(jax.make_mesh((1,), ("grid",))), pytest.raises(ValueError, match="Auto"):
        ji.hartley(np.ones((4, 4)))


def test_batch_builds_one_preconditioner_per_mask(monkeypatch):
    build_events, build_multigrid = [], WeightedField.build_multigrid
    monkeypatch.setattr(
        WeightedField,
        "build_multigrid",
        lambda self: (
            jax.debug.callback(lambda _: build_events.append(1), self.weight[0]) or build_multigrid(self)
        ),
    )
    prior = ji.CorrelatedField(ji.Grid(37, periodic=True), ji.Matern(1, 6, 1.5))
    data = np.where(np.arange(37) < np.array([[20], [20], [20], [30]]), np.arange(1.0, 5)[:, None], np.nan)
    actual = jax.vmap(lambda d: ji.wiener_filter(prior, ji.Gaussian(d, std=0.1), method="cg").mean)(data)
    np.testing.assert_allclose(actual[:, 10], [1, 2, 3, 4], atol=0.01)
    # An accelerator runs the batch in lockstep, and shares a preconditioner only if all masks are equal.
    assert len(build_events) == (2 if jax.default_backend() == "cpu" else 4)


def test_estimators_lower_for_accelerators_without_host_callbacks(float32):
    def run_estimators(data):
        prior = ji.CorrelatedField(ji.Grid((64, 64)), ji.Matern(1, 9, 1.5))
        likelihood, random_walk = ji.Gaussian(data, std=0.1), ji.StateSpace(ji.Normal([0], 1), 1, 1, 1, 1)
        posterior = ji.wiener_filter(prior, likelihood, key=jax.random.key(0), n_samples=2, throw=False)
        results = (
            posterior.samples,
            posterior.std,
            ji.log_evidence(prior, likelihood, throw=False),
            ji.least_squares(likelihood.amend(jnp.flip), (64, 64), throw=False).mean,
            ji.kalman_smoother(random_walk, data[0], throw=False).mean,
        )
        return jax.grad(lambda d: ji.wiener_filter(prior, ji.Gaussian(d, std=0.1), throw=False).mean.sum())(
            data
        ), results

    exported = jax.export.export(jax.jit(run_estimators), platforms=["cuda", "tpu"])
    text = exported(jax.ShapeDtypeStruct((64, 64), jnp.float32)).mlir_module()
    assert "while" in text and "python" not in " ".join(re.findall(r"custom_call @\S+", text))


def test_accelerator_code_path_matches_dense_reference(monkeypatch, rng):
    monkeypatch.setattr(batching, "run_on_platform", lambda *args, cpu, default: default(*args))
    monkeypatch.setattr(batching, "MAX_GROUP_UNKNOWNS", 4000)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    grid = ji.Grid((27, 22))
    cov, data = reference.matern_cov(grid.points, 1, 5, 1.5), rng.normal(size=(3, 27, 22))
    data[0, 5:15], data[1, :, 9:] = np.nan, np.nan
    prior = ji.CorrelatedField(grid, ji.Matern(1, 5, 1.5))
    actual = jax.vmap(lambda d: ji.wiener_filter(prior, ji.Gaussian(d, std=0.3), method="cg"))(data)
    assert actual.info.steps.max() < 40
    for mean, member in zip(actual.mean, data, strict=True):
        assert reference.sigmas_off(mean, *reference.posterior(cov, np.eye(594), 0.09, member)) < 0.05
