"""A job: the 64-bit words that tell a kernel what to do, and where its arrays are.

The work is a grid of items, each a vector's worth of problems. Workers claim items from the shared
job. Each has a private copy of it, followed by its own matrices of SIMD values. A matrix that
stands for part of a caller's array has a view of that array, whose address moves with the item.

The words are the header, the kernel's own fields, the extent of each axis of the grid, and a table.
Each row of the table names a word, and has its value at the first item and its stride per axis.
"""

import enum
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import types

from jaxest.core.cpu.compiler import compiled
from jaxest.core.cpu.memory import WORDS, Matrix, Record
from jaxest.core.cpu.target import block_rows

ATOMIC = ("next_item", "next_worker", "running")
HEADER = (
    *ATOMIC,
    *("kernel", "api", "future"),  # for `ffi`
    *("workers", "words", "private_bytes", "copies"),  # a worker has `copies` private jobs
    *("items", "grain", "axes", "table"),  # a worker claims `grain` items at a time
    *("streamed", "inputs", "stored", "arrays"),  # where each role's arrays end
    *("shared", "item", "stop", "along"),  # a worker's place, and that along the first axis
    *("lanes", "responses"),  # how many are left in the batch, counted from this item's first
)
VIEW = (
    *("offset", "stride", "rows", "columns"),  # of the matrix; the offset is from the private job
    *("address", "last_tile"),  # of the current item, and the last at which a tile can be read
    *("element", "element_bytes", "odd"),  # `odd` is 1 if every other number is imaginary
    *("lane", "row"),  # the array's strides, in bytes
    # The matrix moves as runs of real numbers. In the array, runs are `jump` bytes apart and their
    # entries `step`. In the matrix, that is `leap` and `gap`.
    *("runs", "runs_per_row", "count", "count_per_row", "jump", "step", "leap", "gap"),
    *("by_response", "ragged"),  # each run is a response, with `ragged` fewer problems left
    "is_tiled",  # a run is dense in the array, so that squares of it can be transposed in registers
    *("ahead", "is_dense", "cursor"),  # for prefetching
)
ABSENT, BYTE, INT32, FLOAT32, FLOAT64 = range(5)  # a view's element
# An array's role. The kernel itself moves one that is streamed, a block of rows at a time.
STREAMED, INPUT, OUTPUT, STREAMED_OUTPUT = range(4)


class Field(enum.Enum):
    INTEGER = enum.auto()
    NUMBERS = enum.auto()  # a matrix of the job's dtype
    REALS = enum.auto()
    BLOCK = enum.auto()  # such a matrix with rows as long as a block is high
    REAL_BLOCK = enum.auto()


def fields(kind: Field, names: str) -> dict[str, Field]:
    return dict.fromkeys(names.split(), kind)


class Kernel:
    """A function of a job, and the job's fields. `number` is its name in compiled JAX programs."""

    def __init__(self, number: int, body: Any, own: Mapping[str, Field], copies: int = 1) -> None:
        self.number, self.body, self.fields, self.copies = number, body, own, copies
        sizes = [1 if field is Field.INTEGER else len(VIEW) for field in own.values()]
        *starts, self.words = itertools.accumulate(sizes, initial=len(HEADER))
        self.starts = dict(zip(own, starts, strict=True))

    def word(self, field: str, name: str) -> int:
        return self.starts[field] + VIEW.index(name)


def job_type(name: str, dtype: np.dtype, kernel: Kernel | None = None) -> Record:
    """`job.X` is the matrix X, and `job.views.X` its view. Without a kernel, only the header."""
    members = {word: (i, WORDS if word in ATOMIC else types.int64) for i, word in enumerate(HEADER)}
    view = Record("View", dtype, {word: (i, types.int64) for i, word in enumerate(VIEW)})
    views: dict[str, Any] = {}
    for field, kind in kernel.fields.items() if kernel else ():
        assert kernel is not None
        entry = np.finfo(dtype).dtype if kind in (Field.REALS, Field.REAL_BLOCK) else dtype
        matrix = Matrix(entry, kind in (Field.BLOCK, Field.REAL_BLOCK), block_rows(dtype))
        members[field] = kernel.starts[field], types.int64 if kind is Field.INTEGER else matrix
        views[field] = kernel.starts[field], view
    members |= {"views": (0, Record(f"{name}_views", dtype, views)), "any_view": (0, view)}
    return Record(name, dtype, members)


@functools.cache
def machine_code(kernel: Kernel, dtype: np.dtype) -> int:
    """The address of the kernel for that dtype, which is compiled when it is first needed."""
    job = job_type(kernel.body.__name__, dtype, kernel)
    return compiled(kernel.body, types.void(job), job.name)


class Job(NamedTuple):
    """Ready to run, but for the addresses of its arrays: the inputs, and then the outputs."""

    kernel: Kernel
    dtype: np.dtype
    words: np.ndarray
    addresses: np.ndarray  # (2, arrays): the words to which each array's address is added
    outputs: list[tuple[tuple[int, ...], np.dtype]]
    workers: int
    buffer_words: int  # for the job and all its workers
