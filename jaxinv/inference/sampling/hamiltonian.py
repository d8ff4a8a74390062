"""One transition of blackjax's Hamiltonian Monte Carlo, in coordinates that a linear map whitens.

Its trajectories have a random length about a known one. On images the No-U-Turn rule takes twice the time a
step. A step `ε` drifts by `sin ε` between two kicks of `tan(ε / 2)`. Unlike the leapfrog's, its energy error
vanishes for a unit Gaussian, which most whitened coordinates are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxinv.core.arrays import select_tree
from jaxinv.linalg.cg import Operator

TARGET_ACCEPTANCE = 0.8
MAX_LEAPFROG_STEPS = 512
MAX_STEP_SIZE = 1.2  # radians of an oscillation of unit frequency


def start_adaptation(step_size: Array | float) -> Any:
    """Return the state of the step size's dual averaging, which begins at `step_size`."""
    from blackjax.adaptation.step_size import dual_averaging_adaptation  # its import takes a second

    state = dual_averaging_adaptation(TARGET_ACCEPTANCE)[0](step_size)  # pyright: ignore
    return jax.tree.map(
        lambda x: jnp.asarray(x, float), state._replace(log_step_size_avg=state.log_step_size)
    )


def get_step_size(adaptation: Any) -> Array:
    """Return the average step size so far."""
    return jnp.minimum(jnp.exp(adaptation.log_step_size_avg), MAX_STEP_SIZE)


def take_hamiltonian_step(
    compute_energy: Callable[[Array], Array],
    apply_root: Operator,
    width: Array | float,
    x: Array,
    adaptation: Any,
    key: Key[Array, ""],
    is_adapting: Array,
) -> tuple[Array, Any]:
    """Return the next `x` and `adaptation`. `apply_root` is about a root of the covariance.

    `width` is the largest standard deviation in its coordinates.
    """
    from blackjax.adaptation.step_size import dual_averaging_adaptation
    from blackjax.mcmc import hmc, integrators

    def compute_log_density(y: Array) -> Array:
        return jnp.nan_to_num(-compute_energy(x + apply_root(y)), nan=-jnp.inf, neginf=-jnp.inf)

    step_size = jnp.where(is_adapting, jnp.exp(adaptation.log_step_size), get_step_size(adaptation))
    step_size = jnp.minimum(step_size, MAX_STEP_SIZE)
    key, length_key = jax.random.split(key)
    longest = jnp.fmin(0.8 * jnp.pi * width / step_size, MAX_LEAPFROG_STEPS)
    count = jnp.ceil(longest * jax.random.uniform(length_key, minval=0.45)).astype(int)
    start = hmc.init(jnp.zeros_like(x), compute_log_density)
    kick = 1 / (1 + jnp.cos(step_size))
    kernel = hmc.build_kernel(integrators.generate_euclidean_integrator([kick, 1.0, kick]))
    end, info = kernel(key, start, compute_log_density, jnp.sin(step_size), jnp.ones_like(x), count)  # pyright: ignore
    updated = dual_averaging_adaptation(TARGET_ACCEPTANCE)[1](
        adaptation, jnp.nan_to_num(info.acceptance_rate)
    )
    return x + apply_root(end.position), select_tree(is_adapting, updated, adaptation)  # pyright: ignore
