"""Run a job on NumPy arrays, on a pool of threads."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxest.core.cpu.job import Job, machine_code

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # which lets go of the interpreter's lock


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # None of Numba's own threading layers is safe under both threads and fork.
    return ThreadPoolExecutor(os.cpu_count(), "jaxest")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(job: Job, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = [np.empty(*output) for output in job.outputs]
    buffer = np.empty(job.buffer_words, np.int64)
    buffer[: len(job.words)] = job.words
    arrays, kernel = (
        [*map(np.asarray, inputs), *outputs, buffer],
        _Function(machine_code(job.kernel, job.dtype)),
    )
    *addresses, shared = (array.ctypes.data for array in arrays)
    buffer[job.addresses] += addresses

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
