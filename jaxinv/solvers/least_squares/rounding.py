"""Whether float32 can hold a least-squares estimate to 0.1 σ.

A solver's own error estimate cannot tell, since it solves the rounded problem with rounded residuals.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.least_squares.base import LeastSquaresSolver
from jaxinv.solvers.rounding import TOLERANCE, get_data_magnitude

COHERENT_ERROR = 1  # in eps: of an unknown, its column and their product, which are the same for many data
INDEPENDENT_ERROR = 0.6  # in eps: of a datum and its prediction
PROBE_COUNT = 2

UNRESOLVED = Fault(
    Status.insufficient_precision,
    "float32 cannot resolve this estimate: rounding errors can exceed 0.1 of its error bars. Enable float64 "
    'with jax.config.update("jax_enable_x64", True), subtract a common offset from the data, or centre the '
    "columns of the response.",
)


def find_rounding_faults(system: LinearSystem, solver: LeastSquaresSolver, x: Array) -> Faults:
    """Return whether rounding can move some entry of the flattened estimate `x` by over `TOLERANCE` σ."""
    if x.dtype != jnp.float32:
        return {}
    eps = jnp.finfo(x.dtype).eps
    coherent = COHERENT_ERROR * eps * jnp.max(jnp.abs(x) / solver.bound_std())
    # Random signs show the magnitude of terms that cancel in the prediction.
    signs = jax.random.rademacher(jax.random.key(8), (PROBE_COUNT, x.size), x.dtype)
    terms = jax.lax.map(lambda sign: jnp.abs(system.apply_jacobian(sign * x)).max(), signs).max()
    sizes = [(get_data_magnitude(term) * term.noise.inverse_std).max() for term in system.terms]
    independent = INDEPENDENT_ERROR * eps * jnp.stack([terms, *sizes]).max()
    return merge_faults({UNRESOLVED: jnp.hypot(coherent, independent) > TOLERANCE})
