"""Run a job inside a JAX program, through XLA's foreign function interface and on XLA's threads.

The job's words are an attribute of the call. They name their kernel by number and not by address,
so that JAX's compilation cache works across processes.
"""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import binding, ir
from numba import types

from jaxest.core.cpu.compiler import compiled, subroutine
from jaxest.core.cpu.job import HEADER, VIEW, Job, job_type, machine_code
from jaxest.core.cpu.lanes import Builder, Value, builtin
from jaxest.core.cpu.memory import I64, WORDS, address_of, atomic_add, record_at, words_at

TARGET = "jaxest"
# From jaxlib's xla/ffi/api/c_api.h, at this version: the words of the structures that are used.
MAJOR, MINOR = 0, 3
EXTENSION, API, CONTEXT, ARGUMENTS, RESULTS, ATTRIBUTES, FUTURE = 1, 2, 3, 9, 14, 20, 21
API_VERSION, CREATE_ERROR, DESTROY_ERROR = 4, 6, 8
SCHEDULE, CREATE_FUTURE, SET_AVAILABLE = 17, 19, 20
METADATA_TYPE, BUFFER_DATA, ARRAY_SIZE, ARRAY_DATA, FAILED_PRECONDITION = 1, 3, 1, 2, 9

PAGE, HUGE_PAGES, LARGE = mmap.PAGESIZE, 14, 4 << 20  # as NumPy does for its own large arrays
LAST_TILE = VIEW.index("last_tile") - VIEW.index("address")
_MESSAGE = ctypes.create_string_buffer(b"jaxest cannot run this program: set JAXEST_ROUTE=portable")
_addresses = np.zeros(64, np.int64)  # of the task, the message, madvise, and each loaded kernel
_addresses[1] = ctypes.addressof(_MESSAGE)
if sys.platform == "linux":
    _addresses[2] = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0
binding.add_symbol("jaxest_addresses", _addresses.ctypes.data)


@builtin(WORDS)
def _known_addresses(builder: Builder, kinds: Any) -> Any:
    table = builder.module.globals.get("jaxest_addresses")
    return table or ir.GlobalVariable(builder.module, I64, "jaxest_addresses")


@builtin(WORDS)
def _structure(builder: Builder, kinds: Any, *members: Value) -> Any:
    """On the stack: its size and a null extension, with which XLA's all start, and the members."""
    words = [I64(16 + 8 * len(members)), I64(0), *members]
    with builder.goto_entry_block():
        place = builder.alloca(I64, len(words))
    for i, word in enumerate(words):
        builder.store(word, builder.gep(place, [I64(i)]))
    return place


@builtin(types.int64)
def _call(builder: Builder, kinds: Any, address: Value, *arguments: Value) -> Any:
    function = ir.FunctionType(I64, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@subroutine
def _work(job: Any) -> None:
    """The last worker to finish tells XLA. Nobody waits, so a busy pool cannot deadlock."""
    api, future = words_at(job.api), job.future
    _call(_known_addresses()[job.kernel], job)
    if atomic_add(job.running, -1) == 1 and future:
        _call(api[SET_AVAILABLE], _structure(future))


def _task(job: Any) -> None:
    _work(job)


def _handler(like_a_job: Any) -> int:
    frame = words_at(address_of(like_a_job))
    known = frame[0] >= 8 * (ATTRIBUTES + 1)  # XLA's stated size leaves out the future
    if frame[EXTENSION] and words_at(frame[EXTENSION])[1] & 0xFFFFFFFF == METADATA_TYPE:
        # At registration, XLA asks for our version, and refuses one that it does not support.
        metadata = words_at(words_at(frame[EXTENSION])[3])
        metadata[3] = MAJOR | MINOR << 32 if known else -1
        metadata[4] = metadata[5] = 0
        return 0

    api, attribute = words_at(frame[API]), words_at(words_at(frame[ATTRIBUTES])[0])
    source, given = words_at(attribute[ARRAY_DATA]), record_at(like_a_job, attribute[ARRAY_DATA])
    if api[API_VERSION] & 0xFFFFFFFF != MAJOR or not _known_addresses()[given.kernel]:
        return int(_call(api[CREATE_ERROR], _structure(_known_addresses()[1], FAILED_PRECONDITION)))

    # The job and its workers' matrices live in the last result.
    arguments, results = words_at(frame[ARGUMENTS]), words_at(frame[RESULTS])
    job = record_at(given, words_at(results[given.arrays - given.inputs])[BUFFER_DATA])
    words = words_at(address_of(job))
    for i in range(attribute[ARRAY_SIZE]):
        words[i] = source[i]
    for i in range(job.arrays):
        data = words_at(arguments[i] if i < job.inputs else results[i - job.inputs])[BUFFER_DATA]
        row = job.table + job.axes + i * (job.axes + 2)
        words[row + 1] += data
        size = words[words[row] + LAST_TILE]
        words[words[row] + LAST_TILE] += data
        if i >= job.inputs and size > LARGE and _known_addresses()[2]:
            # XLA's fresh memory costs a fault per page, which can be more than the work itself.
            _call(_known_addresses()[2], data + PAGE & -PAGE, size - PAGE, HUGE_PAGES)

    job.api, helpers = frame[API], job.workers - 1
    if helpers:
        request = _structure(0)
        _call(api[CREATE_FUTURE], request)
        frame[FUTURE] = job.future = request[2]
    for _ in range(helpers):
        error = _call(
            api[SCHEDULE], _structure(frame[CONTEXT], _known_addresses()[0], address_of(job))
        )
        if error:  # there is no pool
            _call(api[DESTROY_ERROR], _structure(error))
            atomic_add(job.running, -1)
    _work(job)
    return 0


@functools.cache
def is_available() -> bool:
    """Registers the handler, unless this XLA's interface is one that it does not know."""
    job = job_type("header", np.dtype(float))
    _addresses[0] = compiled(_task, types.void(job), "task")
    handler = compiled(_handler, types.int64(job), "handler")
    try:
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handler)))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def run(job: Job, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    _addresses[job.words[HEADER.index("kernel")]] = machine_code(job.kernel, job.dtype)
    results = [*job.outputs, ((2 * job.buffer_words,), np.dtype(np.uint32))]
    call = jax.ffi.ffi_call(TARGET, [jax.ShapeDtypeStruct(*result) for result in results])
    return list(call(*inputs, job=job.words))[:-1]
