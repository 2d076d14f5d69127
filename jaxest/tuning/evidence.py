"""The evidence of a pool of compressed problems, as a function of their prior."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxest.core import linalg, marginal
from jaxest.core.arrays import abs2, hermitian, hermitian_part, real_diagonal
from jaxest.core.compress import compress
from jaxest.core.roots import inverse_root
from jaxest.core.sums import length
from jaxest.core.types import Rows


class Model(NamedTuple):
    """What is learned. The varying coefficients come first."""

    varying: int
    given: int  # the means of this many leading coefficients are given, and the others learned
    reml: bool
    learn_scale: bool
    eps: float  # the precision of the data
    axes: Any = ()  # of the mesh that the pool is spread over

    def total(self, x: Any) -> Any:
        """The sum over the pool, of sums over this device's share."""
        return lax.psum(x, self.axes) if self.axes else x


class Data(NamedTuple):
    """The problems of one pool, with zeros for those that failed."""

    X: Array  # (problems or 1, rows, p)
    y: Array  # (problems, rows)
    live: Array  # (problems,), as 0 or 1
    nobs: Array  # of the whole pool
    logdet: Array  # of the noise covariance that the rows were whitened by, likewise


class Pool(NamedTuple):
    """The data, about its pooled fit, in columns that are orthonormal on average.

    That makes the search independent of the columns' units and origins.
    """

    columns: Array  # (members, rows, p + 1 or more): [X y], then the scatter of a shared design's y
    counts: Array  # (members,): the problems that each stands for
    size: Array  # the number of problems
    rest: Array  # the sum of squares outside the rows
    nobs: Array
    logdet: Array
    basis: Array  # β = basis @ (centre + the coefficients of the columns)
    root: Array  # the inverse of basis
    centre: Array
    unseen: Array  # projects on the directions that no design sees

    def trimmed(self, model: Model) -> "Pool":
        """Without the rows below the triangles, which matter only to derivatives in the data."""
        p = len(self.basis)
        below = abs2(self.columns[:, p:, p:]).sum((1, 2)) @ self.counts
        return self._replace(columns=self.columns[:, :p], rest=self.rest + model.total(below))


def _triangle(A: Array) -> Array:
    return compress(Rows(A, jnp.zeros_like(A[:, 0]))).R[:-1]


def _invertible_root(A: Array, eps: float) -> Array:
    """The triangle of A, and of a row as large as its columns for each direction that it lacks."""
    R = linalg.qr(A)[1]
    sizes = jnp.where(R.any(0), length(R.T), 1)
    values, vectors = linalg.svd(R / sizes)
    lacking = jnp.where(values[:, None] < 32 * eps, hermitian(vectors) * sizes, 0)
    return linalg.qr(jnp.concatenate([R, lacking]))[1]


def gather(data: Data, model: Model) -> Pool:
    X, y, size, p = data.X, data.y, model.total(data.live.sum()), data.X.shape[-1]
    counts, scatter = data.live, []
    if len(X) < len(y):  # one design: the responses matter only through their mean and scatter
        counts = data.live.sum(keepdims=True)
        mean = y.sum(0, keepdims=True) / jnp.maximum(counts, 1)
        scatter = [
            _triangle((y - mean) * data.live[:, None]).T[None] / jnp.sqrt(jnp.maximum(counts, 1))
        ]
        y = mean

    fixed = lax.stop_gradient(X * jnp.sqrt(counts / size)[:, None, None]).reshape(-1, p)
    pooled = _triangle(fixed)
    if model.axes:  # each device puts its triangle in a slot of its own
        slots = jnp.arange(lax.axis_size(model.axes)) == lax.axis_index(model.axes)
        pooled = _triangle(model.total(slots[:, None, None] * pooled).reshape(-1, p))
    blocks = [block for block in jnp.split(pooled, [model.given], axis=1) if block.size]
    root = block_diag(*(_invertible_root(block, model.eps) for block in blocks))
    basis = linalg.upper_inverse(root)
    gram = hermitian(pooled @ basis) @ (pooled @ basis)
    learned = jnp.arange(p) >= model.given
    values, vectors = linalg.eigh(jnp.where(learned[:, None] == learned, gram, 0))
    unseen = (vectors * (values < 0.5)) @ hermitian(vectors)

    X = X @ (basis - basis @ unseen)
    moment = model.total(jnp.einsum("b,bnp,bn->p", counts / size, jnp.conj(X), y))
    centre = lax.stop_gradient(jnp.where(learned, moment, 0))
    columns = jnp.concatenate([X, (y - X @ centre)[..., None], *scatter], axis=-1)
    return Pool(
        columns, counts, size, jnp.zeros(()), data.nobs, data.logdet, basis, root, centre, unseen
    )


class Evaluation(NamedTuple):
    deviance: Array  # −2 log evidence, or −log evidence for complex data
    scale: Array
    mean: Array  # of the learned coefficients, in the pool's columns
    mean_root: Array  # W, with WᴴW the covariance of that mean at unit scale
    information: Array  # the mean of XᴴS⁻¹X over the problems, for the varying columns


def evaluate(
    prior: Array, scale: Array | None, pool: Pool, model: Model, smooth: bool = False
) -> Evaluation:
    """At a prior relative to the scale. The mean is profiled out, and so is a scale of None.

    Unless `smooth`, only the first derivative in the prior and scale exists, and it is cheap.
    """
    p, q = len(pool.basis), model.varying
    if model.axes:  # the same value, whose gradient is then that of the whole pool on every device
        prior = lax.pmean(prior, model.axes)
    grams, logdets = (marginal.grams if smooth else marginal.constant_grams)(
        prior[None], pool.columns
    )
    gram, logdet = jnp.tensordot(pool.counts.astype(grams.dtype), grams, 1), pool.counts @ logdets
    information = gram[:q, :q]
    if not smooth:
        # With S = I + XPXᴴ, dS⁻¹ = −S⁻¹X dP XᴴS⁻¹ and d log det S = tr(XᴴS⁻¹X dP).
        change, rows = prior - lax.stop_gradient(prior), grams[:, :q]
        logdet += jnp.real(jnp.vdot(information, change))
        gram -= jnp.einsum(
            "bia,bic->ac",
            jnp.conj(rows) * pool.counts[:, None, None],
            jnp.einsum("ij,bjc->bic", change, rows),
        )
    gram, logdet, information = model.total((gram, logdet, information))

    learned = slice(model.given, p)
    inverse = inverse_root((gram[:p, :p] + pool.unseen)[learned, learned])
    mean = hermitian(inverse) @ (inverse @ gram[learned, p])
    rss = pool.rest + real_diagonal(gram)[p:].sum() - jnp.real(jnp.vdot(gram[learned, p], mean))
    dimension = pool.nobs
    if model.reml:
        dimension -= jnp.round(real_diagonal(jnp.eye(p) - pool.unseen)[learned].sum())
        logdet += 2 * jnp.log(abs(jnp.diag(pool.root))[learned] / real_diagonal(inverse)).sum()
    scale = rss / dimension if scale is None else scale
    total = deviance(logdet + pool.logdet, rss, dimension, scale, jnp.iscomplexobj(gram))
    return Evaluation(
        total, scale, mean, inverse, hermitian_part(lax.stop_gradient(information)) / pool.size
    )


def deviance(logdet: Array, rss: Array, dimension: Array, scale: Array, is_complex: bool) -> Array:
    return logdet + rss / scale + dimension * jnp.log((1 if is_complex else 2) * math.pi * scale)
