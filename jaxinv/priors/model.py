"""Priors as generative maps of standard-normal latents."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from jaxinv.core.arrays import PyTree, count_reals, infer_shapes, make_zeros, unflatten
from jaxinv.core.compilation import jit
from jaxinv.core.containers.labels import Labels, strip_labels
from jaxinv.core.faults import Faults, InferenceError, merge_faults, raise_on_fault
from jaxinv.priors.base import Prior
from jaxinv.priors.signal_prior import SignalPrior
from jaxinv.responses.base import Chain, DictResponse, apply_function, chain
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import ClosedFunction, convert_closure


class FieldComponent(NamedTuple):
    """A field that is a part of a model. Preconditioners use its structure."""

    start: int
    """The index of the field's first latent in the model's flattened latents."""
    field: Any
    embed: Callable[[Array], PyTree]
    """Maps a perturbation of the field to the perturbation of the model's signal."""


class Model(Prior):
    """A prior as a generative map: the signal is `s = model(xi)` for standard-normal latents `xi`.

    A subclass defines `__call__` and `domain`.

    Attributes:
        domain: A pytree of `jax.ShapeDtypeStruct` with the shapes of `xi`, as a property or a field.
    """

    is_differentiable: ClassVar[bool] = True
    """False if the map has jumps, so that its derivative does not describe the prior."""

    if TYPE_CHECKING:

        @property
        def domain(self) -> PyTree: ...

    @abc.abstractmethod
    def __call__(self, xi: PyTree) -> PyTree:
        """Return the signal for the latents `xi`, a pytree with the shapes of `domain`."""

    def sample(self, key: PRNGKeyArray) -> PyTree:
        """Draw `s = model(xi)` with `xi ~ N(0, 1)`.

        Args:
            key: A JAX random key.

        Returns:
            One signal.

        Raises:
            InferenceError: If a parameter of the prior is invalid.
        """
        model = strip_labels(self.convert_closures())
        return raise_on_fault(*_draw_sample(model, key))

    def map(self, function: Callable[[PyTree], PyTree]) -> "Model":
        """Compose the model with a function of its signal.

        Args:
            function: A JAX callable or a `Response`.

        Returns:
            The model `xi -> function(self(xi))`, with the same `domain`.

        Raises:
            TypeError: If `function` is not callable.
        """
        return MappedModel(as_model(self), chain(function))

    def infer_value_shapes(self) -> PyTree:
        return infer_signal_shapes(self.convert_closures())

    def convert_closures(self) -> "Model":
        """Return an equivalent model whose leaves are exactly the arrays that it uses."""
        leaves, structure = jax.tree.flatten(self.domain)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)
        return ClosedModel(convert_closure(self, structure.unflatten(shapes)), shapes, structure)

    def prepare(self) -> "Model":
        """Return the model for differentiation, with all that is independent of the latents precomputed.

        Raises:
            InferenceError: If `is_differentiable` is false.
        """
        if not self.is_differentiable:
            raise InferenceError(
                f"A {type(self).__name__} prior is nonlinear: it is not linear in its latents and cannot be "
                "linearised. Pass it to tweedie, outside any dict, for the posterior mean, or to lmmse for "
                "the best linear estimate."
            )
        return self

    def compute_centre(self) -> PyTree:
        """Return the signal at `xi = 0`."""
        return self(make_zeros(self.domain))

    def find_components(self, xi: PyTree) -> list[FieldComponent]:
        """Return the fields among the parts of a prepared model, linearised at `xi`."""
        return []

    def split_maps(self) -> tuple["Model", Chain]:
        """Return the model inside all calls of `map`, and the chain of the mapped functions."""
        return self, chain()

    def align_labels(self, target: Labels | None) -> "Model":
        """Return the model with its signal in the order of `target`, or raise `ValueError`."""
        return self


@jit
def _draw_sample(model: Model, key: PRNGKeyArray) -> tuple[PyTree, Faults]:
    latent = unflatten(model.domain, jax.random.normal(key, (count_reals(model.domain),)))
    return model(latent), merge_faults(model.faults())


class ClosedModel(Model):
    """A user-defined model after `convert_closures`."""

    function: ClosedFunction
    shapes: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)  # a `PyTreeDef`, which type checkers do not accept as a type

    @property
    def domain(self) -> PyTree:
        return self.structure.unflatten(self.shapes)

    def __call__(self, xi: PyTree) -> PyTree:
        return self.function(xi)

    def faults(self) -> Faults:
        return find_function_faults(self.function, make_zeros(self.domain))

    def convert_closures(self) -> Model:
        return self


class FunctionModel(Model):
    """Adapts a function of the latents, and a function that returns their shapes, to `Model`."""

    function: Callable[[PyTree], PyTree]
    get_domain: Callable[[], PyTree]

    @property
    def domain(self) -> PyTree:
        return self.get_domain()

    def __call__(self, xi: PyTree) -> PyTree:
        return self.function(xi)


class SignalModel(Model):
    """The identity, which lets a `Problem` hold a `SignalPrior` and linearise its likelihood."""

    prior: SignalPrior

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        return self.prior.infer_value_shapes()

    def __call__(self, xi: Array) -> Array:
        return xi

    def faults(self) -> Faults:
        return self.prior.faults()

    def convert_closures(self) -> Model:
        return SignalModel(self.prior.convert_closures())


class MappedModel(Model):
    """The composition `outer(inner(xi))`."""

    inner: Model
    outer: Chain

    @property
    def domain(self) -> PyTree:
        return self.inner.domain

    def __call__(self, xi: PyTree) -> PyTree:
        return self.outer(self.inner(xi))

    def infer_value_shapes(self) -> PyTree:
        shapes = self.inner.infer_value_shapes()
        return jax.eval_shape(apply_function, self.outer.convert_closures(shapes), shapes)

    def faults(self) -> Faults:
        function_faults = find_function_faults(self.outer, self.inner.compute_centre())
        return merge_faults(self.inner.faults(), self.outer.faults(), function_faults)

    def convert_closures(self) -> Model:
        inner = self.inner.convert_closures()
        return MappedModel(inner, self.outer.convert_closures(infer_signal_shapes(inner)))

    def prepare(self) -> Model:
        return MappedModel(self.inner.prepare(), self.outer)

    def split_maps(self) -> tuple["Model", Chain]:
        core, inner_maps = self.inner.split_maps()
        return core, chain(inner_maps, self.outer)

    def align_labels(self, target: Labels | None) -> Model:
        outer, labels = self.outer.align_labels(target)
        return MappedModel(self.inner.align_labels(labels), outer)


class JointModel(Model):
    """Independent models, combined into one model whose signal is a dict."""

    parts: dict[str, Model]

    @property
    def domain(self) -> PyTree:
        return {name: part.domain for name, part in self.parts.items()}

    def __call__(self, xi: PyTree) -> PyTree:
        return {name: part(xi[name]) for name, part in self.parts.items()}

    def faults(self) -> Faults:
        return merge_faults(*(part.faults() for part in self.parts.values()))

    def convert_closures(self) -> Model:
        return JointModel({name: part.convert_closures() for name, part in self.parts.items()})

    def prepare(self) -> Model:
        return JointModel({name: part.prepare() for name, part in self.parts.items()})

    def compute_centre(self) -> PyTree:
        return {name: part.compute_centre() for name, part in self.parts.items()}

    def find_components(self, xi: PyTree) -> list[FieldComponent]:
        components, offset, shapes = [], 0, infer_shapes(self, xi)
        for name, part in sorted(self.parts.items()):
            for start, field, embed in part.find_components(xi[name]):
                components.append(
                    FieldComponent(
                        offset + start, field, lambda s, n=name, f=embed: make_zeros(shapes) | {n: f(s)}
                    )
                )
            offset += count_reals(part.domain)
        return components

    def split_maps(self) -> tuple["Model", Chain]:
        pairs = {name: part.split_maps() for name, part in self.parts.items()}
        outer = DictResponse({name: pair[1] for name, pair in pairs.items()})
        return JointModel({name: pair[0] for name, pair in pairs.items()}), chain(outer)

    def align_labels(self, target: Labels | None) -> Model:
        return JointModel(
            {name: part.align_labels(target and target.mark_uncertain()) for name, part in self.parts.items()}
        )


def as_model(prior: Model | dict[str, Any]) -> Model:
    """Convert a `Model`, or a nested dict of them, to one `Model`."""
    if isinstance(prior, dict) and prior:
        return JointModel({name: as_model(part) for name, part in prior.items()})
    if isinstance(prior, SignalPrior):
        raise TypeError(
            f"A {type(prior).__name__} has no generative map. Pass it, outside any dict, to "
            "sample_posterior, estimate_map or tweedie."
        )
    if not isinstance(prior, Model):
        raise TypeError(
            f"`prior` must be a Model or a non-empty dict of Models, got {type(prior).__name__}. "
            "Use a prior such as Normal or CorrelatedField, or subclass Model."
        )
    return prior


def infer_signal_shapes(model: Model) -> PyTree:
    """Return the shapes of the signal of a `model` whose closures are converted."""
    return jax.eval_shape(apply_function, model, model.domain)


type ModelLike = Model | dict[str, Model]
