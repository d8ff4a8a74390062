"""The candidate paddings of a grid, and the choice between padding and a dense root."""

import math

import numpy as np
from jaxtyping import Float

from jaxinv.core.modules import assemble_module, get_fields
from jaxinv.spaces.embedding import DenseGrid, RefinedGrid, compute_latent_shape, get_padded_axes, get_padding
from jaxinv.spaces.grid import Grid

# The paddings that selection and error messages propose. They are few by choice, so that new parameters
# rarely change the latent shape and cause recompilation.
CANDIDATE_PADDINGS = (1.25, *(2.0**exponent for exponent in range(1, 13)))
# Bounds the grid size for a dense root, whose cost is cubic. A chosen limit: the float64 matrix takes 128
# MiB.
MAX_DENSE_PIXELS = 4096
# The smallest explicit padding that may select a dense root. A chosen threshold, below which an explicit
# padding always gives a padded grid.
MIN_DENSE_PADDING = 16
# A dense root of N pixels is taken to cost as much as a padded grid of `DENSE_COST_FACTOR * N³` latents. An
# order-of-magnitude estimate, with no recorded measurement.
DENSE_COST_FACTOR = 1e-4


def rebuild_grid(grid: Grid, grid_type: type[Grid], padding: float | tuple[float, ...] | None) -> Grid:
    """Return the pixels of `grid` with another embedding."""
    paddings = padding if padding is None or isinstance(padding, tuple) else (padding,) * grid.ndim
    # The constructor's checks would take 100 times as long.
    return assemble_module(
        grid_type, **get_fields(grid) | {"padding": paddings and tuple(map(float, paddings))}
    )


def enlarge_grid(grid: Grid, required: Float[np.ndarray, " ndim"]) -> Grid:
    """Return a `RefinedGrid` with the `required` padding, rounded up to one of `CANDIDATE_PADDINGS`."""
    paddings = [
        max(
            current,
            next((padding for padding in CANDIDATE_PADDINGS if padding >= minimum), CANDIDATE_PADDINGS[-1]),
        )
        if minimum > 0
        else current
        for current, minimum in zip(get_padding(grid), required, strict=True)
    ]
    return rebuild_grid(grid, RefinedGrid, tuple(paddings))


def get_next_padding(grid: Grid) -> Float[np.ndarray, " ndim"]:
    """Return, for each axis, the smallest of `CANDIDATE_PADDINGS` above its padding, or infinity."""
    return np.array(
        [
            next((padding for padding in CANDIDATE_PADDINGS if padding > current), np.inf)
            for current in get_padding(grid)
        ]
    )


def get_smooth_padding(grid: Grid) -> Float[np.ndarray, " ndim"]:
    """Return a larger padding for each axis, across which the low modes extend any smooth kernel's waves."""
    return np.maximum(get_next_padding(grid), 2 if grid.ndim < 3 else 4)


def is_dense_possible(grid: Grid) -> bool:
    """Return whether `grid` is small enough for a dense root and has a padded axis."""
    return grid.size <= MAX_DENSE_PIXELS and bool(get_padded_axes(grid))


def is_dense_cheaper(grid: Grid) -> bool:
    """Return whether a dense root is possible and costs less than the padded `grid`."""
    return (
        is_dense_possible(grid) and math.prod(compute_latent_shape(grid)) >= DENSE_COST_FACTOR * grid.size**3
    )


def apply_padding(grid: Grid, has_kernel: bool) -> Grid:
    """Return the embedding that an explicit `grid.padding` selects, for any values of the spectrum."""
    if type(grid) is not Grid or max(get_padding(grid)) <= 1:
        return grid
    refined = rebuild_grid(grid, RefinedGrid, grid.padding)
    if has_kernel and max(get_padding(grid)) >= MIN_DENSE_PADDING and is_dense_cheaper(refined):
        return rebuild_grid(grid, DenseGrid, grid.padding)
    return refined
