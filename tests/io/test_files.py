"""Saving and loading. The files in `fixtures/` must load in every release, and are never rewritten."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import jaxinv as ji
from jaxinv.core.status import get_status_code

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1.npz"
DATA = np.array([2.0, np.nan, -4.0])


def build_models():
    grid = ji.Grid((3, 4), (0.5, 2), (False, True), (5e6, -1), padding=0.75)
    points = np.array([[5e6 + 0.25, 0], [5e6 + 1, 6.5]])
    gaussian = ji.Gaussian(DATA, std=ji.LogNormal(1, 2))
    return {
        "field": ji.CorrelatedField(grid, ji.Matern(2, [1, 3], np.inf) + ji.Flexible(ji.Uniform(1, 2)), 7),
        "parts": {"a": ji.Normal([1j, 2], cov=np.eye(2)), "b": ji.Normal(DATA[::2], 3).map(ji.Bin(2))},
        "mixture": ji.Mixture([1, 3], [ji.Normal(0, 0), ji.Normal(1, 2)], True, shape=(3,)),
        "full mixture": ji.Mixture([1, 3], [ji.Normal([0, 1], 2), ji.Normal([1, 2], cov=np.eye(2))]),
        "states": ji.StateSpace(ji.Normal([0, 1], 2), np.eye(2), 3 * np.eye(2), [[1, 0]], 4, inputs=[1, 2]),
        "sensors": gaussian.amend(ji.Diagonal([1, 2, 3])).amend(ji.Matrix(np.ones((3, 12))))
        + ji.Poisson([1, 2]).amend(ji.Interpolate(grid, points, order=3))
        + ji.StudentT([1, 2], 3, 4).amend(ji.LineOfSight(grid, points[0], points))
        + ji.Gaussian([1j, 2], cov=np.eye(2)).amend(ji.Fourier(grid, [[0.1, 0.2], [0.3, 0.4]])),
        "responses": (
            ji.Radon(grid, [0, 1]),
            ji.Convolution([[1, 2]], "valid"),
            ji.Matrix(scipy.sparse.csr_array([[0, 1.5], [2, 0]])),
        ),
    }


def compute_posterior(likelihood):
    return ji.wiener_filter(ji.Normal(np.zeros(3), 1), likelihood, key=jax.random.key(0), n_samples=2)


def assert_posterior_values(posterior):
    np.testing.assert_allclose(posterior.mean, [1, 0, -2], atol=1e-12)
    np.testing.assert_allclose(posterior.latent, [1, 0, -2], atol=1e-12)
    np.testing.assert_allclose(posterior.samples.mean(0), [1, 0, -2], atol=1e-12)
    np.testing.assert_allclose(posterior.std**2, [0.5, 1, 0.5])
    assert posterior.info.converged and posterior.info.std_error == 0


def save_and_load(tmp_path, value, **options):
    ji.save(tmp_path / "file", value)
    return ji.load(tmp_path / "file", **options)


def write_modified_header(path, transform):
    arrays = dict(np.load(VERSION_1))
    arrays["header"] = np.frombuffer(transform(arrays["header"].tobytes()), np.uint8)
    np.savez(path, **arrays)
    return path


def test_models_round_trip(tmp_path):
    chex.assert_trees_all_equal(save_and_load(tmp_path, build_models()), build_models())


def test_loads_version_1_fixture():
    saved = ji.load(VERSION_1)
    chex.assert_trees_all_equal(saved["models"], build_models())
    assert_posterior_values(saved["posterior"])
    assert_posterior_values(saved["with a function"])
    np.testing.assert_allclose(saved["posterior"].apply_cov([2, 2, 2]), [1, 2, 1])
    fit = saved["fit"]
    assert fit.likelihood.std == fit.parameters["likelihood.std"] and fit.info.converged
    evidence = scipy.stats.norm.logpdf(DATA[::2], 0, np.hypot(1, fit.likelihood.std)).sum()
    np.testing.assert_allclose(fit.log_evidence, evidence)


def test_posterior_round_trips(tmp_path):
    posterior = compute_posterior(ji.Gaussian(DATA, std=1))
    loaded = save_and_load(tmp_path, posterior)
    assert_posterior_values(loaded)
    assert isinstance(loaded, ji.Posterior) and loaded.info.route == posterior.info.route
    np.testing.assert_array_equal(loaded.samples, posterior.samples)
    np.testing.assert_array_equal(jax.jit(lambda p: p.std)(loaded), posterior.std)
    np.testing.assert_allclose(loaded.apply_cov([2, 2, 2]), [1, 2, 1])


def test_status_indices_are_stable():
    names = (
        "success",
        "failure",
        "max_steps_reached",
        "insufficient_precision",
        "not_finite",
        "nonlinear_model",
        "invalid_data",
        "invalid_noise",
        "invalid_prior",
        "invalid_response",
        "index_out_of_range",
        "wrong_adjoint",
        "insufficient_padding",
        "rank_deficient",
        "no_optimum",
    )
    assert [get_status_code(getattr(ji.Status, name)) for name in names] == list(range(len(ji.Status)))


@pytest.mark.parametrize(("std", "expected"), [(1.0, "success"), (-1.0, "invalid_noise")])
def test_status_round_trips(tmp_path, std, expected):
    posterior = ji.wiener_filter(ji.Normal(np.zeros(3), 1), ji.Gaussian(DATA, std=std), throw=False)
    assert posterior.info.status == getattr(ji.Status, expected)
    assert save_and_load(tmp_path, posterior).info.status == getattr(ji.Status, expected)


@pytest.mark.parametrize("name", ["version-1.npz", "version-1-fields.npz", "version-1-mapped.npz"])
def test_version_1_results_have_success_status(name):
    def is_result(node):
        return isinstance(node, ji.Posterior | ji.Fit)

    results = list(filter(is_result, jax.tree.leaves(ji.load(VERSION_1.with_name(name)), is_leaf=is_result)))
    assert results and all(result.info.status == ji.Status.success for result in results)


class DoubledModel(ji.Model):
    @property
    def domain(self):
        return jax.ShapeDtypeStruct((3,), float)

    def __call__(self, xi):
        return 2 * xi


class DoubledResponse(ji.Response):
    def __call__(self, signal):
        return 2 * signal


class QuadraticLikelihood(ji.Likelihood):
    def log_prob(self, signal):
        return -((signal - 1) ** 2).sum() / 2


@pytest.mark.parametrize("role", ["model", "dict entry", "spectrum", "response", "likelihood"])
def test_unsaved_code_raises_until_supplied(tmp_path, role):
    normal, gaussian = ji.Normal(np.zeros(3), 1), ji.Gaussian(DATA, std=1)
    spectrum = ji.PowerSpectrum(lambda k: 1 / (1 + k))
    prior, likelihood, message = {
        "model": (DoubledModel(), gaussian, "Model"),
        "dict entry": ({"a": DoubledModel().map(ji.Diagonal([1, 2, 3]))}, gaussian, "Model"),
        "spectrum": (ji.CorrelatedField(ji.Grid(3, periodic=True), spectrum), gaussian, "in PowerSpectrum"),
        "response": (normal, gaussian.amend(DoubledResponse()), "DoubledResponse"),
        "likelihood": (normal, QuadraticLikelihood(), "Likelihood"),
    }[role]
    if role == "dict entry":
        likelihood = likelihood.amend(lambda s: s["a"])
    posterior = (ji.laplace if role == "likelihood" else ji.wiener_filter)(prior, likelihood)
    loaded = save_and_load(tmp_path, save_and_load(tmp_path, posterior))
    chex.assert_trees_all_equal(loaded.mean, posterior.mean)
    with pytest.raises(ji.NotSaved, match=message):
        loaded.apply_cov(posterior.mean)
    with pytest.raises(ji.NotSaved, match=message):
        ji.wiener_filter(loaded.problem.prior, loaded.problem.likelihood)
    restored = ji.load(tmp_path / "file", prior=prior, likelihood=likelihood)
    chex.assert_trees_all_close(restored.apply_cov(posterior.mean), posterior.apply_cov(posterior.mean))


def test_posterior_with_user_function_keeps_values(tmp_path):
    likelihood = ji.Gaussian(2 * DATA, std=2).amend(lambda s: 2 * s)
    loaded = save_and_load(tmp_path, save_and_load(tmp_path, compute_posterior(likelihood)))
    assert_posterior_values(loaded)
    with pytest.raises(ji.NotSaved, match=r"function given to amend.*load\(path, prior="):
        loaded.apply_cov([2, 2, 2])
    restored = ji.load(tmp_path / "file", prior=ji.Normal(np.zeros(3), 1), likelihood=likelihood)
    np.testing.assert_allclose(restored.apply_cov([2, 2, 2]), [1, 2, 1])
    with pytest.raises(ValueError, match="shape"):
        ji.load(tmp_path / "file", prior=ji.Normal(np.zeros(4), 1), likelihood=likelihood)


@pytest.mark.parametrize(
    ("mean", "data", "std", "gain"),
    [(1, DATA, 2, 2), (0, DATA + 1, 2, 2), (0, DATA, 5, 2), (0, DATA, 2, 2.001)],
)
def test_load_rejects_different_model(tmp_path, mean, data, std, gain):
    save_and_load(
        tmp_path, save_and_load(tmp_path, compute_posterior(ji.Gaussian(DATA, std=2).amend(lambda s: 2 * s)))
    )
    likelihood = ji.Gaussian(data, std=std).amend(lambda s: gain * s)
    with pytest.raises(ValueError, match="another prior or likelihood"):
        ji.load(tmp_path / "file", prior=ji.Normal(np.full(3, mean), 1), likelihood=likelihood)


def test_save_removes_stale_temporary_file(tmp_path):
    (tmp_path / ".file.0123abcd").write_bytes(b"partial")
    (tmp_path / ".file.notes").write_bytes(b"the user's")
    save_and_load(tmp_path, DATA)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".file.notes", "file"]


def test_batched_posterior_round_trips(tmp_path):
    batch = jax.tree.map(lambda x: np.stack([x, x]), compute_posterior(ji.Gaussian(DATA, std=1)))
    np.testing.assert_allclose(save_and_load(tmp_path, batch).std ** 2, [[0.5, 1, 0.5]] * 2)


def test_save_rejects_user_code_outside_results(tmp_path):
    class Shifted(ji.Normal):
        def __call__(self, xi):
            return super().__call__(xi) + 1

    with pytest.raises(TypeError, match="function in Amplitude"):
        ji.save(tmp_path / "file", ji.CorrelatedField(ji.Grid(4), ji.Amplitude(lambda k: 1 / (1 + k))))
    with pytest.raises(TypeError, match="Shifted"):
        ji.save(tmp_path / "file", Shifted(0, 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("float32")
def test_boundary_points_round_trip_in_float32(tmp_path):
    response = ji.Interpolate(ji.Grid(4, 1.1, origin=5e6), [5e6 + 3.3, 5e6 + 0.11])
    np.testing.assert_allclose(save_and_load(tmp_path, response)(np.arange(4)), [3, 0.1], rtol=1e-6)


def test_failed_write_preserves_old_file(tmp_path, monkeypatch):
    def raise_disk_full(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    ji.save(tmp_path / "file", ji.Grid(3))
    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        ji.save(tmp_path / "file", ji.Grid(4))
    assert ji.load(tmp_path / "file") == ji.Grid(3)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("length", [0, 3, 1000, -1])
def test_load_rejects_truncated_file(tmp_path, length):
    (tmp_path / "file").write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        ji.load(tmp_path / "file")


def test_load_rejects_newer_and_foreign_files(tmp_path):
    path = tmp_path / "file.npz"
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        ji.load(
            write_modified_header(path, lambda text: json.dumps(json.loads(text) | {"version": 99}).encode())
        )
    with pytest.raises(ValueError, match=r"'fractions\.Fraction', which this jaxinv does not know"):
        ji.load(write_modified_header(path, lambda text: text.replace(b'"Matern"', b'"fractions.Fraction"')))
    for arrays in ({"image": np.ones(3)}, {"header": np.array([{}])}):
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match="not a jaxinv file"):
            ji.load(path)
