"""The isotropic, diagonal and full priors: where to start, and how to tell an optimum."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxest.core import linalg, marginal
from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    conj,
    hermitian,
    hermitian_part,
    is_complex,
    namespace,
    real_diagonal,
)
from jaxest.core.product import matmul
from jaxest.core.sums import length
from jaxest.tuning.evidence import Evaluation, evaluate, in_frame
from jaxest.tuning.optimiser import Objective, Round, search
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Pool, outer_sum

AIM, ACCEPT = 1e-7, 1e-4  # on the distance to the optimum, relative to each problem's uncertainty


class Optimum(NamedTuple):
    point: Array
    frame: Array  # what the point is relative to
    evaluation: Evaluation
    converged: Array
    steps: Array


class Directions(NamedTuple):
    """Those in which a prior can move, as Hermitian matrices in orthonormal varying columns."""

    matrix: Callable[[Array], Array]  # from a real vector of weights
    weights: Callable[[Array], Array]  # its adjoint
    gram: Array | None  # None if they are orthonormal
    size: int

    @classmethod
    def of(cls, matrices: Array) -> "Directions":
        flat = matrices.reshape(len(matrices), -1)
        return cls(
            lambda weights: (weights @ flat).reshape(matrices.shape[1:]),
            lambda matrix: (conj(flat) @ matrix.ravel()).real,
            (conj(flat) @ flat.T).real,
            len(flat),
        )


def rough_scale(pool: Pool, plan: Plan) -> Array:
    """In the pool's unit, where the squares of y sum to 1."""
    xp, dof = namespace(pool.J), pool.dimension - pool.size * plan.varying
    within = (abs2(pool.lower[-1, -1]) + pool.rest) / xp.maximum(dof, 1)
    rough = xp.where(
        dof > len(plan.order) - plan.varying, within, 0.5 / xp.maximum(pool.dimension, 1)
    )
    return rough if plan.learn_scale else xp.ones(())  # type: ignore[no-any-return]


def _spectral(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of a Hermitian matrix, or of a diagonal one given as a vector."""
    if x.ndim == 1:
        return function(x)
    values, vectors = linalg.eigh(x)
    return (vectors * function(values)) @ hermitian(vectors)


def _times(a: Array, b: Array) -> Array:
    return a * b if a.ndim == 1 else matmul(a, b)


def _between(outer: Array, inner: Array) -> Array:
    return _times(outer, _times(inner, outer))


def _square(root: Array) -> Array:
    return _times(root, conj(root.T))


def _positive(values: Array) -> Array:
    return values.clip(min=0)


class Structured:
    """These priors are relative to the noise scale, which is profiled out.

    The prior is FΛΛᴴFᴴ, for a square Λ that the search moves freely, so that a zero variance is an
    ordinary point. The frame F makes the evidence about equally curved in every direction, and the
    prior is never formed outside it. The optimum is reported as the Hermitian Λ, which is unique.
    Unless the prior is full, F and Λ are vectors.
    """

    def __init__(self, plan: Plan, is_complex: bool) -> None:
        self.plan, self.kind, self.is_complex = plan, plan.family, is_complex

    def _as_matrix(self, x: Array) -> Array:
        return x if x.ndim == 2 else as_diagonal(namespace(x).broadcast_to(x, (self.plan.varying,)))

    def _restrict(self, matrix: Array) -> Array:
        """The adjoint of `_as_matrix`."""
        if self.kind == "full":
            return matrix
        diagonal = real_diagonal(matrix)
        return diagonal.sum(keepdims=True) if self.kind == "isotropic" else diagonal

    def _unpack(self, point: Array) -> Array:
        """Λ. One real matrix holds the symmetric real part and the antisymmetric imaginary one."""
        if point.ndim == 1:
            return point
        return (point + point.T) / 2 + (1j * (point - point.T) / 2 if self.is_complex else 0)

    def _pack(self, matrix: Array) -> Array:
        return matrix.real + matrix.imag if is_complex(matrix) else matrix

    def _evaluate(self, root: Array, pool: Pool) -> Evaluation:
        scale = None if self.plan.learn_scale else namespace(root).ones(())
        prior = pool.changes and self._as_matrix(_square(root))
        return evaluate(self._as_matrix(root), scale, pool, self.plan, prior)

    def at(self, point: Array, pool: Pool) -> tuple[Evaluation, Array]:
        """With the gradient in the point. The pool is in the point's frame."""
        evaluation = self._evaluate(root := self._unpack(point), pool)
        half = _times(self._restrict(evaluation.slope), root)
        return evaluation, self._pack(half + conj(half.T))

    def result(self, point: Array, frame: Array, level: Array) -> tuple[Array, Any]:
        """The relative prior as variances or as a factor, and the absolute one's parameters."""
        root = _times(frame, self._unpack(point))
        params = _square(level * root)
        if self.kind == "full":
            return root, params
        variances = namespace(root).broadcast_to(root**2, (self.plan.varying,))
        return variances, params[0] if self.kind == "isotropic" else params

    def directions(self, pool: Pool) -> Directions:
        xp, root, q = namespace(pool.J), pool.varying.root, self.plan.varying
        if self.kind == "full":
            return Directions(
                lambda weights: self._unpack(weights.reshape(q, q)),
                lambda matrix: self._pack(hermitian_part(matrix)).ravel(),
                None,
                q * q,
            )
        if self.kind == "isotropic":
            return Directions.of(_square(root / abs(root).max())[None])
        root = root / length(root.T)
        return Directions(
            lambda weights: (root * weights) @ hermitian(root),
            lambda matrix: xp.sum(conj(root) * (matrix @ root), 0).real,
            abs2(hermitian(root) @ root),
            q,
        )

    def _start(self, pool: Pool) -> tuple[Array, Array]:
        """The frame of the designs alone, and Λ from the moments of y."""
        xp, q, sizes = namespace(pool.J), self.plan.varying, pool.varying.sizes
        sizes = length(sizes)[None] if self.kind == "isotropic" else sizes
        frame = pool.varying.basis if self.kind == "full" else xp.where(sizes > 0, 1 / sizes, 0)
        frame, y = frame * xp.sqrt(pool.size), pool.J[..., len(pool.centre) :]
        pulls = marginal.whiten(xp.zeros((1, q, q)), in_frame(pool, frame).Z, y)[1][..., q:]
        scatter = self.plan.total(pool.count * outer_sum(pulls))
        excess = self._restrict(scatter / pool.size / rough_scale(pool, self.plan))
        return frame, _spectral(lambda v: xp.sqrt(xp.maximum(v - 1, 0.3)), excess)

    def fit(self, pool: Pool) -> Optimum:
        xp, parts = namespace(pool.J), 2 if self.is_complex and self.kind == "full" else 1

        def as_point(root: Array) -> Array:
            return xp.stack([root.real, root.imag][:parts])

        def as_root(point: Array) -> Array:
            return point[0] + 1j * point[1] if parts == 2 else point[0]

        def begin(state: tuple[Array, Array], last: Array) -> Round:
            frame, root = state
            evaluation = self._evaluate(root, in_frame(pool, frame))
            value, information = (
                evaluation.deviance / pool.size,
                self._restrict(evaluation.information),
            )
            least = 1e-12 * abs(information).max() * (information.ndim == 2) + 1e-200
            turn = _spectral(lambda v: v.clip(min=least) ** -0.5, information)
            back = _spectral(lambda v: v.clip(min=least) ** 0.5, information)
            # Where the designs see nothing, the frame stays zero.
            frame, x = _times(frame, turn), _square(_times(back, root))
            frame = (
                frame
                if frame.ndim == 1
                else frame - pool.varying.null @ (pool.varying.root @ frame)
            )
            slope = _between(turn, self._restrict(evaluation.slope) / pool.size)
            # At an optimum, a gradient step that is kept semidefinite goes nowhere.
            distance = abs(_spectral(_positive, x - slope) - x).max()
            root = _spectral(lambda v: xp.sqrt(v * (v > 1e-13)), x)
            stalled = last - value < 1e-13 * (1 + abs(value))
            done = (distance < AIM) | ((distance < ACCEPT) & stalled)
            # The search cannot leave a zero of Λ, so lift those that the slope says to leave.
            zeros = _spectral(lambda v: (v < 1e-3).astype(v.dtype), x)
            lift = _spectral(
                lambda v: xp.where(v < -AIM, -v / (2 - 2 * v), 0), _between(zeros, slope)
            )
            lifted = _spectral(lambda v: xp.sqrt(_positive(v)), x + lift)
            gradient = xp.where(lift.any(), xp.nan, as_point(2 * _times(slope, lifted)))
            context = frame, self._pack(root), evaluation, distance
            return Round(as_point(lifted), value, done, context, gradient)

        def objective(context: Any) -> Objective:
            framed = in_frame(pool, context[0])

            def at(point: Array) -> tuple[Array, Array]:
                evaluation = self._evaluate(root := as_root(point), framed)
                gradient = 2 * _times(self._restrict(evaluation.slope), root)
                return evaluation.deviance / pool.size, as_point(gradient) / pool.size

            return at

        def end(point: Array, context: Any) -> tuple[Array, Array]:
            return context[0], as_root(point)

        last, steps = search(begin, objective, end, self._start(pool), 20, self.plan.max_steps)
        frame, point, evaluation, distance = last.context
        return Optimum(point, frame, evaluation, distance < ACCEPT, steps)
