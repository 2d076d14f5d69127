"""How a kernel's workers share out the items of a job."""

from typing import Any

from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import VIEW
from jaxest.core.cpu.memory import address_of, atomic_add, record_at, words_at
from jaxest.core.cpu.transfer import load, store

ADDRESS = VIEW.index("address")


@subroutine
def join(shared: Any) -> int:
    """The address of a new worker's private job. Further copies follow, `private_bytes` apart."""
    source = words_at(address_of(shared))
    start = (address_of(shared) + 8 * shared.words + 127) // 64 * 64
    start += atomic_add(shared.next_worker, 1) * shared.copies * shared.private_bytes
    for copy in range(shared.copies):
        target = words_at(start + copy * shared.private_bytes)
        for i in range(shared.words):
            target[i] = source[i]
    record_at(shared, start).shared = address_of(shared)
    return int(start)


@subroutine
def seek(job: Any, item: int) -> None:
    """Point every view at the item, and count the lanes and responses from there to the end."""
    words, axes, first = words_at(address_of(job)), job.axes, job.table + job.axes
    table = range(first, job.words, axes + 2)
    for row in table:
        words[words[row]] = words[row + 1]
    for axis in range(axes):
        item, index = item // words[job.table + axis], item % words[job.table + axis]
        job.along = index if axis == 0 else job.along
        for row in table:
            words[words[row]] += index * words[row + 2 + axis]


@subroutine
def advance(job: Any) -> bool:
    """Go to this worker's next item, if any is left."""
    words = words_at(address_of(job))
    job.item += 1
    job.along += 1
    if job.item >= job.stop:
        job.item = atomic_add(record_at(job, job.shared).next_item, job.grain)
        job.stop = min(job.items, job.item + job.grain)
    elif job.along < words[job.table]:  # one step along the first axis
        for row in range(job.table + job.axes, job.words, job.axes + 2):
            words[words[row]] += words[row + 2]
        return True
    seek(job, job.item)
    return bool(job.item < job.stop)


@subroutine
def _view_address(job: Any, array: int) -> int:
    row = job.table + job.axes + array * (job.axes + 2)
    return int(address_of(job) + 8 * (words_at(address_of(job))[row] - ADDRESS))


@subroutine
def load_inputs(job: Any) -> None:
    for array in range(job.streamed, job.inputs):
        load(job, record_at(job.any_view, _view_address(job, array)), 0, 0)


@subroutine
def store_outputs(job: Any, only: int) -> None:
    for array in range(job.stored, job.arrays):
        store(job, record_at(job.any_view, _view_address(job, array)), 0, 0, only)
