"""A pool of problems, in the form that its evidence is computed from."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import (
    abs2,
    branch,
    conj,
    constant,
    hermitian,
    joined,
    namespace,
    or_nan,
    pad_end,
    real_diagonal,
    total,
    variation,
)
from jaxest.core.compress import compress
from jaxest.core.product import NARROW, UNTHREADED, matmul
from jaxest.core.rank import CUTOFF
from jaxest.core.sums import length
from jaxest.core.types import Rows
from jaxest.status import Status
from jaxest.tuning.columns import Normalised, independent, normalise
from jaxest.tuning.plan import Plan
from jaxest.tuning.split import Split

FLOOR = 2 * CUTOFF * float(np.finfo(float).eps)  # of y's spread: less noise counts as that much


class Data(NamedTuple):
    rows: Split  # along one batch axis, with zeros for the problems that failed
    live: Array  # as 0 or 1
    nobs: Array  # of the whole pool
    logdet: Array  # of the noise covariance that the rows were whitened by, likewise


class Pool(NamedTuple):
    """y is taken about its pooled fit, in columns that are orthonormal over the pool.

    That makes the search independent of their units and origins.
    """

    Z: Array  # (members, q, q): the varying columns of each member's upper rows
    J: Array  # (members, q, ·): the learned columns, y, then the scatter of a shared design's y
    count: Any  # the problems that each member stands for
    lower: Array  # the triangle of all lower rows, in J's columns up to y
    rest: Array  # the sum of squares of the scatter in the lower rows
    size: Array  # the number of problems
    dimension: Array  # of the data, less what REML integrates out
    logdet: Array  # the part of the deviance that is no function of the prior
    varying: Normalised
    learned: Normalised
    centre: Array  # the pooled fit
    unit: Array  # of y in J. It is 0 where the pooled fit is exact, and J is then not scaled.
    rounding: Array  # ε times the norm of y
    changes: Any  # zeros with the derivatives of the lower rows' JᴴJ, and of each member's ZᴴJ


def triangle(A: Array, plan: Plan | None = None) -> Array:
    """The square R of a tall matrix or, with a plan, of all devices' parts of one."""
    if A.shape[-1] == 1:
        R = length(A.T)[None].astype(A.dtype)
    else:
        own = compress(Rows(A[:, :-1], A[:, -1]))
        R = or_nan(joined([own.R, own.projection[:, None]], -1), own.row_status == Status.OK.value)
    if plan is None or not plan.axes:
        return R
    slots = jnp.arange(lax.axis_size(plan.axes)) == lax.axis_index(plan.axes)
    return triangle(plan.total(slots[:, None, None] * R).reshape(-1, len(R)))


def turned(a: Array, matrix: Array) -> Array:
    """a @ matrix, as one product."""
    return matmul(a.reshape(-1, len(matrix)), matrix).reshape(*a.shape[:-1], matrix.shape[1])


def outer_sum(a: Array) -> Array:
    """The sum of aaᴴ over the members. In NumPy it goes by blocks, as narrow products do."""
    xp, rows = namespace(a), a.mT.reshape(-1, q := a.shape[1])
    count = 1 + rows.size * q // UNTHREADED if xp is np and q * q <= NARROW else 1
    return total(block.T @ conj(block) for block in xp.array_split(rows, count))


def stacked(upper: Array, count: Any, lower: Array, plan: Plan) -> Array:
    """The triangle of the members' rows, and of a triangle that all devices have."""
    rows = upper.reshape(-1, upper.shape[-1])
    devices = lax.axis_size(plan.axes) if plan.axes else 1
    rows = rows if isinstance(count, int) else rows * count**0.5
    rows = triangle(rows) if len(rows) > UNTHREADED // NARROW * len(lower) else rows  # not copied
    return triangle(joined([rows, lower / devices**0.5], -2), plan)


def gather(data: Data, plan: Plan, smooth: bool = False) -> Pool:
    """If `smooth`, it has first derivatives in the data."""
    xp, (q, p), given = namespace(data.live), data.rows.X.shape[-2:], plan.given
    data = data._replace(live=constant(data.live), nobs=constant(data.nobs))
    upper, lower, count = _members(data)
    fixed = constant(lower.reshape(-1, lower.shape[-1])) * count**0.5
    below = joined([xp.zeros((1, q), fixed.dtype), triangle(fixed[:, q : p + 1], plan)], -1)
    pooled = stacked(constant(upper[..., : p + 1]), count, below, plan)

    varying = normalise(pooled[:, :q], plan.cutoff)
    learned = varying if (given, q) == (0, p) else normalise(pooled[:, given:p], plan.cutoff)
    columns, y = pooled[:, given:p] @ learned.basis, pooled[:, p]
    centre = hermitian(columns) @ y
    scatter = (
        constant(joined([upper[0, :, p + 1 :], lower[0, :, p + 1 :]], -2))
        if upper.shape[-1] > p + 1
        else y[:0]
    )
    spread = xp.hypot(
        length(y - columns @ centre), xp.sqrt(plan.total(count * abs2(scatter).sum()))
    )
    unit = spread if plan.learn_scale else xp.ones(())
    inverse = 1 / xp.where(unit > 0, unit, 1)

    # One matrix takes [X y scatter] to J.
    k, width = p - given, upper.shape[-1]
    turn = joined([learned.basis, -(learned.basis @ centre)[:, None] * inverse], -1)
    turn = xp.pad(turn, [(given, width - p), (0, width - p - 1)])
    turn = turn + xp.eye(width, width - given, -given) * (xp.arange(width)[:, None] >= p) * inverse

    below = below @ turn[: p + 1, : k + 1]
    rest = plan.total(abs2(fixed[:, p + 1 :] * inverse).sum())
    floor = xp.eye(1, k + 1, k) * FLOOR * plan.learn_scale
    below = triangle(joined([below, pad_end(learned.unseen, -1, 1), floor], -2))

    dimension, logdet = data.nobs, data.logdet
    if plan.reml and k:
        dimension = dimension - xp.round(k - learned.unseen.trace().real)
        logdet = logdet + _determinant(pooled[:, given:p], learned, plan)
    changes = None
    if smooth:
        J = matmul(lower, turn)
        flat = J.reshape(-1, J.shape[-1])
        cross = data.rows.owners.cross(lower[..., :q], constant(J))
        changes = variation(plan.total(count * matmul(hermitian(flat), flat))), variation(cross)
    return Pool(
        Z=upper[..., :q],
        J=turned(upper, turn),
        count=count,
        lower=below,
        rest=rest,
        size=xp.maximum(plan.total(data.live.sum()), 1),
        dimension=dimension,
        logdet=logdet,
        varying=varying,
        learned=learned,
        centre=centre,
        unit=unit,
        rounding=xp.hypot(length(y), spread) * float(np.finfo(plan.options.dtype).eps),
        changes=changes,
    )


def _members(data: Data) -> tuple[Array, Array, Any]:
    """The upper and lower rows of [X y], and how many problems each member stands for."""
    xp, (X, y, lower_X, lower_y, *_) = namespace(data.live), data.rows
    if len(X) == len(y):
        return joined([X, y[..., None]], -1), joined([lower_X, lower_y[..., None]], -1), 1
    # With one design, the responses matter only through their mean and scatter.
    count, y, q = data.live.sum(), joined([y, lower_y], -1), X.shape[1]
    mean = xp.einsum("bn->n", y) / xp.maximum(count, 1)
    scatter = triangle((y - mean) * data.live[:, None]).T / xp.sqrt(xp.maximum(count, 1))
    rows = joined([joined([X, lower_X], -2), mean[None, :, None], scatter[None]], -1)
    return rows[:, :q], rows[:, q:], count


def _determinant(X: Array, own: Normalised, plan: Plan) -> Array:
    """log det XᴴX, without the columns that depend on earlier ones."""
    return branch(
        own.unseen.trace().real > 0.5,
        lambda: independent(X, plan.cutoff).logdet,
        lambda: 2 * namespace(X).log(real_diagonal(own.root)).sum(),
    )
