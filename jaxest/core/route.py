"""Which code runs a primitive: the CPU's kernels, the GPU's, or the portable route in plain JAX."""

import importlib
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array


class Route(NamedTuple):
    on_cpu: bool
    chunk_bytes: int  # of temporaries, for the problems that plain JAX works on together
    double_sums: bool = False  # the portable route sums single precision in double
    has_mosaic: bool = False
    only_reflections: bool = False  # the portable route tries no Gram matrix first

    def kernels(self, module: str, xp: Any) -> Any:
        """That module of `core.cpu` or `core.gpu`, if any. They load Numba and Pallas, slowly."""
        if self.has_mosaic and module == "drivers":
            return importlib.import_module("jaxest.core.gpu.drivers")
        if not self.on_cpu:
            return None
        if xp is not np and not importlib.import_module("jaxest.core.cpu.ffi").is_available():
            return None
        return importlib.import_module(f"jaxest.core.cpu.{module}")

    def widen(self, data: Array) -> Array:
        """To double precision, where the device is known to have it."""
        has_double = self.on_cpu or self.double_sums
        return data.astype(np.promote_types(data.dtype, np.float64)) if has_double else data


_thread = threading.local()


def keep_to_one_core() -> None:
    _thread.has_one_core = True


def cores() -> int:
    """Those that this process may use, or 1 in a thread that works beside others."""
    if getattr(_thread, "has_one_core", False):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


CPU = Route(on_cpu=True, chunk_bytes=min(16, cores()) * (2 << 20))  # they stay in the cache
HOST = CPU  # for NumPy arrays
PORTABLE = Route(on_cpu=False, chunk_bytes=2 << 30)
CUDA = PORTABLE._replace(double_sums=True)  # every NVIDIA card has double precision
MOSAIC = CUDA._replace(has_mosaic=True)
REDOING = CUDA._replace(only_reflections=True)  # rarely run, so it should compile quickly
MOSAIC_CARDS = ("9.0", "10.0")  # compute capabilities. For others, its compiler can abort.


def choose(platform: str | None, devices: Sequence[Any], for_export: bool) -> Route:
    """An exported program must run where the kernels are not."""
    forced = os.environ.get("JAXEST_ROUTE", "")
    if forced not in ("", "portable"):
        raise ValueError(f"JAXEST_ROUTE must be 'portable' or unset, not {forced!r}.")
    if platform == "cuda":
        cards = {getattr(device, "compute_capability", None) for device in devices}
        supported = len(cards) == 1 and cards.pop() in MOSAIC_CARDS
        return MOSAIC if supported and not for_export and not forced else CUDA
    return CPU if platform == "cpu" and not for_export and not forced else PORTABLE
