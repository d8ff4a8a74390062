"""A batch of 1,000 reconstructions in one call, each with a different mask."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "batch.png", 48, count=1000)
grid = ji.Grid((options.size, options.size), 1 / options.size, periodic=True)
prior = ji.CorrelatedField(grid, ji.Matern(std=1, length=0.15, smoothness=1.5))


def simulate_data(key):
    keys = jax.random.split(key, 3)
    truth, centre = prior.sample(keys[0]), jax.random.uniform(keys[1], (2,))
    is_masked = jnp.linalg.norm(grid.points - centre, axis=-1) < 0.25
    return truth, jnp.where(is_masked, jnp.nan, truth + 0.1 * jax.random.normal(keys[2], grid.shape))


@jax.jit
@jax.vmap
def reconstruct_signal(data):
    posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.1), throw=False)
    return posterior.mean, posterior.info.converged


truth, data = jax.vmap(simulate_data)(jax.random.split(jax.random.key(0), options.count))
start = time.perf_counter()
means, converged = jax.block_until_ready(reconstruct_signal(data))
seconds, converged_count = time.perf_counter() - start, int(converged.sum())
rms_error = np.sqrt(np.mean((means - truth)[np.isnan(data)] ** 2))
print(f"{converged_count} of {len(data)} converged in {seconds:.1f} s, with compilation")
print(f"rms error at the masked pixels: {rms_error:.2f} of the prior's σ")
images = {f"{name} {i}": x[i] for i in range(2) for name, x in {"data": data, "mean": means}.items()}
panels.save_figure(options.out, images, (-3, 3), "viridis")
