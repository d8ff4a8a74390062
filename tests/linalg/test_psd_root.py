"""Square roots of covariance matrices, and their derivatives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxinv.linalg.psd_root import compute_psd_root

compute_root = jax.jit(compute_psd_root)


@pytest.mark.parametrize(("rank", "phase"), [(4, 1), (2, 1), (2, 1j)])
def test_root_reproduces_the_covariance_in_any_units(rng, rank, phase):
    factor = rng.normal(size=(4, rank)) + phase * rng.normal(size=(4, rank))
    cov, units = factor @ factor.conj().T, np.logspace(-100, 100, 4)
    root, is_valid = compute_root(cov * np.outer(units, units))
    root = np.asarray(root) / units[:, None]
    assert is_valid
    assert_allclose(root @ root.conj().T, cov, atol=1e-12)


@pytest.mark.parametrize(
    "cov", [np.diag([1.0, 1, 1, -1e-30]), 2 - np.eye(4), np.tri(4), np.full((4, 4), np.nan)]
)
def test_invalid_covariance_is_flagged(cov):
    assert not compute_root(cov)[1]


def test_derivative_at_repeated_eigenvalues(rng):
    tangent = rng.normal(size=(3, 3))
    tangent += tangent.T
    differentiate = jax.jit(lambda cov: jax.jvp(lambda x: compute_psd_root(x)[0], (cov,), (tangent,))[1])
    assert_allclose(differentiate(4 * np.eye(3)), tangent / 4)
    assert np.isfinite(differentiate(np.ones((3, 3)))).all()
