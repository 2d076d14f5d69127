"""Move numbers between a caller's arrays, at any strides, and matrices with a problem per lane."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxest.core.cpu.compiler import never_inlined, subroutine
from jaxest.core.cpu.job import BYTE, FLOAT32, INT32
from jaxest.core.cpu.lanes import I32, Builder, Lanes, Value, builtin, splat
from jaxest.core.cpu.memory import I64, address_of, lane_count
from jaxest.core.cpu.target import VECTOR_BYTES

LOADED = {BYTE: ir.IntType(8), FLOAT32: ir.FloatType()}  # beside the kernel's own precision
STORED = LOADED | {INT32: I32}


def vector_of(kinds: Any) -> Any:
    """The SIMD type of the view or job that is a function's first argument."""
    return Lanes(kinds[0].number).vector


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def by_element(
    builder: Builder, code: Value, elements: dict[int, Any], like: Any, emit: Callable[[Any], Any]
) -> list[Value]:
    """Branch on an array's element type, and emit code for each. `like` has the kernel's own."""
    own, after = builder.append_basic_block(), builder.append_basic_block()
    switch, results = builder.switch(code, own), []
    for case, element in [(None, None), *elements.items()]:
        if case is not None and _shaped(element, like) == like:
            continue
        block = own if case is None else builder.append_basic_block()
        if case is not None:
            switch.add_case(I64(case), block)
        builder.position_at_end(block)
        results.append((emit(like if case is None else _shaped(element, like)) or [], block))
        builder.branch(after)
    builder.position_at_end(after)
    joined = [builder.phi(like) for _ in results[0][0]]
    for values, block in results:
        for phi, value in zip(joined, values, strict=True):
            phi.add_incoming(value, block)
    return joined


def read(builder: Builder, address: Value, kind: Any) -> Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def converted(builder: Builder, value: Value, like: Any) -> Value:
    is_byte = getattr(value.type, "element", value.type) == ir.IntType(8)
    return builder.uitofp(value, like) if is_byte else builder.fpext(value, like)


def _fetch(builder: Builder, code: Value, addresses: list[Value], like: Any) -> list[Value]:
    def emit(kind: Any) -> list[Value]:
        return [converted(builder, read(builder, address, kind), like) for address in addresses]

    return by_element(builder, code, LOADED, like, emit)


def _put(builder: Builder, code: Value, address: Value, value: Value) -> None:
    def emit(kind: Any) -> None:
        is_integer = isinstance(getattr(kind, "element", kind), ir.IntType)
        write(builder, address, (builder.fptosi if is_integer else builder.fptrunc)(value, kind))

    by_element(builder, code, STORED, value.type, emit)


def prefetch(builder: Builder, address: Value) -> None:
    """For reading, into the nearest cache. It never faults, so the address may be anywhere."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), I32(0), I32(3), I32(1)])


def _transposed(builder: Builder, vectors: list[Value]) -> list[Value]:
    """By the shuffles that processors have: within pieces of 128 bits, then of whole pieces."""
    count = len(vectors)
    piece = count * 16 // VECTOR_BYTES

    def shuffle(a: Value, b: Value, picks: list[int]) -> Value:
        return builder.shuffle_vector(a, b, ir.VectorType(I32, count)(picks))

    def interleaved(group: list[Value]) -> list[Value]:
        return [
            shuffle(
                group[k // 2],
                group[(k + piece) // 2],
                [
                    i - i % piece + (k % 2 * piece + i % piece) // 2 + i % 2 * count
                    for i in range(count)
                ],
            )
            for k in range(piece)
        ]

    def dealt(group: list[Value]) -> list[Value]:
        pairs = list(zip(group[::2], group[1::2], strict=True))
        return [
            shuffle(a, b, [i for i in range(2 * count) if i // piece % 2 == odd])
            for odd in (0, 1)
            for a, b in pairs
        ]

    vectors = list(vectors)
    for start in range(0, count, piece):
        for _ in range(piece.bit_length() - 1):
            vectors[start : start + piece] = interleaved(vectors[start : start + piece])
    for start in range(piece):
        for _ in range((count // piece).bit_length() - 1):
            vectors[start::piece] = dealt(vectors[start::piece])
    return vectors


def _spaced(builder: Builder, first: Value, steps: list[Value], count: int) -> list[Value]:
    addresses = [first]
    for i in range(count - 1):
        addresses.append(builder.add(addresses[-1], steps[i % len(steps)]))
    return addresses


@builtin(types.void)
def _load_tile(builder: Builder, kinds: Any, *args: Value) -> Any:
    """From L consecutive numbers of each of L problems, fill the first `count` of L slots."""
    _, code, address, lane, slot, to_odd, to_even, count = args
    vector = vector_of(kinds)
    rows = _fetch(builder, code, _spaced(builder, address, [lane], vector.count), vector)
    after = builder.append_basic_block()
    for i, value in enumerate(_transposed(builder, rows)):
        write(builder, slot, value)
        more = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed(">", count, I64(i + 1)), more, after)
        builder.position_at_end(more)
        slot = builder.add(slot, to_even if i % 2 else to_odd)
    builder.branch(after)
    builder.position_at_end(after)


@builtin(types.void)
def _prefetch_tile(builder: Builder, kinds: Any, _: Value, address: Value, step: Value) -> Any:
    for place in _spaced(builder, address, [step], vector_of(kinds).count):
        prefetch(builder, place)


@builtin(types.void)
def _store_tile(builder: Builder, kinds: Any, *args: Value) -> Any:
    _, code, address, lane, slot, to_odd, to_even = args
    vector = vector_of(kinds)
    slots = _spaced(builder, slot, [to_odd, to_even], vector.count)
    targets = _spaced(builder, address, [lane], vector.count)
    rows = _transposed(builder, [read(builder, place, vector) for place in slots])

    def emit(kind: Any) -> None:
        for target, value in zip(targets, rows, strict=True):
            write(builder, target, builder.fptrunc(value, kind))

    by_element(builder, code, {FLOAT32: LOADED[FLOAT32]}, vector, emit)


@builtin(types.void)
def _load_vector(builder: Builder, kinds: Any, *args: Value) -> Any:
    _, code, address, ahead, slot = args
    prefetch(builder, builder.add(address, ahead))
    write(builder, slot, *_fetch(builder, code, [address], vector_of(kinds)))


@builtin(types.void)
def _store_vector(builder: Builder, kinds: Any, _: Value, code: Value, *places: Value) -> Any:
    _put(builder, code, places[0], read(builder, places[1], vector_of(kinds)))


@builtin(types.void)
def _load_everywhere(builder: Builder, kinds: Any, _: Value, code: Value, *places: Value) -> Any:
    def emit(kind: Any) -> None:
        number = converted(builder, read(builder, places[0], kind), vector_of(kinds).element)
        write(builder, places[1], splat(builder, vector_of(kinds), number))

    by_element(builder, code, LOADED, vector_of(kinds).element, emit)


@builtin(types.void)
def _scatter(
    builder: Builder, kinds: Any, _: Value, address: Value, lane: Value, slot: Value
) -> Any:
    vector = vector_of(kinds)
    for i, target in enumerate(_spaced(builder, address, [lane], vector.count)):
        source = builder.add(slot, I64(i * VECTOR_BYTES // vector.count))
        write(builder, target, read(builder, source, vector.element))


@builtin(types.void)
def load_number(builder: Builder, kinds: Any, _: Value, code: Value, *places: Value) -> Any:
    write(builder, places[1], *_fetch(builder, code, [places[0]], vector_of(kinds).element))


@builtin(types.void)
def _store_number(builder: Builder, kinds: Any, _: Value, code: Value, *places: Value) -> Any:
    _put(builder, code, places[0], read(builder, places[1], vector_of(kinds).element))


@subroutine
def load(job: Any, view: Any, start: int, rows: int) -> None:
    """Fill a view's matrix. For one that is streamed, take that many rows from `start` on.

    Lanes and responses beyond the batch get copies of the first.
    """
    L, first = lane_count(job), view.address + start * view.row
    if start == 0:
        view.cursor = first + view.ahead
    for run in range(view.runs + rows * view.runs_per_row):
        source = 0 if view.by_response and run >= job.responses else run
        lanes = min(L, job.lanes - source * view.ragged) if view.lane else 1
        address, slot = first + source * view.jump, address_of(job) + view.offset + run * view.leap
        left = view.count + rows * view.count_per_row
        # A tile may read past the run, but never past the array.
        while left > 2 and lanes == L and view.is_tiled and address <= view.last_tile:
            _load_next_tile(view, address, slot, left)
            address, slot = address + L * view.element_bytes, slot + (L >> view.odd) * view.gap
            left -= L
        if left > 0:
            _load_numbers(view, address, slot, left >> view.odd, lanes)


# Were these inlined into `load`, LLVM would work out all their addresses before its loops.


@never_inlined
def _load_next_tile(view: Any, address: int, slot: int, count: int) -> None:
    L, to_odd = lane_count(view), VECTOR_BYTES if view.odd else view.gap
    to_even = view.gap - VECTOR_BYTES * view.odd
    _load_tile(view, view.element, address, view.lane, slot, to_odd, to_even, count)
    # The hardware follows a prefetch in the order of memory best, where the next item allows one.
    step = min(L, count) * view.element_bytes
    _prefetch_tile(
        view,
        view.cursor if view.is_dense else address + view.ahead,
        step if view.is_dense else view.lane,
    )
    view.cursor += step * L


@never_inlined
def _load_numbers(view: Any, address: int, slot: int, count: int, lanes: int) -> None:
    L, code, step, gap = lane_count(view), view.element, view.step, view.gap
    for part in range(view.odd + 1):
        at, here = address + part * view.element_bytes, slot + part * VECTOR_BYTES
        if lanes == L and view.lane == view.element_bytes:
            for k in range(count):
                _load_vector(view, code, at + k * step, view.ahead, here + k * gap)
            continue
        for k in range(count):
            _load_everywhere(view, code, at + k * step, here + k * gap)
        for _ in range(1, lanes):
            at, here = at + view.lane, here + VECTOR_BYTES // L
            for k in range(count):
                load_number(view, code, at + k * step, here + k * gap)


@subroutine
def store(job: Any, view: Any, start: int, rows: int, only: int) -> None:
    """The reverse of `load`. With `only` at L i + j, lane i alone goes to the item's problem j."""
    is_one_vector = view.count == view.runs == 1 and view.lane == view.element_bytes
    if is_one_vector and job.lanes >= lane_count(job) and only < 0:
        _store_vector(view, view.element, view.address, address_of(job) + view.offset)
    else:
        _store_runs(job, view, start, rows, only)


@never_inlined
def _store_runs(job: Any, view: Any, start: int, rows: int, only: int) -> None:
    L, runs = lane_count(job), view.runs + rows * view.runs_per_row
    count = view.count + rows * view.count_per_row
    for run in range(min(runs, job.responses) if view.by_response else runs):
        lanes = min(L, job.lanes - run * view.ragged) if view.lane and only < 0 else 1
        address = view.address + start * view.row + run * view.jump
        slot = address_of(job) + view.offset + run * view.leap
        if only >= 0:
            address, slot = address + only % L * view.lane, slot + only // L * (VECTOR_BYTES // L)
        if lanes == L and view.is_tiled and count >= L:
            for k in range(0, count, L):  # the last tile overlaps the one before
                _store_next_tile(view, address, slot, min(k, count - L))
            continue
        for k in range(count):
            at = address + (k >> view.odd) * view.step + (k & view.odd) * view.element_bytes
            here = slot + (k >> view.odd) * view.gap + (k & view.odd) * VECTOR_BYTES
            if lanes == L and view.lane == view.element_bytes:
                _store_vector(view, view.element, at, here)
            else:
                _store_numbers(view, at, here, lanes)


@never_inlined
def _store_next_tile(view: Any, address: int, slot: int, k: int) -> None:
    to_odd, to_even = VECTOR_BYTES if view.odd else view.gap, view.gap - VECTOR_BYTES * view.odd
    address, slot = address + k * view.element_bytes, slot + (k >> view.odd) * view.gap
    _store_tile(view, view.element, address, view.lane, slot, to_odd, to_even)


@never_inlined
def _store_numbers(view: Any, address: int, slot: int, lanes: int) -> None:
    if lanes * view.element_bytes == VECTOR_BYTES and view.element >= FLOAT32:
        _scatter(view, address, view.lane, slot)
        return
    for i in range(lanes):
        here = slot + i * (VECTOR_BYTES // lane_count(view))
        _store_number(view, view.element, address + i * view.lane, here)
