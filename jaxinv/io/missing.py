"""The placeholder for user code that a file cannot hold, and the adaptors that hold it after `load`."""

from typing import Any, NoReturn

import equinox as eqx
import jax

from jaxinv.likelihoods.base import ClosedLikelihood, Likelihood, as_sensors
from jaxinv.priors.model import FunctionModel, Model, as_model
from jaxinv.problem.problem import Problem
from jaxinv.spectra.base import Spectrum
from jaxinv.spectra.covariance import Covariance


class NotSaved(LookupError):
    """An operation on a loaded result needs user code that its file does not hold.

    Supply the code with `load(path, prior=prior, likelihood=likelihood)`.
    """


class Missing(eqx.Module):
    """A function that raises `NotSaved` when called. `what` describes the code that it replaces."""

    what: str = eqx.field(static=True)

    def __call__(self, *_: Any) -> NoReturn:
        raise NotSaved(
            f"This needs {self.what}, which a file cannot hold. "
            "Supply the model again: load(path, prior=prior, likelihood=likelihood)."
        )


def adapt_prior(prior: Model | dict[str, Any] | Missing) -> Model | dict[str, Any]:
    """Return a decoded prior, or a dict of them, with each placeholder adapted to `Model`."""
    if isinstance(prior, dict):
        return {name: adapt_prior(part) for name, part in prior.items()}
    return FunctionModel(prior, prior) if isinstance(prior, Missing) else prior


def adapt_likelihood(likelihood: Likelihood | Missing) -> Likelihood:
    """Return a decoded likelihood, with a placeholder adapted to `Likelihood`."""
    return ClosedLikelihood(likelihood, likelihood) if isinstance(likelihood, Missing) else likelihood


def adapt_problem(prior: Any, likelihood: Any, position: Any, readout: Any) -> Problem:
    """Return the problem with these decoded parts, with each placeholder adapted."""
    return Problem(as_model(adapt_prior(prior)), as_sensors(adapt_likelihood(likelihood)), position, readout)


def adapt_spectrum(spectrum: Spectrum | Missing) -> Spectrum:
    """Return a decoded spectrum, with a placeholder adapted to `Spectrum`."""
    return Covariance(spectrum) if isinstance(spectrum, Missing) else spectrum  # pyright: ignore


def find_placeholder(module: eqx.Module) -> Missing | None:
    """Return `module` if it is a placeholder, or else the first one that it holds, or None."""
    leaves = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Missing))
    return next((leaf for leaf in leaves if isinstance(leaf, Missing)), None)
