"""The processor that Numba compiles for, and the vectors and blocks that suit it."""

import platform

import numpy as np
from llvmlite import binding
from numba import config

# Numba's own settings come first: NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX.
NAME = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = config.CPU_FEATURES
if FEATURES is None:
    host = binding.get_host_cpu_features().flatten().split(",")
    FEATURES = ",".join(name for name in host if config.ENABLE_AVX or "avx" not in name)

_has = set(FEATURES.split(","))
VECTOR_BYTES = 64 if "+avx512f" in _has else 32 if "+avx2" in _has else 16
REGISTERS = 32 if VECTOR_BYTES == 64 or platform.machine() in ("aarch64", "arm64") else 16


def lane_count(dtype: np.dtype) -> int:
    """How many problems run side by side."""
    return VECTOR_BYTES * 8 // np.finfo(dtype).bits


def block_rows(dtype: np.dtype) -> int:
    """So many that a column of the block fills half the registers, and can stay there."""
    return REGISTERS // (4 if dtype.kind == "c" else 2)
