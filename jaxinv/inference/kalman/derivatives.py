"""Derivatives of the filter and the smoother, from their covariance form.

A square root has no derivative where a variance is zero, although the posterior has one. So values
come from the square-root form, and derivatives from the covariance equations at those values.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree
from jaxinv.core.compilation import allow_promotion
from jaxinv.inference.kalman.sequential import (
    FilterResult,
    add_roots,
    apply_measurements,
    centre_step,
    delay_series,
    expand_root,
    make_filter_result,
)
from jaxinv.inference.kalman.system import (
    KalmanSystem,
    Measurements,
    Transition,
    compute_std,
    scan_time_steps,
)
from jaxinv.linalg.small_matrices import condition_root, multiply_small, solve_small

type _Moments = tuple[Array, Array, Array]
"""The mean, the covariance and its square root."""


def override_derivatives(
    function: Callable[..., PyTree], surrogate: Callable[..., PyTree]
) -> Callable[..., PyTree]:
    """Return `function` with the derivatives of `surrogate`, which must compute the same values."""
    result = jax.custom_jvp(lambda *args: _match_batching(args, function(*args)))
    result.defjvp(
        allow_promotion()(
            lambda primals, tangents: _match_batching(primals, jax.jvp(surrogate, primals, tangents))
        )
    )
    return result


@jax.custom_jvp
def attach_derivative(
    value: Float[Array, " *shape"], formula: Float[Array, " *shape"]
) -> Float[Array, " *shape"]:
    """Return the accurate `value` with the derivatives of `formula`, which equals it up to rounding."""
    return _match_batching((value, formula), value)


attach_derivative.defjvp(
    lambda primals, tangents: (attach_derivative(*primals), _match_batching(primals, tangents[1]))
)


def _match_batching(inputs: PyTree, outputs: PyTree) -> PyTree:
    """Return `outputs` so that, under `vmap`, each has a batch axis if any of `inputs` has one.

    JAX assumes that a function and its custom derivative are batched identically, but one may share a
    covariance across the batch where the other does not. The compiler removes these selections.
    """
    batched_predicate = jnp.stack([x[(0,) * x.ndim] == 0 for x in jax.tree.leaves(inputs) if x.size]).any()
    return jax.tree.map(lambda x: jnp.where(batched_predicate, x, x), outputs)


def run_covariance_filter(system: KalmanSystem) -> FilterResult:
    """Run the filter in covariance form, with values from the square root that it also propagates."""

    def apply_measurement(moments: _Moments, measurement: Measurements) -> tuple[_Moments, tuple[Array, ...]]:
        (mean, cov, root), (row, value, noise_variance) = moments, measurement
        root, cross_cov, variance = condition_root(root, stop_gradient(row), stop_gradient(noise_variance))
        cross_cov = attach_derivative(cross_cov, multiply_small(cov, row))
        variance = attach_derivative(variance, multiply_small(row, cross_cov) + noise_variance)
        gain, innovation = cross_cov / variance, value - multiply_small(row, mean)
        # Joseph's form, (1 - K h) P (1 - K h)^T + K N K^T, in which errors of the gain cancel.
        reduced_cov = cov - jnp.outer(gain, cross_cov)
        reduced_cross_cov = attach_derivative(
            stop_gradient(gain * noise_variance), multiply_small(reduced_cov, row)
        )
        cov = reduced_cov - jnp.outer(reduced_cross_cov - gain * noise_variance, gain)
        cov = attach_derivative(expand_root(root), (cov + cov.T) / 2)
        return (mean + gain * innovation, cov, root), (innovation, variance, gain)

    def advance_filter(
        moments: tuple[Array, Array], transition: Transition, measurements: Measurements, root: Array
    ) -> tuple[tuple[Array, Array], FilterResult]:
        mean, cov = moments
        mean = multiply_small(transition.matrix, mean) + transition.drift
        cov = multiply_small(multiply_small(transition.matrix, cov), transition.matrix.T) + transition.cov
        updated, innovations = jax.lax.scan(apply_measurement, (mean, cov, root), measurements)
        return updated[:2], make_filter_result(*updated, root, innovations)

    def advance_root(root: Array, transition: Transition, measurements: Measurements) -> tuple[Array, Array]:
        predicted = add_roots(multiply_small(transition.matrix, root), transition.root)
        return apply_measurements(transition.drift, predicted, measurements)[0][1], predicted

    # The backward pass reads these predicted roots, and so does not repeat their factorisations.
    start, roots = system.start, scan_time_steps(advance_root, *stop_gradient((system.start.root, system)))
    return scan_time_steps(advance_filter, (start.mean, start.cov), system, roots)


def run_information_smoother(
    smoother: Callable[[KalmanSystem, FilterResult], tuple[Array, Array]],
    system: KalmanSystem,
    filtered: FilterResult,
) -> tuple[Float[Array, "time state"], Float[Array, "time state state"]]:
    """Run `smoother` with the derivatives of `(P^-1 + J)^-1`, where `J` is the information of later data."""
    values = smoother(*stop_gradient((system, filtered)))
    size, dtype = len(system.start.mean), filtered.mean.dtype
    centres = stop_gradient(values[0])

    def run_backward_step(
        later_information: Array, transition: Transition, measurements: Measurements, *series: Array
    ) -> tuple[Array, PyTree]:
        # `later_information` is [J | j], for the likelihood exp(j·δ - δ·J δ / 2) of the deviation δ from the
        # centre.
        previous_centre, centre, mean, cov = series
        smoothed = jnp.column_stack([cov, mean - centre + multiply_small(cov, later_information[:, -1])])
        smoothed = _solve_shifted_product(cov, later_information[:, :-1], smoothed, compute_std(cov))
        transition, (rows, data, noise_variance) = centre_step(
            transition, measurements, previous_centre, centre
        )
        total = later_information + multiply_small(rows.T / noise_variance, jnp.column_stack([rows, data]))
        total = _solve_shifted_product(total[:, :-1], transition.cov, total, compute_std(total[:, :-1]))
        information, information_vector = total[:, :-1], total[:, -1]
        propagated = [
            multiply_small(information, transition.matrix),
            information_vector - multiply_small(information, transition.drift),
        ]
        return multiply_small(transition.matrix.T, jnp.column_stack(propagated)), (
            smoothed[:, -1],
            smoothed[:, :-1],
        )

    series = delay_series(stop_gradient(system.start.mean), centres), centres, filtered.mean, filtered.cov
    shift, cov = scan_time_steps(
        run_backward_step, jnp.zeros((size, size + 1), dtype), system, *series, reverse=True
    )
    return attach_derivative(values[0], shift), attach_derivative(values[1], (cov + cov.mT) / 2)


def _solve_shifted_product(
    a: Float[Array, "n n"], b: Float[Array, "n n"], columns: Float[Array, "n k"], scale: Float[Array, " n"]
) -> Float[Array, "n k"]:
    """Return `(1 + a b)^-1 columns`, equilibrated by `scale` so that pivoting is independent of units."""
    scale = stop_gradient(jnp.where(scale > 0, scale, 1))[:, None]
    matrix = jnp.eye(len(a), dtype=a.dtype) + multiply_small(a / scale, b * scale.T)
    return scale * solve_small(matrix, columns / scale)
