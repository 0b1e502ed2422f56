"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from typing import get_args

from unickpt import __version__
from unickpt.formats.pytorch.write.state_dicts import DTYPES
from unickpt.formats.writers import WRITERS
from unickpt.frameworks.transformer_engine.growth import Treatment
from unickpt.models.canonical import SCHEMES
from unickpt.models.core_layers import Layers
from unickpt.models.qkv import QkvOrder

_CHECKPOINT = "a checkpoint's folder, file or URL, or a folder above one, such as a save directory or checkpoint-N"
_FAMILY = "a table for a model of none of the built-in families"
_BASE = "a Hugging Face folder with what the source lacks: config.json, tokenizer, weights"
_RULES = "how tensor parallelism shards the model's tensors"
_STOCK_PATHS = ("--input_folder", "--output_folder")
_OF_DS_TO_UNIVERSAL = (
    "input_folder output_folder num_extract_workers num_merge_workers keep_temp_folder inject_missing_state".split()
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="unickpt", description="Resume a training run on any layout, exactly.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"unickpt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )

    convert = command(
        "convert", "write a checkpoint in DeepSpeed's universal format, for transformers or PEFT, or in another format"
    )
    _add_convert(convert)
    _add_reshape(command("reshape", "write an ordinary DeepSpeed or verl checkpoint for another layout"))
    _add_average(command("average", "write the average of several checkpoints' weights"))
    _add_inspect(command("inspect", "describe a checkpoint, without reading its tensors"))
    _add_verify(command("verify", "check that a checkpoint is complete, and every checksum (exit status 1 if not)"))
    _add_diff(command("diff", "compare two checkpoints of any layouts (exit status 0 same, 1 different, 2 error)"))

    # A script written for ds_to_universal names no command.
    if argv and argv[0].startswith("--") and any(word.partition("=")[0] in _STOCK_PATHS for word in argv):
        argv = ["convert", *argv]
    if argv and argv[0] in commands.choices:
        args = commands.choices[argv[0]].parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    else:
        args = parser.parse_args(argv)
    if args.command == "convert":
        _resolve_stock_flags(convert, args)
    return args


def _add_source(parser: argparse.ArgumentParser, with_tag: bool = True) -> None:
    if with_tag:
        parser.add_argument(
            "-t", "--tag", help="which checkpoint of a save directory (default: the one that `latest` names)"
        )
    parser.add_argument(
        "--also", action="append", default=[], metavar="DIR", help="another node's part of the (first) checkpoint"
    )
    parser.add_argument("--rules", metavar="FILE.toml", help=_RULES)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-strict",
        "--no_strict",
        dest="strict",
        action="store_false",
        help="only warn where files do not seem to belong together; missing files and wrong checksums stay errors",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: 4 to 8, or 24 for a bucket)")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")


def _add_distributed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--distributed", action="store_true", help="share the work under torchrun or srun")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an earlier output, once the new one is complete")
    parser.add_argument("--json", action="store_true", help="print JSON, with the account of every item")
    parser.add_argument("--dry-run", action="store_true", help="check the source and say what would be written")


def _add_export(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--dtype", choices=[*DTYPES, *DTYPES.values()], metavar="|".join(DTYPES), help="of the weights")
    flags.add_argument("--max-shard-size", metavar="SIZE", help="of a safetensors file (default: 5GB)")


def _add_writing(parser: argparse.ArgumentParser) -> None:
    _add_source(parser)
    _add_reading(parser)
    _add_distributed(parser)
    _add_output(parser)
    parser.add_argument(
        "--extra-state",
        choices=get_args(Treatment),
        default="keep",
        help="compact removes the buffer that grows in old FP8 state, and keeps scales and histories (default: keep)",
    )
    parser.add_argument("--weights-only", action="store_true", help="leave out the optimizer's state")
    names = parser.add_argument_group("for another implementation of the model")
    names.add_argument("--names", choices=SCHEMES, help="whose names and tensors to write")
    names.add_argument(
        "--qkv",
        choices=get_args(QkvOrder),
        help="the order of Megatron's QKV rows (default: that of the run's own Megatron-DeepSpeed)",
    )
    names.add_argument("--padded-vocab-size", type=int, metavar="N", help="rows (default: by Megatron's rule)")
    names.add_argument("--base", metavar="DIR", help=_BASE)
    names.add_argument("--family", metavar="FILE.toml", help=_FAMILY)
    names.add_argument(
        "--global-batch-size", type=int, metavar="N", help="the run's, for Megatron, if the source counts no samples"
    )


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", nargs="?", metavar="SRC", help=_CHECKPOINT)
    parser.add_argument(
        "dst", nargs="?", metavar="DST", help="the new folder or file (default: <tag>_<format> beside the source)"
    )
    parser.add_argument(
        "--to",
        choices=list(WRITERS),
        help="the output's format (default: universal, if DeepSpeed's own loader resumes from it rightly)",
    )
    _add_writing(parser)
    parser.add_argument(
        "--for-deepspeed",
        metavar="VERSION",
        help="write for that release's own universal loader (default: the installed one, or else the newest)",
    )
    parser.add_argument(
        "--ep",
        type=int,
        metavar="N",
        help="with --to megatron-core, the new job's EP: 1, or any above (default: as saved)",
    )
    parser.add_argument(
        "--layers",
        choices=get_args(Layers),
        help="with --to megatron-core, how the job holds its layers; hybrid is for HybridModel (default: as saved, "
        "or else as the printed flags build them)",
    )
    parser.add_argument(
        "--like",
        metavar="SAVE",
        help="with --to megatron-core, write for the job that made this save, as a precision-aware optimizer needs",
    )
    export = parser.add_argument_group("for hf, peft, megatron-core, safetensors, dcp, torch and lightning")
    _add_export(export)
    export.add_argument("--exclude-frozen", action="store_true", help="leave out frozen parameters")
    export.add_argument("--with-optimizer", action="store_true", help="with --to torch, also write <DST>_optimizer.pt")
    export.add_argument("--ema", action="store_true", help="take the average that the run saved beside its model")
    fp32 = parser.add_argument_group("flags of DeepSpeed's zero_to_fp32.py, which imply --to safetensors")
    fp32.add_argument("--max_shard_size", dest="stock_shard_size", metavar="SIZE")
    fp32.add_argument("--exclude_frozen_parameters", action="store_true")
    fp32.add_argument("--safe_serialization", action="store_true", help="always so")
    fp32.add_argument("-d", "--debug", action="store_true", help="ignored")
    stock = parser.add_argument_group("flags of DeepSpeed's ds_to_universal")
    stock.add_argument("--input_folder", metavar="SRC")
    stock.add_argument("--output_folder", metavar="DST")
    stock.add_argument("--num_extract_workers", type=int, metavar="N", help="as --workers")
    stock.add_argument("--num_merge_workers", type=int, metavar="N", help="as --workers")
    stock.add_argument("--keep_temp_folder", action="store_true", help="ignored: there is no temporary copy")
    stock.add_argument("--inject_missing_state", action="store_true", help="ignored: never needed")


def _resolve_stock_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if (args.src and args.input_folder) or (args.dst and args.output_folder):
        parser.error("give SRC and DST once: by position, or as --input_folder and --output_folder")
    args.src, args.dst = args.src or args.input_folder, args.dst or args.output_folder
    if not args.src:
        parser.error("the following arguments are required: SRC")
    is_like_zero_to_fp32 = args.safe_serialization or args.exclude_frozen_parameters or args.stock_shard_size
    is_like_ds_to_universal = any(getattr(args, key) for key in _OF_DS_TO_UNIVERSAL)
    args.to = args.to or ("safetensors" if is_like_zero_to_fp32 else "universal" if is_like_ds_to_universal else None)
    args.max_shard_size = args.max_shard_size or args.stock_shard_size
    args.exclude_frozen |= args.exclude_frozen_parameters
    if args.workers is None:
        args.workers = max(args.num_extract_workers or 0, args.num_merge_workers or 0) or None


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layer numbers, such as 0,5,9") from None


def _add_reshape(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help=_CHECKPOINT)
    parser.add_argument("dst", metavar="DST", help="the new tag folder; `latest` is written beside it")
    layout = parser.add_argument_group("the new layout; what is not given stays as in the source")
    for flag, kind in {"dp": "data", "tp": "tensor", "pp": "pipeline", "ep": "expert"}.items():
        layout.add_argument(f"--{flag}", type=int, metavar="N", help=f"{kind}-parallel ranks")
    layout.add_argument("--zero-stage", type=int, choices=(1, 2, 3))
    layout.add_argument("--ds-config", metavar="FILE", help="the new job's DeepSpeed configuration")
    layout.add_argument(
        "--pp-cuts",
        type=_numbers,
        nargs="+",
        metavar="0,5,9",
        help="each stage's first layer, as in PipelineModule.parts",
    )
    parser.add_argument(
        "--keep-layout", action="store_true", help="make DST a whole Trainer, accelerate or Lightning folder"
    )
    _add_writing(parser)


def _shares(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 1,3 or 0.25,0.75") from None


def _add_average(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help="checkpoints of one model, or with --last a run")
    parser.add_argument("dst", metavar="DST", help="the new folder or file")
    parser.add_argument("--to", choices=("safetensors", "hf", "torch"), default="safetensors")
    parser.add_argument("--weights", type=_shares, metavar="1,3", help="one for each source; with --last, oldest first")
    parser.add_argument("--last", type=int, metavar="N", help="take the run's newest N finished saves")
    parser.add_argument("--base", metavar="DIR", help=_BASE)
    parser.add_argument("--family", metavar="FILE.toml", help=_FAMILY)
    parser.add_argument("--rules", metavar="FILE.toml", help=_RULES)
    _add_export(parser)
    _add_reading(parser)
    _add_output(parser)


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help=_CHECKPOINT)
    _add_source(parser)
    parser.add_argument("--all", action="store_true", help="list every checkpoint of a run, and whether it is complete")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help=_CHECKPOINT)
    _add_source(parser)
    _add_reading(parser)
    _add_distributed(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=_CHECKPOINT)
    parser.add_argument("b", metavar="B", help="another")
    _add_source(parser, with_tag=False)
    _add_reading(parser)
    parser.add_argument(
        "--atol", type=float, default=0.0, metavar="X", help="how far tensors' elements may differ (default: 0)"
    )
    parser.add_argument("--weights-only", action="store_true", help="compare no optimizer or training state")
    parser.add_argument("--family", metavar="FILE.toml", help=_FAMILY)
    parser.add_argument("--json", action="store_true", help="print JSON")
