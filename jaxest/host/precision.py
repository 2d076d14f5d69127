"""Carry double precision past JAX, which rounds every float64 array while x64 is off.

A NumPy design beside JAX arrays crosses as a `Precise`. `in_full_precision` is the one place that
opens it: the code inside sees plain arrays, and what it returns is rounded, or wrapped in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import finite, with_value
from jaxest.core.x64 import in_double
from jaxest.host.arrays import is_jax


class Precise(NamedTuple):
    """An array in single precision, which carries any derivative, and the words of its doubles."""

    value: Any
    words: Any  # uint32, with a further axis

    @classmethod
    def of(cls, array: Any) -> "Precise":
        """From a NumPy array or, where x64 is on, a JAX one."""
        if isinstance(array, jax.Array):
            own = lax.stop_gradient(array)
            parts = jnp.stack([own.real, own.imag][: 1 + jnp.iscomplexobj(own)], axis=-1)
            words = lax.bitcast_convert_type(parts, jnp.uint32)
            return cls(array, words.reshape(*array.shape, 2 * parts.shape[-1]))
        double, single = ("c16", "c8") if array.dtype.kind == "c" else ("f8", "f4")
        array = np.ascontiguousarray(array, double)
        with np.errstate(over="ignore"):
            return cls(array.astype(single), array[..., None].view(np.uint32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype  # type: ignore[no-any-return]

    def restored(self) -> Array:
        pairs = self.words.reshape(*self.shape, self.words.shape[-1] // 2, 2)
        parts = jnp.unstack(lax.bitcast_convert_type(pairs, jnp.float64), axis=-1)
        return with_value(parts[0] if len(parts) == 1 else lax.complex(*parts), finite(self.value))


def _is_precise(node: Any) -> bool:
    return isinstance(node, Precise)


def has_precise(tree: Any) -> bool:
    return any(map(_is_precise, jax.tree.leaves(tree, _is_precise)))


def rounded(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.value if _is_precise(x) else x, tree, is_leaf=_is_precise)


def on_host(tree: Any) -> Any:
    """With NumPy arrays, in which a `Precise` has its doubles."""

    def array(leaf: Any) -> np.ndarray:
        if not _is_precise(leaf):
            return np.asarray(leaf)
        return np.ascontiguousarray(leaf.words).view("c16" if leaf.dtype.kind == "c" else "f8")[
            ..., 0
        ]

    return jax.tree.map(array, tree, is_leaf=_is_precise)


def keeping_digits(result: Any) -> Any:
    """A named tuple can name, as `precise_members`, those whose doubles are worth wrapping."""

    def wrap(leaf: Any) -> Any:
        return leaf if _is_precise(leaf) or leaf.dtype.char not in "dD" else Precise.of(leaf)

    names: tuple[str, ...] = getattr(result, "precise_members", tuple)()
    kept = {k: jax.tree.map(wrap, getattr(result, k), is_leaf=_is_precise) for k in names}
    return result._replace(**kept) if kept else result


def ready_for(others: Any, result: Any) -> Any:
    """An earlier result, wrapped if the other operands would take it through JAX and round it."""
    return (
        keeping_digits(result)
        if is_jax(others) and not jax.enable_x64.value and not is_jax(result)
        else result
    )


def in_full_precision(function: Callable[..., Any], operands: Any, local: bool) -> Any:
    def call() -> Any:
        plain = jax.tree.map(
            lambda x: x.restored() if _is_precise(x) else x, operands, is_leaf=_is_precise
        )
        return keeping_digits(function(*plain))

    return in_double(call, like=np.dtype(np.float32), local=local)
