"""The convergence information that every estimator returns as `.info`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxinv.core.arrays import is_traced
from jaxinv.core.faults import Faults, get_status, has_fault
from jaxinv.core.status import Status

ROUTE_LENGTH = 16  # bytes of a solver's name. Branches of `lax.cond` must return arrays of one shape.


def encode_route(name: Any) -> UInt8[Array, "*batch length"]:
    """Return the ASCII `name` of a solver, or nested names, as an array that traced code can select from."""
    return jnp.asarray(np.array(name, f"S{ROUTE_LENGTH}")[..., None].view(np.uint8))


class Info(eqx.Module):
    """How an estimator ended. Under `jax.vmap` each attribute has the batch's leading axes.

    Attributes:
        status: `Status.success`, or the cause of the failure.
        converged: Whether `status` is `Status.success`.
        steps: Iterations of the estimator. For a linear solve, the most CG steps that one right-hand side
            took; zero for an exact solver.
        error: The estimated distance from the exact result, in posterior standard deviations.
        solver_steps: For `fit`, the CG steps in all its Newton steps; otherwise None.
        effective_sample_size: For `sample_posterior`, the least over the entries; otherwise None.
        r_hat: For its chains, the greatest over the entries of the ratio of the total σ to that within
            chains.
    """

    status: Status
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    error: Float[Array, "*batch"]
    route_code: UInt8[Array, "*batch length"] | None = None
    solver_steps: Int[Array, "*batch"] | None = None
    std_error_source: Array | Callable[[], Array] | None = None
    effective_sample_size: Float[Array, "*batch"] | None = None
    r_hat: Float[Array, "*batch"] | None = None

    @classmethod
    def from_faults(cls, faults: Faults, steps: Any = 0, error: Any = 0.0, **optional: Any) -> "Info":
        """Return the information whose status is that of the first of `faults` that applies."""
        error = jnp.asarray(error, float)
        return cls(get_status(faults), ~has_fault(faults), jnp.asarray(steps), error, **optional)

    @property
    def route(self) -> Any:
        """The name of the solver; a nested list for a batch. It needs concrete values."""
        if self.route_code is None:
            return None
        names = np.ascontiguousarray(self.route_code).view(f"S{ROUTE_LENGTH}")[..., 0]
        return names.astype(str).tolist()

    @property
    def std_error(self) -> Any:
        """The relative rms error of the result's `.std`: zero if it is exact, None if not estimated."""
        source = self.std_error_source
        return source() if callable(source) else source

    def __repr__(self) -> str:
        names = "converged", "steps", "solver_steps", "error", "effective_sample_size", "r_hat"
        values = {name: getattr(self, name) for name in names}
        parts = [f"{name}={value}" for name, value in values.items() if value is not None]
        if self.route_code is not None and not is_traced(self.route_code):
            parts.append(f"route={self.route!r}")
        return f"Info({', '.join(parts)}, status={Status[self.status]!r})"


def prefer_failure(first: Info, second: Info) -> Info:
    """Return `first`, with the status of `second` where only `second` failed."""
    status = Status.where(first.converged, second.status, first.status)
    return dataclasses.replace(first, status=status, converged=first.converged & second.converged)


def prepend_faults(faults: Faults, info: Info) -> Info:
    """Return `info`, with the status of the first of `faults` that applies, if any does."""
    failed = has_fault(faults)
    status = Status.where(failed, get_status(faults), info.status)
    return dataclasses.replace(info, status=status, converged=info.converged & ~failed)
