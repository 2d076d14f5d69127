"""The general-purpose solvers that users have today, each in its fastest form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from bench.measure import Contender, direct, jitted

matmul = functools.partial(jnp.matmul, precision="highest")


def jax_lstsq(X: Array, y: Array) -> Array:
    return jax.vmap(lambda X, y: jnp.linalg.lstsq(X, y)[0])(X, y)


def jax_qr(X: Array, y: Array) -> Array:
    p = X.shape[-1]
    R = jnp.linalg.qr(jnp.concatenate([X, y[..., None]], axis=-1), mode="r")
    return solve_triangular(R[..., :p, :p], R[..., :p, p:])[..., 0]


def lineax_qr(X: Array, y: Array) -> Array:
    import lineax

    def solve(X: Array, y: Array) -> Array:
        return lineax.linear_solve(
            lineax.MatrixLinearOperator(X), y, lineax.QR(), throw=False
        ).value

    return jax.vmap(solve)(X, y)


def _jax_cholesky(gram: Array, moment: Array) -> Array:
    lower = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    return cho_solve((lower, True), moment)


def _torch_cholesky(gram: Any, moment: Any) -> Any:
    import torch

    return torch.cholesky_solve(moment, torch.linalg.cholesky_ex(gram).L)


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


def bincount_by_hand(
    X: np.ndarray, y: np.ndarray, groups: np.ndarray, w: Any = None, ridge: Any = None
) -> np.ndarray:
    p = X.shape[1]
    sums = np.empty((groups.max() + 1, p, p + 1))
    for i in range(p):
        left = X[:, i] if w is None else w * X[:, i]
        for j, column in list(enumerate([*X.T, y]))[i:]:
            sums[:, i, j] = np.bincount(groups, left * column)
            if j < p:
                sums[:, j, i] = sums[:, i, j]
    gram = sums[..., :p] if ridge is None else sums[..., :p] + ridge
    return np.linalg.solve(gram, sums[..., p:])[..., 0]


jax_by_hand = functools.partial(normal_equations, _jax_cholesky)
# NumPy has no batched triangular solve, and one LU beats Cholesky with two of them.
numpy_by_hand = functools.partial(normal_equations, np.linalg.solve)


def jax_by_hand_with_rule(X: Array, y: Array) -> Array:
    """Differentiated through the equations, which is faster than through Cholesky's steps."""
    gram, moment = _moments(X, y, None)
    lower = jax.lax.linalg.cholesky(jax.lax.stop_gradient(gram), symmetrize_input=False)
    return jax.lax.custom_linear_solve(
        lambda v: (gram * v[..., None, :]).sum(-1),
        moment,
        lambda _, v: cho_solve((lower, True), v[..., None])[..., 0],
        symmetric=True,
    )


def torch_gradients(X: Any, y: Any) -> tuple[Any, Any, Any]:
    import torch

    X, y = X.detach().requires_grad_(), y.detach().requires_grad_()
    value = normal_equations(torch.linalg.solve, X, y).square().sum() / 2
    return *torch.autograd.grad(value, (y, X)), value


def on_torch(function: Callable[..., Any], *arrays: Any) -> Callable[[], Callable[[], Any]]:
    def prepare() -> Callable[[], Any]:
        import torch

        on_gpu = jax.default_backend() == "gpu"
        torch.set_float32_matmul_precision("highest")
        tensors = [
            torch.from_numpy(a).to("cuda" if on_gpu else "cpu") if isinstance(a, np.ndarray) else a
            for a in arrays
        ]

        def call() -> Any:
            result = function(*tensors)
            if on_gpu:
                torch.cuda.synchronize()
            return result

        return call

    return prepare


def _torch_lstsq(X: Any, y: Any) -> Any:
    import torch

    return torch.linalg.lstsq(X, y[..., None], driver="gels").solution[..., 0]


def _gels_batched(X: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    """cuBLAS overwrites its column-major inputs, so each call starts with a copy."""
    import cupy
    from nvmath.bindings import cublas

    count, n, p = X.shape
    routine = {"float32": cublas.sgels_batched, "float64": cublas.dgels_batched}[X.dtype.name]
    sources = cupy.asarray(np.ascontiguousarray(X.mT)), cupy.asarray(y)
    work = [cupy.empty_like(source) for source in sources]
    pointers = [a.data.ptr + cupy.arange(count, dtype=cupy.uint64) * a[0].nbytes for a in work]
    info, infos = np.zeros(1, np.int32), cupy.zeros(count, cupy.int32)
    handle = cublas.create()

    def call() -> Any:
        for target, source in zip(work, sources, strict=True):
            cupy.copyto(target, source)
        A, b = (array.data.ptr for array in pointers)
        routine(handle, 0, n, p, 1, A, n, b, n, info.ctypes.data, infos.data.ptr, count)
        cupy.cuda.Device().synchronize()
        return work[1][:, :p]

    return call


def stock(X: np.ndarray, y: np.ndarray, share: float = 1.0) -> list[Contender]:
    """With `share`, the solvers that are always far behind run on that part of the batch."""
    share = share if jax.default_backend() == "cpu" else 0.05  # the GPU's SVD loops over problems
    count = max(1, int(len(X) * share))
    contenders = [
        Contender("vmap lstsq", "stock", jitted(jax_lstsq, X[:count], y[:count]), count / len(X)),
        Contender("lineax QR", "stock", jitted(lineax_qr, X, y)),
        Contender("JAX QR", "stock", jitted(jax_qr, X, y)),
        Contender("torch lstsq", "stock", on_torch(_torch_lstsq, X, y)),
    ]
    if jax.default_backend() == "gpu":
        contenders.append(Contender("gelsBatched", "cuBLAS", lambda: _gels_batched(X, y)))
    return contenders


def named(library: str, prepare: Callable[[], Callable[[], Any]]) -> Contender:
    return Contender(f"{library} by hand", "by hand", prepare)


def by_hand(*arrays: Any, from_numpy: bool = False) -> list[Contender]:
    """On the arguments of `normal_equations`. With `from_numpy`, JAX's time includes its copies."""
    on_jax = direct(jax.jit(jax_by_hand), *arrays) if from_numpy else jitted(jax_by_hand, *arrays)
    contenders = [
        named("JAX", on_jax),
        named("torch", on_torch(functools.partial(normal_equations, _torch_cholesky), *arrays)),
    ]
    if jax.default_backend() == "cpu":
        contenders.append(named("NumPy", direct(numpy_by_hand, *arrays)))
    return contenders
