"""Adaptive Clenshaw-Curtis quadrature of a density that is given by its logarithm."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxinv.core.arrays import matmul

# The most bisections of one integral. The error at a jump halves with each, so `eps**0.6` in float64 takes
# about 31 for each jump, and this limit resolves two.
MAX_BISECTIONS = 80
# The tolerance of the relative error is `eps` to this power. A chosen margin above the rounding of the sums.
TOLERANCE_EXPONENT = 0.6
NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2


def _compute_clenshaw_curtis_weights(nodes: np.ndarray) -> np.ndarray:
    """Return the weights that integrate polynomials over [0, 1] exactly.

    They are the first row of the inverse Vandermonde matrix, since only the Legendre polynomial `P_0` has
    a nonzero integral.
    """
    return np.linalg.inv(np.polynomial.legendre.legvander(2 * nodes - 1, len(nodes) - 1))[0]


WEIGHTS = _compute_clenshaw_curtis_weights(NODES)
# The difference from the embedded rule on every second node estimates the error.
ERROR_WEIGHTS = WEIGHTS - np.kron(_compute_clenshaw_curtis_weights(NODES[::2]), [1, 0])[:-1]


def bisect_panels(log_density: Callable[[Array], Array], edges: Float[Array, " edge"]) -> tuple[Array, Array]:
    """Repeatedly bisect the panel with the largest error. Return the new edges and the relative error.

    `log_density` is elementwise and must not be differentiated here. The nodes of a panel include its
    endpoints, so a jump or a steep gradient next to an edge is detected.
    """
    nodes, rules = NODES.astype(edges.dtype), np.stack([WEIGHTS, ERROR_WEIGHTS]).astype(edges.dtype)

    def integrate_panel(low: Float[Array, ""], high: Float[Array, ""]) -> Float[Array, "4"]:
        """Return `[low, high, log(integral), log(error)]`."""
        values = log_density(low + (high - low) * nodes)
        values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
        log_max = jnp.maximum(values.max(), jnp.finfo(values.dtype).min)
        sums = matmul(jnp.asarray(rules), jnp.exp(values - log_max))
        return jnp.concatenate([jnp.stack([low, high]), log_max + jnp.log((high - low) * jnp.abs(sums))])

    def compute_relative_error(panels: Float[Array, "panel 4"]) -> Float[Array, ""]:
        return jnp.exp(jax.nn.logsumexp(panels[:, 3]) - jax.nn.logsumexp(panels[:, 2]))

    def bisect_worst_panel(state: tuple[Array, Array]) -> tuple[Array, Array]:
        panels, panel_count = state
        index = jnp.argmax(panels[:, 3])
        low, high = panels[index, :2]
        middle = (low + high) / 2
        halves = jax.vmap(integrate_panel)(jnp.stack([low, middle]), jnp.stack([middle, high]))
        return panels.at[jnp.stack([index, panel_count])].set(halves), panel_count + 1

    initial_panels = jax.vmap(integrate_panel)(edges[:-1], edges[1:])
    empty_panels = jnp.tile(jnp.array([edges[-1], edges[-1], -jnp.inf, -jnp.inf]), (MAX_BISECTIONS, 1))
    tolerance = jnp.finfo(edges.dtype).eps ** TOLERANCE_EXPONENT
    panels, _ = jax.lax.while_loop(
        lambda state: (state[1] < len(state[0])) & (compute_relative_error(state[0]) > tolerance),
        bisect_worst_panel,
        (jnp.concatenate([initial_panels, empty_panels]), jnp.asarray(len(initial_panels))),
    )
    return jnp.append(jnp.sort(panels[:, 0]), edges[-1]), compute_relative_error(panels)


def discretise_density(
    log_density: Callable[[Array], Array], edges: Float[Array, " edge"]
) -> tuple[Array, Array]:
    """Return sorted nodes and their log masses. A node with a non-finite `log_density` has zero mass."""
    widths = jnp.diff(edges)[:, None]
    nodes = (edges[:-1, None] + widths * NODES.astype(edges.dtype)).ravel()
    weights = (widths * WEIGHTS.astype(edges.dtype)).ravel()
    values = jax.lax.stop_gradient(log_density(nodes))
    is_valid = jnp.isfinite(values) & (weights > 0)
    # Invalid nodes are evaluated at the mode, so that their derivatives are finite.
    values = log_density(jnp.where(is_valid, nodes, nodes[jnp.argmax(jnp.where(is_valid, values, -jnp.inf))]))
    return nodes, jnp.where(is_valid, values + jnp.log(jnp.where(is_valid, weights, 1)), -jnp.inf)
