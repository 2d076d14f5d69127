"""A prior that the user writes as a function. Autodiff carries the evidence's slope through it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import (
    branch,
    conj,
    constant,
    finite,
    joined,
    namespace,
    or_nan,
    real_diagonal,
    scan,
)
from jaxest.core.primitive import library_settings
from jaxest.inputs.checks import check_covariance
from jaxest.inputs.labels import Names
from jaxest.inputs.matching import TERMS, Matcher
from jaxest.inputs.problem import in_precision
from jaxest.status import Status
from jaxest.tuning.evidence import Evaluation, evaluate, in_frame
from jaxest.tuning.families import Directions, Optimum, rough_scale
from jaxest.tuning.optimiser import Objective, Round, search
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Pool

LEAPS = 3, 10, 25, 40, 55  # of one parameter at a time
MOST_LEAPING = 32  # parameters


class _Function(NamedTuple):
    """From a flat vector to the covariance matrix, which is NaN unless it is a proper one."""

    user: Callable[[Any], Any]
    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    q: int
    terms: Any
    dtype: np.dtype

    def params(self, vector: Array) -> Any:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])
        parts = namespace(vector).split(vector, ends[:-1])
        return self.tree.unflatten(map(lambda x, shape: x.reshape(shape), parts, self.shapes))

    def __call__(self, vector: Array) -> Array:
        match = Matcher(Names(self.terms), (), "varying")
        covariance = check_covariance(
            "prior(init)", self.user(self.params(vector)), self.q, match, TERMS
        )
        if covariance is None:
            raise TypeError("prior(init) must return a covariance, but it returned None.")
        identity = jnp.eye(self.q, dtype=self.dtype)
        matrix, status = in_precision(covariance, self.dtype)._between(identity)
        if matrix.ndim != 2:
            raise ValueError(
                f"prior(init) must have no batch axes, but it has {matrix.shape[:-2]}."
            )
        return or_nan(matrix, status == Status.OK.value)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["init", "constants"],
    meta_fields=["own", "function"],
)
class Written:
    """The user's function and first parameters. What it closes over has become `constants`."""

    def __init__(self, init: Array, constants: Any, own: _Function, function: Any) -> None:
        self.init, self.constants, self.own, self.function = init, constants, own, function

    @classmethod
    def of(cls, init: Any, plan: Plan, dtype: np.dtype) -> "Written":
        leaves, tree = jax.tree.flatten(init)
        own = _Function(
            plan.function, tree, tuple(x.shape for x in leaves), plan.varying, plan.terms, dtype
        )
        vector = joined([leaf.ravel() for leaf in leaves], -1)
        if namespace(vector) is jnp:
            function, constants = jax.closure_convert(own.__call__, vector)
            return cls(vector, [c.astype(c.dtype) for c in constants], own, function)  # none weak
        with jax.enable_x64(True), library_settings():
            if any(
                isinstance(c, jax.core.Tracer) for c in jax.make_jaxpr(own.__call__)(vector).consts
            ):
                raise TypeError("prior closes over traced values, so pass y as a JAX array.")
        written = cls(vector, (), own, jax.jit(lambda what, *a: what(own, *a), static_argnums=0))
        if not np.isfinite(written(_value, vector)).all():
            raise ValueError("prior(init) must be a finite, positive semidefinite covariance.")
        return written

    def __call__(self, what: Callable[..., Array], *arrays: Array) -> Array:
        """`what(function, *arrays)`. From NumPy, only that is compiled."""
        if namespace(*arrays) is jnp:
            return what(lambda vector: self.function(vector, *self.constants), *arrays)
        with jax.enable_x64(True), jax.core.eval_context(), library_settings():
            return np.asarray(self.function(what, *arrays))  # type: ignore[return-value]


def _value(function: Any, vector: Array) -> Array:
    return function(vector)  # type: ignore[no-any-return]


def _pulled(function: Any, vector: Array, slope: Array) -> Array:
    return jax.grad(lambda vector: (conj(slope) * function(vector)).real.sum())(vector)  # type: ignore[no-any-return]


def _jacobian(function: Any, vector: Array) -> Array:
    return jnp.moveaxis(jax.jacfwd(function)(vector), -1, 0)


def _nudged(point: Array) -> Array:
    return point + 1e-3 * (0.01 + abs(point)) * np.cos(1.0 + np.arange(len(point)))


class Custom:
    """The point holds the parameters and then, if the noise scale is learned, its logarithm.

    The frame only gives the columns unit length.
    """

    def __init__(self, plan: Plan, written: Written, pool: Pool) -> None:
        xp, sizes = namespace(pool.J), pool.varying.sizes
        self.plan, self.written, self.count = plan, written, len(written.init)
        sizes = xp.where(sizes > 0, sizes, 1) / xp.sqrt(pool.size)
        self.frame, sizes = 1 / sizes, sizes / xp.where(pool.unit > 0, pool.unit, 1)
        self.units = sizes[:, None] * sizes

    def at(self, point: Array, pool: Pool) -> tuple[Evaluation, Array]:
        """With the gradient in the point. The pool is in the frame."""
        xp, vector = namespace(point), point[: self.count]
        scale = xp.exp(point[-1]) if self.plan.learn_scale else xp.ones(())
        prior = self.written(_value, vector) * self.units / scale
        values, vectors = linalg.eigh(finite(constant(prior)))
        root = vectors * xp.sqrt(values.clip(min=0))
        evaluation = evaluate(root, scale, pool, self.plan, prior)
        gradient = self.written(_pulled, vector, evaluation.slope * self.units / scale)
        if self.plan.learn_scale:
            last = evaluation.scale_slope - (conj(evaluation.slope) * prior).real.sum()
            gradient = xp.append(gradient, last)
        deviance = or_nan(evaluation.deviance, xp.isfinite(prior).all())
        return evaluation._replace(deviance=deviance), gradient

    def result(self, point: Array, frame: Array, level: Array) -> tuple[Array, Any]:
        """The relative prior as a matrix, and the absolute one's parameters."""
        vector, level = point[: self.count], namespace(level).where(level > 0, level, 1)
        return self.written(_value, vector) / level / level, self.written.own.params(vector)

    def directions(self, pool: Pool) -> Directions:
        root, slopes = pool.varying.root, self.written(_jacobian, _nudged(self.written.init))
        return Directions.of(root @ slopes @ conj(root.T))

    def fit(self, pool: Pool) -> Optimum:
        xp, framed, start = namespace(pool.J), in_frame(pool, self.frame), self.written.init

        def best_leap(point: Array, value: Array) -> tuple[Array, Array]:
            """A nudge cannot leave a plateau, such as that of the logarithm of a tiny variance."""

            def fall(_: None, leap: tuple[Array]) -> tuple[None, Array]:
                return None, value - self.at(point + leap[0], framed)[0].deviance / pool.size

            units = np.eye(min(self.count, MOST_LEAPING), len(point))
            leaps = xp.asarray(
                np.concatenate([sign * size * units for size in LEAPS for sign in (1, -1)])
            )
            falls = finite(scan(fall, None, (leaps,)))
            return leaps[falls.argmax()], falls.max()

        def begin(point: Array, last: Array) -> Round:
            evaluation, _ = self.at(point, framed)
            value = evaluation.deviance / pool.size
            # Each round starts from a nudged point. The search comes back to an optimum, but it
            # slides off a saddle, such as a zero that is no maximum.
            done = abs(last - value) < 1e-10 * (1 + abs(value))
            leap, gain = branch(
                done, lambda: best_leap(point, value), lambda: (0 * point, 0 * value)
            )
            stays = ~(gain > 1e-9 * (1 + abs(value)))
            return Round(
                xp.where(stays, _nudged(point), point + leap),
                value,
                done & stays,
                (point, evaluation),
            )

        def objective(_: Any) -> Objective:
            def at(point: Array) -> tuple[Array, Array]:
                evaluation, gradient = self.at(point, framed)
                return evaluation.deviance / pool.size, gradient / pool.size

            return at

        if self.plan.learn_scale:
            # Under noise far above the prior, the evidence would be flat in the parameters.
            signal = real_diagonal(self.written(_value, start) * self.units).sum()
            scale = rough_scale(pool, self.plan)
            start = xp.append(start, xp.log(xp.where(signal > 0, xp.minimum(scale, signal), scale)))
        last, steps = search(
            begin, objective, lambda point, _: point, start, 200, self.plan.max_steps
        )
        point, evaluation = last.context
        return Optimum(point, self.frame, evaluation, last.done, steps)
