"""Every code block of the README and the manual runs, and every example meets its error threshold."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxinv as ji

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if CODE_BLOCK.search(page.read_text())
]

# Each example's options for a small run, and a predicate on its module-level names.
EXAMPLES = {
    "wiener_filter": ("", lambda x: np.allclose(np.round(x.centre_stds, 4), [0.1328, 0.9246])),
    "inpainting": ("--size 16", lambda x: x.rms_error < 0.2),
    "deblurring": ("--size 16", lambda x: x.rms_error < x.data_rms_error),
    "tomography": ("--size 32", lambda x: x.rms_error < 0.1),
    "fusion": (
        "--size 16",
        lambda x: x.rms_errors["both"] < min(x.rms_errors["coarse"], x.rms_errors["sharp"]),
    ),
    "photon_counts": ("--size 8", lambda x: x.coverage > 0.8),
    "learn_spectrum": ("--size 8", lambda x: x.coverage > 0.8),
    "batch": ("--size 16 --count 10", lambda x: x.converged_count == len(x.data) == 10 and x.rms_error < 1),
    "wiener_layer": ("--steps 60", lambda x: x.rms_error < 0.7 * x.linear_rms_error),
    "train_instrument": ("--size 12 --count 15", lambda x: x.final_error < 0.8 * x.initial_error),
    "darcy_flow": ("--size 8", lambda x: x.bounds[0.3] > x.bounds[0.05] and x.coverage > 0.8),
    "sensor_placement": ("--size 10 --count 20", lambda x: x.final_variance < 0.9 * x.initial_variance),
    "tracking": ("", lambda x: x.rms_errors["smoother, both sensors"] < x.rms_errors["filter, fixes only"]),
    "score_matching": (
        "",
        lambda x: (
            x.mean_squared_errors["exact MMSE"]
            < 1.1 * x.mean_squared_errors["Tweedie, learnt score"]
            < x.mean_squared_errors["LMMSE"]
        ),
    ),
}


@pytest.fixture(autouse=True)
def user_environment(float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield
    plt.close("all")


@pytest.fixture
def run_example(monkeypatch):
    def run_script(name, *arguments):
        """Run the example `name` with command-line `arguments`, and return its module-level names."""
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return SimpleNamespace(**runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__"))

    return run_script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    exec(compile("\n".join(CODE_BLOCK.findall(page.read_text())), page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(run_example, name):
    options, predicate = EXAMPLES[name]
    assert predicate(run_example(name, *options.split()))


def test_interferometry(run_example, rng):
    table = np.zeros((60, 8))
    table[:, 3:5], table[:, 7] = 2e9 * rng.normal(size=(60, 2)), 0.01
    np.savetxt("table.csv", table, delimiter=",")
    result = run_example("interferometry", "table.csv", "--size", 12)
    assert result.visibility_count == 60
    assert abs(result.flux.mean - result.true_flux) < 4 * result.flux.std


@pytest.mark.usefixtures("optimised")
def test_satellite(run_example, rng):
    y, x = np.indices((40, 44))
    truth = 40 + 3 * np.sin(x / 9 + y / 14) + np.sin(x - y) * np.cos(y / 3) + 0.2 * rng.normal(size=x.shape)
    is_masked = np.hypot(x - 20, y - 18) < 7
    np.savez("data.npz", observed=np.where(is_masked, np.nan, truth))
    run_example("satellite", "data.npz")
    predictions = np.load("predictions.npz")
    assert predictions["mean"].shape == predictions["std"].shape == truth.shape
    assert np.mean((np.abs(predictions["mean"] - truth) < 2 * predictions["std"])[is_masked]) > 0.85


@pytest.fixture
def scan_file():
    columns, angles = np.arange(640) - 295.89, np.linspace(0, 180, 37)[:-1]
    integrals = np.exp(-(((columns - 40 * np.cos(np.deg2rad(angles))[:, None]) / 80) ** 2))
    frames = {"dark": np.zeros((1, 640)), "flat": np.ones((1, 640))}
    np.savez("scan.npz", counts=np.exp(-integrals), angles_degrees=angles, **frames)
    return "scan.npz"


def test_tooth(run_example, scan_file):
    assert run_example("tooth", scan_file, "--size", 12).relative_error < 0.05


@pytest.mark.usefixtures("optimised")
def test_tooth_edges(run_example, scan_file):
    assert run_example("tooth_edges", scan_file, "--size", 6).errors["Student-t differences"] < 0.7


@pytest.mark.usefixtures("optimised")
def test_learnt_prior(run_example):
    assert run_example("learnt_prior", "--size", 6, "--count", 200).psnrs["learnt"] > 15


def test_brain(run_example):
    y, x = np.indices((20, 20)) - 10
    coil_images = np.exp(-(x**2 + y**2) / 40) * np.exp(np.array([x + 1j * y, 1j * x - y]) / 20)
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(coil_images, (1, 2)), norm="ortho"), (1, 2))
    np.savez("scan.npz", kspace=kspace)
    result = run_example("brain", "scan.npz")
    expected = np.linalg.norm(coil_images, axis=0)
    assert np.abs(np.abs(result.mean) - expected).max() < 0.15 and result.is_hidden.any()


def test_mauna_loa(run_example):
    with jax.enable_x64(True):  # the fixture would override the example's own setting
        result = run_example("mauna_loa", "--count", 60)
        assert result.fit.likelihood.std < 0.5 < result.prediction.std[-1]


def test_jura(run_example, rng):
    sites = rng.random((30, 2))
    logs = np.sin(4 * sites[:, :1]) + 0.05 * rng.normal(size=(30, 3))
    table = pd.DataFrame(np.c_[sites, np.exp(logs)], columns=["Xloc", "Yloc", "Cd", "Ni", "Zn"])
    table.assign(split=["test"] * 8 + ["train"] * 22).to_csv("jura.csv")
    assert run_example("jura", "jura.csv").mean_absolute_error < 0.2


def test_winds(run_example, rng):
    lat, lon, time = rng.random((3, 100)) * [[20], [20], [1e4]]
    pd.DataFrame({"windspeed": 8 + 3 * np.sin(lat / 5), "lat": lat, "lon": lon, "time": time}).to_csv(
        "winds.csv"
    )
    assert run_example("winds", "winds.csv", "--size", 4).rms_error < 0.5


def test_wmap(run_example, rng):
    temperature = 100 + 30 * rng.normal(size=48)
    np.savez("sky.npz", temperature=temperature, mask=np.arange(48) % 5 > 0, cl=np.full(10, 100.0))
    assert abs(run_example("wmap", "sky.npz").posterior.mean.mean() - 100) < 15


def test_el_nino(run_example):
    lat, lon = np.linspace(80, -80, 9), np.arange(0, 360, 10)
    anomaly = np.ones((12, 1, 1)) * np.cos(np.deg2rad(lat))[:, None] * np.sin(np.deg2rad(lon))
    np.savez("sst.npz", anomaly=anomaly, lat=lat, lon=lon)
    assert run_example("el_nino", "sst.npz").relative_error < 0.5


def test_every_example_has_a_test():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {
        *EXAMPLES,
        "interferometry",
        "satellite",
        "tooth",
        "brain",
        "jura",
        "mauna_loa",
        "wmap",
        "el_nino",
        "tooth_edges",
        "learnt_prior",
        "winds",
        "panels",
        "scans",
    }


def test_reference_lists_each_export_once():
    text = "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: jaxinv\.(\w+)$", text, re.MULTILINE)) == sorted(ji.__all__)


def test_status_table_lists_each_member():
    table = (ROOT / "docs" / "accuracy.md").read_text().split("## Status")[1].split("\n## ")[0]
    names = set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    assert len(names) == len(ji.Status)
    assert all(isinstance(getattr(ji.Status, name), ji.Status) for name in names)
