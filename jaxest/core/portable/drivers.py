"""Triangles and solutions of a whole batch, a chunk of problems at a time."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxest.core.arrays import joined, namespace, pad_end
from jaxest.core.batches import batch_shape, map_chunks
from jaxest.core.portable import gram, reduction, solution
from jaxest.core.route import Route
from jaxest.core.types import (
    Prior,
    Rows,
    Triangle,
    design_batch,
    member_shapes,
    needs_ones,
    shares_designs,
)
from jaxest.status import Status, flag

Members = dict[str, Array]


def triangle(rows: Rows, wanted: tuple[str, ...], route: Route) -> Members:
    return _in_chunks(
        lambda rows, _: _reduce(rows, None, route)._asdict(), rows, None, wanted, route
    )


def solve(rows: Rows, prior: Prior | None, wanted: tuple[str, ...], route: Route) -> Members:
    def members(rows: Rows, prior: Prior | None) -> Members:
        results = solution.solve(_reduce(rows, prior, route), prior, design_batch(rows, prior))
        if needs_ones(wanted):
            results["centre"], results["spread"] = reduction.spread(rows)
        return results

    return _in_chunks(members, rows, prior, wanted, route)


def _reduce(rows: Rows, prior: Prior | None, route: Route) -> Triangle:
    xp, w, nobs, p = namespace(*rows), rows.weight(), rows.nobs(), rows.X.shape[-1]
    # Under a prior, short problems need reflections, for the reason in `steps.is_short`.
    suitable = prior is None or ((nobs == 0) | (nobs >= p)).all()
    if route.only_reflections:
        R, c, rest = reduction.factors(rows, reduction.householder)
    elif route.double_sums and rows.dtype.char in "fF":
        R, c, rest = gram.from_double_sums(rows, suitable)
    elif rows.X.shape[-2] >= p and not shares_designs(rows):
        R, c, rest = gram.in_two_rounds(rows, suitable)
    else:
        R, c, rest = reduction.factors(rows)
    status = xp.zeros((1,) * nobs.ndim, np.int8) if rows.status is None else rows.status
    if w is not None:
        status = xp.maximum(status, flag((w < 0).any(-1), Status.INVALID_COVARIANCE))
    R, projection = pad_end(R, -2, 1), joined([c, rest[..., None]], -1)
    ones = R[..., p] if rows.reading.with_ones else None
    return Triangle(R[..., :p], projection, nobs, rows.log_weights().sum(-1), status, ones)


def _in_chunks(
    function: Callable[[Rows, Prior | None], Members],
    rows: Rows,
    prior: Prior | None,
    wanted: tuple[str, ...],
    route: Route,
) -> Members:
    xp, batch = namespace(*rows), batch_shape((rows, prior), rows.y.ndim - 1)

    def whole(rows: Rows, prior: Prior | None) -> Members:
        results, shapes = (
            function(rows.gathered().masked(), prior),
            member_shapes(wanted, rows, prior),
        )
        return {name: xp.broadcast_to(results[name], shapes[name].shape) for name in wanted}

    # Shared designs need little room beside their responses, and NumPy's batches come in chunks.
    if xp is np or design_batch(rows, prior) != batch:
        return whole(rows, prior)
    n, p = rows.X.shape[-2:]
    each = 2 * rows.dtype.itemsize * (n + 4 * p) * (p + 1)
    return map_chunks(
        lambda both: whole(*both), (rows, prior), len(batch), route.chunk_bytes // each
    )
