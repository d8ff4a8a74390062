"""The solver options that users pass to an estimator."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinv.core.arrays import PyTree, as_array, get_shape_tuples, infer_shapes, is_traced
from jaxinv.preconditioners.base import USER_SAFETY_FACTOR, FunctionPreconditioner
from jaxinv.responses.base import as_pytree
from jaxinv.tracing.closure import convert_closure

METHOD_NAMES = ("auto", "dense", "cg", "data")
DEFAULT_MAX_STEPS = 5000  # twice what few-angle tomography takes, the slowest known case


class CG(eqx.Module):
    """`method=CG(preconditioner)` forces conjugate gradients in latent space.

    The solver iterates on `A = 1 + J^H N^-1 J`, where `J` maps latents to data. It verifies the result by
    the true residual, so a poor preconditioner costs steps and not accuracy.

    Args:
        preconditioner: A linear, symmetric, positive definite JAX function `fn(r)` that approximates
            `A^-1 r`, where `r` has the shapes of the prior's `domain`. For `least_squares` and `ridge`, `r`
            has the signal's shape and `A` is the Hessian of half their objective. By default jaxinv selects
            one.

    Raises:
        TypeError: If `preconditioner` is not callable.
    """

    preconditioner: Callable[[PyTree], PyTree] | None

    def __init__(self, preconditioner: Callable[[PyTree], PyTree] | None = None) -> None:
        if preconditioner is not None and not callable(preconditioner):
            raise TypeError(
                f"preconditioner must be a function, got {type(preconditioner).__name__}. "
                "For a matrix M, pass lambda r: M @ r."
            )
        self.preconditioner = None if preconditioner is None else as_pytree(preconditioner)


type Method = str | CG


class Settings(eqx.Module):
    """The validated options `tol`, `max_steps`, `method` and `throw`, as a pytree of arrays.

    `get_domain` returns the shapes of the latents, at which the preconditioner of a `CG` is traced.
    """

    tol: Array
    max_steps: Array
    method: str = eqx.field(static=True)
    throw: bool = eqx.field(static=True)
    preconditioner: FunctionPreconditioner | None
    is_latent_only: bool = eqx.field(static=True)
    """Whether `method` was a `CG`, which excludes data space."""

    def __init__(
        self,
        tol: Any = 0.01,
        max_steps: Any = None,
        method: Method = "auto",
        throw: bool = True,
        get_domain: Callable[[], PyTree] | None = None,
    ) -> None:
        if not isinstance(method, CG) and method not in METHOD_NAMES:
            raise ValueError(f"method must be one of {METHOD_NAMES} or a jaxinv.CG, not {method!r}.")
        if not is_traced(tol) and not tol > 0:
            raise ValueError(f"tol must be positive, not {tol}.")
        self.tol = as_array(tol) if is_traced(tol) else np.asarray(tol, float)  # pyright: ignore
        self.max_steps = convert_max_steps(max_steps, DEFAULT_MAX_STEPS)
        self.method, self.throw = "cg" if isinstance(method, CG) else method, throw
        self.is_latent_only = isinstance(method, CG)
        function = method.preconditioner if isinstance(method, CG) else None
        self.preconditioner = (
            _convert_preconditioner(function, get_domain()) if function and get_domain else None
        )

    def get_options(self) -> dict[str, Any]:
        """Return the keyword arguments `tol`, `max_steps` and `method` for a nested estimator."""
        function = None if self.preconditioner is None else self.preconditioner.function
        method = CG(function) if self.is_latent_only else self.method
        return {"tol": self.tol, "max_steps": self.max_steps, "method": method}


def convert_max_steps(max_steps: Any, default: int) -> Any:
    """Return the argument `max_steps`, or `default` for None, as an integer array."""
    if is_traced(max_steps):
        return max_steps
    if max_steps is not None and not max_steps >= 1:
        raise ValueError(f"max_steps must be positive, not {max_steps}.")
    return np.asarray(min(default if max_steps is None else max_steps, np.iinfo(np.int32).max), int)


def _convert_preconditioner(function: Callable[[PyTree], PyTree], domain: PyTree) -> FunctionPreconditioner:
    converted = convert_closure(function, domain)
    result = infer_shapes(converted, domain)
    actual, expected = map(get_shape_tuples, (result, domain))
    if actual != expected:
        raise ValueError(
            f"preconditioner must return the shape {expected} of the latents that it takes, got {actual}."
        )
    shapes, structure = jax.tree.flatten(domain)
    if any(
        jnp.iscomplexobj(y) > jnp.iscomplexobj(x)
        for x, y in zip(shapes, jax.tree.leaves(result), strict=True)
    ):
        raise ValueError("preconditioner returned complex values for real latents. Take the real part.")
    return FunctionPreconditioner(
        converted, tuple(shapes), structure, route="user-cg", safety_factor=USER_SAFETY_FACTOR
    )
