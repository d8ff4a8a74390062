"""Check that the jitter in the Cholesky factor of a field on points is negligible at the data's noise."""

import jax
import jax.numpy as jnp

from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.fields.point_factor import get_pivots
from jaxinv.linalg.sparse_root import SparseRoot, get_jitter
from jaxinv.problem.data_covariance import DataCovariance, has_data_covariance
from jaxinv.problem.indexed_data import IndexedData
from jaxinv.problem.linear_system import LinearSystem

# Of the jitter in the variance of a datum given the earlier points, as the mean over the data.
MAX_JITTER_SHARE = 0.004

BEYOND_PRECISION = Fault(
    Status.insufficient_precision,
    "Rounding errors in the covariance of the points are not small beside the noise. Enable float64 with "
    'jax.config.update("jax_enable_x64", True), raise the noise level, or lower the smoothness or the std.',
)


def find_jitter_faults(system: LinearSystem) -> Faults:
    """Return the fault for data that are values of fields on points; none for any other."""
    if not has_data_covariance(system):
        return {}
    parts = DataCovariance.from_system(jax.lax.stop_gradient(system)).parts
    return merge_faults(*map(_find_part_faults, parts))


def _find_part_faults(data: IndexedData) -> Faults:
    (factor, *others), weights = data.field.factors, data.gains**2
    if others or not isinstance(factor.root, jax.Array | SparseRoot):
        return {}
    width = (
        sum(factor.root.weights.shape[1:]) if isinstance(factor.root, SparseRoot) else len(factor.locations)
    )
    jitter = get_jitter(width) * factor.kernel(factor.locations[0], factor.locations[0])
    shares = jitter * weights / (1 + weights * get_pivots(factor)[data.index] ** 2)
    return {BEYOND_PRECISION: shares.sum() > MAX_JITTER_SHARE * jnp.count_nonzero(weights)}
