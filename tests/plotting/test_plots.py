"""The contents of the plots, read back from their axes."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxinv as ji
from jaxinv.io.checkpoint import Run

INVALID_MATHTEXT = r"from $5 to $\nonsense_^"


@pytest.fixture(autouse=True)
def render_and_close_figures():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def build_white_field(grid, density=1.0):
    return ji.CorrelatedField(grid, ji.PowerSpectrum(lambda k: density + 0 * k))


def get_line_data(ax, label):
    return next(line.get_xydata().T for line in ax.lines if line.get_label() == label)


def get_shaded_spans(ax):
    return [(patch.get_x(), patch.get_x() + patch.get_width()) for patch in ax.patches]


def test_plot_1d(tmp_path):
    grid, data = ji.Grid(8, 0.5, True, 10), np.array([np.nan, 2, 4, 0, 0, 6, 8, 2])
    weights = np.array([1, 1, 1, 0, 0, 1, 1, 1])
    posterior = ji.wiener_filter(
        build_white_field(grid, 0.5), ji.Gaussian(data, std=1).amend(lambda s: weights * s)
    )
    user_ax = plt.subplots()[1]
    assert (
        ji.plot(posterior, user_ax, labels=INVALID_MATHTEXT, unit=INVALID_MATHTEXT) is user_ax
        and user_ax.get_xlabel() == INVALID_MATHTEXT
    )
    np.testing.assert_allclose(
        get_line_data(user_ax, "mean"), [grid.axes[0], [0, 1, 2, 0, 0, 3, 4, 1]], atol=1e-9
    )
    np.testing.assert_array_equal(get_line_data(user_ax, "data")[1], data)
    assert user_ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(4 + 2 * 0.5**0.5)
    assert get_shaded_spans(user_ax) == [(9.75, 10.25), (11.25, 12.25)]

    residuals = ji.plot_residuals(posterior)
    assert residuals.get_legend().get_texts()[0].get_text() == f"data: rms {(31 / 7) ** 0.5:.2f}"
    ji.save(tmp_path / "file", posterior)
    np.testing.assert_array_equal(
        get_line_data(ji.plot(ji.load(tmp_path / "file")), "mean"), get_line_data(user_ax, "mean")
    )


def test_plot_1d_scattered_points():
    grid, x = ji.Grid(21, origin=100), 100.0 + np.array([0, 1, 2, 3, 17, 18, 19, 20])
    posterior = ji.wiener_filter(
        ji.Normal(np.zeros(21), 1), ji.Gaussian(x, std=1).amend(ji.Interpolate(grid, x))
    )
    ax = ji.plot(posterior)
    np.testing.assert_array_equal(get_line_data(ax, "data"), [x, x])
    np.testing.assert_allclose(get_line_data(ax, "mean")[:, 2], [102, 51])
    assert get_shaded_spans(ax) == [(106.5, 114.5)]


def test_plot_2d_and_spectrum(rng):
    grid, data = ji.Grid((4, 6), (2, 1), True, (10, 0)), rng.normal(size=(4, 6))
    posterior = ji.wiener_filter(
        build_white_field(grid, 2), ji.Gaussian(data, std=1), key=jax.random.key(0), n_samples=2
    )
    axes = ji.plot(posterior, labels=(INVALID_MATHTEXT, "east"), unit=INVALID_MATHTEXT)
    assert [ax.get_title() for ax in axes] == ["data", "mean", "σ", "sample"]
    for ax, image in zip(axes, [data, data / 2, 0.5**0.5, posterior.samples[0]], strict=True):
        np.testing.assert_allclose(ax.images[0].get_array(), image, atol=1e-9)
        assert ax.images[0].get_extent() == [-0.5, 5.5, 9, 17]
    with pytest.raises(ValueError, match="needs 4 axes, not 1"):
        ji.plot(posterior, axes[0])

    ax = ji.plot_spectrum(posterior, label=INVALID_MATHTEXT)
    np.testing.assert_allclose(get_line_data(ax, INVALID_MATHTEXT)[1], 2)
    lowest_mode_power = np.abs(np.fft.fft2(data / 2)[1, 0]) ** 2 * 2 / 24
    np.testing.assert_allclose(get_line_data(ax, "mean")[:, 0], [1 / 8, lowest_mode_power])


def test_plot_3d_slices_of_dict_entry(rng):
    data = rng.normal(size=(2, 3, 4))
    prior = {"cube": ji.Normal(0 * data, 1), "other": ji.Normal(0, 1)}
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=1).amend(lambda s: s["cube"]))
    axes = ji.plot(posterior, part="cube", at=(0, 2, 1), labels=("z", "y", INVALID_MATHTEXT))
    for ax, expected in zip(axes[0], [data[0], data[:, 2], data[..., 1]], strict=True):
        np.testing.assert_allclose(ax.images[0].get_array(), expected / 2)
    assert axes[1, 1].get_title() == "σ at y = 2"
    with pytest.raises(ValueError, match="part="):
        ji.plot(posterior)


def test_plot_convergence(rng):
    ax = ji.plot_convergence(Run(None, np.array([np.inf, 3, 0.05]), 0.1))
    np.testing.assert_array_equal(get_line_data(ax, "error"), [[1, 2, 3], [np.inf, 3, 0.05]])
    likelihood = ji.Gaussian(rng.normal(size=12), std=1).amend(ji.Matrix(rng.normal(size=(12, 12))))
    posterior = ji.wiener_filter(ji.Normal(np.zeros(12), 1), likelihood, method="cg")
    steps, errors = get_line_data(ji.plot_convergence(posterior), "error")
    assert (steps[0], steps[-1], errors[-1]) == (1, posterior.info.steps, posterior.info.error)
    assert errors[0] > 0.01 > errors[-1]


def test_repr_is_one_line():
    posterior = ji.wiener_filter(ji.Normal(np.zeros(3), 1), ji.Gaussian([2, np.nan, -4], std=1))
    assert (
        repr(posterior) == "GaussianPosterior(shape=(3,), 0 samples, converged to 0 σ in 0 steps of diagonal)"
    )
    assert repr(posterior.info) == (
        "Info(converged=True, steps=0, error=0.0, route='diagonal', "
        "status='The inputs are valid and the estimator converged.')"
    )


def test_legend_shows_a_label_with_a_leading_underscore():
    ax = ji.plot_spectrum(build_white_field(ji.Grid(16, periodic=True)), label="_baseline")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_baseline"]
