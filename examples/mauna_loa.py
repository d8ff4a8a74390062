"""Learn the kernel of Rasmussen and Williams (2006, section 5.4.3) from Mauna Loa's CO₂, and extrapolate."""

import jax
import numpy as np
import panels
import statsmodels.api as sm

import jaxinv as ji

jax.config.update("jax_enable_x64", True)  # the trend's variance is 100,000 times the noise's
options = panels.parse_options(__doc__, "mauna_loa.png", None, count=526)
co2 = sm.datasets.co2.load_pandas().data.co2.resample("MS").mean()[-options.count :]
years, near = (co2.index.year + co2.index.month / 12).to_numpy(), lambda x: ji.LogNormal(x, x)


def compute_rational_quadratic(std, length, shape, offsets):
    return std**2 * (1 + (offsets[..., 0] / length) ** 2 / (2 * shape)) ** -shape


trend, residual = ji.Matern(near(50), near(50), np.inf), ji.Matern(near(0.2), near(0.2), np.inf)
seasons = ji.Matern(near(3), near(100), np.inf) * ji.Periodic(1, near(1.5))
anomalies = ji.Covariance(jax.tree_util.Partial(compute_rational_quadratic, near(1), near(1), near(1)))
prior = ji.CorrelatedField(ji.PointSet(years), trend + seasons + anomalies + residual, mean=co2.mean())
fit = ji.fit(prior, ji.Gaussian(co2, std=near(0.2)), key=jax.random.key(0))
future = np.arange(years[0], years[-1] + 20, 1 / 24)
prediction = ji.wiener_filter(fit.prior, fit.likelihood).predict(future)
print(f"{fit}\nlog evidence {fit.log_evidence:.2f}")
panels.save_series(options.out, (years, co2), (future, prediction.mean, prediction.std), "CO₂, ppm")
