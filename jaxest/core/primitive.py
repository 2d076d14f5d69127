"""Turn a batched function into a JAX primitive.

A primitive is the one place where a function can use double precision whatever `jax_enable_x64`
says, pick its code by device, and keep real branches under `vmap`, under every transformation.
On NumPy arrays, the function runs at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import ManualAxisType, PartitionSpec

from jaxest.core import route
from jaxest.core.arrays import namespace


@contextlib.contextmanager
def library_settings() -> Iterator[None]:
    """Shield the library's arithmetic from a caller's strict promotion, and from TF32."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def varying_axes(values: Iterable[Any]) -> frozenset[Any]:
    """Inside `shard_map`, the mesh axes along which any of the values differs between devices."""
    return frozenset().union(*(jax.typeof(value).manual_axis_type.varying for value in values))


def equally_varying(values: Sequence[Any]) -> list[Any]:
    """The values, typed alike, as `shard_map` wants the operands of a primitive."""
    axes = varying_axes(values)
    return [
        lax.pcast(x, tuple(axes - varying_axes([x])), to="varying") if axes else x for x in values
    ]


def typed_like(operand: Any, shape: Any) -> Any:
    """The type of a result of that shape and dtype, on the same devices as an operand."""
    sharding = operand.sharding.update(spec=PartitionSpec())
    return jax.core.ShapedArray(
        shape.shape, shape.dtype, sharding=sharding, manual_axis_type=operand.manual_axis_type
    )


def untyped(aval: Any) -> Any:
    """As one device sees it, so that loops may start from constants."""
    return aval.update(manual_axis_type=ManualAxisType())


def lower_locally(function: Callable[..., Any], context: Any, *values: Any) -> Any:
    local = context.replace(
        avals_in=list(map(untyped, context.avals_in)),
        avals_out=list(map(untyped, context.avals_out)),
    )
    return mlir.lower_fun(function, multiple_results=True)(local, *values)


class BatchedPrimitive:
    """Called as `f(operands, ndim)`, on a pytree of arrays with `ndim` broadcasting batch axes.

    `implementation(operands, ndim, route)` computes the result, whose shapes and dtypes
    `shapes(operands, ndim)` states. `tangents(operands, d_operands, result)` is the derivative,
    with None for a zero tangent on both sides. Without it, the result counts as a constant.

    The result of a `selective` one is a dict. Its implementation also takes the keys that are
    `wanted`, and returns only those: XLA cannot look into a kernel to drop the others.
    """

    def __init__(
        self,
        name: str,
        implementation: Callable[..., Any],
        shapes: Callable[[Any, int], Any],
        tangents: Callable[[Any, Any, Any], Any] | None = None,
        selective: bool = False,
    ) -> None:
        self.implementation, self.shapes, self.tangents = implementation, shapes, tangents
        self.selective = selective
        self.primitive = primitive = Primitive(name)
        self._compiled = jax.jit(primitive.bind, static_argnames=("tree", "ndim", "unread"))
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._abstract)
        for platform in None, "cpu", "cuda":
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        if selective:
            partial_eval.dce_rules[primitive] = self._mark_unread

    def __call__(self, operands: Any, ndim: int, *wanted: tuple[str, ...]) -> Any:
        """`wanted` is for NumPy arrays. Under JAX, what is wanted is what the program reads."""
        leaves, tree = jax.tree.flatten(operands)
        if namespace(*leaves) is not jnp:
            return self.implementation(operands, ndim, route.HOST, *wanted)
        return self._bind(leaves, tree, ndim)

    def _bind(self, leaves: Any, tree: Any, ndim: int) -> Any:
        results = self.primitive.bind(*equally_varying(leaves), tree=tree, ndim=ndim, unread=())
        shapes = self.shapes(tree.unflatten(leaves), ndim)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _flat_shapes(self, leaves: Any, tree: Any, ndim: int) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(self.shapes(tree.unflatten(leaves), ndim))

    def _run(self, *leaves: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._compiled(*leaves, **params)

    def _abstract(self, *avals: Any, tree: Any, ndim: int, unread: Any) -> list[Any]:
        return [typed_like(avals[0], s) for s in self._flat_shapes(avals, tree, ndim)]

    def _mark_unread(self, read: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]  # what comes before it depends on the version of JAX
        unread = tuple(i for i, is_read in enumerate(read) if not is_read)
        marked = equation.replace(params=equation.params | {"unread": unread})
        return [any(read)] * len(equation.invars), marked if any(read) else None

    def _lower(
        self, platform: str | None, context: Any, *values: Any, tree: Any, ndim: int, unread: Any
    ) -> Any:
        backend, parameters = (
            context.module_context.backend,
            context.module_context.lowering_parameters,
        )
        chosen = route.choose(platform, backend.devices() if backend else (), parameters.for_export)
        double = chosen != route.PORTABLE or any(
            aval.dtype.char in "dD" for aval in context.avals_in
        )

        def flat(*leaves: Array) -> list[Array]:
            operands = tree.unflatten(leaves)
            shapes = self.shapes(operands, ndim)
            zeros = functools.partial(jax.tree.map, lambda s: jnp.zeros(s.shape, s.dtype))
            if any(0 in leaf.shape[:ndim] for leaf in leaves):
                return jax.tree.leaves(zeros(shapes))
            if not self.selective:
                return jax.tree.leaves(self.implementation(operands, ndim, chosen))
            wanted = tuple(name for i, name in enumerate(sorted(shapes)) if i not in unread)
            results = self.implementation(operands, ndim, chosen, wanted)
            return jax.tree.leaves(zeros(shapes) | {name: results[name] for name in wanted})

        with jax.enable_x64(double), jax.disable_jit(False), library_settings():
            return lower_locally(flat, context, *values)

    def _batch(
        self, leaves: Any, axes: Any, *, tree: Any, ndim: int, unread: Any
    ) -> tuple[Any, Any]:
        pairs = list(zip(leaves, axes, strict=True))
        moved = [
            leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs
        ]
        results = self.primitive.bind(*moved, tree=tree, ndim=ndim + 1, unread=unread)

        def shapes(mapped: tuple[int, ...], shared: tuple[int, ...]) -> list[Any]:
            operands = [
                jax.ShapeDtypeStruct((shared if axis is None else mapped) + x.shape[1:], x.dtype)
                for x, axis in zip(moved, axes, strict=True)
            ]
            return self._flat_shapes(operands, tree, ndim + len(mapped))

        # An axis of length 2 shows which results are shared along it, as one of length 1 would not.
        out_axes = [0 if s.shape[0] == 2 else None for s in shapes((2,), (1,))]
        # A larger batch may share results that each slice of it held per problem.
        return [
            jnp.broadcast_to(x[0], s.shape)
            if axis is None
            else jnp.broadcast_to(x, x.shape[:1] + s.shape)
            for x, s, axis in zip(results, shapes((), ()), out_axes, strict=True)
        ], out_axes

    def _jvp(
        self, leaves: Any, d_leaves: Any, *, tree: Any, ndim: int, unread: Any
    ) -> tuple[Any, Any]:
        operands = tree.unflatten(leaves)
        result = self._bind(leaves, tree, ndim)
        results = jax.tree.leaves(result)
        structure: Any = jax.tree.structure(result)
        d_results = [None] * len(results)
        if self.tangents is not None:
            d_operands = tree.unflatten([None if type(d) is ad.Zero else d for d in d_leaves])
            with library_settings():
                d_results = structure.flatten_up_to(self.tangents(operands, d_operands, result))
        return results, [
            ad.Zero(jax.typeof(r).to_tangent_aval()) if d is None else jnp.broadcast_to(d, r.shape)
            for r, d in zip(results, d_results, strict=True)
        ]
