"""A Gaussian field whose covariance is known entry by entry: a Kronecker product of one or more factors."""

import itertools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import contract_axis
from jaxinv.fields.grid_field import GridField
from jaxinv.fields.harmonic_root import HarmonicRoot, load_directions
from jaxinv.linalg.sparse_root import SparseRoot
from jaxinv.priors.model import Model
from jaxinv.responses.base import Response
from jaxinv.responses.beam import Beam

MAX_EXACT_SIZE = (
    3072  # of a dense factor of points, whose solve then takes a few seconds; HEALPix at nside 16
)
# The members and the neighbours of a group of noisy data, by dimension. Chosen by the time of solves and
# fits.
GROUP_SHAPES = {1: (8, 16), 2: (16, 48), 3: (16, 112)}

type Locations = Float[Array, "*location coordinate"]
type Kernel = Callable[[Locations, Locations], Float[Array, "*location"]]
"""A pytree of arrays that maps two broadcast arrays of locations to their covariances."""


def get_group_shape(size: int, dimension: int) -> tuple[int, int]:
    """Return the members and the neighbours of each group. Few variables form one group, which is exact."""
    return (size, 0) if size <= MAX_EXACT_SIZE else GROUP_SHAPES[min(dimension, 3)]


class Factor(eqx.Module):
    """One factor, of zero mean, over its flattened values."""

    root: Float[Array, "size size"] | SparseRoot | GridField | HarmonicRoot
    kernel: Kernel
    locations: Float[Array, "size coordinate"]
    scales: Float[Array, " coordinate"]
    """The factors on the coordinates under which adjacent locations are about one apart."""
    shape: tuple[int, ...] = eqx.field(static=True)
    dimension: int = eqx.field(static=True)

    @classmethod
    def from_harmonics(cls, root: HarmonicRoot) -> "Factor":
        """Return the factor on the sphere of `root`."""
        scales = jnp.full(3, (root.space.size / (4 * np.pi)) ** 0.5)
        return cls(root, root.build_kernel(), load_directions(root.space), scales, root.space.shape, 2)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """The shape of its latents."""
        if isinstance(self.root, HarmonicRoot):
            return (len(self.root.amplitudes) ** 2,)
        return self.root.domain.shape if isinstance(self.root, GridField) else self.shape

    def apply_root(self, xi: Array, axis: int) -> Array:
        """Map the flat latents along `axis` to flat values."""
        root = self.root
        if isinstance(root, GridField):
            return jnp.apply_along_axis(lambda x: root(x.reshape(self.latent_shape)).ravel(), axis, xi)
        if isinstance(root, HarmonicRoot):
            return jnp.apply_along_axis(lambda x: root(x), axis, xi)
        if isinstance(root, SparseRoot):  # a batch of loops would copy the values at each iteration
            rows = jnp.moveaxis(xi, axis, -1)
            values = (
                jax.lax.map(lambda x: root(x), rows.reshape(-1, xi.shape[axis])) if xi.ndim > 1 else root(xi)
            )
            return jnp.moveaxis(values.reshape(rows.shape), -1, axis)
        return contract_axis(xi, root, axis)


class ProductKernel(eqx.Module):
    """The product of kernels, each of which reads its own coordinates."""

    kernels: tuple[Kernel, ...]
    widths: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, a: Locations, b: Locations) -> Float[Array, "*location"]:
        edges = itertools.pairwise(np.cumsum([0, *self.widths]).tolist())
        pairs = zip(self.kernels, edges, strict=True)
        return jnp.asarray(math.prod(kernel(a[..., i:j], b[..., i:j]) for kernel, (i, j) in pairs))  # pyright: ignore


class KernelField(Model):
    """`s = mean + (B₁ ⊗ B₂ ⊗ ...) xi`: a prepared field on points or a sphere, or a prepared product."""

    factors: tuple[Factor, ...]
    mean: Float[Array, "*#signal"]
    is_folded: bool = eqx.field(static=True, default=False)
    """Whether it is the prior after a beam."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The signal's shape."""
        return sum((factor.shape for factor in self.factors), ())

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of values of each factor."""
        return tuple(len(factor.locations) for factor in self.factors)

    @property
    def domain(self) -> jax.ShapeDtypeStruct:
        shape = sum((factor.latent_shape for factor in self.factors), ())
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float))

    @property
    def kernel(self) -> Kernel:
        """The covariance of two results of `locate`."""
        return ProductKernel(
            tuple(x.kernel for x in self.factors), tuple(len(x.scales) for x in self.factors)
        )

    @property
    def scales(self) -> Float[Array, " coordinate"]:
        """As for a `Factor`."""
        return jnp.concatenate([factor.scales for factor in self.factors])

    @property
    def dimension(self) -> int:
        """The number of directions in which a value has neighbours."""
        return max(sum(factor.dimension for factor in self.factors), 1)

    def locate(self, index: Int[Array, "*location"]) -> Locations:
        """Return the locations of the values at these flat indices, which are clipped."""
        pairs = zip(self.factors, jnp.unravel_index(index, self.sizes), strict=True)
        return jnp.concatenate([factor.locations[i] for factor, i in pairs], -1)

    def __call__(self, xi: Float[Array, "*latent"]) -> Float[Array, "*signal"]:
        if xi.shape != self.domain.shape:
            raise ValueError(f"xi must have the domain's shape {self.domain.shape}, got {xi.shape}.")
        values = xi.reshape([math.prod(factor.latent_shape) for factor in self.factors])
        for axis, factor in enumerate(self.factors):
            values = factor.apply_root(values, axis)
        return self.mean + values.reshape(self.shape)

    def fold_convolution(self, response: Response) -> "KernelField | None":
        """Return `response(self)` as a field, if `response` is a `Beam` on its harmonics."""
        root = self.factors[0].root
        if len(self.factors) > 1 or not (isinstance(root, HarmonicRoot) and isinstance(response, Beam)):
            return None
        if response.space != root.space:
            return None
        smoothed = HarmonicRoot(
            root.synthesis, root.amplitudes * response.compute_gains(root.space.lmax), root.space
        )
        mean = response(self.compute_centre()) if self.mean.ndim else self.mean
        return KernelField((Factor.from_harmonics(smoothed),), mean, is_folded=True)

    def compute_centre(self) -> Float[Array, "*signal"]:
        return jnp.broadcast_to(self.mean, self.shape)

    def convert_closures(self) -> Model:
        return self


def compute_block(kernel: Kernel, locations: Float[Array, "n coordinate"]) -> Float[Array, "n n"]:
    """Return the covariance matrix of these locations."""
    return kernel(locations[:, None], locations[None])
