"""The ladder's first two rungs: Cholesky on a chunk's Gram matrices, and CholeskyQR2."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import gram, householder, small
from jaxest.core.matmuls import square
from jaxest.core.route import Route
from jaxest.core.selection import Selection
from jaxest.core.sums import BLOCK, SHORT, abs2
from jaxest.core.types import Prior, Rows, Solution, finish
from jaxest.status import Status

QR_COST = 24  # what QR costs per problem, in second passes
WIDE_SEQUENCE = 200  # a wide matrix product rounds like a sum of this many terms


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
    full_rank: float  # likewise
    cancellation: float  # of cancelled / rss

    @classmethod
    def of(cls, rows: Rows, dtype: jnp.dtype, route: Route) -> "Limits":
        n, p = rows.X.shape[-2:]
        eps = float(jnp.finfo(dtype).eps)
        if dtype != rows.X.dtype:
            # Double sums err by κ² 1e-16, which is below κ 1e-7 until a single design loses rank.
            return cls(1e11, 1e11, 1e11, 1e8)
        two_passes = 2e-3 / eps if dtype == route.working_dtype(rows.X) else 0
        if dtype != rows.y.dtype:
            return cls(1e8, two_passes, two_passes, 1e8)
        # A sum of like terms errs by up to ε/14 per term. Inflated, that must stay below 100 ε.
        sequence = min(n, WIDE_SEQUENCE) if p > gram.FUSED else n if n <= SHORT else BLOCK
        return cls(p + min(30, 1400 / sequence - 1), two_passes, 1e-4 / p / eps**2, 100)


def one_pass_suffices(rows: Rows, route: Route) -> Array:
    """For one design without its weights, summed in its own precision."""
    design = square(rows.X.reshape(rows.X.shape[-2:]))[..., None]
    system = gram.Moments(design, design[0], *jnp.zeros((2, 1)))
    limits = Limits.of(rows, rows.X.dtype, route)
    return _estimate(system, small.diagonal(design), limits, route)[0].accurate[0]


def are_many(wanting: Array) -> Array:
    """A second pass runs on the whole chunk, so a few problems are cheaper to leave to QR."""
    return wanting.sum() * QR_COST > len(wanting)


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

    def posterior_system(self, moments: gram.Moments, route: Route) -> tuple[gram.Moments, Array]:
        """The normal equations of z, and the size of the terms summed into their diagonal."""
        G, g, sizes = moments.gram, moments.moment, small.diagonal(moments.gram)
        if self.basis is None or self.penalised is None:
            return moments, sizes
        if self.basis.ndim == 2:
            G, g = jnp.conj(self.basis)[:, None] * G * self.basis, jnp.conj(self.basis) * g
            sizes = abs2(self.basis) * sizes
        else:
            left = small.adjoint(self.basis)
            G = small.product(left, small.product(G, self.basis, route), route)
            g, sizes = small.apply(left, g, route), small.apply(abs2(left), sizes, route)
        G += jnp.eye(len(G), dtype=G.dtype)[..., None] * self.penalised[:, None]
        return moments._replace(gram=G, moment=g), sizes + self.penalised


def climb(
    chunk: Selection,
    prior: Prior | None,
    shared: gram.SharedDesign | None,
    dtype: jnp.dtype,
    route: Route,
) -> tuple[Solution, Array]:
    """Solve a chunk with sums in `dtype`, and say which of its problems are left."""
    rows, p = chunk.rows(), chunk.whole.X.shape[-1]
    limits, coordinates = Limits.of(rows, dtype, route), Coordinates.of(prior, dtype)
    if shared is None:
        moments = gram.moments(chunk, dtype, route, coordinates.mean)
        squares = small.diagonal(moments.gram)
    else:
        moments, squares = gram.shared_moments(shared, rows, coordinates.mean)
    # Problems that share a Gram matrix may still take different rungs.
    moments = moments._replace(gram=jnp.broadcast_to(moments.gram, (p, p, chunk.size)))
    if dtype != rows.X.dtype:  # double sums of single data cannot overflow
        nonfinite = ~jnp.isfinite(small.column_sum(squares + abs(moments.moment)))
    else:  # an infinite sum may be overflow, and waits for QR
        nonfinite = jnp.isnan(small.column_sum(squares) + moments.energy)
    countable = rows.y.shape[-1] * jnp.finfo(dtype).eps <= 1
    nobs = jnp.nan_to_num(moments.census) if countable else rows.nobs()
    status = householder.faults(rows, prior, nobs, jnp.isnan(moments.census), nonfinite)

    system, sizes = coordinates.posterior_system(moments, route)
    estimate, factor = _estimate(system, sizes, limits, route)
    if shared is not None and shared.inverse is not None:
        estimate, factor = _change_basis(
            estimate, factor, sizes, shared.inverse, squares, limits.full_rank, route
        )
        sizes = squares
    usable = status == Status.OK
    if dtype == rows.X.dtype:
        usable &= _in_range(moments, squares, sizes)
    wanted = usable & ~estimate.accurate & (estimate.inflation < limits.two_passes)

    def one_pass() -> tuple[Estimate, Array]:
        return estimate, factor()

    def two_passes() -> tuple[Estimate, Array]:
        better, composed = _refine(estimate, factor(), chunk, coordinates, sizes, limits, route)
        return better._replace(accurate=better.accurate & (wanted | estimate.accurate)), composed()

    if limits.two_passes > limits.one_pass:
        estimate, inverse = lax.cond(are_many(wanted), two_passes, one_pass)
    else:
        estimate, inverse = one_pass()

    solved = usable & estimate.accurate
    coef, penalty = coordinates.coef(estimate.z, route), coordinates.penalty(estimate.z)
    difference = estimate.misfit - penalty
    rss = lax.cond(
        (solved & (difference * limits.cancellation < estimate.cancelled)).any(),
        lambda: gram.residual_squares(chunk, dtype, route, coef),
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
        nobs=nobs,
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
    # Zeros show that y is zero, unless its products with tiny columns have underflowed.
    silent = small.column_sum(abs(moments.moment) + (sizes < info.eps**2)) + moments.energy == 0
    return (
        (small.column_sum(inside) == len(sizes))
        & (moments.energy < high)
        & ((moments.energy > low) | silent)
    )


def _estimate(
    system: gram.Moments, sizes: Array, limits: Limits, route: Route
) -> tuple[Estimate, Factor]:
    factored = small.cholesky(system.gram, system.moment, route)
    inflation = small.column_sum(sizes * factored.variances)
    p, accurate = len(sizes), inflation < limits.one_pass
    if p > small.UNROLLED and limits.one_pass < 3 * p:
        # Many slightly inflated columns do no harm: the error follows the weakest direction.
        doubtful = ~accurate & (inflation < 3 * p)
        weakest = lax.cond(
            doubtful.any(),
            lambda: small.squared_norm(factored.inverse(), jnp.sqrt(sizes)),
            lambda: inflation,
        )
        accurate |= doubtful & (p - 1 + 1.25 * weakest < limits.one_pass)
    estimate = Estimate(
        z=factored.solution,
        misfit=system.energy - factored.explained,
        cancelled=system.energy + small.column_sum(sizes * abs2(factored.solution)),
        logdet=factored.logdet,
        inflation=inflation,
        accurate=accurate,
    )
    return estimate, factored.inverse


def _change_basis(
    inner: Estimate,
    factor: Factor,
    inner_sizes: Array,
    inverse: Array,
    sizes: Array,
    limit: float,
    route: Route,
) -> tuple[Estimate, Factor]:
    """Express an estimate for the columns X @ inverse in the columns X."""
    stretch = small.apply(abs2(inverse).swapaxes(0, 1), sizes, route) / inner_sizes
    inflation = small.column_sum(stretch) * (inner.inflation - (len(inverse) - 1))
    estimate = inner._replace(
        z=small.apply(inverse, inner.z, route),
        logdet=inner.logdet - 2 * small.column_sum(jnp.log(abs(small.diagonal(inverse)))),
        inflation=inflation,
        accurate=inner.accurate & (inflation < limit),
    )
    return estimate, lambda: small.product(inverse, factor(), route)


def _refine(
    first: Estimate,
    inverse: Array,
    chunk: Selection,
    coordinates: Coordinates,
    sizes: Array,
    limits: Limits,
    route: Route,
) -> tuple[Estimate, Factor]:
    """CholeskyQR2: solve again for the residual, on the columns that `inverse` makes orthogonal."""
    triangular = coordinates.basis is None or coordinates.basis.ndim == 2
    centre, basis = coordinates.coef(first.z, route), coordinates.columns(inverse, route)
    system = gram.moments(chunk, first.z.dtype, route, centre, basis, triangular)
    if coordinates.penalised is not None:
        left = small.adjoint(inverse * coordinates.penalised[:, None])
        system = system._replace(
            gram=system.gram + small.product(left, inverse, route),
            moment=system.moment - small.apply(left, first.z, route),
            energy=system.energy + coordinates.penalty(first.z),
        )
    inner_sizes = small.diagonal(system.gram)
    inner, factor = _estimate(system, inner_sizes, limits, route)
    step, composed = _change_basis(
        inner, factor, inner_sizes, inverse, sizes, limits.two_passes, route
    )
    return step._replace(z=first.z + step.z), composed
