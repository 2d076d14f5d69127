"""Triangles and solutions of a large batch of small problems, by the GPU's kernel."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core import fields
from jaxest.core.batches import batch_shape
from jaxest.core.gpu import kernel
from jaxest.core.portable import drivers as portable
from jaxest.core.route import REDOING
from jaxest.core.types import Prior, Rows, design_batch, member_shapes, needs_ones

FEWEST = 1024  # problems. Fewer leave most of a GPU idle, and do not repay the compilation.
LONGEST = 32 * kernel.RUN  # rows, whose runs merge in sequence
# The most columns that fit the registers: without a prior, with a diagonal one, and with any.
WIDEST = {"f": (12, 11, 8), "d": (7, 4, 3), "F": (8, 7, 5)}
REDONE = 64  # the portable route takes one in so many problems at a time
Members = dict[str, Array]


def suit(rows: Rows, prior: Prior | None = None) -> bool:
    (n, p), ndim = rows.X.shape[-2:], rows.y.ndim - 1
    batch = batch_shape((rows, prior), ndim)
    widest = WIDEST.get(rows.dtype.char, (0, 0, 0))[0 if prior is None else 2 - prior.is_diagonal]
    own = {a.shape[:ndim] for a in jax.tree.leaves(rows._replace(status=None))}
    return (
        p <= widest
        and (1 if prior is None else p) <= n <= LONGEST
        and math.prod(batch) >= max(FEWEST, n)
        and design_batch(rows, prior) == batch
        and batch in own
        and own <= {batch, (1,) * ndim}  # what only some problems share would be copied
    )


def triangle(rows: Rows, wanted: tuple[str, ...]) -> Members:
    def otherwise(rows: Rows, _: None) -> Members:
        return portable.triangle(rows, wanted, REDOING)

    return _run(rows, None, rows.reading.with_ones, wanted, otherwise)


def solve(rows: Rows, prior: Prior | None, wanted: tuple[str, ...]) -> Members:
    def otherwise(rows: Rows, prior: Prior | None) -> Members:
        return portable.solve(rows, prior, wanted, REDOING)

    has_constant = needs_ones(wanted)
    rows = rows if has_constant else rows._replace(constant=None)
    return _run(rows, prior, has_constant, wanted, otherwise)


def _run(
    rows: Rows,
    prior: Prior | None,
    has_constant: bool,
    wanted: tuple[str, ...],
    otherwise: Callable[[Rows, Any], Members],
) -> Members:
    (n, p), ndim, dtype = rows.X.shape[-2:], rows.y.ndim - 1, rows.dtype
    batch, shapes = batch_shape((rows, prior), ndim), member_shapes(wanted, rows, prior)
    count = math.prod(batch)

    def flat(a: Array) -> Array:
        a = a if math.prod(a.shape[:ndim]) == 1 else jnp.broadcast_to(a, batch + a.shape[ndim:])
        return a.reshape(-1, *a.shape[ndim:])

    rows, prior = jax.tree.map(flat, (rows, prior))
    inputs, transposed = {}, set()
    for name, array in fields.inputs(rows, prior).items():
        own = np.finfo(dtype).dtype if name in kernel.REAL else dtype
        array = array.astype(np.int8 if array.dtype.kind in "bi" else own).reshape(len(array), -1)
        if array.dtype.kind == "c":  # Mosaic has no complex type
            array = jnp.stack([array.real, array.imag], -1).reshape(len(array), -1)
        if name in ("y", "weights", "mask") and rows.reading.axis == -ndim - 1 and len(array) > 1:
            transposed.add(name)  # XLA cancels this against the move that put the rows last
        inputs[name] = array.T if name in transposed else array

    task = kernel.Task(
        count,
        n,
        p,
        dtype,
        _height(n, p, dtype),
        rows.reading.omit_nan,
        has_constant,
        wanted,
        frozenset(transposed),
    )
    members = kernel.launch(task, inputs)
    unsure = members.pop("unsure")[:, 0]
    for name, value in members.items():
        if shapes[name].dtype.kind == "c":
            value = lax.complex(value[:, ::2], value[:, 1::2])
        members[name] = value.reshape(count, *shapes[name].shape[ndim:])
    members = _redone(members, unsure, (rows, prior), otherwise)
    return {name: value.reshape(shapes[name].shape) for name, value in members.items()}


def _height(n: int, p: int, dtype: np.dtype) -> int:
    """Equal blocks of rows, as high as the registers allow."""
    most = 8 if (p + 2) * dtype.itemsize <= 48 else 4
    return -(-n // -(-n // most))


def _redone(members: Members, unsure: Array, operands: Any, otherwise: Any) -> Members:
    """The portable route redoes the problems that need an SVD, or scaling into range."""
    count = len(unsure)

    def some(state: tuple[Members, Array]) -> tuple[Members, Array]:
        (index,) = jnp.nonzero(state[1], size=-(-count // REDONE), fill_value=count)
        chosen = jax.tree.map(
            lambda a: a if len(a) == 1 else a.take(index, 0, mode="clip"), operands
        )
        new = otherwise(*chosen), jnp.zeros((), unsure.dtype)
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), state, new)  # type: ignore[no-any-return]

    return lax.while_loop(lambda state: state[1].any(), some, (members, unsure))[0]  # type: ignore[no-any-return]
