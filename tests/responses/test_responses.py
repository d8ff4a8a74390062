"""Properties of every response: agreement with a dense matrix, adjoints, derivatives and transformations."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage
import scipy.signal
import scipy.sparse
from numpy.testing import assert_allclose

import jaxinv as ji
from jaxinv.tracing.linearity import Linearity, classify_linearity


def draw_normal(rng, shape, dtype=float):
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is complex else 0)


def build_matrix(function, shape):
    return np.stack([np.ravel(function(e.reshape(shape))) for e in np.eye(np.prod(shape))], axis=1)


def draw_points(grid, rng, m, margin=0.0):
    return (
        grid.origin + rng.uniform(-margin, np.array(grid.shape) - 1 + margin, (m, grid.ndim)) * grid.spacing
    )


# Each case returns a constructor, its parameter, and a dense reference matrix that is computed independently.


def make_convolution_case(mode, sizes):
    def build_case(grid, rng):
        psf = draw_normal(rng, sizes)

        def convolve(s):
            if mode == "valid":
                return scipy.signal.convolve(s, psf, "valid")
            return scipy.ndimage.convolve(s, psf, mode="wrap" if mode == "wrap" else "constant")

        return lambda psf: ji.Convolution(psf, mode=mode), psf, build_matrix(convolve, grid.shape)

    return build_case


def build_linear_case(grid, rng):
    points = draw_points(grid, rng, 11)
    matrix = build_matrix(lambda s: scipy.interpolate.interpn(grid.axes, s, points), grid.shape)
    return lambda points: ji.Interpolate(grid, points), points, matrix


def build_cubic_case(grid, rng):
    points = draw_points(grid, rng, 11)

    def compute_weights(axis, x):
        nearest, row = np.argsort(abs(axis - x))[:4], np.zeros(len(axis))
        row[nearest] = np.linalg.solve(np.vander(axis[nearest] - x).T, [0, 0, 0, 1])
        return row

    matrix = np.array([np.kron(*map(compute_weights, grid.axes, point)) for point in points])
    return lambda points: ji.Interpolate(grid, points, order=3), points, matrix


def build_bin_case(grid, rng):
    matrix = np.kron(
        *(np.kron(np.eye(n // k), np.ones(k) / k) for n, k in zip(grid.shape, (3, 5), strict=True))
    )
    return lambda _: ji.Bin((3, 5)), np.zeros(1), matrix


def build_fourier_case(grid, rng):
    f = draw_normal(rng, (11, 2))
    return lambda f: ji.Fourier(grid, f), f, np.exp(-2j * np.pi * f @ grid.points.reshape(-1, 2).T)


def build_radon_case(grid, rng):
    angles = rng.uniform(-4, 4, 6)
    x = grid.points.reshape(-1, 2) - grid.points.mean(axis=(0, 1))
    normals = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    width = abs(normals * grid.spacing).max(axis=1)[:, None, None]
    distance = ji.Radon(grid, angles).detectors[:, None] - (normals @ x.T)[:, None]
    matrix = np.prod(grid.spacing) / width * np.maximum(1 - abs(distance) / width, 0)
    return lambda angles: ji.Radon(grid, angles), angles, matrix.reshape(-1, grid.size)


def build_line_of_sight_case(grid, rng):
    ends = np.stack([draw_points(grid, rng, 11, margin=3) for _ in range(2)])

    def integrate_segment(s, a, b):
        p, q = ((x - grid.origin) / grid.spacing for x in (a, b))
        faces = [(np.array([-0.5, n - 0.5]) - x) / (y - x) for x, y, n in zip(p, q, s.shape, strict=True)]
        main = np.argmax(abs(q - p))
        layers = (np.arange(s.shape[main]) - 0.5 - p[main]) / (q - p)[main]
        t = np.unique(np.clip([0, 1, *np.ravel(faces), *layers], 0, 1))
        midpoints = p + (t[1:] + t[:-1])[:, None] / 2 * (q - p)
        inside = np.all((midpoints > -0.5) & (midpoints < np.array(s.shape) - 0.5), axis=1)
        values = scipy.ndimage.map_coordinates(s, midpoints.T, order=1, mode="nearest")
        return np.linalg.norm(b - a) * np.sum(np.diff(t) * inside * values)

    matrix = build_matrix(
        lambda s: [integrate_segment(s, a, b) for a, b in zip(*ends, strict=True)], grid.shape
    )
    return lambda ends: ji.LineOfSight(grid, *ends), ends, matrix


def build_dense_case(grid, rng):
    a = draw_normal(rng, (4, grid.size))
    return ji.Matrix, a, a


def build_sparse_case(grid, rng):
    a = draw_normal(rng, (4, grid.size), complex) * (rng.random((4, grid.size)) < 0.2)
    return lambda _: ji.Matrix(scipy.sparse.csr_array(a)), np.zeros(1), a


CASES = {
    "wrap": make_convolution_case("wrap", (4, 3)),
    "same": make_convolution_case("same", (3, 4)),
    "valid": make_convolution_case("valid", (4, 3)),
    "shifts": make_convolution_case("wrap", (2, 3)),
    "interpolate": build_linear_case,
    "cubic": build_cubic_case,
    "binning": build_bin_case,
    "fourier": build_fourier_case,
    "radon": build_radon_case,
    "line_of_sight": build_line_of_sight_case,
    "dense": build_dense_case,
    "sparse": build_sparse_case,
}
ODD_GRID = ji.Grid((9, 5), spacing=(0.5, 1.2), origin=(-3.0, 7.0))
EVEN_GRID = ji.Grid((6, 10), spacing=0.7)


def apply_forward_and_adjoint(response, s, y):
    return response(s), jax.linear_transpose(response, s)(y.conj())[0].conj()


@pytest.mark.parametrize("grid", [ODD_GRID, EVEN_GRID], ids=["odd", "even"])
@pytest.mark.parametrize("name", CASES)
def test_forward_and_adjoint_match_dense_matrix(name, grid, rng):
    build, parameter, matrix = CASES[name](grid, rng)
    response = build(parameter)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(response))
    signals = [draw_normal(rng, grid.shape, dtype) for dtype in (float, complex)]
    outputs = [jax.eval_shape(response, s) for s in signals]
    probes = [draw_normal(rng, out.shape, complex if jnp.iscomplexobj(out) else float) for out in outputs]
    results = jax.jit(
        lambda r, ss, ys: [apply_forward_and_adjoint(r, s, y) for s, y in zip(ss, ys, strict=True)]
    )
    for s, y, (data, adjoint) in zip(signals, probes, results(response, signals, probes), strict=True):
        expected = matrix.conj().T @ y.ravel()
        assert_allclose(np.ravel(data), matrix @ s.ravel(), atol=1e-10)
        assert_allclose(np.ravel(adjoint), expected if np.iscomplexobj(s) else expected.real, atol=1e-10)
        assert_allclose(np.vdot(y, data).real, np.vdot(adjoint, s).real, atol=1e-10)


@pytest.mark.parametrize("name", CASES)
def test_is_classified_as_linear(name, rng):
    build, parameter, _ = CASES[name](ODD_GRID, rng)
    for dtype in (np.float64, np.complex128):
        kind = classify_linearity(build(parameter), jax.ShapeDtypeStruct(ODD_GRID.shape, dtype))
        assert kind in (Linearity.POINTWISE, Linearity.AFFINE)


@pytest.mark.parametrize("name", ["same", "shifts", "cubic", "fourier", "radon", "line_of_sight"])
def test_first_and_second_derivatives_under_jit_and_vmap(name, rng):
    build, parameter, _ = CASES[name](ODD_GRID, rng)
    x = parameter, draw_normal(rng, ODD_GRID.shape)
    v = tuple(draw_normal(rng, part.shape) for part in x)

    def compute_loss(x):
        return jnp.sum(abs(build(x[0])(x[1]) - 1) ** 2)

    def differentiate_at(step):
        shifted = tuple(a + step * b for a, b in zip(x, v, strict=True))
        return jax.jvp(jax.value_and_grad(compute_loss), (shifted,), (v,))

    h = 1e-7
    results = jax.jit(jax.vmap(differentiate_at))(np.array([-h, 0, h]))
    (values, gradients), (derivatives, curvatures) = jax.tree.map(np.asarray, results)
    assert_allclose(derivatives[1], (values[2] - values[0]) / (2 * h), rtol=1e-6)
    assert_allclose(sum(np.vdot(g[1], b) for g, b in zip(gradients, v, strict=True)), derivatives[1])
    for g, curvature in zip(gradients, curvatures, strict=True):
        assert_allclose(curvature[1], (g[2] - g[0]) / (2 * h), atol=1e-6 * abs(curvature).max())


def test_radon_transpose_batches_over_either_argument(rng):
    build, angles, matrix = build_radon_case(ODD_GRID, rng)
    signals = draw_normal(rng, (*ODD_GRID.shape, 2))
    data, transpose = jax.vjp(jax.vmap(build(angles), in_axes=2), signals)
    assert_allclose(data.reshape(2, -1).T, matrix @ signals.reshape(-1, 2), atol=1e-12)
    assert_allclose(transpose(data)[0].reshape(-1, 2), matrix.T @ matrix @ signals.reshape(-1, 2), atol=1e-11)
    halves = jax.vmap(lambda a: build(a)(signals[..., 0]))(angles.reshape(2, 3))
    assert_allclose(halves.reshape(data[0].shape), data[0], atol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda grid, x: ji.Interpolate(grid, x, order=3),
        lambda grid, x: ji.Fourier(grid, x),
        lambda grid, x: ji.LineOfSight(grid, x, x[::-1]),
    ],
    ids=["cubic", "fourier", "line_of_sight"],
)
def test_temporary_memory_is_bounded_for_one_million_data(build, optimised):
    grid, m = ji.Grid((1024, 1024)), 10**6
    response = jax.eval_shape(lambda x: build(grid, x), jax.ShapeDtypeStruct((m, 2), np.float64))
    signal = jax.ShapeDtypeStruct(grid.shape, np.float64)
    program = jax.jit(apply_forward_and_adjoint).lower(
        response, signal, jax.eval_shape(lambda r, s: r(s), response, signal)
    )
    assert program.compile().memory_analysis().temp_size_in_bytes < 2**29


@pytest.mark.parametrize("name", CASES)
def test_accepts_array_like_inputs(name, rng, float32):
    build, parameter, matrix = CASES[name](EVEN_GRID, rng)
    s = rng.integers(-3, 4, EVEN_GRID.shape)
    for response in (build(parameter.tolist()), build(parameter.astype(">f8"))):
        for signal in (s, s.tolist(), s.astype(">f4"), s.astype(">i2")):
            data = response(signal)
            assert data.dtype in (np.float32, np.complex64)
            assert_allclose(np.ravel(data), matrix @ s.ravel(), atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_shape_error_reports_both_shapes(name, rng):
    build, parameter, _ = CASES[name](EVEN_GRID, rng)
    with pytest.raises(ValueError, match=r"shape \(\d+, \d+\).* shape \(6, 10, 2\)"):
        build(parameter)(np.zeros((6, 10, 2)))


@pytest.mark.parametrize("name", ["same", "interpolate", "fourier", "radon", "line_of_sight"])
def test_traced_nan_is_reported_as_fault(name, rng):
    build, parameter, _ = CASES[name](EVEN_GRID, rng)
    faults = jax.jit(lambda p: build(p).faults())
    assert not any(faults(parameter).values())
    parameter.flat[0] = np.nan
    assert [message for message, applies in faults(parameter).items() if applies and "NaN" in message]
    if name != "same":
        with pytest.raises(ValueError, match="NaN"):
            build(parameter)


def test_documentation_examples_run():
    text = (Path(__file__).parents[2] / "docs" / "responses.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
