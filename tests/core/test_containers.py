"""Labels, units, masks, fill values and times are applied or rejected, for every argument."""

import datetime

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from astropy.nddata import CCDData, InverseVariance, StdDevUncertainty, VarianceUncertainty
from astropy.table import Column, Table
from astropy.time import Time
from numpy.testing import assert_allclose, assert_array_equal

import jaxinv as ji
from jaxinv.inference.wiener import solve_problem

NAMES, SHUFFLED = list("abc"), list("cab")
DATA = pd.Series([10.0, 20, 30], NAMES)
WEIGHTS = pd.Series([1.0, 2, 3], NAMES)
COV = pd.DataFrame([[3.0, 1, 0], [1, 2, 0.5], [0, 0.5, 1]], NAMES, NAMES)
IMAGE = xr.DataArray(np.arange(9.0).reshape(3, 3), {"lat": [0.0, 30.1, 60.2], "lon": [0.0, 30.1, 60.2]})
DATES = pd.date_range("2020-01-01", periods=3)


@pytest.mark.parametrize(
    ("data", "std", "expected"),
    [
        ([20, 21] * u.ABmag, 0.05 * u.mag, 0.05),
        ([20, 21] * u.ABmag, 50 * u.mmag, 0.05),
        ([4.4, 4.5] * u.dex(u.cm), 0.1 * u.dex(u.m), 0.1),
        ([20, 21] * u.deg_C, 0.5 * u.K, 0.5),
        ([293, 294] * u.K, 0.9 * u.imperial.deg_F, 0.5),
        ([1 * u.Jy, 2 * u.Jy], Column([5, 5], unit="mJy"), 0.005),
        (xr.DataArray([1.0, 2] * u.Jy), xr.DataArray([5.0, 5] * u.mJy), 0.005),
        ([1, 2] * u.Jy, StdDevUncertainty([5, 5], unit="mJy"), 0.005),
        ([1, 2], VarianceUncertainty([4, 4]), 2),
        (CCDData([1.0, 2], unit="adu"), InverseVariance([4, 0]), [0.5, np.inf]),
    ],
)
def test_noise_is_a_difference_in_the_unit_of_the_data(data, std, expected):
    with u.set_enabled_equivalencies(u.temperature()):
        assert_allclose(ji.Gaussian(data, std=std).std, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ji.Gaussian([1, 2] * u.Jy, std=0.05 * u.ABmag), "std is in mag"),
        (
            lambda: ji.Gaussian(IMAGE.assign_attrs(units="K"), std=IMAGE.assign_attrs(units="mK")),
            "unit of std",
        ),
        (lambda: ji.Gaussian(IMAGE.assign_attrs(scale_factor=0.02), std=1), "data.*scale_factor"),
        (lambda: ji.Gaussian([1 * u.Jy, 2 * u.mJy], std=1), "data.*units"),
        (lambda: ji.Gaussian(["1", "n/a"], std=1), "data cannot be read"),
        (lambda: ji.Normal(Column([1, 2], unit="m"), 1), "Normal's mean in m"),
        (lambda: ji.Interpolate(ji.Grid(4), Table({"x": [1, 2] * u.km})), "points in km"),
        (lambda: ji.Normal(0, cov=scipy.sparse.eye_array(10**5)), "Normal's cov.*too large"),
        (lambda: ji.Gaussian(DATA, std=WEIGHTS.set_axis(list("abd"))), "std does not match.*'c'"),
        (lambda: ji.Gaussian(DATA, std=WEIGHTS.set_axis(list("aab"))), "std does not match.*duplicate"),
        (lambda: ji.Gaussian(IMAGE.values, std=1 + IMAGE.lat), "std has the dimensions"),
        (lambda: ji.Diagonal(IMAGE.lat)(IMAGE.values), "weights has the dimensions"),
        (
            lambda: ji.CorrelatedField(ji.Grid((3, 3)), ji.Matern(1, 1, 1), IMAGE.lat),
            "mean has the dimensions",
        ),
        (lambda: ji.Radon(ji.Grid((4, 4)), np.arange(0, 180, 15)), "degrees"),
        (lambda: ji.Radon(ji.Grid((4, 4)), np.linspace(-180, 180, 7)), "degrees"),
        (lambda: ji.Radon(ji.Grid((4, 4)), xr.DataArray([0, 50, 70], attrs={"units": "deg"})), "degrees"),
    ],
)
def test_ambiguous_argument_error_names_the_argument(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [([1, 2, 3] * u.Jy, [1, 2, 3] * u.mJy, "unit of sensor 1"), (DATA, DATA[SHUFFLED], "labels of sensor 1")],
)
def test_sensors_of_one_signal_must_agree(first, second, message):
    with pytest.raises(ValueError, match=message):
        ji.wiener_filter(ji.Normal(np.zeros(3), 1), ji.Gaussian(first, std=1) + ji.Gaussian(second, std=1))


@pytest.mark.parametrize(
    "data",
    [
        [np.ma.array([1.0, -9999], mask=[0, 1])],
        [1, np.ma.masked],
        [1, None],
        pd.Series([1, pd.NA]),
        xr.DataArray(np.float32([1, -3.4e38]), attrs={"_FillValue": -3.4e38}),
        xr.DataArray([1, -9], attrs={"missing_value": [-8, -9]}),
    ],
)
def test_missing_values(data):
    assert_array_equal(ji.Gaussian(data, std=1).data.ravel(), [1, np.nan])


def test_masked_noise_marks_a_datum_missing_but_nan_noise_does_not():
    assert_array_equal(ji.Gaussian([2, 4], std=pd.Series([1, np.nan])).data, [2, 4])
    assert_array_equal(ji.StudentT([2, 4], np.ma.array([1, 1], mask=[0, 1]), 3).data, [2, np.nan])


def test_from_xarray_applies_fill_values_and_orders_every_array():
    first = IMAGE.where(IMAGE != 4, -9999).assign_attrs(_FillValue=-9999)[::-1]
    unlabelled, rounded = xr.DataArray(first.values, dims=first.dims), IMAGE.T.astype("float32")
    rounded = rounded.assign_coords(lat=IMAGE.lat.astype("float32"))
    _, *arrays = ji.from_xarray(first, unlabelled, rounded)
    assert arrays[0].mean() == 4
    assert_array_equal(arrays[1], first[::-1])
    assert_array_equal(arrays[2], IMAGE)


def test_sparse_matrices_are_densified():
    sparse = scipy.sparse.csr_array(COV.to_numpy())
    assert_array_equal([ji.Gaussian(DATA, cov=sparse).cov, ji.Normal(DATA, cov=sparse).cov], [COV, COV])


@pytest.mark.parametrize(
    "dates",
    [
        list(DATES),
        list(DATES.values),
        pd.Series(DATES.date),
        DATES.to_period("D"),
        pd.Series(DATES.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        [x.replace(tzinfo=datetime.UTC) for x in DATES.to_pydatetime()],
        Time(DATES),
    ],
)
def test_dates_convert_to_days(dates):
    assert ji.Grid.covering(dates, pixels=3, margin=0) == ji.Grid(3, origin=18262)


def test_times_keep_nanoseconds():
    step = np.timedelta64(10, "ns")
    times = np.datetime64("2020-01-01T07:00:00.000000123") + step * np.arange(5)
    grids = [ji.from_xarray(xr.DataArray(np.zeros(5), {"t": times}))[0], ji.Grid(5, step, origin=times[0])]
    for grid in [*grids, ji.Grid.covering(times, pixels=5, margin=0)]:
        assert_allclose(grid.spacing[0] * 86400e9, 10, rtol=1e-3)
        assert_allclose(
            ji.Interpolate(grid, times[:-1] + step // 2)(np.arange(5)), np.arange(4) + 0.5, atol=2e-3
        )


@pytest.mark.parametrize(("grid_dtype", "point_dtype"), [("float64", "float32"), ("float32", "float64")])
def test_edges_match_after_float32_rounding(grid_dtype, point_dtype):
    axes = {"lat": np.linspace(40.1, 41.3, 7), "lon": np.linspace(250.1, 251.3, 7)}
    grid, _ = ji.from_xarray(
        xr.DataArray(np.ones((7, 7)), {k: x.astype(grid_dtype) for k, x in axes.items()})
    )
    corners = pd.DataFrame({"lon": [250.1, 251.3], "lat": [40.1, 41.3]}, dtype=point_dtype)
    assert_allclose(ji.Interpolate(grid, corners)(np.arange(49).reshape(7, 7)), [0, 48], atol=1e-3)
    with pytest.raises(ValueError, match="outside"):
        ji.Interpolate(grid, corners + 0.001)


def build_models(order):
    """Return (prior, likelihood) pairs in which one argument has its labels in `order`."""
    grid, prior, base_likelihood = ji.Grid(3), ji.Normal(np.zeros(3), 1), ji.Gaussian(DATA, std=1)
    weights, cov = WEIGHTS[order], COV.loc[order, order[::-1]]
    return [
        (prior, ji.Gaussian(DATA, std=weights)),
        (prior, ji.Gaussian(DATA, cov=cov)),
        (ji.Normal(weights, WEIGHTS), base_likelihood),
        (ji.Normal(weights, cov=COV), base_likelihood),
        (ji.Normal(np.zeros(3), cov=cov), base_likelihood),
        (ji.CorrelatedField(ji.Grid(3, periodic=True), ji.Matern(1, 1, 1), weights), base_likelihood),
        (prior.map(ji.Diagonal(weights)), base_likelihood),
        (prior, base_likelihood.amend(ji.Diagonal(weights))),
        (prior, base_likelihood.amend(ji.Matrix(COV.loc[order]))),
        (prior, base_likelihood.amend(ji.Interpolate(grid, weights / 2))),
        (prior, base_likelihood.amend(ji.LineOfSight(grid, WEIGHTS[SHUFFLED] / 4, weights))),
        (prior, ji.Gaussian(DATA + 0j, std=1).amend(ji.Fourier(grid, weights / 7))),
    ]


def test_arguments_align_with_data_labels():
    for ordered, shuffled in zip(build_models(NAMES), build_models(SHUFFLED), strict=True):
        expected, size = ji.wiener_filter(*ordered).mean, solve_problem._cache_size()
        assert_allclose(ji.wiener_filter(*shuffled).mean, expected, rtol=1e-12)
        assert solve_problem._cache_size() == size
    assert_allclose(ji.wiener_filter(*build_models(SHUFFLED)[0]).mean, DATA / (1 + WEIGHTS**2))


def test_labels_are_preserved_under_jit():
    compute_mean = jax.jit(lambda prior, likelihood: ji.wiener_filter(prior, likelihood).mean)
    for order in NAMES, SHUFFLED:
        assert_allclose(
            compute_mean(ji.Normal(WEIGHTS[order], 1), ji.Gaussian(DATA, std=1)), (DATA + WEIGHTS) / 2
        )


def test_unalignable_label_order_is_rejected():
    prior, likelihood = ji.Normal(WEIGHTS[SHUFFLED], 1), ji.Gaussian(DATA, std=1)
    for response in (jnp.negative, ji.Matrix(COV)):
        with pytest.raises(ValueError, match="Normal's mean are not in the order"):
            ji.wiener_filter(prior, likelihood.amend(response))


def test_arrays_align_by_dimension_name():
    grid, image = ji.from_xarray(IMAGE)
    zonal, weights = image.mean("lon"), 1 + image.lat / 60.2
    prior = ji.CorrelatedField(grid, ji.Matern(1, 30, 1.5), mean=zonal[::-1])
    assert_array_equal(np.broadcast_to(prior.mean, (3, 3)), zonal.broadcast_like(image))
    likelihood = ji.Gaussian(image, std=1).amend(ji.Diagonal(weights))
    posterior = ji.wiener_filter(ji.Normal(image.T, 1), likelihood)
    assert_allclose(posterior.mean, image * (1 + weights) / (1 + weights**2))
    assert_allclose(posterior.apply_cov(image.T), image / (1 + weights**2))
    assert_allclose(likelihood.log_prob(image.T), likelihood.log_prob(image.values))
    with pytest.raises(ValueError, match="not in the order"):
        ji.to_xarray(posterior, image.T)
    with pytest.raises(ValueError, match="not in the order"):
        ji.wiener_filter(ji.CorrelatedField(grid, ji.Matern(1, 30, 1.5)), ji.Gaussian(image.T, std=1))


def test_lengths_align_with_grid_axis_names():
    grid = ji.Grid.covering(pd.DataFrame({"y": [0, 4], "x": [0, 9]}), pd.Series({"x": 3, "y": 2}), margin=0)
    assert grid == ji.Grid((3, 4), (2, 3))
    prior = ji.CorrelatedField(grid, ji.Matern(1, pd.Series({"x": 5, "y": 1}), 1.5))
    assert_array_equal(prior.spectrum.length, [1, 5])


def test_moments_align_by_label():
    moments = {"signal_cov": 2 * COV, "cross_cov": COV.loc[SHUFFLED], "data_cov": COV.loc[SHUFFLED, SHUFFLED]}
    result = ji.lmmse_from_moments(DATA, signal_mean=WEIGHTS, data_mean=WEIGHTS[SHUFFLED], **moments)
    assert_allclose(result.mean, DATA)


def test_state_space_aligns_by_label():
    def run_filter(order):
        cov, table = COV.loc[order, order[::-1]], pd.DataFrame([DATA, WEIGHTS], DATES[:2])[order]
        return ji.kalman_filter(ji.StateSpace(ji.Normal(WEIGHTS, 1), cov / 4, cov, cov, cov), table).mean

    model = ji.StateSpace(ji.Normal(WEIGHTS.values, 1), COV.values / 4, *[COV.values] * 3)
    assert_allclose(run_filter(SHUFFLED), ji.kalman_filter(model, [DATA.values, WEIGHTS.values]).mean)
    offset = pd.Series([1.0, 2, 3], DATES)
    with pytest.raises(ValueError, match="offset"):
        ji.kalman_filter(ji.StateSpace(ji.Normal(0, 1), 1, 1, 1, 1, offset=offset[::-1]), offset)


def test_save_keeps_masks_keys_and_dtypes(tmp_path):
    masked, key = np.ma.array([1.0, -9999], mask=[0, 1]), jax.random.key(3)
    ji.save(tmp_path / "file", (masked, key, jnp.full(2, 1.5, jnp.bfloat16)))
    loaded = ji.load(tmp_path / "file")
    assert loaded[0].tolist() == [1, None] and loaded[1] == key
    assert loaded[2].dtype == jnp.bfloat16 and loaded[2].tolist() == [1.5, 1.5]
    with pytest.raises(TypeError, match="unit"):
        ji.save(tmp_path / "file", {"flux": [1, 2] * u.mJy})
