"""`Convolution` against SciPy."""

import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxinv as ji
from jaxinv.core.hyperparameters import Hyperparameter


def test_even_psf_is_centred_at_half_its_size():
    assert_array_equal(ji.Convolution([1, 2], mode="same")([0, 0, 1, 0, 0]), [0, 1, 2, 0, 0])


@pytest.mark.parametrize("mode", ["wrap", "same", "valid"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((8,), (4,)), ((17, 19), (6, 5)), ((4, 5, 3), (2, 3, 3)), ((3,), (8,)), ((4,), (11,))],
)
def test_complex_convolution_in_any_dimension(shape, sizes, mode, rng):
    s, psf = rng.normal(size=shape), rng.normal(size=sizes) + 1j * rng.normal(size=sizes)
    response = ji.Convolution(psf, mode=mode)
    if mode == "valid" and sizes > shape:
        with pytest.raises(ValueError, match="must fit"):
            response(s)
    elif mode == "wrap":
        expected = scipy.ndimage.convolve(s, psf, mode="wrap")
        assert_allclose(response(s), expected, atol=1e-12)
        transfer = jax.jit(lambda response: response.transfer(shape))(response)
        assert_allclose(np.fft.ifftn(transfer * np.fft.fftn(s)), expected, atol=1e-12)
    else:
        same = scipy.ndimage.convolve(s, psf, mode="constant")
        assert_allclose(
            response(s), same if mode == "same" else scipy.signal.convolve(s, psf, mode), atol=1e-12
        )
        assert response.transfer(shape) is None


def test_psf_accepts_distribution():
    assert isinstance(ji.Convolution(ji.Normal(np.ones(3), 0.1), mode="same").psf, Hyperparameter)
