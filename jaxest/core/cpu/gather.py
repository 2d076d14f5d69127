"""Load the rows that an index names for each lane."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxest.core.cpu.compiler import apart
from jaxest.core.cpu.lanes import I32, Builder, Value, builtin, splat
from jaxest.core.cpu.memory import I64, address_of
from jaxest.core.cpu.target import VECTOR_BYTES
from jaxest.core.cpu.transfer import LOADED, by_element, converted, read, vector_of, write


def _lane_addresses(builder: Builder, count: int, first: Value, lane: Value, lanes: Value) -> Value:
    """Lanes beyond the batch get the first's."""
    words = ir.VectorType(I64, count)
    numbers = words(list(range(count)))
    inside = builder.icmp_signed("<", numbers, splat(builder, words, lanes))
    offsets = builder.mul(builder.select(inside, numbers, words(None)), splat(builder, words, lane))
    return builder.add(splat(builder, words, first), offsets)


def _gathered(builder: Builder, addresses: Value, kind: Any) -> Value:
    values = kind(ir.Undefined)
    for i in range(kind.count):
        number = read(builder, builder.extract_element(addresses, I32(i)), kind.element)
        values = builder.insert_element(values, number, I32(i))
    return values


@builtin(types.void)
def _load_position(builder: Builder, kinds: Any, *args: Value) -> Any:
    _, first, lane, lanes, slot, position = args
    vector = vector_of(kinds)
    addresses = _lane_addresses(builder, vector.count, first, lane, lanes)
    rows = _gathered(builder, addresses, ir.VectorType(I32, vector.count))
    write(builder, slot, builder.sitofp(rows, vector))
    write(
        builder,
        position,
        builder.select(builder.icmp_signed("<", rows, rows.type(None)), rows.type(None), rows),
    )


@builtin(types.void)
def _gather_vector(builder: Builder, kinds: Any, *args: Value) -> Any:
    _, code, first, lane, lanes, row, position, slot = args
    vector, words = vector_of(kinds), ir.VectorType(I64, vector_of(kinds).count)
    rows = builder.zext(read(builder, position, ir.VectorType(I32, vector.count)), words)
    addresses = _lane_addresses(builder, vector.count, first, lane, lanes)
    addresses = builder.add(addresses, builder.mul(rows, splat(builder, words, row)))

    def emit(kind: Any) -> None:
        pointers = builder.inttoptr(addresses, ir.VectorType(cgutils.voidptr_t, kind.count))
        everywhere = ir.VectorType(ir.IntType(1), kind.count)([1] * kind.count)
        operands = pointers, I32(1), everywhere, kind(ir.Undefined)
        name = f"llvm.masked.gather.v{kind.count}{kind.element.intrinsic_name}.v{kind.count}p0"
        signature = ir.FunctionType(kind, [operand.type for operand in operands])
        values = builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), operands
        )
        write(builder, slot, converted(builder, values, vector))

    by_element(builder, code, LOADED, vector, emit)


@apart
def load_positions(job: Any, start: int, rows: int) -> None:
    """The index goes into its matrix, and into `positions` with the first row in place of −1."""
    view, here = job.views.index, address_of(job)
    for i in range(rows):
        slot, position = here + view.offset, here + job.views.positions.offset
        address = view.address + (start + i) * view.row
        _load_position(
            view,
            address,
            view.lane,
            job.lanes,
            slot + i * VECTOR_BYTES,
            position + i * VECTOR_BYTES,
        )


@apart
def gather(job: Any, view: Any, rows: int) -> None:
    positions = address_of(job) + job.views.positions.offset
    for k in range(view.count):
        first = view.address + (k >> view.odd) * view.step + (k & view.odd) * view.element_bytes
        slot = (
            address_of(job)
            + view.offset
            + (k >> view.odd) * view.gap
            + (k & view.odd) * VECTOR_BYTES
        )
        for i in range(rows):
            position = positions + i * VECTOR_BYTES
            _gather_vector(
                view,
                view.element,
                first,
                view.lane,
                job.lanes,
                view.row,
                position,
                slot + i * view.leap,
            )
