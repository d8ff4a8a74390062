"""Run-time checks of users' functions: indices out of range, and backward rules that are not the adjoint."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import PyTree, flatten, norm, unflatten
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.tracing.closure import ClosedFunction

OUT_OF_RANGE = Fault(
    Status.index_out_of_range,
    "A function indexes an array out of range. Indices run from 0 to length - 1: correct the index, "
    'mark the affected data as not measured with NaN, or pass a mode, as in x.at[i].get(mode="clip").',
)
WRONG_ADJOINT = Fault(
    Status.wrong_adjoint,
    "A function's backward rule fails the dot test: it is not the adjoint of the function's derivative. "
    "Correct the rule given to custom_vjp's defvjp, and check the function's indices.",
)
# The largest relative mismatch in the dot test. It is chosen above the error of adaptive solvers and below
# that of unmatched projectors.
ADJOINT_TOLERANCE = 1e-3
# The difference steps, relative to each input. They are chosen to cover a linear function, which suits the
# longest, and a piecewise smooth one, which suits the shortest.
DOT_TEST_STEPS = (1.0, 1e-2, 1e-4)
# The number of random cotangents; chosen so that a wrong adjoint is unlikely to pass by chance.
DOT_TEST_COTANGENT_COUNT = 4


def find_function_faults[T: PyTree](
    tree: T, point: PyTree, evaluate: Callable[[T, PyTree], PyTree] = lambda function, x: function(x)
) -> Faults:
    """Check the closed functions in the pytree `tree`, as far as `evaluate(owner, x)` depends on them.

    `x` is a random point near `point`, where no symmetry or zero hides a fault.
    """
    programs = [x.program for x in jax.tree.leaves(tree, is_leaf=_is_closed) if _is_closed(x)]
    has_indexing, needs_dot_test = (
        any(getattr(p, n) for p in programs) for n in ("has_indexing", "needs_dot_test")
    )
    if not (has_indexing or needs_dot_test):
        return merge_faults()
    tree, point = jax.lax.stop_gradient((tree, point))
    x = flatten(point)
    x += jnp.where(x == 0, 1, 0.01 * x) * jax.random.uniform(jax.random.key(0), x.shape, x.dtype, 0.5)

    def evaluate_flat(tree: T, x: Array) -> Array:
        return flatten(evaluate(tree, unflatten(point, x)))

    return merge_faults(
        {OUT_OF_RANGE: _detect_out_of_range(lambda tree: evaluate_flat(tree, x), tree)}
        if has_indexing
        else {},
        {WRONG_ADJOINT: _detect_wrong_adjoint(lambda x: evaluate_flat(tree, x), x)} if needs_dot_test else {},
    )


def _is_closed(node: PyTree) -> bool:
    return isinstance(node, ClosedFunction)


def _detect_out_of_range[T: PyTree](evaluate: Callable[[T], Array], tree: T) -> Bool[Array, ""]:
    def evaluate_with_flag(perturbed: Array) -> Array:
        def set_flag(node: PyTree) -> PyTree:
            return dataclasses.replace(node, perturbed=perturbed) if _is_closed(node) else node

        return evaluate(jax.tree.map(set_flag, tree, is_leaf=_is_closed))

    unperturbed, perturbed = jax.lax.map(evaluate_with_flag, jnp.array([False, True]))
    # On an accelerator, two runs of one program can differ by the order of their sums.
    is_finite = jnp.isfinite(unperturbed)
    rounding = (
        30 * jnp.finfo(unperturbed.dtype).eps * jnp.max(jnp.abs(unperturbed), where=is_finite, initial=0)
    )
    return jnp.any(is_finite & ~(jnp.abs(perturbed - unperturbed) <= rounding))


def _detect_wrong_adjoint(function: Callable[[Array], Array], x: Float[Array, " n"]) -> Bool[Array, ""]:
    """Compare `w · (J v)`, by central differences, with `(J^T w) · v` for random `v` and `w`."""
    value, pull_back = jax.vjp(function, x)
    v = x * jax.random.uniform(jax.random.key(1), x.shape, x.dtype, -0.4, 0.4)
    w = jax.random.normal(jax.random.key(2), (DOT_TEST_COTANGENT_COUNT, value.size), value.dtype)
    expected = jax.lax.map(lambda w: jnp.sum(pull_back(w)[0] * v), w)
    steps = jnp.asarray(DOT_TEST_STEPS, x.dtype)[:, None]
    forward_values, backward_values = jnp.split(
        jax.lax.map(lambda h: function(x + h * v), jnp.vstack([steps, -steps])), 2
    )
    slopes = (forward_values - backward_values) / (2 * steps)
    slope_scale = jnp.maximum(norm(slopes, 1), norm(expected) / DOT_TEST_COTANGENT_COUNT**0.5)
    mismatch = (
        norm(jnp.sum(slopes[:, None] * w, 2) - expected, 1) / DOT_TEST_COTANGENT_COUNT**0.5 / slope_scale
    )
    # Curvature, kinks and rounding all show in the second difference, which bounds the slopes' own error.
    uncertainty = norm(forward_values + backward_values - 2 * value, 1) + 4 * jnp.finfo(
        value.dtype
    ).eps * norm(value)
    return jnp.nanmin(mismatch) > ADJOINT_TOLERANCE + 2 * jnp.nanmin(uncertainty / steps[:, 0] / slope_scale)
