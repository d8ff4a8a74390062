"""Forward derivatives of a function that has only a value and a backward rule, such as a host callback.

Its Jacobian `J v` comes from differences of values, which are exact if the function is affine, and `J^T w`
from the rule. Their derivatives in the point come from differences of the rule, which gives second order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxinv.core.arrays import compute_scale, norm
from jaxinv.core.compilation import allow_promotion
from jaxinv.tracing.linear_pair import LinearMap, apply_linear_pair

# The first difference step, relative to the point's magnitude. It is chosen long to limit rounding, but short
# enough to keep a positive input positive.
INITIAL_RELATIVE_STEP = 0.25
# The largest relative difference between the two one-sided slopes. The error of their weighted mean is about
# its square, so this is chosen for an error of 1e-6.
SLOPE_TOLERANCE = 1e-3
# The maximum number of step lengths, each up to 1e3 times shorter than the last; a chosen limit.
MAX_STEP_TRIALS = 6


def push_forward_external(
    function: Callable[..., Array],
    backward: Callable[..., Array],
    x: Float[Array, " input"],
    value: Float[Array, " output"],
    tangent: Float[Array, " input"],
    constants: Sequence[Array],
) -> Float[Array, " output"]:
    """Return `J tangent`, linear and transposable, for the Jacobian of `function(x, *constants) = value`.

    `backward(x, w, *constants)` is `J^T w`. All of `x`, `value`, `tangent` and `w` are real vectors.
    """

    def apply_jacobian(v: Array, x: Array, value: Array, *constants: Array) -> Array:
        return _differentiate_along(lambda x: function(x, *constants), x, value, v)

    def apply_transposed(w: Array, x: Array, _: Array, *constants: Array) -> Array:
        return backward(x, w, *constants)

    def apply_hessian(u: Array, w: Array, x: Array, _: Array, *constants: Array) -> Array:
        """Return the product of `u` with the symmetric Hessian of `w · function`."""
        return _differentiate_along(lambda x: backward(x, w, *constants), x, backward(x, w, *constants), u)

    def differentiate_jacobian(u: Array, v: Array, x: Array, value: Array, *constants: Array) -> Array:
        """Return the derivative of `J v` along `u`."""
        return _differentiate_along(
            lambda x: apply_jacobian(v, x, function(x, *constants), *constants),
            x,
            apply_jacobian(v, x, value, *constants),
            u,
        )

    forward = _attach_point_derivative(
        apply_jacobian, differentiate_jacobian, lambda w, v, *rest: apply_hessian(v, w, *rest)
    )
    transposed = _attach_point_derivative(apply_transposed, apply_hessian, apply_hessian)
    return apply_linear_pair(forward, transposed, tangent, x, jax.lax.stop_gradient(value), *constants)


def _attach_point_derivative(
    linear: LinearMap, derivative: LinearMap, transposed_derivative: LinearMap
) -> LinearMap:
    """Give `linear(v, x, ...)` the JVP `derivative(dx, v, x, ...)` in `x`, for `apply_linear_pair`."""
    result = jax.custom_jvp(linear)

    @allow_promotion()
    def differentiate(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        value = linear(*primals)
        if isinstance(tangents[1], SymbolicZero):
            return value, jnp.zeros_like(value)
        return value, apply_linear_pair(derivative, transposed_derivative, tangents[1], *primals)

    result.defjvp(differentiate, symbolic_zeros=True)
    return result


def _differentiate_along(
    function: Callable[[Array], Array],
    x: Float[Array, " input"],
    value: Float[Array, " output"],
    v: Float[Array, " input"],
) -> Float[Array, " output"]:
    """Return the derivative of `function` at `x` along `v`, shrinking the step until both slopes agree.

    The forward and backward steps have unequal lengths, so that an inflection point does not appear linear.
    """
    direction_scale = compute_scale(v)
    v = v / direction_scale
    point_scale = jnp.sum(jnp.abs(x * v)) / jnp.maximum(jnp.sum(v**2), 1)

    def try_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, best_slope, min_mismatch, trial_count = state
        forward_slope, backward_slope = (
            (function(x + step * v) - value) / step,
            (value - function(x - step / 2 * v)) / (step / 2),
        )
        slope, difference = (
            ((forward_slope + 2 * backward_slope) / 3).astype(value.dtype),
            norm(forward_slope - backward_slope),
        )
        mismatch = jnp.nan_to_num(jnp.where(difference == 0, 0, difference / norm(slope)), nan=jnp.inf)
        step_factor = jnp.clip(SLOPE_TOLERANCE / 2 / mismatch, 1e-3, 0.5).astype(step.dtype)
        return (
            step * step_factor,
            jnp.where(mismatch < min_mismatch, slope, best_slope),
            jnp.minimum(mismatch, min_mismatch),
            trial_count + 1,
        )

    step = jnp.where(point_scale > 0, INITIAL_RELATIVE_STEP * point_scale, jnp.maximum(direction_scale, 1))
    start = (
        step,
        jnp.full_like(value, jnp.nan),
        jnp.asarray(jnp.inf, jnp.result_type(x, value)),
        jnp.asarray(0),
    )
    state = jax.lax.while_loop(lambda s: (s[2] > SLOPE_TOLERANCE) & (s[3] < MAX_STEP_TRIALS), try_step, start)
    return (state[1] * direction_scale).astype(value.dtype)
