"""Whatever a release offered, every later one does. data/public_surface.txt lists it, and only ever grows."""

import contextlib
import inspect
import io
import json
import re

import unickpt
import unickpt.run
from tests.support.paths import DATA, sample
from unickpt.cli.main import main

SAVED = sample("ds0.20-zero2-bf16-dp3-frozen-tied")
DRY_RUN = ("--to", "dcp", "--dry-run", "--json")


def printed(command, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        command([str(word) for word in argv])
    return out.getvalue()


def parameters(name, function):
    yield name
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({'*' if parameter.kind is parameter.KEYWORD_ONLY else at}, {parameter.name}{default})"


def names():
    for name in unickpt.__all__:
        value = getattr(unickpt, name)
        if inspect.isfunction(value):
            yield from parameters(name, value)
        else:
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)


def attributes(folder):
    checkpoint, comparison = unickpt.open(SAVED), unickpt.diff(SAVED, sample("ds0.20-zero1-bf16-dp11"))
    results = [checkpoint, checkpoint.layout, checkpoint.info(checkpoint.names[0]), comparison, unickpt.verify(SAVED)]
    written = unickpt.convert(SAVED, folder / "out", to="universal")
    for result in (*results, comparison.differences[0], written, written.account[0], unickpt.UsageError()):
        for key in (key for key in dir(result) if not key.startswith("_") and key not in dir(Exception)):
            name, value = f"{type(result).__name__}.{key}", getattr(result, key)
            yield from parameters(name, value) if inspect.ismethod(value) else [name]


def flags():
    for command in ("convert", "reshape", "inspect", "verify", "diff", "run"):
        text = printed(unickpt.run.main, "-h") if command == "run" else printed(main, command, "-h")
        for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line))
            yield from (f"{command} {line.split()[0]} {word}" for word in re.findall(r"(?<=[{,])\w+", line))


def keys(prefix, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            is_by_name = key in ("tied", "options", "tensors", "files") and isinstance(item, dict)
            yield from keys(f"{prefix}.{key}", list(item.values()) if is_by_name else item)
    elif isinstance(value, list):
        yield from (key for item in value for key in keys(prefix, item))


def surface(folder):
    reports = {"inspect": ["--tensors"], "verify": ["-q"], "diff": [sample("ds0.20-zero1-bf16-dp11"), "-q"]}
    found = {*names(), *attributes(folder), *flags()}
    for command, more in reports.items():
        found.update(keys(f"{command} --json ", json.loads(printed(main, command, SAVED, "--json", *more))))
    found.update(keys("inspect --all --json ", json.loads(printed(main, "inspect", SAVED, "--all", "--json"))))
    other = unickpt.convert(SAVED, folder / "rounded", to="safetensors", dtype="bf16")
    found.update(keys("convert --json ", json.loads(printed(main, "convert", other.destination, *DRY_RUN))))
    return found | set(
        keys("diff --json ", json.loads(printed(main, "diff", SAVED, other.destination, "--json", "-q")))
    )


def test_nothing_is_lost_and_all_that_is_new_is_listed(tmp_path):
    assert surface(tmp_path) == set((DATA / "public_surface.txt").read_text().splitlines())
