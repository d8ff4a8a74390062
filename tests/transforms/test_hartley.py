"""The Hartley transform against NumPy's FFT."""

import jax
import numpy as np

import jaxinv as ji


def test_hartley_matches_fft_and_is_self_adjoint(rng):
    np.testing.assert_allclose(ji.hartley([0, 1, 0, 0]), [1, -1, -1, 1])
    for shape, axes in [
        ((1,), None),
        ((17, 19), None),
        ((4, 5, 6), (0, 2)),
        ((3, 2, 4, 5), None),
        ((6, 4), 0),
    ]:
        x = rng.normal(size=shape)
        modes = np.fft.fftn(x, axes=None if axes is None else np.atleast_1d(axes))
        np.testing.assert_allclose(ji.hartley(x, axes), modes.real + modes.imag, atol=1e-12)
        np.testing.assert_allclose(
            jax.vjp(lambda y, a=axes: ji.hartley(y, a), x)[1](x)[0], ji.hartley(x, axes)
        )
