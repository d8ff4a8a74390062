"""The accuracy and the speed of `sample_posterior`, in float32.

`mixture` is the benchmark of Cardoso et al. (2024), given only the denoiser. `field` uses the exact denoiser
of a Gaussian field under a mask. `counts` compares effective samples a second with blackjax's adapted NUTS.
"""

import argparse
import functools
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from timing import time_calls

import jaxinv as ji
from jaxinv.inference.sampling.chains import diagnose_chains

KEY, SAMPLE_COUNT = jax.random.key(0), 2000


def denoise_mixture(means, weights, x, std):
    shares = jax.nn.softmax(jnp.log(weights) + (means @ x - jnp.sum(means**2, 1) / 2) / (1 + std**2))
    return (x + std**2 * shares @ means) / (1 + std**2)


def measure_mixture(options):
    size = options.size or 10
    means, distances = np.tile(8.0 * (np.indices((5, 5)).reshape(2, -1).T - 2), size // 2), []
    for seed in range(options.draws):
        rng = np.random.default_rng(seed)
        weights, row, gain = rng.normal(size=25) ** 2, rng.normal(size=size), rng.random()
        weights, row, noise = weights / weights.sum(), gain * row / np.linalg.norm(row), gain * rng.random()
        datum = row @ (rng.choice(means, p=weights) + rng.normal(size=size)) + noise * rng.normal()
        shares = weights * np.exp(-((datum - means @ row) ** 2) / (2 * gain**2 + 2 * noise**2))
        exact = rng.choice(means, SAMPLE_COUNT, p=shares / shares.sum()) + rng.normal(
            size=(SAMPLE_COUNT, size)
        )
        exact += np.outer(datum + noise * rng.normal(size=SAMPLE_COUNT) - exact @ row, row) / (
            gain**2 + noise**2
        )
        prior = ji.DenoiserPrior(
            functools.partial(denoise_mixture, means, weights), size, 0.05, 100 * size**0.5
        )
        likelihood, start = ji.Gaussian([datum], std=noise).amend(ji.Matrix(row[None])), time.perf_counter()
        posterior = ji.sample_posterior(prior, likelihood, key=KEY, n_samples=SAMPLE_COUNT, throw=False)
        directions = rng.normal(size=(size, 1000))
        first, second = (
            np.sort(x @ directions / np.linalg.norm(directions, axis=0), 0)
            for x in (np.asarray(posterior.samples), exact)
        )
        distances.append(np.sqrt(np.mean((first - second) ** 2)))
        info = posterior.info
        print(
            f"distance {distances[-1]:.2f} in {time.perf_counter() - start:.0f} s",
            info,
            flush=True,
        )
    print(f"mean sliced Wasserstein distance in {size} dimensions: {np.mean(distances):.2f}")


def measure_field(options):
    grid = ji.Grid((options.size or 128,) * 2, periodic=True)
    field = ji.CorrelatedField(grid, ji.Matern(1, 8, 1.5))
    power = field.spectrum.amplitude(grid)[:, : grid.shape[1] // 2 + 1] ** 2
    prior = ji.DenoiserPrior(
        lambda x, std: jnp.fft.irfft2(power / (power + std**2) * jnp.fft.rfft2(x)), grid.shape, 0.01, 100
    )
    data = field.sample(KEY) + 0.1 * jax.random.normal(jax.random.key(1), grid.shape)
    likelihood = ji.Gaussian(jnp.where(field.sample(jax.random.key(2)) > 0.5, np.nan, data), std=0.1)
    start = time.perf_counter()
    actual = jax.block_until_ready(ji.sample_posterior(prior, likelihood, key=KEY, n_samples=200))
    seconds, expected = time.perf_counter() - start, ji.wiener_filter(field, likelihood)
    mean, std = (
        np.sqrt(np.mean((x / expected.std) ** 2))
        for x in (actual.mean - expected.mean, actual.std - expected.std)
    )
    print(f"mean {mean:.3f} σ, σ {std:.1%}, {actual.info.steps} steps, {seconds:.0f} s")


def measure_counts(options):
    prior = ji.CorrelatedField(
        ji.Grid((options.size or 64,) * 2, periodic=True), ji.Matern(1, 8, 1.5), 2
    ).map(jnp.exp)
    likelihood = ji.Poisson(jax.random.poisson(KEY, prior.sample(KEY)))
    density = ji.log_density(prior, likelihood)

    @jax.jit
    def run_peer(key):
        (state, parameters), _ = blackjax.window_adaptation(blackjax.nuts, density.log_prob).run(
            key, density.start, 500
        )
        step = blackjax.nuts(density.log_prob, **parameters).step

        def add_draw(state, key):
            state = step(key, state)[0]
            return state, density.signal(state.position)

        return jax.lax.scan(add_draw, state, jax.random.split(key, 400))[1]

    calls = {
        "jaxinv": lambda: ji.sample_posterior(prior, likelihood, key=KEY, n_samples=400).samples,
        "blackjax": lambda: run_peer(KEY),
    }
    for name, call in calls.items():
        samples, first, warm = time_calls(call, repeats=1)
        effective = diagnose_chains(samples.reshape(4, 100, -1))[0]
        print(
            f"{name}: {effective:.0f} effective samples in {warm:.1f} s, or {first:.1f} s at first",
            flush=True,
        )


if __name__ == "__main__":
    tasks = {"mixture": measure_mixture, "field": measure_field, "counts": measure_counts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--size", type=int, help="the mixture's dimension, or the pixels along each side")
    parser.add_argument("--draws", type=int, default=8, help="of the mixture's problem")
    options = parser.parse_args()
    tasks[options.task](options)
