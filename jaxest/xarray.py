"""The estimators along a named dimension, with the coordinates kept. Needs the `xarray` extra.

X is a `DataArray` with the fitted dimension and a dimension of columns, or any `(n, p)` table.
`weights`, `where`, `prior_mean` and the arrays inside a covariance may be `DataArray`s too, whose
own axes (rows or columns) come last. Dask-backed input gives a lazy result.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

try:
    import xarray as xr
except ImportError as error:
    raise ImportError('jaxest.xarray needs xarray. Run: pip install "jaxest[xarray]"') from error

from jaxest import estimators
from jaxest.covariance import Covariance, EstimatedAR
from jaxest.fit import Fit
from jaxest.inputs.combinations import vector
from jaxest.inputs.containers import read
from jaxest.inputs.problem import map_fields
from jaxest.status import Status
from jaxest.tuning import tune

__all__ = ["lmmse", "lse", "tune_prior", "wls"]
Contrasts = Mapping[Hashable, Any] | None


def lse(
    X: Any,
    y: xr.DataArray,
    *,
    dim: Hashable,
    cov: bool = False,
    contrasts: Contrasts = None,
    **keywords: Any,
) -> xr.Dataset:
    """`jaxest.lse` along `dim`, as a `Dataset` of the fit's members, with `t` and `pvalue`.

    `cov` adds the covariance. `contrasts` maps names to what `Fit.contrast` takes, and adds
    `contrast_estimate`, `contrast_stderr`, `contrast_t` and `contrast_pvalue` along `contrast`.

    >>> import jaxest.xarray, xarray as xr
    >>> y = xr.DataArray([[1, 0], [3, 1], [5, 2]], dims=("time", "site"))
    >>> jaxest.xarray.lse([[1, 0], [1, 1], [1, 2]], y, dim="time").coef.sel(term=1).values
    array([2., 1.])
    """
    layout = _Layout(X, y, dim, keywords)
    return layout.dataset(layout.call(estimators.lse), cov, contrasts)


def wls(
    X: Any,
    y: xr.DataArray,
    *,
    dim: Hashable,
    cov: bool = False,
    contrasts: Contrasts = None,
    **keywords: Any,
) -> xr.Dataset:
    """`jaxest.wls` along `dim`, as `lse` here.

    >>> import jaxest.xarray, xarray as xr
    >>> y, w = xr.DataArray([0, 5], dims="time"), xr.DataArray([4, 1], dims="time")
    >>> jaxest.xarray.wls([[1], [1]], y, dim="time", weights=w).coef.values
    array([1.])
    """
    layout = _Layout(X, y, dim, keywords)
    return layout.dataset(layout.call(estimators.wls), cov, contrasts)


def lmmse(
    X: Any,
    y: xr.DataArray,
    *,
    dim: Hashable,
    cov: bool = False,
    contrasts: Contrasts = None,
    **keywords: Any,
) -> xr.Dataset:
    """`jaxest.lmmse` along `dim`, as `lse` here.

    >>> import jaxest.xarray, xarray as xr
    >>> y = xr.DataArray([3], dims="time")
    >>> jaxest.xarray.lmmse([[1, 1]], y, dim="time", noise=1, prior=1).coef.values
    array([1., 1.])
    """
    layout = _Layout(X, y, dim, keywords)
    return layout.dataset(layout.call(estimators.lmmse), cov, contrasts)


def tune_prior(
    X: Any,
    y: xr.DataArray,
    *,
    dim: Hashable,
    cov: bool = False,
    contrasts: Contrasts = None,
    **keywords: Any,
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
    return layout.dataset(tuned.fit, cov, contrasts, **learned)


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
        own: list[Hashable] = ["term"]
        if isinstance(X, xr.DataArray):
            own = [name for name in X.dims if name not in y.dims]
            if dim not in X.dims or len(own) != 1:
                raise ValueError(
                    f"X must have the dimension {dim!r} and one dimension of columns that y lacks, "
                    f"but X has {X.dims} and y has {y.dims}."
                )
        elif len((X := read("X", X)).shape) != 2:
            raise ValueError(
                f"X must be a DataArray or have shape (n, p), but it has shape {X.shape}."
            )
        if own[0] in y.dims:
            raise ValueError("The columns of X get the dimension 'term', which y has. Rename it.")
        self.X, self.y, self.dim, self.keywords = X, y, dim, keywords
        self.terms = own[0], f"{own[0]}_2"
        self.batch = tuple(name for name in y.dims if name != dim)

    def _data(self, name: str, value: Any, core: tuple[Hashable, ...] | int) -> Any:
        """`core` is the argument's own dimensions, or their number if they may have any names."""
        if isinstance(value, Covariance):
            return map_fields(
                value, lambda field, array: self._data(name, array, value.core_axes[field])
            )
        count = core if isinstance(core, int) else len(core)
        if not isinstance(value, xr.DataArray) or value.ndim == 0:
            if value is None or isinstance(value, str | EstimatedAR) or callable(value):
                return value
            item = read(name, value)
            is_column = name in ("weights", "where") and item.axes and item.shape[1:] == (1,)
            if len(item.shape) > count and not is_column:
                raise ValueError(f"{name} has batch axes without names. Pass it as a DataArray.")
            return item
        inner = tuple(d for d in value.dims if d not in self.batch)
        if len(inner) != count or not (isinstance(core, int) or set(inner) == set(core)):
            raise ValueError(
                f"{name} has the dimensions {value.dims}, which do not fit y's, {self.y.dims}."
            )
        order = *self.batch, *(inner if isinstance(core, int) else core)
        return read(name, value).arranged(
            [value.dims.index(d) if d in value.dims else None for d in order]
        )

    def call(self, function: Callable[..., Any]) -> Any:
        rows = (self.dim,)
        cores: dict[str, Any] = {"weights": rows, "where": rows, "prior_mean": self.terms[:1]}
        cores |= dict.fromkeys(["noise", "prior", "scale"], 0)
        keywords = {
            k: self._data(k, v, cores[k]) if k in cores else v for k, v in self.keywords.items()
        }
        return function(
            self._data("X", self.X, (self.dim, self.terms[0])),
            self._data("y", self.y, rows),
            **keywords,
        )

    def dataset(self, fit: Fit, cov: bool, contrasts: Contrasts, **others: Any) -> xr.Dataset:
        names = ["coef", "mse", "rss", "scale", "nobs", "dof", "rank", "cond", "status"]
        names += ["r2" if hasattr(fit, "r2") else "log_evidence"] + ["cov"] * cov
        members, each = {name: getattr(fit, name) for name in names}, fit._each_term()
        members |= {name: getattr(each, name) for name in ("stderr", "t", "pvalue")}
        dims = (*self.batch, *self.terms)
        variables: dict[str, Any] = {
            name: (dims[: value.ndim], value) for name, value in members.items()
        }
        flags = {
            "flag_values": np.array(list(Status), np.int8),
            "flag_meanings": " ".join(status.name.lower() for status in Status),
        }
        if hasattr(fit, "noise"):
            variables["noise_coefs"] = (*self.batch, "lag"), fit.noise.coefs
        variables |= others | {"status": (self.batch, fit.status, flags)}
        labelled = [a for a in (self.X, self.y) if isinstance(a, xr.DataArray)]
        coords: dict[Hashable, Any] = {
            k: c
            for a in labelled
            for k, c in a.coords.items()
            if self.dim not in c.dims and (a is self.y or set(c.dims).isdisjoint(self.y.indexes))
        }
        if len(labelled) == 1:
            coords[self.terms[0]] = list(fit.terms or range(fit.coef.shape[-1]))
        if contrasts:
            coords["contrast"] = list(contrasts)
            p = fit.coef.shape[-1]
            rows = [vector("contrasts", c, p, fit._matcher()) for c in contrasts.values()]
            for name, value in fit.contrast(rows)._asdict().items():
                variables[f"contrast_{name}"] = (*self.batch, "contrast"), value
        if clash := set(variables) & {*coords, *self.batch}:
            variables = {f"{k}_value" if k in clash else k: v for k, v in variables.items()}
        result = xr.Dataset(variables, coords)
        if cov and self.terms[0] in coords:
            result = result.assign_coords({self.terms[1]: result[self.terms[0]].values})
        return result
