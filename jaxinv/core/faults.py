"""Errors in array values, raised both eagerly and under JAX transformations.

Code that finds a problem in array values returns `Faults`; the public function that the user called
passes them to `raise_on_fault`. So `throw=False` can turn them all into a flag, for each batch member alone.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, is_traced
from jaxinv.core.compilation import allow_promotion, match_precision
from jaxinv.core.status import Status, decode_status, get_status_code


class Fault(str):
    """A message that names a cause and a remedy, with the `Status` that identifies it.

    `is_deferrable` says that the fault also makes any solve NaN, so it is tested only after a solve has
    failed.
    """

    code: int
    is_deferrable: bool

    def __new__(cls, status: Status, message: str, *, is_deferrable: bool = False) -> Self:
        fault = super().__new__(cls, message)
        fault.code, fault.is_deferrable = get_status_code(status), is_deferrable
        return fault

    def __getnewargs__(self) -> tuple[Any, ...]:  # pyright: ignore
        return Status.failure, str(self)  # `copy` and `pickle` then restore the attributes

    def has_status(self, status: Status) -> bool:
        """Return whether this fault gives `status`."""
        return self.code == get_status_code(status)


type Faults = dict[Fault, Array]
"""For each possible fault, a boolean scalar that says whether it applies."""


class InferenceError(ValueError, RuntimeError):
    """A value is invalid or a solver failed. The message names the cause and a remedy.

    Under `jax.jit`, JAX wraps the same message in its own error. With `throw=False` it is not raised, and the
    cause is in `.info.status`.
    """


def merge_faults(*groups: Faults) -> Faults:
    """Return all faults, in an order that `jax.jit` preserves: the first that applies is the one reported."""
    merged: Faults = OrderedDict()
    for group in groups:
        for key, applies in group.items():
            fault = key if isinstance(key, Fault) else Fault(Status.failure, key)  # from a user's subclass
            merged[fault] = merged[fault] | applies if fault in merged else applies
    return merged


def has_fault(faults: Faults) -> Array:
    """Return whether any fault applies."""
    return functools.reduce(jnp.logical_or, faults.values(), jnp.asarray(False))


def get_status(faults: Faults) -> Status:
    """Return the status of the first fault that applies, or `Status.success`."""
    codes = jnp.array([*(fault.code for fault in faults), get_status_code(Status.success)])
    return decode_status(codes[jnp.stack([*faults.values(), True]).argmax()])


def mask_faults(faults: Faults, condition: Array) -> Faults:
    """Return the faults that apply only where `condition` holds too."""
    return merge_faults({fault: applies & condition for fault, applies in faults.items()})


def drop_faults(faults: Faults, status: Status) -> Faults:
    """Return the faults that do not have this `status`."""
    return merge_faults({fault: applies for fault, applies in faults.items() if not fault.has_status(status)})


@allow_promotion()
def raise_on_fault[T: PyTree](value: T, faults: Faults, throw: bool = True) -> T:
    """Return `value`, or if `throw` and a fault applies, raise an error with the first such message."""
    if not throw or not faults:
        return value
    if not is_traced(faults):
        # Unlike `device_get`, this raises if an allocation has failed.
        for fault, applies in jax.device_get(jax.block_until_ready(faults)).items():
            if applies:
                raise InferenceError(str(fault))
        return value
    # The check runs only if its result is used, and would gather a sharded array, so it guards a scalar.
    # That is a float, which `EQX_ON_ERROR=nan` turns into NaN.
    flags = jnp.stack(list(faults.values()))
    token = eqx.branched_error_if(
        jnp.zeros((), jnp.float32), flags.any(), flags.argmax(), list(map(str, faults))
    )
    return propagate_failure(value, token)


@allow_promotion()
def propagate_failure[T: PyTree](value: T, token: Array) -> T:
    """Return `value`, or NaN and zeros if the scalar `token` is NaN. Reading it runs any check on `token`."""
    if not is_traced(token) and not math.isnan(token):
        return value
    failed = jnp.isnan(token)

    def mark_failed(x: PyTree) -> PyTree:
        if isinstance(x, Status):
            return Status.where(failed & (x == Status.success), Status.failure, x)
        if not eqx.is_array(x) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        if eqx.is_inexact_array(x):  # a product, so that derivatives run the check too
            return x * jnp.where(failed, jnp.nan, 1).astype(x.dtype)
        return jnp.where(failed, jnp.zeros_like(x), x)

    return jax.tree.map(mark_failed, value, is_leaf=lambda x: isinstance(x, Status))


def compute_checked[T](
    function: Callable[[T], tuple[PyTree, Faults]], result: T, error: Array, throw: bool
) -> PyTree:
    """Return the value of `function(result)`, subject to its faults and to the estimator's own checks.

    Args:
        function: Returns a value and its faults.
        result: What an estimator returned, or a batch of those.
        error: Its `.info.error`, which has the batch axes and the precision, and is NaN after a failure.
        throw: If false, a fault gives NaN instead of an error.
    """

    def compute(result: T, error: Array) -> tuple[PyTree, Faults]:
        value, faults = function(result)
        # The estimator's own checks run only where a value depends on an output that they guard.
        value = propagate_failure(value, error)
        if not throw:
            value = propagate_failure(value, jnp.where(has_fault(faults), jnp.nan, 0))
        return value, faults

    batched = compute
    for _ in range(error.ndim):
        batched = jax.vmap(batched)
    with match_precision(error):
        value, faults = batched(result, error)
        return raise_on_fault(value, merge_faults(jax.tree.map(jnp.any, faults)), throw)
