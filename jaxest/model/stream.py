"""What a `Summary` keeps of its rows, and how that takes in more."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import running
from jaxest.core.arrays import namespace, trailing
from jaxest.core.batches import per_problem
from jaxest.core.compress import compress, square_triangle
from jaxest.core.running import Pair
from jaxest.inference.estimate import Estimate
from jaxest.inputs.problem import Options, Problem, Tally
from jaxest.model import estimates
from jaxest.model.rows import as_problem, at_unit_variance, whitened_rows
from jaxest.status import Status, flag

WORD = 1 << 30  # two such words can be added in 32 bits


class Stream(NamedTuple):
    """Every array has the whole batch shape, so that it can be a scan's carry."""

    triangle: Any  # of [X 1 y], square, and at unit variance
    correction: Array  # the low part of that
    rows: Pair  # the rows in use, as integers: high · WORD + low
    effective: Pair  # the same, with each row counted by what forgetting has left of it
    logdet: Pair  # of the noise covariance
    status: Array

    def precise_members(self) -> tuple[str, ...]:
        return ("triangle",)

    def nobs(self) -> Array:
        """Without 64-bit integers, it stops at the largest that 32 bits hold."""
        high, low = self.rows
        if namespace(high) is np or jax.enable_x64.value:
            return high.astype(np.int64) * WORD + low
        return namespace(high).where(high > 1, np.iinfo(np.int32).max, high * WORD + low)

    def float_count(self) -> Array:
        high, low = (word.astype(self.logdet[0].dtype) for word in self.rows)
        return high * WORD + low


def summarize(problem: Problem, options: Options) -> Stream:
    """The forgetting factor rides in `problem.scale`, which is a real number per problem too."""
    rows, variance, *_ = whitened_rows(problem, options)
    xp, w, log_forget = namespace(rows.X), rows.weight(), _log_forget(problem, options.dtype)
    real, ndim = log_forget.dtype, rows.y.ndim - 1
    if xp is np and not log_forget.any():
        triangle = compress(rows, with_ones=True)
        effective = triangle.nobs.astype(real)
        logdet = -triangle.log_weights
    else:
        in_use = xp.ones((1,) * ndim + rows.y.shape[-1:], bool) if w is None else w != 0
        so_far = xp.cumsum(in_use, axis=-1, dtype=np.int32)
        log_decay = (so_far[..., -1:] - so_far).astype(real) * log_forget[..., None]
        # A weight must not underflow to 0, or it would hide a NaN that a shorter chunk would show.
        decay = xp.maximum(xp.exp(log_decay), np.finfo(real).tiny)
        weights = decay if rows.weights is None else rows.weights * decay
        triangle = compress(rows._replace(weights=weights), with_ones=True)
        triangle = triangle._replace(nobs=so_far[..., -1])
        effective = xp.where(in_use, decay, 0).sum(-1)
        logdet = -xp.where(in_use, rows.log_weights() + log_decay, 0).sum(-1)
    reduced = as_problem(triangle)
    reduced = at_unit_variance(
        reduced._replace(tally=reduced.tally._replace(logdet=logdet)), variance
    )
    nobs, logdet, status = reduced.tally
    invalid = flag(~((problem.scale > 0) & (problem.scale <= 1)), Status.INVALID_COVARIANCE)

    square = triangle._replace(
        R=reduced.X, projection=reduced.y, constant=reduced.constant
    ).square()
    zero = xp.zeros_like(logdet)
    stream = Stream(
        square,
        xp.zeros_like(square),
        (nobs // WORD, nobs % WORD),
        (effective, zero),
        (logdet, zero),
        xp.maximum(status, invalid),
    )
    return per_problem(stream, ndim)


def update(old: Stream, problem: Problem, options: Options) -> Stream:
    dtype = np.promote_types(options.dtype, old.triangle.dtype)
    old, new = _in(old, dtype), summarize(problem, options._replace(dtype=dtype))
    log_decay = new.float_count() * _log_forget(problem, dtype)
    if namespace(log_decay) is not np or log_decay.any():
        triangle, correction = running.decayed((old.triangle, old.correction), log_decay / 2)
        old = old._replace(
            triangle=triangle,
            correction=correction,
            effective=running.decayed(old.effective, log_decay),
            logdet=running.add(old.logdet, -old.float_count() * log_decay),
        )
    return _with_rows_of(old, new)


def merge(first: Stream, second: Stream) -> Stream:
    """The larger takes in the smaller, so that it changes by little."""
    dtype = np.promote_types(first.triangle.dtype, second.triangle.dtype)
    first, second = _in(first, dtype), _in(second, dtype)
    xp, ordered = namespace(first.status), first.effective[0] >= second.effective[0]

    def pick(a: Array, b: Array) -> Array:
        return xp.where(trailing(ordered, a), a, b)  # type: ignore[no-any-return]

    return _with_rows_of(jax.tree.map(pick, first, second), jax.tree.map(pick, second, first))


def with_columns(stream: Stream, order: tuple[int, ...]) -> Stream:
    """X's columns in that order."""
    xp, columns = namespace(stream.status), np.r_[order, -2, -1]
    rows = (stream.triangle + stream.correction)[..., columns]
    triangle = square_triangle(rows)
    return stream._replace(triangle=triangle, correction=xp.zeros_like(triangle))


def estimate(
    stream: Stream, arguments: Problem, options: Options, estimate_scale: bool
) -> Estimate:
    """From these rows and the other arguments."""
    T, tally = stream.triangle, Tally(stream.float_count(), stream.logdet[0], stream.status)
    problem = arguments._replace(X=T[..., :-2], y=T[..., -1], constant=T[..., -2], tally=tally)
    options = options._replace(dtype=np.promote_types(options.dtype, T.dtype))
    result = estimates.estimate(problem, options, estimate_scale)
    return result._replace(effective_nobs=stream.effective[0])


def _log_forget(problem: Problem, dtype: np.dtype) -> Array:
    xp, forget = (
        namespace(problem.scale),
        problem.scale.astype(np.promote_types(problem.scale.dtype, np.float32)),
    )
    return xp.log(xp.where((forget > 0) & (forget <= 1), forget, 1)).astype(np.finfo(dtype).dtype)


def _in(stream: Stream, dtype: np.dtype) -> Stream:
    def cast(tree: Any, dtype: np.dtype) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype, copy=False), tree)

    triangle, correction = cast((stream.triangle, stream.correction), dtype)
    effective, logdet = cast((stream.effective, stream.logdet), np.finfo(dtype).dtype)
    return Stream(triangle, correction, stream.rows, effective, logdet, stream.status)


def _with_rows_of(base: Stream, other: Stream) -> Stream:
    xp, low = namespace(base.status, other.status), base.rows[1] + other.rows[1]
    stream = Stream(
        *running.absorbed((base.triangle, base.correction), other.triangle),
        (base.rows[0] + other.rows[0] + low // WORD, low % WORD),
        running.add(base.effective, other.effective[0]),
        running.add(base.logdet, other.logdet[0]),
        xp.maximum(base.status, other.status),
    )
    return per_problem(stream, base.status.ndim)
