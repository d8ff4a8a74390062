"""`optimize_kl` against NIFTy.re's, on the same models, to the same reconstruction error and calibration.

NIFTy.re stops at the first iteration that matches our converged result, which no user could know, and gets
the fastest of several settings. We are timed to that same point, and to convergence. Both draw eight samples.
"""

import argparse
import itertools
import logging
import time

import jax
import jax.numpy as jnp
import nifty.re as jft
import numpy as np
from timing import time_calls

import jaxinv as ji

jft.logger.setLevel(logging.CRITICAL)
KEY = jax.random.key(0)


def build_problem(name, size):
    """Return the truth, our prior and likelihood, and the peer's signal model and likelihood."""
    shape = (32, 32, 32) if name == "cube" else (size, size)
    rng, grid = np.random.default_rng(0), ji.Grid(shape, 1 / shape[0], periodic=True)
    spectrum = ji.Matern(1, 0.1, 1.5)
    field, amplitude = ji.CorrelatedField(grid, spectrum), spectrum.amplitude(grid)
    truth, domain = field.sample(jax.random.key(1)), {"xi": jft.ShapeWithDtype(grid.shape)}

    def compute_signal(x):
        return jft.correlated_field.hartley(amplitude * x["xi"]) / grid.size**0.5

    def build_gaussian(data, std, response):
        scale = jnp.where(jnp.isnan(data), 0, 1 / std)
        peer = jft.Gaussian(jnp.nan_to_num(data), lambda x: scale**2 * x, lambda x: scale * x)
        return ji.Gaussian(data, std=std).amend(response), peer, response

    if name == "counts":
        exposure = jnp.geomspace(0.1, 30, size)[:, None]
        counts = rng.poisson(exposure * np.exp(truth))

        def response(s):
            return exposure * jnp.exp(s)

        likelihood, peer = ji.Poisson(counts).amend(response), jft.Poissonian(jnp.asarray(counts))
    elif name == "cube":
        ends = rng.uniform(0, 31 / 32, (2000, 3))
        integrate = ji.chain(jnp.exp, ji.LineOfSight(grid, np.full_like(ends, 0.5), ends))
        likelihood, peer, response = build_gaussian(
            integrate(truth) + 0.1 * rng.normal(size=2000), 0.1, integrate
        )
    elif name == "detector":
        profile = np.exp(-0.5 * (np.arange(-6, 7) / 2) ** 2)
        blur = ji.Convolution(np.outer(profile, profile) / profile.sum() ** 2, mode="wrap")
        detect = ji.chain(blur, jnp.tanh)
        likelihood, peer, response = build_gaussian(
            detect(truth) + 0.05 * rng.normal(size=grid.shape), 0.05, detect
        )
    else:
        cloud = field.sample(jax.random.key(2))
        data = jnp.where(cloud > np.quantile(cloud, 0.7), jnp.nan, truth + 0.1 * rng.normal(size=grid.shape))
        likelihood, peer, response = build_gaussian(data, 0.1, ji.chain())
        std = ji.LogNormal(1, 1)
        field, domain["theta"] = ji.CorrelatedField(grid, ji.Flexible(std)), jft.ShapeWithDtype((10,))

        def compute_signal(x):
            spectrum = ji.Flexible(std(x["theta"][0]), -3 + 1.5 * x["theta"][1], 2 * x["theta"][2:])
            return jft.correlated_field.hartley(spectrum.amplitude(grid) * x["xi"]) / size

    model = jft.Model(lambda x: response(compute_signal(x)), domain=domain, white_init=True)
    return truth, field, likelihood, compute_signal, peer.amend(model)


def measure_quality(samples, truth):
    """Return the rms error of the mean, and its ratio to the rms error bar."""
    error = np.sqrt(np.mean((samples.mean(0) - truth) ** 2))
    return error, error / np.sqrt(np.mean(samples.var(0)))


def time_peer(likelihood, is_matched, mode, cg_steps, timeout):
    """Return the peer's first and warm times to match, or None if it exceeds `timeout` seconds."""
    solver, cg = jft.OptimizeVI(likelihood, 10**6), {"maxiter": cg_steps, "absdelta": 0.01}
    newton = {"maxiter": 5, "xtol": 1e-4, "cg_kwargs": {"maxiter": cg_steps}}

    def run_peer():
        samples = jft.Samples(pos=0.1 * jft.Vector(likelihood.init(KEY)), samples=None, keys=None)
        state, elapsed = (
            solver.init_state(
                KEY,
                n_samples=4,
                sample_mode=mode,
                draw_linear_kwargs={"cg": jft.static_cg, "cg_kwargs": cg},
                nonlinearly_update_kwargs={"minimize_kwargs": newton},
                kl_kwargs={"minimize_kwargs": newton},
            ),
            0.0,
        )
        while elapsed < timeout:
            start = time.perf_counter()
            samples, state = solver.update(samples, state)
            jax.block_until_ready(samples.pos)
            elapsed += time.perf_counter() - start
            if is_matched(samples):
                return elapsed
        return None

    first = run_peer()
    return first and (first, run_peer())


def compare_libraries(name, size, timeout, cg_step_limits):
    truth, prior, likelihood, compute_signal, peer = build_problem(name, size)

    def draw_samples(**options):
        return ji.optimize_kl(prior, likelihood, key=KEY, n_samples=8, **options).samples

    def is_matched(samples):
        peer_quality = measure_quality(samples, truth)
        return peer_quality[0] <= 1.05 * error and abs(np.log(peer_quality[1])) <= abs(np.log(ratio)) + 0.1

    samples, first, warm = time_calls(draw_samples, 3)
    error, ratio = measure_quality(samples, truth)
    loop = ji.Variational(prior, likelihood, n_samples=8)
    state = loop.init(KEY)
    while not (state.residuals.any() and is_matched(loop.posterior(state).samples)):
        state = loop.step(state)
    matched = time_calls(lambda: draw_samples(max_steps=int(state.steps), throw=False), 3)[2]
    print(f"{name}: error {error:.3f} = {ratio:.2f} σ")
    print(f"  jaxinv first call {first:.1f} s, warm {warm:.2f} s, to the match {matched:.2f} s", flush=True)
    times = [
        time_peer(peer, lambda s: is_matched(jax.vmap(compute_signal)(s.samples)), *setting, timeout)
        for setting in itertools.product(("linear_resample", "nonlinear_resample"), cg_step_limits)
    ]
    if not any(times):
        print(f"  NIFTy.re did not match in {timeout:.0f} s: {timeout / first:.1f}× our first call")
        return
    peer_first, peer_warm = np.min(list(filter(None, times)), axis=0)
    print(
        f"  NIFTy.re first call {peer_first:.1f} s ({peer_first / first:.1f}×), "
        f"warm {peer_warm:.2f} s ({peer_warm / warm:.1f}×; {peer_warm / matched:.1f}× to the match)"
    )


if __name__ == "__main__":
    names = ("counts", "spectrum", "detector", "cube")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each setting of the peer")
    parser.add_argument(
        "--cg-steps", type=int, nargs="+", default=(50, 300), help="the peer's CG step limits"
    )
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"{options.size}² on {jax.devices()[0].device_kind}")
    for name in options.problems:
        compare_libraries(name, options.size, options.timeout, options.cg_steps)
