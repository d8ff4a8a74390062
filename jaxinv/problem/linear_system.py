"""A prior and a likelihood, linearised: the whitened data are `J xi` plus unit noise.

The latent posterior then has precision `A = 1 + J^T J` and mean `A^-1 J^T d`. Latents and whitened
data are flat real vectors here; a complex number counts as two real ones.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from jaxinv.core.arrays import PyTree, count_reals, flatten, get_shapes, infer_shapes, make_zeros, unflatten
from jaxinv.core.random import Seed, draw_signs
from jaxinv.fields.base import Field
from jaxinv.fields.kernel_field import KernelField
from jaxinv.likelihoods.base import Sensor
from jaxinv.likelihoods.noise import DiagonalNoise, Noise, ScaledNoise
from jaxinv.priors.model import FieldComponent, Model
from jaxinv.problem.problem import Problem
from jaxinv.responses.base import Chain, Response, chain
from jaxinv.responses.interpolation import Interpolate
from jaxinv.tracing.adjoints import build_adjoint, linearise
from jaxinv.tracing.linearity import Linearity, classify_linearity

type Latents = Float[Array, " latent"]
type WhitenedData = Float[Array, " data"]


class SensorTerm(eqx.Module):
    """One sensor, linearised: `innovation = respond(signal) + noise`, for the signal less its prior mean."""

    respond: Callable[[PyTree], Array]
    noise: Noise
    innovation: Array
    prediction: Array
    """At the point of linearisation."""
    fast_normal: Callable[[Array], Array] | None
    """A faster `R^H N^-1 R`, if the response has one."""
    is_interpolation: bool = eqx.field(static=True, default=False)
    """Whether the response is one multilinear interpolation."""

    def predict_whitened(self, signal: PyTree) -> Array:
        """Return `N^-1/2 R s`."""
        return self.noise.whiten(self.respond(signal))

    def pull_back(self, y: Array, signal: PyTree) -> PyTree:
        """Return `R^H N^-1 y` with the shapes of `signal`; twice that for complex data."""
        return build_adjoint(self.respond, signal)((1 + jnp.iscomplexobj(y)) * self.noise.apply_precision(y))

    def apply_normal(self, signal: PyTree) -> PyTree:
        """Return `pull_back(R s)`."""
        return self.fast_normal(signal) if self.fast_normal else self.pull_back(self.respond(signal), signal)


class LinearSystem(eqx.Module):
    """The linear problem. The prior is `outer(core(xi))`, and each term responds to `source(xi)`.

    `source` is `core`, or `core` with a convolution folded in that would otherwise cost FFTs of its own.
    """

    core: Model
    outer: Chain
    source: Model
    origin: Latents | None
    """The flat latents at which it is linearised; None for zero."""
    synthesise: Callable[[Array], PyTree]
    """The derivative of `source`."""
    terms: tuple[SensorTerm, ...]

    @classmethod
    def from_problem(cls, problem: Problem) -> "LinearSystem":
        """Linearise `problem` at its position, or at the prior's centre."""
        core, outer = problem.prior.split_maps()
        source = core = core.prepare()
        sensors = [Sensor(s.likelihood, chain(outer, s.response)) for s in problem.likelihood.parts]
        while (
            isinstance(source, Field | KernelField)
            and len(sensors) == 1
            and (steps := sensors[0].response.steps)
        ):
            if (folded := source.fold_convolution(steps[0])) is None:
                break
            source, sensors = folded, [Sensor(sensors[0].likelihood, Chain(steps[1:]))]
        origin = None if problem.position is None else flatten(problem.position)
        point, synthesise = linearise_model(source, origin)
        shift = None if origin is None else synthesise(origin)
        terms = tuple(
            _linearise_sensor(s, problem.likelihood.get_message_prefix(i), point, shift)
            for i, s in enumerate(sensors)
        )
        outer = outer if problem.readout is None else chain(outer, problem.readout)
        return cls(core, outer, source, origin, synthesise, terms)

    @property
    def point(self) -> PyTree:
        """The core's signal where it is linearised."""
        return linearise_model(self.core, self.origin)[0]

    @property
    def components(self) -> list[FieldComponent]:
        """The fields among the parts of the source."""
        domain = self.source.domain
        return self.source.find_components(
            make_zeros(domain) if self.origin is None else unflatten(domain, self.origin)
        )

    @property
    def latent(self) -> jax.ShapeDtypeStruct:
        """The shape of the flat latents."""
        return jax.ShapeDtypeStruct((count_reals(self.core.domain),), jax.dtypes.canonicalize_dtype(float))

    @property
    def whitened_data(self) -> WhitenedData:
        """The flat whitened innovation `d`."""
        return self.whiten_data([term.innovation for term in self.terms])

    @property
    def data_size(self) -> int:
        """The length of `d`."""
        return jax.eval_shape(lambda: self.whitened_data).size

    @property
    def is_measured(self) -> Bool[Array, " data"]:
        """False for the flat whitened data that are known to be unmeasured."""
        masks = [
            (t.noise.measured if isinstance(t.noise, DiagonalNoise) else jnp.ones(y.shape))
            * (1 + 1j if jnp.iscomplexobj(y) else 1.0)
            for t, y in zip(self.terms, self._infer_whitened_shapes(), strict=True)
        ]
        return flatten(masks) != 0

    def whiten_data(self, data: list[Array]) -> WhitenedData:
        """Return the data of all sensors as flat whitened data."""
        return flatten([term.noise.whiten(y) for term, y in zip(self.terms, data, strict=True)])

    def split_by_sensor(self, whitened: WhitenedData) -> list[Array]:
        """Return flat whitened data as one array for each sensor."""
        return unflatten(self._infer_whitened_shapes(), whitened)

    def _infer_whitened_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return infer_shapes(lambda: [term.noise.whiten(term.innovation) for term in self.terms])

    def draw_white_inputs(self, key: Key[Array, ""]) -> tuple[Latents, WhitenedData]:
        """Return independent standard-normal latents and flat noise."""
        latent_key, noise_key = jax.random.split(key)
        return jax.random.normal(latent_key, self.latent.shape), jax.random.normal(
            noise_key, (self.data_size,)
        )

    def draw_white_signs(self, seed: Seed, index: Array | int) -> tuple[Latents, WhitenedData]:
        """Return random signs for the latents and the flat noise, which are independent for each `index`."""
        latent = draw_signs(seed, 2 * index, self.latent.shape, float)
        return latent, draw_signs(seed, 2 * index + 1, (self.data_size,), float)

    def is_pointwise(self) -> bool:
        """Return whether the model's operations prove that each datum depends on one latent."""
        if any(map(jnp.iscomplexobj, jax.tree.leaves(self.core.domain))):
            return False

        def predict(x: Array) -> list[Array]:
            return [term.predict_whitened(self.synthesise(x)) for term in self.terms]

        return classify_linearity(predict, self.latent) <= Linearity.POINTWISE

    def has_pointwise_outer(self) -> bool:
        """Return whether each value of the signal depends on one value of the core."""
        return classify_linearity(linearise(self.outer, self.point)[1], self.point) <= Linearity.POINTWISE

    def propagate_std(self, std: PyTree) -> PyTree:
        """Return the signal's standard deviations from the core's, if the system `has_pointwise_outer`."""
        return jax.tree.map(jnp.abs, linearise(self.outer, self.point)[1](std))

    def scale_weights(self, factor: Array) -> "LinearSystem":
        """Return the system with the noise variances divided by `factor`."""
        terms = (
            SensorTerm(
                t.respond,
                ScaledNoise(t.noise, jnp.sqrt(factor)),
                t.innovation,
                t.prediction,
                t.fast_normal and jax.tree_util.Partial(_scale_result, factor, t.fast_normal),
            )
            for t in self.terms
        )
        return LinearSystem(self.core, self.outer, self.source, self.origin, self.synthesise, tuple(terms))

    def compute_signal(self, x: Latents) -> PyTree:
        """Return the prior's signal for the flat latents `x`."""
        return self.outer(self.core(unflatten(self.core.domain, x)))

    def linearise_signal(self) -> Callable[[Array], PyTree]:
        """Return `B`, the derivative of `compute_signal` at the point of linearisation."""
        point, inner = linearise_model(self.core, self.origin)
        outer = linearise(self.outer, point)[1]
        return lambda x: outer(inner(x))

    def apply_jacobian(self, x: Latents) -> WhitenedData:
        """Return `J x`."""
        return self.respond(self.synthesise(x))

    def respond(self, signal: PyTree) -> WhitenedData:
        """Return `N^-1/2 R s`, for a `signal` of the source."""
        return flatten([term.predict_whitened(signal) for term in self.terms])

    def apply_adjoint(self, y: WhitenedData) -> Latents:
        """Return `J^T y`."""
        return build_adjoint(self.apply_jacobian, self.latent)(y)

    def apply_precision(self, x: Latents) -> Latents:
        """Return `A x`, with each response's fast normal operator where it has one."""
        signal = self.synthesise(x)
        return x + self._pull_back_to_latents([term.apply_normal(signal) for term in self.terms])

    def apply_data_covariance(self, y: WhitenedData) -> WhitenedData:
        """Return `C y`, for the covariance `C = 1 + J J^T` of the whitened data."""
        return y + self.apply_jacobian(self.apply_adjoint(y))

    def compute_normal_residual(self, x: Latents | None, gain: Array | None) -> Latents:
        """Return `J^T (gain * d - J x)`, where None is zero. For float32 it subtracts before the adjoint."""
        signal = infer_shapes(self.synthesise, self.latent) if x is None else self.synthesise(x)

        def pull_back_misfit(term: SensorTerm) -> PyTree:
            misfit = 0 if gain is None else gain * term.innovation
            return term.pull_back(misfit if x is None else misfit - term.respond(signal), signal)  # pyright: ignore

        return self._pull_back_to_latents([pull_back_misfit(term) for term in self.terms])

    def _pull_back_to_latents(self, gradients: list[PyTree]) -> Array:
        return build_adjoint(self.synthesise, self.latent)(
            jax.tree.map(lambda *parts: sum(parts), *gradients)
        )


def linearise_model(model: Model, origin: Array | None) -> tuple[PyTree, Callable[[Array], PyTree]]:
    """Return the signal at the flat latents `origin`, where None is zero, and its derivative there."""
    x = jnp.zeros(count_reals(model.domain)) if origin is None else origin
    point, derivative = linearise(lambda x: model(unflatten(model.domain, x)), x)
    return model.compute_centre() if origin is None else point, derivative


def _linearise_sensor(sensor: Sensor, name: str, point: PyTree, shift: PyTree | None) -> SensorTerm:
    prediction, respond = linearise(lambda s: sensor.predict(s, name), point)
    noise, innovation = sensor.likelihood.approximate_gaussian(prediction)
    respond = jax.tree_util.Partial(_mask_response, respond, noise.measured, jnp.zeros((), innovation.dtype))
    if shift is not None:
        innovation += respond(shift)
    fast_normal, steps = _build_fast_normal(sensor.response, noise, point, innovation), sensor.response.steps
    is_interpolation = len(steps) == 1 and isinstance(steps[0], Interpolate) and steps[0].order == 1
    return SensorTerm(respond, noise, innovation, prediction, fast_normal, is_interpolation)


def _scale_result(factor: Array, function: Callable[[PyTree], PyTree], signal: PyTree) -> PyTree:
    return jax.tree.map(lambda x: factor * x, function(signal))


def _mask_response(respond: Callable[[PyTree], Array], measured: Array, zero: Array, signal: PyTree) -> Array:
    return jnp.where(measured, respond(signal), zero)


def _build_fast_normal(
    response: Chain, noise: Noise, point: PyTree, data: Array
) -> Callable[[Array], Array] | None:
    """Return the last response's own normal operator, between the earlier ones and their adjoint."""
    if not response.steps or not isinstance(noise, DiagonalNoise):
        return None
    last: Response = response.steps[-1]
    unit = jax.lax.stop_gradient(noise.scale.max(initial=jnp.finfo(noise.scale.dtype).tiny))
    normal = last.normal((1 + jnp.iscomplexobj(data)) * (noise.scale / unit) ** 2)
    if normal is None:
        return None
    return jax.tree_util.Partial(
        _apply_fast_normal, normal, linearise(Chain(response.steps[:-1]), point)[1], unit
    )


def _apply_fast_normal(
    normal: Callable[[Array], Array],
    apply_earlier_steps: Callable[[PyTree], Array],
    unit: Array,
    signal: PyTree,
) -> PyTree:
    return build_adjoint(apply_earlier_steps, get_shapes(signal))(
        unit * normal(unit * apply_earlier_steps(signal))
    )
