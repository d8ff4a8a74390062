"""Whole processes beside NIFTy.re's, from start to printed result, in float64 and with no compilation cache.

Both sides reach 0.01 posterior σ. NIFTy.re is given exactly the CG steps that it needs, and its standard
deviation is that of its 20 samples.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

JOBS = {
    "100 pixels, 20 samples and .std": ((100,), 20),
    "256², mean": ((256, 256), 0),
    "256², 20 samples and .std": ((256, 256), 20),
    "512², mean": ((512, 512), 0),
}
FIRST_CALLS = ("periodic mean", "non-periodic mean", "log_evidence", "fit", "optimize_kl")
DIRECTORY = Path(__file__).parent


def run_jaxinv(problem):
    import jax

    import jaxinv as ji

    shape, scale, sample_count = problem["data"].shape, float(problem["scale"]), int(problem["sample_count"])
    grid = ji.Grid(shape, 1 / np.array(shape), periodic=True)
    prior = ji.CorrelatedField(grid, ji.Amplitude(lambda k: scale / (5 + k**2)))
    options = {"key": jax.random.key(0), "n_samples": sample_count} if sample_count else {}
    posterior = ji.wiener_filter(prior, ji.Gaussian(problem["data"], std=problem["std"]), **options)
    print(np.asarray(posterior.mean).sum(), np.asarray(posterior.std).sum() if sample_count else "")


def run_nifty(problem):
    import jax
    from peers import Nifty

    nifty, pair_count = (
        Nifty(problem["amplitude"], lambda s: s, problem["data"], problem["std"]),
        int(problem["sample_count"]) // 2,
    )
    _, mean, samples = jax.jit(lambda data: nifty.solve(problem["steps"].tolist(), pair_count, data))(
        nifty.data
    )
    print(np.asarray(mean).sum(), np.asarray(samples).std(0).sum() if pair_count else "")


def time_first_call(name):
    """Print the time of one estimator's first call, at 256² under clouds, without the imports."""
    import jax
    from problems import draw_masked_problem

    import jaxinv as ji

    data, key = draw_masked_problem("clouds", (256, 256))[1], jax.random.key(0)
    grid = ji.Grid(data.shape, 1 / 256, periodic=name != "non-periodic mean")
    prior = ji.CorrelatedField(grid, ji.Matern(1, ji.LogNormal(0.5, 0.2) if name == "fit" else 0.5, 1))
    likelihood, start = ji.Gaussian(data, std=0.1), time.perf_counter()
    match name:
        case "log_evidence":
            result = ji.log_evidence(prior, likelihood)
        case "fit":
            result = ji.fit(prior, likelihood, key=key).parameters
        case "optimize_kl":
            result = ji.optimize_kl(prior, likelihood, key=key, n_samples=4).mean
        case _:
            result = ji.wiener_filter(prior, likelihood).mean
    jax.block_until_ready(result)
    print(f"First call, {name}: {time.perf_counter() - start:.1f} s", file=sys.stderr)


def write_problem(path, shape, sample_count):
    """Save the arrays of one job, and the CG steps that NIFTy.re needs for the mean and for a draw."""
    from peers import Nifty
    from problems import compute_amplitude_scale, compute_wavenumbers, draw_masked_problem

    _, data, std = draw_masked_problem("clouds", shape)
    scale = compute_amplitude_scale(shape)
    amplitude = scale / (5 + compute_wavenumbers(shape) ** 2)
    nifty = Nifty(amplitude, lambda s: s, data, std).solve_reference()
    steps = [nifty.steps, *([nifty.count_draw_steps()] if sample_count else [])]
    np.savez(
        path, data=data, std=std, scale=scale, amplitude=amplitude, steps=steps, sample_count=sample_count
    )


def time_process(*arguments, repeats, timeout, **environment):
    """Return the least wall time of `python *arguments`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments],
            env=inherited | environment,
            check=True,
            timeout=timeout,
            stdout=subprocess.DEVNULL,
        )
        times.append(time.perf_counter() - start)
    return min(times)


def print_table(directory, **options):
    import jax

    jax.config.update("jax_enable_x64", True)
    print("| Job | jaxinv | NIFTy.re | Ratio |\n|---|---|---|---|")
    for name, job in JOBS.items():
        write_problem(path := directory / "problem.npz", *job)
        ours, peer = (
            time_process(__file__, "--child", library, path, JAX_ENABLE_X64="1", **options)
            for library in ("jaxinv", "nifty")
        )
        print(f"| {name} | {ours:.1f} s | {peer:.1f} s | {peer / ours:.1f}× |", flush=True)
    example = DIRECTORY.parent / "examples" / "inpainting.py", "--out", directory / "figure.png"
    cache = {"JAX_COMPILATION_CACHE_DIR": str(directory), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    print(f"\nexamples/inpainting.py: {time_process(*example, **options):.1f} s")
    print(f"With the persistent cache: {time_process(*example, **options | {'repeats': 2}, **cache):.1f} s")
    base, total = (
        time_process("-c", f"import jax, equinox{more}", **options | {"repeats": 5})
        for more in ("", ", jaxinv")
    )
    print(f"import jaxinv adds {total - base:.2f} s to JAX and Equinox")
    for name in FIRST_CALLS:
        time_process(__file__, "--first-call", name, JAX_ENABLE_X64="1", **options | {"repeats": 1})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="processes for each time")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one process")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--first-call", choices=FIRST_CALLS, help="time only this call")
    options = parser.parse_args()
    if options.first_call:
        time_first_call(options.first_call)
    elif options.child:
        {"jaxinv": run_jaxinv, "nifty": run_nifty}[options.child[0]](np.load(options.child[1]))
    else:
        with tempfile.TemporaryDirectory() as output_directory:
            print_table(Path(output_directory), repeats=options.repeats, timeout=options.timeout)
