"""Priors given by the log density of each element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxinv.core.arguments import convert_broadcast
from jaxinv.core.arrays import as_array, compute_scale, flatten, get_shapes, safe_sqrt
from jaxinv.core.containers.labels import Labels, check_order, strip_labels
from jaxinv.core.faults import Fault, Faults, merge_faults
from jaxinv.core.status import Status
from jaxinv.priors.base import DenoisingPrior, DensityPrior, ElementDensity, Measurement, PosteriorMoments
from jaxinv.priors.conditioning import reduce_to_elements
from jaxinv.priors.model import Model
from jaxinv.priors.quadrature import bisect_panels, discretise_density
from jaxinv.responses.base import as_pytree
from jaxinv.tracing.checks import find_function_faults
from jaxinv.tracing.closure import convert_closure

# Distances of the initial panel edges from `centre`, in units of `scale`. The range and the ratio are chosen
# to cover heavy tails with few panels, which bisection then refines.
EDGE_DISTANCES = 4.0 ** np.arange(-2, 13)
# The initial panel edges that resolve the prior.
PRIOR_EDGES = np.r_[-EDGE_DISTANCES, 0, EDGE_DISTANCES]
# The initial edges around the datum, in noise standard deviations. At 40 the likelihood is exp(-800), which
# underflows in float64.
DATUM_EDGES = np.array([-40.0, -8, -3, 0, 3, 8, 40])
# The number of elements that are integrated at once. A chosen bound on the memory for their nodes.
QUADRATURE_BATCH_SIZE = 256
# The fraction of the variance in the outermost panels above which the variance counts as infinite. A chosen
# margin.
MAX_TAIL_VARIANCE_FRACTION = 1e-3


class ElementMoments(NamedTuple):
    """The log integral of prior times likelihood, and the posterior mean and std, of each element."""

    log_mass: Float[Array, "*signal"]
    mean: Float[Array, "*signal"]
    std: Float[Array, "*signal"]


class Density(Model, DensityPrior, DenoisingPrior):
    """A real array of independent elements with the density `p(s) ∝ exp(log_prob(s, *args))`.

    Its denoiser is adaptive quadrature, and its generative map is the tabulated quantile function
    `s = F^-1(Φ(xi))`. `low`, `high`, `centre`, `scale` and each of `args` broadcast to the signal's shape.

    Args:
        log_prob: A JAX function of one scalar and `args`. It need not be normalised; NaN means zero
            density.
        shape: The shape of the signal. By default, the broadcast shape of the parameters.
        low: The lower bound of the support; `-inf` by default.
        high: The upper bound of the support; `inf` by default.
        centre: The approximate location of the mass; 0 by default. The initial quadrature panels widen
            with the distance from it, so they can miss a narrow peak on top of a broad one.
        scale: The approximate width of the density; 1 by default.
        args: Further arguments of `log_prob`; none by default.

    Raises:
        ValueError: If `shape` and the parameters do not broadcast together.
    """

    log_prob: Callable[..., Array]
    parameters: tuple[Array, ...]
    """`low`, `high`, `centre`, `scale` and then `args`."""
    shape: tuple[int, ...] = eqx.field(static=True)
    labels: Labels | None

    def __init__(
        self,
        log_prob: Callable[..., Array],
        shape: int | tuple[int, ...] = (),
        *,
        low: Any = -math.inf,
        high: Any = math.inf,
        centre: Any = 0.0,
        scale: Any = 1.0,
        args: tuple[Any, ...] = (),
    ) -> None:
        self.log_prob = as_pytree(log_prob)
        arguments = {"low": low, "high": high, "centre": centre, "scale": scale}
        arguments |= {f"args[{i}]": x for i, x in enumerate(args)}
        parameters, self.labels = convert_broadcast({f"Density's {name}": x for name, x in arguments.items()})
        self.parameters = tuple(parameters)
        self.shape = np.broadcast_shapes(shape, *(x.shape for x in self.parameters))

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.parameters[0].dtype)

    def __call__(self, xi: Float[Array, "*signal"]) -> Float[Array, "*signal"]:
        def tabulate_cdf(*parameters: Array) -> tuple[Array, Array]:
            nodes, log_masses, _ = self._discretise(jnp.zeros(()), jnp.zeros(()), *parameters)
            masses = jax.nn.softmax(log_masses)
            return jnp.cumsum(masses) - masses / 2, nodes

        tabulate = jnp.vectorize(
            tabulate_cdf, signature=",".join(["()"] * len(self.parameters)) + "->(n),(n)"
        )
        interpolate = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")
        return interpolate(jax.scipy.special.ndtr(as_array(xi)), *tabulate(*self.parameters))

    def convert_closures(self) -> "Density":
        scalars = [get_shapes(x.sum()) for x in self.parameters[3:]]
        return eqx.tree_at(
            lambda density: density.log_prob, strip_labels(self), convert_closure(self.log_prob, *scalars)
        )

    def align_labels(self, target: Labels | None) -> Model:
        check_order(self.labels, target)
        return self

    def faults(self) -> Faults:
        low, high, centre, scale = self.parameters[:4]
        is_valid = (low < high) & jnp.isfinite(centre + scale) & (scale > 0)
        point = [x.ravel()[0] for x in (jnp.clip(centre, low, high), *self.parameters[4:])]
        return merge_faults(
            {
                Fault(
                    Status.invalid_prior,
                    "Density needs `low` < `high`, a finite `centre` and a positive `scale`.",
                ): ~is_valid.all()
            },
            find_function_faults(self.log_prob, point, lambda function, x: function(*x)),
        )

    def describe_density(self) -> ElementDensity:
        low, high, centre, scale, *args = self.parameters
        return ElementDensity(self.log_prob, low, high, centre, scale, tuple(args))

    @property
    def signal_struct(self) -> jax.ShapeDtypeStruct:
        return self.domain

    def compute_signal_scale(self) -> Float[Array, ""]:
        return compute_scale(jnp.asarray(self.describe_density().scale))

    def denoise(self, measurement: Measurement, unit: Float[Array, ""]) -> PosteriorMoments:
        datum, weight, log_constant, coupling_faults = reduce_to_elements(measurement, self.signal_struct)
        moments, quadrature_faults = self.compute_moments(unit * datum, safe_sqrt(weight) / unit)
        mean, std = flatten(moments.mean / unit), moments.std / unit
        faults = merge_faults(coupling_faults, quadrature_faults)
        return PosteriorMoments(log_constant + moments.log_mass.sum(), mean, std, None, faults)

    def compute_moments(
        self, datum: ArrayLike = 0.0, inverse_std: ArrayLike = 0.0
    ) -> tuple[ElementMoments, Faults]:
        """Return each element's moments under the likelihood `exp(-(inverse_std (s - datum))² / 2)`.

        The defaults give the moments of the prior. The faults report an infinite variance or unconverged
        quadrature.
        """

        def integrate_element(inputs: list[Array]) -> tuple[ElementMoments, Array, Array]:
            nodes, log_masses, error = self._discretise(*inputs)
            masses = jax.nn.softmax(log_masses)
            mode = jax.lax.stop_gradient(nodes[jnp.argmax(masses)])
            mean = mode + jnp.sum(masses * (nodes - mode))
            unit = compute_scale(jnp.sqrt(masses) * (nodes - mean))
            squares = masses * (jnp.where(masses > 0, nodes - mean, 0) / unit) ** 2
            is_in_tail = (inputs[1] == 0) & (jnp.abs(nodes - inputs[4]) > EDGE_DISTANCES[-2] * inputs[5])
            moments = ElementMoments(jax.nn.logsumexp(log_masses), mean, unit * safe_sqrt(squares.sum()))
            return moments, error, jnp.sum(is_in_tail * squares) > MAX_TAIL_VARIANCE_FRACTION * squares.sum()

        inputs = jnp.broadcast_arrays(as_array(datum), as_array(inverse_std), *self.parameters)
        results = jax.lax.map(
            jax.checkpoint(integrate_element), [x.ravel() for x in inputs], batch_size=QUADRATURE_BATCH_SIZE
        )
        moments, error, has_heavy_tail = jax.tree.map(lambda x: x.reshape(inputs[0].shape), results)
        return moments, {
            Fault(
                Status.invalid_prior,
                "The prior's density has no finite variance, which lmmse and unmeasured elements "
                "require. Bound the support with low= and high=, or correct centre= and scale=.",
            ): has_heavy_tail.any(),
            Fault(
                Status.max_steps_reached,
                "The quadrature of the prior's density did not converge. Check that log_prob is finite "
                "somewhere, give low=, high=, centre= and scale=, or enable float64.",
            ): ~jnp.all(error <= jnp.finfo(error.dtype).eps ** (1 / 3)),
        }

    def _discretise(self, *inputs: Array) -> tuple[Array, Array, Array]:
        """Return the quadrature nodes of one element, their log masses, and the relative error.

        `inputs` are the datum, its inverse std, and then the element's `parameters`.
        """

        def build_log_integrand(
            function: Callable[..., Array], inputs: tuple[Array, ...]
        ) -> Callable[[Array], Array]:
            datum, inverse_std, args = inputs[0], inputs[1], inputs[6:]
            return jnp.vectorize(lambda s: function(s, *args) - (inverse_std * (s - datum)) ** 2 / 2)

        function, constants = jax.lax.stop_gradient((self.convert_closures().log_prob, inputs))
        datum, inverse_std, low, high, centre, scale = constants[:6]
        centre = jnp.clip(centre, low, high)
        datum_edges = jnp.where(
            inverse_std > 0, datum + DATUM_EDGES.astype(datum.dtype) / inverse_std, centre
        )
        edges = jnp.sort(
            jnp.clip(
                jnp.concatenate([centre + scale * PRIOR_EDGES.astype(datum.dtype), datum_edges]), low, high
            )
        )
        edges, error = bisect_panels(build_log_integrand(function, constants), edges)
        # The outermost edges are tied to `low` and `high`, so that derivatives in those bounds are kept.
        edges = jnp.where(edges <= low, inputs[2], jnp.where(edges >= high, inputs[3], edges))
        return *discretise_density(build_log_integrand(self.log_prob, inputs), edges), error
