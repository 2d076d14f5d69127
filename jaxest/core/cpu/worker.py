"""How a kernel's workers share out the items of a job."""

from typing import Any

from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import INPUT, VIEW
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
        extent = words[job.table + axis]
        index = item if axis == axes - 1 else item % extent
        for row in table:
            words[words[row]] += index * words[row + 2 + axis]
        item = 0 if axis == axes - 1 else item // extent


@subroutine
def advance(job: Any) -> bool:
    """Go to this worker's next item, if any is left."""
    job.item += 1
    if job.item >= job.stop:
        job.item = atomic_add(record_at(job, job.shared).next_item, job.grain)
        job.stop = min(job.items, job.item + job.grain)
    seek(job, job.item)
    return bool(job.item < job.stop)


@subroutine
def transfer_all(job: Any, role: int, only: int) -> None:
    """Load every input, or store every output."""
    words = words_at(address_of(job))
    for array in range(job.arrays):
        start = words[job.table + job.axes + array * (job.axes + 2)] - ADDRESS
        view = record_at(job.any_view, address_of(job) + 8 * start)
        if view.role == role == INPUT:
            load(job, view, 0, 0)
        elif view.role == role:
            store(job, view, only)
