"""Correlated noise whose covariance is too large for a dense matrix."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from jaxinv.core.arrays import compute_scale, flatten, unflatten
from jaxinv.core.compilation import allow_promotion
from jaxinv.fields.grid_field import GridField
from jaxinv.likelihoods.noise import Noise
from jaxinv.linalg.cg import Operator, solve_cg
from jaxinv.linalg.colouring import assign_colours, compute_variance_moments, estimate_trace_error
from jaxinv.linalg.lanczos import LogarithmEstimate, probe_logarithm
from jaxinv.tracing.closure import ClosedFunction
from jaxinv.transforms.hartley import hartley

# The number of probes of a log-determinant. It doubles up to `SMALL_DATA_SIZE`, where probes are cheap. Both
# are chosen trade-offs of time against the standard error, which is reported with the estimate.
DEFAULT_PROBE_COUNT = 32
SMALL_DATA_SIZE = 4096
# The allowed Lanczos truncation error, relative to `sqrt(data size) / colour count`, which is a typical
# standard error of the log-determinant. A chosen margin that makes the bias negligible.
TRUNCATION_TOLERANCE = 0.02
# The limit on the CG steps of one solve with the noise covariance. A chosen margin that only ends a stalled
# solve.
MAX_NOISE_CG_STEPS = 10_000


class IterativeNoise(Noise):
    """The covariance `N = std² C` for an operator `C` that is the identity on unmeasured entries."""

    @property
    @abc.abstractmethod
    def std(self) -> Float[Array, ""]:
        """A typical standard deviation, which makes `C` dimensionless."""

    @abc.abstractmethod
    def apply_correlation(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        """Return `C y`."""

    @abc.abstractmethod
    def probe_logarithm(self, probe: Inexact[Array, "*data"], tolerance: float) -> LogarithmEstimate:
        """Return terms whose mean over random signs is that of `probe · log(C) probe`, with no derivative."""

    def precondition(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        """Return an approximation of `C^-1 y`."""
        return y

    def apply_control_variate(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        """Return `B y`, for an approximation `B` of `log C` whose diagonal is zero."""
        return jnp.zeros_like(y)

    def choose_set_count(self, probe_count: int) -> int:
        """Return the number of independent sign vectors. Each has `probe_count // set_count` colours."""
        return 2

    @property
    def probe_dtype(self) -> np.dtype:
        """The dtype that `apply_correlation` needs."""
        return self.std.dtype

    @property
    def inverse_std(self) -> Float[Array, "*data"]:
        return self.measured / self.std

    def apply_precision(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        return (
            _solve_to_precision(self.apply_correlation, self.precondition, self.measured * y / self.std)
            / self.std
        )

    @property
    def has_exact_determinant(self) -> Array | bool:
        return False

    def compute_logdet(self) -> Float[Array, ""]:
        return self.estimate_logdet(None, None)[0]

    def estimate_logdet(self, key: PRNGKeyArray | None, probe_count: int | None) -> tuple[Array, Array]:
        mask, std = self.measured, self.std
        probe_count = probe_count or DEFAULT_PROBE_COUNT * (1 + (mask.size <= SMALL_DATA_SIZE))
        set_count = self.choose_set_count(probe_count)
        colour_count = probe_count // set_count
        colours = assign_colours(mask.shape, colour_count)
        signs = jax.random.rademacher(
            jax.random.key(0) if key is None else key, (set_count, *mask.shape), std.dtype
        )
        tolerance = TRUNCATION_TOLERANCE / colour_count / math.sqrt(mask.size)

        def evaluate_probe(z: Array) -> LogarithmEstimate:
            value, entries, bias = _probe_log_correlation(self, z.astype(self.probe_dtype), tolerance)
            control = z * self.apply_control_variate(z)
            return LogarithmEstimate(value - control.sum(), entries - control, bias)

        def add_colour(total: LogarithmEstimate, colour: Array) -> tuple[LogarithmEstimate, None]:
            return jax.tree.map(
                jnp.add, total, jax.vmap(evaluate_probe)(signs * (mask & (colours == colour)))
            ), None

        zeros = LogarithmEstimate(
            jnp.zeros(set_count, std.dtype), jnp.zeros_like(signs), jnp.zeros(set_count, std.dtype)
        )
        value, entries, bias = jax.lax.scan(add_colour, zeros, jnp.arange(colour_count))[0]
        entries, bias = jax.lax.stop_gradient((entries, bias))
        error = jnp.hypot(estimate_trace_error(*compute_variance_moments(entries)), bias.mean())
        return value.mean() + 2 * mask.sum() * jnp.log(std), error


class StationaryNoise(IterativeNoise):
    """Noise that is a correlated field, whose root `T` gives `N = T T^T` and `W = T^T N^-1`."""

    field: GridField
    mask: Bool[Array, "*data"]

    @property
    def measured(self) -> Bool[Array, "*data"]:
        return self.mask

    @property
    def std(self) -> Float[Array, ""]:
        return self.field.std

    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        return self._apply_root_transpose(self.apply_precision(y))

    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        return self.field.crop(hartley(self.field.root @ white)) / math.sqrt(white.size)

    @property
    def has_exact_determinant(self) -> Array | bool:
        return all(self.field.grid.periodic) and not self.field.root.blocks and self.mask.all()

    def estimate_logdet(self, key: PRNGKeyArray | None, probe_count: int | None) -> tuple[Array, Array]:
        estimate, exact = super().estimate_logdet, self.has_exact_determinant
        if exact is False:
            return estimate(key, probe_count)

        def sum_spectrum() -> tuple[Array, Array]:
            return 2 * jnp.log(jnp.abs(self.field.root.diagonal)).sum(), jnp.zeros((), self.std.dtype)

        return jax.lax.cond(exact, sum_spectrum, lambda: estimate(key, probe_count))

    def choose_set_count(self, probe_count: int) -> int:
        # After the control variate, a few pixel pairs at the boundary dominate the error. With two sets,
        # their signs coincide too often to estimate it.
        return 4 if probe_count >= 16 else 2

    def apply_correlation(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        std = self.std
        return jnp.where(self.mask, self.colour(self._apply_root_transpose(self.mask * y) / std) / std, y)

    def precondition(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        return self._apply_filter(1 / jax.lax.stop_gradient(self._power), y)

    def apply_control_variate(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        log_power = jnp.log(self._power)
        return self._apply_filter(log_power - log_power.mean(), y)

    def probe_logarithm(self, probe: Inexact[Array, "*data"], tolerance: float) -> LogarithmEstimate:
        # log det C = log det(G C G) - 2 log det G. For G ≈ C^-1/2, both terms need fewer Lanczos steps than
        # C.
        transfer = jax.lax.rsqrt(self._power)

        def apply_root(y: Inexact[Array, "*data"]) -> Array:
            return self._apply_filter(transfer, y)

        whitened = probe_logarithm(
            lambda y: apply_root(self.apply_correlation(apply_root(y))), probe, tolerance
        )
        root = probe_logarithm(apply_root, probe, tolerance / 2)
        return LogarithmEstimate(
            whitened.value - 2 * root.value,
            whitened.entries - 2 * root.entries,
            jnp.maximum(whitened.bias, 2 * root.bias),
        )

    @property
    def _power(self) -> Float[Array, "*modes"]:
        """The eigenvalues of a circulant approximation of `C` on the padded grid."""
        power = (self.field.root.diagonal / self.std) ** 2
        return jnp.maximum(power, jnp.finfo(power.dtype).eps)

    def _apply_filter(
        self, transfer: Float[Array, "*modes"], y: Inexact[Array, "*data"]
    ) -> Inexact[Array, "*data"]:
        modes = transfer * hartley(self.field.pad(self.mask * y))
        return jnp.where(self.mask, self.field.crop(hartley(modes)) / modes.size, y)

    def _apply_root_transpose(self, y: Inexact[Array, "*data"]) -> Array:
        return self.field.root.T @ hartley(self.field.pad(y)) / math.sqrt(self.field.root.diagonal.size)


class OperatorNoise(IterativeNoise):
    """Noise given by a function that applies its covariance. `W` is `N^-1/2`, as a sum of inverses."""

    function: ClosedFunction
    mask: Bool[Array, "*data"]
    typical_std: Float[Array, ""]
    is_complex: bool = eqx.field(static=True)

    @classmethod
    def from_function(
        cls, function: ClosedFunction, mask: Bool[Array, "*data"], template: Inexact[Array, "*data"]
    ) -> "OperatorNoise":
        """Build the noise of the entries in `mask`, for data with the shape and dtype of `template`."""
        probe = jax.random.rademacher(jax.random.key(0), template.shape, template.real.dtype).astype(
            template.dtype
        )
        return cls(
            function,
            mask,
            jnp.sqrt(compute_scale(jnp.mean(probe * function(probe)))),
            jnp.iscomplexobj(template),
        )

    @property
    def measured(self) -> Bool[Array, "*data"]:
        return self.mask

    @property
    def std(self) -> Float[Array, ""]:
        return self.typical_std

    @property
    def probe_dtype(self) -> np.dtype:
        return jnp.result_type(self.std, 1j) if self.is_complex else self.std.dtype

    def whiten(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*white"]:
        def add_quadrature_term(total: Array, node: Array) -> tuple[Array, None]:
            term = _solve_to_precision(
                lambda x: self.apply_correlation(x) + node[0] * x, lambda x: x, self.mask * y / self.std
            )
            return total + node[1] * term, None

        return jax.lax.scan(
            add_quadrature_term, jnp.zeros_like(y), jnp.asarray(_tabulate_inverse_root(self.std.dtype))
        )[0]

    def colour(self, white: Inexact[Array, "*white"]) -> Inexact[Array, "*data"]:
        return self.function(self.whiten(white))

    def apply_correlation(self, y: Inexact[Array, "*data"]) -> Inexact[Array, "*data"]:
        return jnp.where(self.mask, self.function(self.mask * y / self.std) / self.std, y)

    def probe_logarithm(self, probe: Inexact[Array, "*data"], tolerance: float) -> LogarithmEstimate:
        return probe_logarithm(self.apply_correlation, probe, tolerance)


def _tabulate_inverse_root(dtype: np.dtype) -> np.ndarray:
    """Return rows `(s, w)` with `λ^-1/2 = Σ w / (λ + s)` to 2e-5, for `λ` from `eps` of `dtype` to 1e8.

    This is the trapezoid rule for `(2/π) ∫ (λ + t²)^-1 dt`. Its nodes are evenly spaced in `log t` over
    that range of `√λ`, and spread out double-exponentially beyond it.
    """
    low, high, step = math.log(jnp.finfo(dtype).eps) / 2 - 1.5, 10, 0.7
    u = np.arange(low - 2.3, high + 2.7, step)
    below, above = np.exp(low - u), np.exp(u - high)
    t = np.exp(u - below + above)
    return np.c_[t**2, 2 / np.pi * t * (1 + below + above) * step]


def _solve_to_precision(
    matrix: Operator, precondition: Operator, y: Inexact[Array, "*data"]
) -> Inexact[Array, "*data"]:
    """Return `matrix^-1 y` to nearly the working precision, or NaN if CG does not converge."""

    def as_real_operator(operator: Operator) -> Operator:
        return lambda x: flatten(operator(unflatten(y, x)))

    def solve_by_cg(apply: Operator, b: Array) -> Array:
        eps = float(jnp.finfo(b.dtype).eps)
        x, report, _ = solve_cg(
            apply,
            b,
            as_real_operator(precondition),
            atol=jnp.inf,
            rtol=eps**0.7,
            max_steps=MAX_NOISE_CG_STEPS,
            safety_factor=0.5,
        )
        return jnp.where(report.converged | (report.error < eps**0.4 * report.size), x, jnp.nan)

    return unflatten(
        y, jax.lax.custom_linear_solve(as_real_operator(matrix), flatten(y), solve_by_cg, symmetric=True)
    )


@eqx.filter_custom_jvp
def _probe_log_correlation(
    noise: IterativeNoise, probe: Inexact[Array, "*data"], tolerance: float
) -> LogarithmEstimate:
    return noise.probe_logarithm(probe, tolerance)


@_probe_log_correlation.def_jvp
@allow_promotion()
def _probe_log_correlation_jvp(primals: Any, tangents: Any) -> tuple[LogarithmEstimate, Any]:
    """Estimate the derivative as `tr(C^-1 dC)`, since differentiating the Lanczos iteration is unstable."""
    result, (noise, probe, _) = _probe_log_correlation(*primals), primals
    solution = _solve_to_precision(noise.apply_correlation, noise.precondition, probe).conj()
    tangent = eqx.filter_jvp(
        lambda n: jnp.sum(solution * n.apply_correlation(probe)).real, (noise,), tangents[:1]
    )[1]
    zeros = jax.tree.map(jnp.zeros_like, result)
    return result, zeros if tangent is None else zeros._replace(value=tangent)
