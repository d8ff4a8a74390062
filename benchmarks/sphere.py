"""The Wiener filter on HEALPix maps, in float64, beside NIFTy.re's CG with ducc0's transform.

The peer needs ducc0 and jaxbind. It is told its step count; a count with "+" is a lower bound.
"""

import argparse
import functools
import itertools
import resource
import time
from pathlib import Path

import jax
import nifty.re as jft
import numpy as np
from nifty.re.correlated_field import get_sht
from peers import TOL, iterate_cg
from timing import time_calls

import jaxinv as ji

TIMED_STEPS = 32


def build_masks(space, directory):
    """Return a galactic band with point-source holes, and the oceans."""
    latitudes, sst = space.points[:, 0], np.load(directory / "sst_anomaly.npz")
    is_source = np.random.default_rng(0).random(space.size) < 0.02
    ocean = ji.Interpolate(ji.LatLonGrid(sst["lat"], sst["lon"]), space.points)(
        np.isfinite(sst["anomaly"][0])
    )
    return {"galaxy": (np.abs(latitudes) > 15) & ~is_source, "land": np.asarray(ocean) > 0.5}


def time_peer(space, cl, data, std, timeout):
    """Return the steps to 0.01 σ, or as many as end within `timeout` seconds, and their time."""
    transform, weight = get_sht(space.nside, 0, space.lmax, space.lmax, 2), np.isfinite(data) / std**2
    degrees = np.concatenate(
        [
            np.arange(space.lmax + 1),
            *(np.arange(m, space.lmax + 1).repeat(2) for m in range(1, space.lmax + 1)),
        ]
    )
    amplitudes = np.sqrt(cl[degrees]) / transform(np.eye(1, len(degrees))[0])[0] / np.sqrt(4 * np.pi)

    def pull_back(y):
        return jax.linear_transpose(lambda x: transform(amplitudes * x), amplitudes)(y)[0]

    def apply_precision(x):
        return x + pull_back(weight * transform(amplitudes * x))

    b = pull_back(weight * np.nan_to_num(data))
    solve = jax.jit(
        lambda n: jft.static_cg(
            apply_precision, b, miniter=n, maxiter=n, resnorm=0.0, _raise_nonposdef=False
        )[0]
    )
    step_time, start, decrements = (
        time_calls(lambda: solve(TIMED_STEPS))[2] / TIMED_STEPS,
        time.perf_counter(),
        [],
    )
    for _, residual, decrement in iterate_cg(apply_precision, b):
        decrements.append(decrement)
        if (has_converged := residual @ residual < TOL**2) or time.perf_counter() - start > timeout:
            break
    # The squared error after a step is the sum of all later decrements, so this count is never too high.
    count = np.sum(np.cumsum(decrements[::-1]) > TOL**2)
    return f"{count}{'' if has_converged else '+'}", f"{count * step_time:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds wmap_nside32.npz and sst_anomaly.npz")
    parser.add_argument("--nside", type=int, default=64)
    parser.add_argument("--masks", nargs="+", default=["galaxy", "land"])
    parser.add_argument("--noise", type=float, nargs="+", default=[10, 1], help="in µK")
    parser.add_argument("--cut", action="store_true", help="omit the beam, and cut the spectrum at 2 nside")
    parser.add_argument("--alone", action="store_true", help="omit the peer")
    parser.add_argument("--timeout", type=float, default=100, help="seconds for counting the peer's steps")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    space = ji.HealpixGrid(options.nside, 2 * options.nside if options.cut else None)
    beam = ji.Beam(space, 0 if options.cut else 2 * np.sqrt(4 * np.pi / space.size))
    cl = (
        np.load(options.data_directory / "wmap_nside32.npz")["cl"][: space.lmax + 1]
        * np.asarray(beam.compute_gains(space.lmax)) ** 2
    )
    prior, masks = (
        ji.CorrelatedField(space, ji.AngularPowerSpectrum(cl)),
        build_masks(space, options.data_directory),
    )
    print(
        "| Mask | Noise | Steps | First call, s | Warm, s | Peak, GB | Peer's steps | Peer's time, s |\n"
        + "|---" * 8
        + "|"
    )
    for name, std in itertools.product(options.masks, options.noise):
        noisy = prior.sample(jax.random.key(0)) + std * np.random.default_rng(0).normal(size=space.size)
        data = np.where(masks[name], noisy, np.nan)
        posterior, first, warm = time_calls(
            functools.partial(ji.wiener_filter, prior, ji.Gaussian(data, std=std)), repeats=1
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        peer = () if options.alone else time_peer(space, cl, data, std, options.timeout)
        print(
            name,
            std,
            posterior.info.steps,
            *(f"{x:.1f}" for x in (first, warm, peak)),
            *peer,
            sep=" | ",
            flush=True,
        )
