"""Check the arguments of a call. Shapes, types and options raise; values are left to a status."""

import operator
from typing import Any, Literal

import jax
import numpy as np

from jaxest.covariance import AR, Covariance, Diagonal, Isotropic, LowRank, Precision, is_correlated
from jaxest.host.arrays import as_array, is_jax, result_dtype
from jaxest.host.precision import Precise
from jaxest.inputs.problem import Options, Problem, batch_ndims, is_wide, map_fields

COVARIANCE_TYPES = (
    "Isotropic(var), Diagonal(var), Dense(matrix), Factor(L), Precision(matrix) or AR(coefs, var)"
)
NanPolicy = Literal["propagate", "omit"]
MOST_COLUMNS = 4096  # where p×p matrices are formed
MOST_CORRELATED_ROWS = 16384  # where an n×n matrix is


def check(
    given: Problem,
    nan_policy: str = "propagate",
    axis: int = -1,
    required: tuple[str, ...] = (),
    groups: Any = None,
) -> tuple[Problem, Options]:
    """Raise on a wrong shape, type or option. Values are not looked at."""
    check_choice("nan_policy", nan_policy, ("propagate", "omit"))
    for name in required:
        if getattr(given, name) is None:
            raise TypeError(f"{name} is required, but it is None.")
    X = as_array("X", given.X)
    if X.ndim < 2 or X.shape[-1] == 0:
        raise ValueError(
            f"X must have shape (..., n, p) with at least one column, but it has shape {X.shape}. "
            "Pass X[..., None] for a single column, or X[None] for a single row."
        )
    n, p = X.shape[-2:]
    y = None if given.y is None else as_array("y", given.y)
    y_ndim = None if y is None else y.ndim
    axis = _row_axis(axis, y_ndim)
    per_rows = {"y": given.y, "weights": given.weights, "where": given.where}
    if isinstance(given.noise, Diagonal | LowRank):
        per_rows["noise"] = given.noise.var
    # A frame's index labels the rows only if they run down it.
    check_indexes(
        X=given.X,
        **{
            k: v
            for k, v in per_rows.items()
            if getattr(v, "ndim", 0) == 1 or (axis == -2 and k != "noise")
        },
    )
    if axis != -1 and y is not None and getattr(per_rows.get("noise"), "shape", ()) == y.shape:
        raise ValueError(
            "noise=Diagonal(var) is shaped like y, but a covariance has its rows last whatever "
            "axis= says. Move that axis of y and var last, or pass weights=1/var and a scale of 1."
        )

    def per_row(name: str, value: Any) -> Any:
        return (
            None
            if value is None
            else _rows_last(name, as_array(name, value), axis, y_ndim, X.shape)
        )

    y, weights, where = (
        per_row("y", y),
        per_row("weights", given.weights),
        per_row("where", given.where),
    )
    _check_real("weights", weights)
    if where is not None and where.dtype != bool:
        raise TypeError(
            f"where must be boolean, but it has dtype {where.dtype}. Pass a comparison such as "
            "where=(flags > 0), with no missing values, or pass numbers as weights=."
        )
    for name, value in zip(Problem._fields, given, strict=True):
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            if name not in ("X", "y", "weights", "where"):
                raise ValueError(f"{name} has masked entries. Pass {name}.filled(value).")
            kept = ~value.mask.any(-1) if name == "X" else per_row(name, ~value.mask)
            where = kept if where is None else where & kept

    mean = None if given.prior_mean is None else as_array("prior_mean", given.prior_mean)
    if mean is not None and mean.shape[-1:] not in ((), (p,)):
        raise ValueError(
            f"prior_mean must have shape (..., {p}), one entry per column of X, or be a scalar, "
            f"but it has shape {mean.shape}."
        )
    scale = None if given.scale is None else as_array("scale", given.scale)
    _check_real("scale", scale)
    noise = check_covariance("noise", given.noise, n, "row")
    prior = check_covariance("prior", given.prior, p, "column")

    true_noise = check_covariance("true_noise", given.true_noise, n, "row")

    problem = Problem(X, y, weights, where, noise, prior, mean, scale, true_noise, given.tally)
    _check_combination(problem)
    check_broadcast(problem, tally="the summary")
    traced_labels = groups if isinstance(groups, jax.core.Tracer) else None
    dtype = result_dtype(jax.tree.leaves((problem, traced_labels)))
    if mean is not None and mean.ndim == 0:
        problem = problem._replace(prior_mean=mean.repeat(p))
    if is_jax((problem, traced_labels)):
        problem = _beside_jax(problem, dtype)
        dtype = np.promote_types(dtype, float) if isinstance(problem.X, Precise) else dtype
    omit_nan = nan_policy == "omit"
    return problem, Options(dtype, omit_nan, axis, is_wide(problem, omit_nan))


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def refuse_correlated(problem: Problem, feature: str) -> None:
    if is_correlated(problem.noise):
        raise ValueError(
            f"{feature} does not take correlated noise, such as {type(problem.noise).__name__}. "
            "Pass weights= or Diagonal noise."
        )


def limit_square(problem: Problem, function: str) -> None:
    if (n := problem.X.shape[-2]) > MOST_CORRELATED_ROWS:
        raise ValueError(
            f"With {type(problem.noise).__name__} noise, {function} forms an n×n matrix and takes "
            f"at most {MOST_CORRELATED_ROWS} rows, but X has {n}."
        )


def require_variance(problem: Problem) -> None:
    if isinstance(problem.noise, AR) and problem.noise.var is None:
        raise ValueError("noise=AR(coefs) needs its innovation variance here. Pass AR(coefs, var).")


def check_count(name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def check_indexes(**arguments: Any) -> None:
    """pandas would match rows by label, and arrays match them by position."""
    labelled = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in labelled[1:]:
        first, reference = labelled[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise ValueError(
                f"{first} and {name} have different pandas indexes. Pass {name}.loc[{first}.index] "
                f"to match rows by label, or {name}.to_numpy() to match them by position."
            )


def _row_axis(axis: int, ndim: int | None) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {axis!r}.") from None
    if ndim and not -ndim <= axis < ndim:
        raise ValueError(f"axis={axis} is out of range for y, which has {ndim} axes.")
    return axis % ndim - ndim if ndim else -1


def _rows_last(
    name: str, array: Any, axis: int, y_ndim: int | None, design: tuple[int, ...]
) -> Any:
    """A vector is the rows themselves. Anything else lines up with y from the right."""
    own, n = -1 if array.ndim == 1 else axis, design[-2]
    if array.ndim >= -own and array.shape[own] == n:
        return array if own == -1 else array.transpose(*np.delete(range(array.ndim), own), own)
    place = "its last axis" if own == -1 else f"axis {array.ndim + own}"
    if array.ndim == 2 and array.shape == (n, 1):
        remedy = f"Pass {name}[:, 0], or a frame's one column."
    elif name == "y" and len(design) > 2 and array.shape[:-1] == design[:-1]:
        remedy = (
            f"For several outputs per design, pass X[{':, ' * (len(design) - 2)}None] with "
            f"axis={len(design) - 2}."
        )
    elif n in array.shape and name == "y":
        remedy = f"To fit along the axis of that length, pass axis={array.shape.index(n)}."
    elif name == "y":
        remedy = "X has shape (..., n, p) and y has shape (..., n)."
    else:
        remedy = "Pass one entry per row, or an array shaped like y; the row axis never broadcasts."
    raise ValueError(
        f"{name} must have the {n} rows of X on {place}, but it has shape {array.shape}. " + remedy
    )


def _check_real(name: str, array: Any) -> None:
    if array is not None and array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, but it has dtype {array.dtype}. Pass its real part.")


def check_covariance(role: str, value: Any, size: int, unit: str) -> Covariance | None:
    if value is None:
        return None
    if not isinstance(value, Covariance):
        if isinstance(value, str | type) or as_array(role, value).ndim > 0:
            came = (
                repr(value)
                if isinstance(value, str | type)
                else f"an array of shape {np.shape(value)}"
            )
            raise TypeError(
                f"{role} must be a scalar or say what it holds, but it is {came}. "
                f"Pass jaxest.{COVARIANCE_TYPES}."
            )
        value = Isotropic(value)
    kind = type(value).__name__
    if isinstance(value, AR) and value.var is None and role != "noise":
        raise ValueError(f"{role}=AR(coefs) needs its innovation variance. Pass AR(coefs, var).")

    def checked(field: str, array: Any) -> Any:
        name, core = f"{role}={kind}({field})", value.core_axes[field]
        if isinstance(array, np.ma.MaskedArray):
            array = np.ma.filled(array.astype(np.result_type(array, np.float32)), np.nan)
        array = as_array(name, array)
        if field == "var":
            _check_real(name, array)
        if field == "coefs" and array.shape[-1:] in ((), (0,)):
            raise ValueError(
                f"{name} needs one coefficient per lag on its last axis, as in AR([0.5])."
            )
        expected = {
            "var": (size,) * core,
            "matrix": (size, size),
            "L": (size, "k"),
            "coefs": ("k",),
        }[field]
        actual = array.shape[array.ndim - core :] if array.ndim >= core else None
        if actual is None or any(e not in (a, "k") for a, e in zip(actual, expected, strict=True)):
            raise ValueError(
                f"{name} must have shape (..., {', '.join(map(str, expected))}), as X has {size} "
                f"{unit}s, but it has shape {array.shape}."
            )
        return array

    return map_fields(value, checked)


def _check_combination(problem: Problem) -> None:
    noise, (n, p) = problem.noise, problem.X.shape[-2:]
    if p > MOST_COLUMNS and (p <= n or isinstance(problem.prior, Precision | None)):
        raise ValueError(
            f"X has {p} columns, and the limit is {MOST_COLUMNS}. Only lmmse takes more, with "
            f"fewer rows and no Precision prior. Is X of shape {problem.X.shape} transposed?"
        )
    if n > MOST_CORRELATED_ROWS and is_correlated(noise) and not isinstance(noise, AR | LowRank):
        raise ValueError(
            f"{type(noise).__name__} noise takes at most {MOST_CORRELATED_ROWS} rows, but X has "
            f"{n}. Pass Diagonal, Diagonal + Factor or AR noise, which have no limit."
        )


def check_broadcast(problem: Problem, **names: str) -> None:
    batches = [
        (names.get(name, name), leaf.shape[:count])
        for name, value, counts in zip(Problem._fields, problem, batch_ndims(problem), strict=True)
        if value is not None
        for leaf, count in zip(jax.tree.leaves(value), jax.tree.leaves(counts), strict=True)
        if count
    ]
    if len({shape for _, shape in batches}) > 1:
        try:
            np.broadcast_shapes(*(shape for _, shape in batches))
        except ValueError:
            shapes = ", ".join(f"{name} {shape}" for name, shape in dict(batches).items())
            raise ValueError(
                f"The batch axes do not broadcast: {shapes}. They are the axes before (n, p) in X "
                "and beside the row axis in y; insert an axis of length 1 where one is shared."
            ) from None


def _beside_jax(problem: Problem, dtype: np.dtype) -> Problem:
    """NumPy arguments as JAX should get them: integers not wrapped, and the design not rounded."""
    X, real = problem.X, np.finfo(dtype).dtype

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        if (leaf := np.asarray(leaf)).dtype == bool:
            return leaf
        single = leaf.dtype.kind in "fc" and np.finfo(leaf.dtype).bits == 32
        target = np.float32 if single else real
        with np.errstate(over="ignore"):
            return leaf.astype(
                np.result_type(target, np.complex64) if leaf.dtype.kind == "c" else target,
                copy=False,
            )

    problem = jax.tree.map(convert, problem)
    if not isinstance(X, jax.Array) and real == np.float32 and not np.can_cast(X.dtype, dtype):
        return problem._replace(X=Precise.of(np.asarray(X)))
    return problem
