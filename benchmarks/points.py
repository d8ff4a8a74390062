"""Fields on points and products of fields, in float64.

`accuracy` compares the sparse factor with dense algebra. `race` fits a Matérn 3/2 with noise and predicts
hidden points, beside gpboost's Vecchia model. `products` times a product beside a plain field of as many
pixels.
"""

import argparse
import itertools
import resource
import time

import jax
import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.spatial
from timing import time_calls

import jaxinv as ji

HIDDEN_COUNT = 2000
CORRELATIONS = {
    0.5: lambda r: np.exp(-r),
    1.5: lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    2.5: lambda r: (1 + 5**0.5 * r + 5 / 3 * r**2) * np.exp(-(5**0.5) * r),
    np.inf: lambda r: np.exp(-(r**2) / 2),
}


def measure_accuracy(options):
    print("| Dimension | Smoothness | Noise | Steps | Mean, σ rms | σ, rms |\n|---|---|---|---|---|---|")
    rng, count = np.random.default_rng(0), 3200
    for dimension, smoothness in itertools.product(options.dimensions, CORRELATIONS):
        points, length = rng.random((count, dimension)), 0.1 * dimension
        cov = CORRELATIONS[smoothness](scipy.spatial.distance.cdist(points, points) / length)
        truth = np.linalg.cholesky(cov + 1e-9 * np.eye(count)) @ rng.normal(size=count)
        prior, is_measured = (
            ji.CorrelatedField(ji.PointSet(points), ji.Matern(1, length, smoothness)),
            abs(points[:, 0] - 0.5) > 0.1,
        )
        for noise in (0.02, 0.5):
            data = np.where(is_measured, truth + noise * rng.normal(size=count), np.nan)
            root = np.linalg.cholesky(cov[is_measured][:, is_measured] + noise**2 * np.eye(is_measured.sum()))
            rows = scipy.linalg.solve_triangular(root, np.c_[data, cov][is_measured], lower=True)
            mean, std = rows[:, 0] @ rows[:, 1:], np.sqrt(1 - np.sum(rows[:, 1:] ** 2, 0))
            posterior = ji.wiener_filter(prior, ji.Gaussian(data, std=noise), throw=False)
            errors = (np.sqrt(np.mean((x / std) ** 2)) for x in (posterior.mean - mean, posterior.std - std))
            steps = posterior.info.steps if posterior.info.converged else "refused"
            print(dimension, smoothness, noise, steps, *(f"{x:.3f}" for x in errors), sep=" | ", flush=True)


def simulate_points(count):
    """Return points, noisy values and true values of a field that is drawn on a fine grid."""
    rng, grid = np.random.default_rng(0), ji.Grid((2048, 2048), spacing=1 / 1024, periodic=True)
    image = np.asarray(ji.CorrelatedField(grid, ji.Matern(1, 0.05, 1.5)).sample(jax.random.key(0)))
    points = rng.random((count + HIDDEN_COUNT, 2))
    truth = scipy.ndimage.map_coordinates(image, 1024 * points.T)
    return points, truth + 0.1 * rng.normal(size=len(points)), truth


def predict_with_jaxinv(points, data, targets):
    prior = ji.CorrelatedField(
        ji.PointSet(points), ji.Matern(ji.LogNormal(1, 1), ji.LogNormal(0.2, 0.3), 1.5)
    )
    fit = ji.fit(prior, ji.Gaussian(data, std=ji.LogNormal(0.3, 0.3)), key=jax.random.key(0))
    prediction = ji.wiener_filter(fit.prior, fit.likelihood).predict(targets)
    return np.asarray(prediction.mean), np.asarray(prediction.std)


def predict_with_gpboost(points, data, targets):
    import gpboost

    model = gpboost.GPModel(
        gp_coords=points, cov_function="matern", cov_fct_shape=1.5, gp_approx="vecchia", num_neighbors=30
    )
    model.fit(data)
    result = model.predict(gp_coords_pred=targets, predict_var=True, predict_response=False)
    return result["mu"], np.sqrt(result["var"])


def run_race(options):
    print("| Library | Points | Call | Time, s | RMSE | Coverage | Peak, GB |\n|---|---|---|---|---|---|---|")
    points, data, truth = simulate_points(n := options.points)
    runs = [("jaxinv", predict_with_jaxinv)] * options.calls + [("gpboost", predict_with_gpboost)] * (
        not options.alone
    )
    for call, (name, predict) in enumerate(runs):
        start = time.perf_counter()
        mean, std = predict(points[:n], data[:n], points[n:])
        seconds, errors = time.perf_counter() - start, mean - truth[n:]
        figures = seconds, np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * std)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(name, n, call + 1, *(f"{x:.4g}" for x in (*figures, peak)), sep=" | ", flush=True)


def time_products(_):
    def build_field(*shape):
        return ji.CorrelatedField(ji.Grid(shape), ji.Matern(1, 16, 1.5))

    print("| Prior | Mask | Route | Steps | Warm, s |\n|---|---|---|---|---|")
    colours = ji.Normal(np.zeros(3), cov=0.8 + 0.2 * np.eye(3))
    for name, prior, spatial_axes in [
        ("512² × 3", ji.ProductField(build_field(512, 512), colours), 2),
        ("887², plain", build_field(887, 887), 2),
        ("128² × 64", ji.ProductField(build_field(128, 128), build_field(64)), 2),
        ("1024², plain", build_field(1024, 1024), 2),
    ]:
        signal = np.asarray(prior.sample(jax.random.key(0)))
        clouds = np.asarray(build_field(*signal.shape[:spatial_axes]).sample(jax.random.key(1))) > 0.5
        data = signal + 0.1 * np.random.default_rng(0).normal(size=signal.shape)
        data[clouds] = np.nan
        model = prior, ji.Gaussian(data, std=0.1)
        posterior, _, warm = time_calls(lambda model=model: ji.wiener_filter(*model), repeats=1)
        print(
            name, "clouds", posterior.info.route, posterior.info.steps, f"{warm:.2f}", sep=" | ", flush=True
        )


if __name__ == "__main__":
    tasks = {"accuracy": measure_accuracy, "race": run_race, "products": time_products}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--calls", type=int, default=2, help="of jaxinv; the first is cold")
    parser.add_argument("--alone", action="store_true", help="omit gpboost")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    tasks[options.task](options)
