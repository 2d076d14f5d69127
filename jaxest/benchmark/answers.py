"""Every problem's answer, from LAPACK in double precision, and the error that QR may have."""

from typing import Any, NamedTuple

import numpy as np

ELEMENTS = 1 << 22  # of the problems that are solved together
SINGULAR = 1e13  # a condition number


class Answer(NamedTuple):
    """A row for each problem."""

    values: np.ndarray
    bound: Any  # on the relative error
    sizes: Any = 1.0  # which each value and its error are multiplied by
    rest: Any = 0.0  # is added to the norm of the values, so that values near 0 may err too

    def errors(self, result: Any) -> tuple[float, bool]:
        """The largest, and whether all are in bounds. A slow peer may answer only the first."""
        for method in ("cpu", "get"):  # PyTorch and CuPy keep their results on the device
            result = getattr(result, method, lambda result=result: result)()
        result, values = np.asarray(result), np.asarray(self.values)
        result = result[None] if result.ndim < values.ndim else result  # one problem
        count = min(len(result), len(values))
        result, values = (a[:count].reshape(count, -1) for a in (result, values))
        bound, sizes, rest = (a[:count] if np.ndim(a) else a for a in self[1:])
        wrong, size = (np.linalg.norm(a * sizes, axis=1) for a in (result - values, values))
        errors = np.nan_to_num(wrong / (size + rest), nan=1e9, posinf=1e9)
        return float(errors.max()), bool((errors <= bound).all())


def least_squares(
    X: np.ndarray, y: np.ndarray, w: Any = None, prior_rows: Any = None, dtype: Any = None
) -> Answer:
    """For one design or one each. The bound is for a solver in the precision of `dtype` or X."""
    step = max(1, ELEMENTS // (X.shape[-2] * (X.shape[-1] if X.ndim > 2 or w is not None else 1)))
    parts = [
        _solved(X if X.ndim == 2 else X[own], y[own], w if w is None else w[own], prior_rows)
        for own in (slice(start, start + step) for start in range(0, len(y), step))
    ]
    coef, sizes, rest, kappa = map(np.concatenate, zip(*parts, strict=True))
    share = rest / (np.linalg.norm(coef * sizes, axis=1) + rest)
    bound = np.finfo(dtype or X.dtype).eps * (100 + 10 * kappa * (1 + kappa * share))
    return Answer(coef, bound.clip(max=0.1), sizes, rest)


def gradient(X: np.ndarray, y: np.ndarray) -> Answer:
    """In y, of half the squared norm of the coefficients."""
    Q, R = np.linalg.qr(X.astype(np.promote_types(X.dtype, float)))
    inverse = np.linalg.inv(R)
    values = np.matvec(
        Q, np.matvec(inverse.conj().mT, np.matvec(inverse, np.matvec(Q.conj().mT, y)))
    )
    kappa, size = (
        np.linalg.norm(inverse, axis=(-2, -1)) * np.linalg.norm(a, axis=(-2, -1))
        for a in (R, inverse)
    )
    bound = np.finfo(X.dtype).eps * (100 + 10 * kappa)
    return Answer(values.conj(), bound.clip(max=0.1), rest=size * np.linalg.norm(y, axis=-1))


def _solved(X: np.ndarray, y: np.ndarray, w: Any, prior_rows: Any) -> tuple[np.ndarray, ...]:
    """The coefficients, the columns' norms, the residuals' norm and the condition number."""
    A, b, p = X.astype(np.promote_types(X.dtype, float)), np.asarray(y), X.shape[-1]
    if w is not None:
        root = np.sqrt(w, dtype=float)
        A, b = root[..., None] * A, root * np.where(root > 0, b, 0)
    if prior_rows is not None:
        A = np.concatenate([A, np.broadcast_to(prior_rows, (*A.shape[:-2], p, p))], -2)
        b = np.pad(b, [(0, 0), (0, p)])
    Q, R = np.linalg.qr(A)
    sizes = np.linalg.norm(R, axis=-2)
    inverse = np.linalg.inv(R + np.eye(p) * (R == 0) * 1e-20)
    kappa = np.broadcast_to(
        np.linalg.norm(sizes[..., None] * inverse, axis=(-2, -1)), len(b)
    ).copy()
    coef = np.matvec(inverse, b @ Q.conj() if A.ndim == 2 else np.vecmat(b.conj(), Q.conj()))
    for i in np.flatnonzero(kappa > SINGULAR):
        coef[i], _, rank, values = np.linalg.lstsq(A if A.ndim == 2 else A[i], b[i])
        kappa[i] = values[0] / values[rank - 1]
    rest = np.linalg.norm(b - (coef @ A.T if A.ndim == 2 else np.matvec(A, coef)), axis=1)
    return coef, np.broadcast_to(sizes, coef.shape), rest, kappa
