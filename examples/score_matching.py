"""Learn the score of noisy data by denoising score matching, and denoise with Tweedie's formula.

The network is trained on samples only. Its estimate is compared with the exact posterior mean (MMSE) and
with the best linear estimate (LMMSE). Run: python examples/score_matching.py --out score_matching.png
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxinv as ji

WEIGHTS, MEANS, STDS = np.array([0.5, 0.3, 0.2]), np.array([0, 3, -3.5]), np.array([0, 0.3, 0.6])
NOISE_STD, STEP_COUNT, BATCH_SIZE = 0.7, 2000, 256


def simulate_data(rng, shape):
    """Return signals and their noisy data."""
    choice = rng.choice(len(WEIGHTS), shape, p=WEIGHTS)
    signal = rng.normal(MEANS[choice], STDS[choice])
    return signal, rng.normal(signal, NOISE_STD)


def train_network(signals, data):
    """The minimiser of `E[(network(d) - (s - d) / noise²)²]` is the score of the marginal of `d`."""
    network = eqx.nn.MLP("scalar", "scalar", 32, 2, jnp.tanh, key=jax.random.key(0))
    weights, structure = eqx.partition(network, eqx.is_array)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, STEP_COUNT))

    def compute_loss(weights, signal, data):
        return jnp.mean(
            (jax.vmap(eqx.combine(weights, structure))(data) - (signal - data) / NOISE_STD**2) ** 2
        )

    def take_step(state, batch):
        updates, moments = optimiser.update(jax.grad(compute_loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    (weights, _), _ = jax.lax.scan(take_step, (weights, optimiser.init(weights)), (signals, data))
    return eqx.combine(weights, structure)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="score_matching.png", help="path of the output image")
output_path, rng = parser.parse_args().out, np.random.default_rng(0)
network = train_network(*simulate_data(rng, (STEP_COUNT, BATCH_SIZE)))

truth, data = simulate_data(rng, 20_000)
prior = ji.Mixture(WEIGHTS, list(map(ji.Normal, MEANS, STDS)), independent=True)
likelihood = ji.Gaussian(data, std=NOISE_STD)
learnt = {"likelihood": likelihood, "score": jax.vmap(network), "space": "data"}
linear = ji.lmmse(prior, likelihood)
estimates = {
    "LMMSE": (linear.mean, linear.std),
    "exact MMSE": (
        ji.tweedie(prior, likelihood),
        ji.tweedie_cov(prior, likelihood, diagonal=True) ** 0.5,
    ),
    "Tweedie, learnt score": (ji.tweedie(**learnt), None),
}

figure, (mean_axes, std_axes) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
mean_axes.plot(data[:1500], truth[:1500], ".", color="0.75", markersize=3, label="simulated pairs")
order = np.argsort(data)
mean_squared_errors = {name: np.mean((mean - truth) ** 2) for name, (mean, _) in estimates.items()}
for (name, (mean, std)), style in zip(estimates.items(), ["C0-", "k-", "C1--"], strict=True):
    error = mean_squared_errors[name]
    print(f"{name:22} mean squared error {error:.3f}")
    mean_axes.plot(data[order], mean[order], style, label=f"{name} (MSE {error:.3f})")
    if std is not None:
        std_axes.plot(data[order], std[order], style, label=name)
mean_axes.set(xlabel="datum", ylabel="signal", title="Estimate")
std_axes.set(xlabel="datum", ylabel="standard deviation", title="Error bar", ylim=(0, 2))
mean_axes.legend(fontsize="small")
std_axes.legend(fontsize="small")
figure.savefig(output_path, dpi=100)
