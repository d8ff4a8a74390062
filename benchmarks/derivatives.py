"""Gradients of the nonlinear estimators in forward calls, and sequential updates in joint solves."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_calls, time_compiled

import jaxinv as ji

KEY = jax.random.key(0)


def time_gradients(grid):
    field, exposure = ji.CorrelatedField(grid, ji.Matern(1, 12, 1.5)), np.geomspace(0.1, 30, grid.shape[1])
    counts = np.random.default_rng(0).poisson(exposure * np.exp(field.sample(KEY)))
    unknown = ji.CorrelatedField(grid, ji.Matern(ji.LogNormal(1, 1), ji.LogNormal(10, 5), 1.5))
    estimators = {
        "laplace": lambda likelihood: ji.laplace(field, likelihood),
        "optimize_kl": lambda likelihood: ji.optimize_kl(field, likelihood, key=KEY, n_samples=8),
        "with two parameters": lambda likelihood: ji.optimize_kl(unknown, likelihood, key=KEY, n_samples=8),
    }
    for name, estimate in estimators.items():

        def compute_loss(gain, estimate=estimate):
            return jnp.sum(estimate(ji.Poisson(counts).amend(lambda s: gain * jnp.exp(s))).mean ** 2)

        forward, gradient = (time_compiled(f, exposure)[2] for f in (compute_loss, jax.grad(compute_loss)))
        print(f"{name}: {forward:.2f} s; its gradient takes {gradient / forward:.1f} calls", flush=True)


def time_updates(grid, count=10):
    rng, field = np.random.default_rng(0), ji.CorrelatedField(grid, ji.Matern(1, 12, 1.5))
    images = field.sample(KEY) + 0.1 * rng.normal(size=(count, *grid.shape))
    sensors = [ji.Gaussian(np.where(rng.random(grid.shape) < 0.03, x, np.nan), std=0.1) for x in images]

    def update_in_turn():
        posterior = ji.wiener_filter(field, sensors[0])
        for sensor in sensors[1:]:
            posterior = ji.wiener_filter(posterior.as_prior(), sensor)
        return posterior.mean

    joint = time_calls(lambda: ji.wiener_filter(field, sum(sensors)).mean)[2]
    _, first, warm = time_calls(update_in_turn)
    print(
        f"{count} updates: first call {first:.0f} s; warm, each takes {warm / count / joint:.1f} joint solves"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128)
    grid = ji.Grid((parser.parse_args().size,) * 2, periodic=True)
    jax.config.update("jax_enable_x64", True)
    time_gradients(grid)
    time_updates(grid)
