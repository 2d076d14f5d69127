"""Container × argument × entry point, with shuffled labels: matched or refused, never ignored."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Isotropic, Precision
from tests.references import assert_close, definite, dense_lmmse, normal

LABELS = {
    "sample": [f"s{i}" for i in range(6)],
    "term": ["one", "area", "rooms"],
    "gene": ["g2", "g0", "g3", "g1"],
}
rng = np.random.default_rng(0)
X, Y, W = normal(rng, 6, 3), normal(rng, 4, 6), rng.uniform(1, 2, (4, 6))
S, P, MEAN, VAR = definite(rng, 6), definite(rng, 3), normal(rng, 3), rng.uniform(1, 2, 4)


def as_xarray(values, dims):
    own = [f"{dim}_2" if dim in dims[:i] else dim for i, dim in enumerate(dims)]
    return xr.DataArray(values, {name: LABELS[dim] for name, dim in zip(own, dims, strict=True)})


def as_polars(array):
    return pl.DataFrame(array.values, array[array.dims[1]].values.tolist(), orient="row")


# Each keeps the labels of the axes in its set. A matrix's are 0 and 1, and a vector's is -1.
CONTAINERS = {
    "xarray": (lambda array: array, {-1, 0, 1}),
    "pandas": (lambda array: array.to_pandas(), {-1, 0, 1}),
    "polars": (as_polars, {1}),
    "arrow": (lambda array: pa.table(as_polars(array).to_dict(as_series=False)), {1}),
    "dict": (
        lambda array: {k: array[..., j].values for j, k in enumerate(array[array.dims[-1]].values)},
        {-1, 1},
    ),
}
FRAME_X, FRAME_Y = (
    as_xarray(*a).to_pandas() for a in [(X, ["sample", "term"]), (Y, ["gene", "sample"])]
)


def posterior(**keywords):
    return jaxest.lmmse(**{"X": FRAME_X, "y": FRAME_Y, "noise": 1, "prior": 1} | keywords).coef


def summary():
    return jaxest.summarize(FRAME_X, FRAME_Y)


def fit():
    return jaxest.lse(FRAME_X, FRAME_Y)


def in_xarray(**keywords):
    given = {"X": FRAME_X, "y": as_xarray(Y, ["gene", "sample"]), "noise": 1, "prior": 1}
    return jaxest.xarray.lmmse(**given | keywords, dim="sample").coef.values


ROWS, PAIR, BATCH = ["sample"], ["term", "term"], ["gene", "sample"]
DESIGN = X, ["sample", "term"]
# The call, and the values and dimensions of its argument.
ARGUMENTS = {
    "weights": (lambda a: posterior(weights=a), W, BATCH),
    "a vector of weights": (lambda a: jaxest.wls(FRAME_X, Y, weights=a).coef, W[0], ROWS),
    "where": (lambda a: posterior(where=a), W > 1.2, BATCH),
    "scale": (lambda a: jaxest.lse(X, FRAME_Y, scale=a).stderr, VAR, ["gene"]),
    "isotropic noise": (lambda a: posterior(noise=Isotropic(a)), VAR, ["gene"]),
    "diagonal noise": (lambda a: posterior(noise=Diagonal(a)), W, BATCH),
    "dense noise": (lambda a: posterior(noise=Dense(a)), S, ROWS * 2),
    "sum": (lambda a: posterior(noise=Isotropic(a) + Factor(X)), VAR, ["gene"]),
    "autoregression": (lambda a: posterior(noise=AR([0.5], a)), VAR, ["gene"]),
    "diagonal prior": (lambda a: posterior(prior=Diagonal(a)), W[:, :3], ["gene", "term"]),
    "dense prior": (lambda a: posterior(prior=Dense(a)), P, PAIR),
    "precision": (lambda a: jaxest.mse(FRAME_X, prior=Precision(a)), P, PAIR),
    "prior mean": (lambda a: posterior(prior_mean=a), MEAN, ["term"]),
    "gain": (lambda a: jaxest.gain(FRAME_X, prior=Diagonal(a)), W[0, :3], ["term"]),
    "leave one out": (lambda a: jaxest.leave_one_out(X, FRAME_Y, weights=a).residual, W, BATCH),
    "rolling": (lambda a: jaxest.rolling(X, FRAME_Y, window=6, weights=a).coef[:, -1], W, BATCH),
    "predict": (lambda a: fit().predict(a), X[:2, :], [None, "term"]),
    "predict_var": (lambda a: fit().predict_var(a), X[:2], [None, "term"]),
    "contrast": (lambda a: fit().contrast(a).t, MEAN, ["term"]),
    "f_test": (lambda a: fit().f_test(a).statistic, X[:2], [None, "term"]),
    "update's X": (lambda a: summary().update(a, W[:, :2]).lse().coef, X[:2], [None, "term"]),
    "update's y": (lambda a: summary().update(FRAME_X, a).lse().coef, W, BATCH),
    "forget": (lambda a: summary().update(X, Y, a).lse().coef, 1 / VAR, ["gene"]),
    "merge's X": (
        lambda a: summary().merge(jaxest.summarize(a, W[:, :2])).lse().coef,
        X[:2],
        [None, "term"],
    ),
    "merge's y": (lambda a: summary().merge(jaxest.summarize(FRAME_X, a)).lse().coef, W, BATCH),
    "a summary's prior": (lambda a: summary().lmmse(prior=Dense(a)).coef, P, PAIR),
    "xarray's prior": (lambda a: in_xarray(prior=Dense(a)), P, PAIR),
    "xarray's mean": (lambda a: in_xarray(prior_mean=a), MEAN, ["term"]),
    "xarray's weights": (lambda a: in_xarray(weights=a), W[0], ROWS),
}
LABELS[None] = ["first", "second"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("argument", ARGUMENTS)
def test_shuffled_labels(container, argument):
    (call, values, dims), (convert, labelled) = ARGUMENTS[argument], CONTAINERS[container]
    array, expected = as_xarray(values, dims) if dims[0] else None, call(values)
    if array is None:
        array = xr.DataArray(values, {"new": LABELS[None], "term": LABELS["term"]})
    for axis in labelled & ({-1} if len(dims) == 1 else {0, 1}):
        assert_close(call(convert(array)), expected)
        # The names of a matrix's columns hold for its rows too, unless those have their own.
        moved = array.dims if len(set(dims)) == 1 and 0 not in labelled else [array.dims[axis]]
        shuffled = convert(array.roll(dict.fromkeys(moved, 1), roll_coords=True))
        renamed = convert(
            array.assign_coords({array.dims[axis]: np.arange(array.shape[axis]).astype(str)})
        )
        if dims[axis] == "sample":
            with pytest.raises(ValueError, match="on their rows"):
                call(shuffled)
        elif dims[axis] is not None:
            assert_close(call(shuffled), expected)
            with pytest.raises(ValueError, match="lacks|has the"):
                call(renamed)


def test_the_reference_agrees_with_the_dense_formulas():
    prior, mean = as_xarray(P, PAIR).to_pandas().iloc[::-1], pd.Series(MEAN, LABELS["term"])[::-1]
    expected = dense_lmmse(X, Y[1], np.eye(6), P, MEAN)["coef"]
    assert_close(posterior(prior=Dense(prior), prior_mean=mean)[1], expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxest.lse(FRAME_X, FRAME_Y.iloc[:, ::-1]),
        lambda: jaxest.lse(FRAME_X, pl.from_pandas(FRAME_Y)[:, ::-1]),
        lambda: jaxest.lse(as_xarray(*DESIGN), as_xarray(Y, BATCH)[:, ::-1]),
        lambda: jaxest.lse(FRAME_X, [FRAME_Y.iloc[0, ::-1]] * 2),
        lambda: jaxest.lse(FRAME_X, Y[0], groups=pd.Series(np.arange(6) % 2, FRAME_X.index)[::-1]),
        lambda: jaxest.lse(pd.DataFrame(X), pd.Series(Y[0], LABELS["sample"])),
        lambda: jaxest.lse(pd.DataFrame(X), pd.DataFrame(Y).iloc[:, ::-1]),
        lambda: jaxest.mse(FRAME_X, true_noise=Factor(FRAME_X[::-1])),
        lambda: jaxest.tune_prior(FRAME_X, FRAME_Y.iloc[:, ::-1]),
        lambda: jaxest.lse(FRAME_X[["one"]], Y[0], groups=np.arange(6) % 2).predict(
            FRAME_X, groups=pd.Series(np.arange(6) % 2, FRAME_X.index)[::-1]
        ),
    ],
)
def test_rows_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match="on their rows"):
        call()


def test_a_dimension_has_one_role():
    y = xr.DataArray(np.ones((4, 4, 6)), dims=("lat", "lon", "time"))
    for keywords in (
        {"weights": y.transpose("lon", "lat", "time")},
        {"noise": Isotropic(y[:, 0, 0])},
    ):
        with pytest.raises(ValueError, match="dimension 'l.*jaxest.xarray"):
            jaxest.wls(X, y, **keywords)


def test_default_numbers_are_no_labels():
    expected, years = np.linalg.lstsq(X, Y.T)[0].T, np.arange(2001, 2007)
    for y in FRAME_Y, pd.DataFrame(Y, columns=years), xr.DataArray(Y, {"t": years}, ("g", "t")):
        assert_close(jaxest.lse(pd.DataFrame(X), y).coef, expected)
    assert jaxest.lse(pd.DataFrame(X), Y).terms is jaxest.lse(pl.DataFrame(X), Y).terms is None
    assert_close(fit().predict(pd.DataFrame(X)), expected @ X.T)
    assert_close(fit().contrast(pd.Series(MEAN)).estimate, expected @ MEAN)
    assert_close(
        jaxest.wls(X, FRAME_Y.T, axis=0, weights=pd.DataFrame({"w": 2.0}, FRAME_X.index)).coef,
        expected,
    )


DAYS = pd.date_range("2020-01-01", periods=3)
EQUALS = [
    [
        [3, 1, 2],
        np.uint8([3, 1, 2]),
        np.float32([3, 1, 2]),
        pd.array([3, 1, 2]),
        pl.Series([3, 1, 2]),
    ],
    [
        list("cab"),
        np.array(list("cab")),
        pd.Categorical(list("cab"), list("cba"), ordered=True),
        pd.array(list("cab"), "string[pyarrow]"),
        pl.Series(list("cab"), dtype=pl.Categorical),
        pa.array(list("cab")).dictionary_encode(),
    ],
    [
        DAYS,
        DAYS.as_unit("s"),
        DAYS.values.astype("M8[D]"),
        list(DAYS.date),
        pl.Series(list(DAYS.date)),
    ],
    [
        DAYS.tz_localize("UTC"),
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        pl.Series(DAYS.tz_localize("UTC")),
    ],
    [np.arange(3).astype("m8[h]"), [datetime.timedelta(hours=h) for h in range(3)]],
]


@pytest.mark.parametrize("equals", EQUALS, ids=["numbers", "text", "dates", "zones", "durations"])
def test_equal_labels_in_any_storage(equals):
    ones, y = np.ones((3, 1)), np.array([5.0, 6, 7])
    for labels in equals:
        for others in equals:
            index = pd.Index(
                others.to_numpy()
                if isinstance(others, pl.Series)
                else others.to_pylist()
                if isinstance(others, pa.Array)
                else others
            )
            grouped = jaxest.lse(ones, y, groups=labels, scale=pd.Series(y**2, index)[::-1])
            assert_close(grouped.predict(ones, groups=others), y)
            assert_close(grouped.stderr, grouped.coef)


def test_scales_from_a_groupby_on_an_ordered_categorical():
    size = pd.Categorical(["low", "high"] * 3, ["low", "unused", "high"], ordered=True)
    table = pd.DataFrame({"one": 1, "size": size, "var": [3.0, 12] * 3})
    scales = table.groupby("size", observed=False)["var"].mean()
    grouped = jaxest.lse(table[["one"]], Y[0], groups=table["size"], scale=scales)
    assert grouped.to_frame()["stderr"].round(9).to_dict() == {
        ("high", "one"): 2,
        ("low", "one"): 1,
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit().contrast({"aera": 1}), "'aera', but those of the fit are 'one', 'area'"),
        (lambda: fit().predict(FRAME_X[["one", "area"]]), "lacks the columns 'rooms'"),
        (lambda: posterior(prior=Diagonal({"one": 1})), "lacks the columns 'area', 'rooms'"),
        (lambda: jaxest.lse(X, Y).contrast("area"), "X had no names"),
        (lambda: jaxest.tune_prior(FRAME_X, Y, varying=["aera"]), "those of X are 'one'"),
        (lambda: jaxest.lse(FRAME_X.set_axis(list("aab"), axis=1), Y).contrast("b"), "repeats"),
        (lambda: jaxest.lse({"a": FRAME_X["one"], "b": FRAME_X["area"][::-1]}, Y), "parts of X"),
    ],
)
def test_a_wrong_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arguments_by_name():
    own = fit()
    assert own.terms == summary().update(X, Y).lse().terms == ("one", "area", "rooms")
    assert_close(own.contrast({"area": 1, "rooms": -1}).t, own.contrast([0, 1, -1]).t)
    assert_close(own.f_test(["rooms", {"one": 2}]).statistic, own.f_test(np.eye(3)[::2]).statistic)
    new = {"rooms": [1, 2], "area": 3, "one": 1, "owner": "unused"}
    for rows in new, pd.DataFrame(new), pl.DataFrame(new):
        assert_close(own.predict(rows), own.coef @ [[1, 1], [3, 3], [1, 2]])


def test_varying_by_name():
    named, plain = (jaxest.tune_prior(FRAME_X, FRAME_Y, varying=v) for v in (["rooms"], [2]))
    assert_close(named.prior_cov, plain.prior_cov)
    assert named.fit.to_frame().index[0] == ("g2", "one")


def test_names_and_traces():
    first, second = fit(), jaxest.lse(FRAME_X, FRAME_Y.rename(index=str.upper))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    identity = jax.jit(lambda fit: fit)
    assert identity(first).terms == first.terms
    assert identity(second).to_frame().index[0] == (0, "one")  # and not the first's gene
    weighted = jax.jit(lambda w: jaxest.wls(FRAME_X, FRAME_Y, weights=w).contrast("area"))(W)
    assert weighted.to_frame().index.tolist() == LABELS["gene"]

    def step(carry, row):
        return carry.update(*row), None

    last = jax.lax.scan(step, summary(), (jnp.asarray(X[:, None]), jnp.asarray(Y.T[..., None])))[0]
    assert_close(last.lse().contrast("rooms").estimate, first.coef[:, 2], 1e-5)


def test_the_same_numbers_shuffled_are_labels():
    expected, numbered = np.linalg.lstsq(X, Y.T)[0].T, pd.DataFrame(Y.T)
    with pytest.raises(ValueError, match="on their rows"):
        jaxest.lse(pd.DataFrame(X)[::-1], pd.DataFrame(Y))
    updated = jaxest.summarize(X, numbered, axis=0).update(X, numbered.iloc[:, ::-1])
    assert_close(updated.lse().coef, expected)
    assert_close(jaxest.lse(X, numbered, axis=0, scale=pd.Series(VAR)[::-1]).scale, VAR)
    assert_close(jaxest.lse(pd.DataFrame(X)[[2, 0, 1]], Y).predict(pd.DataFrame(X)), expected @ X.T)


def test_one_named_response_does_not_stand_for_all():
    with pytest.raises(ValueError, match="lacks the problems 'g2', 'g3', 'g1'"):
        jaxest.summarize(X, FRAME_Y.T, axis=0).update(X, FRAME_Y.T[["g0"]])


def test_the_columns_of_groups_match_by_name():
    trips = pd.DataFrame({"start": list("aabb"), "end": list("abab"), "y": [1.0, 2, 3, 4]})
    ones, swapped = np.ones((4, 1)), ["end", "start"]
    own = jaxest.lse(ones, trips["y"], groups=dict(trips[["start", "end"]]))
    assert_close(own.predict(ones, groups=trips[swapped]), trips["y"])
    with pytest.raises(ValueError, match="Put those in one order"):
        scale = trips.groupby(swapped)["y"].mean()
        jaxest.lse(ones, trips["y"], groups=trips[["start", "end"]], scale=scale)


def test_a_matrix_with_names_on_one_side():
    shuffled = pl.from_pandas(as_xarray(P, PAIR).to_pandas().iloc[::-1, ::-1])
    assert_close(posterior(prior=Dense(shuffled)), posterior(prior=Dense(P)))


def test_names_of_terms_in_other_holders():
    assert_close(fit().f_test(FRAME_X.columns[1:]).statistic, fit().f_test(np.eye(3)[1:]).statistic)
    levels = FRAME_X.set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]), axis=1)
    assert_close(jaxest.lse(levels, Y).contrast(("a", 2)).estimate, fit().coef[:, 1])
    assert jaxest.lse(FRAME_X.to_xarray(), Y).terms == fit().terms
