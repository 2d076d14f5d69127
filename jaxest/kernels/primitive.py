"""Turn a batched function into a JAX primitive.

A primitive is the one place where a function can use double precision whatever `jax_enable_x64`
says, pick its code by device, and keep real branches under `vmap`, under every transformation.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxest.kernels import route


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Shield the library's own arithmetic from a caller's strict promotion rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def batched_primitive(
    name: str,
    implementation: Callable[[Any, int, route.Route], Any],
    result_shapes: Callable[[Any, int], Any],
    tangents: Callable[[Any, Any, Any], Any] | None = None,
) -> Callable[[Any, int], Any]:
    """Return `f(operands, ndim)`, for a pytree of arrays with `ndim` broadcasting batch axes.

    `tangents(operands, d_operands, result)` is the derivative rule, with None for a zero tangent
    on both sides. Without it the result counts as a constant.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def call(operands: Any, ndim: int) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        results = primitive.bind(*leaves, tree=tree, ndim=ndim)
        return jax.tree.structure(result_shapes(operands, ndim)).unflatten(results)

    def shapes(leaves: Any, tree: Any, ndim: int) -> list[jax.ShapeDtypeStruct]:
        return jax.tree.leaves(result_shapes(tree.unflatten(leaves), ndim))

    @primitive.def_impl
    def run(*leaves: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*leaves, **params)

    @functools.partial(jax.jit, static_argnames=("tree", "ndim"))
    def compiled(*leaves: jax.Array, tree: Any, ndim: int) -> Any:
        return primitive.bind(*leaves, tree=tree, ndim=ndim)

    @primitive.def_abstract_eval
    def abstract(*avals: Any, tree: Any, ndim: int) -> list[Any]:
        return [jax.core.ShapedArray(s.shape, s.dtype) for s in shapes(avals, tree, ndim)]

    def lower(on_cpu: bool, context: Any, *values: Any, tree: Any, ndim: int) -> Any:
        def flat(*leaves: jax.Array) -> list[jax.Array]:
            expected = shapes(leaves, tree, ndim)
            if any(0 in leaf.shape[:ndim] for leaf in leaves):
                return [jnp.zeros(s.shape, s.dtype) for s in expected]
            chosen = route.CPU if on_cpu else route.ACCELERATOR
            return jax.tree.leaves(implementation(tree.unflatten(leaves), ndim, chosen))

        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            jax.disable_jit(False),
            standard_promotion(),
        ):
            return mlir.lower_fun(flat, multiple_results=True)(context, *values)

    def batch(leaves: Any, axes: Any, *, tree: Any, ndim: int) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(leaves, axes, strict=True))
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        moved = [
            leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs
        ]
        results = primitive.bind(*moved, tree=tree, ndim=ndim + 1)
        slices = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in moved]
        # A larger batch may share results that each slice of it held per problem.
        results = [
            jnp.broadcast_to(result, result.shape[:1] + s.shape)
            for result, s in zip(results, shapes(slices, tree, ndim), strict=True)
        ]
        return (
            [result if len(result) == size else result[0] for result in results],
            [0 if len(result) == size else None for result in results],
        )

    def jvp(leaves: Any, d_leaves: Any, *, tree: Any, ndim: int) -> tuple[list[Any], list[Any]]:
        operands = tree.unflatten(leaves)
        result = call(operands, ndim)
        results, structure = jax.tree.flatten(result)
        d_results = [None] * len(results)
        if tangents is not None:
            d_operands = tree.unflatten([None if type(d) is ad.Zero else d for d in d_leaves])
            with standard_promotion():
                d_results = structure.flatten_up_to(tangents(operands, d_operands, result))
        return results, [
            ad.Zero(jax.typeof(r).to_tangent_aval()) if d is None else jnp.broadcast_to(d, r.shape)
            for r, d in zip(results, d_results, strict=True)
        ]

    mlir.register_lowering(primitive, functools.partial(lower, False))
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cpu")
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    return call
