"""The standard deviations `sqrt(diag(B M B^H))` of a preconditioner `M`, which need no solve.

`B` maps latents to the signal. Each preconditioner is a sum of terms `C C^T`, and each term is measured by
the cheapest method that its structure allows.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, compute_scale, infer_shapes, safe_sqrt
from jaxinv.core.random import Seed, draw_signs
from jaxinv.fields.block_root import compute_covariance_diagonal
from jaxinv.fields.grid_field import GridField
from jaxinv.linalg.block_diagonal import BlockDiagonal
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.tracing.adjoints import linearise
from jaxinv.tracing.linearity import Linearity, classify_linearity

UNSTRUCTURED_PROBE_COUNT = 1024  # gives 2.2% rms
TEST_COLOUR_COUNT = 3  # of each repetition are probed twice, which measures its error
GROUP_ERROR = 0.015  # of σ, as the fourth-power mean over the entries
MAX_REPETITIONS = 16

type Latents = Float[Array, " latent"]


class StdTerm(NamedTuple):
    """`sqrt(diag(B C C^T B^H))` and its relative standard error, both with the signal's shapes."""

    std: PyTree
    error: PyTree

    @classmethod
    def with_uniform_error(cls, std: PyTree, error: float) -> Self:
        """Return the term with the same `error` at every entry."""
        return cls(std, jax.tree.map(lambda x: jnp.full_like(x, error), std))


def add_terms(terms: Sequence[StdTerm]) -> StdTerm:
    """Return the term for the sum of these covariances, whose errors are independent."""

    def add_leaves(*leaves: Array) -> StdTerm:
        stds, errors = leaves[::2], leaves[1::2]
        total = functools.reduce(jnp.hypot, stds)
        parts = ((x / jnp.where(total > 0, total, 1)) ** 2 * e for x, e in zip(stds, errors, strict=True))
        return StdTerm(total, jnp.sqrt(sum(part**2 for part in parts)))

    sums = jax.tree.map(add_leaves, *itertools.chain.from_iterable(terms))
    return jax.tree.transpose(jax.tree.structure(terms[0].std), jax.tree.structure(StdTerm(0, 0)), sums)


class _Repetitions(NamedTuple):
    """Sums over the repetitions of one group, in units of the base variance."""

    repetition_count: Array
    variance: Array
    scatter: Array
    """The squared differences between two sets of signs, on `TEST_COLOUR_COUNT` colours."""
    noise: Array
    """The variance of the mean of `variance`."""
    is_running: Array


@dataclasses.dataclass(frozen=True)
class Readout:
    """Measures terms through the `B` of `system`. `expand` maps the range of `C` to the flat latents."""

    system: LinearSystem
    seed: Seed
    expand: Callable[[Array], Latents] = jnp.ravel
    field_start: int | None = 0
    """The index of the first latent of a field, if the range of `C` is the latents of that field."""

    def select_part(
        self, index: int, expand: Callable[[Array], Latents], field_start: int | None
    ) -> "Readout":
        """Return the readout for part `index` of a preconditioner, with random signs of its own."""
        return Readout(self.system, self.seed + jnp.uint32((index + 1) << 24), expand, field_start)

    def sum_columns(self, get_column: Callable[[Array], Array], count: int, error: float = 0.0) -> StdTerm:
        """Measure the `C` with the columns `get_column(j)`, for `j < count`."""

        def add_column(j: Array, std: PyTree) -> PyTree:
            return jax.tree.map(jnp.hypot, std, self._measure_column(get_column(j)))

        return StdTerm.with_uniform_error(jax.lax.fori_loop(0, count, add_column, self.make_zeros()), error)

    def make_zeros(self) -> PyTree:
        """Return real zeros with the signal's shapes."""
        shapes = infer_shapes(self.system.linearise_signal(), self.system.latent)
        return jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)

    def _measure_column(self, column: Array) -> PyTree:
        return jax.tree.map(jnp.abs, self.system.linearise_signal()(self.expand(column)))

    def probe_groups(
        self, get_column: Callable[[Array, Array, Array], Array], shape: tuple[int, int], base: StdTerm
    ) -> StdTerm:
        """Measure `base` plus a sum of terms that are probed by colour.

        `get_column(group, colour, repetition)` is a probe, and `shape` counts the groups and the colours.
        A group is repeated with new signs until its error is a small share of the sum so far.
        """
        group_count, colour_count = shape
        base_std, unravel = ravel_pytree(base.std)
        unit, zeros = jnp.where(base_std > 0, base_std, 1), jnp.zeros_like(base_std)

        def add_group(group: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            total, total_noise = state

            def repeat_group(s: _Repetitions) -> _Repetitions:
                def add_colour(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                    is_test = i >= colour_count
                    column = get_column(group, i - is_test * colour_count, 2 * s.repetition_count + is_test)
                    square = (ravel_pytree(self._measure_column(column))[0] / unit) ** 2
                    sign = jnp.where(is_test, -1, i < TEST_COLOUR_COUNT)
                    return sums[0] + ~is_test * square, sums[1] + sign * square

                count, n = colour_count + TEST_COLOUR_COUNT, s.repetition_count + 1
                variance, difference = jax.lax.fori_loop(0, count, add_colour, (s.variance, zeros))
                scatter, scale = s.scatter + difference**2, total + variance / n
                # One entry's scatter is too uncertain, so all share one ratio of noise to squared variance.
                squared_share = (variance / n / scale) ** 2
                ratio = jnp.sum(scatter / scale**2) / compute_scale(squared_share.sum())
                ratio *= colour_count / (2 * TEST_COLOUR_COUNT * n**2)
                error = jnp.sqrt(ratio) * jnp.mean(squared_share**2) ** 0.25 / 2
                is_running = (error > GROUP_ERROR) & (n < MAX_REPETITIONS)
                return _Repetitions(n, variance, scatter, ratio * (variance / n) ** 2, is_running)

            start = _Repetitions(jnp.asarray(0), zeros, zeros, zeros, jnp.asarray(True))
            end = jax.lax.while_loop(lambda s: s.is_running, repeat_group, start)
            return total + end.variance / end.repetition_count, total_noise + end.noise

        base_noise = (2 * ravel_pytree(base.error)[0]) ** 2
        total, noise = jax.lax.fori_loop(0, group_count, add_group, (zeros + 1, base_noise))
        return StdTerm(unravel(base_std * jnp.sqrt(total)), unravel(jnp.sqrt(noise) / (2 * total)))

    def probe_root(self, root: BlockDiagonal) -> StdTerm:
        """Measure `C = root` with independent random signs."""

        def get_column(j: Array) -> Array:
            return root @ (
                draw_signs(self.seed, j, root.diagonal.shape, float) * UNSTRUCTURED_PROBE_COUNT**-0.5
            )

        return self.sum_columns(get_column, UNSTRUCTURED_PROBE_COUNT, (2 * UNSTRUCTURED_PROBE_COUNT) ** -0.5)

    def measure_stationary_root(self, root: BlockDiagonal) -> StdTerm:
        """Measure a `C = root` that treats opposite modes alike. It is exact if `B` selects pixels."""
        system = dataclasses.replace(self.system, source=self.system.core)
        outer = linearise(system.outer, system.point)[1]
        for start, field, embed in system.components:
            apply_outer = functools.partial(lambda embed, s: outer(embed(s)), embed)
            if (
                start == self.field_start
                and isinstance(field, GridField)
                and classify_linearity(apply_outer, field.compute_centre()) <= Linearity.POINTWISE
            ):
                variances = compute_covariance_diagonal(field.root.scale_rows(1 / field.unit).compose(root))
                std = field.unit * safe_sqrt(field.crop(variances))
                return StdTerm.with_uniform_error(jax.tree.map(jnp.abs, apply_outer(std)), 0.0)
        return self.probe_root(root)
