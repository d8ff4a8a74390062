"""Reconstruct a brain from the undersampled k-space of eight coils, and predict hidden samples."""

import numpy as np
import panels
import scans

import jaxinv as ji

options = panels.parse_options(__doc__, "brain.png", None, "data")
kspace = np.load(options.data)["kspace"]
maps, is_sampled = scans.estimate_coil_maps(kspace), kspace[0] != 0
is_hidden = is_sampled & (np.random.default_rng(0).random(is_sampled.shape) < 0.05)


def acquire_kspace(image):
    return scans.transform_centred(maps * image)


field = ji.CorrelatedField(ji.Grid(is_sampled.shape, periodic=True), ji.Matern(0.3, 10, 0.5))
likelihood = ji.Gaussian(np.where(is_sampled & ~is_hidden, kspace, np.nan), std=0.015)
parts = ji.wiener_filter(
    {"real": field, "imag": field}, likelihood.amend(lambda s: acquire_kspace(s["real"] + 1j * s["imag"]))
)
stds, std_error = parts.error_bars(32)  # `.std` would take minutes to reach 3%
mean, std = parts.mean["real"] + 1j * parts.mean["imag"], np.hypot(stds["real"], stds["imag"])

residuals = (acquire_kspace(mean) - kspace)[:, is_hidden]
relative_error = np.linalg.norm(residuals) / np.linalg.norm(kspace[:, is_hidden])
print(f"{parts.info.steps} steps; rms error at the hidden samples: {relative_error:.1%} of their size")
images = {
    "sampled": is_sampled,
    "|mean|": abs(mean) / np.quantile(abs(mean), 0.995),
    f"σ, to {std_error:.0%}": std,
}
panels.save_figure(options.out, images)
