"""The `Response` base class and the composition of responses."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Complex, Float, Inexact

from jaxinv.core.arguments import convert_aligned
from jaxinv.core.arrays import PyTree, as_array
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.tracing.closure import convert_closure


class Response(eqx.Module):
    """The base class of maps from a signal to noiseless data, `d = R(s) + noise`.

    Any JAX callable is accepted as a response. Subclass this class to validate parameters or to give the
    solvers a fast path. The built-in responses are linear.

    A subclass is an `equinox.Module`: declare arrays as fields, and anything else with
    `eqx.field(static=True)`. Adjoints come from automatic differentiation.

    A subclass must define:

    - `__call__(signal)`, traceable by JAX. It maps the signal's units to the data's; no pixel volume or other
      factor is applied. It must be affine for the linear estimators.

    A subclass may define:

    - `faults()`, to report invalid parameter values.
    - `transfer(shape)` and `normal(weight)`, which are fast paths. They must agree with `__call__`, and are
      not checked against it.
    - `convert_closures(signal)`, if a field is a function that closes over arrays.
    - `align_labels(target)`, to reorder the output for labelled data.
    """

    @abc.abstractmethod
    def __call__(self, signal: PyTree) -> PyTree:
        """Apply the response.

        Args:
            signal: An array, or a pytree of arrays, with the structure of the prior's samples.

        Returns:
            The noiseless data `R(signal)`, with the shape of the likelihood's data.
        """

    def faults(self) -> Faults:
        """Check the parameter values, which may be traced.

        Returns:
            A dict from an error message to a boolean scalar that is true if the error applies. Estimators
            raise `InferenceError` with that message. The default is empty.
        """
        return {}

    def transfer(self, shape: tuple[int, ...]) -> Complex[Array, "*grid"] | None:
        """Return the transfer function `T` if `R(s) = ifftn(T * fftn(s))` holds exactly.

        Args:
            shape: The signal's shape.

        Returns:
            `T`, the unnormalised `fftn` of the kernel, of shape `shape`; or None, the default, if the
            response is not a periodic convolution.
        """
        return None

    def normal(
        self, weight: Float[Array, "*data"]
    ) -> Callable[[Inexact[Array, "*grid"]], Inexact[Array, "*grid"]] | None:
        """Return the normal operator `s -> R^H (weight * R s)`, if it is faster than `R` and its adjoint.

        Args:
            weight: Real weights with the data's shape.

        Returns:
            A `jax.tree_util.Partial`, so that its precomputed arrays are pytree leaves, which returns the
            real part for a real `s`; or None, the default.
        """
        return None

    def convert_closures(self, signal: PyTree) -> "Response":
        """Return an equivalent response in which every array that it uses is a pytree leaf.

        Args:
            signal: A pytree with the shapes and dtypes of the signal.

        Returns:
            The converted response. The default is `self`.
        """
        return self

    def align_labels(self, target: Labels | None) -> tuple["Response", Labels | None]:
        """Match the order of the output to labelled data.

        Args:
            target: The labels of the data, or None.

        Returns:
            The response with its output in the order of `target`, and the labels of its input. The default
            reorders nothing.
        """
        return self, target and target.mark_uncertain()


class FunctionResponse(Response):
    """A response that wraps a user's callable."""

    function: Callable[[PyTree], PyTree]

    def __init__(self, function: Callable[[PyTree], PyTree]) -> None:
        self.function = as_pytree(function)

    def __call__(self, signal: PyTree) -> PyTree:
        return self.function(signal)

    def convert_closures(self, signal: PyTree) -> Response:
        return FunctionResponse(convert_closure(self.function, signal))


class Chain(Response):
    """The composition of `steps`, applied in order. An empty chain is the identity."""

    steps: tuple[Response, ...]

    def __call__(self, signal: PyTree) -> PyTree:
        return functools.reduce(lambda x, step: step(x), self.steps, signal)

    def faults(self) -> Faults:
        return merge_faults(*(step.faults() for step in self.steps))

    def convert_closures(self, signal: PyTree) -> "Chain":
        steps = []
        for step in self.steps:
            if steps:
                signal = jax.eval_shape(apply_function, steps[-1], signal)
            steps.append(step.convert_closures(signal))
        return Chain(tuple(steps))

    def align_labels(self, target: Labels | None) -> tuple["Chain", Labels | None]:
        steps = []
        for step in reversed(self.steps):
            step, target = step.align_labels(target)
            steps.append(step)
        return Chain(tuple(steps[::-1])), target


class DictResponse(Response):
    """A response that applies `responses[name]` to `signal[name]` for each key."""

    responses: dict[str, Chain]

    def __call__(self, signal: PyTree) -> PyTree:
        return {name: response(signal[name]) for name, response in self.responses.items()}


def chain(*responses: Callable[[PyTree], PyTree]) -> Chain:
    """Compose responses: `chain(f, g)(s) = g(f(s))`.

    Args:
        *responses: `Response` objects or JAX callables, in the order of application.

    Returns:
        The composition, as a `Response`. With no arguments it is the identity.

    Raises:
        TypeError: If an argument is not callable.
    """
    steps: list[Response] = []
    for response in responses:
        if not callable(response):
            raise TypeError(
                f"A response must be callable, got {type(response).__name__}. "
                "Wrap weights in Diagonal(...) and a matrix in Matrix(...)."
            )
        step = response if isinstance(response, Response) else FunctionResponse(response)
        steps += step.steps if isinstance(step, Chain) else [step]
    return Chain(tuple(steps))


@jit
def apply_function(function: Callable[[PyTree], PyTree], x: PyTree) -> PyTree:
    """Return `function(x)` for a `function` that is a pytree of arrays, traced once per structure."""
    return function(x)


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a pytree, so that it can be an argument of a jitted function."""
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def convert_signal(signal: PyTree, name: str = "signal", labels: Labels | None = None) -> PyTree:
    """Return `signal` as an array in the order of `labels`, or a dict or tuple. A list is one array."""
    if not isinstance(signal, dict | tuple):
        return jax.tree.map(lambda x: convert_aligned(x, name, labels), signal, is_leaf=_is_list)
    return jax.tree.map(lambda x: as_array(x, name), signal, is_leaf=_is_list)


def _is_list(node: PyTree) -> bool:
    """Return whether `node` is a list, which `convert_signal` treats as a leaf."""
    return isinstance(node, list)
