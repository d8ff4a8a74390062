"""The posterior variance of a `KernelField`, from each target's nearest data and a few solves.

Kriging from the nearest data alone has a known error variance `T`. Its error is the posterior's own, `e`,
plus the difference `δ` of the two estimates, which is independent of `e`. So `V = T E[e²] / (E[e²] + E[δ²])`,
and simulations need to measure only the share of `δ`, which is small wherever near data screen far ones.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxinv.core.arrays import compute_scale
from jaxinv.core.faults import Faults, has_fault, merge_faults
from jaxinv.core.random import get_seed
from jaxinv.fields.kernel_field import KernelField
from jaxinv.fields.kriging import Kriging, solve_kriging
from jaxinv.linalg.chunks import map_chunks
from jaxinv.linalg.point_search import find_nearest
from jaxinv.problem.data_covariance import DataCovariance
from jaxinv.problem.indexed_data import has_indexed_data
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.base import RightHandSide, VarianceEstimate
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.stochastic_variance import MAX_DRAW_COUNT, TARGET_RMS_ERROR

NEIGHBOUR_COUNTS = {1: 24, 2: 40, 3: 64}  # by dimension
MIN_DRAW_COUNT = 4
DRAW_ERROR = 0.05  # rms, in posterior σ, of each value of a draw; it adds its square to the share of `δ`


class _Sums(NamedTuple):
    draw_count: Array
    errors: Array
    """Of `e²`, over `T`."""
    differences: Array
    """Of `δ²`, over `T`."""
    faults: Faults


def get_kriging(system: LinearSystem) -> Kriging | None:
    """Return the system's readout, if that is the kriging of a field on points."""
    steps = system.outer.steps
    return (
        steps[0] if len(steps) == 1 and isinstance(steps[0], Kriging) and len(steps[0].sizes) == 1 else None
    )


def has_local_variance(system: LinearSystem) -> bool:
    """Return whether each value of the signal has one location, and each datum one value."""
    is_folded = isinstance(system.source, KernelField) and system.source.is_folded
    return (
        has_indexed_data(system)
        and not is_folded
        and (get_kriging(system) is not None or system.has_pointwise_outer())
    )


def estimate_local_variance(
    inverse: Inverse, key: Key[Array, ""], draw_count: int | None
) -> VarianceEstimate:
    """Return the variance of a system that `has_local_variance`, with no derivative."""
    system, seed, kriging = inverse.system, get_seed(key), get_kriging(inverse.system)
    covariance = DataCovariance.from_system(system)
    (data,) = covariance.parts
    targets = kriging.offsets[0] if kriging else data.field.locate(jnp.arange(math.prod(data.field.shape)))
    assert targets is not None
    index, weights, local = _krige_from_data(covariance, targets)
    # The process's residual about the field's values is in the error of both estimates.
    residual = kriging.residual_std**2 if kriging else 0
    local = jnp.maximum(local - residual, 0)
    unit = jnp.where(local > 0, local, 1)

    def read_targets(x: Array) -> Array:
        return kriging.apply_weights(system.synthesise(x)) if kriging else system.synthesise(x).ravel()

    def add_draw(sums: _Sums) -> _Sums:
        latent, noise = system.draw_white_signs(seed, sums.draw_count)
        simulated = system.apply_jacobian(latent) + noise
        atol = DRAW_ERROR * jnp.sqrt(jnp.count_nonzero(data.gains) + 1.0) / 4
        x, report, *_ = inverse.solve(RightHandSide(data=simulated), 1.0, atol)
        estimate, truth = jax.lax.map(read_targets, jnp.stack([x, latent]))
        difference = estimate - jnp.sum(weights * simulated.at[index].get(mode="clip"), 1)
        return _Sums(
            sums.draw_count + 1,
            sums.errors + (truth - estimate) ** 2 / unit,
            sums.differences + difference**2 / unit,
            merge_faults(sums.faults, inverse.find_faults(report, True)),
        )

    def summarise_draws(sums: _Sums) -> tuple[Array, Array]:
        """Return the share of `δ` in `T`, and the relative rms error of σ."""
        count = jnp.maximum(sums.draw_count, 1)
        # A small share is best measured against the known total, and a large one against `e²`.
        weight = jnp.maximum(1 - 3 * sums.differences / count, 0)
        rest = weight * (count - sums.differences) + (1 - weight) * sums.errors
        shares = sums.differences / jnp.maximum(sums.differences + rest, 1e-30)
        errors = (
            shares
            * (1 - shares)
            * local
            / jnp.maximum((1 - shares) * local + residual, 1e-30 * compute_scale(local))
        )
        return shares, jnp.sqrt(jnp.mean(errors**2) / count)

    def is_running(sums: _Sums) -> Array:
        count = sums.draw_count
        if draw_count is not None:
            return count < draw_count
        is_inaccurate = (count < MIN_DRAW_COUNT) | (summarise_draws(sums)[1] > TARGET_RMS_ERROR)
        return is_inaccurate & (count < MAX_DRAW_COUNT) & ~has_fault(sums.faults)

    start = _Sums(jnp.asarray(0), 0 * local, 0 * local, inverse.make_clear_faults())
    sums = jax.lax.while_loop(is_running, add_draw, start)
    shares, error = summarise_draws(sums)
    std = jnp.sqrt(local * (1 - shares))
    std = std if kriging else system.propagate_std(std.reshape(data.field.shape))
    return VarianceEstimate(std, jnp.hypot(error, DRAW_ERROR**2), sums.faults)


def _krige_from_data(covariance: DataCovariance, targets: Array) -> tuple[Array, Array, Array]:
    """Return each target's nearest data, their weights, and the variance of its error."""
    (data,) = covariance.parts
    kernel, scales = data.field.kernel, data.field.scales
    count = NEIGHBOUR_COUNTS[min(data.field.dimension, 3)]
    index = find_nearest(data.locations * scales, data.gains != 0, targets * scales, count)

    def krige_target(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        gains, (locations,) = (
            data.gains.at[pair[0]].get(mode="fill", fill_value=0),
            covariance.locate(pair[0]),
        )
        return solve_kriging(covariance.compute_block(pair[0]), gains * kernel(pair[1], locations)[None])

    weights, explained = map_chunks(krige_target, (index, targets), count)
    return index, weights[:, 0], kernel(targets, targets) - explained[:, 0]
