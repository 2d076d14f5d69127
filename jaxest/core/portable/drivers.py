"""Triangles and solutions of a whole batch, a chunk of problems at a time."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxest.core.arrays import namespace
from jaxest.core.batches import batch_shape, map_chunks
from jaxest.core.portable import reduction, solution
from jaxest.core.route import Route
from jaxest.core.types import Prior, Rows, design_batch, member_shapes

Members = dict[str, Array]


def triangle(rows: Rows, wanted: tuple[str, ...], route: Route) -> Members:
    return _in_chunks(lambda rows, _: reduction.reduce(rows)._asdict(), rows, None, wanted, route)


def solve(rows: Rows, prior: Prior | None, wanted: tuple[str, ...], route: Route) -> Members:
    def members(rows: Rows, prior: Prior | None) -> Members:
        results = solution.solve(reduction.reduce(rows), prior, design_batch(rows, prior))
        if {"centre", "spread"} & set(wanted):
            results["centre"], results["spread"] = reduction.spread(rows)
        return results

    return _in_chunks(members, rows, prior, wanted, route)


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
