"""A large eager call runs as separately compiled stages, with the results of one compiled program."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.solvers import stages

KEY = jax.random.key(0)
SIZE = 3000  # too large for an exact variance


@pytest.fixture(autouse=True)
def stage_small_problems(monkeypatch):
    monkeypatch.setattr(stages, "MIN_STAGED_LATENTS", 0)


def run_estimator(data, **options):
    prior = ji.CorrelatedField(ji.Grid(SIZE, periodic=True), ji.Matern(1, 40, 0.5))
    return ji.wiener_filter(prior, ji.Gaussian(data, std=options.pop("std", 1.0)), **options)


@jax.jit
def solve_in_one_program(data):
    posterior = run_estimator(data, key=KEY, n_samples=2)
    return posterior.mean, posterior.samples, posterior.error_bars(8)


@pytest.mark.parametrize(
    ("missing", "route"),
    [(slice(0), "fourier"), (slice(0, None, 3), "fourier-cg"), (slice(900), "multigrid-cg")],
)
def test_stages_match_one_program(missing, route, rng, caplog):
    data = rng.normal(size=SIZE)
    data[missing] = np.nan
    with jax.log_compiles():
        posterior = run_estimator(data, key=KEY, n_samples=2)
        actual = run_estimator(data).mean, posterior.samples, posterior.error_bars(8)
    assert caplog.text.count("Finished XLA compilation of jit(jaxinv__solve_compiled)") == 1
    assert posterior.info.route == route
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-8), actual, solve_in_one_program(data))


def test_failure_is_diagnosed():
    with pytest.raises(ji.InferenceError, match="noise std"):
        run_estimator(np.ones(SIZE), std=0.0)
    assert run_estimator(np.full(SIZE, np.inf), throw=False).info.status == ji.Status.invalid_data


SCRIPT = """
import sys, jax, numpy as np, jaxinv as ji
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
prior = ji.CorrelatedField(ji.Grid((256, 128), periodic=True), ji.Matern(1, 9, 0.5))
ji.wiener_filter(prior, ji.Gaussian(np.ones((256, 128)), std=1).amend(lambda s: 2 * s)).std
"""


def test_second_process_compiles_nothing(tmp_path):
    def run_script():
        subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True)
        return {name for name in os.listdir(tmp_path) if name.endswith("-cache")}

    cached_programs = run_script()
    assert any("solve_compiled" in name for name in cached_programs) and run_script() == cached_programs


def test_import_loads_no_estimator():
    check = "import sys, jaxinv; assert not [name for name in sys.modules if name.startswith('jaxinv.')]"
    assert sys.version_info < (3, 15) or subprocess.call([sys.executable, "-c", check]) == 0
