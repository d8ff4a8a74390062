"""An estimate of the posterior error that an embedding causes for a Matérn kernel, from 1-D problems.

At a fixed frequency across one axis, the spectrum along that axis is a 1-D Matérn spectrum. A rotation shifts
its peak in proportion to that transverse frequency. For several such slices, this module compares the
embedding's covariance `K'` with the exact `K` at a few pixels, in the norm that bounds the posterior's error:

    error = |C^-1/2 (K' - K) C^-1/2|,    C = K + noise²

It works on square roots of the covariances, so float32 suffices. It takes NumPy or JAX arrays.
"""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxinv.linalg.frames import get_lowest_modes
from jaxinv.spaces.accuracy import compute_jitter, is_single_precision
from jaxinv.spaces.embedding import compute_latent_shape, get_padded_axes, get_pair_rotation, get_quadrature
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.low_band import REFINED_QUADRATURE, STANDARD_QUADRATURE, compute_low_band, compute_nodes

# The pixels along an axis at which the covariances are compared. A chosen size that keeps the QR
# factorisation cheap.
POINT_COUNT = 32
# The transverse frequencies that are compared for a rotated kernel. A chosen resolution.
SLICE_COUNT = 6
# In bands: the spectrum is damped by `exp(-(f / ROLL_OFF_FREQUENCY)⁴)`, to bound the frequencies compared. A
# chosen margin beyond the band.
ROLL_OFF_FREQUENCY = 1.6
# In bands: the frequency at which the damped spectrum is truncated. The damping there is exp(-16).
MAX_FREQUENCY = 3.2
# The largest error of a pixel, in σ, per Frobenius norm, as measured against dense algebra. The aligned one
# is typical, so that correct results pass. The rotated one is near the worst case.
ALIGNED_ERROR_PER_NORM = 0.35
ROTATED_ERROR_PER_NORM = 1.5


class Slices(NamedTuple):
    """A Matérn kernel along each padded axis, in pixels. The leading dimension is that axis."""

    length: Float[Any, " axis"]
    """The half-width of the kernel's ellipsoid along the axis."""
    tilt: Float[Any, " axis"]
    """The shift of a slice's peak per width of that peak, at a unit transverse frequency. 0 if aligned."""
    cross_lengths: Float[Any, "axis ndim"]
    """The lengths across the axis. The entry of the axis itself is ignored."""


class AxisRules(NamedTuple):
    """An embedding's quadrature along each padded axis, zero-padded to shapes common to all embeddings."""

    size: Float[Any, " axis"]
    frequencies: Float[Any, "axis frequency"]
    """The lattice frequencies, then the nodes, in lattice modes."""
    weights: Float[Any, "axis frequency"]
    waves: Float[Any, "axis mode node"]
    """As in `LowBand`."""
    basis: Float[Any, "axis mode vector"]
    """The vectors whose variances the jitter of the Cholesky factor increases."""
    jitter: Float[Any, "axis vector frequency"]
    """The variance that the jitter adds to each vector, per unit of spectral density."""


def get_axis_rules(grid: Grid, rotated: bool) -> AxisRules:
    """Return the rules of the padded axes, for a rotated or an aligned kernel."""
    return _build_axis_rules(grid, rotated, is_single_precision())


@functools.lru_cache(maxsize=256)
def _build_axis_rules(grid: Grid, rotated: bool, is_float32: bool) -> AxisRules:
    """Return the rules, cached by `is_float32` too, since the jitter depends on the precision."""
    axes, quadrature, sizes = get_padded_axes(grid), get_quadrature(grid), compute_latent_shape(grid)
    band, max_band = quadrature.get_band(len(axes)), _get_max_band(len(axes))
    modes = get_lowest_modes(2 * math.ceil((1 + MAX_FREQUENCY) * (max_band + 1)) + 1)
    node_count = max(
        len(compute_low_band(1, 64, max_band, rule).nodes)
        for rule in (STANDARD_QUADRATURE, REFINED_QUADRATURE)
    )
    rows = []
    for dim in axes:
        low_band = compute_low_band(grid.shape[dim], sizes[dim], band, quadrature)
        mode_count, margin = len(low_band.basis), len(modes) // 2 - band
        mode_padding, node_padding = (max_band - band,) * 2, (0, node_count - len(low_band.nodes))
        basis = low_band.basis @ get_pair_rotation(grid, mode_count) if rotated else low_band.basis
        by_mode, by_node = np.split(
            compute_jitter(mode_count ** len(axes)) * (basis.T @ low_band.mixing) ** 2, [mode_count], 1
        )
        rows.append(
            AxisRules(
                float(sizes[dim]),
                np.r_[modes, np.pad(low_band.nodes, node_padding)],
                np.r_[
                    np.pad(low_band.mode_weights, margin, constant_values=1),
                    np.pad(low_band.node_weights, node_padding),
                ],
                np.pad(low_band.waves, [mode_padding, node_padding]),
                np.pad(basis * (-1.0) ** get_lowest_modes(mode_count)[:, None], [mode_padding, mode_padding]),
                np.hstack(
                    [
                        np.pad(by_mode, [mode_padding, (margin, margin)]),
                        np.pad(by_node, [mode_padding, node_padding]),
                    ]
                ),
            )
        )
    return AxisRules(*map(np.array, zip(*rows, strict=True)))


def estimate_errors(
    xp: ModuleType,
    shape: tuple[int, ...],
    axes: list[int],
    rules: AxisRules,
    slices: Slices,
    smoothness: Float[Any, ""],
    noise: Float[Any, ""],
    rotated: bool,
) -> Float[Any, " axis"]:
    """Return the error, in posterior σ, that each of the padded `axes` causes.

    Args:
        xp: `numpy` or `jax.numpy`.
        shape: The grid's shape.
        axes: The indices of its padded axes.
        rules: The embedding along those axes, as NumPy arrays unless `rotated`.
        slices: The kernel along those axes.
        smoothness: The Matérn smoothness, which may be infinite.
        noise: The noise std of each pixel, relative to the Matérn's std.
        rotated: Whether `slices.tilt` may be nonzero.
    """
    # Arrays have the dimensions (axis, slice, frequency or point).
    max_band = _get_max_band(len(axes))
    cutoff, nu = max_band + 1, xp.minimum(smoothness, 1e8)
    size, tilt = rules.size[:, None, None], slices.tilt[:, None, None]
    length = slices.length[:, None, None] / size
    positions, cell_sizes = _choose_points(tuple(shape[dim] for dim in axes))

    def compute_density(offset: Any, transverse: Any) -> Any:
        """Return the density per mode, `offset` modes from the peak of the slice at `transverse`."""
        excess = (transverse**2 + 2 * (np.pi * length * offset) ** 2) / nu
        density = math.sqrt(2 * np.pi) * length * xp.exp(-(nu + 0.5) * xp.log1p(excess))
        for other_dim, count in enumerate(shape):  # the pixels that are averaged across the axis
            width = slices.cross_lengths[:, other_dim, None, None]
            averaged = xp.maximum(((1 + excess) / (2 * np.pi * width**2) + count**-2.0) ** -0.5, 1)
            density = density * xp.where(np.array(axes)[:, None, None] == other_dim, 1, averaged)
        return density

    transverse = shift = np.zeros((len(axes), 1, 1))
    if rotated:  # the slices end where the noise dominates, or where their peak leaves the band
        snr = compute_density(0.0, 0.0) * size / noise**2
        max_transverse = xp.sqrt(nu * xp.expm1(xp.minimum(xp.log1p(snr) / (nu + 0.5), 60)))
        shift_rate = xp.maximum(tilt, 1e-6) / (math.sqrt(2) * np.pi * length)
        transverse = (
            xp.minimum(max_transverse, cutoff / shift_rate) * np.linspace(0, 1, SLICE_COUNT)[None, :, None]
        )
        shift = shift_rate * transverse

    # Without a shift the waves are constants, which keeps the compiled program small.
    offsets, exact_waves, waves = _compute_waves(xp if rotated else np, rules, shift, positions, max_band)
    amplitudes = xp.sqrt(compute_density(offsets, transverse))[..., None]
    exact, embedded, cutoff_amplitude = xp.split(amplitudes, [exact_waves.shape[2], -1], axis=2)
    jitter = xp.sqrt(rules.jitter[:, None] @ embedded**2)

    # The power beyond the roll-off acts as noise. With [exact; floor] = QR, R^-1 whitens.
    identity = np.eye(POINT_COUNT)[None, None]
    noise_root = xp.sqrt(noise**2 / cell_sizes[:, None, None] + 2 * cutoff * cutoff_amplitude**2) * identity
    triangle = xp.linalg.qr(xp.concatenate([exact * exact_waves, noise_root], axis=2), mode="r")
    real, imag = xp.concatenate([embedded, jitter], axis=2)[None] * waves
    solve = np.linalg.solve if xp is np else functools.partial(jax.scipy.linalg.solve_triangular, lower=True)
    rows = solve(triangle.mT, xp.concatenate([real, imag, noise_root], axis=2).mT)
    real, imag, _ = xp.split(rows, [real.shape[2], 2 * real.shape[2]], axis=3)
    squares = (rows @ rows.mT - identity) ** 2
    if rotated:
        skew = real @ imag.mT
        squares = squares + (skew - skew.mT) ** 2
    scale = ROTATED_ERROR_PER_NORM if rotated else ALIGNED_ERROR_PER_NORM * max(len(axes) / 2, 1)
    return scale * xp.sqrt(xp.max(xp.sum(squares, axis=(2, 3)), axis=1))


def _compute_waves(
    xp: ModuleType,
    rules: AxisRules,
    shift: Float[Any, "axis slice 1"],
    positions: Float[np.ndarray, "axis point"],
    max_band: int,
) -> tuple[
    Float[Any, "axis slice offset"], Float[Any, "axis 1 exact point"], Float[Any, "2 axis slice wave point"]
]:
    """Return offsets from each slice's peak, and the weighted waves of the exact rule and of the embedding.

    The offsets are those of the exact rule, of the embedding and of the roll-off. The waves are demodulated
    by `shift`, so the exact ones are real. The embedding's have a leading dimension for real and imaginary,
    and end with those of its basis vectors.
    """
    roll_off = ROLL_OFF_FREQUENCY * (max_band + 1)
    phase = (2 * np.pi * positions / rules.size[:, None])[:, None, None]

    def compute_scale(offsets: Any, weights: Any) -> Any:
        return (xp.sqrt(weights) * xp.exp(-((offsets / roll_off) ** 4) / 2))[..., None]

    nodes, steps = (x[None, None] for x in _build_reference_rule(max_band + 1))
    angles, scale = nodes[..., None] * phase, compute_scale(nodes, steps)
    exact_waves = xp.concatenate([scale * xp.cos(angles), scale * xp.sin(angles)], axis=2)

    # Each point's demodulation is one factor, so that its rounding is the same for all waves.
    offsets, mode_count = rules.frequencies[:, None] - shift, rules.weights.shape[1] - rules.waves.shape[2]
    phase_indices = (
        get_lowest_modes(mode_count)[None, :, None] * positions[:, None] % rules.size[:, None, None]
    )
    lattice = xp.exp(2j * np.pi * phase_indices / rules.size[:, None, None])
    in_band = lattice[:, mode_count // 2 - max_band : mode_count // 2 + max_band + 1]
    weighted = (
        compute_scale(offsets, rules.weights[:, None])
        * xp.concatenate([lattice, rules.waves.mT @ in_band], axis=1)[:, None]
    )
    vectors = (rules.basis.mT @ in_band)[:, None] * np.ones((1, offsets.shape[1], 1, 1))
    waves = xp.concatenate([weighted, vectors], axis=2) * xp.exp(-1j * shift[..., None] * phase)
    ones = np.ones((*offsets.shape[:2], 1))
    all_offsets = xp.concatenate([nodes * ones, nodes * ones, offsets, roll_off * ones], axis=2)
    return all_offsets, exact_waves, xp.stack([waves.real, waves.imag])


def _get_max_band(padded_axis_count: int) -> int:
    """Return the widest band of any quadrature, which sets the common shapes of `AxisRules`."""
    return max(
        quadrature.get_band(padded_axis_count) for quadrature in (STANDARD_QUADRATURE, REFINED_QUADRATURE)
    )


@functools.cache
def _choose_points(
    counts: tuple[int, ...],
) -> tuple[Float[np.ndarray, "axis point"], Float[np.ndarray, "axis point"]]:
    """Return Chebyshev pixel positions about each axis's centre, and the pixel count that each represents."""
    edges = (1 - np.cos(np.linspace(0, np.pi, POINT_COUNT + 1))) / 2 * np.array(counts)[:, None]
    return np.floor((edges[:, 1:] + edges[:, :-1]) / 2) - np.array(counts)[:, None] // 2, np.diff(edges)


@functools.cache
def _build_reference_rule(cutoff: int) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, " node"]]:
    """Return the nodes `f >= 0` and weights of a rule for even spectra that is finer than any embedding."""
    nodes, steps = compute_nodes(0.2, 0.4, 1e-6, MAX_FREQUENCY * cutoff)
    return nodes[nodes >= 0], np.where(nodes > 0, 2 * steps, steps)[nodes >= 0]
