"""The `jaxest` command."""

import argparse
import sys
from collections.abc import Sequence

import jaxest
from jaxest.cli import bench, demo, fit, interrupts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxest", description=jaxest.__doc__)
    parser.add_argument("--version", action="version", version=jaxest.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    simulation = commands.add_parser("demo", help="fit simulated problems with each estimator")
    simulation.add_argument("--problems", type=int, default=1_000_000, help="by default a million")
    fit.add_arguments(
        commands.add_parser("fit", help="fit .npy files, and write one .npy per result")
    )
    bench.add_arguments(commands.add_parser("bench", help="time the estimators on this device"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with interrupts.stopping():
            if arguments.command == "fit":
                fit.run(arguments)
            elif arguments.command == "bench":
                bench.run(arguments)
            elif arguments.problems < 2:
                raise ValueError("--problems must be at least 2.")
            else:
                demo.main(arguments.problems)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        print(f"jaxest: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
