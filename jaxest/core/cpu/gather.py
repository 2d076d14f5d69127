"""Load the rows that an index names for each lane."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxest.core.cpu.compiler import never_inlined
from jaxest.core.cpu.lanes import I32, Builder, Value, builtin
from jaxest.core.cpu.memory import I64, address_of
from jaxest.core.cpu.target import VECTOR_BYTES
from jaxest.core.cpu.transfer import LOADED, by_element, converted, prefetch, read, vector_of, write


def _lanes(builder: Builder, count: int, first: Value, lane: Value, lanes: Value) -> list[Value]:
    """The address of each lane's problem. Lanes beyond the batch get the first's."""
    inside = (
        builder.select(builder.icmp_signed("<", I64(i), lanes), I64(i), I64(0))
        for i in range(count)
    )
    return [builder.add(first, builder.mul(i, lane)) for i in inside]


def _gathered(builder: Builder, addresses: list[Value], offset: Value, kind: Any) -> Value:
    """By plain loads, which are faster than the processors' own gather instructions."""
    values = kind(ir.Undefined)
    for i, address in enumerate(addresses):
        number = read(builder, builder.add(address, offset), kind.element)
        values = builder.insert_element(values, number, I32(i))
    return values


@builtin(types.void)
def _load_position(builder: Builder, kinds: Any, *args: Value) -> Any:
    _, first, lane, lanes, offset, slot, position = args
    vector = vector_of(kinds)
    addresses = _lanes(builder, vector.count, first, lane, lanes)
    rows = _gathered(builder, addresses, offset, ir.VectorType(I32, vector.count))
    write(builder, slot, builder.sitofp(rows, vector))
    zeros = rows.type(None)
    write(builder, position, builder.select(builder.icmp_signed("<", rows, zeros), zeros, rows))


def _rows(builder: Builder, count: int, *place: Value) -> list[Value]:
    """The address of the row that each lane's position names."""
    first, lane, lanes, row, position = place
    numbers = (read(builder, builder.add(position, I64(4 * i)), I32) for i in range(count))
    return [
        builder.add(start, builder.mul(builder.zext(number, I64), row))
        for start, number in zip(_lanes(builder, count, first, lane, lanes), numbers, strict=True)
    ]


@builtin(types.void)
def _prefetch_row(builder: Builder, kinds: Any, _: Value, *place: Value) -> Any:
    for address in _rows(builder, vector_of(kinds).count, *place):
        prefetch(builder, address)


@builtin(types.void)
def _gather_row(builder: Builder, kinds: Any, *args: Value) -> Any:
    """`count` real numbers, which are `step` apart in the array and `gap` apart from `slot` on."""
    (_, code, *place, slot, count, step, gap), vector = args, vector_of(kinds)
    addresses = _rows(builder, vector.count, *place)
    with cgutils.for_range(builder, count) as loop:

        def emit(kind: Any) -> list[Value]:
            offset = builder.mul(loop.index, step)
            return [converted(builder, _gathered(builder, addresses, offset, kind), vector)]

        (values,) = by_element(builder, code, LOADED, vector, emit)
        write(builder, builder.add(slot, builder.mul(loop.index, gap)), values)


@never_inlined
def load_positions(job: Any, start: int, rows: int) -> None:
    """The index goes into its matrix, and into `positions` with the first row in place of −1."""
    view = job.views.index
    slot, position = address_of(job) + view.offset, address_of(job) + job.views.positions.offset
    for i in range(start, start + rows):
        _load_position(view, view.address, view.lane, job.lanes, i * view.row, slot, position)
        slot, position = slot + VECTOR_BYTES, position + VECTOR_BYTES


@never_inlined
def gather(job: Any, view: Any, rows: int) -> None:
    positions = address_of(job) + job.views.positions.offset
    for i in range(rows):  # many rows then wait for memory at once
        _prefetch_row(
            view, view.address, view.lane, job.lanes, view.row, positions + i * VECTOR_BYTES
        )
    for part in range(view.odd + 1):  # real, then imaginary
        first, count = view.address + part * view.element_bytes, view.count >> view.odd
        slot = address_of(job) + view.offset + part * VECTOR_BYTES
        position = positions
        for _ in range(rows):
            _gather_row(
                view,
                view.element,
                first,
                view.lane,
                job.lanes,
                view.row,
                position,
                slot,
                count,
                view.step,
                view.gap,
            )
            slot, position = slot + view.leap, position + VECTOR_BYTES
