"""Run a piece of JAX code in double precision while `jax_enable_x64` is off.

`with jax.enable_x64(True)` alone does not survive `vmap` or `grad` of a `jit`, which trace the code
again outside it. Here the code stays sealed in a primitive, and each transformation of it is traced
with x64 on and sealed in turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxest.core.arrays import namespace
from jaxest.core.primitive import (
    equally_varying,
    library_settings,
    lower_locally,
    typed_like,
    untyped,
    varying_axes,
)


def widen(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: (
            x.astype(jnp.promote_types(x.dtype, jnp.float64), copy=False) if _inexact(x) else x
        ),
        tree,
    )


def in_double(function: Callable[..., Any], *args: Any, like: jnp.dtype, local: bool = True) -> Any:
    """`function` of the widened arguments, with its results rounded to the precision of `like`.

    Inside `shard_map`, a `local` function is one without collectives.
    """

    def narrow(x: Array) -> Array:
        if not _inexact(x):
            return x.astype(jnp.int32) if x.dtype == jnp.int64 else x
        real = jnp.finfo(like).dtype
        return x.astype(
            jnp.promote_types(real, jnp.complex64) if jnp.iscomplexobj(x) else real, copy=False
        )

    def rounded(*args: Any) -> Any:
        return jax.tree.map(narrow, function(*widen(args)))

    leaves = jax.tree.leaves(args)
    if (leaves and namespace(*leaves) is np) or (
        jax.enable_x64.value and not (local and varying_axes(leaves))
    ):
        return rounded(*args)
    return _sealed(rounded, *args, local=local)


def _inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


@dataclass(frozen=True, eq=False)
class _Program:
    call: Callable[..., Sequence[Array]]
    results: Sequence[Any]
    local: bool


def _sealed(function: Callable[..., Any], *args: Any, local: bool) -> Any:
    types = jax.tree.map(lambda x: untyped(jax.typeof(x)) if local else jax.typeof(x), args)
    with jax.enable_x64(True), library_settings():
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    # Values of the caller's transformations that the function closes over become operands.
    captured = [c for c in traced.consts if isinstance(c, jax.core.Tracer)]
    constants = [None if isinstance(c, jax.core.Tracer) else c for c in traced.consts]
    jaxpr = traced.jaxpr

    def call(*operands: Array) -> Sequence[Array]:
        rest = iter(operands)
        return jax.core.eval_jaxpr(
            jaxpr, [next(rest) if c is None else c for c in constants], *rest
        )

    operands, results = [*captured, *jax.tree.leaves(args)], traced.out_avals
    if local:
        operands = equally_varying(operands)
        results = [typed_like(jax.typeof(operands[0]), result) for result in results]
    results = _primitive.bind(*operands, program=_Program(call, results, local))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replaced(values: Sequence[Any], chosen: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    rest = iter(new)
    return [
        next(rest) if is_chosen else value for value, is_chosen in zip(values, chosen, strict=True)
    ]


def _pick(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [value for value, is_chosen in zip(values, chosen, strict=True) if is_chosen]


def _run(*operands: Array, program: _Program) -> Any:
    with jax.disable_jit(False):
        return jax.jit(lambda *operands: _primitive.bind(*operands, program=program))(*operands)


def _lower(context: Any, *values: Any, program: _Program) -> Any:
    with jax.enable_x64(True):
        if program.local:
            return lower_locally(program.call, context, *values)
        return mlir.lower_fun(program.call, multiple_results=True)(context, *values)


def _batch(operands: Any, axes: Any, *, program: _Program) -> tuple[Any, Any]:
    return _sealed(jax.vmap(program.call, tuple(axes)), *operands, local=program.local), [0] * len(
        program.results
    )


def _jvp(operands: Any, tangents: Any, *, program: _Program) -> tuple[Any, Any]:
    moving, inexact = (
        [type(t) is not ad.Zero for t in tangents],
        list(map(_inexact, program.results)),
    )

    def both(operands: Any, tangents: Any) -> Any:
        def call(*moved: Array) -> Any:
            results = program.call(*_replaced(operands, moving, moved))
            return _pick(results, inexact), results

        return jax.jvp(call, _pick(operands, moving), tangents, has_aux=True)

    # The values too come from the differentiated code: a rule may pick another of equal triangles.
    results = _sealed(lambda x: both(x, _pick(x, moving))[2], list(operands), local=program.local)
    d_results = _sealed(
        lambda *args: both(*args)[1], list(operands), _pick(tangents, moving), local=program.local
    )
    zeros = [ad.Zero(result.to_tangent_aval()) for result in program.results]
    return results, _replaced(zeros, inexact, d_results)


def _transpose(cotangents: Any, *operands: Any, program: _Program) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands]
    present = [type(c) is not ad.Zero for c in cotangents]
    avals = [untyped(x.aval) if program.local else x.aval for x in _pick(operands, linear)]

    def transposed(known: Any, cotangents: Any) -> Any:
        def call(*values: Array) -> Any:
            return _pick(program.call(*_replaced(known, linear, values)), present)

        return jax.vjp(call, *map(ad.zeros_like_aval, avals))[1](cotangents)

    known = _replaced(operands, linear, [None] * len(avals))
    return _replaced(
        [None] * len(operands),
        linear,
        _sealed(transposed, known, _pick(cotangents, present), local=program.local),
    )


_primitive = Primitive("jaxest_x64")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, program: program.results)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
