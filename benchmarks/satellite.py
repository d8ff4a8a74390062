"""Choose the satellite example's model by holding out observed pixels under transformed cloud masks.

    python -m benchmarks.satellite DATA.npz

Each candidate is fitted once, with the first set of pixels held out, and then predicts every set.
"""

import argparse

import jax.numpy as jnp
import numpy as np
import scipy.stats

import jaxinv as ji
from examples.satellite import build_spectrum, fit_model, predict_pixels


def build_two_materns(std):
    """Return the sum of a short-range and a long-range Matérn spectrum, each with any anisotropy."""

    def build_length_prior(pixels):
        return ji.Normal(np.zeros(3), 0.5).map(
            lambda x: pixels * jnp.array([[1, 0], [x[2], 1]]) * jnp.exp(x[:2])
        )

    fine = ji.Matern(ji.LogNormal(std / 2, std / 3), build_length_prior(2.5), 1.5)
    return fine + ji.Matern(ji.LogNormal(std, std / 2), build_length_prior(50), 1)


CANDIDATES = {"flexible": build_spectrum, "two Matérns": build_two_materns}


def transform_cloud_mask(clouds):
    return {
        "flipped": clouds[::-1],
        "mirrored": clouds[:, ::-1],
        "shifted": np.roll(clouds, (len(clouds) // 3, -clouds.shape[1] // 5), (0, 1)),
    }


def compute_scores(truth, mean, std):
    """Return the RMSE, MAE, CRPS and the coverage of the 95% intervals."""
    error, normal = truth - mean, scipy.stats.norm
    z = error / std
    crps = std * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)
    return np.sqrt(np.mean(error**2)), np.abs(error).mean(), crps.mean(), np.mean(np.abs(z) < 1.96)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    observed = np.ma.masked_invalid(np.load(parser.parse_args().data)["observed"]).filled(np.nan)
    masks = {
        name: mask & ~np.isnan(observed) for name, mask in transform_cloud_mask(np.isnan(observed)).items()
    }
    for candidate, build in CANDIDATES.items():
        model = fit_model(np.where(masks["flipped"], np.nan, observed), build)
        print(f"\n{candidate}: {model.info.steps} Newton steps, {model.info.solver_steps} CG steps")
        for name, value in model.parameters.items():
            print(f"  {name} = {np.asarray(value, float).round(2).tolist()}")
        print(f"{'Clouds':12} {'Pixels':>7}   RMSE    MAE   CRPS  Cover")
        for name, is_held_out in masks.items():
            mean, std = predict_pixels(model, np.where(is_held_out, np.nan, observed))
            row = compute_scores(observed[is_held_out], mean[is_held_out], std[is_held_out])
            print(f"{name:12} {is_held_out.sum():7}", *(f"{x:6.3f}" for x in row), flush=True)


if __name__ == "__main__":
    main()
