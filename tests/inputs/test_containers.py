"""Whatever holds numbers gives what a clean array gives, and its mask is honoured."""

import datetime
import tracemalloc
from decimal import Decimal

import dask.array
import h5py
import netCDF4
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr

import jaxest
from jaxest import Diagonal
from jaxest.host import chunks
from tests.references import assert_close, line, normal

x, other, FLAGS = (
    np.array([1.0, 2, 4, 7, 8]),
    np.array([1.0, 3, 2, 5, 4]),
    np.array([1, 0, 1, 1, 1]),
)
COLUMNS = {
    "booleans": (FLAGS, pd.Series(FLAGS, dtype=bool)),
    "nullable booleans": (FLAGS, pd.Series(FLAGS, dtype="boolean")),
    "nullable": (x, pd.Series(x, dtype="Int64")),
    "objects": (x, pd.Series(x, dtype=object)),
    "decimals": (x, pd.Series(map(Decimal, x))),
    "sparse": (x, pd.Series(x, dtype="Sparse[float]")),
    "categories": (x, pd.Series(x, dtype="category")),
    "pandas on Arrow": (x, pd.Series(x, dtype="int32[pyarrow]")),
    "Polars booleans": (FLAGS, pl.Series(FLAGS).cast(bool)),
    "Polars decimals": (x, pl.Series(x).cast(pl.Decimal(10, 2))),
    "Polars 128 bits": (x, pl.Series(x).cast(pl.Int128)),
    "Arrow": (x, pa.chunked_array([x[:2], x[2:]])),
    "Arrow decimals": (x, pa.array(map(Decimal, x))),
}


def frame_with(column):
    kind = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
    return kind[type(column).__module__.split(".")[0]](
        {"chunks": other, "dims": column, "data": x**2}
    )


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_of_numbers_is_accepted_in_every_role(name):
    (values, column), frame = COLUMNS[name], frame_with(COLUMNS[name][1])
    expected = np.linalg.lstsq(np.column_stack([other, values, x**2]), np.sqrt(x))[0]
    assert_close(jaxest.lse(frame, np.sqrt(x)).coef, expected)
    assert_close(
        jaxest.xarray.lse(frame, xr.DataArray(np.sqrt(x), dims="t"), dim="t").coef, expected
    )
    assert_close(jaxest.lse(line(other), column).coef, np.linalg.lstsq(line(other), values)[0])
    assert_close(
        jaxest.wls(x[:, None] ** 0, other, weights=column).coef, [np.average(other, weights=values)]
    )


DATES = [datetime.date(2020, 1, day) for day in range(1, 6)]


@pytest.mark.parametrize(
    ("column", "remedy"),
    [
        (pl.Series(DATES), "timedelta64"),
        (pd.Series(DATES), "timedelta64"),
        (pa.array(DATES), "timedelta64"),
        (pd.Series(pd.to_datetime(DATES, utc=True)), "timedelta64"),
        (pl.Series(DATES).diff(), "timedelta64"),
        (pd.Series(list("12345")), "(?i)encode"),
        (pl.Series(list("12345")), "(?i)encode"),
        (pd.Series(list("ababa"), dtype="category"), "(?i)encode"),
    ],
)
def test_any_other_column_is_refused_by_name(column, remedy):
    for X, y, name in (frame_with(column), x, "not numbers: dims"), (line(x), column, "^y "):
        with pytest.raises(TypeError, match=remedy) as error:
            jaxest.lse(X, y)
        error.match(name)


def test_missing_values_are_nan_and_precision_is_kept():
    gap, expected = [None, 3, 2, 5, 4], np.linalg.lstsq(line(x)[1:], other[1:])[0]
    for y in pl.Series(gap), pa.array(gap), pd.Series(gap, dtype="Int8"), gap:
        assert_close(jaxest.lse(line(x), y, nan_policy="omit").coef, expected)
    single = pd.DataFrame({"a": FLAGS > 0, "b": pd.array(x, "Float32")})
    assert jaxest.lse(single, x.astype("f4")).coef.dtype == np.float32


def test_frames_that_are_lazy_or_in_batches():
    columns, expected = {"one": x**0, "x": x}, np.linalg.lstsq(line(x), other)[0]
    for X in pl.LazyFrame(columns), pa.record_batch(columns):
        fit = jaxest.lse(X, other)
        assert fit.terms == ("one", "x")
        assert_close(fit.coef, expected)


@pytest.mark.parametrize("kind", ["matrix", "dataframe"])
def test_what_a_formula_returns(kind):
    y, X = patsy.dmatrices("y ~ x", {"y": other, "x": x}, return_type=kind)
    fit = jaxest.wls(X, y, weights=pd.DataFrame({"w": x**0}))
    assert fit.terms == ("Intercept", "x") and fit.coef.shape == (2,)
    assert_close(fit.coef, np.linalg.lstsq(line(x), other)[0])


def in_netcdf(array, path, packed=False):
    file = netCDF4.Dataset(path, "w")
    dims = [file.createDimension(f"{path.stem}{i}", n) for i, n in enumerate(array.shape)]
    variable = file.createVariable("v", "i2" if packed else "f8", dims, fill_value=-999)
    if packed:
        variable.scale_factor = 0.25
    variable[...] = array
    return variable


def in_hdf5(array, path):
    stored = h5py.File(path, "w").create_dataset("v", data=array.filled(-999))
    stored.attrs["_FillValue"] = [-999.0]
    return stored


MASKED = {
    "NumPy": lambda array, _: array,
    "a list": lambda array, _: list(array),
    "Dask": lambda array, _: dask.array.from_array(array, 2),
    "netCDF4": in_netcdf,
    "netCDF4, packed": lambda array, path: in_netcdf(array, path, packed=True),
    "HDF5": in_hdf5,
    "Zarr": lambda array, _: zarr.array(array.filled(-999), attributes={"missing_value": -999}),
    "xarray, not decoded": lambda array, path: xr.DataArray(
        array.filled(-999),
        dims=[f"{path.stem}{i}" for i in range(array.ndim)],
        attrs={"_FillValue": -999},
    ),
}


@pytest.mark.parametrize("argument", ["X", "y", "weights", "noise"])
@pytest.mark.parametrize("container", MASKED)
def test_a_mask_is_honoured(rng, tmp_path, monkeypatch, container, argument):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 200)
    X, y, w = (rng.integers(1, 40, shape) / 4 for shape in [(7, 9, 2), (7, 9), (7, 9)])
    given, hidden = (
        {"X": X, "y": y, "weights": w, "noise": np.ones((7, 9))},
        rng.random((7, 9)) < 0.2,
    )
    mask = hidden[..., None] & [False, True] if argument == "X" else hidden
    given[argument] = MASKED[container](np.ma.array(given[argument], mask=mask), tmp_path / "a.nc")
    where = np.arange(9) != 4
    fit = jaxest.wls(**given | {"noise": Diagonal(given["noise"])}, where=where)
    for i, root in enumerate(np.sqrt(w) * ~hidden * where):
        assert_close(fit.coef[i], np.linalg.lstsq(root[:, None] * X[i], root * y[i])[0])


def test_masks_in_other_entry_points():
    X, expected = np.ma.masked_equal(line(x), 4), np.linalg.lstsq(line(x)[x != 4], other[x != 4])[0]
    assert_close(jaxest.xarray.lse(X, xr.DataArray(other, dims="t"), dim="t").coef, expected)
    labels = np.ma.array([0, 0, 0, 0, 0], mask=x == 4)
    for count in None, 1:
        fit = jaxest.lse(line(x), other, groups=labels, num_groups=count)
        assert_close(fit.coef[0], expected)
        for predicted in fit.predict(line(x), groups=labels), fit.predict(X)[0]:
            assert np.isnan(predicted).tolist() == (x == 4).tolist()
    windows = jaxest.rolling(line(x), other, window=None, groups=labels)
    assert_close(windows.coef[-1], expected)


def test_a_lazily_opened_file_streams(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 1 << 19)
    X, cube = line(np.arange(400.0)), xr.DataArray(normal(rng, 400, 60, 50), dims=("t", "y", "x"))
    cube[3, 4, 5] = np.nan
    cube.to_netcdf(
        tmp_path / "cube.nc", encoding={"__xarray_dataarray_variable__": {"_FillValue": -9.0}}
    )
    expected = jaxest.lse(X, cube.values, axis=0, nan_policy="omit").coef
    with xr.open_dataarray(tmp_path / "cube.nc") as lazy:
        for call in (
            lambda: jaxest.lse(X, lazy, axis=0, nan_policy="omit"),
            lambda: jaxest.xarray.lse(X, lazy, dim="t", nan_policy="omit"),
        ):
            call()
            tracemalloc.start()
            coef, peak = call().coef, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert_close(coef, expected)
            assert peak < cube.nbytes / 3


def test_nulls_of_an_arrow_dictionary():
    column = pa.table(pd.DataFrame({"g": pd.Categorical([1, 1, 2, 2, None])}))["g"]
    assert jaxest.lse(line(x), column, nan_policy="omit").nobs == 4
    with pytest.raises(ValueError, match="missing labels"):
        jaxest.lse(line(x), other, groups=column)


def test_fill_values_in_labels_and_in_single_precision():
    labels = np.array([1, 1, -99, 2, 2])
    filled = xr.DataArray(labels, attrs={"_FillValue": -99})
    for groups in filled, dask.array.ma.masked_equal(dask.array.from_array(labels), -99):
        assert jaxest.lse(line(x), other, groups=groups).groups.tolist() == [1, 2]
    y = xr.DataArray(np.float32([1, 3, 1e20, 5, 4]), attrs={"missing_value": 1e20})
    assert jaxest.lse(line(x), y).nobs == 4


def test_a_file_whose_problems_are_in_another_order(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 100)
    w = xr.DataArray(rng.uniform(1, 2, (9, 5)), {"site": range(9)}, ("site", "t"), "w")
    w[rng.permutation(9)].to_netcdf(tmp_path / "w.nc")
    with xr.open_dataarray(tmp_path / "w.nc") as lazy:
        fit = jaxest.wls(line(x), np.log(w), weights=lazy)
    assert_close(fit.coef, jaxest.wls(line(x), np.log(w), weights=w).coef)
