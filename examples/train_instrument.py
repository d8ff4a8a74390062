"""Calibrate a photon counter end to end, through the variational reconstruction of known scenes.

The detector's gain and background are unknown. optax adjusts them to minimise the error of `optimize_kl`.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from panels import parse_options

import jaxinv as ji

options = parse_options(__doc__, "train_instrument.png", 32, count=80)
x = np.arange(options.size) / options.size
field = ji.CorrelatedField(ji.Grid(options.size, 1 / options.size, periodic=True), ji.Matern(1, 0.15, 1.5))
waves = np.stack([x**0, *(f(2 * np.pi * k * x) for k in (1, 2) for f in (np.cos, np.sin))], 1)


def compute_rates(instrument, log_sky):
    return jnp.exp(waves @ instrument["log_gain"] + log_sky) + jnp.exp(instrument["log_background"])


def reconstruct_scene(instrument, counts):
    likelihood = ji.Poisson(counts).amend(lambda s: compute_rates(instrument, s))
    return ji.optimize_kl(field, likelihood, key=jax.random.key(0), n_samples=4).mean


@jax.jit
@jax.value_and_grad
def compute_loss(instrument, scenes, counts):
    return jnp.mean((jax.vmap(reconstruct_scene, (None, 0))(instrument, counts) - scenes) ** 2)


true = {"log_gain": np.array([3, 0.7, 0, -0.3, 0.4]), "log_background": np.log(4)}
scenes = jax.vmap(field.sample)(jax.random.split(jax.random.key(1), 48))
counts = np.random.default_rng(0).poisson(compute_rates(true, scenes)).astype(float)
initial = instrument = {"log_gain": jnp.array([2.5, 0, 0, 0, 0]), "log_background": jnp.zeros(())}
optimiser = optax.adam(0.08)
state, errors = optimiser.init(instrument), []
for _ in range(options.count):
    loss, gradient = compute_loss(instrument, scenes[:24], counts[:24])
    updates, state = optimiser.update(gradient, state)
    instrument = optax.apply_updates(instrument, updates)
    errors.append(loss**0.5)

initial_error, final_error = (
    compute_loss(p, scenes[24:], counts[24:])[0] ** 0.5 for p in (initial, instrument)
)
print(f"rms error of log(sky) on new scenes: {initial_error:.2f} before training, {final_error:.2f} after")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
left.plot(errors)
left.set(xlabel="step", ylabel="rms error of log(sky)", ylim=0)
for name, values in {"true": true, "initial": initial, "trained": instrument}.items():
    label = f"{name}: background {np.exp(values['log_background']):.1f}"
    right.plot(np.exp(waves @ values["log_gain"]), label=label)
right.set(xlabel="pixel", ylabel="gain")
right.legend(frameon=False)
figure.savefig(options.out, dpi=80)
