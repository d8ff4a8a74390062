"""Diagnostic plots. Each function takes and returns one matplotlib `Axes`."""

import math
import re
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxinv.core.arrays import flatten, reshape_along_axis
from jaxinv.core.containers.values import as_numpy
from jaxinv.fields.correlated_field import CorrelatedField
from jaxinv.inference.evidence.fit import Fit
from jaxinv.inference.posterior import GaussianPosterior, Posterior
from jaxinv.inference.wiener import wiener_filter
from jaxinv.io.checkpoint import Run
from jaxinv.io.observations import check_unbatched, get_core_model, select_part
from jaxinv.plotting.axes import LITERAL_TEXT, get_single_axes
from jaxinv.priors.model import ModelLike
from jaxinv.spaces.embedding import compute_latent_shape
from jaxinv.spaces.grid import Grid, check_is_grid
from jaxinv.spaces.sphere import Sphere
from jaxinv.spectra.base import Spectrum, compute_wavenumbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The ratio of the radii of consecutive wavenumber shells, chosen for legibility on logarithmic axes.
SHELL_RATIO = 1.1


def plot_spectrum(
    source: ModelLike | Fit | Posterior,
    ax: "Axes | None" = None,
    *,
    part: str | None = None,
    label: str | None = None,
) -> "Axes":
    """Plot a field's spectral density against `k`, averaged over directions, in the units of `PowerSpectrum`.

    On a sphere it plots `cl` against ℓ. On a grid, for a posterior it adds the periodograms of the mean and
    of the samples, unless the field was mapped. A spectrum that `optimize_kl` learnt gets a band from the
    16th to the 84th percentile of its samples.

    Args:
        source: A `CorrelatedField`, or a fit or a posterior whose prior is one.
        ax: The axes to draw on; by default those of a new figure.
        part: The key to select if the prior is a dict.
        label: The field's name in the legend: by default "prior", or "posterior" if it was learnt.

    Returns:
        The matplotlib `Axes`.

    Raises:
        TypeError: If the selected prior is not a `CorrelatedField`.
        ValueError: If `source` is a batch of posteriors.
    """
    prior = source.problem.prior if isinstance(source, Posterior) else getattr(source, "prior", source)
    field = get_core_model(prior, part)
    if not isinstance(field, CorrelatedField):
        raise TypeError(
            f"The prior of `source` must be a CorrelatedField, got {type(field).__name__}. Select "
            "an entry of a dict with part=."
        )
    grid, ax, is_angular = field.grid, get_single_axes(ax), isinstance(field.grid, Sphere)
    if not is_angular:
        check_is_grid("plot_spectrum of a covariance function", grid)

    def average_power(spectrum: Spectrum) -> tuple[np.ndarray, np.ndarray]:
        if is_angular:
            return np.arange(1, grid.lmax + 1), as_numpy(spectrum.compute_angular_power(grid.lmax))[1:]
        modes = tuple(map(slice, compute_latent_shape(grid)))
        power = as_numpy(spectrum.amplitude(grid))[modes] ** 2 * math.prod(grid.spacing)
        return _average_shells(as_numpy(compute_wavenumbers(grid))[modes], power)

    samples = _build_sample_spectra(source, field.spectrum, part) if isinstance(source, Posterior) else []
    shells, power = average_power(field.spectrum)
    (line,) = ax.loglog(
        shells, power, label=("posterior" if samples else "prior") if label is None else label
    )
    if samples:
        low, high = np.percentile([average_power(spectrum)[1] for spectrum in samples], [16, 84], axis=0)
        ax.fill_between(shells, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    if (
        not is_angular
        and isinstance(source, Posterior)
        and field is (prior if part is None else getattr(prior, "parts", {}).get(part))
    ):
        check_unbatched(source)
        for name, signals in {
            "mean": select_part(source.mean, part)[None],
            "samples": select_part(source.samples, part),
        }.items():
            if len(signals):
                ax.loglog(
                    *_average_shells(*_compute_periodogram(grid, signals - as_numpy(field.mean))),
                    ".",
                    label=name,
                )
    names = ("ℓ", "angular power") if is_angular else ("k (cycles per unit length)", "spectral density")
    ax.set(xlabel=names[0], ylabel=names[1])
    # Matplotlib hides labels that start with an underscore, as those that it generates do.
    handles = [
        x
        for x in (*ax.lines, *ax.collections)
        if not re.fullmatch(r"_(child\d+|nolegend_)", str(x.get_label()))
    ]
    texts = ax.legend(handles, ["label"] * len(handles), frameon=False).get_texts()
    for text, handle in zip(texts, handles, strict=True):
        text.set(text=handle.get_label(), **LITERAL_TEXT)
    return ax


def _build_sample_spectra(posterior: Posterior, spectrum: Spectrum, part: str | None) -> list[Spectrum]:
    """Return `spectrum` with each sample of its learnt parameters, or an empty list if it has none."""
    samples = {
        name.partition(".spectrum")[2]: values
        for name, values in getattr(posterior, "parameters", {}).items()
        if name.startswith("prior") and ".spectrum" in name and (part is None or f"[{part!r}]" in name)
    }

    def substitute_sample(i: int) -> Spectrum:
        return jax.tree.map_with_path(
            lambda path, x: samples[key][i] if (key := jax.tree_util.keystr(path)) in samples else x, spectrum
        )

    if samples:
        check_unbatched(posterior)
    return [substitute_sample(i) for i in range(max(map(len, samples.values()), default=0))]


def plot_residuals(posterior: Posterior, ax: "Axes | None" = None) -> "Axes":
    """Plot a histogram of each sensor's whitened residuals `N^-1/2 (d - R m)` against the standard normal.

    The posterior mean `m` fits part of the noise, so under a correct model their variance is at most one.
    For other noise than Gaussian they are quantile residuals, which are standard normal too.

    Args:
        posterior: An unbatched posterior.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib `Axes`.

    Raises:
        ValueError: If `posterior` is batched.
    """
    check_unbatched(posterior)
    problem, sensor_residuals = posterior.problem, []
    signal = posterior.mean if problem.readout is None else problem.prior(posterior.latent)
    for sensor, prediction in zip(problem.likelihood.parts, problem.likelihood.predict(signal), strict=True):
        values = sensor.likelihood.standardise_residuals(jax.random.key(0), prediction)
        is_measured = sensor.likelihood.approximate_gaussian(prediction)[0].measured
        sensor_residuals.append(
            as_numpy(flatten(values[is_measured if values.shape == is_measured.shape else values != 0]))
        )
    ax, limit = get_single_axes(ax), max(np.abs(values).max(initial=4) for values in sensor_residuals)
    for i, values in enumerate(sensor_residuals):
        if values.size:
            label = (
                f"{f'sensor {i}' if sensor_residuals[1:] else 'data'}: rms {np.sqrt(np.mean(values**2)):.2f}"
            )
            ax.hist(values, "sqrt", density=True, alpha=0.6, label=label)
    x = np.linspace(-limit, limit, 401)
    ax.plot(x, np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi), color="0.3", label="standard normal")
    ax.set(xlabel="residual / noise", ylabel="density")
    ax.legend(frameon=False)
    return ax


def plot_convergence(source: Run | Posterior, ax: "Axes | None" = None) -> "Axes":
    """Plot `.info.error`, in posterior standard deviations, against the step.

    Args:
        source: A `Run`, or the posterior of `wiener_filter`. That has no history, so its solve is
            repeated with up to ten values of `max_steps`.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The matplotlib `Axes`.

    Raises:
        TypeError: If `source` is any other result.
        ValueError: If `source` is a batch of posteriors.
    """
    if isinstance(source, Run):
        steps, errors, tol = np.arange(len(source.errors)) + 1, source.errors, source.tol
    elif isinstance(source, GaussianPosterior):
        check_unbatched(source)
        problem, tol, step_count = source.problem, source.settings.tol.item(), int(source.info.steps)
        options: dict[str, Any] = {"tol": tol, "position": problem.position, "method": source.settings.method}
        step_limits = np.unique(np.linspace(1, max(step_count, 1), 10).astype(int))
        infos = [
            wiener_filter(problem.prior, problem.likelihood, **options, max_steps=n, throw=False).info
            for n in step_limits
        ]
        steps, errors = [int(info.steps) for info in infos], [float(info.error) for info in infos]
    else:
        raise TypeError(
            f"`source` is a {type(source).__name__}, which has no convergence history. Pass the "
            "result of run(fit, ...) or run(optimize_kl, ...)."
        )
    ax = get_single_axes(ax)
    ax.semilogy(steps, errors, ".-", label="error")
    ax.axhline(tol, color="0.3", linestyle="--", linewidth=1, label="tol")
    ax.set(xlabel="step", ylabel="error (σ)")
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    return ax


def _compute_periodogram(grid: Grid, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `k` and the mean spectral density of `signals`, with a Hann window on non-periodic axes."""
    taper, k_squared = np.ones(grid.shape), np.zeros(grid.shape)
    for a, (n, spacing, periodic) in enumerate(zip(grid.shape, grid.spacing, grid.periodic, strict=True)):
        taper *= 1 if periodic else reshape_along_axis(np.hanning(n + 2)[1:-1], a, grid.ndim)
        k_squared += reshape_along_axis(np.fft.fftfreq(n, spacing) ** 2, a, grid.ndim)
    modes = np.fft.fftn(signals * taper, axes=range(1, grid.ndim + 1))
    return np.sqrt(k_squared), np.mean(np.abs(modes) ** 2, axis=0) * math.prod(grid.spacing) / np.sum(
        taper**2
    )


def _average_shells(k: np.ndarray, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `k` and `power` over logarithmically spaced shells, excluding `k = 0`."""
    k, power = k[k > 0], power[k > 0]
    shell = np.unique(np.round(np.log(k / k.min()) / math.log(SHELL_RATIO)), return_inverse=True)[1]
    return np.bincount(shell, k) / np.bincount(shell), np.bincount(shell, power) / np.bincount(shell)
