"""Write the job for a batch of arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxest.core.cpu.job import (
    BYTE,
    FLOAT32,
    FLOAT64,
    HEADER,
    INT32,
    OUTPUT,
    STREAMED,
    STREAMED_OUTPUT,
    Field,
    Job,
    Kernel,
)
from jaxest.core.cpu.target import VECTOR_BYTES, lane_count
from jaxest.core.entries import Part

ELEMENTS = {"b1": BYTE, "i1": BYTE, "i4": INT32, "f4": FLOAT32, "f8": FLOAT64}
WORTH_A_THREAD = 400_000  # cycles, which is a few times what it takes to wake one
NEAR = 1 << 17  # bytes that can be fetched ahead and still be in the cache when they are read
AHEAD = 512  # the least distance of a prefetch, in bytes


class Layout(NamedTuple):
    """An array without its data. Strides and the offset are in bytes."""

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: Any) -> "Layout":
        size = np.dtype(dtype).itemsize
        strides = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(np.dtype(dtype), shape, strides)

    @classmethod
    def of(cls, array: Any) -> "Layout":
        if isinstance(array, np.ndarray):
            return cls(array.dtype, array.shape, array.strides)
        return cls.dense(array.shape, array.dtype)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 along the axes that broadcast."""
        return tuple(s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def end(self) -> int:
        reach = sum(max(0, s * (n - 1)) for n, s in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.dtype.itemsize


class Operand(NamedTuple):
    layout: Layout
    role: int
    by_response: bool = False  # the matrix has a row per response, and the array one axis fewer
    gathered: bool = False  # an index names its rows, so that each is a run of its own


class Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # of each operand


class Grid(NamedTuple):
    """How a batch is cut into items: each has a vector of lanes times a few responses."""

    axes: list[Axis]
    lane_axis: int
    response_axis: int
    responses: int
    cycles: float  # that the whole batch takes, roughly

    @property
    def projects(self) -> bool:
        """Whether the lanes hold responses too, and so share one design."""
        return self.lane_axis == self.response_axis

    def span(self, axis: int, L: int) -> int:
        """How far an item reaches along an axis."""
        lanes = L if axis == self.lane_axis else 1
        return lanes * (self.responses if axis == self.response_axis else 1)

    def extents(self, L: int) -> list[int]:
        return [-(-axis.size // self.span(i, L)) for i, axis in enumerate(self.axes)]


def batch_axes(operands: Sequence[Operand], batch: tuple[int, ...]) -> list[Axis]:
    """Neighbouring axes become one wherever no array tells them apart. Two of length 1 follow."""
    axes: list[Axis] = []
    for size, *steps in zip(batch, *(operand.layout.steps for operand in operands), strict=False):
        if size != 1:
            merges = axes and list(axes[-1].steps) == [step * size for step in steps]
            axes.append(Axis(size * (axes.pop().size if merges else 1), tuple(steps)))
    return axes + [Axis(1, (0,) * len(operands))] * 2


def across_problems(
    operands: Mapping[str, Operand], batch: tuple[int, ...], cycles: float, dtype: np.dtype
) -> Grid:
    """A problem per lane, along the longest axis. Each vector of them takes that many cycles."""
    axes = batch_axes(list(operands.values()), batch)
    longest = max(range(len(axes)), key=lambda axis: axes[axis].size)
    return Grid(axes, longest, len(axes) - 1, 1, cycles * math.prod(batch) / lane_count(dtype))


def plan(
    kernel: Kernel,
    dtype: np.dtype,
    values: Mapping[str, Any],
    operands: Mapping[str, Operand],
    ndim: int,
    grid: Grid,
    cores: int,
) -> Job:
    """`values` has each field's integer, shape or `Part`. Operands come by role, inputs first."""
    L, lanes, responses = lane_count(dtype), grid.lane_axis, grid.response_axis
    extents = grid.extents(L)

    def distance(axis: int) -> int:
        """Items follow each other where their data is nearest, or where they share a design."""
        shares = grid.projects and axis == lanes
        return 0 if shares else sum(map(abs, grid.axes[axis].steps)) * grid.span(axis, L)

    order = sorted((axis for axis, extent in enumerate(extents) if extent > 1), key=distance)
    table = [
        [kernel.word(name, "address"), operand.layout.offset]
        + [grid.axes[axis].steps[i] * grid.span(axis, L) for axis in order]
        for i, (name, operand) in enumerate(operands.items())
    ]
    count = -(-grid.axes[responses].size // (L if grid.projects else 1))
    table += [
        [HEADER.index("lanes"), grid.axes[lanes].size]
        + [-grid.span(axis, L) * (axis == lanes) for axis in order],
        [HEADER.index("responses"), count]
        + [-grid.responses * (axis == responses) for axis in order],
    ]
    words = [0] * kernel.words + [extents[axis] for axis in order] + [*itertools.chain(*table)]

    places, private_bytes = _places(kernel, dtype, values, len(words))
    for name, start in kernel.starts.items():
        place = places.get(name)
        own = [int(values[name])] if place is None else [place.offset, place.stride, *place.shape]
        words[start : start + len(own)] = own
    for i, (name, operand) in enumerate(operands.items()):
        next_item = table[i][2] if order else 0
        for word, value in _view(operand, ndim, places[name], grid, i, next_item, L).items():
            words[kernel.word(name, word)] = value

    items = math.prod(extents)
    workers = max(1, min(cores, items, int(grid.cycles / WORTH_A_THREAD)))
    header = {
        "kernel": kernel.number * 4 + "fdFD".index(dtype.char),
        "running": workers,
        "workers": workers,
        "words": len(words),
        "private_bytes": private_bytes,
        "copies": kernel.copies,
        "items": items,
        "grain": max(1, -(-items // (32 * workers))),
        "axes": len(order),
        "streamed": sum(operand.role == STREAMED for operand in operands.values()),
        "inputs": sum(operand.role < OUTPUT for operand in operands.values()),
        "stored": sum(operand.role != OUTPUT for operand in operands.values()),
        "arrays": len(operands),
        "table": kernel.words,
    }
    for word, value in header.items():
        words[HEADER.index(word)] = value
    addresses = [
        [kernel.words + len(order) + i * (len(order) + 2) + 1 for i in range(len(operands))],
        [kernel.word(name, "last_tile") for name in operands],
    ]
    outputs = [(a.layout.shape, a.layout.dtype) for a in operands.values() if a.role >= OUTPUT]
    size = len(words) + (128 + workers * kernel.copies * private_bytes) // 8
    return Job(
        kernel, dtype, np.array(words, np.int64), np.array(addresses), outputs, workers, size
    )


class Place(NamedTuple):
    """Where a matrix is in a private job. `stride` and `gap` count entries of `parts` vectors."""

    offset: int
    shape: tuple[int, int]
    stride: int
    gap: int
    parts: int


def _places(
    kernel: Kernel, dtype: np.dtype, values: Mapping[str, Any], words: int
) -> tuple[dict[str, Place], int]:
    """Those of all matrices, and the bytes of a private job with them."""
    places: dict[str, Place] = {}
    end = -(-words // 8) * 64
    for name, field in kernel.fields.items():
        value = values[name]
        parts = 2 if dtype.kind == "c" and field in (Field.NUMBERS, Field.BLOCK) else 1
        if isinstance(value, Part):
            offset, _, stride, *_ = places[value.of]
            offset += (value.i * stride + value.j) * parts * VECTOR_BYTES
            stride, gap = (i * stride + j for i, j in (value.row_step, value.column_step))
            places[name] = Place(offset, value.shape, stride, gap, parts)
        elif field is not Field.INTEGER:
            rows, width = value
            # With a stride that is a large power of two, a column would fall into one cache set.
            stride = width + (width % 16 == 0 and field in (Field.NUMBERS, Field.REALS))
            places[name] = Place(end, value, stride, 1, parts)
            end += rows * stride * parts * VECTOR_BYTES
    return places, -(-end // 64) * 64


def _view(
    operand: Operand, ndim: int, place: Place, grid: Grid, index: int, next_item: int, L: int
) -> dict[str, int]:
    layout, role, by_response, gathered = operand
    streamed = role in (STREAMED, STREAMED_OUTPUT)
    core, lane = layout.steps[ndim:], grid.axes[grid.lane_axis].steps[index]
    # Along the matrix's two axes: its counts and gaps, and the array's steps.
    counts, gaps, steps = list(place.shape), [place.stride, place.gap], [0, 0, *core][-2:]
    per_row = [int(streamed and axis == 2 - len(core)) for axis in (0, 1)]
    if by_response:
        responses = grid.axes[grid.response_axis]
        steps[0] = responses.steps[index] * (L if grid.projects else 1)
        by_response = counts[0] > 1 and (grid.projects or responses.size % counts[0] > 0)
    elif grid.projects:  # the kernel goes from one vector of responses to the next itself
        next_item = lane * L

    # Runs are as long and as dense as possible, unless each response needs one of its own.
    adjoin = steps[0] == counts[1] * steps[1] and gaps[0] == counts[1] * gaps[1] and not per_row[1]
    if not by_response and not gathered and (counts[0] == 1 or adjoin):
        counts, per_row = [1, counts[0] * counts[1]], [0, per_row[0] * counts[1] + per_row[1]]
    by_column = (
        not by_response and counts[0] > 1 and (counts[1] == 1 or abs(steps[0]) < abs(steps[1]))
    )
    outer, inner = (1, 0) if (per_row[1] if gathered else by_column) else (0, 1)

    size = layout.dtype.itemsize // place.parts
    row = core[0] if streamed else 0
    near = 0 < abs(next_item) <= NEAR
    ahead = next_item if near else 16 * row
    item_bytes = math.prod(layout.shape[ndim:]) * layout.dtype.itemsize * L
    return {
        "last_tile": layout.end - max(0, (L - 1) * lane) - L * size,
        "element": ELEMENTS[f"{layout.dtype.kind.replace('c', 'f')}{size}"],
        "element_bytes": size,
        "odd": place.parts - 1,
        "lane": lane,
        "row": row,
        "runs": 0 if per_row[outer] else counts[outer],
        "runs_per_row": per_row[outer],
        "count": 0 if per_row[inner] else counts[inner] * place.parts,
        "count_per_row": per_row[inner] * place.parts,
        "jump": steps[outer],
        "step": steps[inner],
        "leap": gaps[outer] * place.parts * VECTOR_BYTES,
        "gap": gaps[inner] * place.parts * VECTOR_BYTES,
        "is_tiled": steps[inner] == layout.dtype.itemsize
        and (role < OUTPUT or size >= 4 and layout.dtype.kind != "i"),
        "by_response": by_response,
        "ragged": L * (by_response and grid.projects),
        "ahead": ahead * max(1, AHEAD // max(1, abs(ahead))),
        "is_dense": near
        and next_item == item_bytes * (place.shape[0] if operand.by_response else 1),
    }
