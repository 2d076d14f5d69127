"""The reduction for a design or weights per problem, which each problem climbs as far as it must.

1. One pass forms the Gram matrix, and Cholesky solves it and estimates its condition.
2. Where that is not accurate enough, a second pass on the orthogonalised columns repairs it.
3. What is left is gathered for Householder QR, in `householder.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.kernels import gram, householder, small
from jaxest.kernels.batches import batch_shape, map_chunks, redo, take
from jaxest.kernels.route import Route
from jaxest.kernels.sums import abs2
from jaxest.kernels.types import Prior, Rows, Solution, Status, finish

QR_COST = 24  # what QR costs per problem, in second passes
SHARED_PRODUCTS = 1 << 23  # the most column products to store for a shared design


class Estimate(NamedTuple):
    """A chunk's solution so far, batch-last, in the coordinates z of its prior."""

    z: Array
    misfit: Array
    cancelled: Array  # the size of the terms that misfit is the difference of
    logdet: Array
    inflation: Array  # about κ²: the sum of the variance inflation factors, or a bound on it
    accurate: Array


Factor = Callable[[], Array]  # builds the triangle F with FFᴴ the covariance of z


class Limits(NamedTuple):
    """The largest values at which each shortcut still matches QR in the data's precision."""

    one_pass: float  # of the inflation
    two_passes: float  # likewise
    cancellation: float  # of cancelled / rss

    @classmethod
    def of(cls, rows: Rows, dtype: jnp.dtype) -> "Limits":
        n, p = rows.X.shape[-2:]
        eps = float(jnp.finfo(dtype).eps)
        if dtype == rows.y.dtype:
            # Rounding in a sum grows with the root of its length, up to the longest block.
            return cls(p + 30 * min(1, 8 / math.sqrt(min(n, 1024))), 2e-3 / eps, 100)
        # Double sums err by κ² 1e-16, which is below κ 1e-7 until a single design loses rank.
        return cls(1e11, 1e11, 1e8) if dtype != rows.X.dtype else cls(1e8, 2e-3 / eps, 1e8)


def solve(rows: Rows, prior: Prior | None, ndim: int, route: Route) -> Solution:
    batch = batch_shape((rows, prior), ndim)
    total, (n, p), dtype = math.prod(batch), rows.X.shape[-2:], route.working_dtype(rows.X)
    shared = None
    if rows.X.size == n * p and total >= max(p, small.LANES) and n * p * p <= SHARED_PRODUCTS:
        orthogonalise = prior is None and dtype == rows.y.dtype and n >= p
        shared = gram.share(rows.X.astype(dtype).reshape(n, p), orthogonalise)

    def chunk(start: Array, count: int) -> tuple[Solution, Array]:
        results = _first_two_rungs(
            lambda: take(rows, batch, start, count), take(prior, batch, start, count), shared, route
        )
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), results)

    def rescue(index: Array) -> Solution:
        def fetch(start: Array, count: int) -> Rows:
            return take(rows.window(start, count), batch, index)

        return householder.solve(fetch, n, take(prior, batch, index), route)

    # The fused pass stores no rows, but they should stay in the last cache for the next pass.
    row_cost = 2 * n if shared is not None else n * p // 4 if p <= gram.FUSED else n * (p + 1)
    limit = route.chunk_bytes // (dtype.itemsize * max(3 * (p + 1) ** 2, row_cost))
    solution, pending = map_chunks(chunk, total, limit)
    block = route.rescue_bytes // (dtype.itemsize * (n + 8 * p) * (p + 1))
    # XLA turns a gather of one problem into a slice, and then transposes all of X for it.
    solution = redo(rescue, solution, pending, max(min(2, total), min(block, total // 64)))
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), solution)


class Coordinates(NamedTuple):
    """β = mean + basis @ z, and the penalty Σ penalised |z|². All batch-last; None is trivial."""

    basis: Array | None = None  # (p, p, batch), or (p, batch) if diagonal
    mean: Array | None = None
    penalised: Array | None = None

    @classmethod
    def of(cls, prior: Prior | None, dtype: jnp.dtype) -> "Coordinates":
        if prior is None:
            return cls()
        mean = None if prior.mean is None else prior.mean.T.astype(dtype)
        penalised = (~prior.flat.T).astype(jnp.finfo(dtype).dtype)
        return cls(jnp.moveaxis(prior.root, 0, -1).astype(dtype), mean, penalised)

    def columns(self, a: Array, route: Route) -> Array:
        if self.basis is None:
            return a
        return (
            self.basis[:, None] * a if self.basis.ndim == 2 else small.product(self.basis, a, route)
        )

    def coef(self, z: Array, route: Route) -> Array:
        shift = self.columns(z[:, None], route)[:, 0]
        return shift if self.mean is None else self.mean + shift

    def penalty(self, z: Array) -> Array | float:
        return 0.0 if self.penalised is None else small.column_sum(self.penalised * abs2(z))

    def posterior_system(self, system: Array, route: Route) -> tuple[Array, Array]:
        """The normal equations of z, and the size of the terms summed into their diagonal."""
        p, sizes = len(system), small.diagonal(system)
        if self.basis is None or self.penalised is None:
            return system, sizes
        ridge = jnp.eye(p, p + 1)[..., None] * self.penalised[:, None]
        if self.basis.ndim == 2:
            right = jnp.concatenate([self.basis, jnp.ones_like(self.basis[:1])])
            system = jnp.conj(self.basis)[:, None] * system * right
            sizes = abs2(self.basis) * sizes
        else:
            right = jnp.pad(self.basis, ((0, 1), (0, 1), (0, 0))).at[p, p].set(1)
            system = small.product(
                small.adjoint(self.basis), small.product(system, right, route), route
            )
            sizes = small.apply(small.adjoint(abs2(self.basis)), sizes, route)
        return route.apart(jnp.add, system, ridge.astype(system.dtype)), sizes + self.penalised


def _first_two_rungs(
    fetch: Callable[[], Rows], prior: Prior | None, shared: gram.SharedDesign | None, route: Route
) -> tuple[Solution, Array]:
    """Solve a chunk, and say which of its problems need QR.

    Each pass fetches the rows anew: rows handed to a branch would be copied first.
    """
    rows = fetch()
    p, dtype = rows.X.shape[-1], route.working_dtype(rows.X)
    limits, coordinates = Limits.of(rows, dtype), Coordinates.of(prior, dtype)
    if shared is None:
        moments = gram.moments(rows, dtype, coordinates.mean)
        squares = small.diagonal(moments.system)
    else:
        moments, squares = gram.shared_moments(shared, rows, coordinates.mean)
    if dtype != rows.X.dtype:  # double sums of single data cannot overflow
        nonfinite = ~jnp.isfinite(small.column_sum(squares + abs(moments.system[:, -1])))
    else:  # an infinite sum may be overflow, and waits for QR
        nonfinite = jnp.isnan(small.column_sum(squares) + moments.energy)
    status = householder.faults(rows, prior, moments.nobs, moments.negative, nonfinite)

    system, sizes = coordinates.posterior_system(moments.system, route)
    estimate, factor = _estimate(system, moments.energy, sizes, limits, route)
    if shared is not None and shared.inverse is not None:
        estimate, factor = _change_basis(
            estimate, factor, sizes, shared.inverse, squares, limits, route
        )
        sizes = squares
    usable = status == Status.OK
    if dtype == rows.X.dtype:
        usable &= _in_range(moments, squares, sizes)
    wanted = usable & ~estimate.accurate & (estimate.inflation < limits.two_passes)

    def one_pass() -> tuple[Estimate, Array]:
        return estimate, factor()

    def two_passes() -> tuple[Estimate, Array]:
        better, composed = _refine(estimate, factor(), fetch(), coordinates, sizes, limits, route)
        return better._replace(accurate=better.accurate & (wanted | estimate.accurate)), composed()

    if limits.two_passes > limits.one_pass:
        # The pass runs on the whole chunk, so a few problems are cheaper to leave to QR.
        estimate, inverse = lax.cond(wanted.sum() * QR_COST > len(wanted), two_passes, one_pass)
    else:
        estimate, inverse = one_pass()

    solved = usable & estimate.accurate
    coef, penalty = coordinates.coef(estimate.z, route), coordinates.penalty(estimate.z)
    difference = estimate.misfit - penalty
    rss = lax.cond(
        (solved & (difference * limits.cancellation < estimate.cancelled)).any(),
        lambda: gram.residual_squares(fetch(), dtype, coef),
        lambda: difference,
    )
    solution = Solution(
        coef=coef.T,
        shift=coordinates._replace(mean=None).coef(estimate.z, route).T,
        rss=rss,
        residual_norm=jnp.sqrt(rss),
        misfit=rss + penalty,
        status=status,
        factor=jnp.moveaxis(coordinates.columns(inverse, route), -1, 0),
        logdet=estimate.logdet,
        cond=householder.condition(
            small.column_sum(sizes * small.column_sum(abs2(inverse).swapaxes(0, 1))), p
        ),
        rank=jnp.full(1, p),
        nobs=moments.nobs,
    )
    # A result that overflows the data's precision is left to QR as well, which flags it.
    solved &= small.column_sum(abs(coef)) < jnp.finfo(rows.y.dtype).max
    return finish(solution, rows.y.dtype, status, status), (status == Status.OK) & ~solved


def _in_range(moments: gram.Moments, squares: Array, sizes: Array) -> Array:
    """Whether no square has overflowed, or lost digits to underflow."""
    info = jnp.finfo(squares.dtype)
    low, high = info.tiny / info.eps**2, info.max * info.eps**2
    inside = ((sizes > low) & (sizes < high) & ((squares > low) | (squares == 0))).astype(
        sizes.dtype
    )
    silent = small.column_sum(abs(moments.system[:, -1])) + moments.energy == 0
    return (
        (small.column_sum(inside) == len(sizes))
        & (moments.energy < high)
        & ((moments.energy > low) | silent)
    )


def _estimate(
    system: Array, energy: Array, sizes: Array, limits: Limits, route: Route
) -> tuple[Estimate, Factor]:
    factored = small.cholesky(system, route)
    inflation = small.column_sum(sizes * factored.variances)
    estimate = Estimate(
        z=factored.solution,
        misfit=energy - factored.explained,
        cancelled=energy + small.column_sum(sizes * abs2(factored.solution)),
        logdet=factored.logdet,
        inflation=inflation,
        accurate=inflation < limits.one_pass,
    )
    return estimate, factored.inverse


def _change_basis(
    inner: Estimate,
    factor: Factor,
    inner_sizes: Array,
    inverse: Array,
    sizes: Array,
    limits: Limits,
    route: Route,
) -> tuple[Estimate, Factor]:
    """Express an estimate for the columns X @ inverse in the columns X."""
    stretch = small.apply(abs2(inverse).swapaxes(0, 1), sizes, route) / inner_sizes
    inflation = small.column_sum(stretch) * (inner.inflation - (len(inverse) - 1))
    estimate = inner._replace(
        z=small.apply(inverse, inner.z, route),
        logdet=inner.logdet - 2 * small.column_sum(jnp.log(abs(small.diagonal(inverse)))),
        inflation=inflation,
        accurate=inner.accurate & (inflation < limits.two_passes),
    )
    return estimate, lambda: small.product(inverse, factor(), route)


def _refine(
    first: Estimate,
    inverse: Array,
    rows: Rows,
    coordinates: Coordinates,
    sizes: Array,
    limits: Limits,
    route: Route,
) -> tuple[Estimate, Factor]:
    """CholeskyQR2: solve again for the residual, on the columns that `inverse` makes orthogonal."""
    triangular = coordinates.basis is None or coordinates.basis.ndim == 2
    centre, basis = coordinates.coef(first.z, route), coordinates.columns(inverse, route)
    system, energy, _, _ = gram.moments(rows, first.z.dtype, centre, basis, triangular)
    if coordinates.penalised is not None:
        prior_rows = jnp.concatenate([inverse, -first.z[:, None]], axis=1)
        prior_rows *= coordinates.penalised[:, None]
        system += small.product(small.adjoint(prior_rows[:, :-1]), prior_rows, route)
        energy += coordinates.penalty(first.z)
    inner_sizes = small.diagonal(system)
    inner, factor = _estimate(system, energy, inner_sizes, limits, route)
    step, composed = _change_basis(inner, factor, inner_sizes, inverse, sizes, limits, route)
    return step._replace(z=first.z + step.z), composed
