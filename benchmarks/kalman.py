"""The Kalman filter and smoother against statsmodels, in float64, with 4 states and 2 sensors.

statsmodels keeps its defaults, so it freezes the covariances once they have converged. Its models
are built outside the timing, and its smoother is asked only for the states and their covariances.
"""

import argparse
import functools

import jax
import numpy as np
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV, KalmanSmoother
from timing import time_calls

import jaxinv as ji

TRANSITION = np.kron([[1.0, 1], [0, 1]], np.eye(2))
PROCESS_COV = 0.1 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
RESPONSE, NOISE_COV, INITIAL_COV = np.eye(2, 4), np.array([[1, 0.3], [0.3, 2]]), 10 * np.eye(4)


def build_peer_model(series):
    peer = KalmanSmoother(2, 4, smoother_output=SMOOTHER_STATE | SMOOTHER_STATE_COV)
    peer.bind(series)
    peer.initialize_known(np.zeros(4), INITIAL_COV)
    peer["transition"], peer["state_cov"], peer["selection"] = TRANSITION, PROCESS_COV, np.eye(4)
    peer["design"], peer["obs_cov"] = RESPONSE, NOISE_COV
    return peer


def run_peer_filter(peer):
    result = peer.filter()
    return result.filtered_state.T, result.filtered_state_cov.T, result.llf


def run_peer_smoother(peer):
    result = peer.smooth()
    return result.smoothed_state.T, result.smoothed_state_cov.T, result.llf


def compare_estimators(name, estimator, peer_estimator, data, repeats):
    model = ji.StateSpace(
        ji.Normal(np.zeros(4), cov=INITIAL_COV), TRANSITION, PROCESS_COV, RESPONSE, NOISE_COV
    )
    run = jax.jit(jax.vmap(estimator, (None, 0))) if data.ndim == 3 else estimator
    peers = [build_peer_model(series) for series in data.reshape(-1, *data.shape[-2:])]
    actual, first, warm = time_calls(lambda: run(model, data), repeats)
    expected, peer_first, peer_warm = time_calls(lambda: [peer_estimator(peer) for peer in peers], repeats)
    for a, b in zip((actual.mean, actual.cov, actual.log_evidence), zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(a, np.reshape(b, a.shape), rtol=1e-6, atol=1e-6)
    cells = "".join(f"{1e3 * seconds:19.1f}" for seconds in (first, warm, peer_first, peer_warm))
    print(f"{name:34}{cells}{peer_warm / warm:14.1f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="length of the long series")
    parser.add_argument("--batch", type=int, default=1000, help="number of short series")
    parser.add_argument("--short", type=int, default=50, help="length of each short series")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--method", default="auto", choices=["auto", "sequential", "parallel"])
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    rng = np.random.default_rng(0)
    long = rng.normal(size=(args.steps, 2)).cumsum(axis=0)
    cases = {
        f"{args.steps} steps": long,
        f"{args.steps} steps, 10% NaN": np.where(rng.random(long.shape) < 0.1, np.nan, long),
        f"{args.batch} × {args.short} steps": rng.normal(size=(args.batch, args.short, 2)).cumsum(axis=1),
    }
    columns = "jaxinv first", "jaxinv warm", "statsmodels first", "statsmodels warm"
    print(f"{'milliseconds':34}{''.join(f'{column:>19}' for column in columns)}{'warm speed-up':>15}")
    for case, data in cases.items():
        for name, estimator, peer_estimator in (
            ("filter", ji.kalman_filter, run_peer_filter),
            ("smoother", ji.kalman_smoother, run_peer_smoother),
        ):
            jax.clear_caches()
            compare_estimators(
                f"{name}, {case}",
                functools.partial(estimator, method=args.method),
                peer_estimator,
                data,
                args.repeats,
            )
    print("Means, covariances and log evidence agree to 1e-6.")


if __name__ == "__main__":
    main()
