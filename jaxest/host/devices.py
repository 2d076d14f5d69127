"""Keep a sharded batch sharded: each device solves its own problems, and no data moves."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


class Layout(NamedTuple):
    mesh: Any
    axes: tuple[tuple[str, ...], ...]  # the mesh axes that each batch axis is split over


def layout(leaves: list[Any], counts: tuple[int, ...]) -> Layout | None:
    """How the largest sharded array splits the batch, if any does."""
    found = []
    for leaf, count in zip(leaves, counts, strict=True):
        sharding = (
            jax.typeof(leaf).sharding
            if isinstance(leaf, jax.core.Tracer)
            else getattr(leaf, "sharding", None)
        )
        if isinstance(sharding, NamedSharding) and any(sharding.spec):
            spec = (*sharding.spec, *[None] * count)[:count]
            axes = ((name,) if isinstance(name, str) else tuple(name or ()) for name in spec)
            found.append(
                (leaf.size, Layout(sharding.mesh, ((),) * (max(counts) - count) + tuple(axes)))
            )
    return max(found, key=lambda pair: pair[0])[1] if found else None


def on_shards(job: Callable[..., Any], leaves: list[Any], layout: Layout, pooled: bool) -> Any:
    mesh, ndim = layout.mesh, len(layout.axes)
    parts = [math.prod(mesh.shape[name] for name in names) for names in layout.axes]

    def spec(is_split: Any) -> PartitionSpec:
        return PartitionSpec(
            *(
                names if names and split else None
                for names, split in zip(layout.axes, is_split, strict=True)
            )
        )

    def shard(leaf: Any) -> jax.ShapeDtypeStruct:
        batch = (
            max(1, size // count) if size else 0
            for size, count in zip(leaf.shape, parts, strict=False)
        )
        return jax.ShapeDtypeStruct((*batch, *leaf.shape[ndim:]), leaf.dtype)

    specs = [spec(size != 1 for size in leaf.shape[:ndim]) for leaf in leaves]
    if AxisType.Explicit in mesh.axis_types:
        leaves = jax.reshard(leaves, [NamedSharding(mesh, s) for s in specs])
    if pooled:
        names = sum(layout.axes, ())
        function, results = (
            lambda leaves: job(leaves, names),
            (PartitionSpec(), spec([True] * ndim)),
        )
    else:
        shards = list(map(shard, leaves))
        local = [max(x.shape[axis] for x in shards) for axis in range(ndim)]
        function = job
        results = jax.tree.map(
            lambda x: spec(a == b for a, b in zip(x.shape, local, strict=False)),
            jax.eval_shape(job, shards),
        )
    return jax.shard_map(
        function, mesh=mesh, in_specs=(specs,), out_specs=results, check_vma=False
    )(leaves)
