"""The solvers that a user of JAX has at hand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve


def jax_lstsq(X: Array, y: Array) -> Array:
    return jax.vmap(lambda X, y: jnp.linalg.lstsq(X, y)[0])(X, y)


def _jax_cholesky(gram: Array, moment: Array) -> Array:
    lower = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    return cho_solve((lower, True), moment)


def _moments(X: Any, y: Any, w: Any) -> tuple[Any, Any]:
    left = X.conj()
    if X.ndim == 3:
        left = left if w is None else left * w[..., None]
        return left.mT @ X, (y[:, None, :] @ left)[:, 0]
    if w is None:
        return left.mT @ X, y @ left
    n, p = X.shape  # one design, with weights per problem: every Gram matrix in one product
    pairs = (left[:, :, None] * X[:, None, :]).reshape(n, p * p)
    return ((w + 0j if "complex" in str(X.dtype) else w) @ pairs).reshape(-1, p, p), (w * y) @ left


def normal_equations(
    solve: Callable[..., Any],
    X: Any,
    y: Any,
    w: Any = None,
    ridge: Any = None,
    whitener: Any = None,
) -> Any:
    """The same lines for JAX, PyTorch and NumPy.

    `ridge` is the prior's precision at unit noise. `whitener` is a matrix, or an AR(1) coefficient.
    """
    with jax.default_matmul_precision("highest"):
        if whitener is None:
            gram, moment = _moments(X, y, w)
        elif np.ndim(whitener) == 2:
            gram, moment = _moments(whitener @ X, y @ whitener.mT, w)
        else:
            a = whitener
            first = _moments(X[..., :1, :], y[:, :1], w)
            rest = _moments(X[..., 1:, :] - a * X[..., :-1, :], y[:, 1:] - a * y[:, :-1], w)
            gram, moment = ((1 - a * a) * f + r for f, r in zip(first, rest, strict=True))
    gram = gram if ridge is None else gram + ridge
    return solve(gram, moment.mT).mT if gram.ndim == 2 else solve(gram, moment[..., None])[..., 0]


jax_by_hand = functools.partial(normal_equations, _jax_cholesky)


def jax_by_hand_with_rule(X: Array, y: Array) -> Array:
    """Differentiated through the equations, which is faster than through Cholesky's steps."""
    with jax.default_matmul_precision("highest"):
        gram, moment = _moments(X, y, None)
    lower = jax.lax.linalg.cholesky(jax.lax.stop_gradient(gram), symmetrize_input=False)
    return jax.lax.custom_linear_solve(
        lambda v: (gram * v[..., None, :]).sum(-1),
        moment,
        lambda _, v: cho_solve((lower, True), v[..., None])[..., 0],
        symmetric=True,
    )
