"""Runs a command, and turns errors and signals into an exit status."""

import argparse
import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import unickpt
from unickpt.api import opening
from unickpt.api.describe import describe
from unickpt.cli import arguments, reports
from unickpt.terminal import printable_lines

_ERROR = 2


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
    return {"rules": args.rules, "strict": args.strict, "workers": args.workers, "progress": not args.quiet}


def _writing(args: argparse.Namespace) -> dict[str, Any]:
    return _reading(args) | {key: getattr(args, key) for key in ("tag", "force", "dry_run", "extra_state")}


def _convert(args: argparse.Namespace) -> int:
    own = ("to", "weights_only", "for_deepspeed", "dtype", "max_shard_size", "exclude_frozen", "with_optimizer")
    result = unickpt.convert(args.src, args.dst, **{key: getattr(args, key) for key in own}, **_writing(args))
    _print(() if args.quiet else reports.converted(result))
    return 0


def _reshape(args: argparse.Namespace) -> int:
    own = ("dp", "tp", "pp", "ep", "zero_stage", "ds_config", "padded_vocab_size", "keep_layout")
    cuts = args.pp_cuts and [layer for part in args.pp_cuts for layer in part]
    result = unickpt.reshape(
        args.src, args.dst, pp_cuts=cuts, **{key: getattr(args, key) for key in own}, **_writing(args)
    )
    _print(() if args.quiet else reports.reshaped(result))
    return 0


def _inspect(args: argparse.Namespace) -> int:
    found = describe(opening.read_index(args.checkpoint, args.tag, args.rules, peek=False), args.tensors)
    _print([json.dumps(found, indent=2)] if args.json else reports.inspected(found))
    for warning in () if args.json else found["warnings"]:
        _complain("warning", warning)
    return 0


def _verify(args: argparse.Namespace) -> int:
    result = unickpt.verify(args.checkpoint, args.tag, **_reading(args))
    if args.json:
        _print([json.dumps({"ok": result.ok} | asdict(result), indent=2)])
    else:
        for warning in result.warnings:
            _complain("warning", warning)
        _print(() if args.quiet and result.ok else reports.verified(result))
    return 0 if result.ok else 1


def _diff(args: argparse.Namespace) -> int:
    result = unickpt.diff(args.a, args.b, atol=args.atol, weights_only=args.weights_only, **_reading(args))
    if args.json:
        found: dict[str, Any] = {"same": result.same} | asdict(result)
        for difference in found["differences"]:
            difference["max_abs"] = None if difference["max_abs"] == math.inf else difference["max_abs"]
        _print([json.dumps(found, indent=2)])
    elif not args.quiet:
        _print(reports.compared(result))
    return 0 if result.same else 1


_COMMANDS = {"convert": _convert, "reshape": _reshape, "inspect": _inspect, "verify": _verify, "diff": _diff}


@contextmanager
def _as_command() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    handler, is_main = _Warnings(logging.WARNING), threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, terminate) if is_main else None
    opening.log.addHandler(handler)
    try:
        yield
    finally:
        opening.log.removeHandler(handler)
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(sys.argv[1:] if argv is None else argv)
    try:
        with _as_command():
            status = _COMMANDS[args.command](args)
            sys.stdout.flush()
            return status
    except unickpt.UnickptError as error:
        for problem in error.shown:
            _complain("error", problem)
        return _ERROR
    except (KeyboardInterrupt, _Terminated) as error:
        _complain(
            "interrupted", "run the same command again to continue." if "force" in args else "nothing was changed."
        )
        return 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:  # Python's own status for this is 1, which means "different" or "damaged" here
        logging.exception("This is a bug in unickpt. Please report it.")
        return _ERROR
