"""The Wiener filter against NIFTy.re and a hand-written PCG, all to 0.01 posterior σ, in float64."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from peers import TOL, Nifty, time_fourier_pcg
from problems import (
    MASKS,
    build_gaussian_psf,
    build_prior,
    compute_amplitude_scale,
    compute_wavenumbers,
    draw_masked_problem,
)
from timing import time_calls, time_single_call

import jaxinv as ji


def compare_solvers(name, n, include_samples):
    """Print one row of the table, and return its speed-ups."""
    shape, psf = (n, n), build_gaussian_psf((n, n), 2.0) if name == "blur" else None
    _, data, std = draw_masked_problem(name, shape)
    prior, data, std = build_prior(shape), jnp.asarray(data), jnp.asarray(std)
    amplitude = compute_amplitude_scale(shape) / (5 + compute_wavenumbers(shape) ** 2)
    response = ji.chain() if psf is None else ji.Convolution(psf, mode="wrap")

    def compute_posterior(data=data, std=std, **options):
        return ji.wiener_filter(prior, ji.Gaussian(data, std=std).amend(response), **options)

    jax.clear_caches()
    posterior, first, warm = time_calls(compute_posterior, repeats=20)
    jitted = jax.jit(lambda *args: compute_posterior(*args).mean)
    jit_seconds = time_calls(lambda: jitted(data, std), repeats=20)[2]
    nifty = Nifty(jnp.asarray(amplitude), response, data, std).solve_reference()
    error = nifty.compute_error(posterior.latent)
    assert error <= TOL, error
    (pcg_seconds, pcg_steps), peer_seconds = time_fourier_pcg(amplitude, psf, data, std), nifty.time_mean()
    row = (
        f"{name:8}{posterior.info.route:>13}{posterior.info.steps:6}{error:8.0e}{first:7.1f}{warm * 1e3:8.1f}"
    )
    row += f"{jit_seconds * 1e3:8.1f}{nifty.steps:8}{peer_seconds * 1e3:8.0f}"
    row += f"{peer_seconds / warm:7.0f}×{peer_seconds / jit_seconds:7.0f}×"
    row += f"{pcg_steps:7}{pcg_seconds * 1e3:8.1f}{pcg_seconds / warm:7.1f}×"
    ratios = [peer_seconds / warm, peer_seconds / jit_seconds]
    if include_samples and name in MASKS:
        warm = time_calls(lambda: compute_posterior(key=jax.random.key(0), n_samples=20))[2]
        peer_seconds += 10 * nifty.time_pair()  # it draws its pairs sequentially
        row += f"{warm * 1e3:9.0f}{peer_seconds * 1e3:9.0f}{peer_seconds / warm:7.0f}×"
        ratios.append(peer_seconds / warm)
    print(row, flush=True)
    return ratios


def time_scaling(sizes):
    print("\nsteps, then the clouds problem's ms and memory in grid arrays")
    print(f"{'side':6}" + "".join(f"{name:>9}" for name in MASKS))
    for n in sizes:
        prior, steps = build_prior((n, n)), []

        def compute_mean(data, std, prior=prior):
            posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=std))
            return posterior.mean, posterior.info.steps

        compiled = jax.jit(compute_mean).lower(*[jax.ShapeDtypeStruct((n, n), float)] * 2).compile()
        for name in MASKS:
            steps.append(compiled(*draw_masked_problem(name, (n, n))[1:])[1])
        seconds = time_single_call(
            compute_mean, *map(jnp.asarray, draw_masked_problem("clouds", (n, n))[1:])
        )[1]
        memory = compiled.memory_analysis()
        arrays = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / (8 * n * n)
        print(f"{n:<6}" + "".join(f"{s:9}" for s in steps) + f"{seconds * 1e3:9.1f}{arrays:9.1f}", flush=True)


def time_small_problem():
    jax.clear_caches()
    prior = ji.CorrelatedField(ji.Grid(100, 0.01, periodic=True), ji.Amplitude(lambda k: 2.5 / (5 + k**2)))
    data, mask = np.random.default_rng(0).normal(size=100), 1.0 * (np.arange(100) < 50)
    _, first, warm = time_calls(
        lambda: ji.wiener_filter(prior, ji.Gaussian(data, std=0.1).amend(lambda s: mask * s)), 50
    )
    print(f"\n100 unknowns: first call {first:.2f} s, warm {warm * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--quick", action="store_true", help="skip the samples and the largest grid")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{options.size}² on {jax.devices()[0].device_kind}. Times are warm, in ms; first calls are in s.")
    print(f"{'':21}{'jaxinv':_^37} {'NIFTy.re':_^31} {'Fourier PCG':_^22} {'with 20 samples':_^25}")
    print(
        f"{'':8}{'route':>13}{'steps':>6}{'error':>8}{'first':>7}{'eager':>8}{'jit':>8}"
        f"{'steps':>8}{'time':>8}{'/ eager':>8}{'/ jit':>8}"
        f"{'steps':>7}{'time':>8}{'ratio':>8}{'jaxinv':>9}{'NIFTy.re':>9}{'ratio':>8}"
    )
    means = np.exp(np.log([compare_solvers(name, options.size, not options.quick) for name in MASKS]).mean(0))
    for name in ("full", "blur"):
        compare_solvers(name, options.size, False)
    labelled = zip(means, ("eager", "under jit", "with samples"), strict=False)
    print(
        "geometric mean over the six masked problems:",
        ", ".join(f"{m:.0f}× {label}" for m, label in labelled),
    )
    time_small_problem()
    time_scaling((128, 256, 512, 1024) + (() if options.quick else (2048,)))
