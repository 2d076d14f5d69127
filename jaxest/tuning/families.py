"""Families of priors: their parameters, where to start, and how to tell an optimum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian, hermitian_part, real_diagonal
from jaxest.core.product import matmul
from jaxest.tuning.evidence import Evaluation, Model, Pool, evaluate
from jaxest.tuning.optimiser import Round, search

AIM, ACCEPT = 1e-7, 1e-4  # on the distance to the optimum, relative to each problem's uncertainty


class Optimum(NamedTuple):
    point: Array
    frame: Array  # what the point is relative to
    evaluation: Evaluation
    converged: Array
    steps: Array


def _spectral(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of a Hermitian matrix, or of a diagonal one given as a vector."""
    if x.ndim == 1:
        return function(x)
    values, vectors = linalg.eigh(x)
    return (vectors * function(values)) @ hermitian(vectors)


def _times(a: Array, b: Array) -> Array:
    # With `@`, JAX 0.10 fails to compile the derivative for a GPU.
    return a * b if a.ndim == 1 else matmul(a, b)


def _between(outer: Array, inner: Array) -> Array:
    return _times(outer, _times(inner, outer))


def _moments(pool: Pool, model: Model) -> tuple[Array, Array, Array]:
    """A rough noise scale, and the means of XᴴX and of XᴴyyᴴX for the varying columns."""
    p, counts = len(pool.basis), pool.counts.astype(pool.columns.dtype)
    X, y = pool.columns[..., : model.varying], pool.columns[..., p:]
    total = pool.rest + model.total(abs2(y).sum((1, 2)) @ pool.counts)
    dof = pool.nobs - pool.size * p
    usable = (dof > 0) & (pool.rest > 1e-20 * total)
    scale = (
        jnp.where(usable, pool.rest / dof, total / pool.nobs / 2)
        if model.learn_scale
        else jnp.ones(())
    )

    def mean_square(a: Array) -> Array:
        return model.total(jnp.einsum("b,bki,bkj->ij", counts / pool.size, jnp.conj(a), a))

    return scale, mean_square(X), mean_square(hermitian(y) @ X)


class Structured:
    """The isotropic, diagonal and full priors, relative to the noise scale, which is profiled out.

    The prior is FΛΛᴴF, for a square Λ that the search moves freely, so that a zero variance is an
    ordinary point. The frame F makes the evidence about equally curved in every direction. The
    optimum is reported as the Hermitian Λ, which is unique.
    """

    def __init__(self, kind: str, pool: Pool, model: Model) -> None:
        q = model.varying
        self.kind, self.model, self.is_complex = kind, model, jnp.iscomplexobj(pool.columns)
        self.root, self.basis, self.unseen = (
            pool.root[:q, :q],
            pool.basis[:q, :q],
            pool.unseen[:q, :q],
        )
        self.scale = None if model.learn_scale else jnp.ones(())

    def expand(self, x: Array) -> Array:
        """From the family's own form to a matrix in the pool's columns."""
        return x if self.kind == "full" else (self.root * x) @ hermitian(self.root)

    def restrict(self, matrix: Array) -> Array:
        """The adjoint of `expand`."""
        if self.kind == "full":
            return hermitian_part(matrix)
        diagonal = real_diagonal(hermitian(self.root) @ matrix @ self.root)
        return diagonal.sum(keepdims=True) if self.kind == "isotropic" else diagonal

    def _frame(self, information: Array) -> tuple[Array, Array]:
        """F and its inverse."""
        x = self.restrict(information) + (self.unseen if self.kind == "full" else 0)
        return _spectral(lambda v: jnp.where(v > 0, lax.rsqrt(v), 0), x), _spectral(jnp.sqrt, x)

    def _unpack(self, point: Array) -> Array:
        """Λ. One real matrix holds the symmetric real part and the antisymmetric imaginary one."""
        if point.ndim == 1:
            return point
        return (point + point.T) / 2 + (1j * (point - point.T) / 2 if self.is_complex else 0)

    def _pack(self, matrix: Array) -> Array:
        return jnp.real(matrix) + jnp.imag(matrix)

    def prior(self, point: Array, frame: Array) -> Array:
        root = self._unpack(point)
        return _between(frame, _times(root, root))

    def point_of(self, relative_variance: Array) -> tuple[Array, Array]:
        """A point and a frame for an isotropic prior."""
        size = jnp.sqrt(relative_variance + 1 / abs2(self.root).sum())[None]
        return jnp.sqrt(relative_variance) / size, size

    def arguments(self, point: Array, frame: Array) -> tuple[Array, Array | None]:
        """The prior and the scale that `evaluate` takes."""
        return self.expand(self.prior(point, frame)), self.scale

    def result(self, point: Array, frame: Array, scale: Array) -> tuple[Array, Any]:
        """The absolute prior as variances or as a factor, and its parameters."""
        if self.kind != "full":
            var = scale * self.prior(point, frame)
            return jnp.broadcast_to(var, (len(self.root),)), var[
                0
            ] if self.kind == "isotropic" else var
        factor = (
            jnp.sqrt(scale) * (self.basis - self.basis @ self.unseen) @ frame @ self._unpack(point)
        )
        return factor, factor @ hermitian(factor)

    def span(self) -> Array:
        """Matrices that span the directions in which the prior can move."""
        q = len(self.root)
        if self.kind != "full":
            return jax.vmap(self.expand)(jnp.eye(1 if self.kind == "isotropic" else q))
        return jax.vmap(self._unpack)(jnp.eye(q * q).reshape(-1, q, q))

    def fit(self, pool: Pool, max_steps: int) -> Optimum:
        parts = 2 if self.is_complex and self.kind == "full" else 1

        def at(prior: Array) -> tuple[Array, Evaluation]:
            evaluation = evaluate(prior, self.scale, pool, self.model)
            return evaluation.deviance / pool.size, evaluation

        def begin(x: Array, last: Array) -> Round:
            (value, evaluation), slope = jax.value_and_grad(at, has_aux=True)(self.expand(x))
            frame, inverse = self._frame(evaluation.information)
            x, slope = _between(inverse, x), _between(frame, self.restrict(jnp.conj(slope)))
            # At an optimum, a gradient step that is kept semidefinite goes nowhere.
            distance = abs(_spectral(jax.nn.relu, x - slope) - x).max()
            root = _spectral(lambda v: jnp.where(v > 1e-13, jnp.sqrt(v), 0), x)
            done = (distance < AIM) | (
                (distance < ACCEPT) & (last - value < 1e-13 * (1 + abs(value)))
            )
            # The search cannot leave a zero of Λ, so lift those that the slope says to leave.
            zeros = _spectral(lambda v: (v < 1e-3).astype(v.dtype), x)
            lift = _spectral(
                lambda v: jnp.where(v < -AIM, -v / (2 - 2 * v), 0), _between(zeros, slope)
            )
            lifted = _spectral(lambda v: jnp.sqrt(jax.nn.relu(v)), x + lift)
            context = frame, self._pack(root), evaluation, distance
            return Round(jnp.stack([lifted.real, lifted.imag][:parts]), value, done, context)

        def end(point: Array, context: Any) -> Array:
            root = point[0] + 1j * point[1] if parts == 2 else point[0]
            return _between(context[0], _times(root, jnp.conj(root.T)))

        def objective(point: Array, context: Any) -> Array:
            return at(self.expand(end(point, context)))[0]

        scale, gram, scatter = _moments(pool, self.model)
        frame = self._frame(gram)[0]
        excess = _spectral(
            lambda v: jnp.maximum(v - 1, 0.3), _between(frame, self.restrict(scatter / scale))
        )
        last, steps = search(
            begin,
            objective,
            end,
            _between(frame, excess),
            20,
            max_steps,
        )
        frame, point, evaluation, distance = last.context
        return Optimum(point, frame, evaluation, distance < ACCEPT, steps)


class Custom:
    """A function from the user's parameters to an absolute covariance matrix.

    The point holds those parameters and then, if the noise scale is learned, its logarithm.
    """

    def __init__(
        self, function: Callable[[Any], Array], init: Any, pool: Pool, model: Model
    ) -> None:
        q = model.varying
        self.function, self.model, self.root = function, model, pool.root[:q, :q]
        self.init, self.unravel = ravel_pytree(init)

    def _matrix(self, point: Array) -> Array:
        return self.function(self.unravel(point[: len(self.init)]))

    def expand(self, point: Array) -> Array:
        return self.root @ self._matrix(point) @ hermitian(self.root)

    def arguments(self, point: Array, frame: Array) -> tuple[Array, Array | None]:
        scale = jnp.exp(point[-1]) if self.model.learn_scale else jnp.ones(())
        return self.expand(point) / scale, scale

    def result(self, point: Array, frame: Array, scale: Array) -> tuple[Array, Any]:
        return self._matrix(point), self.unravel(point[: len(self.init)])

    def span(self) -> Array:
        return jnp.moveaxis(jax.jacfwd(self.expand)(self._nudged(self.init)), -1, 0)

    def _nudged(self, point: Array) -> Array:
        return point + 1e-3 * (0.01 + abs(point)) * jnp.cos(1.0 + jnp.arange(len(point)))

    def fit(self, pool: Pool, max_steps: int) -> Optimum:
        frame = jnp.zeros(0)

        def at(point: Array) -> tuple[Array, Evaluation]:
            evaluation = evaluate(*self.arguments(point, frame), pool, self.model)
            return evaluation.deviance / pool.size, evaluation

        def begin(point: Array, last: Array) -> Round:
            value, evaluation = at(point)
            # Each round starts from a nudged point. The search comes back to an optimum, but it
            # slides off a saddle, such as a zero that is no maximum.
            done = abs(last - value) < 1e-10 * (1 + abs(value))
            context = point, evaluation
            return Round(self._nudged(point), value, done, context)

        start = self.init
        if self.model.learn_scale:
            # Under noise far above the prior, the evidence would be flat in the parameters.
            signal = real_diagonal(self.expand(start)).sum()
            scale = _moments(pool, self.model)[0]
            start = jnp.append(
                start, jnp.log(jnp.where(signal > 0, jnp.minimum(scale, signal), scale))
            )
        last, steps = search(
            begin,
            lambda point, _: at(point)[0],
            lambda point, _: point,
            start,
            200,
            max_steps,
        )
        point, evaluation = last.context
        return Optimum(point, frame, evaluation, last.done, steps)
