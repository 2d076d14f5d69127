"""The estimators along a named dimension, with the coordinates kept. Needs the `xarray` extra.

X is a `DataArray` with the fitted dimension and a dimension of columns, or a plain `(n, p)` array.
`weights`, `where`, `prior_mean` and the arrays inside a covariance may be `DataArray`s too, whose
own axes (rows or columns) come last. Dask-backed input gives a lazy result.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

try:
    import pandas as pd
    import xarray as xr
except ImportError as error:
    raise ImportError('jaxest.xarray needs xarray. Run: pip install "jaxest[xarray]"') from error

from jaxest import estimators
from jaxest.covariance import Covariance
from jaxest.fit import Fit
from jaxest.inputs.checks import check_indexes
from jaxest.inputs.problem import map_fields
from jaxest.tuning import tune

__all__ = ["lmmse", "lse", "tune_prior", "wls"]


def lse(
    X: Any, y: xr.DataArray, *, dim: Hashable, cov: bool = False, **keywords: Any
) -> xr.Dataset:
    """`jaxest.lse` along `dim`, as a `Dataset` of the fit's members. `cov` adds the covariance.

    >>> import jaxest.xarray, xarray as xr
    >>> y = xr.DataArray([[1, 0], [3, 1], [5, 2]], dims=("time", "site"))
    >>> jaxest.xarray.lse([[1, 0], [1, 1], [1, 2]], y, dim="time").coef.sel(term=1).values
    array([2., 1.])
    """
    return _Layout(X, y, dim, keywords).fit(estimators.lse, cov)


def wls(
    X: Any, y: xr.DataArray, *, dim: Hashable, cov: bool = False, **keywords: Any
) -> xr.Dataset:
    """`jaxest.wls` along `dim`, as `lse` here.

    >>> import jaxest.xarray, xarray as xr
    >>> y, w = xr.DataArray([0, 5], dims="time"), xr.DataArray([4, 1], dims="time")
    >>> jaxest.xarray.wls([[1], [1]], y, dim="time", weights=w).coef.values
    array([1.])
    """
    return _Layout(X, y, dim, keywords).fit(estimators.wls, cov)


def lmmse(
    X: Any, y: xr.DataArray, *, dim: Hashable, cov: bool = False, **keywords: Any
) -> xr.Dataset:
    """`jaxest.lmmse` along `dim`, as `lse` here.

    >>> import jaxest.xarray, xarray as xr
    >>> y = xr.DataArray([3], dims="time")
    >>> jaxest.xarray.lmmse([[1, 1]], y, dim="time", noise=1, prior=1).coef.values
    array([1., 1.])
    """
    return _Layout(X, y, dim, keywords).fit(estimators.lmmse, cov)


def tune_prior(
    X: Any, y: xr.DataArray, *, dim: Hashable, cov: bool = False, **keywords: Any
) -> xr.Dataset:
    """`jaxest.tune_prior` along `dim`: the posterior as `lse` here, and what was learned.

    >>> import jaxest.xarray, xarray as xr
    >>> y = xr.DataArray([[1, 3], [0, 4], [2, 2]], dims=("site", "time"))
    >>> jaxest.xarray.tune_prior([[1], [1]], y, dim="time").prior_mean.values
    array([2.])
    """
    layout = _Layout(X, y, dim, keywords)
    tuned = layout.call(tune.tune_prior)
    dims = layout.batch[: tuned.scale.ndim]
    learned = {name: (dims, getattr(tuned, name)) for name in ("scale", "converged", "determined")}
    for name, core in ("prior_mean", 1), ("prior_cov", 2), ("prior_mean_cov", 2):
        value = getattr(tuned, name)
        value_dims = layout.batch[: value.ndim - core]
        shape = tuned.fit.status.shape[: len(value_dims)] + value.shape[-core:]
        learned[name] = (
            (*value_dims, *layout.terms[:core]),
            np.broadcast_to(value, shape) if value_dims and value.shape != shape else value,
        )
    return layout.dataset(tuned.fit, cov).assign(learned)


class _Layout:
    """A call's arguments with their dimensions in one order: the batch, then rows or columns."""

    def __init__(self, X: Any, y: xr.DataArray, dim: Hashable, keywords: dict[str, Any]) -> None:
        if not isinstance(y, xr.DataArray):
            raise TypeError(
                f"y must be a DataArray, not {type(y).__name__}. Pass one, such as ds['name']."
            )
        if dim not in y.dims:
            raise ValueError(f"dim={dim!r} is not among the dimensions of y, {y.dims}.")
        if {"axis", "groups"} & set(keywords):
            raise TypeError("jaxest.xarray takes dim=, and neither axis= nor groups=.")
        if dim in y.indexes:
            rows = {"X": X} | {name: keywords.get(name) for name in ("weights", "where")}
            # A default index carries no labels, so it matches by position.
            labelled = {
                k: v
                for k, v in rows.items()
                if not isinstance(getattr(v, "index", None), pd.RangeIndex)
            }
            check_indexes(y=y.indexes[dim].to_series(), **labelled)
        if not isinstance(X, xr.DataArray):
            if np.ndim(X) != 2:
                raise ValueError(
                    f"X must be a DataArray or have shape (n, p), but it has shape {np.shape(X)}."
                )
            X = xr.DataArray(
                np.asarray(X),
                dims=(dim, "term"),
                coords={"term": list(getattr(X, "columns", range(np.shape(X)[1])))},
            )
        own = [name for name in X.dims if name not in y.dims]
        if dim not in X.dims or len(own) != 1:
            raise ValueError(
                f"X must have the dimension {dim!r} and one dimension of columns that y lacks, "
                f"but X has {X.dims} and y has {y.dims}."
            )
        self.X, self.y, self.dim, self.keywords = X, y, dim, keywords
        self.terms = own[0], f"{own[0]}_2"
        self.batch = tuple(name for name in y.dims if name != dim)

    def _data(self, name: str, value: Any, core: tuple[Hashable, ...] | int) -> Any:
        if isinstance(value, Covariance):
            return map_fields(
                value, lambda field, array: self._data(name, array, value.core_axes[field])
            )
        if not isinstance(value, xr.DataArray):
            if np.ndim(value) > (core if isinstance(core, int) else len(core)):
                raise ValueError(f"{name} has batch axes without names. Pass it as a DataArray.")
            return value
        inner = (
            tuple(d for d in value.dims if d not in self.batch) if isinstance(core, int) else core
        )
        if set(value.dims) - set(self.batch) != set(inner) or (
            isinstance(core, int) and len(inner) != core
        ):
            raise ValueError(
                f"{name} has the dimensions {value.dims}, which do not fit y's, {self.y.dims}."
            )
        try:
            xr.align(value, self.X, self.y, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(
                f"The arguments' coordinates differ. Align them first: {error}"
            ) from None
        missing = [d for d in self.batch if d not in value.dims]
        return value.expand_dims(missing).transpose(*self.batch, *inner).data

    def call(self, function: Callable[..., Any]) -> Any:
        rows = (self.dim,)
        cores: dict[str, Any] = {
            "weights": rows,
            "where": rows,
            "prior_mean": self.terms[:1],
            "noise": 0,
            "prior": 0,
            "scale": 0,
        }
        keywords = {
            k: self._data(k, v, cores[k]) if k in cores else v for k, v in self.keywords.items()
        }
        return function(
            self._data("X", self.X, (self.dim, self.terms[0])),
            self._data("y", self.y, rows),
            **keywords,
        )

    def fit(self, function: Callable[..., Fit], cov: bool) -> xr.Dataset:
        return self.dataset(self.call(function), cov)

    def dataset(self, fit: Fit, cov: bool) -> xr.Dataset:
        names = ["coef", "stderr", "mse", "rss", "scale", "nobs", "dof", "rank", "cond", "status"]
        names += ["r2" if hasattr(fit, "r2") else "log_evidence"] + ["cov"] * cov
        dims = (*self.batch, *self.terms)
        members = {name: getattr(fit, name) for name in names}
        variables = {name: (dims[: value.ndim], value) for name, value in members.items()}
        coords = {
            k: c for a in (self.X, self.y) for k, c in a.coords.items() if self.dim not in c.dims
        }
        result = xr.Dataset(variables, coords)
        if self.terms[0] in coords:
            result = result.assign_coords({self.terms[1]: result[self.terms[0]].values})
        return result if cov else result.drop_dims(self.terms[1], errors="ignore")
