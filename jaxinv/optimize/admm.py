"""The alternating direction method of multipliers, for `x·H x / 2 - b·x + Σ φ(K x)` with a separable `φ`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinv.core.arrays import norm
from jaxinv.linalg.cg import Operator

RELAXATION = 1.7  # Eckstein and Bertsekas suggest 1.5 to 1.8
# Each update of `x` takes CG steps from the last, until this share of its residual's norm remains.
INNER_RTOL, MAX_INNER_STEPS = 0.6, 3
CHECK_INTERVAL = 10  # steps between two estimates of the error, each of which may change `ρ`
BALANCE = (
    3.0  # `ρ` times the coefficients' norm over the multipliers': deblurring prefers less, tomography more
)


class SplitObjective(NamedTuple):
    """The parts of the objective."""

    apply_hessian: Operator
    b: Float[Array, " size"]
    apply_transform: Operator
    apply_adjoint: Operator
    precondition: Callable[[Array, Array], Array]
    """`(r, ρ)` to about `(H + ρ K^T K)^-1 r`."""
    apply_prox: Callable[[Array, Array], Array]
    """`(v, ρ)` to `argmin φ(z) + ρ (z - v)² / 2`."""
    compute_gap: Callable[[Array, Array, Array], Array]
    """`(c, z, λ)` to `Σ φ(c) - φ(z) - λ (c - z)`, or another measure in nats of `c - z`."""
    min_rho: Array | float


class AdmmState(NamedTuple):
    """`z` is the sparse copy of `K x`, and the `multipliers` `λ` are a subgradient of `φ` at `z`."""

    x: Float[Array, " size"]
    z: Float[Array, " coefficient"]
    multipliers: Float[Array, " coefficient"]
    rho: Float[Array, ""]
    gap: Float[Array, ""]
    """An estimate of the objective less its minimum."""
    steps: Int[Array, ""]


def run_admm(objective: SplitObjective, start: AdmmState, max_gap: Array, max_steps: Array) -> AdmmState:
    """Take steps from `start` until its `gap` is at most `max_gap`."""
    apply_hessian, b, transform, adjoint, precondition, apply_prox, compute_gap, min_rho = objective

    def take_step(_: Array, pair: tuple[AdmmState, Array]) -> tuple[AdmmState, Array]:
        state, product = pair
        x, z, multipliers, rho = state[:4]

        def take_cg_step(s: tuple[Array, ...]) -> tuple[Array, ...]:
            x, product, r, p, last, count = s
            direction = precondition(r, rho)
            rz = jnp.sum(r * direction)
            p = direction + rz / last * p
            own = apply_hessian(p)
            q = own + rho * adjoint(transform(p))
            length = jnp.where(rz > 0, rz / jnp.sum(p * q), 0)
            return (
                x + length * p,
                product + length * own,
                r - length * q,
                p,
                jnp.where(rz > 0, rz, jnp.inf),
                count + 1,
            )

        r = b - product - adjoint(multipliers + rho * (transform(x) - z))
        target = INNER_RTOL**2 * jnp.sum(r**2)
        x, product = jax.lax.while_loop(
            lambda s: (jnp.sum(s[2] ** 2) > target) & (s[-1] < MAX_INNER_STEPS),
            take_cg_step,
            (x, product, r, 0 * r, jnp.full((), jnp.inf, r.dtype), jnp.asarray(0)),
        )[:2]
        v = z + RELAXATION * (transform(x) - z) + multipliers / rho
        z = apply_prox(v, rho)
        return state._replace(x=x, z=z, multipliers=rho * (v - z)), product

    def run_interval(last: AdmmState) -> AdmmState:
        state, product = jax.lax.fori_loop(0, CHECK_INTERVAL, take_step, (last, apply_hessian(last.x)))
        r, c, steps = (
            b - product - adjoint(state.multipliers),
            transform(state.x),
            state.steps + CHECK_INTERVAL,
        )
        # The distance that remains is taken to be what half as many steps again would cover at this speed.
        distance = jnp.abs(jnp.sum(r * (state.x - last.x))) * steps / (2 * CHECK_INTERVAL)
        dual = jnp.maximum(distance, jnp.sum(r * precondition(r, state.rho)))
        # The changes of `ρ` shrink, so that the iteration still converges.
        limit, target = 1 + 1e4 / (50 + steps) ** 2, BALANCE * norm(state.multipliers) / norm(c)
        rho = jnp.where(target > 0, jnp.clip(target, state.rho / limit, state.rho * limit), state.rho)
        gap = compute_gap(c, state.z, state.multipliers) + dual
        return state._replace(rho=jnp.maximum(rho, min_rho), gap=gap, steps=steps)

    start = start._replace(gap=jnp.full((), jnp.inf, b.dtype))
    return jax.lax.while_loop(lambda s: (s.gap > max_gap) & (s.steps < max_steps), run_interval, start)
