"""A square root `B` of a covariance, whose inverse is a sparse Cholesky factor (Vecchia 1988).

Each group of variables is drawn given its neighbours, which precede it, so `B` is a triangular solve.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinv.linalg.chunks import map_chunks
from jaxinv.linalg.neighbours import Groups

JITTER = 3  # times eps and the root of a block's size is added to its diagonal, relative to it

type Slots = Float[Array, "group member"]


def get_jitter(width: int) -> float:
    """Return the relative increase of each variance that keeps a singular block of `width` rows definite."""
    return JITTER * math.sqrt(width) * float(jnp.finfo(jax.dtypes.canonicalize_dtype(float)).eps)


def compute_jittered_root(block: Float[Array, "n n"], is_used: Bool[Array, " n"] | None = None) -> Array:
    """Return the Cholesky factor of a semidefinite `block`, with the identity in its unused rows."""
    eye = jnp.eye(len(block))
    block = block * (1 + get_jitter(len(block)) * eye) + jnp.finfo(block.dtype).tiny ** 0.75 * eye
    block = block if is_used is None else jnp.where(is_used & is_used[:, None], block, eye)
    return jnp.linalg.cholesky(block, symmetrize_input=False)


class SparseRoot(eqx.Module):
    """`s[members] = weights @ s[neighbours] + roots @ xi[members]`, for each group in turn."""

    members: Int[Array, "group member"]
    slots: Int[Array, " size"]
    """The flat index of each variable in `members`."""
    neighbours: Int[Array, "group neighbour"]
    """As flat indices in `members`."""
    weights: Float[Array, "group member neighbour"]
    roots: Float[Array, "group member member"]

    def __init__(self, groups: Groups, size: int, compute_block: Callable[[Array], Array]) -> None:
        """`compute_block(i)` returns `C[i][:, i]`, with any values where `i` is `size`."""
        self.members, start = groups.members, groups.neighbours.shape[1]
        slots = jnp.arange(self.members.size, dtype=jnp.int32)
        self.slots = jnp.zeros(size, jnp.int32).at[self.members.ravel()].set(slots, mode="drop")
        self.neighbours = self.slots.at[groups.neighbours].get(mode="clip")

        def factorise_group(columns: Array) -> tuple[Array, Array]:
            root = compute_jittered_root(compute_block(columns), columns < size)
            weights = jax.lax.linalg.triangular_solve(root[:start, :start], root[start:, :start], lower=True)
            return weights, root[start:, start:]

        self.weights, self.roots = map_chunks(factorise_group, groups.columns, groups.columns.shape[1])

    @property
    def pivots(self) -> Float[Array, " size"]:
        """The standard deviation of each variable, given its predecessors."""
        return jnp.diagonal(self.roots, axis1=1, axis2=2).ravel()[self.slots]

    def __call__(self, xi: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return `B xi`."""
        neighbours, weights, member_count = self.neighbours, self.weights, self.members.shape[1]

        def apply_inverse(s: Slots) -> Slots:
            return s - jnp.sum(weights * _gather_clipped(s.ravel(), neighbours)[:, None], 2)

        def substitute_forward(_: object, b: Slots) -> Slots:
            def add_group(i: Array, s: Array) -> Array:
                values = b[i] + jnp.sum(weights[i] * _gather_clipped(s, neighbours[i]), 1)
                return jax.lax.dynamic_update_slice_in_dim(s, values, i * member_count, 0)

            return jax.lax.fori_loop(0, len(b), add_group, b.ravel()).reshape(b.shape)

        def substitute_backward(_: object, b: Slots) -> Slots:
            def add_group(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                """The next group's values are read after the update, which can then be in place."""
                (s, values), i = state, len(b) - 1 - j
                change = jnp.sum(weights[i] * values[:, None], 0)
                s = s.at[neighbours[i]].add(change, mode="promise_in_bounds", wrap_negative_indices=False)
                return s, jax.lax.dynamic_slice_in_dim(s, jnp.maximum(i - 1, 0) * member_count, member_count)

            return jax.lax.fori_loop(0, len(b), add_group, (b.ravel(), b[-1]))[0].reshape(b.shape)

        innovations = jnp.sum(self.roots * _gather_clipped(xi, self.members)[:, None], 2)
        s = jax.lax.custom_linear_solve(apply_inverse, innovations, substitute_forward, substitute_backward)
        return _gather_clipped(s.ravel(), self.slots)


def _gather_clipped(values: Array, index: Array) -> Array:
    """An index out of range belongs to an unused slot, whose value has no weight."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)
