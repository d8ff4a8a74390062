"""Fill the cloud gaps in a satellite's temperature map, with a model learnt from the map itself."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxinv as ji


def build_spectrum(std):
    """Return a flexible spectrum whose anisotropy is learnt at four scales."""
    slope, deviations = ji.Normal(-2.5, 0.5), ji.Normal(np.zeros(6), 3)
    return ji.Flexible(
        ji.LogNormal(std, std / 2), slope, deviations, anisotropy=ji.Normal(np.zeros((4, 2)), 0.7)
    )


def fit_model(observed, build_spectrum=build_spectrum):
    """Fit the noise level and the spectrum."""
    data_std, margins = np.nanstd(observed), [(0, n // 4 + -(n + n // 4) % 64) for n in observed.shape]
    # A periodic grid with a margin of missing pixels compiles faster than a non-periodic one.
    data = np.pad(observed, margins, constant_values=np.nan)
    prior = ji.CorrelatedField(
        ji.Grid(data.shape, periodic=True), build_spectrum(data_std), np.nanmean(observed)
    )
    likelihood = ji.Gaussian(data, std=ji.Uniform(data_std / 25, data_std / 10))
    # With this many pixels, an error of 5 σ in the parameters is negligible in the maps.
    return ji.fit(prior, likelihood, key=jax.random.key(0), tol=5, n_probes=1, method="cg")


def predict_pixels(model, observed):
    """Return the mean and standard deviation of a new measurement at each pixel."""
    noise, inside = model.likelihood.std, tuple(map(slice, observed.shape))
    likelihood = ji.Gaussian(model.likelihood.data.at[inside].set(observed), std=noise)
    posterior = ji.wiener_filter(model.prior, likelihood, tol=0.5, method="cg")
    return np.asarray(posterior.mean[inside]), np.hypot(posterior.error_bars(34)[0][inside], noise)


def save_figure(maps, path):
    figure = Figure(figsize=(15, 3.2), layout="constrained")
    limits = np.nanpercentile(maps["Observed"], [0.1, 99.9])
    for axes, (title, values) in zip(figure.subplots(1, 3), maps.items(), strict=True):
        scale = {"cmap": "magma"} if title == "Error bar" else {"clim": limits}
        figure.colorbar(axes.imshow(values, **scale), label="°C")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with `observed`, which is NaN under cloud")
    parser.add_argument(
        "--out", type=Path, default="predictions.npz", help="the figure has the same stem and .png"
    )
    args = parser.parse_args()
    observed = np.ma.masked_invalid(np.load(args.data)["observed"]).filled(np.nan)
    mean, std = predict_pixels(fit_model(observed), observed)
    np.savez(args.out, mean=mean, std=std)
    save_figure({"Observed": observed, "Filled": mean, "Error bar": std}, args.out.with_suffix(".png"))
