"""AR(1) noise on one real design without gaps, in time linear in the columns for each trial.

The noise's precision is (1 + a²)I − aS − a²EEᵀ, where S sums each row's two neighbours and E picks
the first row and the last. In an orthonormal basis of the design that makes S diagonal, the
information is a diagonal matrix less one of rank two.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import finite, joined, namespace, total
from jaxest.core.batches import if_any
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import length
from jaxest.core.types import Rows
from jaxest.core.x64 import in_double
from jaxest.covariance.noise import Whitened
from jaxest.inference.estimate import Estimate
from jaxest.inference.members import ROUNDING
from jaxest.inference.uncertainty import Uncertainty
from jaxest.model import estimates
from jaxest.model.autocorrelation import search
from jaxest.status import Status, flag, has_estimate


class Lags(NamedTuple):
    """What the precision's form takes from a vector v, which has been scaled to unit length."""

    size: Array
    neighbours: Array  # vᵀSv
    first: Array
    last: Array
    along: Any = None  # QᵀSv, for residuals

    @classmethod
    def of(cls, v: Array, lagged_basis: Any = None) -> "Lags":
        xp, size = namespace(v), length(v)
        v = v * xp.where(size > 0, 1 / size, 0)[..., None]
        along = None if lagged_basis is None else matvec(lagged_basis.T, v)
        return cls(size, 2 * xp.vecdot(v[..., 1:], v[..., :-1]), v[..., 0], v[..., -1], along)

    def form(self, a: Array) -> Array:
        return 1 + a * (a * (1 - self.first**2 - self.last**2) - self.neighbours)


class Design(NamedTuple):
    Q: Array  # (n, p): orthonormal, but for the directions that the design lacks
    lagged: Array  # SQ
    values: Array  # the diagonal of QᵀSQ
    turn: Array  # from the basis that was given to Q
    rank: Array

    @classmethod
    def of(cls, basis: Array, rank: Array) -> "Design":
        """From columns that are nearly orthonormal, and zero beyond the rank."""
        xp, (n, p), rank = namespace(basis), basis.shape[-2:], rank.ravel()[0]
        basis = basis.reshape(n, p)
        turn = linalg.upper_inverse(
            linalg.cholesky(basis.T @ basis + xp.diag(np.arange(p) >= rank))
        )
        padded = xp.pad(Q := basis @ turn, [(1, 1), (0, 0)])
        lagged = padded[2:] + padded[:-2]
        values, vectors = linalg.eigh(Q.T @ lagged)
        return cls(Q @ vectors, lagged @ vectors, values, turn @ vectors, rank)

    def lags_of(self, y: Array) -> tuple[Array, Lags]:
        """The coefficients of least squares, and what its residuals hold."""

        def projected(y: Array) -> tuple[Array, Array]:
            return (coef := matvec(self.Q.T, y)), y - matvec(self.Q, coef)

        def again(_: Any) -> tuple[Array, Lags]:
            missed, rest = projected(residuals)
            return coef + missed, Lags.of(rest, self.lagged)

        coef, residuals = projected(y)
        lags = Lags.of(residuals, self.lagged)
        # What a nearly perfect fit leaves is partly rounding, which still lies along Q.
        nearly_perfect = lags.size < np.finfo(float).eps ** 0.5 * length(coef)
        return if_any(nearly_perfect, again, lambda _: (coef, lags), (coef, residuals))


class _Information(NamedTuple):
    """Its inverse is D + UᵀU, where U = aL⁻¹EᵀQD, and L is the lower triangle of these entries."""

    D: Array
    l11: Array
    l21: Array
    l22: Array
    ends: tuple[Array, ...]  # the three entries of EᵀQDQᵀE

    @classmethod
    def of(cls, design: Design, a: Array) -> "_Information":
        xp, (first, last) = namespace(a), design.Q[np.array([0, -1])]
        D = 1 / ((1 + a * a)[..., None] - a[..., None] * design.values)
        ends = tuple(xp.moveaxis(matvec(xp.stack([first**2, first * last, last**2]), D), -1, 0))
        l11 = xp.sqrt(1 - a * a * ends[0])
        l21 = -a * a * ends[1] / l11
        return cls(D, l11, l21, xp.sqrt(1 - a * a * ends[2] - l21**2), ends)


def _rss(design: Design, own: _Information, e: Lags, a: Array) -> Array:
    """Of the filtered fit, relative to that of least squares. The moment is −a(QᵀSe + aQᵀEEᵀe)."""
    xp, shrunk, (g11, g21, g22) = namespace(a), own.D * e.along, own.ends
    h1, h2 = xp.moveaxis(matvec(design.Q[np.array([0, -1])], shrunk), -1, 0)
    z1, z2 = a * e.first, a * e.last
    t1, t2 = h1 + g11 * z1 + g21 * z2, h2 + g21 * z1 + g22 * z2
    u1 = t1 / own.l11
    u2 = (t2 - own.l21 * u1) / own.l22
    direct = xp.einsum("...j,...j", shrunk, e.along) + z1 * (h1 + t1) + z2 * (h2 + t2)
    return e.form(a) - a * a * (direct + a * a * (u1 * u1 + u2 * u2))


def best_point(design: Design, residuals: Lags, skip: Array) -> tuple[Array, Array]:
    xp, (n, p) = namespace(skip), design.Q.shape

    def deviance(points: Array, e: Lags) -> Array:
        own = _Information.of(design, a := xp.tanh(points[..., 0]))
        logdet = xp.log((own.l11 * own.l22) ** 2 / (1 - a * a)) - xp.einsum(
            "...j->...", xp.log(own.D)
        )
        logdet = logdet - (p - design.rank) * xp.log1p(a * a)
        return xp.log(_rss(design, own, e, a)) + logdet / (n - design.rank)

    # The fit takes its share of the correlation out of the residuals.
    correlation = (n * residuals.neighbours + design.values.sum()) / 2 / (n - design.rank)
    return search.minimum(deviance, search.start_from(correlation[..., None]), residuals, skip)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Filtered(Uncertainty):
    """basis (D + UᵀU) basisᵀ, which takes 3p numbers for each problem."""

    basis: Array  # shared
    D: Array
    U: Array
    plain: Uncertainty  # of least squares, for what it leaves undetermined

    def root(self, rows: Array | None) -> Array:
        own = self.basis if rows is None else matmul(rows, self.basis)
        return joined([own * self.D[..., None, :] ** 0.5, matmul(own, self.U.mT)], -1)

    def sizes(self, rows: Array | None) -> Array:
        own = self.basis if rows is None else matmul(rows, self.basis)
        xp, sizes = namespace(own), length(own)
        own = own / xp.where(sizes > 0, sizes, 1)[..., None]
        first, second = (matvec(own, self.U[..., k, :]) for k in range(2))
        return sizes * xp.sqrt(matvec(own * own, self.D) + first * first + second * second)

    def cov_tangent(self, rows: Array | None, diagonal: bool) -> None:
        return None

    def undetermined(self, rows: Array | None) -> Array:
        return self.plain.undetermined(rows)

    @property
    def width(self) -> int:
        return self.D.shape[-1] + 2

    def draw(self, normal: Array) -> Array:
        return matvec(self.root(None), normal)


def estimate(rows: Rows) -> Estimate:
    """The whole fit, for NumPy arrays: it has no derivatives."""
    xp = namespace(rows.X)
    plain = estimates.of_rows(Whitened(Rows(rows.X, xp.zeros_like(rows.X[..., 0]))), None, True)
    eps = float(np.finfo(rows.dtype).eps)
    return in_double(
        functools.partial(_estimate, eps), plain, finite(rows.X), rows.y, like=rows.dtype
    )  # type: ignore[no-any-return]


def _estimate(eps: float, plain: Estimate, X: Array, y: Array) -> Estimate:
    xp, F, (n, p) = namespace(X), plain.uncertainty.root(None), X.shape[-2:]
    design, y = Design.of(matmul(X, F), plain.rank), xp.asarray(y).ravel().reshape(y.shape)
    basis, (start, e), columns = F @ design.turn, design.lags_of(y), Lags.of(X.reshape(n, p).T)
    status = xp.maximum(plain.status, flag(~xp.isfinite(e.size), Status.NONFINITE))
    rounding = eps * (e.size + xp.vecdot(abs(matvec(basis, start)), columns.size))
    perfect = e.size <= ROUNDING * rounding
    point, done = best_point(design, e, ~has_estimate(status) | perfect)

    own = _Information.of(design, a := xp.tanh(point[..., 0]))
    first, last = design.Q[0], design.Q[-1]
    u1 = (a / own.l11)[..., None] * own.D * first
    u2 = (a[..., None] * own.D * last - own.l21[..., None] * u1) / own.l22[..., None]
    moment = e.along + (a * e.first)[..., None] * first + (a * e.last)[..., None] * last
    step = own.D * moment + total(u * xp.vecdot(u, moment)[..., None] for u in (u1, u2))
    errors = Filtered(basis, own.D, xp.stack([u1, u2], -2), plain.uncertainty)
    inflation = xp.vecdot((errors.sizes(None) * columns.size) ** 2, columns.form(a[..., None]))
    norm = e.size * xp.sqrt(_rss(design, own, e, a).clip(0))
    fit = plain._replace(
        coef=matvec(basis, start - (a * e.size)[..., None] * step),
        rss=norm**2,
        residual_norm=norm,
        status=status,
        uncertainty=errors,
        rounding=rounding,
        cond=xp.where(plain.rank < p, np.inf, xp.sqrt(xp.maximum(inflation - (p - 1), 1))),
        spread=_spread(y, a, eps),
        noise=a[..., None],
    )
    return fit.flagged(flag(~done, Status.NOT_CONVERGED))


def _spread(y: Array, a: Array, eps: float) -> Array:
    """The norm of the filtered y about its own filtered mean."""
    xp, n = namespace(y), y.shape[-1]
    mean = y.mean(-1)
    v = Lags.of(y - mean[..., None])
    along = (a * (v.first + v.last)) ** 2 * (1 - a) / ((1 - a) * n + 2 * a)
    return xp.where(v.size < 16 * eps * abs(mean) * n**0.5, 0, v.size * xp.sqrt(v.form(a) - along))
