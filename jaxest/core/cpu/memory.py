"""What a kernel sees of memory: matrices of SIMD values, and records of 64-bit words.

Neither is counted or checked, unlike Numba's arrays, so they cost no more than a pointer.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    lower_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from jaxest.core import entries
from jaxest.core.cpu.lanes import Builder, Lanes, Value, builtin, define, splat, unpack, vectors_of
from jaxest.core.cpu.target import block_rows

I64 = ir.IntType(64)
WORDS = types.CPointer(types.int64)


class Matrix(types.Type):
    """Entries stored by rows. In a `block`, a single index selects a whole row, as a column."""

    def __init__(self, dtype: np.dtype, block: bool, height: int) -> None:
        self.entry, self.height = Lanes(dtype), height
        self.item = Lanes(dtype, height if block else 1)
        super().__init__(f"{'Block' if block else 'Matrix'}_{dtype.char}{height}")


@register_model(Matrix)
class _MatrixModel(models.StructModel):
    def __init__(self, manager: Any, matrix: Matrix) -> None:
        members = [(name, types.int64) for name in ("stride", "rows", "columns")]
        super().__init__(manager, matrix, [("data", types.voidptr), *members])


class Record(types.Type):
    """Named words. A field is an integer, the first of several words, or a nested record."""

    def __init__(self, name: str, dtype: np.dtype, fields: dict[str, tuple[int, Any]]) -> None:
        self.number, self.fields = dtype, fields
        super().__init__(f"{name}_{dtype.char}")


@register_model(Record)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record: Record) -> None:
        super().__init__(manager, record, I64.as_pointer())


@infer_getattr
class _RecordFields(AttributeTemplate):
    key = Record

    def generic_resolve(self, record: Record, name: str) -> Any:
        return record.fields[name][1]


@lower_getattr_generic(Record)
def _get_field(context: Any, builder: Builder, record: Record, words: Value, name: str) -> Value:
    index, kind = record.fields[name]
    if not isinstance(kind, Matrix):
        word = builder.gep(words, [I64(index)])
        return builder.load(word) if kind == types.int64 else word
    offset, *sizes = (builder.load(builder.gep(words, [I64(index + i)])) for i in range(4))
    data = builder.gep(builder.bitcast(words, cgutils.voidptr_t), [offset])
    return cgutils.pack_struct(builder, [data, *sizes])


@lower_setattr_generic(Record)
def _set_field(context: Any, builder: Builder, signature: Any, args: Any, name: str) -> None:
    builder.store(args[1], builder.gep(args[0], [I64(signature.args[0].fields[name][0])]))


@infer_getattr
class _MatrixFields(AttributeTemplate):
    key = Matrix

    def resolve_shape(self, matrix: Matrix) -> Any:
        return types.UniTuple(types.int64, 2)


@lower_getattr(Matrix, "shape")
def _shape(context: Any, builder: Builder, matrix: Matrix, value: Value) -> Value:
    rows, columns = (builder.extract_value(value, i) for i in (2, 3))
    return cgutils.pack_array(
        builder, [rows, columns if matrix.item.height == 1 else I64(matrix.height)]
    )


def _indexed(matrix: Any, index: Any) -> Lanes | None:
    if not isinstance(matrix, Matrix):
        return None
    return matrix.item if isinstance(index, types.Integer) else matrix.entry


def _places(builder: Builder, kinds: Any, matrix: Value, index: Value) -> list[Value]:
    """The addresses of the vectors that an index selects."""
    lanes = _indexed(*kinds[:2])
    assert lanes is not None
    if isinstance(kinds[1], types.Integer):
        first = builder.mul(index, I64(lanes.height))
    else:
        i, j = cgutils.unpack_tuple(builder, index, 2)
        first = builder.add(builder.mul(i, builder.extract_value(matrix, 1)), j)
    data = builder.bitcast(builder.extract_value(matrix, 0), lanes.vector.as_pointer())
    start = builder.gep(data, [builder.mul(first, I64(lanes.parts))], inbounds=True)
    return [builder.gep(start, [I64(i)], inbounds=True) for i in range(lanes.height * lanes.parts)]


def _get(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
    places = _places(builder, signature.args, *args)
    return cgutils.pack_array(builder, list(map(builder.load, places)))


def _set(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
    """A real value may go into a complex matrix, and an entry into every row of a column."""
    entry = signature.args[0].entry
    vectors = vectors_of(unpack(builder, signature.args[2], args[2], entry), entry.parts)
    for i, place in enumerate(_places(builder, signature.args, *args[:2])):
        builder.store(vectors[i % len(vectors)], place)
    return context.get_dummy_value()


define(operator.getitem, _indexed, _get, [Matrix, types.Any])
define(
    operator.setitem,
    lambda matrix, index, value: _indexed(matrix, index) and types.void,
    _set,
    [Matrix, types.Any, types.Any],
)


def _column_places(builder: Builder, kinds: Any, matrix: Value, j: Value) -> list[Value]:
    pair = kinds[0], types.UniTuple(types.int64, 2)
    indices = (cgutils.pack_array(builder, [I64(i), j]) for i in range(kinds[0].height))
    return [place for index in indices for place in _places(builder, pair, matrix, index)]


@builtin(lambda matrix, j: Lanes(matrix.entry.number, matrix.height), entries.column)
def _column(builder: Builder, kinds: Any, *args: Value) -> Any:
    return cgutils.pack_array(
        builder, list(map(builder.load, _column_places(builder, kinds, *args)))
    )


@builtin(types.void)
def set_column(builder: Builder, kinds: Any, *args: Value) -> Any:
    for i, place in enumerate(_column_places(builder, kinds, *args[:2])):
        builder.store(builder.extract_value(args[2], i), place)


def _packed_places(builder: Builder, kinds: Any, matrix: Value, block: Value, row: Value) -> Any:
    """For a column whose rows fill the lanes of a run of blocks: the addresses of some rows."""
    lanes, count = kinds[0].item, kinds[0].item.vector.count
    start = _places(builder, (kinds[0], types.int64), matrix, block)[0]
    start = builder.gep(start, [builder.mul(builder.udiv(row, I64(count)), I64(lanes.parts))])
    start = builder.bitcast(start, lanes.vector.element.as_pointer())
    start = builder.gep(start, [builder.urem(row, I64(count))])
    return [
        builder.gep(start, [I64((i // count * lanes.parts + part) * count + i % count)])
        for i in range(lanes.height)
        for part in range(lanes.parts)
    ]


@builtin(lambda matrix, block, row: matrix.item)
def packed_rows(builder: Builder, kinds: Any, *args: Value) -> Any:
    """A block's worth of rows from that row on, each repeated in every lane."""
    vector, places = kinds[0].item.vector, _packed_places(builder, kinds, *args)
    return cgutils.pack_array(builder, [splat(builder, vector, builder.load(p)) for p in places])


@builtin(types.void)
def set_packed_rows(builder: Builder, kinds: Any, *args: Value) -> Any:
    """From the first lane of a column."""
    for i, place in enumerate(_packed_places(builder, kinds, *args[:3])):
        builder.store(builder.extract_element(builder.extract_value(args[3], i), I64(0)), place)


@builtin(types.int64)
def block_height(builder: Builder, kinds: Any, job: Value) -> Any:
    return I64(block_rows(kinds[0].number))


@builtin(types.int64)
def lane_count(builder: Builder, kinds: Any, job: Value) -> Any:
    return I64(Lanes(kinds[0].number).vector.count)


@builtin(types.int64)
def address_of(builder: Builder, kinds: Any, words: Value) -> Any:
    return builder.ptrtoint(words, I64)


@builtin(WORDS)
def words_at(builder: Builder, kinds: Any, address: Value) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@builtin(lambda like, address: like)
def record_at(builder: Builder, kinds: Any, like: Value, address: Value) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@builtin(types.int64)
def atomic_add(builder: Builder, kinds: Any, word: Value, amount: Value) -> Any:
    """Returns what the word held before."""
    return builder.atomic_rmw("add", word, amount, "seq_cst")
