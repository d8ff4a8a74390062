"""The masked problems that the benchmarks share."""

import numpy as np

import jaxinv as ji

MASKS = ("scatter", "sparse", "band", "clouds", "uneven", "survey")


def compute_wavenumbers(shape):
    return np.sqrt(sum(k**2 for k in np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in shape), indexing="ij")))


def compute_amplitude_scale(shape):
    """Return the factor that gives the amplitude `1 / (5 + k²)` unit pixel variance on the unit cube."""
    return float(np.sum((5 + compute_wavenumbers(shape) ** 2) ** -2.0) ** -0.5)


def draw_field(rng, shape):
    modes = np.fft.fftn(
        compute_amplitude_scale(shape) / (5 + compute_wavenumbers(shape) ** 2) * rng.standard_normal(shape)
    )
    return modes.real + modes.imag


def draw_noise_map(name, rng, shape, noise=0.1):
    """Return each pixel's noise level, infinite where it is not observed."""
    x = np.meshgrid(*(np.arange(n) / n for n in shape), indexing="ij")
    other = draw_field(rng, shape)
    ramp = (other - other.min()) / np.ptp(other)
    is_observed, level = np.ones(shape, bool), np.full(shape, noise)
    match name:
        case "scatter":
            is_observed = rng.random(shape) < 0.5
        case "sparse":
            is_observed = rng.random(shape) < 0.02
        case "band":
            is_observed = (x[0] < 0.25) | (x[0] >= 0.8)
        case "clouds":
            is_observed = other < np.quantile(other, 0.7)
        case "uneven":
            level = noise * 10 ** (2 * ramp - 1)
        case "survey":
            is_observed = sum((xi - 0.5) ** 2 for xi in x) < 0.45**2
            for centre, radius in zip(rng.random((50, len(shape))), rng.uniform(0.01, 0.03, 50), strict=True):
                is_observed &= sum((xi - c) ** 2 for xi, c in zip(x, centre, strict=True)) > radius**2
            level = noise * 10 ** (ramp - 0.5)
    return np.where(is_observed, level, np.inf)


def draw_masked_problem(name, shape, seed=0, noise=0.1):
    """Return the truth, the data with NaN where nothing is observed, and the noise map."""
    rng = np.random.default_rng(seed)
    truth, std = draw_field(rng, shape), draw_noise_map(name, rng, shape, noise)
    data = np.where(
        np.isfinite(std), truth + np.nan_to_num(std, posinf=0) * rng.standard_normal(shape), np.nan
    )
    return truth, data, std


def build_gaussian_psf(shape, width):
    """Return a normalised Gaussian with a std of `width` pixels, centred at `size // 2`."""
    r2 = sum(x**2 for x in np.meshgrid(*(np.arange(n) - n // 2 for n in shape), indexing="ij"))
    psf = np.exp(-0.5 * r2 / width**2)
    return psf / psf.sum()


def build_prior(shape):
    """Return the prior that `draw_field` draws from."""
    scale, grid = compute_amplitude_scale(shape), ji.Grid(shape, 1 / np.array(shape), periodic=True)
    return ji.CorrelatedField(grid, ji.Amplitude(lambda k: scale / (5 + k**2)))
