"""The evidence lower bound `E_q[log p(d, x) - log q(x)]` of a variational posterior.

A sample's residual `r` is the root of `g(r) = z`, for a draw `z` of covariance `A`: see `equations`. So

    log q = -g A^-1 g / 2 + log det(A) / 2 + log det(1 + A^-1 D),        D = dg/dr - A

The last term is `∫₀¹ tr[(A + s D)^-1 D] ds`, and is zero for MGVI. A sample with no root has no such density.
For it the term is half of that for `D = A(m + r) - A`, which is never smaller.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxinv.core.arrays import norm
from jaxinv.core.compilation import jit
from jaxinv.core.faults import Faults, compute_checked, merge_faults
from jaxinv.core.random import make_key
from jaxinv.inference.evidence.log_evidence import compute_unchecked_evidence
from jaxinv.inference.variational.equations import Latent, Linearisation, build_change_function
from jaxinv.inference.variational.metric import approximate_metric_inverse, solve_jacobian
from jaxinv.inference.variational.parameter_posterior import draw_theta_residuals
from jaxinv.inference.variational.sample_posterior import Approximation, SamplePosterior
from jaxinv.inference.variational.scoring import compute_state_root
from jaxinv.linalg.cg import Operator
from jaxinv.solvers.base import MANY_SOLVES, RightHandSide
from jaxinv.solvers.inverse import Inverse
from jaxinv.solvers.selection import invert_system
from jaxinv.solvers.settings import Settings
from jaxinv.tracing.adjoints import build_adjoint, linearise

NODE_COUNT = 3  # of the Gauss-Legendre rule: within 3% for eigenvalues of `1 + A^-1 D` from 0.1 to 10
PROBE_RTOL = 1e-3


def estimate_elbo(posterior: SamplePosterior) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """Estimate the evidence lower bound `log p(d) - KL(q || p(xi | d))` of a variational posterior `q`.

    It is normalised like `log_evidence`, which it equals on a linear Gaussian model. Learnt parameters are
    integrated out. Of two models of the same data, the one with the larger value is the more probable.

    Args:
        posterior: A result of `optimize_kl`. More samples give a smaller error.

    Returns:
        The value in nats, and its standard error.

    Raises:
        TypeError: If `posterior` is any other result, or was loaded from a file.
        InferenceError: If a solve fails, unless the estimator had `throw=False`.
    """
    if not isinstance(posterior, SamplePosterior):
        raise TypeError(
            f"`posterior` must be a result of optimize_kl, got {type(posterior).__name__}. For a linear "
            "Gaussian model, use log_evidence."
        )
    if posterior.approximation is None:
        raise TypeError(
            "`posterior` was loaded from a file, which holds signals and not their latents. Call "
            "estimate_elbo before save, or repeat optimize_kl with position=posterior.latent."
        )
    inputs = posterior.approximation, posterior.settings
    return compute_checked(_estimate_elbo, inputs, posterior.convergence.error, posterior.settings.throw)


@jit
def _estimate_elbo(inputs: tuple[Approximation, Settings]) -> tuple[tuple[Array, Array], Faults]:
    approximation, settings = inputs
    family, state = approximation.family, approximation.state
    fixed, count = Linearisation.build(family, state), len(state.residuals)
    system, inverse = fixed.system, invert_system(fixed.system, settings, MANY_SOLVES)
    probe_key, logdet_key, earlier_key = jax.random.split(
        jax.random.fold_in(make_key(state.seed), count + 1), 3
    )
    is_geometric = approximation.is_geometric or family.parameter_count > 0
    precondition = approximate_metric_inverse(system, settings) if is_geometric else None

    def compute_log_ratio(index: Array) -> tuple[Array, Faults]:
        r, theta = state.residuals[index], state.theta + state.theta_residuals[index]
        change, jacobian = linearise(
            build_change_function(fixed, index) if is_geometric else system.apply_jacobian, r
        )
        x, report, *_ = inverse.solve(
            inverse.solver.make_rhs(system, r, change), settings.tol / (10 * r.size**0.5)
        )
        # This form of `g A^-1 g` has an error of second order in that of `x`.
        image = system.apply_jacobian(x)
        log_density = -jnp.sum(x * (r - x / 2)) - jnp.sum(image * (change - image / 2))
        faults = inverse.find_faults(report, True)
        if precondition is not None:
            key = jax.random.fold_in(probe_key, index // 2)  # so the first order cancels within a pair
            log_density += _probe_log_jacobian(inverse, precondition, jacobian, state.has_no_root[index], key)
        return -family.compute_energy(theta, state.centre + r) - log_density, faults

    ratios, faults = jax.lax.map(compute_log_ratio, jnp.arange(count))
    if family.parameter_count:
        ratios -= draw_theta_residuals(*fixed, compute_state_root(*fixed))[1]
    logdet, logdet_error, logdet_faults = inverse.solver.compute_logdet(system, settings, logdet_key, None)
    value, faults = ratios.mean() - logdet / 2, merge_faults(jax.tree.map(jnp.any, faults), logdet_faults)
    independent = ratios.reshape(-1, 2).mean(1) if count > 2 else ratios
    rounding = 10 * jnp.finfo(value.dtype).eps * (jnp.abs(ratios).mean() + logdet + system.latent.size)
    errors = [independent.std(ddof=1) / (count // 2) ** 0.5, logdet_error / 2, settings.tol**2, rounding]
    for sensor, term in zip(fixed.likelihood.parts, system.terms, strict=True):
        if not family.parameter_count:  # otherwise it is a part of the energy
            value += sensor.likelihood.compute_normalisation(term.prediction)
        errors.append(term.noise.estimate_normalisation(jnp.iscomplexobj(term.innovation))[1])
    if approximation.earlier is not None:
        earlier, error, earlier_faults = compute_unchecked_evidence(
            approximation.earlier, settings, earlier_key, None
        )
        value, errors, faults = value - earlier, [*errors, error], merge_faults(faults, earlier_faults)
    return (value, norm(jax.lax.stop_gradient(jnp.stack(errors)))), faults


def _probe_log_jacobian(
    inverse: Inverse, precondition: Operator, jacobian: Operator, has_no_root: Array, key: PRNGKeyArray
) -> Array:
    """Return an estimate of `log det(1 + A^-1 D)` from one draw, for the sample's own `jacobian`."""
    system = inverse.system

    def apply_difference(x: Latent) -> Latent:
        image = jacobian(x)
        own = build_adjoint(jacobian, system.latent)(has_no_root * image)
        return own + system.apply_adjoint(~has_no_root * image - system.apply_jacobian(x))

    latent, noise = system.draw_white_inputs(key)
    z = latent + system.apply_adjoint(noise)
    b = apply_difference(inverse.solve(RightHandSide(z), PROBE_RTOL).x)

    def probe_trace(s: Array) -> Array:
        def apply(x: Latent) -> Latent:
            return system.apply_precision(x) + s * apply_difference(x)

        return jnp.sum(z * solve_jacobian(apply, b, precondition, inverse.settings))

    nodes, weights = np.polynomial.legendre.leggauss(NODE_COUNT)
    traces = jax.lax.map(probe_trace, jnp.asarray((nodes + 1) / 2))
    return jnp.sum(jnp.asarray(weights) * traces) / jnp.where(has_no_root, 4, 2)
