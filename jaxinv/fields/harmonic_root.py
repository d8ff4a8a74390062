"""The root and the covariance of a field on the sphere that is a sum of harmonics."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import safe_sqrt
from jaxinv.responses.beam import repeat_over_orders
from jaxinv.spaces.points import convert_to_cartesian
from jaxinv.spaces.sphere import Sphere
from jaxinv.transforms.cubics import evaluate_cubics, fit_cubics
from jaxinv.transforms.spherical import Synthesis, load_synthesis, load_tables
from jaxinv.transforms.spherical_gram import compute_harmonic_gram

INTERVALS_PER_DEGREE = 48  # of the covariance's table, which is then accurate to 2e-7 of the finest harmonics
TABLE_ERROR = 1e-6  # of the variance; a margin over that error


class HarmonicRoot(eqx.Module):
    """`s = Σ amplitudes[ℓ] xi[ℓ² + ℓ + m] Y_ℓm`."""

    synthesis: Synthesis
    amplitudes: Float[Array, " degree"]
    space: Sphere = eqx.field(static=True)

    @classmethod
    def from_power(cls, space: Sphere, cl: Float[Array, " degree"]) -> "HarmonicRoot":
        """Return the root of this angular power spectrum."""
        return cls(load_synthesis(space, space.lmax), safe_sqrt(cl), space)

    def __call__(self, xi: Float[Array, " coefficient"]) -> Float[Array, " pixel"]:
        return self.synthesis(repeat_over_orders(self.amplitudes) * xi)

    def compute_gram(self, weights: Float[Array, " pixel"]) -> Float[Array, "coefficient coefficient"]:
        """Return `B^T diag(weights) B`, where `B` is this root."""
        scales = repeat_over_orders(self.amplitudes)
        return scales[:, None] * compute_harmonic_gram(self.space, self.space.lmax, weights) * scales

    def build_kernel(self) -> jax.tree_util.Partial:
        """Return the covariance of two unit vectors."""
        count, degrees = len(self.amplitudes), np.arange(len(self.amplitudes))
        # `P_ℓ(cos θ) = Σ g[k] g[ℓ - k] cos((ℓ - 2k) θ)`, where `g[k]` is `(2k choose k) / 4^k`.
        g = jnp.asarray(np.cumprod(np.r_[1, 1 - 0.5 / degrees[1:]]))
        rows, columns = jnp.arange(count)[:, None], jnp.arange(count)
        is_term = (columns >= rows) & ((columns - rows) % 2 == 0)
        weights = jnp.where(is_term, g[jnp.abs(columns - rows) // 2] * g[(columns + rows) // 2], 0)
        series = jnp.sum(weights * (2 * degrees + 1) / (4 * np.pi) * self.amplitudes**2, 1) * np.where(
            degrees, 2, 1
        )
        size = INTERVALS_PER_DEGREE * count
        values, slopes = jnp.fft.rfft(jnp.stack([series, degrees * series * np.pi / size]), 2 * size)
        by_angle = fit_cubics(values.real, jnp.diff(values.real), slopes.imag)
        # The table's variable is the difference of two chords, which is as smooth as the angle and faster.
        nodes = np.linspace(0, 1, size + 1)
        values, slopes = jax.jvp(
            lambda x: evaluate_cubics(by_angle, 0.5 + jnp.arcsin((2 * x - 1) / 2**0.5) * (2 / np.pi)),
            (jnp.asarray(nodes),),
            (jnp.full(size + 1, 1 / size),),
        )
        return jax.tree_util.Partial(_evaluate_kernel, fit_cubics(values, jnp.diff(values), slopes))


def _evaluate_kernel(table: Array, a: Array, b: Array) -> Array:
    near, far = (jnp.sqrt(sum((a[..., i] + sign * b[..., i]) ** 2 for i in range(3))) for sign in (-1, 1))
    return evaluate_cubics(table, 0.5 + (near - far) / 4)


def load_directions(space: Sphere) -> Float[Array, "pixel 3"]:
    """Return the unit vector of each flat pixel."""
    return load_tables(_compute_directions, space)


def _compute_directions(space: Sphere) -> Array:
    return convert_to_cartesian(list(space.points.reshape(-1, 2).T), 1.0)
