"""`Fourier` against direct sums."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxinv as ji
from tests.responses.helpers import compute_relative_error


def compute_fourier_sum(grid, f, s):
    return (
        np.exp(-2j * np.pi * f @ (grid.points - grid.origin).reshape(-1, grid.ndim).T)
        @ s.ravel()
        * np.exp(-2j * np.pi * f @ grid.origin)
    )


@pytest.mark.parametrize("shape", [(1,), (101,), (17, 19), (4, 5, 6)])
def test_fourier_on_the_lattice_is_the_fft(shape, rng):
    s = rng.normal(size=shape)
    f = np.stack(np.meshgrid(*(np.fft.fftfreq(n, 0.3) for n in shape), indexing="ij"), axis=-1)
    data = ji.Fourier(ji.Grid(shape, spacing=0.3), f.reshape(-1, len(shape)))(s)
    assert_allclose(data, np.fft.fftn(s).ravel(), atol=1e-11)


def test_fourier_error_bound_for_narrow_window_at_corner_pixel(rng):
    grid, f = ji.Grid((8, 8, 8), spacing=(1, 2, 3), origin=5.0), rng.normal(size=(5000, 3))
    corner = np.eye(1, grid.size).reshape(grid.shape)
    assert_allclose(ji.Fourier(grid, f)(corner), compute_fourier_sum(grid, f, corner), atol=3e-8, rtol=0)


@pytest.mark.parametrize("shape", [(5000,), (64, 65)])
def test_fourier_in_float32_keeps_its_phase_far_from_the_origin(shape, rng, float32):
    grid = ji.Grid(shape, spacing=0.3, origin=54_321.1)
    f, s = 3 * rng.normal(size=(100, grid.ndim)), rng.normal(size=shape)
    assert compute_relative_error(ji.Fourier(grid, f)(s), compute_fourier_sum(grid, f, s)) < 1e-6


def test_fourier_gradient_on_the_lattice(rng):
    grid, f, s = ji.Grid(8, origin=2.0), np.fft.fftfreq(8), rng.normal(size=8)
    gradient = jax.jit(jax.grad(lambda f: ji.Fourier(grid, f)(s).real.sum()))(f)
    assert_allclose(
        gradient, compute_fourier_sum(grid, f[:, None], -2j * np.pi * grid.axes[0] * s).real, atol=1e-9
    )


@pytest.mark.parametrize("shape", [(8,), (17, 19), (1, 4), (4, 3, 5)])
def test_fourier_normal_matches_dense(shape, rng):
    grid = ji.Grid(shape, spacing=0.4, origin=3.0)
    f, weight = rng.normal(size=(20, grid.ndim)), rng.random(20)
    a = np.exp(-2j * np.pi * f @ grid.points.reshape(-1, grid.ndim).T)
    s = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    dense = a.conj().T @ (weight[:, None] * a)
    full, real = jax.jit(lambda normal: (normal(s), normal(s.real)))(ji.Fourier(grid, f).normal(weight))
    assert_allclose(np.ravel(full), dense @ s.ravel(), atol=1e-9)
    assert_allclose(np.ravel(real), dense.real @ s.real.ravel(), atol=1e-9)
