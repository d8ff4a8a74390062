"""`estimate_map` beside a jitted primal-dual method (Chambolle and Pock 2011) with tuned steps, in float32.

The peer is told the best of several step ratios, and the step count at which it is within 1e-4 of the
optimum. `estimate_map` is timed with its own stopping rule, and when it is told its step count too.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
import skimage.transform
from timing import time_calls

import jaxinv as ji

CHECK_INTERVAL, TARGET = 50, 1e-4


def build_problem(name, size):
    """Return the response, the data, the noise level and the prior's scale."""
    image = skimage.data.camera() / 255 if name == "deblurring" else skimage.data.shepp_logan_phantom()
    psf = np.exp(-np.sum((np.indices((13, 13)) - 6) ** 2, 0) / 8)
    response, std, scale = {
        "deblurring": (ji.Convolution(psf / psf.sum(), "same"), 0.01, 0.1),
        "tomography": (ji.Radon(ji.Grid((size, size)), np.arange(30) * np.pi / 30), 0.5, 0.05),
    }[name]
    clean = response(skimage.transform.resize(image, (size, size)))
    return response, clean + std * jax.random.normal(jax.random.key(0), clean.shape), std, scale


def build_peer(response, data, std, scale, size):
    """Return the objective, and a function that gives its values along the primal-dual iteration."""
    zeros = jnp.zeros((size, size))
    gain = jnp.linalg.norm(response(zeros + 1)) / size / 8**0.5  # gives both blocks the same norm

    def apply(x):
        return response(x) / gain, jnp.diff(x, axis=0), jnp.diff(x, axis=1)

    def compute_objective(x):
        y, *differences = apply(x)
        return (
            jnp.sum(((gain * y - data) / std) ** 2) / 2 + sum(jnp.abs(c).sum() for c in differences) / scale
        )

    @functools.partial(jax.jit, static_argnums=1)
    def iterate(ratio, interval_count):
        tau, sigma = ratio / 3.3, 1 / ratio / 3.3

        def take_step(_, state):
            x, duals = state
            new = x - tau * jax.linear_transpose(apply, zeros)(duals)[0]
            y, *rest = jax.tree.map(lambda dual, z: dual + sigma * z, duals, apply(2 * new - x))
            y = (y - sigma * data / gain) / (1 + sigma * (std / gain) ** 2)
            return new, (y, *(jnp.clip(c, -1 / scale, 1 / scale) for c in rest))

        def run_interval(state, _):
            state = jax.lax.fori_loop(0, CHECK_INTERVAL, take_step, state)
            return state, compute_objective(state[0])

        return jax.lax.scan(run_interval, (zeros, apply(zeros)), length=interval_count)[1]

    return compute_objective, iterate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--peer-steps", type=int, default=3000)
    options = parser.parse_args()
    print("| Problem | Steps | Time, s | Excess | Least steps | Time, s | Peer's steps | Peer's time, s |")
    print("|---" * 8 + "|")
    for name in ("deblurring", "tomography"):
        response, data, std, scale = problem = build_problem(name, options.size)
        model = ji.TotalVariation((options.size,) * 2, scale), ji.Gaussian(data, std=std).amend(response)
        estimate, _, seconds = time_calls(functools.partial(ji.estimate_map, *model), repeats=1)
        compute_objective, iterate = build_peer(*problem, options.size)
        count = options.peer_steps // CHECK_INTERVAL
        ratio = min(
            scale * np.geomspace(1e-3, 1e-1, 5), key=lambda x: np.nan_to_num(iterate(x, 8)[-1], nan=np.inf)
        )
        values = np.asarray(iterate(ratio, count))
        optimum = min(values.min(), compute_objective(estimate.mode))
        excesses = values / optimum - 1
        count = int(np.argmax(excesses < TARGET)) + 1 if excesses.min() < TARGET else count
        peer_seconds = time_calls(functools.partial(iterate, ratio, 8), repeats=1)[2] * count / 8
        for steps in itertools.count(CHECK_INTERVAL, CHECK_INTERVAL):
            run = functools.partial(ji.estimate_map, *model, max_steps=steps, throw=False)
            if compute_objective(run().mode) / optimum - 1 < TARGET or steps >= estimate.info.steps:
                break
        default = estimate.info.steps, seconds, compute_objective(estimate.mode) / optimum - 1
        figures = *default, steps, time_calls(run, repeats=1)[2], count * CHECK_INTERVAL, peer_seconds
        print(name, *(f"{x:.4g}" for x in figures), sep=" | ", flush=True)
