"""Approximations of `C^-1`, where `C = 1 + J J^T` is the covariance of the whitened data.

Each holds only `capacity` data, which must include all the measured ones. On the others `C` is the identity.
Costs are in the units of `solvers.base`, and are rough estimates from a few solves on two CPU cores.
"""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxinv.core.arrays import matmul
from jaxinv.core.random import make_seed
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.linalg.factor_logdet import WhitenedMatrix, estimate_remainder
from jaxinv.linalg.neighbours import find_groups, rank_points
from jaxinv.linalg.nystrom import sketch_eigenvectors
from jaxinv.linalg.sparse_cholesky import SparseInverseCholesky
from jaxinv.preconditioners.base import PROVEN_SAFETY_FACTOR, Preconditioner
from jaxinv.problem.data_covariance import DataCovariance
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.problem.positions import LocatedData, has_positions
from jaxinv.spaces.grid import Grid
from jaxinv.tracing.batching import map_sequentially

# The members and the neighbours of a group, by the number of axes. Chosen by the time of hard solves.
GROUP_SHAPES = {1: (8, 16), 2: (16, 48), 3: (32, 224)}
COLUMNS_PER_BATCH = 16  # of a dense covariance: a third faster than one
DIAGONAL_PROBE_COUNT = 64  # 18% rms
DENSE_JITTER = 30  # times eps is added to the diagonal, relative to it
MAX_SPARE_ENTRIES = 2**26  # of a sparse factor that serves only a determinant: 0.5 GB in float64
MAX_DENSE_DATA = 8192  # the factor then takes 0.5 GB in float64
NYSTROM_RANK = 768  # the fastest of 256 to 1,280 for tomography at 128²
MAX_NYSTROM_DATA = 2**15  # the rows then take 0.2 GB in float64, and cover too few modes of more data

MULTIGRID_STEP_COST = 1500  # per latent
DATA_STEP_SHARE = 0.25  # a product with `C`, over a step of multigrid CG
VECCHIA_SET_UP_COST, VECCHIA_ENTRY_COST = 1800, 25  # per entry of the factor: to compute it, and to apply it
VECCHIA_STEP_COUNT = 60  # typical of the problems on which multigrid is slow
JACOBI_STEP_COUNT = 300  # likewise, of Fourier masks
NYSTROM_STEP_COUNT = 250  # likewise, of few-angle tomography
NYSTROM_STEP_SHARE = 0.4  # line integrals take a larger share of a step than `DATA_STEP_SHARE`
CHOLESKY_COST, TRIANGLE_ENTRY_COST = 0.2, 30


class DataPreconditioner(Preconditioner):
    """A preconditioner on whitened data, with a known determinant."""

    is_speculative: ClassVar[bool] = False
    """Whether only a trial solve shows that it suits the problem."""

    @classmethod
    @abc.abstractmethod
    def estimate_cost(cls, system: LinearSystem, capacity: int, solve_count: int) -> float:
        """Return the cost of the set-up and of `solve_count` solves."""

    @classmethod
    @abc.abstractmethod
    def build(cls, system: LinearSystem, capacity: int) -> Self:
        """Return the preconditioner for `system`."""

    @abc.abstractmethod
    def estimate_logdet(
        self, system: LinearSystem, key: Key[Array, ""], probe_count: int | None
    ) -> tuple[Array, Array]:
        """Return `log det C` and its standard error."""


class VecchiaPreconditioner(DataPreconditioner):
    """`U^T U`, for a sparse inverse Cholesky factor `U` of data that have positions."""

    index: Int[Array, " capacity"]
    """The data in the factor's order."""
    factor: SparseInverseCholesky

    @classmethod
    def estimate_cost(cls, system: LinearSystem, capacity: int, solve_count: int) -> float:
        width = sum(get_group_shape(system))
        step_cost = DATA_STEP_SHARE * estimate_step_cost(system) + VECCHIA_ENTRY_COST * capacity * width
        return VECCHIA_SET_UP_COST * capacity * width + solve_count * VECCHIA_STEP_COUNT * step_cost

    @classmethod
    def build(cls, system: LinearSystem, capacity: int) -> Self:
        field, data = system.source, LocatedData.from_system(system)
        assert isinstance(field, GridField)
        lags, is_measured = field.compute_lag_covariance(), data.gains != 0
        scales = _compute_axis_scales(lags)
        index = rank_points(data.positions * scales, is_measured)[:capacity]
        points = _wrap_periodic_axes(field.grid, data.positions[index], scales)
        groups = find_groups(points, is_measured.sum(), *get_group_shape(system))
        ranked = data.select(index)
        factor = SparseInverseCholesky(groups, capacity, lambda i: ranked.compute_covariance(lags, i))
        return cls(index, factor, route="vecchia-cg", safety_factor=PROVEN_SAFETY_FACTOR)

    @classmethod
    def from_data_covariance(cls, system: LinearSystem) -> Self:
        """Return the preconditioner for a system that `has_data_covariance`."""
        data, size = DataCovariance.from_system(system), system.data_size
        factor = SparseInverseCholesky(data.find_groups(), size, data.compute_block)
        return cls(jnp.arange(size), factor, route="vecchia-cg", safety_factor=PROVEN_SAFETY_FACTOR)

    def apply_root(self, residual: Float[Array, " data"]) -> Float[Array, "group member"]:
        """Return `U r`."""
        return self.factor.apply(residual[self.index])

    def apply_root_transpose(self, y: Float[Array, "group member"], size: int) -> Float[Array, " data"]:
        """Return `U^T y`, among `size` data."""
        return jnp.zeros(size).at[self.index].set(self.factor.apply_transpose(y), unique_indices=True)

    def __call__(self, residual: Float[Array, " data"], /) -> Float[Array, " data"]:
        result = self.apply_root_transpose(self.apply_root(residual), len(residual))
        return jnp.where(result == 0, residual, result)

    def estimate_logdet(
        self, system: LinearSystem, key: Key[Array, ""], probe_count: int | None
    ) -> tuple[Array, Array]:
        def apply_whitened(y: Array) -> Array:
            return self.apply_root(
                system.apply_data_covariance(self.apply_root_transpose(y, system.data_size))
            )

        factor = self.factor
        matrix = WhitenedMatrix(
            apply_whitened, factor.is_row_used, factor.size, factor.trace, factor.trace_error
        )
        remainder, error = estimate_remainder(matrix, make_seed(key), probe_count)
        return factor.log_determinant + remainder, error


class JacobiPreconditioner(DataPreconditioner):
    """The inverse of `diag(C)`. Distinct Fourier modes of a stationary field are nearly uncorrelated."""

    is_speculative: ClassVar[bool] = True
    diagonal: Float[Array, " data"]

    @classmethod
    def estimate_cost(cls, system: LinearSystem, capacity: int, solve_count: int) -> float:
        # More data than latents are linearly dependent, and so are frequencies off the lattice, whose
        # response has a fast normal operator. A diagonal describes neither.
        is_dependent = capacity > system.latent.size or any(term.fast_normal for term in system.terms)
        step_count = JACOBI_STEP_COUNT * (20 if is_dependent else 1)
        return (
            (DIAGONAL_PROBE_COUNT + solve_count * step_count) * DATA_STEP_SHARE * estimate_step_cost(system)
        )

    @classmethod
    def build(cls, system: LinearSystem, capacity: int) -> Self:
        data = jax.ShapeDtypeStruct((system.data_size,), system.latent.dtype)
        diagonal = 1 + estimate_diagonal(system.apply_adjoint, data, DIAGONAL_PROBE_COUNT)
        return cls(diagonal, route="data-jacobi-cg", safety_factor=PROVEN_SAFETY_FACTOR)

    def __call__(self, residual: Float[Array, " data"], /) -> Float[Array, " data"]:
        return residual / self.diagonal

    def estimate_logdet(
        self, system: LinearSystem, key: Key[Array, ""], probe_count: int | None
    ) -> tuple[Array, Array]:
        root = jax.lax.rsqrt(self.diagonal)
        remainder, error = _estimate_scaled_logdet(system, lambda y: root * y, key, probe_count)
        return jnp.log(self.diagonal).sum() + remainder, error


class NystromPreconditioner(DataPreconditioner):
    """The inverse of `C` on a randomised basis of its largest eigenvalues, and a constant on the rest.

    It suits data whose spectrum falls steeply and which have no sparse factor, such as line integrals.
    """

    is_speculative: ClassVar[bool] = True
    index: Int[Array, " capacity"]
    vectors: Float[Array, "rank capacity"]
    gains: Float[Array, " rank"]
    """The factor along each vector, which lowers its eigenvalue to the least among them."""

    @classmethod
    def estimate_cost(cls, system: LinearSystem, capacity: int, solve_count: int) -> float:
        product_count = NYSTROM_RANK + solve_count * NYSTROM_STEP_COUNT
        return product_count * NYSTROM_STEP_SHARE * estimate_step_cost(system)

    @classmethod
    def build(cls, system: LinearSystem, capacity: int) -> Self:
        index = jnp.argsort(~system.is_measured)[:capacity]

        def apply_signal_covariance(y: Array) -> Array:
            data = jnp.zeros(system.data_size).at[index].set(y, unique_indices=True)
            return system.apply_jacobian(system.apply_adjoint(data))[index]

        vectors, values = sketch_eigenvectors(apply_signal_covariance, capacity, NYSTROM_RANK)
        least = jnp.min(values, where=values > 0, initial=values[-1])
        gains = jnp.minimum((1 + least) / (1 + values), 1)
        return cls(index, vectors, gains, route="nystrom-cg", safety_factor=PROVEN_SAFETY_FACTOR)

    def __call__(self, residual: Float[Array, " data"], /) -> Float[Array, " data"]:
        return self._scale_vectors(self.gains, residual)

    def _scale_vectors(self, gains: Float[Array, " rank"], y: Float[Array, " data"]) -> Float[Array, " data"]:
        change = matmul((gains - 1) * matmul(self.vectors, y[self.index]), self.vectors)
        return y.at[self.index].add(change, unique_indices=True)

    def estimate_logdet(
        self, system: LinearSystem, key: Key[Array, ""], probe_count: int | None
    ) -> tuple[Array, Array]:
        apply_root = functools.partial(self._scale_vectors, jnp.sqrt(self.gains))
        remainder, error = _estimate_scaled_logdet(system, apply_root, key, probe_count)
        return remainder - jnp.log(self.gains).sum(), error


class CholeskyPreconditioner(DataPreconditioner):
    """The inverse of `C` itself, which takes one product with `J J^T` for each datum to form."""

    index: Int[Array, " capacity"]
    root: Float[Array, "capacity capacity"]
    """The upper triangular Cholesky factor."""

    @classmethod
    def estimate_cost(cls, system: LinearSystem, capacity: int, solve_count: int) -> float:
        product_cost = DATA_STEP_SHARE * estimate_step_cost(system)
        solve_cost = 4 * product_cost + TRIANGLE_ENTRY_COST * capacity**2
        return capacity * product_cost + CHOLESKY_COST * capacity**3 + solve_count * solve_cost

    @classmethod
    def build(cls, system: LinearSystem, capacity: int) -> Self:
        index, size = jnp.argsort(~system.is_measured)[:capacity], system.data_size
        batch_size = min(COLUMNS_PER_BATCH, capacity)

        def compute_row(i: Array) -> Array:
            unit = jax.nn.one_hot(i, size)
            row = system.apply_data_covariance(unit)
            return (row * (1 + DENSE_JITTER * jnp.finfo(row.dtype).eps * unit))[index]

        padded = jnp.pad(index, (0, -capacity % batch_size))
        matrix = jax.lax.map(compute_row, padded, batch_size=batch_size)[:capacity]
        root = jnp.linalg.cholesky(matrix, upper=True, symmetrize_input=False)
        return cls(index, root, route="cholesky-cg", safety_factor=PROVEN_SAFETY_FACTOR)

    def __call__(self, residual: Float[Array, " data"], /) -> Float[Array, " data"]:
        solution = jax.scipy.linalg.cho_solve((self.root.T, True), residual[self.index])
        return residual.at[self.index].set(solution, unique_indices=True)

    def estimate_logdet(
        self, system: LinearSystem, key: Key[Array, ""], probe_count: int | None
    ) -> tuple[Array, Array]:
        """The error is that of rounding each diagonal entry, which is divided by its pivot."""
        pivots, entries = jnp.diagonal(self.root) ** 2, jnp.sum(self.root**2, 0)
        return jnp.log(pivots).sum(), 2 * DENSE_JITTER * jnp.finfo(pivots.dtype).eps * jnp.sum(
            entries / pivots
        )


def list_data_preconditioners(system: LinearSystem, capacity: int) -> list[type[DataPreconditioner]]:
    """Return the classes that apply to `capacity` data of `system`, from the weakest to the strongest."""
    if has_positions(system):
        return [VecchiaPreconditioner]
    may_be_fourier = any(jnp.iscomplexobj(term.innovation) for term in system.terms)
    applies = {
        NystromPreconditioner: 2 * NYSTROM_RANK < capacity <= MAX_NYSTROM_DATA and not may_be_fourier,
        JacobiPreconditioner: may_be_fourier,
        CholeskyPreconditioner: capacity <= MAX_DENSE_DATA,
    }
    return [kind for kind in applies if applies[kind]]


def estimate_sparse_logdet(
    system: LinearSystem, key: Key[Array, ""], probe_count: int | None
) -> tuple[Array, Array]:
    """Return `log det C` and its standard error, with no derivative, for a system that `has_positions`."""

    def estimate(system: LinearSystem, key: Array) -> tuple[Array, Array]:
        return VecchiaPreconditioner.build(system, system.data_size).estimate_logdet(system, key, probe_count)

    return map_sequentially(estimate)(jax.lax.stop_gradient(system), key)


def has_small_sparse_factor(system: LinearSystem) -> bool:
    """Return whether the data have positions, and are few enough for a factor beside another solver."""
    return has_positions(system) and system.data_size * sum(get_group_shape(system)) <= MAX_SPARE_ENTRIES


def estimate_step_cost(system: LinearSystem) -> float:
    """Return the cost of one step of multigrid CG in latent space."""
    return MULTIGRID_STEP_COST * system.latent.size


def get_group_shape(system: LinearSystem) -> tuple[int, int]:
    """Return the members and the neighbours of a group of a sparse factor."""
    return GROUP_SHAPES[min(max(sum(n > 1 for n in system.source.grid.shape), 1), 3)]  # pyright: ignore


def _estimate_scaled_logdet(
    system: LinearSystem, apply_root: Callable[[Array], Array], key: Key[Array, ""], probe_count: int | None
) -> tuple[Array, Array]:
    """Return `log det(U C U)` and its standard error, for a symmetric `U` that leaves the trace unknown."""
    size = system.data_size
    matrix = WhitenedMatrix(
        lambda y: apply_root(system.apply_data_covariance(apply_root(y))),
        system.is_measured,
        size,
        size,
        1e3 * size,
    )
    return estimate_remainder(matrix, make_seed(key), probe_count)


def _wrap_periodic_axes(grid: Grid, positions: Array, scales: Array) -> Float[Array, "point coordinate"]:
    """Return scaled coordinates in which each periodic axis is a circle."""
    columns = []
    for x, scale, n, is_periodic in zip(positions.T, scales, grid.shape, grid.periodic, strict=True):
        radius = n / (2 * np.pi)
        columns += (
            [scale * radius * f(x / radius) for f in (jnp.cos, jnp.sin)] if is_periodic else [scale * x]
        )
    return jnp.stack(columns, 1)


def _compute_axis_scales(lags: Float[Array, " *lag"]) -> Float[Array, " axis"]:
    """Return the rms difference of adjacent pixels along each axis, which makes distances isotropic."""
    centre = tuple(n // 2 for n in lags.shape)
    adjacent = jnp.stack([lags[*centre[:a], centre[a] + 1, *centre[a + 1 :]] for a in range(lags.ndim)])
    scales = jnp.sqrt(jnp.maximum(1 - adjacent / lags[centre], 0) + 100 * jnp.finfo(lags.dtype).eps)
    return jnp.nan_to_num(scales / scales.max(), nan=1)
