"""Instruments against NIFTy.re, which is given the same response, to 0.01 posterior σ in float64.

Each instrument is timed as a built-in response and as a plain `jax.numpy` function. A peer that has not
converged within --timeout, or six times our own time, is stopped, so its ratio is a lower bound.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from peers import TOL, Nifty
from problems import (
    build_gaussian_psf,
    build_prior,
    compute_amplitude_scale,
    compute_wavenumbers,
    draw_field,
    draw_noise_map,
)
from timing import time_calls, time_single_call

import jaxinv as ji


def build_binning(factor):
    return lambda s: s.reshape(len(s) // factor, factor, -1, factor).mean((1, 3))


def build_blur(rng, shape):
    psf = build_gaussian_psf(shape, 2.0)
    transfer = jnp.fft.rfftn(np.fft.ifftshift(psf))
    plain_response = lambda s: jnp.fft.irfftn(transfer * jnp.fft.rfftn(s), shape)  # noqa: E731
    return [(ji.Convolution(psf, mode="wrap"), plain_response, draw_noise_map("clouds", rng, shape))]


def build_superresolution(rng, shape):
    return [(ji.Bin(4), build_binning(4), 0.02)]


def build_points(rng, shape, count=20_000):
    x = rng.random((count, 2))
    plain_response = lambda s: map_coordinates(s, list(x.T * shape[0]), order=1, mode="wrap")  # noqa: E731
    return [(ji.Interpolate(build_prior(shape).grid, x), plain_response, 0.1)]


def build_visibilities(rng, shape, count=100_000):
    n = shape[0]
    f = np.clip(rng.normal(0, n / 6, (count, 2)), -n / 2, n / 2)
    # Degridding from a doubled grid with a Gaussian kernel of 8 × 8 taps.
    taps = np.floor(2 * f)[..., None].astype(int) + np.arange(-3, 5)
    weights = np.exp(-((taps - 2 * f[..., None]) ** 2) / 1.7) / np.sqrt(1.7 * np.pi)
    taper = np.exp(1.7 * (np.pi * (np.arange(n) - n // 2) / (2 * n)) ** 2)
    rows, columns = taps[:, 0, :, None] % (2 * n), taps[:, 1, None, :] % (2 * n)

    def plain_response(s):
        modes = jnp.fft.fft2(jnp.fft.ifftshift(jnp.pad(s * taper * taper[:, None], n // 2)))
        return jnp.sum(modes[rows, columns] * weights[:, 0, :, None] * weights[:, 1, None, :], (1, 2))

    return [(ji.Fourier(build_prior(shape).grid, f), plain_response, 0.3 * n)]


def build_tomography(rng, shape):
    n, angles = shape[0], np.arange(60) * np.pi / 60
    t = np.arange(-0.71 * n, 0.71 * n)
    cos, sin = np.cos(angles)[:, None, None], np.sin(angles)[:, None, None]
    x = [jnp.asarray((n - 1) / 2 + v) for v in (t[:, None] * cos - t * sin, t[:, None] * sin + t * cos)]
    return [
        (
            ji.Radon(build_prior(shape).grid, angles),
            lambda s: map_coordinates(s, x, order=1).sum(-1) / n,
            0.005,
        )
    ]


def build_fusion(rng, shape):
    return [
        (ji.Bin(8), build_binning(8), 0.05),
        (ji.chain(), lambda s: s, draw_noise_map("clouds", rng, shape)),
    ]


def build_cube(rng, shape):
    mask = 1.0 * np.isfinite(draw_noise_map("clouds", rng, shape))
    return [(ji.Diagonal(mask), lambda s: mask * s, 0.1)]


INSTRUMENTS = {
    "blur": (build_blur, (512, 512)),
    "superresolution": (build_superresolution, (512, 512)),
    "points": (build_points, (512, 512)),
    "visibilities": (build_visibilities, (256, 256)),
    "tomography": (build_tomography, (256, 256)),
    "fusion": (build_fusion, (512, 512)),
    "cube": (build_cube, (96, 96, 96)),
}


def simulate_data(instrument, shape, is_plain):
    """Return the prior, and each sensor's response, data and noise."""
    rng = np.random.default_rng(0)
    truth, sensors = jnp.asarray(draw_field(rng, shape)), []
    for *responses, std in instrument(rng, shape):
        clean = responses[is_plain](truth)
        data = clean + std * jax.random.normal(jax.random.key(len(sensors)), clean.shape, clean.dtype)
        sensors.append(
            (responses[is_plain], jnp.where(np.isinf(std), np.nan, data), jnp.broadcast_to(std, data.shape))
        )
    return build_prior(shape), sensors


def compute_posterior(prior, sensors, **options):
    return ji.wiener_filter(
        prior, sum(ji.Gaussian(data, std=std).amend(r) for r, data, std in sensors), **options
    )


def compare_instrument(name, is_plain, timeout):
    instrument, shape = INSTRUMENTS[name]
    prior, sensors = simulate_data(instrument, shape, is_plain)
    posterior, first, warm = time_calls(lambda: compute_posterior(prior, sensors), timeout=1)

    def concatenate_reals(arrays, complex_factor=1):
        """Concatenate `arrays` as real numbers, since the peer's noise level is per real number."""
        pairs = zip(arrays, sensors, strict=True)
        parts = [
            complex_factor * jnp.stack([x.real, x.imag if complex_factor == 1 else x])
            if jnp.iscomplexobj(s[1])
            else x
            for x, s in pairs
        ]
        return jnp.concatenate([x.ravel() for x in parts])

    responses, data, std = zip(*sensors, strict=True)
    amplitude = jnp.asarray(compute_amplitude_scale(shape) / (5 + compute_wavenumbers(shape) ** 2))
    nifty = Nifty(
        amplitude,
        lambda s: concatenate_reals([r(s) for r in responses]),
        concatenate_reals(data),
        concatenate_reals(std, 0.5**0.5),
    )
    nifty.count_steps(compute_posterior(prior, sensors, tol=1e-6).latent, max(timeout, 6 * warm))
    error, peer_seconds = nifty.compute_error(posterior.latent), nifty.time_mean()
    assert error <= TOL, error
    print(
        f"{name:16}{posterior.info.route:>13}{posterior.info.steps:6}{error:8.0e}{first:7.1f}"
        f"{warm * 1e3:8.0f}{nifty.steps:8}{peer_seconds * 1e3:9.0f}{peer_seconds / warm:7.1f}×",
        "" if nifty.has_converged else "or more",
        flush=True,
    )
    return peer_seconds / warm


def time_million_points():
    prior, [(response, data, std)] = simulate_data(
        lambda rng, shape: build_points(rng, shape, 10**6), (1024, 1024), False
    )

    def compute_mean(response, data):
        return compute_posterior(prior, [(response, data, std)]).mean

    memory = jax.jit(compute_mean).lower(response, data).compile().memory_analysis()
    size = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    seconds = time_single_call(compute_mean, response, data)[1]
    print(f"\na million points on 1024²: {size / 1e6:.0f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["built-in", "plain"])
    parser.add_argument("--timeout", type=float, default=10, help="seconds for the peer")
    parser.add_argument("--skip", nargs="+", default=(), choices=INSTRUMENTS)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for kind in [options.only] if options.only else ["built-in", "plain"]:
        print(
            f"\n{kind:16}{'route':>13}{'steps':>6}{'error':>8}{'first':>7}{'ms':>8}"
            f"{'steps':>8}{'NIFTy ms':>9}{'ratio':>8}"
        )
        ratios = [
            compare_instrument(name, kind == "plain", options.timeout)
            for name in INSTRUMENTS
            if name not in options.skip
        ]
        print(f"geometric mean: {np.exp(np.mean(np.log(ratios))):.1f}×")
    time_million_points()
