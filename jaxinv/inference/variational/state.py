"""The state of variational inference, and the fixed random numbers behind its samples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxinv.core.info import encode_route
from jaxinv.core.random import Seed, make_key
from jaxinv.optimize.anderson import AndersonHistory
from jaxinv.problem.linear_system import LinearSystem

# Newton steps towards the data before any sample is drawn, so that the metric is meaningful.
WARM_UP_STEPS = 2


class VariationalState(NamedTuple):
    """The state of `Variational` between steps: a pytree of arrays. Latents are flat real vectors.

    Attributes:
        steps: The number of steps taken.
        error: The size of the last step, in posterior standard deviations. It is infinite until it can be
            measured, and NaN if the model gave NaN.
    """

    centre: Float[Array, " latent"]
    residuals: Float[Array, "sample latent"]
    has_no_root: Bool[Array, " sample"]  # for which samples geoVI's equation has shown no root
    theta: Float[Array, " parameter"]
    theta_residuals: Float[Array, "sample parameter"]  # zero until the centre has converged
    compensations: Float[Array, "parameter latent"]  # the rows of `X` in `scoring`
    history: AndersonHistory
    seed: Seed
    steps: Int[Array, ""]
    error: Float[Array, ""]
    route_code: UInt8[Array, " length"]

    @property
    def is_warming_up(self) -> Bool[Array, ""]:
        """Whether only the centre moves."""
        return self.steps < WARM_UP_STEPS

    @property
    def is_centre_fixed(self) -> Bool[Array, ""]:
        """Whether the hyperparameters have their residuals, after which only the samples move."""
        return self.theta_residuals.any()


def make_initial_state(
    centre: Float[Array, " latent"], parameter_count: int, sample_count: int, seed: Seed
) -> VariationalState:
    """Return the state before the first step."""
    return VariationalState(
        centre=centre,
        residuals=jnp.zeros((sample_count, centre.size)),
        has_no_root=jnp.zeros(sample_count, bool),
        theta=jnp.zeros(parameter_count),
        theta_residuals=jnp.zeros((sample_count, parameter_count)),
        compensations=jnp.zeros((parameter_count, centre.size)),
        history=AndersonHistory.make_empty(parameter_count + centre.size),
        seed=seed,
        steps=jnp.zeros((), int),
        error=jnp.full((), jnp.inf, float),
        route_code=encode_route(""),
    )


def draw_normals(
    system: LinearSystem, seed: Seed, index: Array
) -> tuple[Float[Array, " latent"], Float[Array, " data"]]:
    """Return the standard normals `xi` and `n` of sample `index`.

    Samples `2i` and `2i + 1` are antithetic.
    """
    size, sign = system.latent.size, 1 - 2 * (index % 2)
    white = jax.random.normal(jax.random.fold_in(make_key(seed), index // 2), (size + system.data_size,))
    return sign * white[:size], sign * white[size:]
