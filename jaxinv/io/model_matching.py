"""Check that a model supplied to `load` equals the saved one, and attach it to the result."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxinv.fields.regrid import copy_grids
from jaxinv.inference.evidence.fit import Fit
from jaxinv.inference.posterior import Posterior
from jaxinv.inference.variational.sample_posterior import SamplePosterior
from jaxinv.io import archive, saved_results
from jaxinv.io.encoding import Node, encode_value
from jaxinv.io.signature import match_arrays, match_signatures
from jaxinv.likelihoods.base import Sensors
from jaxinv.priors.model import ModelLike
from jaxinv.problem.family import build_variational_problem
from jaxinv.problem.hyperparameters import find_hyperparameters, substitute_hyperparameters, upgrade_names
from jaxinv.problem.noise_fields import find_field_parameters, find_noise_fields

# The tolerance for saved parameters, in eps. A chosen margin for the rounding of conversions such as adding a
# grid's origin.
PARAMETER_TOLERANCE = 4


def restore_model(
    path: archive.PathLike, result: Posterior | Fit, prior: ModelLike, sensors: Sensors
) -> Posterior | Fit:
    """Return `result` with `prior` and `sensors` in place of its saved model, which they must equal."""
    is_fit, saved_centres = isinstance(result, Fit), getattr(result, "parameter_centres", {})
    signature = result.stored.signature if result.stored else ()
    saved_prior, saved_likelihood = saved_results.get_model(result)
    prior = copy_grids(prior, saved_prior)
    parameters = upgrade_names(prior, sensors, result.parameters)
    is_variational = isinstance(result, SamplePosterior)
    supplied = find_hyperparameters(prior, sensors) | (
        {} if is_fit else find_field_parameters(find_noise_fields(sensors))
    )
    if set(supplied) != set(parameters):
        raise ValueError(
            f"{path} has the learnt parameters {list(parameters)}, but `prior` and `likelihood` "
            f"have {list(supplied)}. Pass the original model."
        )
    if isinstance(result, Fit):
        prior, likelihood = substitute_hyperparameters(prior, sensors, parameters)
        restored = dataclasses.replace(result, prior=prior, likelihood=likelihood, parameters=parameters)
    else:
        # Files of release 0.1 have only the samples of each parameter.
        centres = saved_centres or {name: jnp.median(x, axis=0) for name, x in parameters.items()}
        model = (
            (prior, sensors, centres)
            if is_variational
            else (*substitute_hyperparameters(prior, sensors, centres), {})
        )
        problem = build_variational_problem(*model, result.latent)
        problem = dataclasses.replace(
            problem, position=result.problem.position, readout=result.problem.readout
        )
        restored = dataclasses.replace(result, problem=problem, parameters=parameters)
    if result.info.converged.ndim or not (is_fit or saved_centres or not parameters):
        return restored  # the file does not have the arrays to compare with
    arrays: dict[str, np.ndarray] = {}
    nodes = (
        encode_value(x, arrays, True)
        for x in ((saved_prior, saved_likelihood), saved_results.get_model(restored))
    )
    if not _match_nodes(*nodes, arrays=arrays) or (
        signature and not match_signatures(signature, saved_results.compute_model_signature(restored))
    ):
        raise ValueError(
            f"{path} was computed from another prior or likelihood than the one given to load. "
            "Pass the original model, or omit prior= and likelihood= to read the saved values alone."
        )
    return restored


def _match_nodes(first: Node, second: Node, *, arrays: dict[str, np.ndarray]) -> bool:
    """Return whether two nodes are equal. A `"missing"` node in `first` matches any node."""
    if isinstance(first, list) and isinstance(second, list):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_match_nodes(*pair, arrays=arrays) for pair in pairs)
    if isinstance(first, dict) and first.get("type") == "missing":
        return True
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first == second
    if "array" in first and "array" in second:
        return match_arrays(arrays[first["array"]], arrays[second["array"]], tolerance=PARAMETER_TOLERANCE)
    if first.get("type") != second.get("type") or first["args"].keys() != second["args"].keys():
        return False
    return all(_match_nodes(x, second["args"][name], arrays=arrays) for name, x in first["args"].items())
