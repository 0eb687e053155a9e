"""Parses the arguments, runs the command, and turns its errors into an exit status."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from .._base.display import printable
from .._base.urls import without_secrets
from .._session.opening import import_writer
from .diff import diff
from .doctor import doctor
from .inspect import inspect
from .logs.places import is_log
from .sources import holds_tensors
from .terminal import COULD_NOT_RUN, InputError, cause_of, complain, discard

_RTOL_OF_LOGS = 1e-5


class _Parser(argparse.ArgumentParser):
    """A parser whose complaints spell out the control characters in an argument, and hold no secret of a URL."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(without_secrets(message)))


def main(arguments: Sequence[str] | None = None) -> int:
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 (A stream that was closed at the start is None.)
    if not sys.stdout:
        complain("cannot write to standard output: it is closed")
        return COULD_NOT_RUN
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(_options(arguments))
        finally:
            sys.stdout.flush()
    except InputError as error:
        complain(error)
    except OSError as error:  # The commands handle the errors of what they read.
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # That is usual, as under `| head`.
            complain(f"cannot write to standard output: {cause_of(error)}")
    except KeyboardInterrupt:
        return 130
    return COULD_NOT_RUN


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    said = io.StringIO()  # argparse would hide a failure to print the help or the version.
    try:
        with contextlib.redirect_stdout(said):
            return _parser().parse_args(arguments)
    finally:
        sys.stdout.write(said.getvalue())


def _run(options: argparse.Namespace) -> int:
    if options.command == "doctor":
        return doctor()
    if options.command == "inspect":
        return inspect(options.files)
    if options.command == "diff":
        return _diff(options.a, options.b, options.tags, options.rtol, options.atol, options.common)
    _import_protos()
    from .logs.show import show

    return show(options.runs, options.tags, options.follow)


def _diff(a: str, b: str, globs: Sequence[str], rtol: float | None, atol: float, common: bool) -> int:
    if not globs and _are_tensors(a, b):
        return diff(a, b, rtol or 0.0, atol, common)
    _import_protos()
    from .logs.diff import diff as diff_logs

    return diff_logs((a, b), globs, _RTOL_OF_LOGS if rtol is None else rtol, atol, common)


def _are_tensors(a: str, b: str) -> bool:
    if is_log(a) or is_log(b):
        return holds_tensors(a) and holds_tensors(b)  # Two folders of dumps may have logs beside them.
    return True


def _import_protos() -> None:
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


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lbsummary",
        description="Look into logs and saved tensors, and check a job's set-up.",
        epilog="Exit status: 0 fine, 1 found something, 2 could not run.",
    )
    parser.add_argument("--version", action="version", version=f"lbsummary {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("show", help="show runs' verdicts and latest values, from any writer's event files")
    command.add_argument("runs", nargs="+", metavar="RUN", help="a folder of runs, a run or a file, by path or URL")
    command.add_argument(
        "--tags", action="append", default=[], metavar="GLOB", help="list only these tags; may be given again"
    )
    command.add_argument("--follow", action="store_true", help="go on reading as the runs grow, until Ctrl-C")
    command = commands.add_parser("inspect", help="show the statistics of saved tensors, and the first NaN or Inf")
    command.add_argument("files", nargs="+", metavar="FILE", help="a .npy, .npz or trace file, or a folder of dumps")
    command = commands.add_parser("diff", help="find the first step and layer at which two runs part")
    command.add_argument("a", metavar="A", help="a log by path or URL, a trace, a folder of dumps, or a .npy or .npz")
    command.add_argument("b", metavar="B", help="the same from the other run")
    command.add_argument(
        "--rtol",
        type=tolerance,
        metavar="R",
        help="allowed error, relative to B's value (default: 1e-5 for logs, or 0)",
    )
    command.add_argument("--atol", type=tolerance, default=0.0, metavar="A", help="allowed absolute error")
    command.add_argument(
        "--tags",
        action="append",
        default=[],
        metavar="GLOB",
        help="compare only these tags of logs; may be given again",
    )
    command.add_argument("--common", action="store_true", help="compare only the steps, tags or layers that both have")
    commands.add_parser("doctor", help="check the ranks, MPI library, writer and kernel, alone or under a launcher")
    return parser


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)
