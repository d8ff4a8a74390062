"""Least squares against NumPy and SciPy, in float64: many small problems, and one large dense one.

Each side starts from the same NumPy arrays. SciPy keeps its defaults.
"""

import argparse

import jax
import numpy as np
import scipy.linalg
from timing import time_calls

import jaxinv as ji


def solve_with_jaxinv(a, data):
    return ji.least_squares(ji.Gaussian(data, std=1.0).amend(ji.Matrix(a)), a.shape[1]).mean


def solve_with_numpy(matrices, data):
    return np.array([np.linalg.lstsq(a, d)[0] for a, d in zip(matrices, data, strict=True)])


def solve_with_scipy(a, data):
    return scipy.linalg.lstsq(a, data)[0]


def compare_solvers(name, estimator, peer, shape, repeats):
    rng = np.random.default_rng(0)
    a, data = rng.normal(size=shape), rng.normal(size=shape[:-1])
    actual, first, warm = time_calls(lambda: estimator(a, data), repeats)
    expected, _, peer_warm = time_calls(lambda: peer(a, data), repeats)
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    cells = "".join(f"{1e3 * seconds:14.1f}" for seconds in (first, warm, peer_warm))
    print(f"{' × '.join(map(str, shape)) + ', ' + name:42}{cells}{peer_warm / warm:13.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=10_000, help="number of small problems")
    parser.add_argument("--small", type=int, nargs=2, default=(20, 3), metavar=("DATA", "UNKNOWNS"))
    parser.add_argument("--large", type=int, nargs=2, default=(10_000, 500), metavar=("DATA", "UNKNOWNS"))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    columns = "jaxinv first", "jaxinv warm", "peer warm", "speed-up"
    print(f"{'milliseconds':42}{''.join(f'{column:>14}' for column in columns)}")
    compare_solvers(
        "NumPy loop",
        jax.jit(jax.vmap(solve_with_jaxinv)),
        solve_with_numpy,
        (args.batch, *args.small),
        args.repeats,
    )
    compare_solvers(
        "scipy.linalg.lstsq", solve_with_jaxinv, solve_with_scipy, tuple(args.large), args.repeats
    )
    print("The solutions agree to 1e-9.")


if __name__ == "__main__":
    main()
