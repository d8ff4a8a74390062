"""Estimated error bars against exact ones on the six masked problems, and their cost, in float64."""

import argparse

import jax
import numpy as np
from problems import MASKS, build_prior, draw_masked_problem
from timing import time_calls

import jaxinv as ji


def compare_error_bars(name, n, pixel_count):
    _, data, std = draw_masked_problem(name, (n, n))
    prior, likelihood = build_prior((n, n)), ji.Gaussian(data, std=std)

    def compute_posterior(**options):
        return ji.wiener_filter(prior, likelihood, **{"method": "cg"} | options)

    if n <= 64:
        indices, exact = np.arange(n * n), compute_dense_std(prior, std)
    else:
        indices = np.random.default_rng(0).choice(n * n, pixel_count, replace=False)
        exact = compute_posterior(tol=0.1).summary(lambda s: s.ravel()[indices]).std
    (estimated, reported_error), _, seconds = time_calls(lambda: compute_posterior().error_bars(), 1)
    mean_seconds = time_calls(compute_posterior, 3)[2]
    error = estimated.ravel()[indices] / exact - 1
    relative_errors = np.sqrt(np.mean(error**2)), reported_error, np.abs(error).max(), error.mean()
    cells = "".join(f"{value:10.1%}" for value in relative_errors)
    print(f"{n:<6}{name:8}{cells}{seconds:10.2f}{seconds / mean_seconds - 1:11.1f}×", flush=True)


def compute_dense_std(prior, std):
    n = len(std)
    kernel = np.fft.ifft2(np.asarray(prior.spectrum.amplitude(prior.grid)) ** -2.0).real
    rows, columns = np.indices((n, n)).reshape(2, -1)
    precision = kernel[(rows[:, None] - rows) % n, (columns[:, None] - columns) % n] + np.diag(
        std.ravel() ** -2
    )
    return np.sqrt(np.diag(np.linalg.inv(precision)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=(64, 512))
    parser.add_argument("--pixels", type=int, default=60, help="number of pixels solved exactly above 64²")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    titles = "".join(f"{title:>10}" for title in ("rms", "reported", "worst", "bias", "seconds"))
    print(f"{'side':14}{titles}{'÷ mean':>12}")
    for n in options.sizes:
        for name in MASKS:
            compare_error_bars(name, n, options.pixels)
