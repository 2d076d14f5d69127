"""Turn each problem's rows so that its q varying columns lie in q of them.

Only those q rows meet the prior. The lower rows of all problems can share one triangle.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxest.core.arrays import abs2, conj, constant, joined, namespace, trailing
from jaxest.core.compress import whitened
from jaxest.core.owners import Owners
from jaxest.core.segments import Segments, Tiling, compress_segments
from jaxest.core.types import Rows, shares_designs
from jaxest.core.x64 import in_double
from jaxest.covariance import Isotropic
from jaxest.inputs.problem import Options, Problem, Tally, in_precision, row_part
from jaxest.model import groups
from jaxest.model import rows as row_model
from jaxest.status import Status
from jaxest.tuning.plan import Plan


class Split(NamedTuple):
    """The varying columns come first. In the lower rows they are zero, but have derivatives."""

    X: Any  # (..., q, p)
    y: Any
    lower_X: Any  # (..., rows, p), or with codes (rows, p)
    lower_y: Any
    tally: Any
    codes: Any = None

    def precise_members(self) -> tuple[str, ...]:
        return "X", "y", "lower_X", "lower_y"

    @property
    def owners(self) -> Owners:
        return Owners(self.codes, self.y.shape[0])

    @property
    def batch_ndim(self) -> int:
        """Of the axes that it can be cut along."""
        return self.y.ndim - 1 if self.codes is None else 0


def of_batch(problem: Problem, options: Options, plan: Plan) -> Split:
    problem = _varying_first(problem, plan)
    if _is_short(problem.X.shape[-2], plan):
        rows, variance, logdet, _ = row_model.whitened_rows(problem, options)
        if not shares_designs(rows):
            return _at_unit_variance(_by_projection(rows, Owners(), logdet, plan), variance)
    return _of_triangles(row_model.compressed(problem, options), plan)


def of_table(
    problem: Problem, codes: Array, segments: Segments, tiling: Tiling, plan: Plan
) -> Split:
    count, noise = len(segments.sizes), in_precision(problem.noise, plan.options.dtype)
    rows = groups.labelled_rows(
        row_part(_varying_first(problem, plan)), codes, segments, plan.options
    )
    if _is_short(len(codes) / count, plan):
        split = _by_projection(rows, Owners(codes, count), 0.0, plan)
    else:
        split = _of_triangles(
            row_model.as_problem(compress_segments(rows, segments, tiling, False)), plan
        )
    if not isinstance(noise, Isotropic):
        return split
    return _at_unit_variance(split, namespace(noise.var).broadcast_to(noise.var, (count,)))


def _varying_first(problem: Problem, plan: Plan) -> Problem:
    in_order = plan.order == tuple(range(len(plan.order)))
    return problem if in_order else problem._replace(X=problem.X[..., np.array(plan.order)])


def _is_short(rows: float, plan: Plan) -> bool:
    """Whether a triangle per problem would be larger than its rows."""
    return 0 < rows < len(plan.order) - plan.varying


def _of_triangles(problem: Problem, plan: Plan) -> Split:
    X, y, q = problem.X, problem.y, plan.varying
    return Split(X[..., :q, :], y[..., :q], X[..., q:, :], y[..., q:], problem.tally)


def _by_projection(rows: Rows, owners: Owners, logdet: Any, plan: Plan) -> Split:
    xp, rows = namespace(*rows), rows.masked()
    A, root, status = whitened(joined([rows.design(), rows.y[..., None]], -1), rows)
    project = functools.partial(_project, count=owners.problems, q=plan.varying)
    upper, lower = in_double(project, A, owners.codes, like=rows.dtype)

    in_use: Any = xp.ones_like(status) if root is None else rows.weight() != 0
    marks: list[Any] = [in_use, *(status >= fault.value for fault in Status if fault)]
    counts = owners.sums(joined([mark[..., None].astype(np.int32) for mark in marks], -1))
    logs = owners.sums(rows.log_weights()[..., None])[..., 0]
    tally = Tally(
        counts[..., 0].astype(np.int32), logdet - logs, (counts[..., 1:] > 0).sum(-1, dtype=np.int8)
    )
    return Split(
        upper[..., :-1], upper[..., -1], lower[..., :-1], lower[..., -1], tally, owners.codes
    )


def _project(A: Array, codes: Any, count: int, q: int) -> tuple[Array, Array]:
    """By modified Gram–Schmidt, each step of which keeps the Gram matrix at any rank."""
    xp, owners, upper = namespace(A), Owners(codes, count), []
    for j in range(q):
        column = constant(A[..., j : j + 1])
        column = column / abs(column).max().clip(min=1e-300)
        size = xp.sqrt(owners.sums(abs2(column)))
        direction = column * owners.spread(xp.where(size > 1e-140, 1 / size, 0))
        upper.append(owners.sums(conj(direction) * A))
        A = A - direction * owners.spread(upper[-1])
    return xp.stack(upper, -2), A


def _at_unit_variance(split: Split, variance: Array | None) -> Split:
    if variance is None:
        return split
    ones = namespace(variance).ones_like(split.y[..., :1].real, shape=(*variance.shape, 1))
    scaled = row_model.at_unit_variance(
        Problem(split.X, split.y, constant=ones, tally=split.tally), variance
    )
    factor = split.owners.spread(scaled.constant)
    return Split(
        scaled.X,
        scaled.y,
        split.lower_X * factor,
        split.lower_y * factor[..., 0],
        scaled.tally,
        split.codes,
    )


def only(split: Split, live: Array) -> Split:
    """Along one batch axis, with zeros for the problems that are not live."""
    xp = namespace(live)

    def kept(a: Array, mask: Array, core: int) -> Array:
        if xp is not np or a.shape[: mask.ndim] != mask.shape or not mask.all():
            a = xp.where(trailing(mask, a), a, 0)
        return a.reshape(-1, *a.shape[a.ndim - core :])

    def design(X: Array) -> Array:
        shared = split.codes is None and X.size == X.shape[-2] * X.shape[-1]
        return X.reshape(1, *X.shape[-2:]) if shared else kept(X, live, 2)

    X, y = design(split.X), kept(split.y, live, 1)
    if split.codes is None:
        return Split(X, y, design(split.lower_X), kept(split.lower_y, live, 1), None)
    rows = live.take(split.codes, mode="clip")
    return Split(
        X, y, kept(split.lower_X, rows, 1), kept(split.lower_y, rows, 0), None, split.codes
    )
