"""Deconvolve a diagonal motion blur from a photograph."""

import numpy as np
import panels
import skimage.data

import jaxinv as ji

options = panels.parse_options(__doc__, "deblurring.png", 256)
n, rng = options.size, np.random.default_rng(0)
truth = panels.resize_image(skimage.data.camera(), n)

blur = ji.Convolution(np.eye(9) / 9, mode="valid")
data = blur(truth) + 0.005 * rng.normal(size=(n - 8, n - 8))

prior = ji.CorrelatedField(ji.Grid((n, n), 1 / n), ji.Matern(0.28, 0.25, 0.5), mean=0.5)
posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=0.005).amend(blur))

interior = np.s_[4:-4, 4:-4]
data_rms_error = np.sqrt(np.mean((data - truth[interior]) ** 2))
rms_error = np.sqrt(np.mean((posterior.mean - truth)[interior] ** 2))
print(f"rms error {data_rms_error:.3f} in the data and {rms_error:.3f} in the mean")
print(f"{posterior.info.steps} steps")
panels.save_figure(options.out, {"truth": truth, "data": data, "mean": posterior.mean})
