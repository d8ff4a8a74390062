"""Readers for the X-ray and magnetic resonance scans."""

import jax.numpy as jnp
import numpy as np
import scipy.ndimage

ROTATION_CENTRE = 295.89  # of the tooth, in detector columns
FIELD_OF_VIEW = 384  # likewise


def read_sinogram(path, detectors, size):
    """Return the line integrals at `detectors`, which are in pixels of a `size`² image."""
    scan, width = np.load(path), FIELD_OF_VIEW / size
    dark, flat = scan["dark"].mean(0), scan["flat"].mean(0)
    integrals = scipy.ndimage.uniform_filter1d(-np.log((scan["counts"] - dark) / (flat - dark)), round(width))
    columns = ROTATION_CENTRE + width * detectors
    return np.array([np.interp(columns, np.arange(len(row)), row) for row in integrals])


def transform_centred(images, transform=jnp.fft.fft2):
    """Apply an orthonormal FFT with the origin at the centre, as scanners store it."""
    return jnp.fft.fftshift(transform(jnp.fft.ifftshift(images, (-2, -1)), norm="ortho"), (-2, -1))


def estimate_coil_maps(kspace, width=20):
    """Return each coil's sensitivity, from the fully sampled `width`² centre of k-space."""
    rows, columns = (np.pad(np.hanning(width + 1)[:-1], ((n - width) // 2,)) for n in kspace.shape[1:])
    images = np.asarray(transform_centred(kspace * np.outer(rows, columns), jnp.fft.ifft2))
    return images / np.linalg.norm(images, axis=0)
