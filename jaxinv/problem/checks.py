"""Checks of a problem's values, of its linearity, and of the number of samples."""

import operator

import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree
from jaxinv.core.faults import Fault, Faults, has_fault, merge_faults
from jaxinv.core.memory import check_memory
from jaxinv.core.status import Status
from jaxinv.priors.model import infer_signal_shapes
from jaxinv.problem.embedding_check import compute_prior_faults
from jaxinv.problem.jitter_check import find_jitter_faults
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.problem import Problem
from jaxinv.tracing.linearity import Linearity, classify_linearity
from jaxinv.tracing.nonlinearity import detect_nonlinearity

NONLINEAR = Fault(
    Status.nonlinear_model,
    "The model is not linear in its latents, and the Wiener filter is exact only for linear models. "
    "Use optimize_kl, or pass position= to linearise at a latent point. "
    "If the model is linear, check its custom_jvp rules.",
)
NOT_FINITE = Fault(
    Status.not_finite,
    "The response or the prior gives NaN or infinity for measured data. "
    "Make it finite, or mark those data as not measured with NaN.",
    is_deferrable=True,
)


def check_sample_count(n_samples: int, key: Array | None) -> None:
    """Raise `ValueError` unless `n_samples` is even, since samples are antithetic pairs, and has a `key`."""
    if operator.index(n_samples) < 0 or n_samples % 2:
        raise ValueError(
            f"Samples come in mirrored pairs, so n_samples must be even and not negative, not {n_samples}."
        )
    if n_samples and not hasattr(key, "dtype"):
        raise ValueError(f"Samples need a random key, not {key!r}. Pass key=jax.random.key(0).")


def check_sample_memory(n_samples: int, size: int) -> None:
    """Refuse more samples of `size` numbers each than the devices can hold."""
    check_memory(f"n_samples={n_samples}", n_samples * size, "Draw fewer, or draw them in several calls.")


def check_solution(
    problem: Problem,
    system: LinearSystem,
    solution: Array | None,
    failures: Faults,
    *,
    always_diagnose: bool = False,
    is_screening: bool = False,
) -> Faults:
    """Return the faults of the inputs, then of the model's linearity, then the solver's `failures`.

    That is the order of cause and effect, and the first fault that applies is the one reported. Costly checks
    of the inputs run only after a failure, unless `always_diagnose`. If `is_screening` they are not
    compiled, and any failure counts as each of them: the caller then repeats the check to find the cause.
    """
    causes = find_input_faults(problem, system, has_fault(failures) | always_diagnose, is_screening)
    return merge_faults(
        causes, find_linearity_faults(problem, system, solution), find_jitter_faults(system), failures
    )


def find_input_faults(
    problem: Problem,
    system: LinearSystem,
    has_failed: Array,
    is_screening: bool = False,
    excluded: Fault | None = None,
) -> Faults:
    """Return the faults of the parameters and the data. Deferrable ones are tested only if `has_failed`."""

    # A solve need not notice: the adjoint of a gather drops the NaN that it filled in.
    is_finite = jnp.stack([jnp.isfinite(term.innovation).all() for term in system.terms]).all()

    def find_all() -> Faults:
        signal = system.outer(system.point)
        return merge_faults(
            {
                fault: x
                for fault, x in compute_prior_faults(problem.prior, system).items()
                if fault != excluded
            },
            problem.likelihood.faults(signal),
            {NOT_FINITE: ~is_finite},
        )

    faults = find_all()
    deferred = [fault for fault in faults if fault.is_deferrable]
    if is_screening:
        return merge_faults(faults | dict.fromkeys(deferred, has_failed | ~is_finite))
    flags = jax.lax.cond(
        has_failed | ~is_finite, lambda: list(map(find_all().get, deferred)), lambda: [False] * len(deferred)
    )
    return merge_faults(faults | dict(zip(deferred, flags, strict=True)))


def find_linearity_faults(problem: Problem, system: LinearSystem, solution: Array | None = None) -> Faults:
    """Return whether a problem with no position is nonlinear, at random points or at `solution`."""
    if problem.position is not None:
        return {}
    if not problem.likelihood.is_gaussian:
        raise ValueError(
            "This likelihood is not Gaussian. Use optimize_kl, or pass position= to linearise it."
        )

    # A folded beam is exact, so it differs from the beam's own quadrature.
    if getattr(system.source, "is_folded", False) and (
        classify_linearity(lambda s: problem.likelihood.predict(system.outer(s)), system.point)
        <= Linearity.AFFINE
    ):
        return {}

    def evaluate(x: Array) -> PyTree:
        signal = system.compute_signal(x)
        predictions = zip(system.terms, problem.likelihood.predict(signal), strict=True)
        return signal, [jnp.where(term.noise.measured, y, 0) for term, y in predictions]

    to_signal = system.linearise_signal()

    def evaluate_linear(x: Array) -> PyTree:
        return to_signal(x), [term.respond(system.synthesise(x)) for term in system.terms]

    weights = [None] * len(jax.tree.leaves(infer_signal_shapes(problem.prior)))
    weights += [term.noise.inverse_std for term in system.terms]
    return {NONLINEAR: detect_nonlinearity(evaluate, evaluate_linear, weights, system.latent, solution)}
