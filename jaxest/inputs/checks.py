"""Check the arguments of a call. Shapes, types and options raise; values are left to a status."""

import operator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxest.covariance import (
    AR,
    Covariance,
    Diagonal,
    EstimatedAR,
    Isotropic,
    LowRank,
    Precision,
    is_correlated,
)
from jaxest.host.arrays import is_integer, is_jax, result_dtype
from jaxest.host.precision import Precise
from jaxest.host.stored import derived, unmasked
from jaxest.inputs.containers import Labelled, read
from jaxest.inputs.groups import Keys
from jaxest.inputs.labels import Axis, Names
from jaxest.inputs.matching import ROWS, TERMS, Matcher, Role
from jaxest.inputs.problem import Options, Problem, batch_ndims, is_wide, map_fields, row_part
from jaxest.robust import Cluster

COVARIANCE_TYPES = (
    "Isotropic(var), Diagonal(var), Dense(matrix), Factor(L), Precision(matrix) or AR(coefs, var)"
)
NanPolicy = Literal["propagate", "omit"]
MOST_COLUMNS = 4096  # where p×p matrices are formed
MOST_CORRELATED_ROWS = 16384  # where an n×n matrix is


class Call(NamedTuple):
    problem: Problem
    options: Options
    names: Names
    rows: Axis | None  # their labels
    codes: Any  # in a long table: each row's group, or the number of groups if it has none


def check(
    given: Problem,
    nan_policy: str = "propagate",
    axis: int = -1,
    required: tuple[str, ...] = (),
    groups: Any = None,
    num_groups: int | None = None,
    min_nobs: int | None = None,
    *,
    match: Matcher | None = None,
    cluster: Cluster | None = None,
) -> Call:
    """Raise on a wrong shape, type, label or option. Values are not looked at."""
    check_choice("nan_policy", nan_policy, ("propagate", "omit"))
    for name in required:
        if getattr(given, name) is None:
            raise TypeError(f"{name} is required, but it is None.")
    match, grouped = match or Matcher(), groups is not None
    problem, masks, axis = _with_rows(given, axis, match, grouped)
    n, p = problem.X.shape[-2:]

    keys = codes = None
    if grouped:
        keys = Keys.of(groups, n, match)
        masks += [] if keys.mask is None else [keys.mask]
    elif num_groups is not None:
        raise ValueError("num_groups= needs groups=, with one label per row.")
    if cluster is not None:
        own = Keys.of(cluster.labels, n, match, "labels")
        masks += [] if own.mask is None else [own.mask]
    if masks:
        problem = problem._replace(where=unmasked(problem.where, masks))
    if keys is not None:
        count = None if num_groups is None else check_count("num_groups", num_groups)
        labels, codes = keys.encode(count, problem.where)
        match.with_groups(labels, keys.name)

    clusters = None if cluster is None else _clusters(own, cluster.count, problem.where)

    noise, before = given.noise, int(grouped and isinstance(given.noise, Diagonal))
    problem = problem._replace(
        noise=check_covariance("noise", noise, n, match, ROWS, before),
        prior=check_covariance("prior", given.prior, p, match, TERMS),
        prior_mean=_per_problem("prior_mean", given.prior_mean, match, TERMS),
        scale=_per_problem("scale", given.scale, match),
        true_noise=check_covariance("true_noise", given.true_noise, n, match, ROWS),
    )
    if (mean := problem.prior_mean) is not None and mean.shape[-1:] not in ((), (p,)):
        raise ValueError(
            f"prior_mean must have shape (..., {p}), one entry per column of X, or be a scalar, "
            f"but it has shape {mean.shape}."
        )
    _check_real("scale", problem.scale)
    _check_combination(problem, axis)
    check_broadcast(row_part(problem) if grouped else problem, tally="the summary")

    traced_labels = [a for a in (codes, clusters) if isinstance(a, jax.core.Tracer)]
    dtype = result_dtype(jax.tree.leaves((problem, traced_labels)))
    if isinstance(scale := problem.scale, np.ndarray):  # it must not round to 0, which is valid
        problem = problem._replace(
            scale=np.where((scale > 0) & (scale < np.finfo(dtype).tiny), np.int8(-1), scale)
        )
    if mean is not None and mean.ndim == 0:
        problem = problem._replace(prior_mean=mean.repeat(p))
    if is_jax((problem, traced_labels)):
        problem = _beside_jax(problem, dtype)
        dtype = np.promote_types(dtype, float) if isinstance(problem.X, Precise) else dtype
    omit_nan = nan_policy == "omit"
    least = 0 if min_nobs is None else check_count("min_nobs", min_nobs)
    options = Options(dtype, omit_nan, axis, not grouped and is_wide(problem, omit_nan), least)
    return Call(
        problem._replace(clusters=clusters), options, match.names(), match.axis(ROWS), codes
    )


def _clusters(keys: Keys, count: int | None, where: Any) -> Any:
    if count is None and keys.is_traced:
        raise ValueError(
            "Traced labels need Cluster(labels, count), with labels from 0 to count − 1."
        )
    count = None if count is None else check_count("count", count)
    try:
        labels, codes = keys.encode(count, where)
    except ValueError as error:
        raise ValueError(
            f"Cluster takes its labels and count as groups and num_groups: {error}"
        ) from None
    # Outside a trace, a row that has no cluster is known to be excluded.
    return codes if keys.is_traced else np.asarray(codes).clip(max=len(labels.values) - 1).clip(0)


def _with_rows(
    given: Problem, axis: int, match: Matcher, grouped: bool
) -> tuple[Problem, list[Any], int]:
    """X, y, weights and where with their rows last, the masks of those rows, and `axis`."""
    terms = match.axis(TERMS)
    X = read("X", given.X, terms and terms.labels)
    if len(X.shape) < 2 or X.shape[-1] == 0:
        raise ValueError(
            f"X must have shape (..., n, p) with at least one column, but it has shape {X.shape}. "
            "Pass X[..., None] for a single column, or X[None] for a single row."
        )
    items = {
        name: _as_vector(read(name, value), X.shape[-2], axis)
        for name in ("y", "weights", "where")
        if (value := getattr(given, name)) is not None
    }
    axis = _row_axis(axis, len(items["y"].shape) if "y" in items else None)
    items = {name: _rows_last(name, item, axis, X.shape) for name, item in items.items()}
    if "y" in items:  # first, since its problems' order is the result's
        items["y"] = match("y", items["y"], ROWS, before=grouped)
    X = match("X", X, ROWS, TERMS, before=grouped, subset="used")
    for name in sorted(items.keys() - {"y"}):
        items[name] = match(name, items[name], ROWS, before=grouped)

    problem = Problem(X.values, **{k: item.values for k, item in items.items()}, tally=given.tally)
    _check_real("weights", problem.weights)
    if problem.where is not None and problem.where.dtype != bool:
        raise TypeError(
            f"where must be boolean, but it has dtype {problem.where.dtype}. Pass a comparison "
            "such as where=(flags > 0), with no missing values, or pass numbers as weights=."
        )
    masks = [item.mask for item in items.values() if item.mask is not None]
    masks += [] if X.mask is None else [derived(lambda mask: mask.any(-1), [X.mask], 1)]
    return problem, masks, axis


def _as_vector(item: Labelled, n: int, axis: int) -> Labelled:
    """A frame of one column, as formula libraries return a response."""
    last = item.axes[-1] if item.axes else None
    if last is None or last.kind != "columns" or item.shape != (n, 1) or axis != -1:
        return item
    return item.mapped(lambda array: array[:, 0], item.axes[:1])


def _per_problem(name: str, value: Any, match: Matcher, *core: Role) -> Any:
    if value is None:
        return None
    item = match(name, read(name, value), *core)
    if item.mask is not None and np.any(item.mask):
        raise ValueError(f"{name} has masked entries. Pass {name}.filled(value).")
    return item.values


def check_choice(name: str, value: Any, choices: tuple[Any, ...], *others: str) -> None:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join([*map(repr, choices), *others])
        raise ValueError(f"{name} must be one of {listed}, not {value!r}.")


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
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def _row_axis(axis: int, ndim: int | None) -> int:
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {axis!r}.") from None
    if ndim and not -ndim <= axis < ndim:
        raise ValueError(f"axis={axis} is out of range for y, which has {ndim} axes.")
    return axis % ndim - ndim if ndim else -1


def _rows_last(name: str, array: Labelled, axis: int, design: tuple[int, ...]) -> Labelled:
    """A vector is the rows themselves. Anything else lines up with y from the right."""
    ndim, n = len(array.shape), design[-2]
    own = -1 if ndim == 1 else axis
    if ndim >= -own and array.shape[own] == n:
        return array if own == -1 else array.arranged([*np.delete(range(ndim), own), ndim + own])
    place = "its last axis" if own == -1 else f"axis {ndim + own}"
    if array.shape == (n, 1):
        remedy = f"Pass {name}[:, 0]."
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


def check_covariance(
    role: str, value: Any, size: int, match: Matcher, along: str, before: int = 0
) -> Covariance | None:
    """Its own axes lie `along` the rows or the terms."""
    if value is None:
        return None
    if isinstance(value, EstimatedAR):
        raise TypeError(
            f"Only wls takes AR.estimate, as noise=. Here, pass its fit.noise as {role}."
        )
    if not isinstance(value, Covariance):
        if isinstance(value, str | type) or read(role, value).shape:
            came = (
                repr(value)
                if isinstance(value, str | type)
                else f"an array of shape {read(role, value).shape}"
            )
            raise TypeError(
                f"{role} must be a scalar or say what it holds, but it is {came}. "
                f"Pass jaxest.{COVARIANCE_TYPES}."
            )
        value = Isotropic(value)
    kind = "LowRank" if isinstance(value, LowRank) else type(value).__name__
    if isinstance(value, AR) and value.var is None and role != "noise":
        raise ValueError(f"{role}=AR(coefs) needs its innovation variance. Pass AR(coefs, var).")

    def checked(field: str, array: Any) -> Any:
        name, core = f"{role}={kind}({field})", value.core_axes[field]
        roles = {"L": (along, None), "coefs": (None,)}.get(field, (along,) * core)
        item = read(name, array)
        item = match(name, _symmetric(item) if field == "matrix" else item, *roles, before=before)
        # A masked variance of the noise excludes its row. Any other masked entry is unknown.
        array = item.filled(np.inf if (role, field, core) == ("noise", "var", 1) else np.nan)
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
                f"{along}, but it has shape {array.shape}."
            )
        return array

    return map_fields(value, checked)


def _symmetric(matrix: Labelled) -> Labelled:
    """Labels on one side of it hold for the other too."""
    known = [a for a in matrix.axes[-2:] if a and a.labels is not None and not a.is_default]
    if len(known) != 1 or len(matrix.shape) < 2 or matrix.shape[-2] != matrix.shape[-1]:
        return matrix
    return matrix._replace(axes=(*matrix.axes[:-2], *known, *known))


def _check_combination(problem: Problem, axis: int) -> None:
    noise, (n, p) = problem.noise, problem.X.shape[-2:]
    if axis != -1 and isinstance(noise, Diagonal | LowRank):
        *others, rows = problem.y.shape
        if noise.var.shape == tuple(np.insert(others, len(others) + 1 + axis, rows)):
            raise ValueError(
                "noise=Diagonal(var) is shaped like y, but a covariance has its rows last whatever "
                "axis= says. Move that axis of y and var last, or pass weights=1/var and a scale "
                "of 1."
            )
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
