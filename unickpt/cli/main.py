"""Runs a command, and turns errors and signals into an exit status."""

import argparse
import atexit
import gc
import inspect
import io
import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict
from typing import Any

import unickpt
from unickpt.api.describe import describe
from unickpt.api.overview import list_checkpoints
from unickpt.checkpoint.find import locate
from unickpt.checkpoint.open import make_read_options
from unickpt.checkpoint.session import storage_session
from unickpt.cli import arguments, reports
from unickpt.distributed.communicator import Communicator
from unickpt.distributed.launch import open_communicator
from unickpt.formats.notices import log
from unickpt.terminal import printable_lines
from unickpt.transfer import forks

_ERROR = 2
_GRACE_SECONDS = 15


class _Terminated(BaseException):
    pass


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _complain("warning", record.getMessage())


def _complain(kind: str, message: str) -> None:
    print(f"{kind}: {printable_lines(message)}", file=sys.stderr)


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def _reading(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ("rules", "strict", "workers", "also")} | {"progress": not args.quiet}


def _select_arguments(function: Callable[..., Any], args: argparse.Namespace) -> dict[str, Any]:
    """The flags that are the function's parameters."""
    given = vars(args) | {"progress": not args.quiet}
    return {name: given[name] for name in inspect.signature(function).parameters}


def _report_written(result: "unickpt.Result", args: argparse.Namespace) -> int:
    if args.json:
        _print([json.dumps(asdict(result) | {"bytes_written": result.bytes_written}, indent=2)])
    elif not args.quiet:
        _print(reports.format_result(result))
    return 0


def _convert(args: argparse.Namespace) -> int:
    return _report_written(unickpt.convert(**_select_arguments(unickpt.convert, args)), args)


def _reshape(args: argparse.Namespace) -> int:
    args.pp_cuts = args.pp_cuts and [layer for part in args.pp_cuts for layer in part]
    return _report_written(unickpt.reshape(**_select_arguments(unickpt.reshape, args)), args)


def _average(args: argparse.Namespace) -> int:
    return _report_written(unickpt.average(**_select_arguments(unickpt.average, args)), args)


def _inspect_all(args: argparse.Namespace) -> int:
    if args.tag is not None or args.tensors:
        raise unickpt.UsageError("--all lists a whole run, so it contradicts --tag and --tensors.")
    with storage_session(args.checkpoint, args.also) as folder:
        found = list_checkpoints(folder, make_read_options(args.rules, peek=False))
    _print([json.dumps(found, indent=2)] if args.json else reports.format_run(found))
    return 0


def _inspect(args: argparse.Namespace) -> int:
    if args.all:
        return _inspect_all(args)
    with storage_session(args.checkpoint, args.also) as folder:
        found = describe(locate(folder, args.tag).read(make_read_options(args.rules, peek=False)), args.tensors)
    _print([json.dumps(found, indent=2)] if args.json else reports.format_description(found))
    for warning in () if args.json else found["warnings"]:
        _complain("warning", warning)
    return 0


def _verify(args: argparse.Namespace) -> int:
    result = unickpt.verify(args.checkpoint, args.tag, distributed=args.distributed, **_reading(args))
    if args.json:
        _print([json.dumps({"ok": result.ok} | asdict(result), indent=2)])
    else:
        for warning in result.warnings:
            _complain("warning", warning)
        _print(() if args.quiet and result.ok else reports.format_verification(result))
    return 0 if result.ok else 1


def _diff(args: argparse.Namespace) -> int:
    result = unickpt.diff(
        args.a, args.b, atol=args.atol, weights_only=args.weights_only, family=args.family, **_reading(args)
    )
    if args.json:
        found: dict[str, Any] = {"same": result.same} | asdict(result)
        found["summary"] = reports.group_differences(result)
        for entry in (*found["differences"], *found["summary"]):
            entry |= {key: None for key, value in entry.items() if value == math.inf}
        _print([json.dumps(found, indent=2)])
    elif not args.quiet:
        _print(reports.format_comparison(result))
    return 0 if result.same else 1


_COMMANDS = {
    "convert": _convert,
    "reshape": _reshape,
    "average": _average,
    "inspect": _inspect,
    "verify": _verify,
    "diff": _diff,
}


@contextmanager
def _as_command(is_the_program: bool) -> Iterator[None]:
    timers: list[threading.Timer] = []

    def stop(number: int, _: object) -> None:
        """Threads may be waiting for a store that does not answer. Every output outlasts a kill."""
        timers.append(timer := threading.Timer(_GRACE_SECONDS, os._exit, [128 + number]))
        timer.daemon = True
        timer.start()
        # Launchers repeat SIGTERM, which must not cut the tidying short. A second Ctrl-C means "at once".
        for each in numbers:
            signal.signal(each, signal.SIG_DFL if each == signal.SIGINT and is_the_program else signal.SIG_IGN)
        raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt

    handler, is_main = _Warnings(logging.WARNING), threading.current_thread() is threading.main_thread()
    numbers = [
        signal.SIGTERM,
        *([signal.SIGINT] if signal.getsignal(signal.SIGINT) is signal.default_int_handler else []),
    ]
    earlier = {number: signal.signal(number, stop) for number in numbers if is_main}
    log.addHandler(handler)
    if is_the_program:  # an index has no garbage, and is not worth freeing object by object at the end
        gc.set_threshold(1_000_000, 1000)
        atexit.register(gc.freeze)
    try:
        yield
    finally:
        log.removeHandler(handler)
        if not (is_the_program and timers):  # else it is still ending: the interpreter's exit waits for threads too
            for number, action in earlier.items():
                signal.signal(number, action or signal.SIG_DFL)
            for timer in timers:
                timer.cancel()


def _run(args: argparse.Namespace) -> int:
    try:
        status = _COMMANDS[args.command](args)
    except unickpt.WorkerLostError:
        raise
    except unickpt.UnickptError as error:
        status = _report(error)
    sys.stdout.flush()
    return status


def _report(error: unickpt.UnickptError) -> int:
    for problem in error.shown:
        _complain("error", problem)
    return _ERROR


def _run_in(comm: Communicator, args: argparse.Namespace) -> int:
    """All workers get the same result or error, so one speaks for them."""
    if comm.rank:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            status = _run(args)
    else:
        status = _run(args)
    comm.gather(None)  # a launcher kills the others when one exits, perhaps before worker 0 has spoken or tidied up
    return status


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    comm = Communicator()
    try:
        with _as_command(argv is None), forks.allowed(), open_communicator(getattr(args, "distributed", False)) as comm:
            return _run_in(comm, args)
    except unickpt.UnickptError as error:
        # Worker 0 may be the one that is lost, so the next one and each node's first report it too.
        is_first = "0" in (os.environ.get("LOCAL_RANK"), os.environ.get("SLURM_LOCALID"))
        return _report(error) if comm.rank < 2 or is_first else _ERROR
    except (KeyboardInterrupt, _Terminated) as error:
        _complain(
            "interrupted", "run the same command again to continue." if "force" in args else "nothing was changed."
        )
        return 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # noqa: TID251
        return 128 + signal.SIGPIPE
    except Exception:  # Python's own status for this is 1, which means "different" or "damaged" here
        logging.exception("This is a bug in unickpt. Please report it.")
        return _ERROR
