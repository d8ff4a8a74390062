"""Track a target with two sensors: an infrequent, noisy position fix and a frequent velocity reading.

The fixes do not drift but are noisy, and stop in a tunnel. The velocities are precise but do not
determine the position. Run: python examples/tracking.py --out tracking.png
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxinv as ji

STEP_COUNT, TUNNEL = 300, slice(130, 200)  # one step is a second
FIX_COV, VELOCITY_COV = np.array([[64.0, 30], [30, 49]]), 0.5**2 * np.eye(2)


def simulate_data():
    """Return the true positions, the fixes and the velocity readings."""
    rng = np.random.default_rng(1)
    heading = 1.4 * np.sin(np.arange(STEP_COUNT) / 38)
    velocity = 1.5 * np.column_stack([np.cos(heading), np.sin(heading)])
    position = np.cumsum(velocity, axis=0) - velocity / 2
    fixes = np.full((STEP_COUNT, 2), np.nan)
    fixes[::5] = position[::5] + rng.multivariate_normal([0, 0], FIX_COV, STEP_COUNT // 5)
    fixes[TUNNEL] = np.nan
    return position, fixes, velocity + rng.multivariate_normal([0, 0], VELOCITY_COV, STEP_COUNT)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="tracking.png", help="path of the output image")
output_path = parser.parse_args().out
truth, fixes, velocities = simulate_data()

# The state is (x, y, vx, vy). One random acceleration drives both, so process_cov is singular.
process_root = 0.1 * np.kron([[0.5], [1]], np.eye(2))
fix_only = ji.StateSpace(
    initial=ji.Normal(np.zeros(4), std=[1e3, 1e3, 10, 10]),
    transition=np.kron([[1, 1], [0, 1]], np.eye(2)),
    process_cov=process_root @ process_root.T,
    response=np.eye(2, 4),
    noise_cov=FIX_COV,
)
both = fix_only.with_sensor(np.eye(2, 4, k=2), VELOCITY_COV)
data = np.column_stack([fixes, velocities])
smoothed = ji.kalman_smoother(both, data, key=jax.random.key(0), n_samples=20)
results = {
    "filter, fixes only": ji.kalman_filter(fix_only, fixes),
    "filter, both sensors": ji.kalman_filter(both, data),
    "smoother, both sensors": smoothed,
}

figure, (path_axes, std_axes) = plt.subplots(2, figsize=(9, 7), height_ratios=[3, 2], layout="constrained")
paths = path_axes.plot(*np.asarray(smoothed.samples).T[:2], color="C2", alpha=0.2, linewidth=0.7)
paths[0].set_label("posterior paths")
path_axes.plot(*fixes.T, "x", color="0.4", markersize=4, label="position fixes")
path_axes.plot(*truth.T, "k--", label="truth")
path_axes.plot(*smoothed.mean.T[:2], color="C2", label="smoother, both sensors")
path_axes.set(xlabel="east (m)", ylabel="north (m)", aspect="equal", title="Tracking with two sensors")
path_axes.legend(fontsize="small")
rms_errors = {
    name: np.sqrt(np.mean(np.sum((result.mean[:, :2] - truth) ** 2, axis=1)))
    for name, result in results.items()
}
for name, result in results.items():
    error = rms_errors[name]
    print(f"{name:24} RMS position error {error:5.1f} m")
    std_axes.semilogy(np.linalg.norm(result.std[:, :2], axis=1), label=f"{name} (RMS error {error:.1f} m)")
std_axes.axvspan(TUNNEL.start, TUNNEL.stop, color="0.92", label="tunnel: no fixes")
std_axes.set(xlabel="time (s)", ylabel="position uncertainty (m)", ylim=(1, 500))
std_axes.legend(fontsize="small", loc="upper center", ncols=2)
figure.savefig(output_path, dpi=100)
