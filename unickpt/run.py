"""`python -m unickpt.run SCRIPT ARGS...` runs an unchanged training script with the plugin installed."""

import argparse
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import unickpt
from unickpt.sharding.rules import load_rules
from unickpt.translation.family_files import load_families

_OWN_FOLDER = os.path.dirname(os.path.realpath(__file__))  # leads sys.path if a launcher runs this file by its path


class _AfterImport:
    """Waits for the script to import a package, since scripts set environment variables before they do."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package = package
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._package or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._package:
                    self._action()

            loader.exec_module = execute_and_act
        return spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m unickpt.run", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rules", metavar="FILE.toml", help="how tensor parallelism cuts the model's tensors")
    parser.add_argument("--rename", metavar="OLD=NEW", action="append", default=[], help="a module that was renamed")
    parser.add_argument("--family", metavar="FILE.toml", help="a table that translates the model's names")
    parser.add_argument("--trust", metavar="NAME", action="append", default=[], help="a class that may be rebuilt")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip the checksums")
    parser.add_argument("--no-strict", dest="strict", action="store_false", help="only warn about implausible files")
    parser.add_argument("--local_rank", metavar="N", help="the launcher's; it is passed on")
    parser.add_argument("--local-rank", metavar="N", dest="dashed_local_rank", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("give the script to run")
    script, *script_args = args.command
    if not args.module and not os.path.exists(script):
        parser.error(f"{script}: there is no such script")
    if not all("=" in pair for pair in args.rename):
        parser.error("--rename takes OLD=NEW")
    rules = args.rules and os.path.abspath(args.rules)  # the script may change the working directory
    family = args.family and os.path.abspath(args.family)
    try:
        load_rules(rules)
        load_families(family)
    except unickpt.UnickptError as error:
        parser.error(str(error))

    def install() -> None:
        rename = dict(pair.split("=", 1) for pair in args.rename)
        unickpt.install(
            rules=rules, rename=rename, family=family, trust=args.trust, verify=args.verify, strict=args.strict
        )

    if "deepspeed" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, _AfterImport("deepspeed", install))
    ranks = {"--local_rank": args.local_rank, "--local-rank": args.dashed_local_rank}
    sys.argv = [script, *(f"{flag}={rank}" for flag, rank in ranks.items() if rank is not None), *script_args]
    if args.module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    folder = os.path.dirname(os.path.realpath(script))
    sys.path[: sys.path[0] in (os.getcwd(), _OWN_FOLDER)] = [folder]  # as `python SCRIPT` has it
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
