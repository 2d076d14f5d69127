"""The general-purpose solvers that users have today, each in its fastest form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxest.benchmark.measure import Contender, direct, jitted
from jaxest.benchmark.peers import jax_by_hand, jax_lstsq, normal_equations
from jaxest.core.portable.batched import SVD_ROWS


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


def _torch_cholesky(gram: Any, moment: Any) -> Any:
    import torch

    return torch.cholesky_solve(moment, torch.linalg.cholesky_ex(gram).L)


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


# NumPy has no batched triangular solve, and one LU beats Cholesky with two of them.
numpy_by_hand = functools.partial(normal_equations, np.linalg.solve)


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
    """cuBLAS overwrites its column-major inputs. Only the first call's answer is checked."""
    import cupy
    from nvmath.bindings import cublas

    count, n, p = X.shape
    routine = {"float32": cublas.sgels_batched, "float64": cublas.dgels_batched}[X.dtype.name]
    work = cupy.asarray(np.ascontiguousarray(X.mT)), cupy.asarray(y)
    pointers = [a.data.ptr + cupy.arange(count, dtype=cupy.uint64) * a[0].nbytes for a in work]
    info, infos = np.zeros(1, np.int32), cupy.zeros(count, cupy.int32)
    handle = cublas.create()

    def call() -> Any:
        A, b = (array.data.ptr for array in pointers)
        routine(handle, 0, n, p, 1, A, n, b, n, info.ctypes.data, infos.data.ptr, count)
        cupy.cuda.Device().synchronize()
        return work[1][:, :p]

    return call


def stock(X: np.ndarray, y: np.ndarray, share: float = 1.0) -> list[Contender]:
    """With `share`, the solvers that are always far behind run on that part of the batch."""
    if jax.default_backend() != "cpu":  # on long problems, the GPU's SVD takes one at a time
        share = 0.05 if X.shape[-2] > SVD_ROWS else 1.0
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
