"""Cross-validation: hold out part of the data, predict it from the rest, and score the predictions."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxinv.core.arrays import PyTree, count_reals, norm
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Axis, Labels, align_array, get_labels
from jaxinv.core.faults import Fault, Faults, raise_on_fault
from jaxinv.core.memory import check_memory
from jaxinv.core.status import Status
from jaxinv.diagnostics.sample_validation import validate_by_samples
from jaxinv.diagnostics.scores import score_gaussian_predictions
from jaxinv.diagnostics.subject import Subject, check_diagnostic, mark_invalid
from jaxinv.inference.posterior import Posterior
from jaxinv.likelihoods.base import (
    DataSampler,
    Likelihood,
    Sensors,
    get_sensor_arrays,
    replace_sensor_arrays,
)
from jaxinv.priors.model import ModelLike
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.solvers.data_decomposition import (
    decompose_data,
    simulate_innovations,
)
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Method, Settings
from jaxinv.tracing.batching import map_solves

# The least `n_draws`. A chosen limit, at which the relative error `1 / sqrt(2 n_draws)` of each `std` is 25%.
MIN_DRAW_COUNT = 8
OVERLAP = Fault(
    Status.failure, "The folds overlap. Hold out each datum at most once, or make a call for each fold."
)


def cross_validate(
    prior: ModelLike | Posterior,
    likelihood: Likelihood | None = None,
    *,
    key: PRNGKeyArray,
    folds: Any = 5,
    n_draws: int = 64,
    tol: float | None = None,
    method: Method = "auto",
    max_steps: int | None = None,
    throw: bool = True,
) -> Any:
    """Cross-validate a model.

    The error on fold `k` is `d_k - R_k E[s | d without fold k]`. A model that is not linear and Gaussian
    takes one run of `optimize_kl` for each fold, with `n_draws` samples. That learns any parameters again,
    except those of a posterior, which stay at their centre.

    Args:
        prior: A `Model`, a dict of them, or a posterior, which holds its own model and data.
        likelihood: Any likelihood, unless `prior` is a posterior.
        key: A JAX random key for the folds and for the simulations that estimate `std`.
        folds: The number of random folds, 5 by default, or disjoint boolean masks of shape
            `(folds, *data.shape)` that are true at held-out data. Several sensors take a tuple of masks.
        n_draws: The number of simulations for each fold; 64 by default. The relative error of each `std`
            is `1 / sqrt(2 n_draws)`.
        tol: In posterior standard deviations; by default that of `wiener_filter` or `optimize_kl`.
        method: The name of a solver, or a `CG`, as for `wiener_filter`; `"auto"` by default.
        max_steps: The limit on the steps of that estimator.
        throw: If false, a failure gives NaN instead of an error. True by default.

    Returns:
        A `Validation`, or a tuple of them if there are several sensors.

    Raises:
        ValueError: If `folds` is invalid, `n_draws` is below 8, or a likelihood of your own lacks `sample`,
            or a field `data` in which NaN is missing.
        InferenceError: If `throw` is true and a value is invalid, the folds overlap or a solve fails.
    """
    if n_draws < MIN_DRAW_COUNT:
        raise ValueError(f"n_draws must be at least {MIN_DRAW_COUNT}, not {n_draws}.")
    subject = Subject(prior, likelihood, tol=tol, method=method, max_steps=max_steps, throw=throw)
    for part in (sensor.likelihood for sensor in subject.sensors.parts):
        if not (hasattr(part, "data") and isinstance(part, DataSampler)):
            raise ValueError(
                "cross_validate needs each likelihood of your own to define sample(key, signal), and a field "
                "`data` in which NaN is missing. Pass it with the prior, not within a posterior."
            )
    fold_key, key = jax.random.split(key)
    check_memory(
        f"n_draws={n_draws}", n_draws * count_reals(get_sensor_arrays(subject.sensors)), "Reduce n_draws."
    )
    masks = _build_fold_masks(folds, subject.sensors, fold_key)
    has_overlap = jnp.stack([(mask.sum(0) > 1).any() for mask in masks]).any()
    masks = raise_on_fault(masks, {OVERLAP: has_overlap}, throw)
    results = subject.run_check(
        lambda problem, settings: _validate_folds(problem, settings, masks, key, n_draws),
        lambda: validate_by_samples(subject, masks, key, n_draws + n_draws % 2),
    )
    results = mark_invalid(results, has_overlap)
    return results if len(results) > 1 else results[0]


def _build_fold_masks(folds: Any, likelihood: Sensors, key: PRNGKeyArray) -> list[Bool[Array, "fold ..."]]:
    shapes = [data.shape for data in get_sensor_arrays(likelihood)]
    if isinstance(folds, int | np.integer):
        if folds < 2:
            raise ValueError(f"`folds` must be at least 2, got {folds}.")
        check_memory(f"folds={folds}", 2 * folds * sum(map(math.prod, shapes)), "Reduce folds.")
        pairs = zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        labels = (jax.random.permutation(k, math.prod(shape)).reshape(shape) % folds for k, shape in pairs)
        return [jax.nn.one_hot(label, int(folds), dtype=bool, axis=0) for label in labels]
    labels = itertools.cycle(sensor.likelihood.get_data_labels() for sensor in likelihood.parts)
    masks = list(map(_convert_mask, folds if len(shapes) > 1 else [folds], labels))
    mask_shapes = [mask.shape for mask in masks]
    if mask_shapes != [mask_shapes[0][:1] + shape for shape in shapes] or any(
        mask.dtype != bool for mask in masks
    ):
        raise ValueError(
            "`folds` must be an integer, or boolean masks of shape (folds, *shape) for data of "
            f"shapes {shapes}; got shapes {mask_shapes} and dtypes "
            f"{[mask.dtype.name for mask in masks]}."
        )
    return masks


def _convert_mask(mask: Any, data_labels: Labels | None) -> Bool[Array, "fold ..."]:
    labels = get_labels(mask, "folds")
    if labels is None:
        return jnp.asarray(mask)
    if data_labels is None:
        raise ValueError(
            "`folds` has labels, but the data have none. Pass unlabelled masks in the order of the data."
        )
    target = Labels("data", (Axis(labels.axes[0].name), *data_labels.axes))
    return jnp.asarray(align_array(np.asarray(mask), labels, target))


@jit(static_argnums=4)
def _validate_folds(
    problem: Problem,
    settings: Settings,
    masks: list[Bool[Array, "fold ..."]],
    key: PRNGKeyArray,
    draw_count: int,
) -> tuple[PyTree, Faults]:
    full_system = LinearSystem.from_problem(problem)

    def evaluate_fold(masks_and_key: tuple[list[Array], Array]) -> PyTree:
        held_out, key = masks_and_key
        training_data = [
            jnp.where(h, jnp.nan, d)
            for h, d in zip(held_out, get_sensor_arrays(problem.likelihood), strict=True)
        ]
        system = LinearSystem.from_problem(
            Problem(problem.prior, replace_sensor_arrays(problem.likelihood, training_data), None)
        )
        solver = invert_system(system, settings)

        def compute_errors(i: Int[Array, ""]) -> PyTree:
            """Return the prediction errors of the data if `i` is 0, and otherwise those of simulation `i`."""
            pairs = zip(
                full_system.terms,
                simulate_innovations(full_system, *full_system.draw_white_inputs(jax.random.fold_in(key, i))),
                strict=True,
            )
            data = [jnp.where(i == 0, term.innovation, simulated) for term, simulated in pairs]
            decomposition = decompose_data(solver, system.whiten_data(data), settings.tol)
            signal = full_system.synthesise(decomposition.latent)
            triples = zip(held_out, data, full_system.terms, strict=True)
            return [h * (y - term.respond(signal)) for h, y, term in triples], decomposition.faults

        errors_by_sensor, faults = map_solves(compute_errors, jnp.arange(1 + draw_count), system.latent.size)
        return [(e[0], norm(e[1:], axis=0) / math.sqrt(draw_count)) for e in errors_by_sensor], faults

    fold_results, solver_faults = jax.lax.map(evaluate_fold, (masks, jax.random.split(key, len(masks[0]))))
    results = tuple(
        score_gaussian_predictions(error.sum(0), std.sum(0), mask.any(0) & term.noise.measured, draw_count)
        for (error, std), mask, term in zip(fold_results, masks, full_system.terms, strict=True)
    )
    return check_diagnostic(results, problem, full_system, None, solver_faults)
