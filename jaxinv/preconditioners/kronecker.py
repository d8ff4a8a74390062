"""The inverse of `A = 1 + ⊗ B_i^T W_i B_i`, for a product field whose weights are a product too.

Each dense factor is diagonalised. If one factor is a large grid, each mode of the others leaves a problem on
that grid alone, which is diagonal in Hartley modes or gets a multigrid of its own.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxinv.core.arrays import compute_scale, contract_axis, get_shapes, matmul
from jaxinv.fields.grid_field import GridField
from jaxinv.fields.kernel_field import KernelField
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.preconditioners.base import PROBED_SAFETY_FACTOR, PROVEN_SAFETY_FACTOR, Preconditioner
from jaxinv.preconditioners.field_multigrid import FieldMultigrid, WeightedField
from jaxinv.preconditioners.normal_form import NormalForm
from jaxinv.problem.indexed_data import IndexedData, has_indexed_data
from jaxinv.problem.linear_system import LinearSystem

MAX_CONTRAST = 16  # of the weights over their separable part, up to which CG takes few steps
WEIGHT_PROBE_COUNT = 8  # the weights are then averaged over all other factors


def has_kronecker_structure(system: LinearSystem) -> bool:
    """Return whether the prior is a product of dense factors, and perhaps one on a large grid."""
    field = system.source
    if not isinstance(field, KernelField) or len(field.factors) < 2:
        return False
    large = [factor.root for factor in field.factors if not isinstance(factor.root, jax.Array)]
    return len(large) <= 1 and all(isinstance(root, GridField) for root in large)


class SeparableWeights(eqx.Module):
    """The product that has the same sums over all factors but one as the data's weights."""

    field: KernelField
    parts: tuple[Float[Array, " _size"], ...]
    is_close: Bool[Array, ""]
    """Whether the product is within `MAX_CONTRAST` of the weights."""
    is_exact: Bool[Array, ""]
    """Whether `A` is diagonal in the factors' eigenvectors."""
    is_proven: bool = eqx.field(static=True)

    def __init__(self, system: LinearSystem) -> None:
        assert isinstance(system.source, KernelField)
        self.field, self.is_proven = system.source, has_indexed_data(system)
        weights = _measure_weights(system, self.field).reshape(self.field.sizes)
        mean, axes = compute_scale(weights.mean()), range(weights.ndim)
        parts = [weights.mean([other for other in axes if other != axis]) / mean for axis in axes]
        self.parts = (parts[0] * mean, *parts[1:])
        product = _multiply_outer(self.parts)
        ratios = jnp.where(product > 0, weights / product, 1)
        self.is_close, tolerance = (
            ratios.max() <= MAX_CONTRAST * ratios.min(),
            300 * jnp.finfo(ratios.dtype).eps,
        )
        self.is_exact = self.is_proven & (jnp.ptp(ratios) <= tolerance)
        for factor, part in zip(self.field.factors, self.parts, strict=True):
            if isinstance(factor.root, GridField):
                self.is_exact &= (not factor.root.root.blocks) & (jnp.ptp(part) <= tolerance * part.max())


def _measure_weights(system: LinearSystem, field: KernelField) -> Float[Array, "*signal"]:
    """Return the diagonal of `R^H N^-1 R`."""
    if has_indexed_data(system):
        return IndexedData.from_system(system).compute_weights()
    return estimate_diagonal(
        system.respond,
        get_shapes(field.compute_centre()),
        WEIGHT_PROBE_COUNT,
    )


def _multiply_outer(vectors: tuple[Array, ...] | list[Array]) -> Array:
    return functools.reduce(lambda a, b: a[..., None] * b, vectors)


class KroneckerPreconditioner(Preconditioner):
    """`V M V^T`, where `V` is the Kronecker product of the `bases`."""

    bases: tuple[Float[Array, "size size"] | None, ...]
    """The eigenvectors of each dense factor."""
    eigenvalues: Float[Array, "*latent"]
    """Of `A - 1`, if `is_exact`."""
    is_exact: Bool[Array, ""]
    multigrids: FieldMultigrid | None
    """One for each mode of the dense factors."""

    @classmethod
    def build(cls, weights: SeparableWeights, needs_multigrid: bool = True) -> "KroneckerPreconditioner":
        """Return the preconditioner for these `weights`."""
        bases, spectra, large = [], [], None
        for factor, part in zip(weights.field.factors, weights.parts, strict=True):
            if isinstance(root := factor.root, GridField):
                basis, spectrum, large = None, root.root.diagonal.ravel() ** 2 * part.mean(), (root, part)
            else:
                assert isinstance(root, jax.Array)
                spectrum, basis = jnp.linalg.eigh(matmul(root.T * part, root))
            bases.append(basis)
            spectra.append(jnp.maximum(spectrum, 0))
        multigrids = None
        if large is not None and needs_multigrid:
            field, weight = large[0], large[0].pad(large[1].reshape(large[0].grid.shape)) * large[0].unit ** 2
            gains = _multiply_outer([x for x, basis in zip(spectra, bases, strict=True) if basis is not None])
            multigrids = jax.lax.map(
                lambda gain: WeightedField(field, NormalForm(gain * weight, None, True)).build_multigrid(),
                gains.ravel(),
            )
        safety_factor = PROVEN_SAFETY_FACTOR if weights.is_proven else PROBED_SAFETY_FACTOR
        return cls(
            tuple(bases),
            _multiply_outer(spectra),
            weights.is_exact,
            multigrids,
            route="kronecker-cg",
            safety_factor=safety_factor,
        )

    def __call__(self, residual: Float[Array, " latent"], /) -> Float[Array, " latent"]:
        modes = residual.reshape(self.eigenvalues.shape)
        for axis, basis in enumerate(self.bases):
            modes = modes if basis is None else contract_axis(modes, basis.T, axis)
        if self.multigrids is None:
            modes = self._divide_modes(modes)
        else:
            modes = jax.lax.cond(
                self.is_exact, lambda x: self._divide_modes(x), lambda x: self._apply_multigrids(x), modes
            )
        for axis, basis in enumerate(self.bases):
            modes = modes if basis is None else contract_axis(modes, basis, axis)
        return modes.ravel()

    def _divide_modes(self, modes: Array) -> Array:
        return modes / (1 + self.eigenvalues)

    def _apply_multigrids(self, modes: Array) -> Array:
        axis = [basis is None for basis in self.bases].index(True)
        rows = jnp.moveaxis(modes, axis, -1)
        results = jax.lax.map(
            lambda pair: pair[0](pair[1]), (self.multigrids, rows.reshape(-1, rows.shape[-1]))
        )
        return jnp.moveaxis(results.reshape(rows.shape), -1, axis)

    def compute_exact_std(self, field: KernelField) -> Float[Array, "*signal"]:
        """Return the posterior σ of `field`, if `is_exact`."""
        variances = 1 / (1 + self.eigenvalues)
        for axis, (factor, basis) in enumerate(zip(field.factors, self.bases, strict=True)):
            if isinstance(factor.root, GridField):
                power = factor.root.root.diagonal.reshape(1, -1) ** 2
                variances = contract_axis(variances, power / power.size, axis)
            else:
                variances = contract_axis(variances, matmul(factor.root, basis) ** 2, axis)  # pyright: ignore
        return jnp.broadcast_to(jnp.sqrt(variances), field.sizes).reshape(field.shape)
