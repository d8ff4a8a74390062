"""Time every estimator under every JAX transformation, and the Wiener filter on random problems.

Each estimator runs at each size in both precisions, and in each dimension in both. With --full it runs
in every combination.
"""

import argparse
import itertools
import math

import jax
import jax.numpy as jnp
import nifty.re as jft
import numpy as np
from peers import TOL
from problems import MASKS, draw_noise_map
from timing import time_calls, time_compiled

import jaxinv as ji

SIDES = {  # primes, for 1, 2 and 3 dimensions
    100: (101, 11, 5),
    10**4: (10_007, 101, 23),
    10**6: (1_000_003, 1009, 101),
}
BITS = (64, 32)


def draw_problem(rng, shape, periodic, noise=None, smoothness=None, mask=None):
    """Return a prior, data, a noise level and their description."""
    smoothness, mask = smoothness or rng.choice([0.5, 1.5, 2.5, np.inf]), mask or rng.choice(MASKS)
    noise, length = noise or 10 ** rng.uniform(-4, 0), shape[0] * rng.uniform(0.03, 0.2)
    prior = ji.CorrelatedField(ji.Grid(shape, periodic=periodic), ji.Matern(1, length, smoothness))
    std = draw_noise_map(mask, rng, shape, noise)
    signal = prior.sample(jax.random.key(rng.integers(2**31)))
    data = np.where(np.isinf(std), np.nan, signal + np.nan_to_num(std, posinf=0) * rng.normal(size=shape))
    return prior, jnp.asarray(data), jnp.asarray(std), f"{mask} ν={smoothness} noise={noise:.0e}"


def build_estimators(prior):
    """Return each estimator as a function from the data and their noise level to an array."""
    key, grid = jax.random.key(0), prior.grid
    unknown = ji.CorrelatedField(grid, ji.Matern(ji.LogNormal(1, 1), prior.spectrum.length, 1.5))
    spikes = ji.Mixture([0.9, 0.1], [ji.Normal(0, 0), ji.Normal(0, 3)], independent=True)
    state_space = ji.StateSpace(ji.Normal([0, 0], 10), [[1, 1], [0, 1]], 0.01 * np.eye(2), [[1, 0]], 0.1)

    def build_likelihood(data, std):
        return ji.Gaussian(data, std=std)

    def build_blurred_likelihood(data, _):
        return ji.Gaussian(jnp.nan_to_num(data), std=0.1).amend(lambda s: s + 0.4 * jnp.roll(s, 1, 0))

    return {
        "wiener_filter": lambda *d: ji.wiener_filter(prior, build_likelihood(*d)).mean,
        "samples": lambda *d: ji.wiener_filter(prior, build_likelihood(*d), key=key, n_samples=4).samples,
        "least_squares": lambda *d: ji.least_squares(build_blurred_likelihood(*d), grid.shape).mean,
        "ridge": lambda *d: ji.ridge(build_blurred_likelihood(*d), grid.shape, 1.0).mean,
        "lmmse": lambda *d: ji.lmmse(prior, build_likelihood(*d)).mean,
        "score": lambda *d: ji.score(prior, build_likelihood(*d)),
        "tweedie": lambda *d: ji.tweedie(spikes, build_likelihood(*d)),
        "kalman_filter": lambda d, _: ji.kalman_filter(state_space, d.ravel()).mean,
        "kalman_smoother": lambda d, _: ji.kalman_smoother(state_space, d.ravel()).mean,
        "log_evidence": lambda *d: ji.log_evidence(prior, build_likelihood(*d)),
        "fit": lambda *d: ji.fit(unknown, build_likelihood(*d), key=key).prior.spectrum.std,
        "optimize_kl": lambda *d: (
            ji.optimize_kl(prior, build_likelihood(*d).amend(jnp.arcsinh), key=key, n_samples=4).mean
        ),
    }


NAMES = list(build_estimators(ji.CorrelatedField(ji.Grid(5), ji.Matern(1, 1, 1))))


def time_interfaces(options):
    print(
        f"{'':40}{'compile, s':>10}{'jit, ms':>10}{'eager':>8}{'vmap':>8}{'grad':>8}   (per item, over jit)"
    )
    for size, name, bits, ndim in itertools.product(
        options.sizes, options.estimators, options.bits, (1, 2, 3)
    ):
        indices = list(SIDES).index(size), NAMES.index(name), BITS.index(bits)
        if ndim in options.dimensions and (options.full or ndim == 1 + sum(indices) % 3):
            with jax.enable_x64(bits == 64):
                time_row(
                    np.random.default_rng([options.seed, *indices]), name, (SIDES[size][ndim - 1],) * ndim
                )
            jax.clear_caches()


def time_row(rng, name, shape):
    prior, *arguments, _ = draw_problem(rng, shape, False, noise=0.3, smoothness=1.5)
    function, pair_count = build_estimators(prior)[name], 2 if math.prod(shape) < 10**5 else 1
    # Mirror images share no mask with their neighbours in the batch, and differ only in their random draws.
    batch = [jnp.stack([x, jnp.flip(x)] * pair_count) for x in arguments]
    _, first, warm = time_compiled(function, *arguments)
    pair_seconds = warm + time_compiled(function, *map(jnp.flip, arguments))[2]
    ratios = [
        time_calls(lambda: function(*arguments), 10, 0.5)[2] / warm,
        time_compiled(jax.vmap(function), *batch)[2] / (pair_count * pair_seconds),
    ]
    ratios.append(time_compiled(jax.grad(lambda *d: jnp.sum(function(*d) ** 2)), *arguments)[2] / warm)
    cells = "".join(f"{ratio:8.2f}" for ratio in ratios)
    print(f"{name:16}{shape!s:16}{batch[0].dtype!s:8}{first:10.1f}{warm * 1e3:10.2f}{cells}", flush=True)


@jax.jit
def compute_posterior(prior, data, std):
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std), throw=False)
    return posterior.mean, posterior.latent, posterior.info.steps, posterior.info.converged


@jax.jit
def compute_peer_error(prior, data, std, steps, reference):
    """Return the error of NIFTy.re's CG on the same model after `steps` steps, in posterior σ."""
    field, zero = prior.prepare(), jnp.zeros(prior.domain.shape)
    model = jft.Model(lambda xi: field(xi), domain=jft.ShapeWithDtype(zero.shape), white_init=True)
    likelihood = jft.Gaussian(jnp.nan_to_num(data), lambda x: x / std**2, lambda x: x / std).amend(model)

    def apply_metric(v):
        return v + likelihood.metric(zero, v)

    error = (
        jft.static_cg(apply_metric, -jax.grad(likelihood)(zero), miniter=steps, maxiter=steps, absdelta=0.0)[
            0
        ]
        - reference
    )
    return jnp.sqrt(jnp.vdot(error, apply_metric(error)))


def compare_random_problems(options):
    print("\nNIFTy.re gets as many steps as fit in our time; an error above 0.01 σ means that it is slower.")
    print("float32 is compared with float64 at each pixel, in the largest σ that the noise allows there.")
    print(f"{'':56}{'steps':>6}{'ms':>9}{'NIFTy.re σ':>12}{'float32 σ':>12}{'steps':>6}")
    for size, ndim in itertools.product(options.sizes, options.dimensions):
        rng = np.random.default_rng([options.seed, size, ndim])
        shape, periodic = (SIDES[size][ndim - 1],) * ndim, size == 10**4 and ndim == 2
        for _ in range(options.draws):
            prior, data, std, description = draw_problem(rng, shape, periodic)
            single = jax.tree.map(lambda x: np.asarray(x, np.float32), (prior, data, std))
            double = jax.tree.map(lambda x: jnp.asarray(x, float), single)
            (mean, latent, steps, converged), _, seconds = time_calls(
                lambda args=double: compute_posterior(*args), 3, 0.5
            )
            step_seconds = (
                time_calls(lambda args=double, x=latent: compute_peer_error(*args, 10, x), 2, 0.5)[2] / 12
            )
            peer_error = compute_peer_error(*double, math.ceil(seconds / step_seconds), latent)
            with jax.enable_x64(False):
                single_mean, _, single_steps, single_converged = compute_posterior(*single)
            single_error = np.max(np.abs(np.asarray(single_mean) - mean) / np.minimum(std, 1))
            single_cell = f"{single_error:12.0e}" if single_converged else f"{'rejected':>12}"
            flag = "" if converged and not peer_error <= TOL else "  slower" if converged else "  failed"
            print(
                f"{shape!s:18}{description:38}{steps:6}{seconds * 1e3:9.1f}{peer_error:12.0e}{single_cell}"
                f"{single_steps:6}{flag}",
                flush=True,
            )
        jax.clear_caches()


def time_scaling(_):
    print(f"\n{'clouds, not periodic':22}{'steps':>6}{'ms':>10}{'MB':>10}")
    for side in (250, 251, 256, 791):
        arguments = draw_problem(np.random.default_rng(1), (side, side), False, 0.1, 1.5, "clouds")[:3]
        program = compute_posterior.lower(*arguments).compile()
        (*_, steps, _), _, seconds = time_calls(lambda f=program, args=arguments: f(*args))
        megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
        print(f"{f'{side}²':22}{steps:6}{seconds * 1e3:10.1f}{megabytes:10.0f}", flush=True)


if __name__ == "__main__":
    parts = {"interfaces": time_interfaces, "problems": compare_random_problems, "scaling": time_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {"parts": parts, "estimators": NAMES, "sizes": SIDES, "dimensions": (1, 2, 3), "bits": BITS}
    for flag, values in choices.items():
        kind = type(next(iter(values)))
        parser.add_argument(f"--{flag}", nargs="+", type=kind, choices=values, default=list(values))
    parser.add_argument("--draws", type=int, default=6, help="problems for each shape")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for part in options.parts:
        parts[part](options)
