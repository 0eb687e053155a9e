"""Arguments in, exit status out."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__
from .._session.opening import import_writer
from .diff import diff
from .doctor import doctor
from .inspect import inspect
from .terminal import COULD_NOT_RUN, InputError, complain


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "inspect":
            status = inspect(options.files)
        elif options.command == "diff":
            status = diff(options.a, options.b, options.rtol, options.atol)
        elif options.command == "show":
            status = _show(options)
        else:
            status = doctor()
        sys.stdout.flush()
    except InputError as error:
        complain(error)
        return COULD_NOT_RUN
    except BrokenPipeError:  # As under `| head`. Python's last flush must find somewhere to write.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        return 130
    return status


def _show(options: argparse.Namespace) -> int:
    # tensorboardX imports torch if it can, which takes longer than reading most logs.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        problem = import_writer()
    finally:
        if modules["torch"] is None:
            del modules["torch"]
    if isinstance(problem, str):
        raise InputError(problem)
    from .show import show

    return show(options.runs, options.tags, options.follow)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lbsummary",
        description="Look into logs and saved tensors, and check a job's set-up.",
        epilog="Exit status: 0 fine, 1 found something, 2 could not run.",
    )
    parser.add_argument("--version", action="version", version=f"lbsummary {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("show", help="show runs' anomalies and latest values, from any writer's event files")
    command.add_argument("runs", nargs="+", metavar="RUN", help="a folder of runs, a run or a file, by path or URL")
    command.add_argument(
        "--tags", action="append", default=[], metavar="GLOB", help="list only these tags; may be given again"
    )
    command.add_argument("--follow", action="store_true", help="go on reading as the runs grow, until Ctrl-C")
    command = commands.add_parser("inspect", help="show the statistics of saved tensors, and the first NaN or Inf")
    command.add_argument("files", nargs="+", metavar="FILE", help="a .npy, .npz or trace file, or a folder of dumps")
    command = commands.add_parser("diff", help="find the first layer at which two runs part")
    command.add_argument("a", metavar="A", help="a trace, a folder of dumps, or a .npy or .npz file")
    command.add_argument("b", metavar="B", help="the same from the other run")
    command.add_argument(
        "--rtol", type=tolerance, default=0.0, metavar="R", help="allowed error, relative to B's value"
    )
    command.add_argument("--atol", type=tolerance, default=0.0, metavar="A", help="allowed absolute error")
    commands.add_parser("doctor", help="check the ranks, MPI library, writer and kernel, alone or under a launcher")
    return parser


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)
