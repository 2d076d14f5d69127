"""Triangles and solutions by the main kernel, with a batch laid across the lanes as costs least.

| Lanes hold | For |
|---|---|
| Designs, each with its responses | A design, weights or gaps per problem |
| Responses of one design | Many responses, or one problem that is not long |
| Runs of rows | Few long problems. Their triangles are then stacked and solved as rows |
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxest.core import fields
from jaxest.core.arrays import namespace
from jaxest.core.cpu import fit
from jaxest.core.cpu.job import INPUT, OUTPUT, STREAMED, Job
from jaxest.core.cpu.launch import launch
from jaxest.core.cpu.planning import Axis, Grid, Layout, Operand, batch_axes, plan
from jaxest.core.cpu.rows import RUN, field_values, row_shape
from jaxest.core.cpu.target import block_rows, lane_count
from jaxest.core.entries import Part
from jaxest.core.fields import ROWS
from jaxest.core.route import cores
from jaxest.core.types import PER_DESIGN, Prior, Rows, Triangle, member_type, needs_ones

WIDEST = 256  # columns. Past that, the working matrices outgrow the cache and LAPACK is faster.
RESPONSES = 32  # that a lane takes at a time
COUNTABLE = 1 << 24  # rows that a lane can count in single precision
SPLIT_CYCLES = 200_000  # what the further calls cost when rows are split
Members = dict[str, Any]


class Source(NamedTuple):
    array: Any
    layout: Layout


class Request(NamedTuple):
    dtype: np.dtype
    omit_nan: bool
    has_constant: bool  # a column of ones follows X in the triangle
    wanted: tuple[str, ...]
    cores: int


def suit(rows: Rows, prior: Prior | None = None) -> bool:
    return rows.X.shape[-1] <= WIDEST


def triangle(rows: Rows, wanted: tuple[str, ...]) -> Members:
    request = Request(rows.dtype, rows.reading.omit_nan, rows.reading.with_ones, wanted, cores())
    return _run(sources_of(rows, fields.inputs(rows, None)), request)


def solve(rows: Rows, prior: Prior | None, wanted: tuple[str, ...]) -> Members:
    has_constant = needs_ones(wanted)
    arrays = fields.inputs(rows if has_constant else rows._replace(constant=None), prior)
    request = Request(rows.dtype, rows.reading.omit_nan, has_constant, wanted, cores())
    return _run(sources_of(rows, arrays), request)


def sources_of(rows: Rows, arrays: dict[str, Any]) -> dict[str, Source]:
    """The kernel reads booleans and single precision as they are, and at any strides."""
    dtype, axis, sources = rows.dtype, rows.reading.axis, {}
    for name, array in arrays.items():
        if array is None:
            continue
        own = np.finfo(dtype).dtype if name in ("weights", "scale", "units") else dtype
        if array.dtype.kind not in "bi" and not is_readable(array.dtype, own):
            array = array.astype(own)
        layout = Layout.of(array)
        if axis != -1 and name in ("y", "weights", "mask") and not isinstance(array, np.ndarray):
            # XLA hands over dense arrays. It cancels this move against the one that put rows last.
            order = np.insert(np.arange(array.ndim - 1), array.ndim + axis, array.ndim - 1)
            array = array.transpose(order)
            strides = np.take(Layout.of(array).strides, np.argsort(order))
            layout = layout._replace(strides=tuple(strides.tolist()))
        sources[name] = Source(array, layout)
    return sources


def is_readable(given: np.dtype, dtype: np.dtype) -> bool:
    return given == dtype or given == (np.complex64 if dtype.kind == "c" else np.float32)


def _run(sources: dict[str, Source], request: Request, may_split: bool = True) -> Members:
    layouts = tuple((name, source.layout) for name, source in sources.items())
    job = _job(layouts, request, may_split)
    if isinstance(job, int):
        return _by_runs(sources, request, job)
    results = launch(job, [source.array for source in sources.values()])
    return dict(zip(request.wanted, results, strict=True))


def _by_runs(sources: dict[str, Source], request: Request, runs: int) -> Members:
    """Reduce equal runs of each problem's rows, and then the stack of their triangles."""
    *batch, n, p = sources["X"].layout.shape
    ndim, xp = len(batch), namespace(*(source.array for source in sources.values()))

    def triangles(start: int, count: int, length: int) -> Triangle:
        def cut(layout: Layout) -> Layout:
            shape, strides, row = layout.shape, layout.strides, layout.strides[ndim]
            return layout._replace(
                shape=(*shape[:ndim], count, length, *shape[ndim + 1 :]),
                strides=(*strides[:ndim], length * row, *strides[ndim:]),
                offset=layout.offset + start * row,
            )

        parts = {k: Source(a, cut(layout)) for k, (a, layout) in sources.items() if k in ROWS}
        return Triangle(**_run(parts, request._replace(wanted=wanted), may_split=False))

    wanted, (length, rest) = (
        Triangle._fields[: None if request.has_constant else -1],
        divmod(n, runs),
    )
    parts = triangles(0, runs, length)
    if rest:
        parts = jax.tree.map(
            lambda *pair: xp.concatenate(pair, ndim), parts, triangles(n - rest, 1, rest)
        )
    stack, counted = parts.stacked(), parts.counted_in(parts)._asdict()
    if "given_status" in sources:
        stack = stack._replace(status=xp.maximum(stack.status, sources["given_status"].array))
    stack = stack._replace(
        mask=xp.broadcast_to((counted["nobs"] > 0)[..., None], stack.X.shape[:-1])
    )
    others = {k: v for k, v in sources.items() if k not in (*ROWS, "given_status")}
    members = _run(
        sources_of(stack, fields.inputs(stack, None)) | others, request._replace(omit_nan=False)
    )
    for name in {"nobs", "log_weights"} & set(members):
        members[name] = xp.broadcast_to(counted[name], members[name].shape)
    return members


@functools.lru_cache(256)
def _job(inputs: tuple[tuple[str, Layout], ...], request: Request, may_split: bool) -> Job | int:
    """The job or, where that is faster, the number of runs into which to split the rows."""
    layouts, dtype = dict(inputs), request.dtype
    (n, p), indexed = row_shape(layouts), "index" in layouts
    ndim, m, L = len(layouts["X"].shape) - 2, p + request.has_constant, lane_count(dtype)

    def batch_of(names: Any) -> tuple[int, ...]:
        return np.broadcast_shapes(*(layouts[name].shape[:ndim] for name in names))

    # A NaN in y excludes a row of the design, so with `omit_nan`, nothing is shared.
    responses = {"mean"} if request.omit_nan else {"mean", "y"}
    batch, designs = batch_of(layouts), batch_of(set(layouts) - responses)
    operands = {
        name: Operand(
            layout,
            STREAMED if name in ROWS else INPUT,
            name in ("mean", "y"),
            indexed and name in ROWS,
        )
        for name, layout in inputs
    }
    for name in request.wanted:
        shape, kind = member_type(name, p, request.has_constant, dtype)
        layout = Layout.dense((designs if name in PER_DESIGN else batch) + shape, kind)
        operands[name] = Operand(layout, OUTPUT, name not in PER_DESIGN)

    axes = batch_axes(list(operands.values()), batch)
    shares = [
        not request.omit_nan
        and not indexed
        and not any(
            s for s, a in zip(axis.steps, operands.values(), strict=True) if not a.by_response
        )
        for axis in axes
    ]
    grid, duration = _cheapest(axes, shares, n, m, L, request.cores)
    runs = L * max(-(-2 * request.cores // max(1, math.prod(batch))), -(-n // (L * COUNTABLE)))
    runs = min(runs, n // (4 * m + 64) // L * L)
    if may_split and not indexed and runs and math.prod(batch):
        split = _cheapest([Axis(runs, ()), *axes], [False, *shares], n // runs, m, L, request.cores)
        stacked = _cheapest(axes, shares, runs * (m + 1), m, L, request.cores)
        if n > COUNTABLE or split[1] + stacked[1] + SPLIT_CYCLES < duration:
            return int(runs)

    if grid.projects:  # y is then read by `projection`, a vector of responses at a time
        series = operands["y"]._replace(by_response=False)
        operands = {
            ("series" if k == "y" else k): (series if k == "y" else a) for k, a in operands.items()
        }
    return plan(
        fit.KERNEL, dtype, _fields(layouts, request, grid), operands, ndim, grid, request.cores
    )


def _cheapest(
    axes: list[Axis], shares: list[bool], n: int, m: int, L: int, cores: int
) -> tuple[Grid, float]:
    """The grid that finishes first, and when. `shares` marks the axes that have one design."""
    options = []
    for lanes in range(len(axes)):
        # The responses may lie along an axis of their own, or along the lanes' if that shares.
        for responses, axis in enumerate(axes):
            if not (shares[responses] or (axis.size == 1 and lanes != responses)):
                continue
            count = max(1, -(-axis.size // (L if lanes == responses else 1)))
            k = -(-count // -(-count // RESPONSES))
            grid = Grid(axes, lanes, responses, k, 0)
            extents = grid.extents(L)
            items, workers = math.prod(extents), max(1, min(cores, math.prod(extents)))
            each = m**3 / 4 + 8 * m * m + k * (m * m + 20 * m + 60) + 400
            if grid.projects:
                designs = max(workers, items // max(1, extents[lanes]))
                factoring = designs * (n * m * (5 + 4 * m / L) + 80 * m * m)
                cycles = factoring + items * (each + k * n * (m + 6))
            else:
                cycles = items * (each + n * (0.8 * m * (m + 2 * k) + 6 * (m + k)))
            options.append((grid._replace(cycles=cycles), cycles / workers))
    return min(options, key=lambda option: option[1])


def _fields(layouts: dict[str, Layout], request: Request, grid: Grid) -> dict[str, Any]:
    """The integers of the main kernel's job, and the shapes of its matrices."""
    (n, p), k, wanted = row_shape(layouts), grid.responses, set(request.wanted)
    m, height, L = p + request.has_constant, block_rows(request.dtype), lane_count(request.dtype)
    projects, width = grid.projects, m + k
    # The blocks of one column: with a row in each lane, and with a response in each.
    packed, blocks = (projects * max(1, -(-n // size)) for size in (height * L, height))
    levels = 0 if projects else (max(n - 1, 0) // RUN).bit_length()
    dtype, omit_nan, has_constant, *_ = request
    return {
        **field_values(
            layouts, request.wanted, dtype, omit_nan, has_constant, 0 if projects else k
        ),
        **fields.of_solution(p, has_constant, k, {*layouts, *wanted}),
        "needs_residual": not wanted <= {"coef", "shift", "status", *PER_DESIGN},
        "design_items": projects * grid.extents(L)[grid.lane_axis],
        "design": 0,
        "scales": (1, width),
        "origins": (2, 1),
        "columns": Part("T", 0, 0, (m + 1, m)),
        "stack": (levels * (m + 1), width),
        "Q": (m * packed, height),
        "roots": (packed, height),
        "Y": (blocks, height),
        "series": Part("Y", 0, 0, (1, height)),
        "sums": (2, m + 1),
    }
