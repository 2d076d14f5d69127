"""Run a job on NumPy arrays, on a pool of threads."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxest.core.cpu.job import Job, Kernel, machine_code

_Empty = ctypes.c_char * 0


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # None of Numba's own threading layers is safe under both threads and fork.
    return ThreadPoolExecutor(os.cpu_count(), "jaxest")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@functools.cache
def _kernel(kernel: Kernel, dtype: np.dtype) -> Callable[[int], None]:
    """As a function of the job's address, which lets go of the interpreter's lock."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(machine_code(kernel, dtype))


def _address(array: np.ndarray) -> int:
    if array.flags.carray:  # for which this takes a third of the time
        return ctypes.addressof(_Empty.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def run(job: Job, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = [np.empty(*output) for output in job.outputs]
    buffer = np.empty(job.buffer_words, np.int64)
    buffer[: len(job.words)] = job.words
    arrays, kernel = [*map(np.asarray, inputs), *outputs, buffer], _kernel(job.kernel, job.dtype)
    *addresses, shared = map(_address, arrays)
    buffer[job.addresses] += addresses
    if job.workers == 1:
        kernel(shared)
        return outputs

    def work(kept_alive: list[np.ndarray]) -> None:
        kernel(shared)

    helpers = []
    with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is exiting
        for _ in range(job.workers - 1):
            helpers.append(_pool().submit(work, arrays))
    work(arrays)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return outputs
