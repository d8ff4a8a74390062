"""Find the normal form `R^H N^-1 R ≈ K^H W K` on a field's grid: `K` a convolution, `W` a weight per pixel.

It is read from the response where its operations prove it, and probed otherwise. It serves only to
precondition, so a wrong form costs steps and not accuracy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import (
    PyTree,
    compute_scale,
    flatten,
    get_shapes,
    norm,
    reshape_along_axis,
)
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.problem.linear_system import SensorTerm
from jaxinv.tracing.adjoints import build_adjoint
from jaxinv.tracing.linearity import Linearity, classify_linearity
from jaxinv.transforms.hartley import compute_fft, hartley


class NormalForm(NamedTuple):
    """The normal form on the padded grid, for the field divided by its `unit`."""

    weight: Array
    gain: Array | None
    """The size of `K` at each frequency, or None for the identity."""
    is_proven: bool
    """Whether the form was read from the response's operations, and not probed."""
    is_nonlocal: Array | bool = False
    """The data couple pixels that are far apart, which the form only approximates."""

    def adapt_to_multigrid(self) -> "NormalForm":
        """Replace a wide `K` by its mean gain where there are gaps, into which it would spread weight."""
        if self.gain is None:
            return self
        is_flattened = self.is_nonlocal & (jnp.mean(self.weight < 0.05 * self.weight.mean()) > 0.1)
        weight = self.weight * jnp.where(is_flattened, jnp.mean(self.gain**2), 1)
        return self._replace(weight=weight, gain=jnp.where(is_flattened, 1, self.gain))


def find_normal_form(
    field: GridField, terms: tuple[SensorTerm, ...], embed: Callable[[Array], PyTree] | None = None
) -> NormalForm:
    """Return the form of all sensors together. `embed` maps this field's values to the whole signal."""
    forms = [_find_sensor_form(field, term, embed) for term in terms]
    weight = jnp.asarray(sum(form.weight for form in forms))
    if len(forms) == 1 or all(form.gain is None for form in forms):
        return forms[0]._replace(weight=weight)
    fractions = [form.weight.mean() / compute_scale(weight.mean()) for form in forms]
    powers = [1 if form.gain is None else form.gain**2 for form in forms]
    power = sum(fraction * power for fraction, power in zip(fractions, powers, strict=True))
    return NormalForm(weight, jnp.sqrt(power), False, jnp.array([form.is_nonlocal for form in forms]).any())


def _find_sensor_form(
    field: GridField, term: SensorTerm, embed: Callable[[Array], PyTree] | None
) -> NormalForm:
    ones = jnp.ones(field.grid.shape)

    def embed_scaled(s: Array) -> PyTree:
        return field.unit * s if embed is None else embed(field.unit * s)

    def apply_normal(s: Array) -> Array:
        return build_adjoint(embed_scaled, ones)(term.apply_normal(embed_scaled(s)))

    if classify_linearity(lambda s: term.predict_whitened(embed_scaled(s)), ones) <= Linearity.POINTWISE:
        return NormalForm(field.pad(apply_normal(ones)), None, True)
    return _probe_form(field, apply_normal, lambda s: flatten(term.predict_whitened(embed_scaled(s))))


def _probe_form(
    field: GridField, apply_normal: Callable[[Array], Array], predict_whitened: Callable[[Array], Array]
) -> NormalForm:
    shape = field.grid.shape
    ones = jnp.ones(shape)
    row_sums = apply_normal(ones)

    # The kernel about one well-measured pixel, near the centre, represents all pixels.
    window = math.prod(
        reshape_along_axis(jnp.hanning(n + 2)[1:-1] ** 0.1, a, len(shape)) for a, n in enumerate(shape)
    )
    diagonal = estimate_diagonal(predict_whitened, get_shapes(ones), 4)
    are_sums_usable = jnp.sum(jnp.abs(row_sums)) >= 0.5 * jnp.sum(diagonal)
    are_sums_usable &= jnp.sum(jnp.maximum(-row_sums, 0)) <= 0.02 * jnp.sum(row_sums)
    weight = jnp.where(are_sums_usable, jnp.maximum(row_sums, 0), diagonal)
    pixel = jnp.arange(ones.size).reshape(shape) == jnp.argmax(weight * window)
    kernel, pixel = field.pad(apply_normal(pixel * ones)), field.pad(pixel)
    kernel = jnp.roll(
        kernel, -jnp.stack(jnp.unravel_index(jnp.argmax(pixel), pixel.shape)), range(len(shape))
    )
    # The kernel may be cut off at the edges; a taper keeps its spectrum smooth.
    lags = (jnp.fft.fftfreq(size, n / size) for size, n in zip(kernel.shape, shape, strict=True))
    taper = math.prod(
        reshape_along_axis(jnp.exp(-12.5 * lag**2), a, len(shape)) for a, lag in enumerate(lags)
    )
    is_cyclic = not field.root.blocks and _is_periodic_convolution(apply_normal, kernel)
    taper = jnp.where(is_cyclic, 1, taper)
    is_nonlocal = jnp.sum(jnp.abs(kernel) * (taper < 0.5)) > 0.1 * jnp.sum(jnp.abs(kernel))
    power = jnp.abs(compute_fft(kernel * taper))
    level = compute_scale(jnp.where(are_sums_usable, power.ravel()[0], power.mean()))
    return NormalForm(
        field.pad(jnp.where(is_cyclic, level, weight)), jnp.sqrt(power / level), False, is_nonlocal
    )


def _is_periodic_convolution(apply_normal: Callable[[Array], Array], kernel: Array) -> Array:
    """Return whether the operator is a periodic convolution with `kernel`, as for a mask on Fourier modes."""
    signs = draw_signs(FIXED_SEED, 0, kernel.shape, kernel.dtype)
    actual = hartley(apply_normal(signs))
    return norm(actual - hartley(kernel) * hartley(signs)) < 1e-3 * norm(actual)
