"""Random signs split among colours, for estimates of traces and diagonals.

Over all the colours, the probes' outer products sum to the identity on average. Only entries of one colour
add noise, so those that a posterior couples most, the neighbours, are given different ones.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int8

from jaxinv.core.arrays import PyTree, flatten, norm
from jaxinv.core.random import Seed, draw_signs, make_key, make_seed
from jaxinv.fields.base import Field
from jaxinv.linalg.colouring import assign_colours
from jaxinv.linalg.frames import scatter_entries
from jaxinv.linalg.sums_of_squares import accumulate_norm, split_into_batches
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.solvers.inverse import Inverse

DEFAULT_COLOUR_COUNT = 127  # a prime, for 1% to 5% rms under masks


class Probes(eqx.Module):
    """`colour_count` colours, in each of `set_count` independent sets.

    Probe `i` has colour `i // set_count`.
    """

    data_signs: Int8[Array, "set data"]
    latent_signs: Int8[Array, "set latent"]
    dominant_modes: list[Array]
    mode_signs: list[Array]
    colour_count: int = eqx.field(static=True)
    set_count: int = eqx.field(static=True)

    def __init__(self, system: LinearSystem, key: Array, colour_count: int, set_count: int = 1) -> None:
        seed, components = make_seed(key), system.components

        def draw_sets(stream: int, size: int) -> Array:
            return draw_signs(seed, stream, (set_count, size), jnp.int8)

        self.colour_count, self.set_count = colour_count, set_count
        self.data_signs, self.latent_signs = (
            draw_sets(0, system.data_size),
            draw_sets(1, system.latent.size),
        )
        self.dominant_modes = [component.field.find_dominant_modes(colour_count) for component in components]
        self.mode_signs = [draw_sets(2 + i, len(modes)) for i, modes in enumerate(self.dominant_modes)]

    def make_data(self, system: LinearSystem, i: Array) -> Array:
        """Return probe `i` for the whitened data."""
        signs = system.split_by_sensor(self.data_signs[i % self.set_count].astype(float))
        parts = [(s.real, s.imag) if jnp.iscomplexobj(s) else (s,) for s in signs]
        layers = itertools.count()
        parts = [[x * self._select_colour(x.shape, next(layers), i) for x in part] for part in parts]
        return flatten([jax.lax.complex(*part) if part[1:] else part[0] for part in parts])

    def make_latent(self, system: LinearSystem, i: Array) -> Array:
        """Return probe `i` for the latents. A field's is coloured by pixel, except for its dominant modes."""
        signs = self.latent_signs[i % self.set_count].astype(float)
        layers = itertools.count(sum(1 + jnp.iscomplexobj(term.innovation) for term in system.terms))
        z = (
            signs
            if isinstance(system.source, Field)
            else signs * self._select_colour(signs.shape, next(layers), i)
        )
        parts = zip(system.components, self.dominant_modes, self.mode_signs, strict=True)
        for (start, field, _), modes, all_mode_signs in parts:
            shape, size = field.domain.shape, field.domain.size
            pixels = signs[start : start + size].reshape(shape) * self._select_colour(shape, next(layers), i)
            # The modes take the last colours, which the first few data do not have.
            is_selected = self.colour_count - 1 - jnp.arange(len(modes)) == i // self.set_count
            mode_signs = all_mode_signs[i % self.set_count] * is_selected
            modes_probe = scatter_entries(field.transform_probe(pixels), modes, mode_signs.astype(float))
            z = z.at[start : start + size].set(modes_probe.ravel())
        return z

    def _select_colour(self, shape: tuple[int, ...], layer: int, i: Array) -> Array:
        return assign_colours(shape, self.colour_count, layer) == i // self.set_count


def estimate_differentiable_std(inverse: Inverse, seed: Seed, draw_count: int | None, rtol: float) -> PyTree:
    """Estimate σ from draws `A^-1 (z + J^T n)` for coloured probes `z` and `n`, in bounded memory."""
    system, colour_count = inverse.system, draw_count or DEFAULT_COLOUR_COUNT
    probes, to_signal = Probes(system, make_key(seed), colour_count), system.linearise_signal()

    def draw_signal(i: Array) -> PyTree:
        rhs = inverse.solver.make_rhs(system, probes.make_latent(system, i), probes.make_data(system, i))
        return to_signal(inverse.solve(rhs, rtol).x)

    def draw_batch(indices: Array) -> PyTree:
        return jax.tree.map(lambda x: norm(x, axis=0), inverse.map_members(draw_signal, indices))

    # Indices beyond the last colour give zero, which takes one step.
    return accumulate_norm(draw_batch, split_into_batches(colour_count, system.latent.size))
