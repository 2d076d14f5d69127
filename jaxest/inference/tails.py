"""Tail probabilities of the root of an F statistic, which covers t and the normal too.

`dof` is the denominator's degrees of freedom, or None for a known scale. NumPy arrays go to SciPy,
which is several times as fast as JAX here.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxest.core.primitive import library_settings
from jaxest.core.route import cores
from jaxest.core.x64 import in_double
from jaxest.host.arrays import is_jax

WORTH_THREADS = 10_000  # values


def pvalue(root: Any, count: Any, dof: Any) -> Any:
    """P(F > root²) with `count` degrees of freedom in the numerator."""
    if is_jax(root):
        return _jax_pvalue(root, count, dof)
    import scipy.special

    wide = root.astype(float)
    if isinstance(count, int) and count == 1:
        tail = 2 * (
            scipy.special.ndtr(-wide)
            if dof is None
            else _in_threads(scipy.special.stdtr, dof, -wide)
        )
    elif dof is None:
        tail = scipy.special.chdtrc(count, count * wide**2)
    else:
        tail = _in_threads(scipy.special.fdtrc, count, dof, wide**2)
    return tail.astype(root.dtype)


def _in_threads(function: Any, *arguments: Any) -> Any:
    """A tail takes longer than a small fit, and SciPy computes it on one core."""
    if not isinstance(last := arguments[-1], np.ndarray) or last.size < WORTH_THREADS:
        return function(*arguments)
    arrays = np.broadcast_arrays(*arguments)
    with ThreadPoolExecutor(cores()) as pool:
        parts = pool.map(function, *(np.array_split(a.ravel(), cores()) for a in arrays))
        return np.concatenate(list(parts)).reshape(arrays[0].shape)


def critical_value(level: float, dof: Any, like: Any) -> Any:
    """The t that |T| stays below with probability `level`."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}.")
    level = float(level)
    import scipy.special

    normal = float(-scipy.special.ndtri((1 - level) / 2))
    if dof is None:
        return np.asarray(normal)
    if is_jax(dof):
        return _jax_critical_value(normal, float(np.log1p(-level)), dof, like.dtype)
    if isinstance(dof, np.ndarray):  # few values are distinct, and each is slow
        distinct, index = np.unique(dof, return_inverse=True)
        return -scipy.special.stdtrit(distinct, (1 - level) / 2)[index]
    return -scipy.special.stdtrit(dof, (1 - level) / 2)


@jax.custom_jvp
def _tail(root: Array, count: Array, dof: Array | None) -> Array:
    squares = count * root**2
    if dof is None:
        return special.gammaincc(count / 2, squares / 2)
    # dof / (dof + squares) rounds to 1 when the statistic is tiny.
    flip = squares < 1e-4 * jnp.minimum(dof, count)
    a, b = jnp.where(flip, count, dof) / 2, jnp.where(flip, dof, count) / 2
    value = special.betainc(a, b, jnp.where(flip, squares, dof) / (dof + squares))
    return jnp.where(flip, 1 - value, value)


@_tail.defjvp
def _tail_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    root, count, dof = primals
    squares = count * root**2
    if dof is None:
        rest = count / 2 * jnp.log(count / 2) - squares / 2 - special.gammaln(count / 2)
    else:
        rest = count / 2 * jnp.log(count / dof) - (count + dof) / 2 * jnp.log1p(squares / dof)
        rest -= special.betaln(count / 2, dof / 2)
    return _tail(*primals), -2 * jnp.exp(special.xlogy(count - 1, root) + rest) * tangents[0]


@jax.jit
def _jax_pvalue(root: Array, count: Array, dof: Array | None) -> Array:
    def tail(root: Array, count: Array, dof: Array | None) -> Array:
        count, dof = jax.tree.map(lambda x: jnp.where(x > 0, x, 1).astype(float), (count, dof))
        value = _tail(jnp.where(jnp.isfinite(root), root, 1), count, dof)
        return jnp.where(jnp.isfinite(root), value, jnp.where(jnp.isnan(root), jnp.nan, 0))

    with library_settings():
        return in_double(tail, root, count, dof, like=root.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _jax_critical_value(normal: float, log_tail: float, dof: Array, dtype: Any) -> Array:
    def invert(dof: Array) -> Array:
        dof = jnp.where(dof > 0, dof, 1).astype(float)

        def newton(_: Array, log_t: Array) -> Array:
            value, slope = jax.jvp(
                lambda u: jnp.log(_tail(jnp.exp(u), jnp.ones(()), dof)),
                (log_t,),
                (jnp.ones_like(log_t),),
            )
            return log_t - (value - log_tail) / slope

        # The log tail is concave in log t, so Newton's method cannot cycle.
        return jnp.exp(
            jax.lax.fori_loop(0, 6, newton, jnp.log(dof * jnp.expm1(normal**2 / dof)) / 2)
        )

    with library_settings():
        return in_double(invert, dof, like=dtype)
