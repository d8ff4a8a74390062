"""Predict cadmium in the Jura's topsoil by co-kriging with nickel and zinc, which are known at every site."""

import jax
import numpy as np
import pandas as pd
import panels

import jaxinv as ji

options = panels.parse_options(__doc__, "jura.png", None, "data")
table = pd.read_csv(options.data)
is_hidden, sites = (table.split == "test").to_numpy(), table[["Xloc", "Yloc"]].to_numpy()
data = np.log(table[["Cd", "Ni", "Zn"]].to_numpy())
data[is_hidden, 0] = np.nan

# The covariance of the three metals is learnt at two spatial scales. The noise is a third, of no range.
outputs = ji.Normal(np.zeros(3), cov=ji.Normal(0.2 * np.eye(3), 0.3).map(lambda root: root @ root.T))
fields = {x: ji.CorrelatedField(ji.PointSet(sites), ji.Matern(1, ji.LogNormal(x, x), 0.5)) for x in (0.2, 2)}
prior = {str(length): ji.ProductField(field, outputs) for length, field in fields.items()}
means = np.nanmean(data, 0)
likelihood = ji.Gaussian(data - means, std=ji.LogNormal(np.full(3, 0.1), 0.1)).amend(
    lambda s: sum(s.values())
)
fit = ji.fit(prior, likelihood, key=jax.random.key(0))
cadmium = ji.wiener_filter(fit.prior, fit.likelihood).map(lambda s: sum(s.values())[:, 0] + means[0])

mean_absolute_error = np.abs(np.exp(cadmium.mean) - table.Cd.to_numpy())[is_hidden].mean()
print(f"mean absolute error at the {is_hidden.sum()} hidden sites: {mean_absolute_error:.3f} mg/kg")
maps = {"log Cd, measured": data[:, 0], "mean": cadmium.mean, "σ": cadmium.std}
panels.save_maps(options.out, sites, maps)
