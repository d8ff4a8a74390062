"""`CorrelatedField`: its generative map and argument validation."""

import jax
import numpy as np
import pytest

import jaxinv as ji


def test_periodic_field_is_hartley_transform_of_latents(rng, float32):
    xi, k = rng.normal(size=(20, 10)), np.hypot(np.fft.fftfreq(20)[:, None], np.fft.fftfreq(10))
    field = ji.CorrelatedField(
        ji.Grid((20, 10), periodic=True), ji.Amplitude(lambda k: 1 / (0.01 + k)), mean=2
    )
    modes = np.fft.fftn(xi / (0.01 + k))
    np.testing.assert_allclose(field(xi), 2 + (modes.real + modes.imag) / 200, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "periodic"), [((20, 31), False), ((6, 9, 7), False), ((14, 4, 9), (False, True, False))]
)
def test_parity_split_preserves_field_and_derivative(rng, shape, periodic):
    class UnsplitMatern(ji.Matern):
        is_mirrored = False

    grid = ji.Grid(shape, periodic=periodic)
    xi = rng.normal(size=ji.CorrelatedField(grid, ji.Matern(1, 1, 1)).domain.shape)
    split, unsplit = (
        jax.jvp(
            lambda length, spectrum_type=spectrum_type: ji.CorrelatedField(
                grid, spectrum_type(1, length, 2.5)
            )(xi),
            (4.0,),
            (1.0,),
        )
        for spectrum_type in (ji.Matern, UnsplitMatern)
    )
    np.testing.assert_allclose(split, unsplit, atol=1e-6)


def test_distribution_samples_have_specified_moments():
    ones = np.ones(100_000)
    for model, mean, std in [
        (ji.LogNormal(3 * ones, 1), 3, 1),
        (ji.Uniform(ones, 4), 2.5, 0.75**0.5),
        (ji.Normal(1j * ones, std=2), 1j, 2),
        (ji.Normal(ones, std=2).map(lambda s: s - 3), -2, 2),
    ]:
        sample = model.sample(jax.random.key(0))
        np.testing.assert_allclose([sample.mean(), sample.std()], [mean, std], atol=0.02)


@pytest.mark.parametrize("mean", [0j, np.full(8, 1 + 1j), ji.Normal(0j, 1)])
def test_complex_mean_gives_a_complex_signal(mean):
    field = ji.CorrelatedField(ji.Grid(8), ji.Matern(1, 4, 1.5), mean)
    assert field.infer_value_shapes() == jax.ShapeDtypeStruct((8,), complex)
