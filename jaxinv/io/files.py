"""Save and load results and models. `docs/files.md` describes the format."""

from typing import Any

import numpy as np

from jaxinv.core.arrays import is_traced
from jaxinv.core.compilation import match_precision
from jaxinv.inference.evidence.fit import Fit
from jaxinv.inference.posterior import Posterior
from jaxinv.io import archive
from jaxinv.io.encoding import decode_node, encode_value
from jaxinv.io.model_matching import restore_model
from jaxinv.likelihoods.base import Likelihood, as_sensors
from jaxinv.priors.model import ModelLike


def save(path: archive.PathLike, value: Any) -> None:
    """Write `value` to a file atomically.

    A file holds no code. A posterior or a fit is saved without its user-defined functions and classes,
    which `load` can restore.

    Args:
        path: The file, which is replaced if it exists.
        value: A posterior, a fit, a prior, a likelihood, an array, or a dict or tuple of those.

    Raises:
        TypeError: If `value` holds user code outside a posterior or a fit, or an array with a unit.
        ValueError: If `value` is traced.
    """
    if is_traced(value):
        raise ValueError("`value` is traced. Call save outside jax.jit and other transformations.")
    arrays: dict[str, np.ndarray] = {}
    archive.write_archive(path, "jaxinv", encode_value(value, arrays, allow_missing=False), arrays)


def load(
    path: archive.PathLike, *, prior: ModelLike | None = None, likelihood: Likelihood | None = None
) -> Any:
    """Read a file that `save` wrote. Nothing that the file names is imported or executed.

    Args:
        path: The file.
        prior: The original prior of a saved posterior or fit whose model held user code. The saved values
            are readable without it; further solves raise `NotSaved`.
        likelihood: The original likelihood, which must accompany `prior`.

    Returns:
        The saved value. Lists are returned as tuples.

    Raises:
        ValueError: If the file is damaged or has a newer version, or the supplied model differs from the
            saved one.
        TypeError: If only one of `prior` and `likelihood` is given, or the file is not one posterior or
            fit.
    """
    content, arrays = archive.read_archive(path, "jaxinv")
    try:
        value = decode_node(content, arrays)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if prior is None and likelihood is None:
        return value
    if prior is None or likelihood is None or not isinstance(value, Posterior | Fit):
        raise TypeError(
            "prior= and likelihood= must be passed together, and only for a file of one posterior "
            f"or one fit; {path} holds a {type(value).__name__}."
        )
    with match_precision(value.info.error):
        return restore_model(path, value, prior, as_sensors(likelihood))
