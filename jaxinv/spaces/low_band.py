"""The quadrature of the low frequencies of a padded axis, and their expansion in lattice modes."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Float

from jaxinv.linalg.frames import split_by_parity


class Quadrature(NamedTuple):
    """The constants of an embedding's low frequencies. Frequencies are in lattice modes."""

    bands: tuple[int, ...]
    """The highest mode `K` in a block, for 1, 2, ... padded axes. The largest block has (2K+1)^d rows."""
    log_step: float
    """The spacing of the nodes in `log f` near zero."""
    max_step: float
    """The spacing of the nodes far from zero."""
    min_frequency: float
    """The frequency below which the spacing of the nodes is constant."""
    damping: tuple[float, float]
    """The damping of each wave's least-squares fit: its value at zero, and its increase at the band edge."""

    def get_band(self, padded_axis_count: int) -> int:
        """Return the highest mode in a block."""
        return self.bands[min(padded_axis_count, len(self.bands)) - 1]


# These rules define the meaning of saved latents and must not change. The bands are chosen to keep the
# largest block small as the dimension grows; REFINED_QUADRATURE has denser nodes and weaker damping, for
# lower noise. `python -m benchmarks.priors` measures the resulting posterior error against dense algebra.
STANDARD_QUADRATURE = Quadrature((16, 10, 5, 2, 1), 0.5, 0.6, 1e-5, (1e-6, 0.1))

REFINED_QUADRATURE = Quadrature((16, 10, 6, 2, 1), 0.25, 0.5, 1e-4, (1e-9, 1e-4))
# The padded fraction of a period above which the refined basis consists of waves rather than polynomials. A
# chosen threshold, just below the 2/3 of `padding=2`. Saved latents depend on it.
MIN_WIDE_GAP = 0.65


class LowBand(NamedTuple):
    """The low frequencies of a padded axis. Frequencies are in lattice modes."""

    nodes: Float[np.ndarray, " node"]
    node_weights: Float[np.ndarray, " node"]
    mode_weights: Float[np.ndarray, " mode"]
    """The weights of the lattice modes `-K..K`. All higher modes have weight 1."""
    waves: Float[np.ndarray, "mode node"]
    """The wave of each node expanded in those modes, with the origin at the grid's centre."""
    basis: Float[np.ndarray, "mode vector"]
    """As in `EmbeddingAxis`."""
    mixing: Float[np.ndarray, "mode wave"]
    """As in `EmbeddingAxis`, but by mode, not by basis vector."""


def compute_nodes(
    log_step: float, max_step: float, min_frequency: float, cutoff: float
) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, " node"]]:
    """Return the nodes and weights of a trapezoid rule on `|f| < cutoff` whose steps shrink towards zero."""
    scale = max_step / log_step
    count = math.ceil((cutoff / scale - math.log(min_frequency)) / log_step)
    abscissae = np.arange(-count, count + 1) * log_step
    stretched = min_frequency * np.sinh(abscissae)
    nodes = scale * np.arcsinh(stretched)
    steps = max_step * min_frequency * np.cosh(abscissae) / np.hypot(1, stretched)
    return nodes[np.abs(nodes) < cutoff], steps[np.abs(nodes) < cutoff]


@functools.cache
def compute_low_band(pixel_count: int, size: int, band: int, quadrature: Quadrature) -> LowBand:
    """Return the low frequencies of an axis of `pixel_count` pixels that is padded to `size`."""
    # The grid's half-width about the centre of the padded grid, in periods.
    half_width = max(pixel_count // 2, 1) / size
    gap, cutoff = 1 - 2 * half_width, band + 1

    def evaluate_window(frequencies: np.ndarray) -> np.ndarray:
        order = max(0.48 * math.pi * cutoff * gap, 2)
        return scipy.special.betainc(order, order, np.clip(1 - np.abs(frequencies) / cutoff, 0, 1))

    nodes, steps = compute_nodes(quadrature.log_step, quadrature.max_step, quadrature.min_frequency, cutoff)

    # Blend each wave into its periodic image across the padding, then correct the interior by least squares.
    modes = np.arange(-band, band + 1)
    offsets = modes[:, None] - nodes
    waves = np.sinc(offsets) * np.exp(-((offsets * gap) ** 2) / 2)
    phases = 2j * np.pi * half_width * np.cos(np.linspace(0, np.pi, 8 * band + 1))[:, None]
    lattice_waves = np.exp(phases * modes)
    residual = np.exp(phases * nodes) - lattice_waves @ waves
    damping = quadrature.damping[0] + quadrature.damping[1] * (np.abs(nodes) / band) ** 4
    left, singular_values, right = np.linalg.svd(lattice_waves, full_matrices=False)
    gain = singular_values[:, None] / (singular_values[:, None] ** 2 + len(phases) * damping**2)
    waves += (right.conj().T @ (gain * (left.conj().T @ residual))).real

    node_weights, mode_weights = steps * evaluate_window(nodes), 1 - evaluate_window(modes)
    mixing = np.hstack([np.eye(len(modes)), waves]) * np.sqrt(np.r_[mode_weights, node_weights])
    mixing *= (-1.0) ** modes[:, None]  # moves the origin from the middle to pixel 0
    graded = mixing * np.exp(-3 * np.abs(np.r_[modes, nodes]))
    basis = (
        _compute_refined_basis(graded, gap > MIN_WIDE_GAP)
        if quadrature == REFINED_QUADRATURE
        else np.linalg.svd(graded)[0]
    )
    return LowBand(nodes, node_weights, mode_weights, waves, basis, mixing)


def _compute_refined_basis(
    graded_mixing: Float[np.ndarray, "mode wave"], has_wide_gap: bool
) -> Float[np.ndarray, "mode vector"]:
    """Return the constant mode, then pairs of an odd and an even vector.

    A Cholesky factor's jitter is relative to each vector's variance, so the vectors should follow the
    covariance's eigenvectors: polynomials for a long kernel, or waves where a wide gap holds a shorter one.
    """
    count = len(graded_mixing)
    even, odd = split_by_parity(count)
    bases = []
    for waves in (odd[1:].T, even[1:].T):
        vectors = waves @ np.linalg.svd(waves.T @ graded_mixing, full_matrices=False)[0]
        bases.append(
            np.linalg.qr(np.hstack([vectors[:, :1], waves[:, :0:-1]]))[0] if has_wide_gap else vectors
        )
    return np.hstack([even[:1].T, np.stack(bases, axis=2).reshape(count, -1)])
