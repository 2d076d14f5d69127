"""Run a job on the caller's kind of arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.core.arrays import namespace
from jaxest.core.cpu import ffi, threads
from jaxest.core.cpu.job import Job


def launch(job: Job, inputs: Sequence[Any]) -> list[Any]:
    return threads.run(job, inputs) if namespace(*inputs) is np else ffi.run(job, inputs)
