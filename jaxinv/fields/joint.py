"""Several priors as one model."""

from typing import Any

from jaxinv.fields.regrid import share_embeddings
from jaxinv.priors.model import Model, as_model


def join_priors(priors: dict[str, Any]) -> Model:
    """Convert a dict of independent priors to one `Model`, which has `map` and `sample`.

    Args:
        priors: A dict of models, which may be nested.

    Returns:
        The model whose latents and signal are dicts with those keys.

    Raises:
        TypeError: If `priors` is empty, or a value is not a `Model` or a dict.
    """
    return as_model(share_embeddings(priors))
