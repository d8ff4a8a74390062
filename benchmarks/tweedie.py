"""Denoising under an independent mixture of three Gaussians, against the closed form in NumPy, in float64."""

import argparse

import jax
import numpy as np
from timing import time_calls

import jaxinv as ji

WEIGHTS, MEANS, STDS, NOISE_STD = (
    np.array([0.6, 0.3, 0.1]),
    np.array([0.0, 1, -2]),
    np.array([0, 0.5, 3]),
    0.5,
)


def compute_closed_form(data):
    """Return the posterior mean. The components are on the first axis, which is NumPy's faster layout."""
    variances = (STDS**2 + NOISE_STD**2)[:, None]
    innovations = data - MEANS[:, None]
    logits = np.log(WEIGHTS[:, None] / np.sqrt(variances)) - innovations**2 * (0.5 / variances)
    responsibilities = np.exp(logits - logits.max(axis=0))
    return data - (responsibilities * innovations * (NOISE_STD**2 / variances)).sum(
        axis=0
    ) / responsibilities.sum(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=10**6)
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    data = 2 * np.random.default_rng(0).normal(size=args.pixels)
    prior = ji.Mixture(WEIGHTS, list(map(ji.Normal, MEANS, STDS)), independent=True)
    likelihood, compiled = ji.Gaussian(data, std=NOISE_STD), jax.jit(ji.tweedie)
    expected, first, peer_seconds = time_calls(lambda: compute_closed_form(data), args.repeats)
    print(f"{'milliseconds':20}{'first':>10}{'warm':>10}{'speed-up':>10}")
    print(f"{'NumPy':20}{1e3 * first:10.1f}{1e3 * peer_seconds:10.1f}")
    for name, function in {"jaxinv": ji.tweedie, "jaxinv under jit": compiled}.items():
        result, first, warm = time_calls(lambda function=function: function(prior, likelihood), args.repeats)
        np.testing.assert_allclose(result, expected, atol=1e-12)
        print(f"{name:20}{1e3 * first:10.1f}{1e3 * warm:10.1f}{peer_seconds / warm:9.1f}×")


if __name__ == "__main__":
    main()
