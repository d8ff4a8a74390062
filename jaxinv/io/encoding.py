"""Convert between values and the JSON nodes and arrays of a file. `docs/files.md` describes the format."""

import contextlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxinv.core.compilation import match_precision
from jaxinv.core.hyperparameters import Hyperparameter
from jaxinv.inference.evidence.fit import Fit
from jaxinv.inference.posterior import Posterior
from jaxinv.io import saved_results
from jaxinv.io.missing import Missing, find_placeholder
from jaxinv.io.registry import CODECS
from jaxinv.likelihoods.base import Likelihood
from jaxinv.priors.model import JointModel
from jaxinv.responses.base import FunctionResponse
from jaxinv.spectra.base import Spectrum
from jaxinv.spectra.functions import FunctionSpectrum

type Node = Any
"""A JSON value: `{"array": name}`, `{"type": name, "args": {...}}`, a list of nodes, or a scalar."""

_TYPE_NAMES = {codec.cls: name for name, codec in CODECS.items()}

_BUILDERS = {name: codec.build for name, codec in CODECS.items()} | {
    "Posterior": saved_results.build_posterior,
    "Fit": saved_results.build_fit,
    "missing": Missing,
    "dict": dict,
    "masked": np.ma.MaskedArray,
    "key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "cast": lambda data, dtype: data.astype(jnp.dtype(dtype)),
}


def _has_missing(node: Node) -> bool:
    """Return whether `node` contains a `"missing"` node."""
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return (isinstance(node, dict) and node.get("type") == "missing") or any(map(_has_missing, children))


def encode_value(value: Any, arrays: dict[str, np.ndarray], allow_missing: bool) -> Node:
    """Return the node for `value`, and add the arrays that it refers to to `arrays`.

    If `allow_missing` is true, user code becomes a `"missing"` node instead of raising `TypeError`.
    """

    def encode_object(name: str, arguments: dict[str, Any], is_result: bool = False) -> Node:
        if not all(isinstance(key, str) for key in arguments):
            raise TypeError(
                f"The keys of a saved dict must be strings, got {list(arguments)}. Convert them with str."
            )
        model_names = ("prior", "likelihood", "readout") if is_result else ()
        return {
            "type": name,
            "args": {
                name: encode_value(argument, arrays, allow_missing or name in model_names)
                for name, argument in arguments.items()
            },
        }

    if type(value) is np.ma.MaskedArray and type(value.data) is np.ndarray:
        return encode_object("masked", {"data": value.data, "mask": np.ma.getmaskarray(value)})
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return encode_object(
            "key", {"data": jax.random.key_data(value), "impl": str(jax.random.key_impl(value))}
        )
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap, np.matrix, np.recarray):
        raise TypeError(
            f"A file holds plain and masked arrays, but not a {type(value).__name__}, whose unit or other "
            "attributes would be lost. Save its values, as in x.to_value(unit), and the unit as a string."
        )
    # NumPy would save a dtype such as bfloat16 as raw bytes.
    if eqx.is_array(value) and value.dtype.isbuiltin == 2:
        return encode_object("cast", {"data": np.asarray(value, np.float32), "dtype": value.dtype.name})
    if eqx.is_array(value):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        return [encode_value(item, arrays, allow_missing) for item in value]
    if isinstance(value, JointModel):
        return encode_value(value.parts, arrays, allow_missing)
    if isinstance(value, Hyperparameter):
        return encode_value(value.prior, arrays, allow_missing)
    if isinstance(value, dict):
        return encode_object("dict", value)
    if isinstance(value, Posterior | Fit):
        name, describe = (
            ("Fit", saved_results.describe_fit)
            if isinstance(value, Fit)
            else ("Posterior", saved_results.describe_posterior)
        )
        node = encode_object(name, describe(value), is_result=True)  # pyright: ignore
        if _has_missing(node) and not value.info.converged.ndim:
            signature = (
                value.stored.signature if value.stored else saved_results.compute_model_signature(value)
            )
            node["args"]["signature"] = encode_value(signature, arrays, False)
        return node
    if name := _TYPE_NAMES.get(type(value)):
        return encode_object(name, CODECS[name].describe(value))
    if allow_missing and (callable(value) or isinstance(value, Likelihood | Spectrum)):
        return encode_object("missing", {"what": _describe_code(value)})
    raise TypeError(
        f"A file holds arrays and jaxinv's own models, but not {_describe_code(value)}. Save "
        "its arrays, or replace it with a built-in, such as Diagonal(w) for lambda s: w * s."
    )


def _describe_code(value: Any) -> str:
    """Return a description of `value`, which a file cannot hold, for error messages."""
    if isinstance(value, eqx.Module) and (placeholder := find_placeholder(value)):
        return placeholder.what
    if isinstance(value, FunctionSpectrum):
        return f"the function in {type(value).__name__}"
    if isinstance(value, FunctionResponse):
        return "the function given to amend or map"
    return f"an object of class {type(value).__name__}"


def decode_node(node: Node, arrays: dict[str, np.ndarray]) -> Any:
    """Return the value that `encode_value` encoded as `node`."""
    if isinstance(node, list):
        return tuple(decode_node(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if node["type"] not in _BUILDERS:
        raise ValueError(f"The file holds a {node['type']!r}, which this jaxinv does not know. Upgrade it.")
    # A posterior keeps its saved precision, so the model for its further solves is built in that precision.
    precision = contextlib.nullcontext()
    if node["type"] == "Posterior":
        precision = match_precision(decode_node(node["args"]["info"], arrays)["error"])
    with precision:
        return _BUILDERS[node["type"]](
            **{name: decode_node(value, arrays) for name, value in node["args"].items()}
        )
