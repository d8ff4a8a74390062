"""Position 20 sensors by gradient descent on the posterior variance, from a regular layout.

The variance is weighted towards a river, along which accuracy is most important.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "sensor_placement.png", 20, count=100)
grid = ji.Grid((options.size, options.size), 1 / (options.size - 1))
prior = ji.CorrelatedField(grid, ji.Matern(std=1, length=0.25, smoothness=1.5))
y, x = np.moveaxis(grid.points, -1, 0)
importance = 0.1 + np.exp(-0.5 * ((y - 0.5 - 0.25 * np.sin(6 * x)) / 0.1) ** 2)


def compute_variance(points):
    """Return the weighted variance and σ. Neither depends on the data values, so those are zero."""
    likelihood = ji.Gaussian(np.zeros(20), std=0.1).amend(ji.Interpolate(grid, points, order=3))
    std = ji.wiener_filter(prior, likelihood).std
    return jnp.average(std**2, weights=importance), std


@jax.jit
def take_step(points, state):
    (value, std), gradient = jax.value_and_grad(compute_variance, has_aux=True)(points)
    update, state = optimiser.update(gradient, state)
    return jnp.clip(points + update, 0, 1), state, (points, value, std)


points = jnp.array([[(i + 0.5) / 4, (j + 0.5) / 5] for i in range(4) for j in range(5)])
optimiser, history = optax.adam(0.01), []
state = optimiser.init(points)
for _ in range(options.count):
    points, state, record = take_step(points, state)
    history.append(record)
initial_variance, final_variance = history[0][1], history[-1][1]
print(f"weighted variance: regular layout {initial_variance:.3f}, optimised {final_variance:.3f}")

figure, axes = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
for ax, title, (points, value, std) in zip(
    axes, ("regular", "optimised"), (history[0], history[-1]), strict=True
):
    image = ax.pcolormesh(x, y, std, vmin=0, vmax=1)
    ax.contour(x, y, importance, [0.6], colors="white", linewidths=1)
    ax.plot(points[:, 1], points[:, 0], "ro")
    ax.set(title=f"{title}: variance {value:.3f}", aspect=1, xticks=[], yticks=[])
figure.colorbar(image, label="σ")
figure.savefig(options.out, dpi=80)
