"""Train a network through a Wiener filter to downweight outliers.

One datum in ten is an unlabelled outlier. The network maps the data to a noise level for each datum, and its
loss is the squared error of the reconstruction.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jaxinv as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

prior = ji.CorrelatedField(ji.Grid(48, periodic=True), ji.Matern(std=1, length=10, smoothness=1.5))


class Denoiser(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, data):
        differences = jnp.stack([data - jnp.roll(data, shift) for shift in (-2, -1, 1, 2)], axis=1)
        std = 0.05 + jax.nn.softplus(jax.vmap(self.network)(jnp.abs(differences)))
        return ji.wiener_filter(prior, ji.Gaussian(data, std=std)).mean


def simulate_data(key):
    keys = jax.random.split(key, 3)
    truth, noise = prior.sample(keys[0]), jnp.where(jax.random.bernoulli(keys[1], 0.1, (48,)), 3, 0.1)
    return truth, truth + noise * jax.random.normal(keys[2], (48,))


@eqx.filter_jit
def compute_loss(estimator, key, batch_size=32):
    truth, data = jax.vmap(simulate_data)(jax.random.split(key, batch_size))
    return jnp.mean((jax.vmap(estimator)(data) - truth) ** 2)


@eqx.filter_jit
def take_step(model, state, key):
    updates, state = optimiser.update(eqx.filter_grad(compute_loss)(model, key), state)
    return eqx.apply_updates(model, updates), state


model, optimiser = Denoiser(eqx.nn.MLP(4, "scalar", 32, 2, key=jax.random.key(0))), optax.adam(0.01)
state = optimiser.init(eqx.filter(model, eqx.is_array))
for key in jax.random.split(jax.random.key(1), options.steps):
    model, state = take_step(model, state, key)


def apply_linear_filter(data):
    """Apply the best linear filter, which treats the outliers as additional noise variance."""
    return ji.wiener_filter(prior, ji.Gaussian(data, std=(0.9 * 0.1**2 + 0.1 * 3**2) ** 0.5)).mean


linear_rms_error, rms_error = (
    compute_loss(estimator, jax.random.key(2), 500) ** 0.5 for estimator in (apply_linear_filter, model)
)
print(f"rms error on new data: best linear filter {linear_rms_error:.3f}, trained layer {rms_error:.3f}")
