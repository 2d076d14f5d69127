"""What the code becomes on a GPU, checked without one."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxest

COUNT, N, P = 100_000, 37, 5


def results(fit):
    return fit.coef.sum() + fit.stderr.sum() + fit.rss.sum()


CALLS = {
    "lse": lambda X, y: results(jaxest.lse(X, y)),
    "one design": lambda X, y: results(jaxest.lse(X[0], y)),
    "one design, weights": lambda X, y: results(jaxest.wls(X[0], y, weights=y**2)),
    "many columns": lambda X, y: results(jaxest.wls(jnp.tile(X, 4), y, weights=y**2)),
    "autoregressive": lambda X, y: results(jaxest.wls(X, y, noise=jaxest.AR([0.5]))),
    "complex lmmse": lambda X, y: jaxest.lmmse(
        1j * X, y, noise=1, prior=jaxest.Dense(X[0, :P])
    ).log_evidence.sum(),
    "tuner": lambda X, y: jaxest.tune_prior(X, y).prior_cov.sum(),
}


def lowered(function):
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(COUNT, N, P), (COUNT, N)])
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))


def common_path(module):
    """The operations of `main` outside every branch, following its calls."""
    functions = {
        op.attributes["sym_name"].value: op
        for op in module.body.operations
        if op.operation.name == "func.func"
    }

    def walk(operation):
        yield operation
        if operation.name == "func.call":
            yield from walk(functions[operation.attributes["callee"].value].operation)
        elif operation.name != "stablehlo.case":
            for child in (op for region in operation.regions for block in region for op in block):
                yield from walk(child.operation)

    return list(walk(functions["main"].operation))


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_lowering_for_cuda(name, gradient):
    result = lowered(jax.grad(CALLS[name], (0, 1)) if gradient else CALLS[name])
    text, operations = result.as_text(), common_path(result.compiler_ir())
    assert all(
        "precision = [HIGHEST, HIGHEST]" in line
        for line in text.splitlines()
        if "dot_general" in line
    )
    assert "callback" not in text and f"x{N}x{N}x" not in text
    if name != "tuner":
        assert "f64" not in text
    if name not in ("tuner", "many columns"):  # the optimiser's steps, and chunks of gigabytes
        assert "stablehlo.while" not in {operation.name for operation in operations}
    for operation in operations:
        if operation.name == "stablehlo.custom_call" and operation.operands:
            routine, (*batch, rows, _) = (
                operation.attributes["call_target_name"].value,
                [1, 1, *operation.operands[0].type.shape],
            )
            loops = re.search("gesvd|syevd", routine) or ("orgqr" in routine and rows > 128)
            assert not (loops and max(batch, default=1) > 1), routine
