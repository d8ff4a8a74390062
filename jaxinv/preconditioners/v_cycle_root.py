"""A square root of the V-cycle, with which few probes give the diagonal of the V-cycle.

With `G` the Jacobi step of a level, `λ = G (P + W)`, and `e(λ)` the product of `1 - ω λ` over its sweeps,

    V = q(λ) G + e(λ) V_coarse e(λ)^T            q(λ) = (1 - e(λ)²) / λ

so `V` is a sum of one positive term for each level. The root `sqrt(q(λ)) sqrt(G)` of a term spreads a pixel
of its level over a few neighbours. Probes that are a few of those pixels apart therefore do not interfere,
however wide the gaps are.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul
from jaxinv.core.random import Seed, draw_signs
from jaxinv.linalg.colouring import assign_colours, assign_periodic_colours
from jaxinv.preconditioners.grid_transfers import compute_symbol, get_coarse_shape, unfold_modes
from jaxinv.preconditioners.v_cycle import JACOBI_WEIGHTS, Level, Multigrid
from jaxinv.transforms.hartley import hartley

# By the number of long axes. In two dimensions probes are five or six pixels apart; at three, the worst pixel
# was 25% off.
COLOUR_COUNTS = (7, 7, 23, 47, 127)
# For a grid with a periodic axis, on which the denser lattice does not close.
COLOUR_PERIODS = (7, 7, 6, 4, 3)
COARSEST_PROBE_COUNT = 64  # at least; that level couples all its unknowns, so it takes several groups


class VCycleRoot:
    """Columns `c` whose `c c^T`, summed over groups and colours, is `V` on average over the repetitions."""

    def __init__(
        self, multigrid: Multigrid, shape: tuple[int, ...], padded_axis_count: int, seed: Seed
    ) -> None:
        self.levels, self.seed = multigrid.levels, seed
        self.shapes = [shape, *(get_coarse_shape(level.diagonal.shape) for level in self.levels)]
        rank = min(sum(n > 1 for n in shape), len(COLOUR_COUNTS) - 1)
        if padded_axis_count >= rank:
            self.colour_count = COLOUR_COUNTS[rank]
            self.assign_colours = functools.partial(assign_colours, count=self.colour_count)
        else:
            self.colour_count = math.prod(min(n, COLOUR_PERIODS[rank]) for n in shape)
            self.assign_colours = functools.partial(assign_periodic_colours, period=COLOUR_PERIODS[rank])
        size = len(multigrid.coarsest)
        coarsest_groups = math.ceil(
            min(size, COARSEST_PROBE_COUNT if self.levels else size) / self.colour_count
        )
        self.group_count = len(self.levels) + coarsest_groups
        self.coarsest_colours = np.arange(size) % (coarsest_groups * self.colour_count)
        # By descending eigenvalue, so that the dominant eigenvectors get distinct probes, which are tested.
        vectors = jnp.linalg.eigh(matmul(multigrid.coarsest, multigrid.coarsest.T))[1]
        self.coarsest = matmul(vectors.T[::-1], multigrid.coarsest)

    def compute_column(self, group: Array, colour: Array, repetition: Array) -> Float[Array, "*modes"]:
        """Return one colour of one level, prolongated to the finest. The groups run from coarse to fine."""

        def draw_probe(depth: int, is_selected: Array) -> Array:
            stream = 2**20 + repetition * len(self.shapes) + depth
            return is_selected * draw_signs(self.seed, stream, is_selected.shape, float)

        x = matmul(
            draw_probe(len(self.levels), self.coarsest_colours == group * self.colour_count + colour),
            self.coarsest,
        )
        x = x.reshape(self.shapes[-1])
        for depth, level in reversed(list(enumerate(self.levels))):
            probe = draw_probe(depth, self.assign_colours(self.shapes[depth]) == colour)
            x = _ascend_level(level, x, probe, jnp.sign(self.group_count - 1 - group - depth))
        return x


def _ascend_level(level: Level, coarse: Array, probe: Array, mode: Array) -> Array:
    """Return the smoothed `coarse` for `mode` 1, the level's own root times `probe` for 0, and else zero."""
    shape, is_smoothed = level.diagonal.shape, level.sweep_count > 0
    symbol = compute_symbol(shape, is_smoothed)
    counts, schedules = _tabulate_schedules()
    schedule = jnp.asarray(schedules.astype(probe.dtype))[mode + 1, level.sweep_count]
    probe *= jnp.where(is_smoothed, jnp.sqrt(level.jacobi), math.prod(shape) ** -0.5)

    def take_step(i: Array, x: Array) -> Array:
        weight, coefficient = schedule[i]
        pixels = weight * level.jacobi * hartley(level.apply_complement(x)) + coefficient * probe
        return (1 - weight) * x + hartley(pixels)

    count = jnp.asarray(counts)[mode + 1, level.sweep_count]
    x = jax.lax.fori_loop(0, count, take_step, symbol * unfold_modes(coarse, shape))
    unsmoothed_root = jnp.where(symbol > 0, 0, jax.lax.rsqrt(level.diagonal + level.mean_weight))
    return jnp.where(is_smoothed | (mode != 0), x, unsmoothed_root * x)


@functools.cache
def _tabulate_schedules() -> tuple[np.ndarray, np.ndarray]:
    """Return the step counts, and each step's weight and coefficient, by `mode + 1` and sweep count."""
    max_sweeps = len(JACOBI_WEIGHTS)
    counts = np.zeros((3, max_sweeps + 1), np.int32)
    schedules = np.zeros((3, max_sweeps + 1, 2 * max_sweeps + 1, 2))
    eigenvalues = np.linspace(0, 1, 200)[1:]
    counts[1, 0], schedules[1, 0, 0] = 1, (0, 1)
    for count, weights in enumerate(JACOBI_WEIGHTS, 1):
        root = np.sqrt((1 - np.prod(1 - np.outer(weights, eigenvalues), 0) ** 2) / eigenvalues)
        # Horner's rule in `1 - λ`. At this degree the error is below 1% of `root`.
        coefficients = np.polyfit(1 - eigenvalues, root, 2 * count, w=1 / root)
        counts[1:, count] = len(coefficients), count
        schedules[1, count, : len(coefficients)] = np.stack([np.ones_like(coefficients), coefficients], 1)
        schedules[2, count, :max_sweeps, 0] = weights
    return counts, schedules
