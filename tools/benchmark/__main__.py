"""The benchmark's cases."""

import argparse
import compileall
import resource
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark import measure
from tools.benchmark.measure import Command, python

_PADDING = ("--padded-vocab-size", "50304")


@dataclass
class Bench:
    folder: Path
    repeats: int
    cold: bool

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def source(self, name: str) -> Path:
        """The tag folder. It is made once, and kept for later runs."""
        saved = self.folder / name
        if not (saved / "latest").exists():
            shutil.rmtree(saved, ignore_errors=True)
            print(f"Making {saved} ...", flush=True)
            subprocess.run(python("-m", "tools.benchmark.sources", name, saved), check=True)
        return saved / (saved / "latest").read_text()

    def compare(self, title: str, source: Path, commands: dict[str, Command]) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        measure.compare(title, commands, source, self.output, self.repeats, self.cold)

    def copy(self, source: Path) -> dict[str, Command]:
        return {"cp -r": ["cp", "-r", "--reflink=never", source, self.output / "copy"]}

    def convert(self, source: Path, *flags: str) -> dict[str, Command]:
        target = () if "--to" in flags else ("--to", "universal")
        command = python("-m", "unickpt", "convert", source, self.output / "universal", *target, *flags)
        return {" ".join(["unickpt convert", *flags]): command}

    def reshape(self, source: Path, *layout: str) -> dict[str, Command]:
        padding = _PADDING if "--tp" in layout else ()
        command = python("-m", "unickpt", "reshape", source, self.output / "step", *layout, *padding)
        return {f"unickpt reshape {' '.join(layout)}": command}

    def converters(self, source: Path) -> dict[str, Command]:
        folders = ("--input_folder", source, "--output_folder", self.output / "universal")
        return {"ds_to_universal": python("-m", "deepspeed.checkpoint.ds_to_universal", *folders)} | self.convert(
            source
        )


def convert(bench: Bench) -> None:
    for name in ("124m-dp4", "124m-tp4-dp2"):
        source = bench.source(name)
        bench.compare(f"Converting {name}", source, bench.copy(source) | bench.converters(source))


def _load(bench: Bench, title: str, runs: dict[str, tuple[str, str]]) -> None:
    costs: dict[str, list[measure.Cost]] = {name: [] for name in runs}
    for _ in range(bench.repeats):
        for name, (loader, saved) in runs.items():
            measure.set_page_cache(source := bench.source(saved), bench.cold)
            command = python("-m", "tools.benchmark.resume", loader, source.parent)
            costs[name].append(measure.Cost(*measure.last_line(command)))
    measure.report(f"{title}, on two ranks (memory beyond the job's state)", costs, bench.cold)


def load(bench: Bench) -> None:
    runs = {
        "load_checkpoint, DP2 into DP2": ("load_checkpoint", "124m-dp2"),
        "unickpt.load, DP4 into DP2": ("engine", "124m-dp4"),
        "unickpt.load, DP4 into TP2": ("engine-tp2", "124m-dp4"),
        "unickpt.load, TP4 x DP2 into TP2": ("engine-tp2", "124m-tp4-dp2"),
        "the floor, from DP4": ("floor", "124m-dp4"),
        "the floor, from TP4 x DP2": ("floor", "124m-tp4-dp2"),
    }
    _load(bench, "The first load into DeepSpeed", runs)


def fsdp(bench: Bench) -> None:
    runs = {
        "dcp.load of its own": ("dcp.load", "124m-fsdp2"),
        "unickpt.load of ZeRO-1, DP4": ("fsdp", "124m-dp4"),
        "the floor": ("floor", "124m-dp4"),
    }
    _load(bench, "The first load into FSDP2", runs)


def bucket(bench: Bench) -> None:
    from tools.benchmark.bucket import compare

    shutil.rmtree(bench.output, ignore_errors=True)
    compare(bench.source("124m-dp4").parent, bench.output, bench.repeats)


def mirror(bench: Bench) -> None:
    from tools.benchmark.mirror import compare

    compare(bench.output, bench.repeats)


def reshape(bench: Bench) -> None:
    layouts = [
        ("124m-dp4", ("--dp", "3")),
        ("124m-tp4-dp2", ("--tp", "2", "--dp", "4")),
        ("124m-dp4", ("--tp", "4", "--dp", "2")),
        ("124m-zero3-dp4", ("--zero-stage", "1")),
    ]
    for name, layout in layouts:
        source = bench.source(name)
        bench.compare(f"Reshaping {name}", source, bench.copy(source) | bench.reshape(source, *layout))


def export(bench: Bench) -> None:
    source, output = bench.source("124m-zero3-dp4"), bench.output / "weights"
    commands = {
        "zero_to_fp32": python("-m", "deepspeed.utils.zero_to_fp32", source.parent, output, "--safe_serialization"),
        "unickpt convert --to safetensors": python("-m", "unickpt", "convert", source, output, "--to", "safetensors"),
    }
    bench.compare("Exporting the weights of 124m-zero3-dp4", source, commands)


def _translate_weights(bench: Bench, size: str) -> None:
    source = bench.source(f"{size}-gpt2")
    command = bench.reshape(source, "--names", "megatron-pipeline", "--qkv", "interleaved", "--tp", "4")
    bench.compare(f"From transformers to Megatron, {size}", source, bench.copy(source) | command)
    command = bench.convert(source, "--to", "megatron-core")
    bench.compare(f"From transformers to Megatron-Core, {size}", source, bench.copy(source) | command)
    source = bench.source(f"{size}-megatron")
    command = bench.convert(source, "--to", "hf")
    bench.compare(f"From Megatron to transformers, {size}", source, bench.copy(source) | command)


def large_names(bench: Bench) -> None:
    _translate_weights(bench, "1.3b")


def names(bench: Bench) -> None:
    _translate_weights(bench, "124m")
    source = bench.source("124m-megatron-run")
    commands = bench.convert(source, "--names", "hf") | bench.reshape(source, "--names", "hf", "--dp", "4")
    bench.compare("From Megatron to transformers with the optimizer, 124m", source, bench.copy(source) | commands)


def average(bench: Bench) -> None:
    """Hub folders, which hold nothing but what is averaged."""
    sources = [bench.source(name).parent for name in ("1.3b-gpt2", "1.3b-gpt2-again")]
    commands: dict[str, Command] = {
        "cp -r": ["cp", "-r", "--reflink=never", *sources, bench.output],
        "unickpt average": python("-m", "unickpt", "average", *sources, bench.output / "soup"),
    }
    bench.compare("Averaging two of 1.3b-gpt2", sources[0], commands)


def decode(bench: Bench) -> None:
    for source in map(bench.source, ("1.3b-fp8", "1.3b-mxfp4")):
        if not (decoded := source.with_name("decoded")).exists():
            measure.run(python("-m", "unickpt", "convert", source, decoded, "--to", "safetensors", "--dtype", "bf16"))
        commands = bench.copy(decoded) | bench.convert(source, "--to", "safetensors", "--dtype", "bf16")
        bench.compare(f"Decoding {source.parent.name}, against a copy of the result", source.parent, commands)


def core(bench: Bench, size: str = "124m") -> None:
    source = bench.source(f"{size}-core")
    commands = bench.copy(source) | bench.convert(source, "--to", "megatron-core")
    bench.compare(f"From Megatron-Core's buckets, {size}", source, commands)


def large_core(bench: Bench) -> None:
    core(bench, "1.3b")


def core_moe(bench: Bench) -> None:
    source = bench.source("1.1b-moe")
    if not (exported := source.with_name("exported")).exists():
        measure.run(python("-m", "unickpt", "convert", source, exported, "--to", "hf"))
    commands = bench.copy(exported) | bench.convert(source, "--to", "hf")
    bench.compare("Exporting 1.1b-moe, against a copy of its masters", source.parent, commands)


def large(bench: Bench) -> None:
    source = bench.source("1.3b-tp4-dp2")
    commands = bench.copy(source) | bench.convert(source) | bench.reshape(source, "--tp", "2", "--dp", "4")
    bench.compare("Converting and reshaping 1.3b-tp4-dp2", source, commands)
    source = bench.source("1.3b-zero3-dp4")
    bench.compare("Reshaping 1.3b-zero3-dp4", source, bench.copy(source) | bench.reshape(source, "--zero-stage", "1"))


def shards(bench: Bench) -> None:
    source = bench.source("11m-tp4-dp256")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    commands = bench.converters(source) | {"unickpt inspect": python("-m", "unickpt", "inspect", source)}
    bench.compare("Converting 1,024 shards with at most 1,024 open files", source, commands)


def many(bench: Bench) -> None:
    """Each command runs once, since it is bound by Python and not by the disk."""
    small, large = (bench.source(f"{count}-tensors") for count in (10_001, 100_001))

    def commands(source: Path) -> list[dict[str, Command]]:
        return [
            bench.convert(source, "--to", "safetensors"),
            bench.reshape(source, "--dp", "3"),
            bench.convert(source, "--to", "dcp"),
            bench.convert(source),
            *({f"unickpt {name}": python("-m", "unickpt", name, source)} for name in ("inspect", "verify")),
            {"unickpt diff": python("-m", "unickpt", "diff", source, source)},
        ]

    def once(title: str, runs: dict[str, Command]) -> None:
        costs = {}
        for name, command in runs.items():
            subprocess.run(["rm", "-rf", bench.output], check=True)  # this process has to stay small
            costs[name] = [measure.run(command)]
        measure.report(title, costs, cold=False)

    for few, lots in zip(commands(small), commands(large), strict=True):
        (title,) = few
        once(title, {"10,001 tensors": few[title], "100,001 tensors": lots[title]})
    sources = {f"{count:,} groups": bench.source(f"{count}-groups") for count in (100, 1000)}
    title = "unickpt reshape --dp 3"
    once(title, {name: bench.reshape(source, "--dp", "3")[title] for name, source in sources.items()})
    once("A numpy array of 400 MB in the client state", bench.convert(bench.source("400mb-array")))
    shutil.rmtree(bench.output)


def many_live(bench: Bench) -> None:
    runs = {f"{count:,} tensors": ("tiny", f"{count}-tensors") for count in (10_001, 100_001)}
    _load(bench, "The first load into DeepSpeed", runs)


def zip64(bench: Bench) -> None:
    source = bench.source("4.3gib-tensor")
    bench.compare("Converting one tensor of 4.3 GiB", source, bench.copy(source) | bench.convert(source))
    measure.run(bench.convert(source)["unickpt convert"])
    check = "import sys, torch\na, b = (torch.load(path, mmap=True) for path in sys.argv[1:])\n"
    check += "assert a['weight'].equal(b['param'])"
    measure.run(python("-c", check, source / "model.pt", bench.output / "universal/zero/weight/fp32.pt"))
    shutil.rmtree(bench.output)
    print("  torch.load opens it, and gives the same values.")


def plan(_: Bench) -> None:
    print("\nPlanning a reshape to half the TP and twice the PP, from an index without data")
    for sizes in (
        (80, 8448, 8, 4, 16),
        (128, 25600, 8, 16, 32),
        (128, 25600, 8, 16, 128),
        (512, 12800, 8, 16, 32),
        (512, 12800, 8, 16, 128),
    ):
        _report_plan("tools.benchmark.planning", *map(str, sizes))
    print("Planning the export of DeepSeek-V3 from Megatron-Core at EP64 x PP16")
    _report_plan("tools.benchmark.planning_moe")


def _report_plan(*command: str) -> None:
    print(
        "  {parameters:17,} parameters {tensors:6,} tensors {ranks:7,} ranks: {seconds:5.1f} s "
        "{peak_mib:5.0f} MiB; {files:7,} files of {written:,} bytes".format(
            **measure.last_line(python("-m", *command))
        ),
        flush=True,
    )


CASES: dict[str, Callable[[Bench], None]] = {
    case.__name__: case
    for case in (
        convert,
        load,
        fsdp,
        bucket,
        mirror,
        reshape,
        export,
        names,
        core,
        large,
        large_names,
        average,
        decode,
        large_core,
        core_moe,
        shards,
        many,
        many_live,
        zip64,
        plan,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: convert)")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each run")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()}")
    compileall.compile_dir(Path(__file__).parents[2] / "unickpt", quiet=1)  # as pip does when it installs a package
    args.folder.mkdir(parents=True, exist_ok=True)
    for case in args.cases or ["convert"]:
        CASES[case](Bench(args.folder.resolve(), args.repeats, args.cold))


main()
