"""Train a small denoiser on photographs, and use it as the prior to deblur and inpaint another one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import panels
import skimage

import jaxinv as ji

MIN_STD, MAX_STD, PATCH_SIZE, WIDTH = 0.02, 2.0, 16, 32
options = panels.parse_options(__doc__, "learnt_prior.png", 48, count=4000)


class Denoiser(eqx.Module):
    """Tweedie's mean for a product of experts, in which a small network scores each 4 × 4 patch."""

    filters: jax.Array
    hidden: jax.Array
    gains: eqx.nn.MLP

    def __call__(self, x, std):
        windows = np.ndindex(4, 4)
        gains, thresholds = jnp.exp(self.gains(jnp.log(std / 0.2)[None])).reshape(2, WIDTH)

        def compute_energy(x):
            padded = jnp.pad(x - 0.5, 3, "reflect")
            patches = jnp.stack([padded[i : i + len(x) + 3, j : j + x.shape[1] + 3] for i, j in windows], -1)
            squares = (patches @ self.filters * gains / std) ** 2
            return jnp.sum(thresholds * jnp.log1p(squares + squares @ self.hidden**2)) / WIDTH

        return x - std**2 * jax.grad(compute_energy)(x)


@eqx.filter_jit
def take_training_step(model, state, patches, key):
    level_key, noise_key = jax.random.split(key)
    stds = MIN_STD * (MAX_STD / MIN_STD) ** jax.random.uniform(level_key, (len(patches), 1, 1))
    noisy = patches + stds * jax.random.normal(noise_key, patches.shape)
    gradient = eqx.filter_grad(
        lambda f: jnp.mean(((jax.vmap(f)(noisy, stds.ravel()) - patches) / stds) ** 2)
    )(model)
    updates, state = optimiser.update(gradient, state)
    return eqx.apply_updates(model, updates), state


rng, optimiser = np.random.default_rng(0), optax.adam(optax.cosine_decay_schedule(0.01, options.count))
photographs = [skimage.color.rgb2gray(skimage.data.astronaut()), skimage.data.coins(), skimage.data.moon()]
windows = [skimage.util.view_as_windows(panels.resize_image(x, 96), PATCH_SIZE) for x in photographs]
patches = np.reshape(windows, (-1, PATCH_SIZE, PATCH_SIZE))
filters, hidden = jnp.split(jnp.asarray(rng.normal(size=(16 + WIDTH, WIDTH))), [16])
denoiser = Denoiser(
    0.1 * (filters - 0.9 * filters.mean(0)),
    0.05 * hidden,
    eqx.nn.MLP(1, 2 * WIDTH, 16, 1, key=jax.random.key(0)),
)
state = optimiser.init(eqx.filter(denoiser, eqx.is_array))
for step in range(options.count):
    denoiser, state = take_training_step(denoiser, state, rng.choice(patches, 16), jax.random.key(step))

truth, blur = (
    panels.resize_image(skimage.data.camera(), options.size),
    ji.Convolution(np.ones((3, 3)) / 9, "same"),
)
data = np.where(rng.random(truth.shape) < 0.5, blur(truth) + 0.04 * rng.normal(size=truth.shape), np.nan)
likelihood = ji.Gaussian(data, std=0.04).amend(blur)
learnt = ji.sample_posterior(
    ji.DenoiserPrior(denoiser, truth.shape, MIN_STD, MAX_STD),
    likelihood,
    key=jax.random.key(0),
    n_samples=128,
)
gaussian = ji.wiener_filter(
    ji.CorrelatedField(ji.Grid(truth.shape), ji.Matern(0.25, 20, 0.5), 0.5), likelihood
)
psnrs = {}
for name, posterior in {"Gaussian": gaussian, "learnt": learnt}.items():
    psnrs[name] = -10 * np.log10(np.mean((posterior.mean - truth) ** 2))
    coverage = np.mean(np.abs(posterior.mean - truth) < 1.96 * posterior.std)
    print(f"{name} prior: PSNR {psnrs[name]:.1f} dB; {coverage:.0%} are within the 95% interval")
images = {"truth": truth, "data": data, "Gaussian prior": gaussian.mean, "learnt prior": learnt.mean}
panels.save_figure(options.out, images | {"σ": learnt.std, "a sample": learnt.samples[0]})
