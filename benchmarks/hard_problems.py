"""Problems on which multigrid takes hundreds of steps, in float64.

Run it with an earlier release on PYTHONPATH to compare releases.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_calls

import jaxinv as ji

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import scans


def simulate_data(prior, response, std, is_measured=True):
    clean = response(prior.sample(jax.random.key(0)))
    data = clean + std * jax.random.normal(jax.random.key(1), clean.shape, clean.dtype)
    return prior, ji.Gaussian(jnp.where(is_measured, data, np.nan), std=std).amend(response)


def build_tooth(directory, stride=1):
    path, grid = directory / "tooth_sinogram.npz", ji.Grid((128, 128))
    radon = ji.Radon(grid, np.deg2rad(np.load(path)["angles_degrees"][::stride]))
    data = scans.read_sinogram(path, radon.detectors, 128)[::stride]
    return ji.CorrelatedField(grid, ji.Matern(0.01, 20, 0.5)), ji.Gaussian(data, std=0.008).amend(radon)


def build_brain(directory):
    kspace = np.load(directory / "brain_kspace.npz")["kspace"]
    maps = scans.estimate_coil_maps(kspace)
    field = ji.CorrelatedField(ji.Grid(kspace.shape[1:], periodic=True), ji.Matern(0.3, 10, 0.5))
    likelihood = ji.Gaussian(np.where(kspace == 0, np.nan, kspace), std=0.01)
    return {"real": field, "imag": field}, likelihood.amend(
        lambda s: scans.transform_centred(maps * (s["real"] + 1j * s["imag"]))
    )


def build_tomography(_):
    grid = ji.Grid((128, 128))
    prior = ji.CorrelatedField(grid, ji.Matern(1, 16, 1.5))
    return simulate_data(prior, ji.Radon(grid, np.arange(30) * np.pi / 30), 0.1)


def build_fourier_mask(_):
    prior = ji.CorrelatedField(ji.Grid((128, 128)), ji.Matern(1, 16, 1.5))
    is_measured = np.random.default_rng(0).random((128, 65)) < 0.3
    return simulate_data(prior, lambda s: jnp.fft.rfft2(s, norm="ortho"), 0.1, is_measured)


def build_cube(_, side=64):
    prior = ji.CorrelatedField(ji.Grid((side,) * 3), ji.Matern(1, side * 6 / 32, 2.5))
    rows = np.arange(side)[:, None, None] / side
    return simulate_data(prior, ji.chain(), 1e-4, (rows < 0.25) | (rows >= 0.8))


PROBLEMS = {
    "tooth": build_tooth,
    "tooth-sixth": lambda directory: build_tooth(directory, 6),
    "brain": build_brain,
    "tomography": build_tomography,
    "fourier-mask": build_fourier_mask,
    "cube": build_cube,
    "large-cube": lambda directory: build_cube(directory, 101),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds tooth_sinogram.npz and brain_kspace.npz")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS)[:-1])
    parser.add_argument("--jit", action="store_true", help="call wiener_filter inside jax.jit")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| Problem | Route | Steps | First call, s | Warm, s |\n|---|---|---|---|---|")
    for name in options.problems:
        model = PROBLEMS[name](options.data_directory)
        solve = functools.partial(ji.wiener_filter, *model)
        posterior, first, warm = time_calls(jax.jit(solve) if options.jit else solve, repeats=1)
        print(
            f"| {name} | {posterior.info.route} | {posterior.info.steps} | {first:.1f} | {warm:.2f} |",
            flush=True,
        )
