"""The exact variance and log-determinant of a periodic field under uniform weights."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinv.core.arrays import PyTree, safe_sqrt
from jaxinv.fields.grid_field import GridField
from jaxinv.preconditioners.normal_form import find_normal_form
from jaxinv.problem.linear_system import LinearSystem
from jaxinv.transforms.hartley import compute_fft, convolve_modes, hartley


def compute_spectral_std(system: LinearSystem) -> PyTree:
    """Return σ from the posterior's power `P / (1 + P |K|² w)`, for the prior's `P` and the weight `w`."""
    field = system.source
    assert isinstance(field, GridField)
    weight, prior = find_normal_form(field, system.terms).weight, (field.root.diagonal / field.unit) ** 2
    transfer = jnp.ones((), complex) if field.transfer is None else field.transfer
    power = prior / (1 + prior * (transfer * transfer.conj()).real * weight.mean())
    # The weights are uniform, so this term is zero. It carries the derivative in each pixel's own weight.
    kernel = hartley(convolve_modes(jnp.broadcast_to(transfer.conj(), power.shape), power)) / power.size
    change = hartley(convolve_modes(compute_fft(kernel**2), hartley(weight - weight.mean()))) / power.size
    return system.propagate_std(field.unit * safe_sqrt(power.mean() - change))


def compute_spectral_logdet(system: LinearSystem) -> Float[Array, ""]:
    """Return `log det A = sum(log(1 + P |K|² w))`."""
    field = system.source
    assert isinstance(field, GridField)
    gain = 1 if field.transfer is None else (field.transfer * field.transfer.conj()).real
    weight = find_normal_form(field, system.terms).weight.mean()
    return jnp.log1p((field.root.diagonal / field.unit) ** 2 * gain * weight).sum()
