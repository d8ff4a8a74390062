"""Labelled containers are accepted as inputs, and results keep their coordinates."""

import subprocess
import sys

import astropy.units as u
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.io import fits
from astropy.nddata import CCDData
from astropy.table import MaskedColumn
from astropy.utils.masked import Masked

import jaxinv as ji

HIDDEN = np.array([False, True, False])


def build_1d_array(coordinate):
    return xr.DataArray(np.zeros(len(coordinate)), {"x": coordinate})


def test_import_loads_no_optional_dependency():
    code = "import sys, jaxinv; print({'astropy', 'matplotlib', 'pandas', 'xarray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("data", "middle"),
    [
        (np.array([2, 4, 200], ">f4"), 2),
        (np.array([2, 4, 200], np.uint8), 2),
        (np.ma.array([2, 4, 200], mask=HIDDEN), 0),
        (pd.Series([2, 4, 200], index=[7, 3, 5]), 2),
        (pd.Series([2, None, 200], dtype="Int64"), 0),
        (pd.Series([2, None, 200], dtype="Float32"), 0),
        (xr.DataArray([2, np.nan, 200]), 0),
        ([2, 4, 200] * u.Jy, 2),
        (Masked([2, 4, 200] * u.Jy, mask=HIDDEN), 0),
        (MaskedColumn([2, 4, 200], mask=HIDDEN), 0),
        (CCDData(np.array([2, 4, 200]), unit="adu", mask=HIDDEN), 0),
    ],
    ids=lambda x: type(x).__name__,
)
def test_accepts_containers(data, middle):
    posterior = ji.wiener_filter(ji.Normal(np.zeros(3), 1), ji.Gaussian(data, std=1))
    np.testing.assert_allclose(posterior.mean, [1, middle, 100], atol=1e-12)


def test_noise_is_converted_to_the_unit_of_the_data():
    data = [1, 2] * u.Jy
    np.testing.assert_allclose(ji.Gaussian(data, std=100 * u.mJy).std, 0.1)
    np.testing.assert_allclose(ji.Gaussian(data, cov=np.eye(2) * u.mJy**2).cov, 1e-6 * np.eye(2))
    np.testing.assert_allclose(ji.StudentT(data, 100 * u.mJy, 3).scale, 0.1)
    column = MaskedColumn([100, 7], mask=[False, True], unit="mJy")
    likelihood = ji.Gaussian(MaskedColumn([1, 2], unit="Jy"), std=column)
    np.testing.assert_allclose([likelihood.data, likelihood.std], [[1, np.nan], [0.1, np.nan]])
    np.testing.assert_allclose(ji.Gaussian(data, std=CCDData(np.ones(2), unit="mJy")).std, 1e-3)
    with pytest.raises(u.UnitConversionError):
        ji.Gaussian(data, std=1 * u.m)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ji.Gaussian([1, 2], std=100 * u.mJy),
        lambda: ji.Matern(1, 1 * u.arcmin, 1.5),
        lambda: ji.Grid(4, spacing=0.5 * u.arcsec),
        lambda: ji.Radon(ji.Grid((4, 4)), [0, 90] * u.deg),
        lambda: ji.Normal(0, 5 * u.percent),
    ],
)
def test_rejects_unsupported_quantities(build):
    with pytest.raises(ValueError, match="to_value"):
        build()


def test_noise_is_aligned_to_data_labels():
    std = xr.DataArray([[1.0, 2], [3, 4]], {"y": [5, 4], "x": [0, 1]}, attrs={"unit": "K"})
    _, data = ji.from_xarray(0 * std)
    for given in std, std.T:
        np.testing.assert_array_equal(ji.Gaussian(data, std=given).std, [[3, 4], [1, 2]])
    np.testing.assert_array_equal(ji.Gaussian(data, std=std.min("x")).std, [[3, 3], [1, 1]])
    for given in std.rename(y="lat"), std.assign_coords(y=[5, 6]):
        with pytest.raises(ValueError, match="does not match"):
            ji.Gaussian(data, std=given)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "float32"])
def test_fits_images(tmp_path, dtype):
    image = np.array([[1, 30000], [3, 4]], dtype)
    fits.writeto(tmp_path / "image.fits", image)
    read = fits.getdata(tmp_path / "image.fits", memmap=False)
    np.testing.assert_array_equal(ji.Gaussian(read, std=read).std, image)
    np.testing.assert_array_equal(ji.Convolution([[2]], "same")(read), 2.0 * image)


def test_tables_of_mixed_columns_and_dates():
    dates = pd.to_datetime(["1970-01-03 13:00+01:00", None])
    table = pd.DataFrame({"n": pd.array([1, None]), "flag": pd.array([True, None]), "time": dates})
    np.testing.assert_array_equal(ji.Gaussian(table, std=1).data, [[1, 1, 2.5], [np.nan] * 3])


def test_descending_axis_keeps_coordinates():
    lat, lon = xr.DataArray([2.0, 1, 0, -1, -2], dims="lat"), xr.DataArray([10.0, 10.5, 11], dims="lon")
    original = (3 * lat + lon).assign_coords(lat=lat, lon=lon, band=4).assign_attrs(units="K", valid_max=9)
    grid, image, other = ji.from_xarray(original, original.T)
    assert grid == ji.Grid((5, 3), (1, 0.5), origin=(-2, 10))
    xr.testing.assert_identical(image, other)
    np.testing.assert_allclose(ji.Interpolate(grid, [[1.5, 10.2]])(image), [14.7])

    posterior = ji.wiener_filter(
        ji.Normal(np.zeros(grid.shape), 1), ji.Gaussian(image, std=1), key=jax.random.key(0), n_samples=2
    )
    result = ji.to_xarray(posterior, image).reindex_like(original)
    xr.testing.assert_allclose(result["mean"], original / 2)
    xr.testing.assert_allclose(result["samples"].mean("sample"), original / 2)
    np.testing.assert_allclose(result["std"], 0.5**0.5)
    assert result["std"].attrs == {"units": "K"}
    with pytest.raises(ValueError, match=r"\['lat'\] descend"):
        ji.to_xarray(posterior, original)
    with pytest.raises(ValueError, match=r"shape \(3, 5\)"):
        ji.to_xarray(posterior.mean.T, image)
    with pytest.raises(ValueError, match="lon"):
        ji.from_xarray(original, original.assign_coords(lon=lon + 1))


@pytest.mark.parametrize(
    ("coordinate", "origin", "spacing"),
    [
        ((5_400_000.1 + 10.3 * np.arange(200)).astype("float32"), 5_400_000, 10.3),
        ((40 + np.arange(121) / 120).round(3), 40, 1 / 120),
        (pd.date_range("1970-01-11", periods=9, freq="6h"), 10, 0.25),
        (pd.date_range("1970-01-11", periods=9, freq="6h", tz="UTC")[::-1], 10, 0.25),
        (pd.to_timedelta([12, 24, 36], "h"), 0.5, 0.5),
        ([7], 7, 1),
    ],
)
def test_accepts_axes_uniform_up_to_rounding(coordinate, origin, spacing):
    grid, _ = ji.from_xarray(build_1d_array(coordinate))
    assert grid.origin == (origin,)
    assert grid.spacing == pytest.approx((spacing,), rel=3e-4)


@pytest.mark.parametrize(
    "coordinate",
    [
        [0, 1, 2, 4],
        [0.0, 10, 21, 30],
        np.delete(np.arange(1000) / 10, 500),
        pd.date_range("2001", periods=12, freq="MS"),
    ],
)
def test_uneven_axis_gives_points(coordinate):
    space, _ = ji.from_xarray(build_1d_array(coordinate))
    steps = np.diff(np.asarray(coordinate))
    assert isinstance(space, ji.PointSet)
    np.testing.assert_allclose(np.diff(space.points[:, 0]) / np.diff(space.points[:2, 0]), steps / steps[0])


@pytest.mark.parametrize("coordinate", [[0, 2, 1, 3], [1, 1, 1], [0, np.nan, 2], ["red", "green"]])
def test_invalid_axis_error_names_the_axis(coordinate):
    with pytest.raises(ValueError, match="Axis 'x'"):
        ji.from_xarray(build_1d_array(coordinate))


@pytest.mark.usefixtures("float32")
def test_covering_grid_keeps_precision_with_utm_coordinates(rng):
    local, corner = rng.uniform(0, [20, 9], (30, 2)), np.array([5_412_345.678, 612_345.678])
    points = pd.DataFrame(local + corner)
    grid = ji.Grid.covering(points, pixels=16, margin=0)
    assert grid.shape[0] == 16 and grid.spacing[0] == grid.spacing[1]
    plane = (grid.points - corner) @ [1, 2]
    np.testing.assert_allclose(ji.Interpolate(grid, points)(plane), local @ [1, 2], atol=2e-5)
    labelled = ji.to_xarray(plane, grid, dims=("north", "east"))
    np.testing.assert_array_equal(labelled["north"], grid.axes[0])


def test_covering_grid():
    assert ji.Grid.covering([1, 5], 2, margin=0.25) == ji.Grid(4, 2, origin=0)
    assert ji.Grid.covering([[0, 3], [4, 3]], pixels=5, margin=0) == ji.Grid((5, 1), origin=(0, 3))
    for points, spacing, message in [
        ([1, np.nan], 1, "NaN"),
        ([2, 2], None, "coincide"),
        ([1, 2], 0, "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            ji.Grid.covering(points, spacing)
