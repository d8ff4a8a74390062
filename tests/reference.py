"""Reference results from dense NumPy algebra and closed forms, independent of the package."""

import numpy as np
import scipy.special


def matern(r, smoothness):
    if smoothness == np.inf:
        return np.exp(-(r**2) / 2)
    z = np.sqrt(2 * smoothness) * np.maximum(r, 1e-12)
    return (
        2 ** (1 - smoothness)
        / scipy.special.gamma(smoothness)
        * z**smoothness
        * scipy.special.kv(smoothness, z)
    )


def matern_cov(points, std, length, smoothness):
    """Return the Matérn covariance of points `(..., ndim)`; `length` is a number, a vector or a matrix."""
    points, length = points.reshape(-1, points.shape[-1]), np.asarray(length, float)
    scaled = points @ np.linalg.inv(length).T if length.ndim == 2 else points / length
    return std**2 * matern(np.linalg.norm(scaled[:, None] - scaled, axis=-1), smoothness)


def periodic_cov(shape, spacing, amplitude):
    """Return the covariance of `hartley(amplitude(k) * xi) / V`."""
    k = np.sqrt(sum(f**2 for f in np.meshgrid(*(np.fft.fftfreq(n, spacing) for n in shape), indexing="ij")))
    kernel = np.fft.fftn(amplitude(k) ** 2).real / (np.prod(shape) * spacing ** len(shape)) ** 2
    index = np.indices(shape).reshape(len(shape), -1)
    return kernel[tuple((i[:, None] - i) % n for i, n in zip(index, shape, strict=True))]


def posterior(prior_cov, response, noise_cov, data, prior_mean=0.0):
    """Return the mean and covariance, solved in data space. `noise_cov` may be variances; NaN is missing."""
    data, prior_mean = np.ravel(data), np.broadcast_to(np.ravel(prior_mean), len(prior_cov))
    noise_cov = np.asarray(noise_cov)
    if noise_cov.shape != (len(data), len(data)):
        noise_cov = np.diag(np.broadcast_to(noise_cov.ravel(), len(data)))
    is_measured = ~np.isnan(data)
    response, noise_cov = response[is_measured], noise_cov[np.ix_(is_measured, is_measured)]
    cross_cov = prior_cov @ response.conj().T
    gain = np.linalg.solve(response @ cross_cov + noise_cov, cross_cov.conj().T).conj().T
    reduction = np.eye(len(gain)) - gain @ response
    cov = reduction @ prior_cov @ reduction.conj().T + gain @ noise_cov @ gain.conj().T
    return prior_mean + gain @ (data[is_measured] - response @ prior_mean), cov


def draw(rng, cov):
    values, vectors = np.linalg.eigh(cov)
    return vectors @ (np.sqrt(np.maximum(values, 0)) * rng.standard_normal(len(cov)))


def matrix_of(function, shape):
    """Return the matrix of a linear NumPy function of arrays of this shape."""
    return np.stack(
        [np.ravel(function(basis_vector.reshape(shape))) for basis_vector in np.eye(np.prod(shape))], axis=1
    )


def sigmas_off(actual, mean, cov):
    """Return the largest error of any pixel, in its own posterior standard deviations."""
    return np.max(np.abs(np.ravel(actual) - mean) / np.sqrt(np.diag(cov).real))
