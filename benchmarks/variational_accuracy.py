"""geoVI here and in NIFTy.re against a long NUTS run, on two problems of 64 pixels.

Both get the same model and number of samples. Errors are rms over the pixels, averaged over fresh draws of
the truth and the data.
"""

import argparse
import logging

import blackjax
import jax
import jax.numpy as jnp
import nifty.re as jft
import numpy as np

import jaxinv as ji

jft.logger.setLevel(logging.CRITICAL)


def build_problem(name, seed):
    """Return our prior and likelihood, and the peer's signal model and likelihood."""
    rng, grid = np.random.default_rng(seed), ji.Grid(64, periodic=True)
    field = ji.CorrelatedField(grid, ji.Matern(1, 8, 1.5))
    truth, domain = field.sample(jax.random.key(seed)), {"xi": jft.ShapeWithDtype((64,))}
    observed_indices = np.flatnonzero(np.abs(np.arange(64) - 22.5) > 3)
    if name == "counts":
        gain = np.geomspace(0.5, 20, 64)[observed_indices]
        counts = rng.poisson(gain * np.exp(truth[observed_indices]))
        prior, likelihood, peer = field.map(jnp.exp), ji.Poisson(counts), jft.Poissonian(jnp.asarray(counts))

        def compute_signal(x):
            return prior(x["xi"])
    else:
        gain, data = 1, truth[observed_indices] + 0.3 * rng.normal(size=len(observed_indices))
        std, domain["theta"] = ji.LogNormal(1, 0.5), jft.ShapeWithDtype((10,))
        prior, likelihood = ji.CorrelatedField(grid, ji.Flexible(std)), ji.Gaussian(data, std=0.3)
        peer = jft.Gaussian(data, lambda x: x / 0.3**2, lambda x: x / 0.3)

        def compute_signal(x):
            spectrum = ji.Flexible(std(x["theta"][0]), -3 + 1.5 * x["theta"][1], 2 * x["theta"][2:])
            return ji.CorrelatedField(grid, spectrum)(x["xi"])

    model = jft.Model(lambda x: gain * compute_signal(x)[observed_indices], domain=domain, white_init=True)
    return prior, likelihood.amend(lambda s: gain * s[observed_indices]), compute_signal, peer.amend(model)


def run_nuts(density, steps):
    tune, key = jax.random.split(jax.random.key(0))
    adaptation = blackjax.window_adaptation(blackjax.nuts, density.log_prob, target_acceptance_rate=0.95)
    state, tuned = adaptation.run(tune, density.start, 1000)[0]
    return blackjax.util.run_inference_algorithm(
        key,
        blackjax.nuts(density.log_prob, **tuned),
        steps,
        initial_state=state,
        transform=lambda state, _: density.signal(state.position),
    )[1]


def draw_peer_samples(compute_signal, likelihood, key, n_samples, iterations):
    newton = {"maxiter": 10, "xtol": 1e-4, "cg_kwargs": {"maxiter": 100}}
    samples, _ = jft.optimize_kl(
        likelihood,
        0.1 * jft.Vector(likelihood.init(key)),
        key=key,
        n_total_iterations=iterations,
        n_samples=lambda i: n_samples // 2 if i >= iterations - 3 else 16,
        draw_linear_kwargs={"cg": jft.static_cg, "cg_kwargs": {"maxiter": 200, "absdelta": 1e-6}},
        nonlinearly_update_kwargs={"minimize": jft.optimize._static_newton_cg, "minimize_kwargs": newton},
        linear_minimizer_jit=True,
        nonlinear_minimizer_jit=True,
        kl_kwargs={"minimize_kwargs": newton},
    )
    return jax.vmap(compute_signal)(samples.samples)


def compute_errors(samples, reference):
    std = reference.std(0)
    return np.sqrt(np.mean(np.square([samples.mean(0) - reference.mean(0), samples.std(0) - std] / std), 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--iterations", type=int, default=15, help="the peer's iteration count")
    parser.add_argument("--problems", nargs="+", default=("counts", "spectrum"))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for name in options.problems:
        rows = []
        for seed in range(options.draws):
            (prior, likelihood, *peer), key = build_problem(name, seed), jax.random.key(1000 + seed)
            reference = np.asarray(run_nuts(ji.log_density(prior, likelihood), 20_000))
            actual = ji.optimize_kl(prior, likelihood, key=key, n_samples=options.samples).samples
            peer_samples = draw_peer_samples(*peer, key, options.samples, options.iterations)
            rows.append(
                [compute_errors(np.asarray(samples), reference) for samples in (actual, peer_samples)]
            )
        columns = zip(("jaxinv", "NIFTy.re"), np.mean(rows, 0), np.max(rows, 0), strict=True)
        for library, (mean, std), worst in columns:
            print(
                f"{name:10}{library:10}error of the mean {mean:.3f} σ (at worst {worst[0]:.3f}), "
                f"of σ {std:.1%} ({worst[1]:.1%})",
                flush=True,
            )
