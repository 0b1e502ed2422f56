"""`python -m unickpt.run SCRIPT ARGS...` runs an unchanged training script with the plugin installed."""

import argparse
import os
import runpy
import sys
from collections.abc import Sequence

import unickpt
from unickpt.live.patches import lightning
from unickpt.storage.source import absolute

_OWN_FOLDER = os.path.dirname(os.path.realpath(__file__))  # leads sys.path if a launcher runs this file by its path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m unickpt.run", description=__doc__, allow_abbrev=False)
    parser.add_argument("--mirror", metavar="URL", help="upload each save to this bucket, and restart from there too")
    parser.add_argument("--keep", metavar="N", type=int, help="keep only the newest N saves in the mirror")
    parser.add_argument("--fallback", metavar="N", type=int, default=0, help="past a damaged save, try N before it")
    parser.add_argument("--rules", metavar="FILE.toml", help="how tensor parallelism shards the model's tensors")
    parser.add_argument("--rename", metavar="OLD=NEW", action="append", default=[], help="a module that was renamed")
    parser.add_argument("--family", metavar="FILE.toml", help="a table that translates the model's names")
    parser.add_argument("--trust", metavar="NAME", action="append", default=[], help="a class that may be rebuilt")
    parser.add_argument("--grow", action="store_true", help="let tensors be longer than saved, as after adding tokens")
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
    rules = args.rules and absolute(args.rules)  # the script may change the working directory
    family = args.family and absolute(args.family)
    rename = dict(pair.split("=", 1) for pair in args.rename)
    flags = {"trust": args.trust, "verify": args.verify, "strict": args.strict, "grow": args.grow}
    flags |= {"fallback": args.fallback, "mirror": args.mirror, "keep": args.keep}
    try:
        unickpt.install(rules=rules, rename=rename, family=family, **flags)
    except unickpt.UnickptError as error:
        parser.error(str(error))
    own = list(sys.argv[1:] if argv is None else argv)[: -len(args.command)]
    lightning.launch_ranks_through([sys.executable, "-m", "unickpt.run", *own])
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
