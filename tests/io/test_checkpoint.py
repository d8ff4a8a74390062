"""An interrupted run resumes to the result of an uninterrupted one."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.io import archive

KEY = jax.random.key(0)
MODEL_SOURCE = """
import numpy as np, jaxinv as ji
prior = ji.Normal(np.zeros(4), 1)
likelihood = ji.Gaussian([9, -14, 3, 20], std=ji.LogNormal(1, 3)).amend(lambda s: 2.5 * s)
"""
KILLED_RUN_SCRIPT = """
import jax, os, signal, sys
from jaxinv.io import archive
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
{model}
def write_and_kill_process(*arguments, write=archive.write_archive):
    write(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
archive.write_archive = write_and_kill_process
ji.run(ji.fit, prior, likelihood, key=jax.random.key(0), checkpoint=sys.argv[1])
"""


def build_model(source=MODEL_SOURCE):
    exec(source, names := {})
    return names["prior"], names["likelihood"]


@pytest.fixture
def write_calls(monkeypatch):
    calls, write = [], archive.write_archive
    monkeypatch.setattr(archive, "write_archive", lambda *arguments: calls.append(write(*arguments)))
    return calls


def test_fit_resumes_after_sigkill(tmp_path, write_calls, capsys):
    path = tmp_path / "checkpoint"
    assert (
        subprocess.call([sys.executable, "-c", KILLED_RUN_SCRIPT.format(model=MODEL_SOURCE), path])
        == -signal.SIGKILL
    )
    resumed, expected = (
        ji.run(ji.fit, *build_model(), key=KEY, checkpoint=path),
        ji.fit(*build_model(), key=KEY),
    )
    assert resumed.result.parameters == expected.parameters and resumed.result.std == expected.std
    assert len(resumed.errors) == expected.info.steps == len(write_calls) + 1 > 2
    assert resumed.errors[-1] == expected.info.error
    assert capsys.readouterr() == ("", "")

    for source, options in [
        (MODEL_SOURCE.replace("2.5", "2.6"), {"key": KEY}),
        (MODEL_SOURCE.replace("-14", "-15"), {"key": KEY}),
        (MODEL_SOURCE, {"key": jax.random.key(1)}),
        (MODEL_SOURCE, {"key": KEY, "tol": 0.1}),
    ]:
        with pytest.raises(ValueError, match="checkpoint of another"):
            ji.run(ji.fit, *build_model(source), checkpoint=path, **options)
    with pytest.raises(ValueError, match="jaxinv checkpoint"):
        ji.load(path)


def test_load_restores_user_function_of_fit(tmp_path):
    prior, likelihood = build_model()
    ji.save(tmp_path / "fit", fit := ji.fit(prior, likelihood, key=KEY))
    loaded = ji.load(tmp_path / "fit")
    assert (loaded.parameters, loaded.std, loaded.log_evidence) == (fit.parameters, fit.std, fit.log_evidence)
    with pytest.raises(ji.NotSaved, match="amend"):
        ji.wiener_filter(loaded.prior, loaded.likelihood)
    restored = ji.load(tmp_path / "fit", prior=prior, likelihood=likelihood)
    assert restored.likelihood.log_prob(np.ones(4)) == fit.likelihood.log_prob(np.ones(4))
    with pytest.raises(ValueError, match="another prior or likelihood"):
        ji.load(tmp_path / "fit", prior=prior, likelihood=build_model(MODEL_SOURCE.replace("2.5", "2.6"))[1])


def test_progress_is_printed_to_tty(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    steps = ji.fit(*build_model(), key=KEY).info.steps
    stderr = capsys.readouterr().err
    assert f"fit: {steps}step" in stderr and "error" in stderr


def test_optimize_kl_resumes(tmp_path, write_calls):
    path, options = tmp_path / "checkpoint", {"key": KEY, "n_samples": 4}
    with pytest.raises(ji.InferenceError, match="max_steps"):
        ji.run(ji.optimize_kl, *build_model(), checkpoint=path, max_steps=4, **options)
    resumed = ji.run(ji.optimize_kl, *build_model(), checkpoint=path, **options).result
    expected = ji.optimize_kl(*build_model(), **options)
    assert len(write_calls) == expected.info.steps > 4
    np.testing.assert_array_equal(resumed.samples, expected.samples)

    ji.save(tmp_path / "posterior", resumed)
    prior, likelihood = build_model()
    loaded = ji.load(tmp_path / "posterior", prior=prior, likelihood=likelihood)
    np.testing.assert_array_equal(loaded.std, expected.std)
    np.testing.assert_array_equal(loaded.parameters["likelihood.std"], expected.parameters["likelihood.std"])
    np.testing.assert_allclose(loaded.apply_cov(np.ones(4)), expected.apply_cov(np.ones(4)))
    with pytest.raises(ValueError, match="another prior or likelihood"):
        ji.load(
            tmp_path / "posterior", prior=prior, likelihood=build_model(MODEL_SOURCE.replace("-14", "-15"))[1]
        )


def test_checkpoint_rejects_different_host_callback(tmp_path):
    def build_likelihood(gain):
        def scale(x):
            return jax.pure_callback(lambda x: gain * np.asarray(x), x, x, vmap_method="sequential")

        response = jax.custom_vjp(scale)
        response.defvjp(lambda s: (scale(s), None), lambda _, y: (scale(y),))
        return ji.Gaussian([9, -14, 3, 20], std=ji.LogNormal(1, 3)).amend(response)

    options = {"key": KEY, "checkpoint": tmp_path / "checkpoint", "max_steps": 2, "throw": False}
    ji.run(ji.fit, build_model()[0], build_likelihood(2.0), **options)
    with pytest.raises(ValueError, match="another model"):
        ji.run(ji.fit, build_model()[0], build_likelihood(3.0), **options)


def test_run_rejects_unsupported_estimator():
    with pytest.raises(TypeError, match="not wiener_filter"):
        ji.run(ji.wiener_filter, *build_model(), key=KEY)
