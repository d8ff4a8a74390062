"""The forward pass, backward pass and sample paths of a `KalmanSystem`, sequential or parallel."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Key

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Fault, Faults
from jaxinv.core.status import Status
from jaxinv.inference.kalman import parallel as kalman_parallel
from jaxinv.inference.kalman import sequential as kalman_sequential
from jaxinv.inference.kalman.derivatives import (
    override_derivatives,
    run_covariance_filter,
    run_information_smoother,
)
from jaxinv.inference.kalman.sequential import FilterResult
from jaxinv.inference.kalman.system import KalmanState, KalmanSystem, compute_process_root, compute_std
from jaxinv.priors.state_space import StateSpace

type Method = Literal["auto", "sequential", "parallel"]

BACKENDS = {"auto": kalman_sequential, "sequential": kalman_sequential, "parallel": kalman_parallel}
OVERFLOW = Fault(
    Status.not_finite, "The Kalman recursion overflowed. Check for an unstable transition, or enable float64."
)


class PassOptions(NamedTuple):
    """The static arguments of a call."""

    method: Method = "sequential"
    smooth: bool = False
    sample_count: int = 0


class StateEstimates(NamedTuple):
    """The arrays of a `Trajectory`."""

    mean: Float[Array, "time state"]
    cov: Float[Array, "time state state"]
    samples: Float[Array, "sample time state"] | None
    log_predictive: Float[Array, " time"]
    state: KalmanState


def estimate_states(
    model: StateSpace,
    system: KalmanSystem,
    is_measured: Bool[Array, "time sensor"],
    keys: Key[Array, " pair"] | None,
    options: PassOptions,
    filtered: FilterResult | None = None,
) -> tuple[StateEstimates, Faults]:
    """Return the filtered or smoothed states, and the overflow fault.

    Args:
        model: The source of `system`, for the initial distribution of the samples.
        system: The transitions and measurements.
        is_measured: The mask of measured data.
        keys: One key for each antithetic pair of samples, or None for no samples.
        options: The method, and whether to smooth.
        filtered: The result of the forward pass on `system`, if it is already known.
    """
    filtered = run_filter(system, options.method) if filtered is None else filtered
    mean, cov, root, innovation, variance, *_ = filtered
    terms = jnp.log(variance) + (innovation / jnp.sqrt(variance)) ** 2 + math.log(2 * math.pi)
    log_predictive = jnp.sum(jnp.where(is_measured, -terms / 2, 0), axis=1)
    start, outputs, samples = system.start, [mean, compute_std(cov), variance], None
    log_evidence = start.log_evidence + log_predictive.sum()
    state = KalmanState(mean[-1], cov[-1], root[-1], log_evidence, start.steps + len(mean), start.valid)
    if options.smooth:
        mean, cov = _run_smoother(system, filtered, options.method)
        outputs += [mean, compute_std(cov)]
    if keys is not None:
        deviations = jax.lax.map(functools.partial(_draw_deviation, model, system, options.method), keys)
        samples = mean + jnp.concatenate([deviations, -deviations])
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in outputs]).all()
    return StateEstimates(mean, cov, samples, log_predictive, state), {OVERFLOW: ~is_finite}


def run_filter(system: KalmanSystem, method: Method) -> FilterResult:
    """Run the forward pass, with the derivatives of the covariance form."""
    return override_derivatives(_batch_sequentially(BACKENDS[method].run_filter), run_covariance_filter)(
        system
    )


def update_means(system: KalmanSystem, filtered: FilterResult, method: Method) -> FilterResult:
    """Rerun the forward pass for a `system` that differs from that of `filtered` only in its means."""
    run_pass = _batch_sequentially(BACKENDS[method].update_means)
    mean, innovation = run_pass(system, filtered.gain, filtered.variance)
    return filtered._replace(mean=mean, innovation=innovation)


def _run_smoother(
    system: KalmanSystem, filtered: FilterResult, method: Method
) -> tuple[Float[Array, "time state"], Float[Array, "time state state"]]:
    run_pass = _batch_sequentially(BACKENDS[method].run_smoother)
    return override_derivatives(run_pass, functools.partial(run_information_smoother, run_pass))(
        system, filtered
    )


def _batch_sequentially(run_pass: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Make `vmap` of `run_pass` a loop on a CPU, where `scan_time_steps` fuses only a single series."""
    run_pass = jax.jit(run_pass)
    return lambda *args: jax.lax.platform_dependent(*args, cpu=sequential_vmap(run_pass), default=run_pass)


def _draw_deviation(
    model: StateSpace, system: KalmanSystem, method: Method, key: Key[Array, ""]
) -> Float[Array, "time state"]:
    """Return a posterior path minus the mean, by smoothing a system whose known terms are random noise."""
    start, transitions, measurements = system
    keys, dtype = jax.random.split(key, 3), start.mean.dtype
    zero_mean_initial = eqx.tree_at(
        lambda normal: normal.mean, model.initial, jnp.zeros_like(model.initial.mean)
    )
    initial_deviation = zero_mean_initial(
        jax.random.normal(keys[0], model.initial.domain.shape, dtype)
    ).reshape(start.mean.shape)
    # Entries of zero variance must be exactly zero, as in `compute_process_root`.
    initial_deviation -= jax.lax.stop_gradient(jnp.where(jnp.diagonal(start.cov) == 0, initial_deviation, 0))
    process_noise = jax.random.normal(keys[1], (len(measurements.values), 1, len(initial_deviation)), dtype)
    measurement_noise = jnp.sqrt(measurements.noise_variance) * jax.random.normal(
        keys[2], measurements.values.shape, dtype
    )
    drift = jnp.sum(compute_process_root(transitions.cov)[0] * process_noise, axis=-1)
    system = KalmanSystem(
        start._replace(mean=initial_deviation),
        transitions._replace(drift=drift),
        measurements._replace(values=measurement_noise),
    )
    return _run_smoother(system, run_filter(system, method), method)[0]
