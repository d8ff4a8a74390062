"""The choice of a field's embedding from its spectrum, and the check of that embedding."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.fields.dense_root import estimate_dense_error
from jaxinv.spaces.accuracy import Accuracy, get_default_accuracy, is_single_precision
from jaxinv.spaces.embedding import DenseGrid, RefinedGrid, compute_latent_shape, get_padded_axes, get_padding
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import (
    CANDIDATE_PADDINGS,
    apply_padding,
    enlarge_grid,
    is_dense_cheaper,
    is_dense_possible,
    rebuild_grid,
)
from jaxinv.spectra.base import Spectrum, evaluate_kernel

# Bounds the latent count of an automatically selected embedding. A chosen limit: 64 MiB for each float64
# latent array.
MAX_SELECTED_LATENTS = 2**23
# A larger grid may instead have this multiple of the latents of its default embedding. A chosen limit.
MAX_LATENT_GROWTH = 4
# The grid size, per axis beyond the first, at which a dense root costs about as much as the unsplit blocks of
# a RefinedGrid. An estimate, with no recorded measurement.
DENSE_BREAK_EVEN_PIXELS = 1024


def get_default_grid(grid: Grid, spectrum: Spectrum) -> Grid:
    """Return the pixels of `grid` with the smallest embedding that is chosen automatically."""
    # A rotated kernel couples opposite corners, so it needs more padding.
    return rebuild_grid(grid, Grid, 1.0 if spectrum.is_rotated else None)


def select_grid(grid: Grid, spectrum: Spectrum) -> Grid:
    """Return `grid` with its explicit padding, or else with one that suits the spectrum's concrete values.

    The noise level is unknown here, so the choice is for the lowest one that the size limits allow.
    """
    if grid.padding is not None or type(grid) is not Grid:
        return apply_padding(grid, spectrum.has_kernel(grid))
    default = get_default_grid(grid, spectrum) if spectrum.is_rotated else grid
    accuracy = get_default_accuracy()
    while accuracy.relative_noise < 1:
        candidate = default
        while candidate is not None and not isinstance(candidate, DenseGrid):
            if not (required := spectrum.select_padding(candidate, accuracy)).any():
                return candidate
            candidate = find_larger_grid(candidate, spectrum, required)
        # In float32 a dense root is less accurate than padding, so only the highest noise level uses it.
        if candidate is not None and (not is_single_precision() or accuracy.relative_noise > 0.01):
            return candidate
        accuracy = accuracy._replace(relative_noise=10 * accuracy.relative_noise)
    return default


def find_larger_grid(grid: Grid, spectrum: Spectrum, required: Float[np.ndarray, " ndim"]) -> Grid | None:
    """Return the cheapest embedding with the `required` padding, or None if all exceed the limits."""
    if isinstance(grid, DenseGrid):
        return None
    default_shape = compute_latent_shape(get_default_grid(grid, spectrum))
    larger_grid = enlarge_grid(grid, required)
    if (
        get_padded_axes(grid) and compute_latent_shape(larger_grid) == default_shape
    ):  # the shape must identify it
        larger_grid = enlarge_grid(
            larger_grid, np.where(required > 0, 2 * np.array(get_padding(larger_grid)), 0)
        )
    limit = max(MAX_SELECTED_LATENTS, MAX_LATENT_GROWTH * math.prod(default_shape))
    is_within_limits = (
        required.max() <= CANDIDATE_PADDINGS[-1] and math.prod(compute_latent_shape(larger_grid)) <= limit
    )
    is_within_limits &= larger_grid != grid
    is_small = not spectrum.is_mirrored and grid.size <= DENSE_BREAK_EVEN_PIXELS * (grid.ndim - 1)
    prefer_dense = not is_within_limits or (
        (is_small or is_dense_cheaper(larger_grid)) and not is_single_precision()
    )
    if prefer_dense and spectrum.has_kernel(grid) and is_dense_possible(grid):
        return rebuild_grid(grid, DenseGrid, grid.padding)
    return larger_grid if is_within_limits else None


def match_grid(grid: Grid, spectrum: Spectrum, shape: tuple[int, ...]) -> Grid:
    """Return the automatic embedding of `grid` whose latents have this `shape`, or else `grid` itself.

    Latents from `optimize_kl`, or from a field with other parameters, may belong to another embedding.
    """
    if len(shape) != grid.ndim or shape == compute_latent_shape(grid):
        return grid
    default = get_default_grid(grid, spectrum)
    options = [get_padding(default), *((padding,) * grid.ndim for padding in CANDIDATE_PADDINGS)]
    sizes = np.array([compute_latent_shape(rebuild_grid(grid, RefinedGrid, option)) for option in options])
    paddings = [options[i][dim] for dim, i in enumerate(np.argmax(sizes == np.array(shape), axis=0))]
    candidates = [default, rebuild_grid(grid, RefinedGrid, tuple(paddings))]
    if spectrum.has_kernel(grid) and is_dense_possible(grid):
        candidates.append(rebuild_grid(grid, DenseGrid, default.padding))
    return next((candidate for candidate in candidates if compute_latent_shape(candidate) == shape), grid)


def compute_required_padding(grid: Grid, spectrum: Spectrum, accuracy: Accuracy) -> Float[Array, " ndim"]:
    """Return `spectrum.check_padding`, or on a `DenseGrid` infinity if rounding exceeds the `accuracy`."""
    spectrum, accuracy = jax.lax.stop_gradient((spectrum, accuracy))
    if not isinstance(grid, DenseGrid):
        return spectrum.check_padding(grid, accuracy)
    std, correlation = evaluate_kernel(spectrum, grid)
    error = estimate_dense_error(grid, correlation, accuracy.compute_relative_noise(jnp, std))
    return jnp.full(grid.ndim, jnp.where(error > accuracy.tolerance, jnp.inf, 0))
