"""Learn the spectrum of WMAP's sky, and draw samples across its mask, with the monopole and dipole free."""

import jax
import jax.numpy as jnp
import numpy as np
import panels

import jaxinv as ji

jax.config.update("jax_enable_x64", True)
options = panels.parse_options(__doc__, "wmap.png", None, "data")
archive = np.load(options.data)
space, theory = ji.HealpixGrid.from_map(archive["temperature"]), archive["cl"]
knots = np.geomspace(2, space.lmax, 6)


def compute_power(log_gains, degrees):
    """The theory's power, times a smooth gain that includes the pixel window. ℓ < 2 gets a wide prior."""
    gains = jnp.exp(jnp.interp(np.log(np.maximum(degrees, 2)), np.log(knots), log_gains))
    return jnp.where(degrees < 2, 1e5, theory[: len(degrees)] * gains)


spectrum = ji.AngularPowerSpectrum(jax.tree_util.Partial(compute_power, ji.Normal(np.zeros(len(knots)), 1)))
likelihood = ji.Gaussian(np.where(archive["mask"], archive["temperature"], np.nan), std=ji.LogNormal(15, 10))
fit = ji.fit(ji.CorrelatedField(space, spectrum), likelihood, key=jax.random.key(0))
posterior = ji.wiener_filter(fit.prior, fit.likelihood, key=jax.random.key(1), n_samples=2)
print(fit, posterior, sep="\n")
ji.plot(posterior, unit="µK")[0].figure.savefig(options.out, dpi=80)
