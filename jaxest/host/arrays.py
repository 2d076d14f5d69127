"""Kinds of arrays, and the precision of a call."""

from typing import Any

import jax
import numpy as np

ALIGNMENT = 64  # bytes: JAX on the CPU reads such memory in place
LARGE = 1 << 18  # bytes
FRESH = 1 << 25  # bytes: glibc maps new pages for every allocation this large


def _native_dtype(dtype: np.dtype) -> np.dtype:
    extended = {"g": np.dtype(np.float64), "G": np.dtype(np.complex128)}
    return extended.get(dtype.char, dtype.newbyteorder("="))


def native(array: np.ndarray) -> np.ndarray:
    """In the machine's byte order, and no wider than double precision."""
    dtype = array.dtype
    return (
        array if dtype.isnative and dtype.char not in "gG" else array.astype(_native_dtype(dtype))
    )


def for_device(array: Any) -> np.ndarray:
    """The array in a dtype that JAX takes, as a fresh view: JAX remembers arrays that it rounded.

    On the CPU, a large array that JAX would copy is copied here. NumPy asks for huge pages, which
    makes that up to five times as fast.
    """
    array = np.asarray(array)
    dtype = _native_dtype(array.dtype)
    transposed = array.ndim > 0 and array.strides[-1] != array.itemsize  # JAX transposes faster
    if (
        array.nbytes < (FRESH if transposed else LARGE)
        or jax.default_backend() != "cpu"
        or (array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0)
    ):
        return array.astype(dtype, copy=False).view()
    memory = np.empty(array.size * dtype.itemsize + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__") and hasattr(value, "chunks")


def is_jax(tree: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def result_dtype(arrays: list[Any]) -> np.dtype:
    """The dtype that a call computes in. Scalars can make it complex, but never wider."""
    on_jax = any(isinstance(array, jax.Array) for array in arrays)
    sizes, is_complex = [], False
    for array in arrays:
        kind, size = array.dtype.kind, array.dtype.itemsize
        is_complex |= kind == "c"
        if array.ndim > 0 and kind not in "biu":
            sizes.append(size // 2 if kind == "c" else size)
    # Integers widen floats as in NumPy, so that timestamps are not rounded.
    double = not sizes or max(sizes) > 4
    double |= any(
        a.ndim > 0 and a.dtype.kind in "iu" and a.dtype.itemsize > 2 and not on_jax for a in arrays
    )
    double &= not on_jax or jax.enable_x64.value
    return np.dtype(("c16" if double else "c8") if is_complex else ("f8" if double else "f4"))
