"""A state-space model and its data, validated and converted to the form that the recursions use."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int

from jaxinv.core.arrays import PyTree, flatten, safe_sqrt, unflatten
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.linalg.psd_root import compute_psd_root
from jaxinv.linalg.small_matrices import MAX_UNROLLED_SIZE, decorrelate_rows
from jaxinv.priors.state_space import StateSpace
from jaxinv.tracing.platforms import hoist_constants, run_on_platform

# Unit scales in which the float32 recursion is repeated. The equations are equivalent, but the rounding
# differs, since neither scale is a power of two. The values are otherwise arbitrary.
REPLICA_SCALES = (0.87, 0.73)


class RoundingState(NamedTuple):
    """The state with which a float32 filter compensates and measures its rounding errors.

    Attributes:
        mean: The rounding error of `KalmanState.mean`.
        log_evidence: The rounding error of `KalmanState.log_evidence`.
        bound: A bound on the accumulated error from rounded gains, in standard deviations.
        replica_means: Each replica's mean minus the filter's.
        replica_roots: Each replica's covariance root minus the filter's, in the replica's units.
    """

    mean: Float[Array, " state"]
    log_evidence: Float[Array, ""]
    bound: Float[Array, ""]
    replica_means: Float[Array, "replica state"]
    replica_roots: Float[Array, "replica state state"]


class KalmanState(NamedTuple):
    """The filter's distribution `p(x[t] | data[0], ..., data[t]) = N(mean, cov)` for `t = steps - 1`.

    Attributes:
        mean: Shape `(n,)`. If `steps` is 0, it is the mean of the model's `initial`.
        cov: Shape `(n, n)`.
        root: Shape `(n, n)`, with `root @ root.T = cov`. It is more accurate than `cov` and has no
            derivative.
        log_evidence: `log p(data[0], ..., data[t])`.
        steps: The number of steps that have been filtered.
        valid: False after a call with `throw=False` has failed.
        rounding: Internal float32 error terms with no derivative; None in float64.
    """

    mean: Float[Array, " state"]
    cov: Float[Array, "state state"]
    root: Float[Array, "state state"]
    log_evidence: Float[Array, ""]
    steps: Int[Array, ""]
    valid: Bool[Array, ""]
    rounding: RoundingState | None = None

    @property
    def std(self) -> Float[Array, " state"]:
        """`sqrt(diag(cov))`, of shape `(n,)`."""
        return compute_std(self.cov)


class Transition(NamedTuple):
    """The dynamics `x -> matrix x + drift + N(0, cov)`, with `root root^T = cov`."""

    matrix: Float[Array, "*time state state"]
    drift: Float[Array, "*time state"]
    cov: Float[Array, "*time state state"]
    root: Float[Array, "*time state state"]


class Measurements(NamedTuple):
    """Decorrelated data `values = rows x + N(0, diag(noise_variance))`.

    A missing datum is encoded as `0 = 0 x + N(0, 1)`.
    """

    rows: Float[Array, "*time sensor state"]
    values: Float[Array, "*time sensor"]
    noise_variance: Float[Array, "*time sensor"]


class KalmanSystem(NamedTuple):
    """The input of the recursions: step `t` applies `transitions[t]`, then `measurements[t]`.

    Only the arrays of `transitions` may lack the time axis.
    """

    start: KalmanState
    transitions: Transition
    measurements: Measurements

    @property
    def step_indices(self) -> Int[Array, " time"]:
        return jnp.arange(len(self.measurements.values))

    def partition_transitions(self) -> tuple[Transition, Transition]:
        """Return the arrays of `transitions` that have a time axis, and those that are constant."""
        has_time_axis = (x.ndim > rank for x, rank in zip(self.transitions, (2, 1, 2, 2), strict=True))
        return eqx.partition(self.transitions, Transition._make(has_time_axis))

    def get_step(self, t: Int[Array, ""]) -> tuple[Transition, Measurements]:
        """Return the transition and the measurements of step `t`."""
        time_varying, constant = self.partition_transitions()
        time_varying, measurements = jax.tree.map(
            lambda x: _get_time_slice(x, t), (time_varying, self.measurements)
        )
        is_first = self.start.steps + t == 0
        return _skip_first_transition(is_first, eqx.combine(time_varying, constant)), measurements


def compute_std(cov: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    """Return the square root of the diagonal of `cov`, with a zero derivative at zero."""
    return safe_sqrt(get_diagonal(cov))


def get_diagonal(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    """Return the diagonal of the last two axes as a strided slice, which is faster than a gather."""
    size = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], size * size)[..., :: size + 1]


def make_initial_state(model: StateSpace) -> tuple[KalmanState, Faults]:
    """Return the filter's state before the first datum, and the faults of `model.initial`."""
    initial, size = model.initial, model.transition.shape[-1]
    mean = jnp.broadcast_to(initial.mean, (size,))
    zero, steps = jnp.zeros((), mean.dtype), jnp.zeros((), jnp.int32)
    rounding = make_rounding_state(mean) if mean.dtype == jnp.float32 else None
    if initial.cov is None:
        assert initial.std is not None
        root = jnp.diag(jnp.broadcast_to(initial.std, (size,)))
        cov = root**2
    else:
        scales = jnp.array([1, *(REPLICA_SCALES if rounding else ())], mean.dtype)[:, None, None]
        roots = compute_process_root(scales**2 * jax.lax.stop_gradient(initial.cov))[0]
        root, cov = roots[0], _symmetrise_cov(initial.cov)
        rounding = rounding and rounding._replace(replica_roots=(roots - scales * root)[1:])
    state = KalmanState(mean, cov, jax.lax.stop_gradient(root), zero, steps, jnp.array(True), rounding)
    return state, initial.faults()


def make_rounding_state(mean: Float[Array, " state"]) -> RoundingState:
    """Return the `RoundingState` of a filter with no rounding error."""
    size, replica_count = len(mean), len(REPLICA_SCALES)
    shapes = (size,), (), (), (replica_count, size), (replica_count, size, size)
    return RoundingState(*(jnp.zeros(shape, mean.dtype) for shape in shapes))


def build_system(
    model: StateSpace,
    data: Float[Array, "time sensor"],
    start: KalmanState,
    process_factor: tuple[Array, Array] | None = None,
) -> tuple[KalmanSystem, Bool[Array, "time sensor"], Faults]:
    """Return the system for the `data` that follow `start`, the mask of measured data, and the faults.

    `process_factor` is the result of `compute_process_root` at these steps, if it is already known.
    """
    steps = start.steps + jnp.arange(len(data))
    transitions, transition_faults = _make_transitions(model, steps, process_factor)
    measurements, is_measured, measurement_faults = make_measurements(model, data, steps)
    length_faults = {
        Fault(
            Status.index_out_of_range,
            "The model's time axis ends before this step. Extend each time-varying array of the model "
            "to every step, including forecast steps.",
        ): (~model.has_steps(start.steps + len(data)))
    }
    return (
        KalmanSystem(start, transitions, measurements),
        is_measured,
        merge_faults(length_faults, transition_faults, measurement_faults),
    )


def compute_process_root(
    cov: Float[Array, "*time state state"],
) -> tuple[Float[Array, "*time state state"], Bool[Array, " *time"]]:
    """Apply `compute_psd_root` to one covariance matrix, or to one for each step."""
    root, valid = jnp.vectorize(compute_psd_root, signature="(n,n)->(n,n),()")(cov)
    # The eigendecomposition can leave rounding errors in the row of a variance that is exactly zero.
    rounding_error = jnp.where(get_diagonal(cov)[..., None] == 0, root, 0)
    return root - jax.lax.stop_gradient(rounding_error), valid


def _make_transitions(
    model: StateSpace, steps: Int[Array, " time"], process_factor: tuple[Array, Array] | None
) -> tuple[Transition, Faults]:
    matrix, cov = model.get_array("transition", steps), model.get_array("process_cov", steps)
    drift = jnp.zeros(cov.shape[-1], cov.dtype) if model.inputs is None else model.get_array("inputs", steps)
    if model.control is not None:
        drift = jnp.sum(model.get_array("control", steps) * drift[..., None, :], axis=-1)
    root, valid = process_factor or compute_process_root(jax.lax.stop_gradient(cov))
    return Transition(matrix, drift, _symmetrise_cov(cov), root), {
        Fault(
            Status.invalid_prior, "The transition holds NaN or infinity. Pass a finite transition."
        ): ~jnp.isfinite(matrix).all(),
        Fault(
            Status.invalid_prior, "The inputs or the control hold NaN or infinity. Pass finite arrays."
        ): ~jnp.isfinite(drift).all(),
        Fault(
            Status.invalid_prior, "process_cov must be finite, symmetric and positive semi-definite."
        ): ~valid.all(),
    }


def make_measurements(
    model: StateSpace, data: Float[Array, "time sensor"], steps: Int[Array, " time"]
) -> tuple[Measurements, Bool[Array, "time sensor"], Faults]:
    """Return the decorrelated `data` at `steps`, the mask of measured data, and the faults."""
    size, symmetry_tolerance = data.shape[1], 100 * data.shape[1] * jnp.finfo(data.dtype).eps

    def decorrelate_step(step_and_datum: tuple[Array, Array]) -> tuple[Measurements, Array, Array]:
        step, datum = step_and_datum
        response, cov = model.get_array("response", step), model.get_array("noise_cov", step)
        is_measured = ~jnp.isnan(datum) & (jnp.diagonal(cov) != jnp.inf)
        if model.offset is not None:
            datum = datum - model.get_array("offset", step)
        # Mask missing entries before the decorrelation, which would mix them into the others.
        augmented = jnp.where(is_measured[:, None], jnp.column_stack([response, datum]), 0)
        cov = jnp.where(is_measured & is_measured[:, None], cov, jnp.eye(size, dtype=cov.dtype))
        variance = jnp.diagonal(cov)
        decorrelated, noise_variance = decorrelate_rows(_symmetrise_cov(cov), augmented)
        is_symmetric = (
            jnp.abs(cov - cov.T) <= symmetry_tolerance * jnp.sqrt(variance) * jnp.sqrt(variance)[:, None]
        )
        is_definite = noise_variance > size * jnp.finfo(cov.dtype).eps * jnp.abs(variance)
        is_valid = jnp.stack([jnp.isfinite(augmented).all(), is_symmetric.all() & is_definite.all()])
        return Measurements(decorrelated[:, :-1], decorrelated[:, -1], noise_variance), is_measured, is_valid

    measurements, is_measured, is_valid = map_time_steps(decorrelate_step, (steps, data), size)
    faults = {
        Fault(
            Status.invalid_data,
            "The response or offset holds NaN or infinity, or the data infinity. "
            "Pass finite arrays, and mark missing data with NaN.",
        ): (~is_valid[:, 0].all()),
        Fault(
            Status.invalid_noise,
            "noise_cov must be symmetric and positive definite. Give each sensor a positive variance.",
        ): (~is_valid[:, 1].all()),
    }
    return measurements, is_measured, faults


def map_time_steps(function: Callable[[PyTree], PyTree], xs: PyTree, size: int) -> PyTree:
    """Map `function` over time: with `vmap`, or sequentially if `(size, size)` matrices are large."""
    return jax.vmap(function)(xs) if size <= MAX_UNROLLED_SIZE else jax.lax.map(function, xs)


def scan_time_steps(
    step: Callable[..., PyTree], carry: PyTree, system: KalmanSystem, *series: Array, reverse: bool = False
) -> PyTree:
    """Scan `carry, result = step(carry, transition, measurements, *series[t])` and stack the results.

    On a CPU, dispatching the operations of a small step costs more than their arithmetic. XLA compiles a call
    that is marked as small into one kernel, and also the whole loop if it contains little else.
    """
    time_varying, constant = system.partition_transitions()
    is_first = (system.start.steps + system.step_indices == 0).astype(system.start.mean.dtype)
    xs = is_first, time_varying, system.measurements, series
    first_slice = jax.tree.map(lambda x: x[0], xs)

    def run_step(carry: PyTree, x: PyTree) -> PyTree:
        is_first, time_varying, measurements, entries = x
        return step(
            carry,
            _skip_first_transition(is_first > 0, eqx.combine(time_varying, constant)),
            measurements,
            *entries,
        )

    if max(first_slice[2].rows.shape) > MAX_UNROLLED_SIZE:
        return jax.lax.scan(run_step, carry, xs, reverse=reverse)[1]
    run_hoisted, constants = hoist_constants(run_step, carry, first_slice)

    def make_branch(scan: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda constants, *args: scan(
            functools.partial(run_hoisted, constants), *args, reverse=reverse
        )[1]

    return run_on_platform(
        constants, carry, xs, cpu=make_branch(_scan_fused), default=make_branch(jax.lax.scan)
    )


def _scan_fused(
    run_step: Callable[..., PyTree], carry: PyTree, xs: PyTree, reverse: bool
) -> tuple[None, PyTree]:
    """Return the stacked results of `lax.scan`, with each step marked as one small call on flat arrays."""
    first_slice = jax.tree.map(lambda x: x[0], xs)
    initial_carry, result_shapes = carry, jax.eval_shape(run_step, carry, first_slice)[1]

    @jax.jit
    def run_flat_step(carry: Array, x: Array) -> tuple[Array, Array]:
        next_carry, result = run_step(unflatten(initial_carry, carry), unflatten(first_slice, x))
        return flatten(next_carry), flatten(result)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_fused_step(carry: Array, x: Array) -> tuple[Array, Array]:
        with set_xla_metadata(xla_cpu_small_call=True, inlineable=False):
            return run_flat_step(carry, x)

    rows = jax.lax.scan(run_fused_step, flatten(carry), jax.vmap(flatten)(xs), reverse=reverse)[1]
    return None, jax.vmap(lambda row: unflatten(result_shapes, row))(rows)


def _skip_first_transition(is_first: Array, transition: Transition) -> Transition:
    """Return the identity transition if `is_first`, since `initial` already describes the first state."""
    identity = (jnp.eye(len(transition.matrix), dtype=transition.matrix.dtype), 0, 0, 0)
    return Transition(*(jnp.where(is_first, a, b) for a, b in zip(identity, transition, strict=True)))


def _get_time_slice(x: Array, t: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(x, t, keepdims=False, allow_negative_indices=False)


def _symmetrise_cov(cov: Array) -> Array:
    return (cov + cov.mT) / 2
