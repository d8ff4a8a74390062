"""Parameters that were given as distributions: find them, name them, and put numbers in their place."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxinv.core.hyperparameters import Hyperparameter
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.distributions import Distribution
from jaxinv.priors.model import JointModel, MappedModel, Model, ModelLike


def find_hyperparameters(prior: ModelLike, likelihood: Likelihood) -> dict[str, Model]:
    """Return each distribution by its attribute path through any `map`, such as `"prior.spectrum.length"`."""
    found: dict[str, Model] = {}
    _map_parameters(prior, likelihood, lambda name, _, distribution: found.setdefault(name, distribution))
    return found


def substitute_hyperparameters(
    prior: ModelLike, likelihood: Likelihood, values: dict[str, Array]
) -> tuple[ModelLike, Likelihood]:
    """Return the prior and the likelihood with these `values` in place of the distributions."""
    return _map_parameters(prior, likelihood, lambda name, *_: values[name])


def upgrade_names(prior: ModelLike, likelihood: Likelihood, values: dict[str, Array]) -> dict[str, Array]:
    """Return `values` under today's names. Release 0.1.2 put `.inner` in a name for each `Model.map`."""
    names: dict[str, str] = {}
    _map_parameters(
        prior, likelihood, lambda name, path, _: names.setdefault(shorten_name(path, likelihood), name)
    )
    return {names.get(name, name): value for name, value in values.items()}


def _map_parameters(
    prior: ModelLike, likelihood: Likelihood, function: Callable[[str, str, Model], Any]
) -> tuple[ModelLike, Likelihood]:
    """Replace each parameter by `function(name, full_path, distribution)`."""

    def map_tree(tree: Any, name: str, full_path: str, kinds: Any) -> Any:
        def visit(path: Any, x: Any) -> Any:
            suffix = jax.tree_util.keystr(path)
            if isinstance(x, MappedModel):
                return map_mapped(x, name + suffix, name + suffix, full_path + suffix, kinds)
            if isinstance(x, JointModel):  # named like the dict that it was made from
                return JointModel(map_tree(x.parts, name + suffix, f"{full_path}{suffix}.parts", kinds))
            if not isinstance(x, kinds):
                return x
            distribution = x.prior if isinstance(x, Hyperparameter) else x
            return function(shorten_name(name + suffix, likelihood), full_path + suffix, distribution)

        return jax.tree.map_with_path(
            visit, tree, is_leaf=lambda x: isinstance(x, kinds | MappedModel | JointModel)
        )

    def map_mapped(x: Any, name: str, outer_name: str, full_path: str, kinds: Any) -> Any:
        """The innermost model keeps `name`. The functions of nested maps need `.inner` to differ."""
        if not isinstance(x, MappedModel):
            return map_tree(x, name, full_path, kinds)
        return MappedModel(
            map_mapped(x.inner, name, f"{outer_name}.inner", f"{full_path}.inner", kinds),
            map_tree(x.outer, f"{outer_name}.outer", f"{full_path}.outer", kinds),
        )

    # In a prior a bare distribution is a part of the signal. In a user's response it can only be a parameter.
    return (
        map_tree(prior, "prior", "prior", Hyperparameter),
        map_tree(likelihood, "likelihood", "likelihood", Hyperparameter | Distribution),
    )


def shorten_name(name: str, likelihood: Likelihood) -> str:
    """Return the attribute path `name`, without the steps that a single sensor does not need."""
    if len(likelihood.sensors) == 1:  # `Sensors` forwards these attributes
        return re.sub(r"^likelihood\.parts\[0\](\.likelihood)?", "likelihood", name)
    return name
