"""The filter and smoother in float32, which are accurate to 0.1 σ at each entry or report a fault.

There are three sources of error.

1. Rounding in the recursion of the mean grows with the mean and with the filter's memory. Iterative
   refinement removes it: the recursion is repeated, with the same gains, on deviations from the result.
2. Rounding in the gains grows with the conditioning of the covariances. Unless a bound shows that it is
   negligible, it is measured by replicas of the whole computation in other units.
3. The result must be rounded to float32. That error is known exactly.
"""

import functools
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from jaxinv.core.arrays import infer_shapes, make_zeros, select_tree
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.inference.kalman.derivatives import attach_derivative, override_derivatives
from jaxinv.inference.kalman.passes import (
    PassOptions,
    StateEstimates,
    estimate_states,
    run_filter,
    update_means,
)
from jaxinv.inference.kalman.residuals import centre_system, predict_data
from jaxinv.inference.kalman.rounding_bounds import bound_rounding_errors
from jaxinv.inference.kalman.system import (
    REPLICA_SCALES,
    KalmanState,
    RoundingState,
    build_system,
    compute_process_root,
    compute_std,
    make_rounding_state,
)
from jaxinv.linalg.compensated import Pair, add_exactly, make_pair
from jaxinv.priors.state_space import StateSpace

# The largest measured error that is accepted, in standard deviations. The rest of the documented 0.1 is a
# chosen margin for errors that are not measured.
MAX_MEASURED_ERROR = 0.09
# The largest error bound, in standard deviations, at which the replicas are skipped. Below it, the errors in
# random models were under 0.02.
MAX_UNVERIFIED_BOUND = 0.1
# The error bound, in standard deviations, at which refinement stops. It is chosen to be small beside the 0.01
# that `MAX_MEASURED_ERROR` leaves.
REFINEMENT_TOLERANCE = 0.003

# A smaller standard deviation counts as zero: its square is within 1e6 of float32's underflow at 1e-38.
MIN_NONZERO_STD = 1e-16
# The maximum number of passes for the result; a chosen limit on the cost.
MAX_REFINEMENTS = 4
REPLICA_COUNT = len(REPLICA_SCALES)
# The ratio of the assumed error to the replicas' spread; a chosen margin, since two replicas are few.
REPLICA_SAFETY_FACTOR = 2
# The multiple of a matrix's conversion error that each replica adds to it. The error is at most half a unit
# in the last place, so a factor above 1 is needed to change the rounded matrix.
REPLICA_CONVERSION_FACTORS = (2, -2)
# The ratio of innovation variance to noise variance above which a prediction counts as diffuse. Near 7e13,
# which is `eps**-2`, the rounding of the predicted standard deviation reaches the noise level.
DIFFUSE_VARIANCE_RATIO = 1e13
# The largest relative difference of `_PassResult.auxiliary_stds` among the replicas; a chosen margin.
MAX_RELATIVE_SPREAD = 0.01

_FLOAT64_REMEDY = 'Enable float64 with jax.config.update("jax_enable_x64", True)'
UNREPRESENTABLE_MEAN = Fault(
    Status.insufficient_precision,
    "In float32, rounding the mean moves it by 0.1 of its standard deviation or more, since it is over 1e6 "
    f"times as large. {_FLOAT64_REMEDY}, subtract an offset or a trend from the data and from the "
    "initial mean, or raise process_cov.",
)
ILL_CONDITIONED_COVARIANCE = Fault(
    Status.insufficient_precision,
    "In float32, rounding errors in the covariances can move the mean, the std or the samples by 0.1 "
    f"standard deviations. {_FLOAT64_REMEDY}, reduce the initial std, or raise process_cov or noise_cov.",
)


class _PassInputs(NamedTuple):
    model: StateSpace
    data: Pair
    start: KalmanState
    key_data: Array | None


class _PassResult(NamedTuple):
    """The result of one computation, whose means and samples are deviations from `path`."""

    path: Float[Array, "time state"]
    states: StateEstimates
    std: Float[Array, "time state"]
    auxiliary_stds: Float[Array, "time sensor+state"]
    """The innovations' standard deviations and the pivots of a diffuse prediction; otherwise zero."""
    faults: Faults
    refinement_error: Float[Array, ""]
    bound: Float[Array, ""]


class _ReplicaComparison(NamedTuple):
    """The differences between the result and the replicas that have run."""

    spreads: tuple[Float[Array, "time state"], Float[Array, "sample time state"] | None]
    """The largest absolute difference in the mean and in the samples."""
    covariances_differ: Bool[Array, ""]
    last_means: Float[Array, "replica state"]
    last_roots: Float[Array, "replica state state"]


class _LoopState(NamedTuple):
    replica: Int[Array, ""]
    """The index of the next pass: 0 for the result itself, and from 1 for its replicas."""
    pass_count: Int[Array, ""]
    result: _PassResult
    comparison: _ReplicaComparison


def estimate_refined_states(
    model: StateSpace, data: Pair, start: KalmanState, keys: Key[Array, " pair"] | None, options: PassOptions
) -> tuple[StateEstimates, Faults, Float[Array, "time state"]]:
    """Return the states, their faults, and the rounding error of their mean, which has no derivative."""
    # `override_derivatives` takes numeric arrays only.
    key_data = None if keys is None else jax.random.key_data(keys)
    key_impl = None if keys is None else jax.random.key_impl(keys)

    def get_keys(inputs: _PassInputs) -> Array | None:
        return None if inputs.key_data is None else jax.random.wrap_key_data(inputs.key_data, impl=key_impl)

    @jax.jit
    def compute_values(inputs: _PassInputs) -> tuple[StateEstimates, Faults, Array]:
        return _round_result(inputs.start, *_run_passes(inputs, get_keys(inputs), options))

    def attach_derivatives(inputs: _PassInputs) -> tuple[StateEstimates, Faults, Array]:
        model, data, start, _ = inputs
        values, faults, mean_error = compute_values(jax.lax.stop_gradient(inputs))
        system, is_measured, _ = build_system(model, data.high, start)
        system = centre_system(system, model, data, _get_start_error(start), values.mean)
        formulas = estimate_states(model, system, is_measured, get_keys(inputs), options)[0]
        state_fields = {
            name: attach_derivative(getattr(values.state, name), getattr(formulas.state, name))
            for name in ("mean", "cov", "log_evidence")
        }
        arrays = jax.tree.map(attach_derivative, values[:-1], formulas[:-1])
        return StateEstimates(*arrays, state=values.state._replace(**state_fields)), faults, mean_error

    return override_derivatives(compute_values, attach_derivatives)(_PassInputs(model, data, start, key_data))


def forecast_data(
    model: StateSpace, steps: Int[Array, " time"], mean: Pair, data_cov: Float[Array, "time sensor sensor"]
) -> tuple[Float[Array, "time sensor"], Faults]:
    """Return the data's mean at `steps` for states of this `mean`, and the fault for its rounding."""
    data_mean = add_exactly(*predict_data(model, steps, mean))
    return data_mean.high, {
        UNREPRESENTABLE_MEAN: _exceeds_tolerance(jnp.abs(data_mean.low), compute_std(data_cov))
    }


def _run_passes(
    inputs: _PassInputs, keys: Key[Array, " pair"] | None, options: PassOptions
) -> tuple[_PassResult, _ReplicaComparison]:
    """Refine the result, then run the replicas if its bound exceeds `MAX_UNVERIFIED_BOUND`.

    All passes share one loop, so that the recursions are compiled once.
    """
    start, step_count = inputs.start, len(inputs.data.high)
    rounding = _get_rounding(start)
    cov, roots = inputs.model.get_array("process_cov", start.steps + jnp.arange(step_count)), None
    # Outside the loop, XLA can hoist this factorisation from a scan of `kalman_step`.
    if cov.ndim == 2 or step_count == 1:
        roots = jax.vmap(lambda i: compute_process_root(_get_scale(i) ** 2 * cov))(
            jnp.arange(REPLICA_COUNT + 1)
        )
    run_pass = jax.jit(functools.partial(_run_pass, inputs, keys, roots, options))

    def run_next_pass(loop: _LoopState) -> _LoopState:
        replica, pass_count, previous_pass, comparison = loop
        # A replica takes the result's own path, so that the two differ only in their deviations.
        current_pass = run_pass(
            replica,
            jnp.where(replica > 0, previous_pass.path, previous_pass.path + previous_pass.states.mean),
            pass_count > 0,
        )
        result = select_tree(replica > 0, previous_pass, current_pass)
        needs_refinement = (replica == 0) & (current_pass.refinement_error > REFINEMENT_TOLERANCE)
        needs_refinement &= pass_count + 1 < MAX_REFINEMENTS
        next_replica = jnp.where(result.bound <= MAX_UNVERIFIED_BOUND, REPLICA_COUNT, replica) + 1
        comparison = _compare_replica(comparison, replica, current_pass, result)
        return _LoopState(jnp.where(needs_refinement, 0, next_replica), pass_count + 1, result, comparison)

    zero, path = jnp.zeros((), jnp.int32), jnp.zeros((step_count, len(start.mean)), jnp.float32)
    empty_pass = make_zeros(infer_shapes(run_pass, zero, path, zero > 0))
    last_differences = make_zeros((rounding.replica_means, rounding.replica_roots))
    initial_loop = _LoopState(
        zero,
        zero,
        empty_pass,
        _ReplicaComparison((empty_pass.states.mean, empty_pass.states.samples), zero > 0, *last_differences),
    )
    return jax.lax.while_loop(lambda loop: loop.replica <= REPLICA_COUNT, run_next_pass, initial_loop)[2:]


def _run_pass(
    inputs: _PassInputs,
    keys: Key[Array, " pair"] | None,
    process_roots: tuple[Array, Array] | None,
    options: PassOptions,
    replica: Int[Array, ""],
    path: Float[Array, "time state"],
    has_path: Bool[Array, ""],
) -> _PassResult:
    """Compute the states in the units of `replica`, as deviations from `path` or else from a plain filter."""
    model, data, start, _ = inputs
    rounding, scale = _get_rounding(start), _get_scale(replica)
    mean_difference, root_difference = (
        jnp.where(replica > 0, x[replica - 1], 0) for x in (rounding.replica_means, rounding.replica_roots)
    )
    model, start = _scale_covariances(model, scale), start._replace(root=scale * start.root + root_difference)
    process_factor = jax.tree.map(lambda x: x[replica], process_roots)
    system, is_measured, faults = build_system(
        _perturb_matrices(model, replica), data.high, start, process_factor
    )
    filtered = run_filter(system, options.method)
    path = jnp.where(has_path, path, filtered.mean)
    system = centre_system(system, model, data, _get_start_error(start) + mean_difference, path, scale)
    filtered = update_means(system, filtered, options.method)
    states, overflow = estimate_states(model, system, is_measured, keys, options, filtered)
    refinement_error, bound = bound_rounding_errors(model, system, filtered, states)

    # Beside a diffuse direction, rounding can erase a precise one, with the same effect in every replica.
    is_diffuse = jnp.any(
        filtered.variance > DIFFUSE_VARIANCE_RATIO * system.measurements.noise_variance, 1, keepdims=True
    )
    auxiliary = jnp.hstack(
        [
            jnp.where(is_measured, jnp.sqrt(filtered.variance), 0),
            jnp.where(is_diffuse, cast("Array", filtered.pivot), 0),
        ]
    )
    mean, samples, last_mean, std, auxiliary = jax.tree.map(
        lambda x: x / scale,
        (states.mean, states.samples, states.state.mean, compute_std(states.cov), auxiliary),
    )
    states = states._replace(mean=mean, samples=samples, state=states.state._replace(mean=last_mean))
    faults = merge_faults(faults, overflow)
    return _PassResult(path, states, std, auxiliary, faults, refinement_error, rounding.bound + bound)


def _compare_replica(
    comparison: _ReplicaComparison, replica: Array, current_pass: _PassResult, result: _PassResult
) -> _ReplicaComparison:
    """Add the differences of `current_pass` from `result`, which are zero for the result itself."""
    spreads = jax.tree.map(
        lambda spread, a, b: jnp.maximum(spread, jnp.abs(a - b)),
        comparison.spreads,
        (current_pass.states.mean, current_pass.states.samples),
        (result.states.mean, result.states.samples),
    )
    # Means can agree where the covariances have lost all their digits, so those are compared too.
    covariances_differ = _exceeds_tolerance(
        REPLICA_SAFETY_FACTOR * jnp.abs(current_pass.std - result.std), result.std
    ) | jnp.any(
        jnp.abs(current_pass.auxiliary_stds - result.auxiliary_stds)
        > MAX_RELATIVE_SPREAD * result.auxiliary_stds
    )
    last, replica_last = result.states.state, current_pass.states.state
    is_selected = (jnp.arange(REPLICA_COUNT) == replica - 1)[:, None]
    return _ReplicaComparison(
        spreads,
        comparison.covariances_differ | covariances_differ,
        jnp.where(is_selected, replica_last.mean - last.mean, comparison.last_means),
        jnp.where(
            is_selected[..., None], replica_last.root - _get_scale(replica) * last.root, comparison.last_roots
        ),
    )


def _round_result(
    start: KalmanState, result: _PassResult, comparison: _ReplicaComparison
) -> tuple[StateEstimates, Faults, Array]:
    """Add the deviations to their path, and check the total error of each entry."""
    path, states, faults = result.path, result.states, result.faults
    mean, last_mean = add_exactly(path, states.mean), add_exactly(path[-1], states.state.mean)
    samples = None if states.samples is None else add_exactly(path, states.samples)
    for estimate, spread in zip((mean, samples), comparison.spreads, strict=True):
        if estimate is not None and spread is not None:
            error = jnp.abs(estimate.low)
            is_inaccurate = _exceeds_tolerance(error + REPLICA_SAFETY_FACTOR * spread, result.std)
            causes = {
                UNREPRESENTABLE_MEAN: _exceeds_tolerance(error, result.std),
                ILL_CONDITIONED_COVARIANCE: is_inaccurate | comparison.covariances_differ,
            }
            faults = merge_faults(faults, causes)
    total = make_pair(start.log_evidence, _get_rounding(start).log_evidence).add(states.log_predictive.sum())
    total = add_exactly(*total)
    rounding = RoundingState(
        last_mean.low, total.low, result.bound, comparison.last_means, comparison.last_roots
    )
    state = states.state._replace(mean=last_mean.high, log_evidence=total.high, rounding=rounding)
    states = states._replace(mean=mean.high, samples=None if samples is None else samples.high, state=state)
    return states, faults, mean.low


def _exceeds_tolerance(error: Array, std: Array) -> Bool[Array, ""]:
    """Return whether any `error` is too large for its `std`. Entries with zero variance are exempt."""
    return jnp.any((std > MIN_NONZERO_STD) & ~(error <= MAX_MEASURED_ERROR * std))


def _get_rounding(state: KalmanState) -> RoundingState:
    return state.rounding or make_rounding_state(state.mean)


def _get_scale(replica: Array) -> Array:
    return jnp.array([1, *REPLICA_SCALES], jnp.float32)[replica]


def _get_start_error(start: KalmanState) -> Array:
    return make_pair(start.mean, _get_rounding(start).mean).low


def _perturb_matrices(model: StateSpace, replica: Array) -> StateSpace:
    """Round the transition and the response differently, if they were rounded in their conversion."""
    factor = jnp.array([0, *REPLICA_CONVERSION_FACTORS], jnp.float32)[replica]
    pairs = (make_pair(getattr(model, x), model.conversion_errors.get(x)) for x in ("transition", "response"))
    matrices = tuple(high + factor * low for high, low in pairs)
    return eqx.tree_at(lambda m: (m.transition, m.response), model, matrices)


def _scale_covariances(model: StateSpace, scale: Array) -> StateSpace:
    """Return `model` with every standard deviation multiplied by `scale`."""
    model = eqx.tree_at(lambda m: (m.process_cov, m.noise_cov), model, replace_fn=lambda x: scale**2 * x)
    if model.initial.cov is None:
        return eqx.tree_at(lambda m: m.initial.std, model, replace_fn=lambda x: scale * x)
    return eqx.tree_at(lambda m: m.initial.cov, model, replace_fn=lambda x: scale**2 * x)
