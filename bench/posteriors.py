"""Suites for the LMMSE in radio and in machine learning, against Cholesky by hand in JAX."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

import jaxest
from bench.core import case, ours
from bench.data import Draw
from jaxest.benchmark.answers import Answer
from jaxest.benchmark.measure import Case, Contender, jitted


def _by_hand(function: Callable[..., Any], *arrays: Any, name: str = "JAX") -> Contender:
    def exactly(*arrays: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arrays)

    return Contender(f"{name} by hand", "by hand", jitted(exactly, *arrays))


def _dense(X: Any, y: Any, noise: Any, prior: Any) -> Any:
    """The textbook's estimate in double precision, for responses (..., k, n)."""
    X, noise, prior = (np.asarray(a, np.result_type(a, float)) for a in (X, noise, prior))
    seen = X @ prior if prior.ndim else X * prior
    return y @ np.linalg.solve(seen @ X.conj().mT + noise, seen).conj()


def _within(expected: np.ndarray, X: np.ndarray, condition: float) -> Answer:
    return Answer(expected, 30 * condition * np.finfo(X.dtype).eps)


def _solve(matrix: Any, right: Any) -> Any:
    return cho_solve(cho_factor(matrix, lower=True), right)


def mimo(draw: Draw) -> Iterator[Case]:
    """A channel and a coloured noise per subcarrier, and 14 symbols for each."""

    def equalise(H: Any, y: Any, S: Any) -> Any:
        return jaxest.lmmse(H[:, None], y, noise=jaxest.Dense(S[:, None]), prior=1.0).coef

    def by_hand(H: Any, y: Any, S: Any) -> Any:
        white = solve_triangular(jnp.linalg.cholesky(S), jnp.concatenate([H, y.mT], -1), lower=True)
        p = H.shape[-1]
        moments = white[..., :p].conj().mT @ white
        return _solve(moments[..., :p] + jnp.eye(p, dtype=H.dtype), moments[..., p:]).mT

    def by_filter(H: Any, y: Any, S: Any) -> Any:
        return y @ _solve(H @ H.conj().mT + S, H).conj()

    for n, p in (4, 2), (16, 4), (64, 8):
        count = draw.count(4 * n * (n + p + 14))
        H, y, root = (draw.normal((count, *s), np.complex64) for s in [(n, p), (14, n), (n, 2)])
        S = (root @ root.conj().mT + np.eye(n, dtype=np.float32)) / 10
        contenders = [ours(equalise, H, y, S), _by_hand(by_hand, H, y, S, name="whitening")]
        contenders.append(_by_hand(by_filter, H, y, S, name="filter"))
        expected = _dense(H, y, S, 1.0)
        yield case((H, y, S), contenders, _within(expected, H, 30), {"by hand": 2})


def _head(X: Any, y: Any, noise: Any) -> Any:
    return jaxest.lmmse(X[:, None], y, noise=noise, prior=1.0).coef


def _head_by_hand(X: Any, y: Any, noise: Any) -> Any:
    return _solve(X @ X.mT + noise * jnp.eye(X.shape[-2], dtype=X.dtype), y.mT).mT @ X


def _with_gradients(head: Callable[..., Any]) -> Callable[..., Any]:
    def loss(X: Any, y: Any, noise: Any) -> Any:
        coef = head(X, y, noise)
        return (coef**2).sum(), coef

    return lambda *arrays: jax.grad(loss, (0, 2), has_aux=True)(*arrays)[::-1]


def head(draw: Draw) -> Iterator[Case]:
    """A ridge head on more features than examples, with several outputs."""
    shapes = (32, 25, 512, 5), (256, 10, 64, 5), (8, 100, 384, 20), (1, 100, 384, 20)
    for count, n, p, k in (*shapes, (1, 500, 2048, 10))[: 2 + draw.cases]:
        # Features that a network has rectified have a common mean.
        X, y = np.maximum(draw.normal((count, n, p), "f4"), 0), draw.normal((count, k, n), "f4")
        arrays, expected = (X, y, np.float32(1)), _dense(X, y, np.eye(n), 1.0)
        for variant, wrap in ("value", lambda f: f), ("gradient", _with_gradients):
            contenders = [ours(wrap(_head), *arrays), _by_hand(wrap(_head_by_hand), *arrays)]
            result = case(
                (X, y), contenders, _within(expected, X, 30), {"by hand": 1 / 1.5}, variant
            )
            result.facts["variant"] = variant
            yield result


def ofdm(draw: Draw) -> Iterator[Case]:
    """A channel on 600 subcarriers under a dense prior, from pilots on each or every sixth."""

    def estimate(X: Any, y: Any, P: Any) -> Any:
        return jaxest.lmmse(X, y, noise=0.1, prior=jaxest.Dense(P)).coef

    def by_hand(X: Any, y: Any, P: Any) -> Any:
        seen = X @ P
        return y @ _solve(seen @ X.conj().T + 0.1 * jnp.eye(len(X), dtype=X.dtype), seen).conj()

    p = min(600, draw.scaled(6000))
    P = (1 / (1 + 0.05j * np.subtract.outer(range(p), range(p)))).astype(np.complex64)
    for spacing in 6, 1:
        pilots = np.exp(0.5j * np.pi * draw.rng.integers(4, size=p)).astype(np.complex64)
        X = np.diag(pilots)[::spacing]
        y = draw.normal((draw.scaled(10_000), len(X)), np.complex64)
        expected = _dense(X, y, 0.1 * np.eye(len(X)), P)
        contenders = [ours(estimate, X, y, P), _by_hand(by_hand, X, y, P)]
        yield case((X, y, P), contenders, _within(expected, X, 300), {"by hand": 0.5})


def lowrank(draw: Draw) -> Iterator[Case]:
    """Noise that is diagonal plus rank 10, on 2,000 rows."""

    def fit(X: Any, y: Any, d: Any, U: Any) -> Any:
        return jaxest.wls(X, y, noise=jaxest.Diagonal(d) + jaxest.Factor(U)).coef

    def woodbury(X: Any, y: Any, d: Any, U: Any) -> Any:
        k, p = U.shape[1], X.shape[1]
        A = jnp.column_stack([U, X, y.T])
        G = (A[:, : k + p].T / d) @ A
        G = G[k:, k:] - G[k:, :k] @ _solve(G[:k, :k] + jnp.eye(k, dtype=G.dtype), G[:k, k:])
        return _solve(G[:, :p], G[:, p:]).T

    for dtype in np.float32, np.float64:
        X, U = draw.normal((2000, 5), dtype), draw.normal((2000, 10), dtype)
        d = draw.rng.uniform(0.5, 2, 2000).astype(dtype)
        left = np.linalg.solve(np.diag(d) + U.astype(float) @ U.T, X)
        for count in 1, draw.scaled(1000):
            y = draw.responses(X, count)
            expected = y @ left @ np.linalg.inv(X.T @ left)
            contenders = [ours(fit, X, y, d, U), _by_hand(woodbury, X, y, d, U)]
            yield case((X, y, U), contenders, _within(expected, X, 10), {"by hand": 1 / 3})


SUITES = (mimo, head, ofdm, lowrank)
