"""A sharded batch stays sharded."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxest
from tests.references import assert_close, normal

MOVES = r"all-gather|all-to-all|collective-permute"


def mesh_of(kind):
    return jax.make_mesh((4,), ("b",), (kind,), devices=jax.devices("cpu"))


@pytest.fixture
def problems(rng):
    X = normal(rng, 64, 6, 2, dtype=np.float32)
    y = (np.einsum("bnp,bp->bn", X, 2 * normal(rng, 64, 2)) + normal(rng, 64, 6)).astype(np.float32)
    return X, y


@pytest.mark.parametrize("shared", [False, True])
def test_eager_calls(problems, shared):
    X, y = problems
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("b"))
    fit = jaxest.lse(X[0] if shared else jax.device_put(X, sharding), jax.device_put(y, sharding))
    for member in fit.coef, fit.stderr, fit.status:
        assert member.sharding.is_equivalent_to(sharding, member.ndim)
    assert_close(fit.stderr, jaxest.lse(X[0] if shared else X, y).stderr, 1e-5)


def loss(var, X, y):
    fit = jaxest.lmmse(X, y, noise=jaxest.Diagonal(jnp.arange(1.0, 7)), prior=var)
    return fit.log_evidence.sum() + fit.stderr.sum()


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_gradient_moves_no_data(problems, mode):
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    arrays = jax.device_put(problems, NamedSharding(mesh, P("b")))
    spread = jax.shard_map(
        lambda *a: jax.lax.psum(loss(*a), "b"),
        mesh=mesh,
        in_specs=(P(), P("b"), P("b")),
        out_specs=P(),
    )
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(jax.grad(loss if mode == "explicit" else spread)).lower(2.0, *arrays).compile()
        )
        gradient = compiled(2.0, *arrays)
    assert not re.search(MOVES, compiled.as_text())
    assert_close(gradient, jax.jit(jax.grad(loss))(2.0, *problems), 1e-5)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_pooled_tuning_adds_only_small_sums(problems, mode):
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    arrays = jax.device_put(problems, NamedSharding(mesh, P("b")))

    def tune(X, y, axis_name=None):
        return jaxest.tune_prior(X, y, axis_name=axis_name).prior_cov

    spread = jax.shard_map(lambda X, y: tune(X, y, "b"), mesh=mesh, in_specs=P("b"), out_specs=P())
    with jax.set_mesh(mesh):
        compiled = jax.jit(tune if mode == "explicit" else spread).lower(*arrays).compile()
    assert not re.search(MOVES, compiled.as_text())
    sums = re.findall(r"= (.*) all-reduce", compiled.as_text())
    assert (
        max(
            np.prod(list(map(int, shape.split(","))))
            for s in sums
            for shape in re.findall(r"\[([\d,]+)\]", s)
        )
        <= 36  # a triangle from each device
    )
    assert_close(compiled(*arrays), tune(*problems), 1e-5)


PROCESS = """
import sys, jax, numpy as np, jaxest
jax.config.update("jax_platforms", "cpu")
address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "b"), jax.P("b"))
X, y = (
    jax.make_array_from_process_local_data(sharding, np.split(a, 2)[index])
    for a in np.load(f"{folder}/problems.npz").values()
)
coef, prior = jaxest.lse(X, y).coef, jaxest.tune_prior(X, y).prior_cov
np.savez(f"{folder}/{index}.npz", coef=coef.addressable_data(0), prior=prior.addressable_data(0))
"""


@pytest.mark.exhaustive
def test_two_processes(problems, tmp_path):
    np.savez(tmp_path / "problems.npz", *problems)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        subprocess.Popen([sys.executable, "-c", PROCESS, address, "0", tmp_path]) as first,
        subprocess.Popen([sys.executable, "-c", PROCESS, address, "1", tmp_path]) as second,
    ):
        try:
            assert first.wait(200) == second.wait(200) == 0
        finally:
            first.kill()
            second.kill()
    for index, coef in enumerate(np.split(jaxest.lse(*problems).coef, 2)):
        with np.load(tmp_path / f"{index}.npz") as result:
            assert_close(result["coef"], coef, 1e-5)
            assert_close(result["prior"], jaxest.tune_prior(*problems).prior_cov, 1e-5)


@pytest.mark.parametrize("sharded", range(3))
def test_branches_over_the_batch_inside_shard_map(sharded):
    def results(X, y, w):
        keywords = {"weights": w, "noise": jaxest.AR([0.5], 1.0), "prior": 1.0}
        return jaxest.lmmse(X, y, **keywords).coef, jaxest.leave_one_out(X, y, **keywords).residual

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "b")
    specs = tuple(jax.P("b") if i == sharded else jax.P() for i in range(3))
    shapes = [(5, 130), (5,), (5,)]
    arrays = [np.ones((4,) * (i == sharded) + shape, "f4") for i, shape in enumerate(shapes)]
    mapped = jax.shard_map(results, mesh=mesh, in_specs=specs, out_specs=jax.P("b"))
    assert [a.shape for a in jax.eval_shape(mapped, *arrays)] == [(4, 130), (4, 5)]
