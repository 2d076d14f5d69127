"""Derivatives against autodiff of the dense formulas, and against finite differences."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Isotropic, Precision
from jaxest.core import route
from tests.references import assert_close, definite, dense_gls, dense_lmmse, line, normal

N, P = 5, 2


def hermitian_part(a):
    return (a + a.conj().T) / 2


def ar_matrix(ar, size):
    lags = np.subtract.outer(range(size), range(size))
    a = ar.coefs[0]
    return ar.var / (1 - abs(a) ** 2) * jnp.where(lags >= 0, a, a.conj()) ** abs(lags)


def example(kind, rng, size, dtype):
    """A covariance, and its matrix as a function of it."""
    matrix = definite(rng, size, dtype=dtype)
    return {
        "isotropic": (Isotropic(np.float64(0.7)), lambda c: c.var * jnp.eye(size)),
        "diagonal": (Diagonal(rng.uniform(0.5, 2, size)), lambda c: jnp.diag(c.var)),
        "dense": (Dense(matrix), lambda c: hermitian_part(c.matrix)),
        "factor": (Factor(matrix), lambda c: c.L @ c.L.conj().T),
        "precision": (Precision(matrix), lambda c: jnp.linalg.inv(hermitian_part(c.matrix))),
        "ar": (AR(matrix[0, 1:2] / 2, np.float64(0.7)), lambda c: ar_matrix(c, size)),
    }[kind]


def along(arguments, rng):
    """The arguments as a function of two real steps in random directions."""
    moves = [
        jax.tree.map(lambda x: normal(rng, *np.shape(x), dtype=x.dtype), arguments) for _ in "ab"
    ]
    return lambda t: jax.tree.map(lambda x, a, b: x + t[0] * a + t[1] * b, arguments, *moves)


def real_vector(values):
    flat = ravel_pytree(jax.tree.map(lambda x: x + 0j, values))[0]
    return jnp.concatenate([flat.real, flat.imag])


def assert_same_derivatives(ours, theirs, arguments, rng, order=1, tolerance=1e-9):
    """Reverse mode, and at second order forward over that, of a random mix of the results."""
    path = along(arguments, rng)
    mix = normal(rng, len(jax.eval_shape(lambda: real_vector(theirs(*arguments)))))
    derivative = jax.grad if order == 1 else jax.hessian
    results = [
        jax.jit(derivative(lambda t, f=f: mix @ real_vector(f(*path(t)))))(jnp.zeros(2))
        for f in (ours, theirs)
    ]
    assert np.isfinite(results[1]).all()
    assert_close(*results, tolerance)


def readings(fit, new, *names):
    return [
        fit.coef,
        fit.cov,
        fit.rss,
        fit.stderr,
        fit.mse,
        fit.predict(new),
        fit.predict_var(new),
        *(getattr(fit, n) for n in names),
    ]


def dense_readings(fit, new, *names, scale=1):
    cov = scale * fit["cov"]
    variances, at_new = jnp.diag(cov).real, jnp.diag(new @ cov @ new.conj().T).real
    return [
        fit["coef"],
        cov,
        fit["rss"],
        jnp.sqrt(variances),
        variances.sum(),
        new @ fit["coef"],
        at_new,
        *(fit[n] for n in names),
    ]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("kind", "dtype", "order"),
    [
        ("isotropic", "f8", 2),
        ("diagonal", "c16", 1),
        pytest.param("dense", "f8", 2, marks=pytest.mark.exhaustive),
        ("dense", "c16", 1),
        ("factor", "c16", 1),
        ("precision", "c16", 1),
        pytest.param("ar", "c16", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_lmmse(rng, kind, dtype, order):
    (noise, S), (prior, C) = example(kind, rng, N, dtype), example(kind, rng, P, dtype)
    X, y, mean, new = (normal(rng, *shape, dtype=dtype) for shape in [(N, P), (N,), (P,), (1, P)])
    assert_same_derivatives(
        lambda X, y, noise, prior, mean, new: readings(
            jaxest.lmmse(X, y, noise=noise, prior=prior, prior_mean=mean), new, "log_evidence"
        ),
        lambda X, y, noise, prior, mean, new: dense_readings(
            dense_lmmse(X, y, S(noise), C(prior), mean, jnp), new, "log_evidence"
        ),
        (X, y, noise, prior, mean, new),
        rng,
        order,
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("dtype", "order", "count"),
    [pytest.param("c16", 2, 1, marks=pytest.mark.exhaustive), ("f8", 1, 16)],
)
def test_weighted_least_squares(rng, dtype, order, count):
    X, y, new = (normal(rng, *shape, dtype=dtype) for shape in [(N, P), (count, N), (1, P)])

    def dense(X, y, w, new):
        fit = dense_gls(X, y, jnp.diag(1 / w), jnp)
        fit["r2"] = 1 - fit["rss"] / dense_gls(jnp.ones((N, 1)), y, jnp.diag(1 / w), jnp)["rss"]
        return dense_readings(fit, new, "r2", scale=fit["rss"] / (N - P))

    assert_same_derivatives(
        lambda X, y, w, new: readings(jaxest.wls(X, y, weights=w), new, "r2"),
        jax.vmap(dense, (None, 0, 0, None)),
        (X, y, rng.uniform(0.5, 2, y.shape), new),
        rng,
        order,
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "order"), [("c16", 1), ("f8", 2)])
def test_a_design_per_problem_with_gaps(rng, dtype, order):
    """Enough problems for the CPU's kernel of gradients."""
    X, y, w = (
        normal(rng, 9, N + 1, P, dtype=dtype),
        normal(rng, 9, N + 1, dtype=dtype),
        np.arange(1.0, N + 2),
    )

    def ours(X, y):
        fit = jaxest.wls(X.at[:, 0, 0].set(np.nan), y, weights=w, nan_policy="omit")
        return fit.coef, fit.rss, fit.cov

    def dense(X, y):
        fit = dense_gls(X[1:], y[1:], np.diag(1 / w[1:]), jnp)
        return fit["coef"], fit["rss"], fit["cov"] * fit["rss"] / (N - P)

    assert_same_derivatives(ours, jax.vmap(dense), (X, y), rng, order)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("p", "diagonal"), [(3, True), (3, False), pytest.param(90, True, marks=pytest.mark.exhaustive)]
)
def test_singular_prior(rng, p, diagonal):
    v = normal(rng, p) * (np.arange(p) > 0)
    prior, C = (
        (Diagonal(v**2), lambda c: jnp.diag(c.var))
        if diagonal
        else (Dense(np.outer(v, v)), lambda c: hermitian_part(c.matrix))
    )

    def ours(X, y, prior):
        fit = jaxest.lmmse(X, y, noise=0.5, prior=prior)
        return fit.coef, fit.cov, fit.log_evidence, fit.mse

    def theirs(X, y, prior):
        fit = dense_lmmse(X, y, 0.5 * jnp.eye(N), C(prior), jnp.zeros(p), jnp)
        return fit["coef"], fit["cov"], fit["log_evidence"], jnp.trace(fit["cov"])

    assert_same_derivatives(
        ours,
        theirs,
        (normal(rng, N, p), normal(rng, N), prior),
        rng,
        2 if p == 3 and diagonal else 1,
    )


@pytest.mark.usefixtures("x64")
def test_constant_rank_against_finite_differences(rng):
    path = along(
        (normal(rng, N, 2, dtype=complex), normal(rng, 2, 3, dtype=complex), normal(rng, N)), rng
    )

    def results(t):
        left, right, y = path(t)
        fit = jaxest.lse(left @ right, y)
        return real_vector((fit.coef, fit.rss, fit.predict_var(right), fit.cov[0, 1]))

    step = jnp.array([1e-6, 0])
    expected = (results(step) - results(-step)) / 2e-6
    assert_close(jax.jit(jax.jacfwd(results))(jnp.zeros(2))[:, 0], expected, 1e-7)


def test_gradient_in_a_design_with_a_residual():
    gradient = jax.grad(lambda X: jaxest.lse(X, np.array([1.0, 2, 3])).coef.sum())(jnp.eye(3, 2))
    assert_close(gradient, [[-1, -2], [-1, -2], [3, 3]], 1e-6)


def test_perfect_fit():
    X = line(jnp.arange(5.0))
    for y in X @ jnp.array([0.1, 0.7]), jnp.zeros(5):
        assert not jax.grad(lambda y: jaxest.lse(X, y).stderr.sum())(y).any()
    hessian = jax.jit(jax.hessian(lambda y: jaxest.lse(X, y).rss))(jnp.zeros(5))
    assert_close(hessian, 2 * (np.eye(5) - X @ np.linalg.pinv(X)), 1e-5)


def test_a_weight_of_zero_can_come_back():
    X, y, w = line(np.arange(4.0)), np.array([1.0, 3, 2, 9]), np.array([1.0, 1, 1, 0])
    expected = (
        jaxest.wls(X, y, weights=w + 1e-7 * (w == 0)).coef - jaxest.wls(X, y, weights=w).coef
    ) / 1e-7
    assert_close(
        jax.jacrev(lambda w: jaxest.wls(X, y, weights=w).coef)(jnp.asarray(w))[:, 3], expected, 1e-5
    )


def test_hard_problems_in_single_precision(rng):
    """Calendar years under a weak prior, where the textbook derivatives cancel completely."""
    X = line(2000 + 3 * normal(rng, 200)).astype(np.float32)
    y = (X @ [-50, 0.03] + 0.01 * normal(rng, 200)).astype(np.float32)

    def loss(y, log_var):
        fit = jaxest.lmmse(X, y, noise=1e-4, prior=Diagonal(jnp.exp(log_var)))
        return fit.log_evidence, fit.coef[1]

    arguments = y, np.log(np.array([1e4, 1], np.float32))
    single = jax.jit(jax.jacrev(loss, (0, 1)))(*arguments)
    with jax.enable_x64(True):
        double = jax.jit(jax.jacrev(loss, (0, 1)))(*(a.astype(float) for a in arguments))
    for actual, expected in zip(jax.tree.leaves(single), jax.tree.leaves(double), strict=True):
        assert_close(actual, expected, 2e-3)


@pytest.mark.parametrize("estimator", ["lse", "wls", "lmmse"])
def test_failed_problems_add_nothing_to_shared_gradients(rng, estimator):
    X, y, w = normal(rng, 9, N, P), normal(rng, 9, N), rng.uniform(0.5, 2, N)
    y[0, 0], X[1, 2, 1], y[2] = np.nan, np.inf, 0
    where = np.arange(9)[:, None].repeat(N, 1) != 3

    def loss(shared, X, y, where):
        gain, w, var, new = shared
        if estimator == "lse":  # one design, so that the responses are projected
            fit = jaxest.lse(gain * X[-1], y, scale=var)
        elif estimator == "wls":
            fit = jaxest.wls(X + gain, y + gain, weights=w, where=where)
        else:
            fit = jaxest.lmmse(X + gain, y, noise=Dense(jnp.diag(w)), prior=var, prior_mean=new[0])
        extra = fit.log_evidence if estimator == "lmmse" else fit.rss
        values = (
            (fit.coef**2 + fit.stderr).sum(-1)
            + fit.mse
            + extra
            + (fit.predict(new) + fit.predict_var(new))[:, 0]
        )
        return jnp.where(fit.ok, values, 0).sum(), fit.ok

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    shared = 1.0, w, 2.0, normal(rng, 1, P)
    with_failures, ok = gradient(shared, X, y, where)
    assert 0 < (~ok).sum() < 4
    # The same batch with each failed problem replaced by the last, whose share is then taken out.
    index = np.where(ok, np.arange(9), 8)
    replaced, last = (gradient(shared, X[i], y[i], where[i])[0] for i in (index, np.full(9, 8)))
    expected = ravel_pytree(replaced)[0] - (~ok).sum() / 9 * ravel_pytree(last)[0]
    assert_close(ravel_pytree(with_failures)[0], expected, 1e-4)


@pytest.mark.skipif(
    not route.choose(jax.default_backend(), (), False).on_cpu,
    reason="the portable route forms each problem's Q, a chunk at a time",
)
def test_backward_pass_does_not_copy_a_shared_design():
    X, w = jnp.ones((200, 12)), jnp.ones((5000, 200))

    def loss(X, y, w):
        fit = jaxest.wls(X, y, weights=w)
        return fit.coef.sum() + fit.stderr.sum()

    plan = jax.jit(jax.grad(loss, (0, 1, 2))).lower(X, w, w).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 12 * w.nbytes


def slope(X, y, w):
    fit = jaxest.wls(X, y, weights=w)
    return fit.coef[1] + fit.stderr[1]


def dense_slope(X, y, w):
    fit = dense_gls(X, y, jnp.diag(1 / w), jnp)
    return fit["coef"][1] + jnp.sqrt(fit["cov"][1, 1] * fit["rss"] / (N - P))


def scanned(f):
    return lambda X, y, w: jax.lax.scan(
        lambda total, y: (total + f(X, y, w * (1 + total**2)), None), 0.0, y
    )[0]


COMPOSITIONS = {
    "nested vmap": lambda f, X, y, w: jax.vmap(jax.vmap(jax.jit(f), (None, 0, None)), (2, None, 0))(
        jnp.stack([X, X + 1], 2), y, y[:2] ** 2 + 1
    ),
    "vmap of grad": lambda f, X, y, w: jax.vmap(jax.grad(jax.checkpoint(f), 2), (None, 0, None))(
        X, y, w
    ),
    "hessian of scan": lambda f, X, y, w: jax.hessian(scanned(f), 2)(X, y[:2], w),
    "export": lambda f, X, y, w: jax.export.export(jax.jit(jax.grad(f)))(X, y[0], w).call(
        X, y[0], w
    ),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_under_strict_promotion(rng, name):
    arrays = [jnp.asarray(a) for a in (normal(rng, N, P), normal(rng, 8, N), rng.uniform(1, 2, N))]
    expected = jax.jit(lambda *a: COMPOSITIONS[name](dense_slope, *a))(*arrays)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(jax.jit(lambda *a: COMPOSITIONS[name](slope, *a))(*arrays), expected, 1e-4)


def test_equal_shapes_never_retrace(rng, monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(
        jaxest.model.estimates,
        "estimate",
        chex.assert_max_traces(jaxest.model.estimates.estimate, n=1),
    )
    for noise in 0.5, 2.0:
        X = jnp.asarray(normal(rng, N, P))
        assert jaxest.lmmse(X, X[:, 0], noise=noise, prior=Diagonal([1, noise])).ok


def test_a_double_design_with_one_ill_conditioned_problem(rng):
    X, y = normal(rng, 64, 12, 2), normal(rng, 64, 12, dtype=np.float32)
    X[..., 0] = 1
    X[0, :, 1] += 2000
    gradient = jax.grad(lambda y: jaxest.lse(X, y).coef[:, 1].sum())(y)
    assert_close(gradient, np.linalg.pinv(X)[:, 1], 1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_gradients_of_data_whose_squares_leave_the_range(rng, shared):
    X, y = normal(rng, 1 if shared else 16, 12, 2), normal(rng, 16, 12)
    w = rng.uniform(1, 2, y.shape)
    y[0, 0] = np.nan

    def loss(X, y, w):
        return jnp.nansum(jaxest.wls(X, y, weights=w).coef)

    # By the formulas, without the first problem.
    WX = w[..., None] * X
    v, coef = (np.linalg.solve(X.mT @ WX, b) for b in (np.ones((2, 1)), WX.mT @ y[..., None]))
    Xv, r = (X @ v)[1:], (y[..., None] - X @ coef)[1:]
    dX = w[1:, :, None] * (r * v[1:].mT - Xv * coef[1:].mT)
    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))
    for size in 1, 1e25, 1e-25:
        found = [np.asarray(a, float) for a in gradient(X * size, y * size, w)]
        assert_close(found[0][-15:] * size, dX.sum(0)[None] if shared else dX, 1e-4)
        assert_close(found[1][1:] * size, w[1:] * Xv[..., 0], 1e-4)
        assert_close(found[2][1:], (r * Xv)[..., 0], 1e-4)


def test_scaling_tiny_columns_does_not_overflow_an_excluded_row(rng):
    X, y, dy = normal(rng, 6, 2), normal(rng, 6), normal(rng, 6)
    given, where = np.where(np.arange(6)[:, None] > 0, 1e-12 * X, 1e37), np.arange(6) > 0

    def coef(y):
        return jaxest.lse(jnp.asarray(given), y, where=where).coef

    found = jax.jvp(coef, (jnp.asarray(y),), (jnp.asarray(dy),))[1]
    assert_close(1e-12 * found, np.linalg.lstsq(X[1:], dy[1:])[0], 1e-4)
