"""A correlated field on a grid, with its spectrum evaluated."""

import math
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int

from jaxinv.core.arrays import compute_scale, contract_axis, infer_shapes, norm, reshape_along_axis
from jaxinv.fields.base import Field
from jaxinv.fields.block_root import compute_pixel_variances
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.frames import gather_entries
from jaxinv.priors.model import Model
from jaxinv.responses.base import Response
from jaxinv.spaces.embedding import EmbeddingAxis, RefinedGrid, compute_latent_shape, embed_grid
from jaxinv.spaces.grid import Grid
from jaxinv.spectra.base import compute_pixel_variance
from jaxinv.transforms.hartley import convolve_modes, hartley


class GridModel(Model):
    """A model whose latents are the Hartley modes of a padded grid."""

    grid: eqx.AbstractVar[Grid]

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        shape = compute_latent_shape(self.grid)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))


class GridField(GridModel, Field):
    """A correlated field with its spectrum evaluated: the padded field has modes `root @ xi`."""

    grid: Grid
    root: BlockDiagonal
    mean: Float[Array, "*#grid"]  # pyright: ignore
    amplitude: Float[Array, "*frequency"]
    transfer: Complex[Array, "*grid"] | None = None
    """The `fftn` of a kernel that the field, but not its mean, is convolved with."""

    def __call__(self, xi: Float[Array, "*latent"]) -> Float[Array, "*grid"]:
        if xi.shape != self.domain.shape:
            raise ValueError(f"xi must have the domain's shape {self.domain.shape}, got {xi.shape}.")
        modes = self.root @ xi if self.transfer is None else convolve_modes(self.transfer, self.root @ xi)
        return self.mean + self.crop(hartley(modes)) / math.sqrt(xi.size)

    def fold_convolution(self, response: Response) -> "GridField | None":
        """Return `response(self)` as a field if `response` is a real convolution on a periodic grid."""
        transfer = None if self.root.blocks else response.transfer(self.grid.shape)
        if transfer is None or jnp.iscomplexobj(infer_shapes(response, self.compute_centre())):
            return None
        mean = response(self.compute_centre()) if self.mean.ndim else transfer.ravel()[0].real * self.mean
        return GridField(
            self.grid,
            self.root,
            mean,
            self.amplitude,
            transfer if self.transfer is None else transfer * self.transfer,
        )

    @property
    def space(self) -> Grid:
        return self.grid

    @property
    def is_heavily_padded(self) -> bool:
        return isinstance(self.grid, RefinedGrid)

    def transform_probe(self, values: Float[Array, "*latent"]) -> Float[Array, "*latent"]:
        return hartley(values) / math.sqrt(values.size)

    def find_dominant_modes(self, count: int) -> Int[Array, " mode"]:
        root, shape = jax.lax.stop_gradient(self.root), self.domain.shape
        stds = jnp.abs(root.diagonal)
        for columns, block in zip(root.columns, root.blocks, strict=True):
            stds = columns.scatter_coordinates(stds, norm(block, axis=1))
        max_mode = max(math.ceil((16 * count) ** (1 / len(shape)) / 2), 1)
        axes = (np.unique(np.arange(-max_mode, max_mode + 1) % size) for size in shape)
        low_modes = np.ravel_multi_index(np.ix_(*axes), shape).ravel()
        return jnp.asarray(low_modes)[
            jax.lax.top_k(gather_entries(stds, low_modes), min(count, len(low_modes)))[1]
        ]

    def get_offset_mode(self) -> tuple[Float[Array, ""] | int, Float[Array, ""]] | None:
        if self.root.blocks:
            return None
        gain = 1 if self.transfer is None else self.transfer.ravel()[0].real
        return gain, self.root.diagonal.ravel()[0] / math.sqrt(self.grid.size)

    @property
    def unit(self) -> Float[Array, ""]:
        """A constant of the order of the amplitude, which makes the field dimensionless."""
        return compute_scale(self.amplitude)

    @property
    def std(self) -> Float[Array, ""]:
        """The standard deviation of each pixel, before any convolution."""
        return self.unit * jnp.sqrt(compute_pixel_variance(self.grid, (self.amplitude / self.unit) ** 2))

    def compute_pixel_std(self) -> Float[Array, "*grid"]:
        """Return `std` with its small variation among the pixels, which a subtraction would magnify."""
        variances = compute_pixel_variances(embed_grid(self.grid), (self.amplitude / self.unit) ** 2)
        return self.unit * jnp.sqrt(self.crop(variances))

    def compute_lag_covariance(self) -> Float[Array, "*lag"]:
        """Return the covariance over `unit²` at the lags from `-n` to `n` along each axis.

        It is the sum of waves that the embedding approximates, so it is exactly stationary and positive.
        """
        power = (self.amplitude / self.unit) ** 2
        power = power if self.transfer is None else power * jnp.abs(self.transfer) ** 2
        for dim, (axis, pixel_count) in enumerate(self._zip_axes()):
            lags = np.arange(-pixel_count, pixel_count + 1)
            lattice, nodes = jnp.split(
                power * reshape_along_axis(axis.weights, dim, power.ndim), [axis.size], dim
            )
            power = jnp.take(jnp.fft.fft(lattice, axis=dim), lags % axis.size, dim)
            if nodes.size:
                phases = 2 * np.pi * jnp.asarray(lags)[:, None] * axis.frequencies[axis.size :]
                power += contract_axis(nodes, jnp.exp(-1j * phases), dim)
        return power.real

    def compute_centre(self) -> Float[Array, "*grid"]:
        return jnp.broadcast_to(self.mean, self.grid.shape)

    def crop(self, padded: Inexact[Array, "*latent"]) -> Inexact[Array, "*grid"]:
        """Return the unpadded pixels of `padded`."""
        return padded[
            tuple(slice(axis.start, axis.start + pixel_count) for axis, pixel_count in self._zip_axes())
        ]

    def pad(self, signal: Inexact[Array, "*grid"]) -> Inexact[Array, "*latent"]:
        """Return `signal` zero-padded to the latent shape. This is the adjoint of `crop`."""
        return jnp.pad(
            signal,
            [(axis.start, axis.size - pixel_count - axis.start) for axis, pixel_count in self._zip_axes()],
        )

    def _zip_axes(self) -> Iterator[tuple[EmbeddingAxis, int]]:
        """Return each padded axis with its unpadded pixel count."""
        return zip(embed_grid(self.grid), self.grid.shape, strict=True)
