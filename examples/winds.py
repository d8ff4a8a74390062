"""Map Jason-3's ocean wind speeds in space and time on the globe, and score them on hidden track segments."""

import jax
import numpy as np
import pandas as pd
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "winds.png", 60, "data")
table = pd.read_csv(options.data)
rows, speeds = np.c_[table.lat, table.lon, table.time / 3600], table.windspeed.to_numpy()
is_hidden = np.arange(len(table)) // 10 % 10 == 5  # a tenth of the track, in segments of about 600 km

points = ji.PointSet.from_lat_lon(rows[:, 0], rows[:, 1], radius=6371, times=rows[:, 2])
kernel = ji.Matern(ji.LogNormal(3, 3), ji.LogNormal([1000, 24], [1000, 24]), 0.5)  # km and hours
likelihood = ji.Gaussian(np.where(is_hidden, np.nan, speeds), std=ji.Uniform(0.2, 2))
fit = ji.fit(ji.CorrelatedField(points, kernel, mean=ji.Normal(8, 3)), likelihood, key=jax.random.key(0))
posterior = ji.wiener_filter(fit.prior, fit.likelihood)

errors, std = (posterior.mean - speeds)[is_hidden], np.hypot(posterior.std, fit.likelihood.std)[is_hidden]
rms_error, coverage = np.sqrt(np.mean(errors**2)), np.mean(np.abs(errors) < 1.96 * std)
print(f"{fit}\nhidden segments: rms error {rms_error:.2f} m/s; {coverage:.0%} are within the 95% interval")
lat, lon = (x.ravel() for x in np.mgrid[-65 : 65 : options.size * 1j, 0 : 360 : options.size * 2j])
wind = posterior.predict((lat, lon, np.full(lat.shape, rows[:, 2].mean())))
panels.save_maps(
    options.out, np.c_[lon, lat], {"mean halfway in time, m/s": wind.mean, "σ": wind.std}, width=6
)
