"""The causes for which an estimator can fail."""

import equinox as eqx
import jax


class Status(eqx.Enumeration):
    """How an estimator ended: `result.info.status`. Compare with `==`; `Status[status]` is the message.

    A member is a pytree with one integer array, so it passes through `jit` and `vmap`. The error that is
    raised with `throw=True` also names the argument and its value.
    """

    # Files hold a member's index, so a new member goes at the end and none is removed.
    success = "The inputs are valid and the estimator converged."
    failure = "The estimator failed and the cause was not recorded. Call it with throw=True to see the cause."
    max_steps_reached = "The iteration did not converge within max_steps. Raise max_steps or tol."
    insufficient_precision = (
        "Rounding errors exceed the allowed error. Enable float64, raise tol, or raise the noise level."
    )
    not_finite = "The model or the solution is NaN or infinite. Make the model finite, or enable float64."
    nonlinear_model = "The model is not linear. Use optimize_kl, or pass position= to linearise it."
    invalid_data = "The data are infinite or outside the likelihood's support. Mark missing data with NaN."
    invalid_noise = "The noise level is not positive, or the noise covariance is not positive definite."
    invalid_prior = "A parameter of the prior is NaN, infinite or outside its range."
    invalid_response = "A parameter of the response is NaN, infinite or outside the grid."
    index_out_of_range = "A function indexes an array out of range. Correct the index, or state mode=."
    wrong_adjoint = "A custom backward rule is not the adjoint of its function. Correct the rule."
    insufficient_padding = "The grid's padding is too small for the kernel. Raise Grid(..., padding=)."
    rank_deficient = "The data do not determine every unknown. Give a prior, or remove redundant unknowns."
    no_optimum = "The search found no optimum. Start from another point, or raise max_steps."


def get_status_code(status: Status) -> int:
    """Return the integer that represents a concrete, unbatched `status`."""
    return int(jax.tree.leaves(status)[0])


def decode_status(code: jax.Array) -> Status:
    """Return the status whose integer is `code`, which may be traced or batched."""
    return jax.tree.map(lambda _: code.astype("int32"), Status.success)
