"""The derivative of `solve`, as rules on its solution.

The rules use only the inputs and the results, so differentiating them gives every higher order.
With G = XᴴWX, C the posterior covariance, r the residuals and N the null space:

    dβ = C (dXᴴWr + XᴴW(dy − dXβ) + XᴴdW r) + A (dμ + dP g) + NNᴴ dXᴴWXC (β − μ)
    dC = −C dG C + A dP Aᴴ + the turning of the null space

where g = XᴴWr is the prior's pull on the estimate, and A = I − CG is the prior's share in it.
A tangent that is None is zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    extreme_or_one,
    finite,
    hermitian,
    inner,
    real_diagonal,
    trailing,
    upper_half,
)
from jaxest.core.product import matmul, matvec, weighted_cross
from jaxest.core.row_products import (
    Products,
    Residuals,
    in_units,
    in_use,
    residuals,
    row_products,
    valid_weights,
)
from jaxest.core.sums import length
from jaxest.core.types import Prior, Rows, Solution, used, weighted
from jaxest.status import has_estimate

PERFECT_FIT = 8  # residuals below this many times a solution's `rounding` are only that


def _add(*terms: Array | None) -> Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(jnp.add, present) if present else None


def _linear(function: Callable[[Array], Array], tangent: Array | None) -> Array | None:
    return None if tangent is None else function(tangent)


class _Point:
    """A solved batch, with zeros in place of whatever could leak NaN into a shared gradient."""

    def __init__(
        self,
        rows: Rows,
        prior: Prior | None,
        solution: Solution,
        cov_tangent: Array | None,
    ) -> None:
        self.prior, self.cov_tangent, self.p = prior, cov_tangent, rows.X.shape[-1]
        self.live, self.X, self.w = (
            has_estimate(solution.status),
            finite(rows.X),
            valid_weights(rows),
        )
        self.coef, self.shift = (
            jnp.where(self.live[..., None], a, 0) for a in (solution.coef, solution.shift)
        )
        self.kept = (jnp.arange(self.p) < solution.rank[..., None])[..., None, :]
        self.design_live = ~jnp.isnan(solution.cond)
        F, ones = jnp.where(self.kept, solution.factor, 0), jnp.ones(self.p, solution.cond.dtype)
        sizes = matvec(abs(lax.stop_gradient(F)), ones)
        self.F = jnp.where(jnp.isfinite(sizes)[..., None], F, 0)
        self.N = jnp.where(~self.kept & self.design_live[..., None, None], solution.factor, 0)
        self.factor = self.F + self.N
        self.deficient = (solution.rank < self.p)[..., None]

        # Products with the residuals are taken at unit norm, which keeps them in range.
        self.imperfect = solution.residual_norm > PERFECT_FIT * solution.rounding
        self.size = lax.stop_gradient(jnp.where(self.imperfect, solution.residual_norm, 1))
        # Those with X are taken in the units of the errors. F in those units goes with them.
        self.units = extreme_or_one(sizes)
        self.unit_F = self.F / self.units[..., None]
        plain = rows._replace(status=None, constant=None)
        coef = finite(solution.coef)  # given `self.coef`, a GPU takes a launch for each column
        self.residuals = Residuals(plain, coef, 1 / self.size, self.live, self.units)
        self.r, self.valid = residuals(self.residuals)

    def W(self, v: Array) -> Array:
        return weighted(self.w, used(self.w, v))

    def C(self, v: Array) -> Array:
        """The covariance times a vector that was multiplied by `units`."""
        product = matvec(self.F, matvec(hermitian(self.unit_F), v))
        if self.cov_tangent is None:
            return product
        return product + matvec(self.cov_tangent / self.units[..., None, :], v)

    def onto_columns(self, v: Array) -> Array:
        """Xᴴv, multiplied by `units`."""
        X, rest = in_units(self.X, self.w, self.units)
        return matvec(hermitian(X), v) * rest

    def within_frame(self, weight: Array) -> Array:
        """(XF)ᴴ diag(weight) XF, from well-conditioned factors, the first shared if X is."""
        X, (n, p), rest = self.X, self.X.shape[-2:], None
        if n < p or self.F.size // p**2 <= X.size // (n * p) * p:
            basis = matmul(X, self.F)
        else:
            R = linalg.qr(lax.stop_gradient(in_use(X, self.w)))[1]
            independent = real_diagonal(R) > length(R.mT) * n * jnp.finfo(R.dtype).eps
            R = jnp.where(independent.all(-1)[..., None, None], R, jnp.eye(p, dtype=R.dtype))
            basis, rest = matmul(X, linalg.upper_inverse(R)), matmul(R, self.F)
        basis = jnp.where(jnp.isfinite(abs2(basis)), basis, 0)
        product = weighted_cross(basis, weight, basis)
        return product if rest is None else matmul(hermitian(rest), matmul(product, rest))

    def matrix(self, a: Array) -> Array:
        """One of the prior's matrices, in full."""
        assert self.prior is not None
        return as_diagonal(a) if a.ndim == self.prior.flat.ndim else a

    @functools.cached_property
    def prior_terms(self) -> tuple[Array, Array, Array]:
        """g, A and M = GA. Their definitions cancel under a weak prior; these products do not."""
        prior, F = self.prior, self.F
        assert prior is not None
        null = matmul(self.N, hermitian(self.N))
        if prior.precision is not None:
            precision = self.matrix(prior.precision)
            share = matmul(F, matmul(hermitian(F), precision)) + null
            return matvec(precision, self.shift), share, jnp.zeros_like(share)

        assert prior.cov is not None and prior.whitener is not None and self.cov_tangent is not None
        J, X = self.matrix(prior.whitener), in_use(self.X, self.w)
        # Where the prior dominates or its variance is zero, the definitions are the better forms.
        J = jnp.where((lax.stop_gradient(abs2(matmul(J, F))).sum(-1) < 0.99)[..., None], J, 0)
        precision, G = matmul(hermitian(J), J), weighted_cross(X, self.w, X)
        unreached = as_diagonal((~prior.flat).astype(G.dtype))
        unreached -= matmul(matmul(self.matrix(prior.cov), hermitian(J)), J)
        reached = matmul(F, matmul(hermitian(matmul(J, F)), J)) + matmul(
            self.cov_tangent, precision
        )
        identity = jnp.eye(self.p, dtype=G.dtype)

        pull = matvec(hermitian(self.X), self.W(self.r))
        share = identity - matmul(matmul(F, hermitian(F)) + self.cov_tangent, G)
        for _ in range(2):  # the second round does for second derivatives what the first does here
            pull = matvec(precision, self.shift) + matvec(hermitian(unreached), pull)
            share = reached + matmul(share, unreached)
        information = matmul(G, share)
        for _ in range(2):
            information = matmul(precision, identity - share) + matmul(
                hermitian(unreached), hermitian(information)
            )
        return pull, share + null, information


def tangents(
    rows: Rows,
    prior: Prior | None,
    d_rows: Any,
    d_prior: Any,
    solution: Solution,
    cov_tangent: Array | None,
) -> dict[str, Array | None]:
    at = _Point(rows, prior, solution, cov_tangent)
    products = row_products(at.residuals, d_rows.X, d_rows.y)
    dw, mask = d_rows.weights, rows.masked().mask
    if dw is not None:
        # A row of weight 0 keeps its one-sided derivative, unless it is masked or holds NaN.
        assert rows.weights is not None
        counts = jnp.isfinite(rows.X).all(-1) & jnp.isfinite(rows.weights)
        if solution.rank.shape == solution.rss.shape:
            counts &= at.valid
        dw = jnp.where(counts if mask is None else counts & mask, dw, 0)
    d_mean = d_cov = d_precision = None
    if prior is not None:
        d_mean = _linear(lambda d: jnp.where(at.live[..., None], d, 0), d_prior.mean)
        d_cov, d_precision = _linear(at.matrix, d_prior.cov), _linear(at.matrix, d_prior.precision)

    of_response = _response(at, solution, products, dw, d_mean, d_cov, d_precision)
    factor, logdet, d_cov_tangent = _covariance(at, products, dw, d_cov, d_precision)

    def masked(tangent: Array | None, live: Array) -> Array | None:
        return _linear(lambda d: jnp.where(trailing(live, d), d, 0), tangent)

    of_design = {"factor": factor, "logdet": logdet, "cov_tangent": d_cov_tangent}
    if dw is not None:
        assert at.w is not None
        of_design["log_weights"] = (used(at.w, dw) / jnp.where(at.w > 0, at.w, 1)).sum(-1)
    if prior is None:
        of_response |= _spread(at, rows, d_rows, solution)
    results = {name: masked(tangent, at.live) for name, tangent in of_response.items()}
    return results | {name: masked(tangent, at.design_live) for name, tangent in of_design.items()}


def _spread(at: _Point, rows: Rows, d_rows: Any, solution: Solution) -> dict[str, Array | None]:
    """The tangents of the weighted mean of y, and of its norm about that."""
    dy, d_ones, dw = d_rows.y, d_rows.constant, d_rows.weights
    if dy is None and d_ones is None and dw is None:
        return {}
    live = (solution.spread > 0) & jnp.isfinite(solution.spread)
    size, mean = jnp.where(live, solution.spread, 1)[..., None], finite(solution.centre)[..., None]
    w = jnp.where(live[..., None], 1 if at.w is None else at.w, 0).astype(size.dtype)
    ones = jnp.ones((), rows.y.dtype) if rows.constant is None else rows.constant
    deviation = used(w, rows.y) - mean * ones

    moved = _add(_linear(lambda d: w * used(w, d), dy), _linear(lambda d: -w * mean * d, d_ones))
    reweighted = _linear(lambda d: used(w, d) * deviation, dw)
    half = _add(moved, _linear(lambda d: d / 2, reweighted))
    pull = _add(
        _linear(lambda d: jnp.conj(ones) * d, _add(moved, reweighted)),
        _linear(lambda d: jnp.conj(d) * w * deviation, d_ones),
    )
    total_weight = jnp.where(live, (w * abs2(ones)).sum(-1), 1)
    return {
        "spread": _linear(lambda d: jnp.where(live, inner(deviation / size, d), 0), half),
        "centre": _linear(lambda d: jnp.where(live, d.sum(-1) / total_weight, 0), pull),
    }


def _response(
    at: _Point,
    solution: Solution,
    products: Products,
    dw: Array | None,
    d_mean: Array | None,
    d_cov: Array | None,
    d_precision: Array | None,
) -> dict[str, Array | None]:
    """The tangents of the members that depend on y."""
    dw_r, size = _linear(lambda dw: dw * at.r, dw), at.size

    # The gradient of half the squares changes by this much, at a fixed estimate.
    pull = _add(
        products.X_dy,
        _linear(lambda d: -matvec(d, at.coef), products.X_dX),
        _linear(lambda d: jnp.conj(d) * (size[..., None] * at.units), products.r_dX),
        _linear(at.onto_columns, dw_r),
    )

    def turned(X_dX: Array) -> Array:
        fitted = at.C(jnp.where(at.deficient, at.shift, 0) * at.units) / at.units
        return matvec(at.N, matvec(hermitian(at.N), matvec(hermitian(X_dX), fitted)))

    from_mean = _add(d_mean, _linear(lambda dP: matvec(dP, at.prior_terms[0]), d_cov))
    from_precision = _linear(lambda d: matvec(d, at.shift), d_precision)
    coef = _add(
        _linear(at.C, _add(pull, _linear(lambda d: -d * at.units, from_precision))),
        _linear(turned, products.X_dX),
        _linear(lambda d: matvec(at.prior_terms[1], d), from_mean),
    )

    # d rss / size, at a fixed estimate and then through it. Without a prior, rss is stationary.
    r_dr = _add(products.r_dy, _linear(lambda d: -(d * at.coef).sum(-1), products.r_dX))
    fixed = _add(
        _linear(lambda d: 2 * d.real, r_dr),
        _linear(lambda d: inner(at.r / size[..., None], d), dw_r),
    )
    moved = None if at.prior is None else coef
    squares = _add(
        fixed, _linear(lambda d: -2 * inner(at.prior_terms[0] / size[..., None], d), moved)
    )
    half = size / (2 * jnp.where(at.imperfect, solution.residual_norm, 1))
    return {
        "coef": coef,
        "shift": _add(coef, _linear(jnp.negative, d_mean)),
        "rss": _linear(lambda d: d * size, squares),
        "residual_norm": _linear(lambda d: jnp.where(at.imperfect, d * half, 0), squares),
        "misfit": _add(
            _linear(lambda d: d * size, fixed),
            _linear(lambda d: -inner(at.prior_terms[0], d), _add(from_mean, d_mean)),
            _linear(lambda d: inner(at.shift, d), from_precision),
        ),
    }


def _covariance(
    at: _Point,
    products: Products,
    dw: Array | None,
    d_cov: Array | None,
    d_precision: Array | None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The tangents of the factor, the log determinant and the cov_tangent."""
    F, Z = at.F, at.cov_tangent
    moved = _linear(lambda d: matmul(matmul(hermitian(at.unit_F), d), at.factor), products.X_dX)
    within = _linear(lambda d: jnp.where(at.kept, d, 0), moved)
    # Fᴴ dG F: the change of the precision, in coordinates where it is the identity.
    relative = _add(
        _linear(lambda d: d + hermitian(d), within),
        _linear(at.within_frame, dw),
        _linear(lambda d: matmul(hermitian(F), matmul(d, F)), d_precision),
    )

    def turned(moved: Array) -> Array:
        span = jnp.where(at.deficient[..., None], F, 0)
        d_null = -matmul(span, jnp.where(at.kept, 0, moved))
        return d_null - matmul(at.N, matmul(hermitian(d_null), span))

    factor = _add(_linear(lambda d: -matmul(F, upper_half(d)), relative), _linear(turned, moved))
    if at.prior is None:
        return factor, None, None
    logdet = _linear(lambda d: real_diagonal(d).sum(-1), relative)
    if Z is None:
        return factor, logdet, None

    X, half = in_use(at.X, at.w), _linear(lambda d: d / at.units[..., None], products.X_dX)
    dG = _add(
        _linear(lambda d: d + hermitian(d), half), _linear(lambda dw: weighted_cross(X, dw, X), dw)
    )
    Z_dG = _linear(lambda dG: matmul(Z, dG), dG)  # zero, but not its derivative

    def cross_terms(Z_dG: Array) -> Array:
        term = matmul(Z_dG, matmul(F, hermitian(F)) + Z / 2)
        return -term - hermitian(term)

    def from_prior(dP: Array) -> Array:
        return matmul(at.prior_terms[1], matmul(dP, hermitian(at.prior_terms[1])))

    logdet = _add(
        logdet,
        _linear(lambda d: real_diagonal(d).sum(-1), Z_dG),
        _linear(lambda dP: inner(at.prior_terms[2], dP).sum(-1), d_cov),
    )
    return factor, logdet, _add(_linear(cross_terms, Z_dG), _linear(from_prior, d_cov))
