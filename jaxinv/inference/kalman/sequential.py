"""The square-root filter and smoother: every covariance is `root @ root.T`, so it stays semi-definite.

The smoother combines the filter with the likelihood of the later data, found by a backward pass. It
inverts neither a transition nor a covariance, so both may be singular.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.inference.kalman.system import (
    KalmanSystem,
    Measurements,
    Transition,
    get_diagonal,
    scan_time_steps,
)
from jaxinv.linalg.small_matrices import (
    MAX_UNROLLED_SIZE,
    condition_root,
    multiply_small,
    triangularize_matrix,
)


class FilterResult(NamedTuple):
    """The state given the data up to each step, and the innovation and its variance for each measurement."""

    mean: Float[Array, "*time state"]
    cov: Float[Array, "*time state state"]
    root: Float[Array, "*time state state"]
    innovation: Float[Array, "*time sensor"]
    variance: Float[Array, "*time sensor"]
    gain: Float[Array, "*time sensor state"] | None = None
    """The Kalman gains, for `update_means`; None in float64."""
    pivot: Float[Array, "*time state"] | None = None
    """The predicted standard deviation of each entry given the preceding entries; None in float64."""


def make_filter_result(
    mean: Float[Array, " state"],
    cov: Float[Array, "state state"],
    root: Float[Array, "state state"],
    predicted_root: Float[Array, "state state"],
    innovations: tuple[Array, ...],
) -> FilterResult:
    """Assemble a step's result from its triangular `predicted_root` and `apply_measurements`' output."""
    innovation, variance, gain = innovations
    if mean.dtype != jnp.float32:
        return FilterResult(mean, cov, root, innovation, variance)
    return FilterResult(mean, cov, root, innovation, variance, gain, get_diagonal(predicted_root))


def add_roots(a: Float[Array, "n j"], b: Float[Array, "n k"]) -> Float[Array, "n n"]:
    """Return a lower triangular square root of `a a^T + b b^T`."""
    return triangularize_matrix(jnp.concatenate([a.T, b.T]), rescale=False).T


def expand_root(root: Float[Array, "n k"]) -> Float[Array, "n n"]:
    """Return the covariance `root @ root.T`."""
    return multiply_small(root, root.T)


def apply_measurements(
    mean: Float[Array, " state *column"], root: Float[Array, "state state"], measurements: Measurements
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    """Return the conditional mean and root, and the innovations with their variances and gains.

    `mean` and `measurements.values` may share a trailing axis, whose entries use the same gains.
    """

    def apply_measurement(
        moments: tuple[Array, Array], measurement: Measurements
    ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        mean, root = moments
        root, cross_cov, variance = condition_root(root, measurement.rows, measurement.noise_variance)
        innovation = measurement.values - multiply_small(measurement.rows, mean)
        gain = (cross_cov / variance).reshape(cross_cov.shape + (1,) * innovation.ndim)
        return (mean + gain * innovation, root), (innovation, variance, gain)

    return jax.lax.scan(apply_measurement, (mean, root), measurements)


def run_filter_step(
    mean: Float[Array, " state"],
    root: Float[Array, "state state"],
    transition: Transition,
    measurements: Measurements,
) -> FilterResult:
    """Run the prediction and the measurement update of one step."""
    mean = multiply_small(transition.matrix, mean) + transition.drift
    predicted_root = add_roots(multiply_small(transition.matrix, root), transition.root)
    (mean, root), innovations = apply_measurements(mean, predicted_root, measurements)
    return make_filter_result(mean, expand_root(root), root, predicted_root, innovations)


def run_filter(system: KalmanSystem) -> FilterResult:
    """Run the square-root filter sequentially over time."""

    def advance_filter(
        moments: tuple[Array, Array], transition: Transition, measurements: Measurements
    ) -> tuple[tuple[Array, Array], FilterResult]:
        result = run_filter_step(*moments, transition, measurements)
        return (result.mean, result.root), result

    return scan_time_steps(advance_filter, (system.start.mean, system.start.root), system)


def update_mean(
    mean: Float[Array, " state"],
    transition: Transition,
    measurements: Measurements,
    gains: Float[Array, "sensor state"],
    variances: Float[Array, " sensor"],
) -> tuple[Float[Array, " state"], Float[Array, " sensor"]]:
    """Return the mean and the innovations of `run_filter_step`, from its gains and innovation variances."""

    def correct_mean(mean: Array, entries: tuple[Measurements, Array, Array]) -> tuple[Array, Array]:
        (row, value, noise_variance), gain, variance = entries
        innovation = value - multiply_small(row, mean)
        mean += gain * innovation
        # The new residual equals `innovation * noise / variance` but for the rounding of a large update.
        return mean + gain * (
            value - multiply_small(row, mean) - innovation * (noise_variance / variance)
        ), innovation

    mean = multiply_small(transition.matrix, mean) + transition.drift
    return jax.lax.scan(
        correct_mean, mean, (measurements, gains, variances), unroll=len(gains) <= MAX_UNROLLED_SIZE
    )


def update_means(
    system: KalmanSystem, gains: Float[Array, "time sensor state"], variances: Float[Array, "time sensor"]
) -> tuple[Float[Array, "time state"], Float[Array, "time sensor"]]:
    """Return the filter's means and innovations from known gains, sequentially over time."""

    def advance_mean(
        mean: Array, transition: Transition, measurements: Measurements, *entries: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        result = update_mean(mean, transition, measurements, *entries)
        return result[0], result

    return scan_time_steps(advance_mean, system.start.mean, system, gains, variances)


class Segment(NamedTuple):
    """Consecutive steps as a function of `z = [x, 1]`, where `x` is the state that precedes them.

    Given `x` and the segment's data, its last state is `N(affine z, root root^T)`. The likelihood of those
    data is proportional to `exp(-|residual_map z|² / 2)`.
    """

    affine: Float[Array, "*time state state+1"]
    root: Float[Array, "*time state state"]
    residual_map: Float[Array, "*time row state+1"]


def make_segment(transition: Transition) -> Segment:
    """Return the segment of one `transition` with no data."""
    affine = jnp.column_stack([transition.matrix, transition.drift])
    return Segment(affine, transition.root, affine[:0])


def make_pseudo_measurements(residual_map: Float[Array, "row state+1"]) -> Measurements:
    """Return measurements whose likelihood is `exp(-|residual_map [x, 1]|² / 2)`."""
    return Measurements(residual_map[:, :-1], -residual_map[:, -1], jnp.ones_like(residual_map[:, -1]))


def condition_segment(segment: Segment, measurements: Measurements) -> Segment:
    """Condition `segment` on `measurements` of its last state. The new `residual_map` has `n` rows."""
    size = len(segment.root)
    values = jnp.pad(measurements.values[:, None], ((0, 0), (size, 0)))
    (affine, root), (innovation, variance, _) = apply_measurements(
        segment.affine, segment.root, measurements._replace(values=values)
    )
    residual_map = jnp.concatenate([segment.residual_map, innovation / jnp.sqrt(variance)[:, None]])
    return Segment(affine, root, triangularize_matrix(residual_map, rescale=False)[:size])


def centre_step(
    transition: Transition,
    measurements: Measurements,
    previous_centre: Float[Array, " state"],
    centre: Float[Array, " state"],
) -> tuple[Transition, Measurements]:
    """Express a step in deviations from two centres, so that a large mean causes no cancellation."""
    drift = multiply_small(transition.matrix, previous_centre) + transition.drift - centre
    values = measurements.values - multiply_small(measurements.rows, centre)
    return transition._replace(drift=drift), measurements._replace(values=values)


def select_centres(
    system: KalmanSystem, filtered: FilterResult
) -> tuple[Float[Array, "time state"], Float[Array, "time state"]]:
    """Return the estimates before and after each step about which the backward pass is centred.

    A float32 system is already centred, on a path that can be nearer to the result than the filter is.
    """
    if filtered.mean.dtype == jnp.float32:
        return jnp.zeros_like(filtered.mean), jnp.zeros_like(filtered.mean)
    return delay_series(system.start.mean, filtered.mean), filtered.mean


def compute_smoothed_state(
    mean: Float[Array, " state"],
    root: Float[Array, "state state"],
    residual_map: Float[Array, "state state+1"],
    centre: Float[Array, " state"],
) -> tuple[Float[Array, " state"], Float[Array, "state state"]]:
    """Return the smoothed mean and covariance. `residual_map` encodes later data, in `x - centre`."""
    measurements = make_pseudo_measurements(residual_map)
    (shift, root), innovations = apply_measurements(mean - centre, root, measurements)
    if mean.dtype == jnp.float32:
        shift += _correct_cancellation(shift, measurements, *innovations)
    return centre + shift, expand_root(root)


def _correct_cancellation(
    mean: Float[Array, " state"],
    measurements: Measurements,
    innovations: Float[Array, " sensor"],
    variances: Float[Array, " sensor"],
    gains: Float[Array, "sensor state"],
) -> Float[Array, " state"]:
    """Return the correction for the rounding of large updates in the `mean` from `apply_measurements`.

    The measurements' residuals follow from the innovations by a backward recursion with no cancellation. The
    same gains remove the difference between those and the residuals of `mean`.
    """

    def compute_residual(adjoint: Array, entries: tuple[Array, ...]) -> tuple[Array, Array]:
        row, weighted_innovation, gain = entries
        weighted = weighted_innovation - multiply_small(gain, adjoint)
        return adjoint + row * weighted, weighted

    def update_correction(correction: Array, entries: tuple[Array, ...]) -> tuple[Array, None]:
        row, defect, gain = entries
        return correction + gain * (defect - multiply_small(row, correction)), None

    (rows, values, noise_variance), zero, unroll = (
        measurements,
        jnp.zeros_like(mean),
        len(gains) <= MAX_UNROLLED_SIZE,
    )
    entries = rows, innovations / variances, gains
    residuals = noise_variance * jax.lax.scan(compute_residual, zero, entries, reverse=True, unroll=unroll)[1]
    return jax.lax.scan(
        update_correction, zero, (rows, values - multiply_small(rows, mean) - residuals, gains), unroll=unroll
    )[0]


def run_smoother(
    system: KalmanSystem, filtered: FilterResult
) -> tuple[Float[Array, "time state"], Float[Array, "time state state"]]:
    """Return the smoothed means and covariances, by a sequential backward pass."""
    size = len(system.start.mean)

    def run_backward_step(
        residual_map: Array, transition: Transition, measurements: Measurements, *series: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        previous_centre, centre, mean, root = series
        transition, measurements = centre_step(transition, measurements, previous_centre, centre)
        measurements = jax.tree.map(
            lambda *parts: jnp.concatenate(parts), measurements, make_pseudo_measurements(residual_map)
        )
        return condition_segment(make_segment(transition), measurements).residual_map, compute_smoothed_state(
            mean, root, residual_map, centre
        )

    series = (*select_centres(system, filtered), filtered.mean, filtered.root)
    return scan_time_steps(
        run_backward_step, jnp.zeros((size, size + 1), filtered.mean.dtype), system, *series, reverse=True
    )


def delay_series(first: Float[Array, " n"], series: Float[Array, "time n"]) -> Float[Array, "time n"]:
    """Return `series` delayed by one step, with `first` at index 0."""
    return jnp.concatenate([first[None], series[:-1]])
