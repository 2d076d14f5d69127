"""That the benchmark runs and checks its answers. Nothing here depends on a time."""

import json

import numpy as np
import pytest

from jaxest.benchmark import answers, measure
from jaxest.cli import bench, main
from tests.references import line, normal


def test_every_answer_is_checked_on_its_own_scale(rng):
    X = line(2000 + 10 * normal(rng, 300, 20)).astype("f4")
    y = (X[..., 1] + normal(rng, 300, 20)).astype("f4")
    answer = answers.least_squares(X, y)
    Q, R = np.linalg.qr(X)
    by_qr = np.linalg.solve(R, Q.mT @ y[..., None])[..., 0]
    assert answer.errors(by_qr)[1]
    by_qr[-1] = 0
    assert not answer.errors(by_qr)[1]
    assert not answer.errors(np.linalg.solve(X.mT @ X, X.mT @ y[..., None])[..., 0])[1]


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "copy_bandwidth", lambda: 1e9)
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "peak_bytes", lambda _: (0, 0))  # it compiles once more
    arguments = ["bench", "--shape", "40,9,2", "--json", str(path := tmp_path / "run.json")]
    assert not main(arguments)
    results = json.loads(path.read_text())["results"]
    assert [result["suite"] for result in results] == ["lse", "wls", "lmmse", "gradient"]
    assert all(own["accurate"] for result in results for own in result["contenders"])
    assert capsys.readouterr().out.count("40×9×2") == 4

    monkeypatch.setattr(bench, "KINDS", ["lse"])
    monkeypatch.setattr(answers.Answer, "errors", lambda *_: (1.0, False))
    assert main(arguments) == 1 and "WRONG" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["bench", "--shape", "10,2,3"])
