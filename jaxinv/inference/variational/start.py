"""Move a starting position between the embeddings of a prior's fields."""

import jax

from jaxinv.core.arrays import PyTree, compute_scale
from jaxinv.fields.regrid import find_fields, get_latent, match_position, replace_latent, share_embeddings
from jaxinv.inference.wiener import wiener_filter
from jaxinv.likelihoods.base import Likelihood, Sensors, as_sensors
from jaxinv.likelihoods.gaussian import Gaussian
from jaxinv.priors.model import ModelLike
from jaxinv.problem.hyperparameters import find_hyperparameters, substitute_hyperparameters
from jaxinv.problem.noise_fields import SIGNAL, find_noise_fields

TRANSFER_ERROR = 0.01  # of a field's range, when its latents move to a larger embedding


def match_start(prior: ModelLike, likelihood: Likelihood, position: PyTree) -> tuple[ModelLike, PyTree]:
    """Return `prior` and `position` on the same embeddings, as `Variational` needs them."""
    if position is not None and find_noise_fields(as_sensors(likelihood)):
        joint, position = match_start({SIGNAL: prior}, Sensors(()), position)  # pyright: ignore
        return joint[SIGNAL], position  # pyright: ignore
    matched = match_position(prior, position)
    shared = share_embeddings(matched)
    if position is None or jax.tree.structure(shared) == jax.tree.structure(matched):
        return matched, position
    sensors = as_sensors(likelihood)
    medians = {name: model.compute_centre() for name, model in find_hyperparameters(prior, sensors).items()}
    old_prior, new_prior = (substitute_hyperparameters(x, sensors, medians)[0] for x in (matched, shared))
    return shared, transfer_latents(old_prior, new_prior, position)


def transfer_latents(old_prior: ModelLike, new_prior: ModelLike, position: PyTree) -> PyTree:
    """Return latents for which `new_prior` gives about `old_prior(position)`, and so the same mode."""
    old_fields = find_fields(old_prior)
    for path, field in find_fields(new_prior).items():
        if field.grid != old_fields[path].grid:
            signal = old_fields[path](get_latent(position, path))
            likelihood = Gaussian(
                signal, std=TRANSFER_ERROR * compute_scale(signal - old_fields[path].compute_centre())
            )
            latent = wiener_filter(field, likelihood, tol=1, throw=False).latent
            position = replace_latent(position, path, latent)
    return position
