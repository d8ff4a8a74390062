"""The faults that report an insufficient padding and recommend a sufficient one."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.faults import Fault, Faults, drop_faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.spaces.accuracy import EMBEDDING_TOLERANCE, is_single_precision
from jaxinv.spaces.embedding import DenseGrid, compute_latent_shape, get_padding
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import CANDIDATE_PADDINGS, apply_padding, get_next_padding, rebuild_grid

# Bounds the latent count of a padding that an error message recommends. A chosen limit: one float64 latent
# array of this size takes 32 GiB.
MAX_ADVISED_LATENTS = 2**32


def drop_embedding_faults(faults: Faults) -> Faults:
    """Return `faults` without the padding faults, which an estimator checks only for its final kernel."""
    return drop_faults(faults, Status.insufficient_padding)


def build_embedding_faults(grid: Grid, has_kernel: bool, required: Float[Array, " ndim"]) -> Faults:
    """Return a fault for each padding, since a message cannot depend on the traced `required` padding."""
    cause = (
        f"The field on the grid of shape {grid.shape} does not reproduce its kernel well enough for a "
        f"posterior within {EMBEDDING_TOLERANCE} σ at this noise level."
    )
    float64_remedy = 'enable float64 with jax.config.update("jax_enable_x64", True)'
    suffix = f" At a low noise level, also {float64_remedy}." if is_single_precision() else ""
    faults, lower, max_required = {}, 0.0, required.max()
    for padding in () if isinstance(grid, DenseGrid) else CANDIDATE_PADDINGS:
        if padding < get_next_padding(grid).min():
            continue
        advised_grid = apply_padding(rebuild_grid(grid, Grid, padding), has_kernel)
        if math.prod(compute_latent_shape(advised_grid)) > MAX_ADVISED_LATENTS:
            break
        is_dense = isinstance(advised_grid, DenseGrid)
        message = f"{cause} Its padding {get_padding(grid)} is too small: use Grid(..., padding={padding:g})."
        upper = jnp.finfo(max_required.dtype).max if is_dense else padding
        applies = (max_required > lower) & (max_required <= upper)
        faults[Fault(Status.insufficient_padding, message + suffix)] = applies
        lower = upper
        if is_dense:
            break
    remedy = (
        float64_remedy if is_single_precision() else "raise the noise level or shorten the kernel's range"
    )
    message = (
        f"{cause} No padding helps: {remedy}. "
        "If it has a Covariance, check that its function is positive definite."
    )
    return merge_faults(faults, {Fault(Status.insufficient_padding, message): max_required > lower})
