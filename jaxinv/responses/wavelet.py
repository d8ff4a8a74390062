"""The orthogonal wavelet transform of Daubechies."""

import functools
import math
import operator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxinv.core.arrays import as_array
from jaxinv.core.compilation import jit
from jaxinv.responses.base import Response

MAX_ORDER = 10  # the filter's roots are accurate to 1e-12 up to it


class Wavelet(Response):
    """An orthogonal, periodic wavelet transform along all axes. The coefficients have the signal's shape.

    Each level splits the leading corner of the array in two along each axis whose length there is even: first
    the smooth half, and then the details.

    Args:
        order: The number of vanishing moments, from 1, which is Haar's wavelet, to 10. Defaults to 2.
        levels: The most levels. By default as many as the shape allows.

    Raises:
        ValueError: If `order` or `levels` is out of range or, in a call, no axis has an even length.
    """

    order: int = eqx.field(static=True)
    levels: int | None = eqx.field(static=True)

    def __init__(self, order: int = 2, levels: int | None = None) -> None:
        self.order, self.levels = operator.index(order), levels and operator.index(levels)
        if not 1 <= order <= MAX_ORDER or (levels is not None and levels < 1):
            raise ValueError(
                f"order must be from 1 to {MAX_ORDER} and levels positive, got {order} and {levels}."
            )

    def __call__(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*grid"]:
        """Return the coefficients of `signal`."""
        signal = as_array(signal, "signal")
        if all(n % 2 for n in signal.shape):
            raise ValueError(
                f"Wavelet needs an axis of even length, got shape {signal.shape}. Enlarge the signal."
            )
        return _transform_levels(signal, self.order, self.levels or signal.size)


@functools.cache
def _compute_filter(order: int) -> Float[np.ndarray, " tap"]:
    """Return the smoothing filter of least phase, by spectral factorisation."""
    y = np.roots([math.comb(order - 1 + k, k) for k in reversed(range(order))]).astype(complex)
    roots = 1 - 2 * y + 2 * np.sqrt(y * (y - 1))
    taps = np.poly(np.r_[-np.ones(order), np.where(np.abs(roots) < 1, roots, 1 / roots)]).real
    return taps / np.linalg.norm(taps)


@jit(static_argnums=(1, 2))
def _transform_levels(x: Array, order: int, level_count: int) -> Array:
    axes, taps = [axis for axis, n in enumerate(x.shape) if n % 2 == 0], _compute_filter(order)
    if not axes or not level_count:
        return x
    for axis in axes:
        rows = jnp.moveaxis(x, axis, 0)
        wrapped = jnp.pad(rows, [(0, len(taps) - 2)] + [(0, 0)] * (x.ndim - 1), "wrap")
        shifted = [wrapped[k : k + len(rows) - 1 : 2] for k in range(len(taps))]
        filters = taps.tolist(), (taps[::-1] * (-1) ** np.arange(len(taps))).tolist()
        halves = [jnp.asarray(sum(map(operator.mul, weights, shifted))) for weights in filters]
        x = jnp.moveaxis(jnp.concatenate(halves), 0, axis)
    corner = tuple(slice(n // 2 if axis in axes else n) for axis, n in enumerate(x.shape))
    return x.at[corner].set(_transform_levels(x[corner], order, level_count - 1))
