"""Run an iterative estimator with checkpoints and a history of its error."""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxinv.core.arrays import PyTree, count_reals, is_traced
from jaxinv.inference.evidence.fit import Fit, FitState, finish_fit, fit, fit_start, run_fit
from jaxinv.inference.posterior import Posterior
from jaxinv.inference.sampling.chains import MIN_EFFECTIVE_SHARE
from jaxinv.inference.sampling.estimator import SamplingLoop, sample_posterior
from jaxinv.inference.variational.optimize_kl import Variational, finish_optimize_kl, optimize_kl
from jaxinv.inference.variational.start import match_start
from jaxinv.io import archive
from jaxinv.io.signature import compute_signature, match_signatures
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.priors.model import ModelLike, SignalModel
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.signal_space import SignalProblem
from jaxinv.solvers.settings import CG

CHECKPOINT_FORMAT = "jaxinv checkpoint"
# The prefix of the names of the signature's arrays in a checkpoint.
SIGNATURE_PREFIX = "signature"


class Run(eqx.Module):
    """The result of an estimator and its convergence history.

    Attributes:
        result: The value that the estimator returns.
        errors: `.info.error` after each step, of shape `(steps,)`. It is infinite until it can be
            estimated.
        tol: The estimator's tolerance.
    """

    result: Fit | Posterior
    errors: np.ndarray

    tol: float


class ResumableLoop(NamedTuple):
    """An estimator whose states are pytrees of arrays with the attributes `steps` and `error`."""

    initial_state: PyTree
    run: Callable[[PyTree, Callable[[PyTree], None]], Fit | Posterior]
    """Iterates from a state, calls a callback after each step, and returns the estimator's result."""
    tol: float


def run(
    estimator: Callable[..., Fit | Posterior],
    prior: ModelLike,
    likelihood: Likelihood,
    *,
    key: PRNGKeyArray,
    checkpoint: archive.PathLike | None = None,
    **options: Any,
) -> Run:
    """Compute `estimator(prior, likelihood, key=key, **options)`, with a history and optional checkpoints.

    Args:
        estimator: `fit`, `optimize_kl` or `sample_posterior`, whose steps here are its rounds.
        prior: A `Model`, or a dict of them.
        likelihood: The likelihood of the data.
        key: A JAX random key.
        checkpoint: A file that is replaced after each step; none by default. If it exists, the run
            resumes from it and reaches the same result. Only `max_steps` and `throw` may differ from the
            call that wrote it.
        **options: The estimator's other keyword arguments.

    Returns:
        A `Run`.

    Raises:
        TypeError: If `estimator` is another function, or the arguments are traced.
        ValueError: If `checkpoint` is damaged or was written by a different call.
        InferenceError: If the estimator raises it.
    """
    builders = {
        fit: _build_fit_loop,
        optimize_kl: _build_variational_loop,
        sample_posterior: _build_sampling_loop,
    }
    if estimator not in builders:
        raise TypeError(
            "`estimator` must be fit, optimize_kl or sample_posterior, not "
            f"{getattr(estimator, '__name__', estimator)}. Call any other estimator directly."
        )
    loop = builders[estimator](prior, likelihood, key, **options)
    if is_traced(loop.initial_state):
        raise TypeError(
            f"run got traced arguments. Under jax.jit or jax.vmap, call {estimator.__name__} directly."
        )
    state, errors, name = loop.initial_state, [], estimator.__name__
    call_digest, signature = None, []
    if checkpoint:
        family = (
            ProblemFamily(SignalProblem.build(prior, likelihood).problem, None)
            if isinstance(prior, SignalPrior)
            else ProblemFamily.build(prior, likelihood, is_variational=estimator is not fit)
        )
        call_digest = _compute_call_digest(name, family, key, options)
        # Unlike the digest, the signature depends on what host callbacks compute.
        signature = compute_signature(family.build_problem(jnp.full(family.parameter_count, 0.1)))
    if checkpoint and os.path.exists(checkpoint):
        state, errors = _read_checkpoint(checkpoint, call_digest, signature, state)

    def record_step(state: PyTree) -> None:
        errors.append(float(state.error))
        if checkpoint:
            leaves = {str(i): np.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(state))}
            leaves |= {f"{SIGNATURE_PREFIX}{i}": part for i, part in enumerate(signature)}
            archive.write_archive(checkpoint, CHECKPOINT_FORMAT, call_digest, leaves | {"errors": errors})

    return Run(loop.run(state, record_step), np.array(errors), loop.tol)


def _build_fit_loop(
    prior: ModelLike, likelihood: Likelihood, key: PRNGKeyArray, max_steps: int | None = None, **options: Any
) -> ResumableLoop:
    start = fit_start(prior, likelihood, key=key, **options)

    def run_from(state: PyTree, on_step: Callable[[PyTree], None]) -> Fit | Posterior:
        return finish_fit(
            prior, likelihood, run_fit(FitState(start.objective, state), max_steps, on_step), max_steps
        )

    return ResumableLoop(start.optimiser, run_from, start.objective.settings.tol.item())


def _build_variational_loop(
    prior: ModelLike, likelihood: Likelihood, key: PRNGKeyArray, position: PyTree = None, **options: Any
) -> ResumableLoop:
    prior, position = match_start(prior, likelihood, position)
    loop = Variational(prior, likelihood, **options)
    if not loop.n_samples:
        raise ValueError(f"optimize_kl needs n_samples of at least 2, got {loop.n_samples}.")

    def run_from(state: PyTree, on_step: Callable[[PyTree], None]) -> Fit | Posterior:
        return finish_optimize_kl(prior, likelihood, loop, loop.run(state, on_step))

    return ResumableLoop(loop.init(key, position), run_from, loop.settings.tol.item())


def _build_sampling_loop(
    prior: Any, likelihood: Likelihood, key: PRNGKeyArray, **options: Any
) -> ResumableLoop:
    loop, labels = SamplingLoop(prior, likelihood, **options), as_sensors(likelihood).get_signal_labels()
    tol = (MIN_EFFECTIVE_SHARE * loop.draw_count) ** -0.5
    return ResumableLoop(loop.start(key), lambda state, on_step: loop.run(state, labels, on_step), tol)


def _compute_call_digest(name: str, family: ProblemFamily, key: PRNGKeyArray, options: dict[str, Any]) -> str:
    """Return a hash of the jaxpr of the joint density, and of every array and option of the call."""
    theta, x = jnp.zeros(family.parameter_count), jnp.zeros(count_reals(family.domain))
    # The faults of a prior with no generative map evaluate its own functions.
    model = getattr(family.problem, "prior", None)
    find_faults = model.faults if isinstance(model, SignalModel) else dict
    jaxpr = jax.make_jaxpr(lambda: (family.compute_energy(theta, x), find_faults()))()
    options = {name: x for name, x in options.items() if name not in ("max_steps", "throw") and x is not None}
    if isinstance(options.get("method"), CG):  # a preconditioner changes no result beyond `tol`
        options["method"] = "cg"
    digest = hashlib.sha256(re.sub("0x[0-9a-f]+", "", f"{name} {sorted(options)} {jaxpr}").encode())
    for leaf in jax.tree.leaves((family, jaxpr.consts, jax.random.key_data(key), options)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _read_checkpoint(
    path: archive.PathLike, call_digest: str | None, signature: list[np.ndarray], initial_state: PyTree
) -> tuple[PyTree, list[float]]:
    saved_digest, arrays = archive.read_archive(path, CHECKPOINT_FORMAT)
    errors, (leaves, structure) = arrays.pop("errors"), jax.tree.flatten(initial_state)
    saved_signature = [arrays.pop(name) for name in list(arrays) if name.startswith(SIGNATURE_PREFIX)]
    shapes_match = [x.shape for x in arrays.values()] == [np.shape(x) for x in leaves]
    if not (saved_digest == call_digest and shapes_match and match_signatures(saved_signature, signature)):
        raise ValueError(
            f"{path} is the checkpoint of another model, data, key, options or release. "
            "Delete it to restart, or pass another path as `checkpoint`."
        )
    return structure.unflatten(map(jnp.asarray, arrays.values())), errors.tolist()
