"""Draws from the marginal posterior of the hyperparameters, which is skewed where the data are few.

The data exclude too much power in a mode far more strongly than too little. A surrogate of the marginal
likelihood describes that: independent modes, whose data have the variance `1 + h` for the signal-to-noise
ratio `h = diag(J^T J)`, with `log h` linear in the hyperparameters. What it lacks of the true information
stays Gaussian. Draws are geoVI's for that surrogate, shifted to minimise their mean energy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import count_reals, matmul, unflatten
from jaxinv.core.random import FIXED_SEED, draw_signs, make_key
from jaxinv.inference.variational.scoring import whiten_predictions
from jaxinv.inference.variational.state import VariationalState
from jaxinv.problem.family import ProblemFamily
from jaxinv.problem.linear_system import LinearSystem

MAX_LOG_RATIO, BIN_COUNT = 12, 97  # modes are averaged in bins of `log h`, a quarter wide
PROBED_ENTRIES, MIN_PROBE_COUNT, MAX_PROBE_COUNT = 2**19, 8, 64  # small problems get more probes of `h`
SHIFT_DRAW_COUNT = 128  # behind the shift, whatever the number of samples
NEWTON_STEP_COUNT = 16


class Surrogate(NamedTuple):
    """Groups of modes, as functions of coordinates `y` in which the posterior's precision is one."""

    counts: Float[Array, " group"]
    log_ratios: Float[Array, " group"]
    slopes: Float[Array, "group parameter"]
    """The derivatives of `log h`."""

    def evaluate_modes(self, y: Float[Array, "*draw parameter"]) -> tuple[Array, Array, Array]:
        """Return the change in `log(1 + h)`, its derivative in `log h`, and the change to first order."""
        change = matmul(y, self.slopes.T)
        log_ratios, gain = self.log_ratios + change, jax.nn.sigmoid(self.log_ratios)
        return (
            jax.nn.softplus(log_ratios) - jax.nn.softplus(self.log_ratios),
            jax.nn.sigmoid(log_ratios),
            gain * change,
        )

    def pull_back(self, values: Float[Array, "*draw group"]) -> Float[Array, "*draw parameter"]:
        """Return the sum over the modes of `values * slopes / 2`."""
        return matmul(self.counts * values, self.slopes) / 2

    def build_curvature(
        self, weights: Float[Array, "*draw group"]
    ) -> Float[Array, "*draw parameter parameter"]:
        """Return the precision for these `weights`, which at the mode are the squared gains."""
        excess = weights - jax.nn.sigmoid(self.log_ratios) ** 2
        return jnp.eye(self.slopes.shape[1]) + self.pull_back(excess[..., None, :] * self.slopes.T)


def draw_theta_residuals(
    family: ProblemFamily,
    system: LinearSystem,
    state: VariationalState,
    root: Float[Array, "parameter parameter"],
) -> tuple[Float[Array, "sample parameter"], Float[Array, " sample"]]:
    """Return draws of `theta` less its mode, and their log densities. `root^T root` is the information."""
    count, size = state.theta_residuals.shape
    key = jax.random.fold_in(make_key(state.seed), count)
    halves = jax.random.normal(key, (size, (count + SHIFT_DRAW_COUNT) // 2)).T
    white = jnp.stack([halves, -halves], 1).reshape(-1, size)
    inverse_root = jax.scipy.linalg.solve_triangular(root, jnp.eye(size))
    surrogate = _build_surrogate(family, system, state, inverse_root)
    y, jacobians = _transform_draws(surrogate, white)
    log_density = jnp.linalg.slogdet(jacobians[:count])[1] - jnp.sum(white[:count] ** 2, 1) / 2
    residuals = matmul(y[:count] + _find_shift(surrogate, y), inverse_root.T)
    return residuals, log_density + jnp.log(jnp.abs(jnp.diagonal(root))).sum()


def _transform_draws(surrogate: Surrogate, white: Float[Array, "draw parameter"]) -> tuple[Array, Array]:
    """Return the roots of geoVI's equation, which is the gradient of a convex function, and its Jacobians."""
    gain = jax.nn.sigmoid(surrogate.log_ratios)

    def take_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        change, new_gain, linear = surrogate.evaluate_modes(y := state[0])
        residual = y + surrogate.pull_back(gain * (change - linear)) - white
        jacobians = surrogate.build_curvature(gain * new_gain)
        return y - jnp.linalg.solve(jacobians, residual[..., None])[..., 0], jacobians

    return jax.lax.fori_loop(
        0, NEWTON_STEP_COUNT, take_step, (white, jnp.zeros(white.shape + white.shape[1:]))
    )


def _find_shift(surrogate: Surrogate, y: Float[Array, "draw parameter"]) -> Float[Array, " parameter"]:
    """Minimise the draws' mean energy, in which a mode has `(u + exp(-u)) / 2` for the change `u`."""
    gain = jax.nn.sigmoid(surrogate.log_ratios)

    def take_step(_: int, shift: Array) -> Array:
        change, new_gain, linear = surrogate.evaluate_modes(y + shift)
        gradient = y + shift - surrogate.pull_back(new_gain * jnp.expm1(-change) + gain * linear)
        weights = jnp.mean(new_gain**2 * jnp.maximum(jnp.exp(-change), 1), 0)
        return shift - jnp.linalg.solve(surrogate.build_curvature(weights), gradient.mean(0))

    return jax.lax.fori_loop(0, NEWTON_STEP_COUNT, take_step, jnp.zeros(y.shape[1]))


def _build_surrogate(
    family: ProblemFamily, system: LinearSystem, state: VariationalState, inverse_root: Array
) -> Surrogate:
    ratios, derivatives = _probe_ratios(family, system, state)
    ratios += np.exp(-2.0 * MAX_LOG_RATIO)
    position = (jnp.clip(jnp.log(ratios) / MAX_LOG_RATIO, -1, 1) + 1) * ((BIN_COUNT - 1) / 2)
    lower = jnp.clip(jnp.floor(position), 0, BIN_COUNT - 2)
    # Each part of the prior has its own bins. A mode is shared between two, so the sums are continuous.
    sizes = [count_reals(leaf) for leaf in jax.tree.leaves(system.core.domain)]
    index = lower.astype(int) + BIN_COUNT * jnp.searchsorted(
        np.cumsum(sizes), jnp.arange(len(ratios)), "right"
    )
    rows, share = (
        jnp.column_stack([jnp.ones_like(ratios), derivatives / ratios[:, None]]),
        (position - lower)[:, None],
    )
    sums = (
        jnp.zeros((len(sizes) * BIN_COUNT, rows.shape[1]))
        .at[index]
        .add((1 - share) * rows)
        .at[index + 1]
        .add(share * rows)
    )
    log_ratios = jnp.tile(jnp.linspace(-MAX_LOG_RATIO, MAX_LOG_RATIO, BIN_COUNT), len(sizes))
    surrogate = Surrogate(sums[:, 0], log_ratios, matmul(sums[:, 1:] / (sums[:, :1] + 1e-3), inverse_root))
    # With the hyperprior's, its information must not exceed the true one, or the remainder is not a Gaussian.
    information = surrogate.pull_back(jax.nn.sigmoid(log_ratios) ** 2 * surrogate.slopes.T)
    largest = jnp.linalg.eigvalsh(information + matmul(inverse_root.T, inverse_root))[-1]
    return surrogate._replace(counts=surrogate.counts / jnp.maximum(largest, 1))


def _probe_ratios(
    family: ProblemFamily, system: LinearSystem, state: VariationalState
) -> tuple[Float[Array, " latent"], Float[Array, "latent parameter"]]:
    """Return `h`, and its derivatives through the prior's covariance at a fixed signal."""
    problem, count = (
        family.build_problem(state.theta),
        np.clip(PROBED_ENTRIES // state.centre.size, MIN_PROBE_COUNT, MAX_PROBE_COUNT),
    )

    def predict(signal: Array) -> Array:
        return whiten_predictions(system, problem.likelihood.predict(problem.prior.split_maps()[1](signal)))

    pull_back = jax.vjp(predict, system.point)[1]
    probes = jax.lax.map(
        lambda i: pull_back(draw_signs(FIXED_SEED, i, (system.data_size,), float))[0], jnp.arange(count)
    )

    def compute_ratios(theta: Array) -> Array:
        core = family.build_problem(theta).prior.split_maps()[0].prepare()
        to_latents = jax.vjp(lambda x: core(unflatten(core.domain, x)), state.centre)[1]
        return jnp.mean(jax.vmap(to_latents)(probes)[0] ** 2, 0)

    ratios, derivatives = jax.lax.map(
        lambda e: jax.jvp(compute_ratios, (state.theta,), (e,)), jnp.eye(len(state.theta))
    )
    return ratios[0], derivatives.T
