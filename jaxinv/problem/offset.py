"""Move a common offset from a periodic field's lowest mode into its mean.

A transform's rounding error grows with the offset, and in float32 it would swamp the fluctuations.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxinv.core.arrays import compute_scale, flatten
from jaxinv.fields.base import Field
from jaxinv.problem.linear_system import LinearSystem


def remove_offset(system: LinearSystem) -> tuple[LinearSystem, Array | None]:
    """Return a system whose latents are those of `system` less a shift, and that shift, or None for zero.

    The prior of the new latents has the mean `-shift`.
    """
    core, source = system.core, system.source
    if not (isinstance(core, Field) and isinstance(source, Field)) or system.latent.dtype != jnp.float32:
        return system, None
    if system.origin is not None or core.mean.ndim or (mode := source.get_offset_mode()) is None:
        return system, None
    gain, prior_std = mode
    responses = [term.respond(gain * jnp.ones(core.space.shape)) for term in system.terms]

    # The posterior mean of the offset if it were the only unknown. Any nearby value would serve.
    pairs = list(zip(system.terms, responses, strict=True))
    column = flatten([prior_std * y * term.noise.inverse_std for term, y in pairs])
    data, unit = (
        flatten([term.innovation * term.noise.inverse_std for term, _ in pairs]),
        compute_scale(column),
    )
    estimate = jnp.sum(column / unit * data) / (jnp.sum((column / unit) ** 2) * unit + 1 / unit)
    total = jax.lax.optimization_barrier(core.mean + jnp.nan_to_num(prior_std * estimate, posinf=0, neginf=0))
    offset = jax.lax.stop_gradient(total - core.mean)  # so that adding it to the mean is exact

    terms = tuple(
        dataclasses.replace(t, innovation=t.innovation - offset * y, prediction=t.prediction + offset * y)
        for t, y in pairs
    )
    shifted = dataclasses.replace(
        system, core=dataclasses.replace(core, mean=core.mean + offset), terms=terms
    )
    shift = offset / jnp.where(offset == 0, 1, prior_std)
    return shifted, jnp.where(jnp.arange(system.latent.size) == 0, shift, 0)
