import errno
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxest
from jaxest.cli import main
from tests.references import assert_close, assert_each_close, normal


@pytest.fixture
def data(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = normal(rng, 8, 2), normal(rng, 8, 30)
    y[0, 0] = np.nan
    np.save("X.npy", X.astype(">f8"))
    np.save("y.npy", np.asfortranarray(y))
    return X, y


def fit(*options, y="y.npy"):
    return main(["fit", "X.npy", y, "--out", "out", "--axis", "0", *options])


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_results_are_written_and_kept(data, tmp_path, capsys):
    X, y = data
    assert fit("--cov") == 0
    assert capsys.readouterr().out.split() == ["OK", "29", "NONFINITE", "1"]
    assert_close(np.load("out/coef.npy")[1:], np.linalg.lstsq(X, y[:, 1:])[0].T)
    before = listing(tmp_path / "out")
    assert fit("--omit-nan") == 1 and "--overwrite" in capsys.readouterr().err
    assert fit("--overwrite", y="out/coef.npy") == 1 and "is an input" in capsys.readouterr().err
    assert listing(tmp_path / "out") == before

    np.save("prior.npy", [1, 2])
    np.save("w.npy", w := np.arange(8.0))
    assert fit("--overwrite", "--prior", "prior.npy", "--noise", "2", "--weights", "w.npy") == 0
    expected = jaxest.lmmse(X, y, axis=0, noise=2, prior=jaxest.Diagonal([1, 2]), weights=w)
    assert_close(np.load("out/log_evidence.npy"), expected.log_evidence)
    assert not {"cov.npy", "r2.npy"} & set(listing(tmp_path / "out"))


def test_tuned_prior(data):
    assert fit("--tune", "isotropic", "--per-problem", "--omit-nan") == 0
    tuned = jaxest.tune_prior(*data, axis=0, pooled=False, nan_policy="omit")
    assert_close(np.load("out/prior_cov.npy"), tuned.prior_cov)
    assert_close(np.load("out/coef.npy"), tuned.fit.coef)


@pytest.mark.parametrize("limit", [100, 600, 1024])
def test_a_write_that_fails_in_any_byte_leaves_the_earlier_results(data, tmp_path, capsys, limit):
    resource = pytest.importorskip("resource")
    fit("--cov")
    before, limits = listing(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        status = fit("--overwrite", "--omit-nan", "--cov")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot write" in capsys.readouterr().err
    assert listing(tmp_path / "out") == before


@pytest.mark.parametrize("failing", [3, 15])
def test_a_move_that_fails_is_undone(data, tmp_path, monkeypatch, failing):
    fit()
    before, replace, calls = listing(tmp_path / "out"), Path.replace, itertools.count()

    def sometimes(source, target):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", sometimes)
    assert fit("--overwrite", "--omit-nan") == 1 and listing(tmp_path / "out") == before


def test_ctrl_c_while_writing_leaves_the_earlier_results(data, tmp_path):
    fit()
    before = listing(tmp_path / "out")
    script = (
        "import os, signal, jaxest.cli; os.fsync = lambda _: signal.raise_signal(signal.SIGINT);"
        "jaxest.cli.main('fit X.npy y.npy --out out --axis 0 --overwrite --omit-nan'.split())"
    )
    stopped = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (stopped.returncode, stopped.stderr) == (130, "jaxest: interrupted\n")
    assert listing(tmp_path / "out") == before


def test_a_run_in_which_every_problem_fails(data, tmp_path, capsys):
    fit()
    before = listing(tmp_path / "out")
    np.save("nan.npy", np.full((8, 3), np.nan))
    assert fit("--overwrite", y="nan.npy") == 1 and "3 NONFINITE" in capsys.readouterr().err
    assert listing(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(path.with_name("y.npy").read_bytes()[:300]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "not a whole .npy"),
        (lambda path: np.save(path, np.array([{}])), "Python objects"),
        (lambda path: np.save(path, np.ones((5, 3))), "the 8 rows of X"),
    ],
)
def test_a_bad_file_gets_one_line(data, tmp_path, capsys, make, message):
    make(tmp_path / "bad.npy")
    assert fit(y="bad.npy") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.glob("out/*"))


def test_demo_states_the_errors_that_it_makes(capsys):
    assert main(["demo", "--problems", "50000"]) == 0
    rows = np.array(
        [line.split()[-2:] for line in capsys.readouterr().out.splitlines()[2:6]], float
    )
    assert_each_close(rows[:, 0], rows[:, 1], 0.03)
    assert rows[0, 1] > rows[1, 1] > rows[3, 1] and rows[3, 1] < 1.02 * rows[2, 1]


def test_import_loads_no_extra_and_starts_no_device():
    """The number of devices cannot be set once one has started."""
    script = (
        "import sys, jax, jaxest; jax.config.update('jax_num_cpu_devices', 2);"
        "extras = {'xarray', 'dask', 'pandas', 'narwhals', 'tqdm', 'scipy.special'};"
        "print(*extras & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_ctrl_c_while_the_command_loads(tmp_path):
    """A stand-in for JAX raises the signal, and swallows whatever exception that may become."""
    (tmp_path / "jax.py").write_text(
        "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept BaseException: pass"
    )
    stopped = subprocess.run(
        [sys.executable, "-m", "jaxest", "demo"], cwd=tmp_path, capture_output=True
    )
    assert (stopped.returncode, stopped.stderr) == (-signal.SIGINT, b"")
