"""The benchmark's command line."""

import argparse
import json
import os
import sys
import warnings
import zlib
from pathlib import Path

# PyTorch and CuPy need their share of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# These would hold the peers to a slower kernel than the best for this processor.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import jax
import numpy as np

import jaxest
from bench import core, noise, posteriors, report, sweep, workloads
from bench.data import Draw
from jaxest.benchmark import measure

SUITES = {
    suite.__name__: suite
    for suite in (*core.SUITES, *posteriors.SUITES, sweep.sweep, *workloads.SUITES, *noise.SUITES)
}
ACCELERATOR_SUITES = ("small", "medium", "weighted", "lmmse", "numpy", "pooled")
# Input elements per case on a CPU, shapes per suite, and seconds of timing per contender.
SIZES = {
    "small": (100_000, 1, 0.02),
    "usual": (20_000_000, 3, 0.2),
    "large": (200_000_000, 1, 1.0),
}


def run(arguments: argparse.Namespace) -> int:
    elements, cases, budget = SIZES[arguments.size]
    on_cpu = jax.default_backend() == "cpu"
    if not on_cpu:
        elements, cases = 5 * elements, 1
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jaxest.EstimationWarning)
    machine = measure.machine()
    print(json.dumps(machine))
    results = []
    for name in arguments.suites or (SUITES if on_cpu else ACCELERATOR_SUITES):
        print(f"\n{name}: {SUITES[name].__doc__}\n{report.HEADER}")
        rng = np.random.default_rng([arguments.seed, zlib.crc32(name.encode())])
        for case in SUITES[name](Draw(rng, elements, arguments.cases or cases)):
            case.contenders = case.contenders[:1] if arguments.alone else case.contenders
            case.targets = {} if arguments.size == "small" else case.targets
            results.append(measure.run_case(name, case, budget))
            print(report.row(results[-1]), flush=True)
            if arguments.peers:
                print(report.peer_details(results[-1]))
            if arguments.json:
                record = {"machine": machine, "seed": arguments.seed, "results": results}
                arguments.json.write_text(json.dumps(record, indent=1))
    print(f"\n{report.summary(results)}")
    return int(not all(result["contenders"][0]["accurate"] for result in results))


def suite_name(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SUITES)}")
    return name


def load(path: str) -> measure.Record:
    return json.loads(Path(path).read_text())


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description="jaxest beside its peers.")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = "\n".join(f"  {name:<14}{suite.__doc__}" for name, suite in SUITES.items())
    runner = commands.add_parser(
        "run",
        help="time suites; the exit status is 1 if an answer of jaxest's is wrong",
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    runner.add_argument(
        "suites", nargs="*", type=suite_name, help="by default all, or on an accelerator its six"
    )
    runner.add_argument("--size", choices=SIZES, default="usual")
    runner.add_argument("--seed", type=int, default=0, help="of the shapes and the data")
    runner.add_argument("--cases", type=int, help="shapes to draw per suite")
    runner.add_argument("--peers", action="store_true", help="print every peer's ratio")
    runner.add_argument("--alone", action="store_true", help="time no peer")
    runner.add_argument("--json", type=Path, help="write the results here")
    commands.add_parser("compare", help="compare two result files").add_argument(
        "runs", nargs=2, type=load
    )
    plotter = commands.add_parser("plot", help="draw a result file")
    plotter.add_argument("run", type=load)
    plotter.add_argument("picture", type=Path)

    arguments = parser.parse_args()
    if arguments.command == "run":
        return run(arguments)
    if arguments.command == "compare":
        print(report.comparison(*arguments.runs))
    else:
        from bench import plots

        plots.draw(arguments.run, arguments.picture)
    return 0


if __name__ == "__main__":
    sys.exit(main())
