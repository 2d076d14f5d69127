"""A prior that the user writes as a function. Autodiff carries the evidence's slope through it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import conj, constant, finite, joined, namespace, or_nan, real_diagonal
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
            plan.family, tree, tuple(x.shape for x in leaves), plan.varying, plan.terms, dtype
        )
        vector = joined([leaf.ravel() for leaf in leaves], -1)
        if namespace(vector) is np:
            return cls(vector, (), own, own)
        function, constants = jax.closure_convert(own.__call__, vector)
        return cls(vector, constants, own, function)

    def __call__(self, what: Callable[..., Array], *arrays: Array) -> Array:
        """`what(function, *arrays)`. From NumPy, only that is compiled."""
        if namespace(*arrays) is jnp:
            return what(lambda vector: self.function(vector, *self.constants), *arrays)
        with jax.enable_x64(True), jax.core.eval_context(), library_settings():
            return np.asarray(_compiled(what, self.function, *arrays))  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(what: Callable[..., Array], function: Any, *arrays: Array) -> Array:
    return what(function, *arrays)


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

        def begin(point: Array, last: Array) -> Round:
            evaluation, _ = self.at(point, framed)
            value = evaluation.deviance / pool.size
            # Each round starts from a nudged point. The search comes back to an optimum, but it
            # slides off a saddle, such as a zero that is no maximum.
            done = abs(last - value) < 1e-10 * (1 + abs(value))
            return Round(_nudged(point), value, done, (point, evaluation))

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
