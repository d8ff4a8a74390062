"""Large grids, batches and a gradient on the default device, in float32.

Each time is warm, and is also given in FFT pairs: multiples of one forward and one inverse real FFT of the
same arrays. Memory is the compiled program's peak. `--scale 4` divides every side by 4, for a CPU.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from peers import Nifty
from problems import build_prior, compute_amplitude_scale, compute_wavenumbers, draw_masked_problem
from timing import time_calls

import jaxinv as ji

NIFTY_TIMED_STEPS = 100


def compute_mean(prior, data):
    return ji.wiener_filter(prior, ji.Gaussian(data, std=0.1)).mean


def time_fft_pair(data, rank):
    axes = range(-rank, 0)
    transform = jax.jit(lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x, axes=axes), data.shape[-rank:], axes))
    finite = jnp.nan_to_num(data)
    return time_calls(lambda: transform(finite), repeats=50, timeout=0.5)[2]


def time_nifty(data, std, timeout):
    """Return NIFTy.re's time to 0.01 σ and its steps, or a lower bound on both if it needs over `timeout` s.

    Its steps are counted in float64, which favours it, and timed in float32.
    """
    amplitude = compute_amplitude_scale(data.shape) / (5 + compute_wavenumbers(data.shape) ** 2)
    with jax.enable_x64():
        reference = ji.wiener_filter(build_prior(data.shape), ji.Gaussian(data, std=std), tol=1e-6).latent
        counted = Nifty(jnp.asarray(amplitude), lambda s: s, data, std).count_steps(reference, timeout)
    nifty = Nifty(jnp.asarray(amplitude), lambda s: s, data, std)
    solve = jax.jit(lambda data: nifty.solve([NIFTY_TIMED_STEPS], 0, data))
    seconds = time_calls(lambda: solve(nifty.data))[2] * counted.steps / NIFTY_TIMED_STEPS
    return seconds, "" if counted.has_converged else ">"


def print_row(name, function, data, rank, peer=None):
    data, start = jnp.asarray(data), time.perf_counter()
    program = jax.jit(function).lower(data).compile()
    compile_seconds, memory = time.perf_counter() - start, program.memory_analysis()
    seconds = time_calls(lambda: program(data))[2]
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    ratio = f"{peer[1]}{peer[0] / seconds:.0f}×" if peer else ""
    pairs = seconds / time_fft_pair(data, rank)
    cells = name, f"{seconds * 1e3:.1f}", f"{pairs:.0f}", f"{peak / 1e6:.0f}", f"{compile_seconds:.0f}", ratio
    print("|", " | ".join(cells), "|", flush=True)


def print_table(scale, timeout):
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Problem | ms | FFT pairs | MB | Compile, s | NIFTy.re |\n|---|---|---|---|---|---|")
    for side in (512 // scale, 2048 // scale):
        _, data, std = draw_masked_problem("clouds", (side, side))
        solve = functools.partial(compute_mean, build_prior((side, side)))
        print_row(f"{side}²", solve, data, 2, time_nifty(data, std, timeout))
    print_row(f"{side}², gradient", jax.grad(lambda data: jnp.sum(solve(data) ** 2)), data, 2)

    shape, count = (128, 128), 1000 // scale**2
    solve_batch = jax.vmap(functools.partial(compute_mean, build_prior(shape)))
    batch = np.stack([draw_masked_problem("clouds", shape, seed)[1] for seed in range(count)])
    shared = np.where(np.isnan(batch[0]), np.nan, np.nan_to_num(batch))
    print_row(f"{count} × 128², one mask", solve_batch, shared, 2)
    print_row(f"{count} × 128², own masks", solve_batch, batch, 2)

    cube = (256 // scale,) * 3
    print_row(
        f"{cube[0]}³",
        functools.partial(compute_mean, build_prior(cube)),
        draw_masked_problem("clouds", cube)[1],
        3,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="divides each side")
    parser.add_argument("--timeout", type=float, default=20, help="seconds for counting NIFTy.re's steps")
    print_table(**vars(parser.parse_args()))
