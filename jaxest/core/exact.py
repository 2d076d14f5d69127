"""Carry a double-precision design past JAX, which rounds every float64 array when x64 is off."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.types import Rows
from jaxest.status import Status, flag


def to_words(X: np.ndarray, is_complex: bool) -> np.ndarray:
    X = np.ascontiguousarray(X, np.complex128 if is_complex else np.float64)
    return X[..., None].view(np.uint32)


def from_words(words: Array) -> Array:
    """Only for use inside a primitive, where x64 is on."""
    parts = lax.bitcast_convert_type(words.reshape(*words.shape[:-1], -1, 2), jnp.float64)
    return parts[..., 0] if parts.shape[-1] == 1 else lax.complex(parts[..., 0], parts[..., 1])


def words_of(X: Array) -> Array:
    """The inverse of `from_words`."""
    parts = jnp.stack([X.real, X.imag], axis=-1) if jnp.iscomplexobj(X) else X[..., None]
    return lax.bitcast_convert_type(parts, jnp.uint32).reshape(*X.shape, -1)


def restore(rows: Rows) -> Rows:
    return rows if rows.exact is None else rows._replace(X=from_words(rows.exact), exact=None)


def rounded(members: dict[str, Array], shapes: dict[str, Any]) -> dict[str, Array]:
    """A solution in the precision of y. An estimate that overflows there has failed."""
    members = {name: value.astype(shapes[name].dtype) for name, value in members.items()}
    if "status" in members:
        overflow = flag(jnp.isinf(members["coef"]).any(-1), Status.NONFINITE)
        members["status"] = jnp.maximum(members["status"], overflow)
    return members
