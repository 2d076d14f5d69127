"""Run a batched JAX function on the caller's arrays, and return the same kind of array."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxest.core.primitive import library_settings
from jaxest.core.route import cores
from jaxest.host import devices
from jaxest.host.arrays import for_device, is_dask, native
from jaxest.host.chunks import in_chunks
from jaxest.host.precision import has_precise, in_full_precision
from jaxest.host.stored import with_leading_axes

MOST_THREADS = 8  # more would wait for the interpreter's lock


@dataclass(frozen=True)
class Job:
    """A function of a flat list of arrays, hashable so that its compiled code is kept."""

    function: Callable[..., Any]
    tree: Any
    static: tuple[Any, ...]

    def __call__(self, leaves: Any, *mesh_axes: Any) -> Any:
        def call(*operands: Any) -> Any:
            return self.function(*operands, *self.static, *mesh_axes)

        operands = self.tree.unflatten(leaves)
        with library_settings():
            if has_precise(operands):
                return in_full_precision(call, operands, local=not any(mesh_axes))
            return call(*operands)


def run(
    function: Callable[..., Any],
    operands: Any,
    ndims: Any,
    *static: Any,
    work: int = 0,
    traced: bool = False,
    threaded: bool = False,
) -> Any:
    """Call `function(*operands, *static)`, which treats each problem on its own.

    `ndims` is a prefix tree of the operands, with the number of batch axes of each part; the
    function sees them aligned. `work` is the elements that a problem needs beyond its own arrays.
    NumPy arrays reach the function as they are, unless it can only be `traced` by JAX.
    A `threaded` one spends its time in NumPy, so its chunks run side by side.
    """
    job, leaves, counts = _flatten(function, operands, ndims, static)
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return _compiled(job, counts, devices.layout(leaves, counts), None, *leaves)
    leaves, ndim = _aligned(leaves, counts), max(counts)
    traced = traced or has_precise(operands)
    if any(map(is_dask, leaves)):
        return _lazily(job, leaves, ndim, work, traced)
    return _on_host(job, leaves, ndim, work, traced, min(cores(), MOST_THREADS) if threaded else 1)


def run_whole(
    function: Callable[..., Any], operands: Any, ndims: Any, *static: Any, axis_name: Any
) -> Any:
    """`run` for a function that pools the batch, and returns what is pooled, then what is not.

    Its last argument is the mesh axes to sum over.
    """
    job, leaves, counts = _flatten(function, operands, ndims, static)
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return _compiled(job, counts, devices.layout(leaves, counts), axis_name or (), *leaves)
    if any(map(is_dask, leaves)):
        import dask

        leaves = dask.compute(*leaves)
    leaves = _aligned([native(np.asarray(leaf)) for leaf in leaves], counts)
    with np.errstate(all="ignore"):  # a status reports what matters
        return jax.tree.map(np.array, job.function(*job.tree.unflatten(leaves), *static, ()))


def _flatten(
    function: Any, operands: Any, ndims: Any, static: Any
) -> tuple[Job, Any, tuple[int, ...]]:
    leaves, tree = jax.tree.flatten(operands)
    structure: Any
    counts, structure = jax.tree.flatten(ndims)
    if structure != tree:
        counts = jax.tree.leaves(jax.tree.broadcast(ndims, operands))
    return Job(function, tree, static), leaves, tuple(counts)


def _aligned(leaves: list[Any], counts: tuple[int, ...]) -> list[Any]:
    ndim = max(counts)
    return [
        with_leading_axes(leaf, ndim - count) for leaf, count in zip(leaves, counts, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    job: Job, counts: tuple[int, ...], layout: devices.Layout | None, pool: Any, *leaves: Any
) -> Any:
    aligned = _aligned(list(leaves), counts)
    if layout is not None:
        return devices.on_shards(job, aligned, layout, pooled=pool is not None)
    return job(aligned) if pool is None else job(aligned, pool)


def _on_host(
    job: Job, leaves: list[Any], ndim: int, work: int, traced: bool, threads: int = 1
) -> Any:
    def directly(leaves: list[np.ndarray], ndim: int) -> Any:
        with np.errstate(all="ignore"):  # a status reports what matters
            return job.function(*job.tree.unflatten(map(native, leaves)), *job.static)

    def compiled(leaves: list[np.ndarray], ndim: int) -> Any:
        return _compiled(job, (ndim,) * len(leaves), None, None, *map(for_device, leaves))

    if not traced:
        return in_chunks(directly, leaves, ndim, work, threads=threads)
    # The evaluation context computes NumPy results even inside a caller's jit.
    with jax.enable_x64(True), jax.core.eval_context():
        return in_chunks(compiled, leaves, ndim, work, equal=True)


def _lazily(job: Job, leaves: list[Any], ndim: int, work: int, traced: bool) -> Any:
    """One Dask task per block of problems."""
    import dask.array

    def one_problem(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (1,) * ndim + leaf.shape[ndim:], native(np.empty(0, leaf.dtype)).dtype
        )

    with jax.enable_x64(True):
        shapes = jax.eval_shape(job, list(map(one_problem, leaves)))

    def from_numpy(path: Any, shape: Any) -> Any:
        """It has none of the `zeros` that carry derivatives."""
        return None if path[-1:] == (jax.tree_util.GetAttrKey("zeros"),) else shape

    results, tree = jax.tree.flatten(
        shapes if traced else jax.tree.map_with_path(from_numpy, shapes)
    )

    def signature(arrays: list[Any]) -> str:
        return ",".join(f"({','.join(f'axis{size}' for size in x.shape[ndim:])})" for x in arrays)

    def whole_problems(leaf: Any) -> Any:
        leaf = leaf if is_dask(leaf) else dask.array.from_array(np.asarray(leaf), chunks=-1)
        split = any(len(sizes) > 1 for sizes in leaf.chunks[ndim:])
        return leaf.rechunk(("auto",) * ndim + (-1,) * (leaf.ndim - ndim)) if split else leaf

    lazy = dask.array.apply_gufunc(
        functools.partial(_block, job, ndim, work, traced, len(results)),
        f"{signature(leaves)}->{signature(results)}",
        *map(whole_problems, leaves),
        meta=tuple(np.empty(0, x.dtype) for x in results)
        if len(results) > 1
        else np.empty(0, results[0].dtype),
        output_sizes={f"axis{size}": size for x in results for size in x.shape[ndim:]},
        allow_rechunk=True,
    )
    return jax.tree.unflatten(tree, lazy if len(results) > 1 else [lazy])


def _block(job: Job, ndim: int, work: int, traced: bool, count: int, *leaves: np.ndarray) -> Any:
    if any(map(np.ma.is_masked, leaves)):
        raise TypeError(
            "A Dask array has masked blocks that its meta does not declare, so their masks would "
            "be lost. Pass dask.array.ma.masked_array(array)."
        )
    batch = np.broadcast_shapes(*(leaf.shape[:ndim] for leaf in leaves))
    results = [
        np.broadcast_to(x, batch + x.shape[ndim:])
        for x in jax.tree.leaves(_on_host(job, list(leaves), ndim, work, traced))
    ]
    assert len(results) == count, "the block and its graph disagree on the members"
    return tuple(results) if len(results) > 1 else results[0]
