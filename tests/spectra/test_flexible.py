"""The offset and the sharp features of `Flexible`."""

import jax
import numpy as np
import pytest

import jaxinv as ji


@pytest.mark.parametrize("periodic", [True, False])
def test_flexible_offset_adds_a_constant_covariance(periodic):
    def compute_covariance(**options):
        field = ji.CorrelatedField(ji.Grid(24, periodic=periodic), ji.Flexible(1, -3, [0.5], **options))
        root = jax.jit(jax.jacfwd(lambda xi: field(xi)))(np.zeros(field.domain.shape))
        return root @ root.T

    np.testing.assert_allclose(compute_covariance(offset_std=3) - compute_covariance(), 9, rtol=1e-3)


def test_flexible_feature_is_a_local_factor():
    grid, features = ji.Grid(512, periodic=True), 4 * (np.arange(47) == 35)
    plain, peaked = (ji.Flexible(1, -3, [0.0], features=x).amplitude(grid) for x in (None, features))
    excess = 2 * np.log(peaked / plain)[:256] - 2 * np.log(peaked / plain)[0]
    assert np.argmax(excess) == 64 and excess[64] == pytest.approx(4, abs=0.01)  # 256 ** (36 / 48)
    assert np.abs(np.delete(excess, np.s_[57:73])).max() < 1e-9
