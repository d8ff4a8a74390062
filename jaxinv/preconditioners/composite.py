"""A preconditioner for priors of several parts: fields, and a few other unknowns such as a trend.

Parts that the data see only together make `A` nearly singular relative to its diagonal blocks. So
fields on one grid are first rotated into combinations that the data see separately, and the few other
unknowns are eliminated exactly.
"""

import functools
import itertools
from collections.abc import Callable, Hashable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import PyTree, compute_scale, flatten, matmul, norm
from jaxinv.core.random import FIXED_SEED, draw_signs
from jaxinv.fields.block_root import compute_field_root
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.linalg.cg import solve_cg
from jaxinv.linalg.dense import DenseFactor
from jaxinv.linalg.diagonal import estimate_diagonal
from jaxinv.linalg.frames import split_trivially
from jaxinv.preconditioners.base import PROBED_SAFETY_FACTOR, PROVEN_SAFETY_FACTOR, Preconditioner
from jaxinv.preconditioners.field_multigrid import FieldMultigrid, WeightedField
from jaxinv.preconditioners.normal_form import find_normal_form
from jaxinv.preconditioners.readout import Readout, StdTerm, add_terms
from jaxinv.priors.model import FieldComponent
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.spaces.embedding import compute_latent_shape, embed_grid, get_padded_axes
from jaxinv.spaces.grid import Grid
from jaxinv.spaces.padding import rebuild_grid

MAX_ELIMINATED_UNKNOWNS = 48  # each takes one solve, so this bounds the set-up by the cost of a `.std`
JACOBI_PROBE_COUNT = 16  # behind a diagonal scaling: 35% rms, which suffices for a scaling


class FieldCombination(eqx.Module):
    """Orthonormal combinations of some fields' latents, and the multigrid that preconditions them."""

    starts: tuple[int, ...] = eqx.field(static=True)
    bases: tuple[BlockDiagonal, ...] | None
    multigrid: FieldMultigrid

    def __call__(self, r: Array) -> Array:
        shape, size = self.multigrid.prior_part.diagonal.shape, self.multigrid.prior_part.diagonal.size
        parts = [r[start : start + size].reshape(shape) for start in self.starts]
        if self.bases is not None:
            parts = [basis.T @ part for basis, part in zip(self.bases, parts, strict=True)]
        return self.expand(len(r), self.multigrid(jnp.asarray(sum(parts))))

    def expand(self, latent_count: int, z: Array) -> Array:
        """Return all latents for the values `z` of this combination."""
        z = z.reshape(self.multigrid.prior_part.diagonal.shape)
        parts = [z] if self.bases is None else [basis @ z for basis in self.bases]
        pairs = zip(self.starts, parts, strict=True)
        return jnp.asarray(
            sum(jnp.pad(x.ravel(), (start, latent_count - start - z.size)) for start, x in pairs)
        )


class CompositePreconditioner(Preconditioner):
    """The sum of the fields' multigrids, a diagonal for many other unknowns, and `E^T E` for a few."""

    combinations: tuple[FieldCombination, ...]
    diagonal: Array | None = None
    eliminated: Array | None = None
    route: str = eqx.field(static=True, kw_only=True, default="multigrid-cg")
    safety_factor: float = eqx.field(static=True, kw_only=True, default=PROBED_SAFETY_FACTOR)

    def __call__(self, r: Array, /) -> Array:
        z = jnp.asarray(sum(combination(r) for combination in self.combinations))
        z = z if self.diagonal is None else z + self.diagonal * r
        return z if self.eliminated is None else z + matmul(matmul(self.eliminated, r), self.eliminated)

    def measure_std(self, readout: Readout) -> StdTerm:
        terms = []
        for i, part in enumerate(self.combinations):
            expand = functools.partial(part.expand, readout.system.latent.size)
            start = part.starts[0] if part.bases is None else None
            terms.append(part.multigrid.measure_std(readout.select_part(i, expand, start)))
        if self.diagonal is not None:
            terms.append(readout.probe_root(BlockDiagonal(jnp.sqrt(self.diagonal))))
        if (rows := self.eliminated) is not None:
            terms.append(readout.sum_columns(lambda j: rows[j], len(rows)))
        return add_terms(terms)


def find_grid_components(system: LinearSystem) -> list[FieldComponent]:
    """Return the fields among the parts of the prior for which there is a multigrid."""
    return [component for component in system.components if isinstance(component.field, GridField)]


def build_composite(system: LinearSystem, components: list[FieldComponent]) -> CompositePreconditioner:
    """Return the preconditioner for a system whose prior has these fields among its parts."""
    keys = [_identify_embedding(component.field.grid) for component in components]
    groups = [
        [c for c, other in zip(components, keys, strict=True) if other == key] for key in dict.fromkeys(keys)
    ]
    fields = CompositePreconditioner(
        tuple(itertools.chain.from_iterable(_combine_fields(system, group) for group in groups))
    )
    size = system.latent.size
    edges = [0, *sorted(e for c in components for e in (c.start, c.start + c.field.domain.size)), size]
    others = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    count = sum(map(len, others))
    if not count:
        return fields
    index = jnp.concatenate([jnp.arange(span.start, span.stop) for span in others])
    in_fields = jnp.ones(size).at[index].set(0)
    if count > MAX_ELIMINATED_UNKNOWNS:
        diagonal = (1 - in_fields) / (
            1 + estimate_diagonal(system.apply_jacobian, system.latent, JACOBI_PROBE_COUNT)
        )
        return CompositePreconditioner(fields.combinations, diagonal)

    def compensate_unknown(i: Array) -> tuple[Array, Array]:
        """Return a unit step in one unknown plus the fields' optimal response to it, and its misfit."""
        step = jax.nn.one_hot(i, size)
        b = in_fields * system.apply_precision(step)
        x = solve_cg(
            lambda v: in_fields * system.apply_precision(v),
            b,
            fields,
            atol=1.0,
            rtol=0.1,
            max_steps=200,
            safety_factor=PROVEN_SAFETY_FACTOR,
            min_eigenvalue=1,
        )[0]
        return step - x, jnp.concatenate([system.apply_jacobian(step - x), x])

    directions, misfits = jax.lax.map(compensate_unknown, index)
    return CompositePreconditioner(
        fields.combinations, None, DenseFactor(misfits.T).multiply_by_root(directions.T).T
    )


def _identify_embedding(grid: Grid) -> Hashable:
    """Return a key that is equal for grids with the same pixels and the same modes."""
    kind = type(grid) if get_padded_axes(grid) else Grid
    return rebuild_grid(grid, kind, None), compute_latent_shape(grid), tuple(get_padded_axes(grid))


def _combine_fields(system: LinearSystem, group: list[FieldComponent]) -> list[FieldCombination]:
    starts, first = tuple(component.start for component in group), group[0].field

    def build_multigrid(field: GridField, embed: Callable[[Array], PyTree]) -> FieldMultigrid:
        return WeightedField(field, find_normal_form(field, system.terms, embed)).build_multigrid()

    if len(group) == 1:
        return [FieldCombination(starts, None, build_multigrid(first, group[0].embed))]

    def build_embedding(weights: Array) -> Callable[[Array], PyTree]:
        def embed(s: Array) -> PyTree:
            parts = (c.embed(w * c.field.unit * s) for c, w in zip(group, weights, strict=True))
            return jax.tree.map(lambda *x: sum(x), *parts)

        return embed

    # Gram-Schmidt on how the data respond to the same pattern in each field: y = mixing @ fields.
    probe, eye = draw_signs(FIXED_SEED, 0, first.grid.shape, float) + 1, jnp.eye(len(group))
    responses = jax.vmap(
        lambda w: flatten([term.predict_whitened(build_embedding(w)(probe)) for term in system.terms])
    )(eye)
    r = jnp.linalg.qr(
        jnp.vstack(
            [
                responses.T / compute_scale(responses),
                1e-3 * jnp.diag(norm(responses, 1) / compute_scale(responses) + 1e-6),
            ]
        ),
        mode="r",
    )
    mixing = r / jnp.diagonal(r)[:, None]
    directions = jax.scipy.linalg.solve_triangular(mixing, eye, unit_diagonal=True).T
    fields = [component.field for component in group]
    have_same_structure = len({jax.tree.structure(field.root) for field in fields}) == 1
    unit_roots = [f.root if have_same_structure else _compute_unsplit_root(f) for f in fields]
    roots = [
        [root.scale_rows(w / f.unit) for root, f, w in zip(unit_roots, fields, row, strict=True)]
        for row in mixing
    ]
    one = jnp.ones((1,) * first.grid.ndim)
    return [
        FieldCombination(
            starts,
            bases,
            build_multigrid(GridField(first.grid, root, first.mean, one), build_embedding(direction)),
        )
        for (bases, root), direction in zip(_orthogonalise_roots(roots), directions, strict=True)
    ]


def _compute_unsplit_root(field: GridField) -> BlockDiagonal:
    if all(frame.split is split_trivially for frame in field.root.rows):
        return field.root
    return compute_field_root(embed_grid(field.grid), field.amplitude, False)


def _orthogonalise_roots(
    roots: list[list[BlockDiagonal]],
) -> list[tuple[tuple[BlockDiagonal, ...], BlockDiagonal]]:
    """`T = L V^T` for the block matrix `roots`: the columns of `V`, with the diagonal of the triangle `L`."""
    count, first = len(roots), roots[0][0]
    vectors: list[Array] = []
    lengths = []
    for k, row in enumerate(roots):
        v = jnp.stack([root.diagonal for root in row])
        for _ in range(2):  # the second pass removes the rounding of the first, or its zero result
            for earlier in vectors:
                v -= earlier * jnp.sum(earlier * v, 0)
            length = norm(v, 0)
            lengths += [length] * (len(lengths) == k)
            v = jnp.where(length > 0, v / length, (jnp.arange(count) == k).reshape(-1, *[1] * length.ndim))
        vectors.append(v)
    factors = []
    for g, block in enumerate(first.blocks):
        q, r = jnp.linalg.qr(jnp.block([[root.blocks[g] for root in row] for row in roots]).mT)
        factors.append([x.reshape(len(block), count, -1, count, block.shape[1]) for x in (q, r)])
    return [
        (
            tuple(
                BlockDiagonal(
                    vectors[k][i], first.columns, first.columns, tuple(q[:, i, :, k] for q, _ in factors)
                )
                for i in range(count)
            ),
            BlockDiagonal(lengths[k], first.rows, first.columns, tuple(r[:, k, :, k].mT for _, r in factors)),
        )
        for k in range(count)
    ]
