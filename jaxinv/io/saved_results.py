"""The serialized form of results, which includes every value that would need the model to compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinv.core.compilation import match_precision
from jaxinv.core.info import Info, encode_route
from jaxinv.core.status import Status, decode_status, get_status_code
from jaxinv.inference.evidence.fit import Fit
from jaxinv.inference.mode.estimator import ModeEstimate
from jaxinv.inference.posterior import EmpiricalPosterior, GaussianPosterior, Posterior, StoredValues
from jaxinv.inference.variational.sample_posterior import SamplePosterior
from jaxinv.io.missing import Missing, adapt_likelihood, adapt_prior, adapt_problem
from jaxinv.io.signature import compute_signature
from jaxinv.likelihoods.base import Sensors, as_sensors
from jaxinv.priors.model import ModelLike
from jaxinv.problem.problem import Problem
from jaxinv.solvers.settings import Settings


def get_model(result: Posterior | Fit) -> tuple[ModelLike, Sensors]:
    """Return the prior and the likelihood of `result`."""
    model = result if isinstance(result, Fit) else result.problem
    return model.prior, as_sensors(model.likelihood)


def compute_model_signature(result: Posterior | Fit) -> list[np.ndarray]:
    """Return the values by which `load` recognises the user's functions in the model of `result`."""
    with match_precision(result.info.error):
        return compute_signature(
            Problem.build(*get_model(result)) if isinstance(result, Fit) else result.problem
        )


def describe_posterior(posterior: Posterior) -> dict[str, Any]:
    """Return the arguments of `build_posterior` that reproduce `posterior`."""
    info, settings = posterior.info, posterior.settings
    prior, likelihood = posterior.problem.prior, posterior.problem.likelihood
    if info.converged.ndim:
        prior = likelihood = Missing("a batch of models")
    readout = None if info.converged.ndim else posterior.problem.readout
    return {
        "readout": readout,
        **{
            name: getattr(posterior, name)
            for name in ("mean", "std", "samples", "latent", "seed", "parameters")
        },
        "variational": isinstance(posterior, SamplePosterior),
        "empirical": isinstance(posterior, EmpiricalPosterior),
        "centres": posterior.parameter_centres,
        "info": _describe_info(info, "std_error", "route", "effective_sample_size", "r_hat"),
        "options": {
            "tol": np.min(settings.tol).item(),
            "max_steps": np.max(settings.max_steps).item(),
            "method": settings.method,
            "throw": settings.throw,
        },
        "prior": prior,
        "likelihood": likelihood,
        "position": posterior.problem.position,
    }


def build_posterior(
    prior: Any,
    likelihood: Any,
    info: dict[str, Any],
    options: dict[str, Any],
    variational: bool,
    empirical: bool = False,
    readout: Any = None,
    **arrays: Any,
) -> Posterior:
    """Build a posterior from its saved values. Further solves need a model without `Missing` code."""
    arrays = jax.tree.map(jnp.asarray, arrays)
    stored = StoredValues(
        arrays.pop("std"), jnp.asarray(info["std_error"]), signature=arrays.pop("signature", ())
    )
    problem = adapt_problem(prior, likelihood, arrays.pop("position"), readout)
    arrays["parameter_centres"] = arrays.pop("centres", {})
    constructor = SamplePosterior if variational else EmpiricalPosterior if empirical else GaussianPosterior
    return constructor(
        convergence=_build_info(info), problem=problem, settings=Settings(**options), stored=stored, **arrays
    )


def describe_fit(fit: Fit) -> dict[str, Any]:
    """Return the arguments of `build_fit` that reproduce `fit`."""
    arguments = {
        name: getattr(fit, name) for name in ("prior", "likelihood", "parameters", "std", "log_evidence")
    }
    if fit.info.converged.ndim:
        arguments |= dict.fromkeys(("prior", "likelihood"), Missing("a batch of models"))
    return arguments | {"info": _describe_info(fit.info, "solver_steps")}


def build_fit(prior: Any, likelihood: Any, info: dict[str, Any], **arrays: Any) -> Fit:
    """Build a fit from its saved values."""
    with match_precision(info["error"]):
        arrays = jax.tree.map(jnp.asarray, arrays)
        stored = StoredValues(arrays["std"], None, arrays["log_evidence"], arrays.get("signature", ()))
        return Fit(
            adapt_prior(prior),
            adapt_likelihood(likelihood),
            arrays["parameters"],
            _build_info(info),
            None,
            stored,
        )


def _describe_info(info: Info, *optional_names: str) -> dict[str, Any]:
    names = "converged", "steps", "error", *optional_names
    return {name: getattr(info, name) for name in names} | {"status": jax.tree.leaves(info.status)[0]}


def describe_mode(estimate: ModeEstimate) -> dict[str, Any]:
    """Return the arguments of `build_mode` that reproduce `estimate`."""
    return {"mode": estimate.mode, "info": _describe_info(estimate.info, "route")}


def build_mode(mode: Any, info: dict[str, Any]) -> ModeEstimate:
    """Build the result of `estimate_map` from its saved values."""
    return ModeEstimate(mode, _build_info(info))


def _build_info(values: dict[str, Any]) -> Info:
    # Files of release 0.1 have no status.
    default_codes = np.where(
        values["converged"], get_status_code(Status.success), get_status_code(Status.failure)
    )
    return Info(
        decode_status(jnp.asarray(values.get("status", default_codes))),
        *(jnp.asarray(values[name]) for name in ("converged", "steps", "error")),
        route_code=encode_route(values["route"]) if values.get("route") else None,
        **{
            name: jax.tree.map(jnp.asarray, values.get(name))
            for name in ("solver_steps", "effective_sample_size", "r_hat")
        },
    )
