"""All that the derivative of a solution needs of the tangents of X and y: [XU r]ᴴW[dX dy].

It is a primitive so that its transpose, which writes a gradient as large as X, can be one kernel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxest.core.arrays import conj, constant, extreme_or_one, finite, hermitian
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive, library_settings
from jaxest.core.product import matvec, weighted_cross
from jaxest.core.route import Route
from jaxest.core.types import Rows, design_batch, used, weighted


class Residuals(NamedTuple):
    """r = scale · (y − X coef), for the problems that are live. The scale keeps it in range."""

    rows: Rows
    coef: Array
    scale: Array
    live: Array
    units: Array  # (..., p): the diagonal of U, which keeps the products of X in range


class Products(NamedTuple):
    """None where the tangent is."""

    X_dX: Any  # (..., p, p)
    r_dX: Any  # (..., p)
    X_dy: Any  # (..., p)
    r_dy: Any  # (...)


def row_products(at: Residuals, dX: Array | None, dy: Array | None) -> Products:
    if dX is None and dy is None:
        return Products(None, None, None, None)
    return _products((at, (dX, dy)), at.live.ndim)


def valid_weights(rows: Rows) -> Array | None:
    w = rows.weight()
    return None if w is None else jnp.where(w >= 0, finite(w), 0)


def in_use(a: Array, w: Array | None) -> Array:
    """Without the rows that no problem sharing `a` uses: their products could overflow."""
    if w is None:
        return a
    shared = tuple(i for i, size in enumerate(a.shape[:-2]) if size == 1)
    return jnp.where((w != 0).any(shared, keepdims=True)[..., None], a, 0)


def in_units(X: Array, w: Array | None, units: Array) -> tuple[Array, Array]:
    """XU as a scaled X, and the factors that are left. A shared design is scaled once."""
    if units.size * X.shape[-2] <= X.size:
        scaled = X * units[..., None, :]  # an excluded row may overflow
        return scaled if w is None else finite(scaled), jnp.ones(1, units.dtype)
    own = 1 / extreme_or_one(abs(constant(in_use(X, w))).max(-2, initial=0))
    return finite(X * own[..., None, :]), units / own


def residuals(at: Residuals) -> tuple[Array, Array]:
    """With zeros where they do not count, and where they do."""
    valid = at.live[..., None] & jnp.isfinite(at.rows.y)
    r = finite(at.rows.y) - matvec(finite(at.rows.X), at.coef)
    return jnp.where(valid, finite(r), 0), valid


def _plain(at: Residuals, tangents: tuple[Any, Any]) -> Products:
    (dX, dy), (r, valid), w = tangents, residuals(at), valid_weights(at.rows)
    X, Wr = finite(at.rows.X), conj(weighted(w, used(w, r)) * at.scale[..., None])
    products, (X, rest) = Products(None, None, None, None), in_units(X, w, at.units)
    if dX is not None:
        dX = jnp.where(jnp.isfinite(at.rows.X), dX, 0)
        X_dX = weighted_cross(in_use(X, w), w, in_use(dX, w)) * rest[..., None]
        products = products._replace(X_dX=X_dX, r_dX=matvec(dX.mT, Wr))
    if dy is not None:
        dy = used(w, jnp.where(valid, dy, 0))
        X_dy = matvec(hermitian(X), weighted(w, dy)) * rest
        products = products._replace(X_dy=X_dy, r_dy=(Wr * dy).sum(-1))
    return products


def _transposed(at: Residuals, cotangents: Products, like: tuple[Any, Any]) -> tuple[Any, Any]:
    """The cotangents of dX and dy, which are shaped `like` those."""
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)
    products, pull_back = jax.vjp(lambda tangents: _plain(at, tangents), zeros)
    whole = (
        own if own is None else jnp.zeros_like(own) if given is None else given
        for own, given in zip(products, cotangents, strict=True)
    )
    return pull_back(Products._make(whole))[0]  # type: ignore[no-any-return]


def _transpose(cotangents: list[Any], *leaves: Any, tree: Any, ndim: int, **_: Any) -> list[Any]:
    at, tangents = tree.unflatten([x.aval if ad.is_undefined_primal(x) else x for x in leaves])
    present = iter(None if type(c) is ad.Zero else c for c in cotangents)
    given = Products._make(None if tangents[i // 2] is None else next(present) for i in range(4))
    batch = batch_shape(at, ndim)
    with library_settings():
        if design_batch(at.rows) == batch and all(
            t.shape[:ndim] == batch for t in jax.tree.leaves(tangents)
        ):
            gradients = _gradients((at, given), ndim)
            results = [
                gradients[name]
                for name, t in zip(("dX", "dy"), tangents, strict=True)
                if t is not None
            ]
        else:  # sums over the problems that share something are large matrix products
            results = jax.tree.leaves(_transposed(at, given, tangents))
    results = [None] * (len(leaves) - len(results)) + results
    return [r if ad.is_undefined_primal(x) else None for r, x in zip(results, leaves, strict=True)]


def _gradient_shapes(operands: Any, ndim: int) -> dict[str, Any]:
    batch, X = batch_shape(operands, ndim), operands[0].rows.X
    shapes = {"dX": X.shape[ndim:], "dy": X.shape[ndim:-1]}
    return {name: jax.ShapeDtypeStruct(batch + shape, X.dtype) for name, shape in shapes.items()}


def _plain_gradients(at: Residuals, cotangents: Products) -> dict[str, Array]:
    like = _gradient_shapes((at, cotangents), at.live.ndim)
    batch = like["dy"].shape[:-1]
    whole = jax.tree.map(lambda c: jnp.broadcast_to(c, batch + c.shape[len(batch) :]), cotangents)
    return dict(zip(like, _transposed(at, whole, (like["dX"], like["dy"])), strict=True))


def _own_gradients(operands: Any, ndim: int, route: Route, wanted: tuple[str, ...]) -> Any:
    kernels = route.kernels("gradients", jnp)
    if kernels is None or not kernels.suit(operands[0].rows):
        return _plain_gradients(*operands)
    return kernels.run(*operands, wanted)


def _differentiated(function: Any) -> Any:
    """The derivative rule that autodiff of the plain function gives."""

    def tangents(operands: Any, d_operands: Any, _: Any) -> Any:
        tree: Any
        leaves, tree = jax.tree.flatten(operands)
        moving = {i: d for i, d in enumerate(tree.flatten_up_to(d_operands)) if d is not None}

        def moved(values: dict[int, Array]) -> Any:
            return function(*tree.unflatten([values.get(i, x) for i, x in enumerate(leaves)]))

        return jax.jvp(moved, ({i: leaves[i] for i in moving},), (moving,))[1]

    return tangents


def _product_shapes(operands: Any, ndim: int) -> Products:
    at, (dX, dy) = operands
    p, dtype = at.coef.shape[-1], at.coef.dtype

    def shaped(tangent: Any, others: Any, *core: int) -> Any:
        if tangent is None:
            return None
        return jax.ShapeDtypeStruct(batch_shape((tangent, others), ndim) + core, dtype)

    design = at.rows._replace(
        status=None, constant=None, y=at.rows.y if at.rows.reading.omit_nan else None
    )
    return Products(
        shaped(dX, (design, at.units), p, p), shaped(dX, at, p), shaped(dy, at, p), shaped(dy, at)
    )


def _implementation(operands: Any, ndim: int, route: Route) -> Products:
    shapes = _product_shapes(operands, ndim)
    return jax.tree.map(lambda a, s: jnp.broadcast_to(a, s.shape), _plain(*operands), shapes)  # type: ignore[no-any-return]


_products = BatchedPrimitive(
    "jaxest_row_products", _implementation, _product_shapes, _differentiated(_plain)
)
ad.primitive_transposes[_products.primitive] = _transpose
_gradients = BatchedPrimitive(
    "jaxest_row_gradients",
    _own_gradients,
    _gradient_shapes,
    _differentiated(_plain_gradients),
    selective=True,
)
