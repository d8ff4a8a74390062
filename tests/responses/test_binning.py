"""`Bin` against scikit-image."""

import skimage.transform
from numpy.testing import assert_allclose

import jaxinv as ji


def test_bin_accepts_scalar_factor(rng):
    s = rng.normal(size=(4, 6, 2))
    assert_allclose(ji.Bin(2)(s), skimage.transform.downscale_local_mean(s, 2))
