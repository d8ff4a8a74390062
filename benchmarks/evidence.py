"""The log evidence with its gradient, under clouds, in float64: against one mean, and against tinygp."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import tinygp
from problems import build_prior, draw_masked_problem, draw_noise_map
from timing import time_calls, time_single_call

import jaxinv as ji


def compare_with_mean(n=512):
    data, prior = jnp.asarray(draw_masked_problem("clouds", (n, n))[1]), build_prior((n, n))

    def build_model(p, data):
        spectrum = ji.Amplitude(lambda k: p[0] * prior.spectrum.fn(k))
        return ji.CorrelatedField(prior.grid, spectrum), ji.Gaussian(data, std=p[1])

    compute_mean = jax.jit(lambda p, data: ji.wiener_filter(*build_model(p, data)).mean)
    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(lambda p, data: ji.log_evidence(*build_model(p, data)))
    )
    p = jnp.array([1, 0.1])
    mean_seconds = time_calls(lambda: compute_mean(p, data))[2]
    _, first, warm = time_calls(lambda: compute_value_and_gradient(p, data), 2)
    print(f"{n}²: first call {first:.1f} s, warm {warm:.2f} s, which is {warm / mean_seconds:.0f} means")


def compare_with_tinygp(n=120):
    rng, grid, p = np.random.default_rng(0), ji.Grid((n, n)), jnp.array([1, 12, 0.1])
    is_observed = np.isfinite(draw_noise_map("clouds", rng, grid.shape))
    truth = ji.CorrelatedField(grid, ji.Matern(p[0], p[1], 1.5)).sample(jax.random.key(0))
    data = jnp.where(is_observed, truth + 0.1 * rng.normal(size=grid.shape), np.nan)

    def compute_evidence(p, data):
        prior = ji.CorrelatedField(grid, ji.Matern(p[0], p[1], 1.5))
        return ji.log_evidence(prior, ji.Gaussian(data, std=p[2]), return_error=True)

    def compute_peer_evidence(p, points, values):
        kernel = p[0] ** 2 * tinygp.kernels.Matern32(p[1], distance=tinygp.kernels.L2Distance())
        return tinygp.GaussianProcess(kernel, points, diag=p[2] ** 2).log_probability(values)

    ((value, error), gradient), warm = time_single_call(
        jax.value_and_grad(compute_evidence, has_aux=True), p, data
    )
    (exact, exact_gradient), peer_seconds = time_single_call(
        jax.value_and_grad(compute_peer_evidence), p, grid.points[is_observed], data[is_observed]
    )
    print(f"{is_observed.sum()} observed pixels")
    print(f"  jaxinv {warm:6.2f} s  {value:.1f} ± {error:.1f}, gradient {np.round(gradient, 1)}")
    print(
        f"  tinygp {peer_seconds:6.2f} s  {exact:.1f}, gradient {np.round(exact_gradient, 1)}: "
        f"{peer_seconds / warm:.0f}×"
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_enable_x64", True)
    compare_with_mean()
    compare_with_tinygp()
