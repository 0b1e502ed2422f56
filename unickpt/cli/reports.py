"""The commands' reports, as lines of text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import unickpt
from unickpt.api.writing import Result
from unickpt.core.account import AccountEntry, describe_omissions
from unickpt.core.layout import Layout
from unickpt.errors import counted, listed
from unickpt.terminal import printable, printable_lines, size

_SHOWN = 10
_LAYER = re.compile(r"(.*?\.)??[0-9]+(?=\.)")


def format_table(rows: list[list[str]], indent: str = "") -> Iterator[str]:
    """Aligned columns. Cells are never wrapped or cut, so that names can be copied and searched."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_result(result: Result) -> Iterator[str]:
    total = sum(result.files.values())
    rows = [["Source", result.source], ["", f"{result.producer}, {result.layout}"]]
    rows += [["Names", " to ".join(result.names)]] if result.names else []
    rows += [["Placement", "; ".join(result.rules_used)]] if result.rules_used else []
    rows += [["Would write" if result.dry_run else "Wrote", result.destination]]
    rows += [["", str(result.new_layout)]] if result.new_layout else []
    rows += [["", f"{counted(result.tensors, 'tensor')} in {counted(len(result.files), 'file')}, {size(total)}"]]
    rows += _list_account(result.account)
    if not result.dry_run:
        reused = f"; {size(result.bytes_reused)} reused from an interrupted run" if result.bytes_reused else ""
        files = counted(result.files_read, "file")
        rows += [["Read", f"{size(result.bytes_read)} from {files} in {result.seconds:.1f} s{reused}"]]
    yield from format_table(rows)
    if result.dry_run and result.new_layout:
        yield ""
        yield from format_table([[name, size(amount)] for name, amount in result.files.items()], indent="  ")
    yield from map(printable, ["", *result.advice, *(f"  - {note}" for note in result.notes)])


def _list_account(account: Sequence[AccountEntry]) -> Iterator[list[str]]:
    yield ["Carried", ", ".join(entry.item for entry in account if entry.fate == "carried")]
    for at, line in enumerate(describe_omissions(account)):
        yield ["" if at else "Left out", line]


def format_verification(result: "unickpt.Verification") -> Iterator[str]:
    for problem in result.problems:
        yield f"problem: {printable_lines(problem)}"
    verdict = "OK" if result.ok else counted(len(result.problems), "problem")
    yield f"{printable(result.path)}: {verdict} ({counted(result.files, 'file')}, {size(result.bytes_read)} read)"


def group_differences(result: "unickpt.Comparison") -> list[dict[str, Any]]:
    """How many tensors differ, and the largest relative difference. The largest comes first."""
    sizes: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    for each in result.differences:
        if each.relative is not None:
            layer = match[0] if (match := _LAYER.match(each.name)) else each.name.rpartition(".")[0] or each.name
            sizes[layer, each.state].append(each.relative)
    return [
        {"layer": layer, "state": state, "tensors": len(found), "relative": max(found)}
        for (layer, state), found in sizes.items()
    ]


def _summary(entries: list[dict[str, Any]]) -> Iterator[str]:
    cells = {(entry["layer"], entry["state"]): f"{entry['relative']:.2g} ({entry['tensors']})" for entry in entries}
    layers, states = (list(dict.fromkeys(column)) for column in zip(*cells, strict=True))
    yield "The largest relative difference, and how many tensors differ:"
    rows = [[layer, *(cells.get((layer, state), "-") for state in states)] for layer in layers[:_SHOWN]]
    yield from format_table([["Layer", *states], *rows], indent="  ")
    yield from ([f"  ... and {counted(len(layers) - _SHOWN, 'more layer')}"] if len(layers) > _SHOWN else [])
    yield ""


def format_comparison(result: "unickpt.Comparison") -> Iterator[str]:
    count = len(result.differences)
    if summary := group_differences(result):
        yield from _summary(summary)
    sized = [each for each in result.differences if each.relative is not None][:_SHOWN]
    shown = [*sized, *[each for each in result.differences if each.relative is None][: 2 * _SHOWN]]
    yield from (printable(str(difference)) for difference in shown)
    if count > len(shown):
        yield f"... and {count - len(shown)} more, which --json lists."
    if result.notes:
        names = [note.partition(":")[0] for note in result.notes]
        yield printable(f"Not counted, since they come with the layout, the launch or the format: {listed(names)}.")
    yield f"Different: {counted(count, 'difference')}." if count else f"Same: {counted(result.tensors, 'tensor')}."


def format_run(found: dict[str, Any]) -> Iterator[str]:
    rows = [
        [
            each["name"] + (" *" if each["is_default"] else ""),
            "-" if each["step"] is None else str(each["step"]),
            each["format"] or "-",
            str(Layout(**each["layout"])) if each["layout"] else "-",
            size(each["bytes"]),
            f"{datetime.fromisoformat(each['time']).astimezone():%Y-%m-%d %H:%M}" if each["time"] else "-",
            {True: "yes", False: "NO", None: "unknown"}[each["complete"]],
        ]
        for each in found["checkpoints"]
    ]
    yield from format_table([["Checkpoint", "Step", "Format", "Layout", "Size", "Saved", "Complete"], *rows])
    if any(each["is_default"] for each in found["checkpoints"]):
        yield "\n* is read when you give the run's folder."
    for each in (found, *found["checkpoints"]):
        yield from (f"\nproblem: {printable_lines(problem)}" for problem in each["problems"][:1])


def format_description(found: dict[str, Any]) -> Iterator[str]:
    steps, optimizer, sizes = found["steps"], found["optimizer"], found["sizes"]
    counters = {**steps, "optimizer step": optimizer["step"], "loss scale": optimizer["loss_scale"]}
    absent = listed(found["absent"]) or (
        "frozen parameters (exclude_frozen_parameters)" if found["frozen_excluded"] else ""
    )
    rows = [
        ["Checkpoint", found["path"]],
        ["Producer", f"{found['producer']} ({found['format']} format)"],
        ["Layout", f"{Layout(**found['layout'])}, {found['precision']}"],
        *_megatron_core(found.get("megatron_core")),
        ["Steps", ", ".join(f"{name} {value}" for name, value in counters.items() if value is not None)],
        [
            "Size",
            f"{sizes['trained_parameters']:,} trained and {sizes['frozen_parameters']:,} frozen parameters; "
            f"{counted(sizes['tensors'], 'tensor')}; {counted(sizes['files'], 'file')}, {size(sizes['bytes'])}",
        ],
        [
            "Optimizer",
            optimizer["wrapper"] and f"{optimizer['wrapper']}; states: {listed(optimizer['states']) or 'none'}",
        ],
        *([f"  group {number}", _group(group)] for number, group in enumerate(optimizer["groups"])),
        ["Frozen", listed(found["frozen"])],
        ["Buffers", listed(found["buffers"])],
        ["Tied", listed([f"{alias} = {name}" for alias, name in found["tied"].items()])],
        ["Absent", absent],
        ["Extra state", listed(found["extra_state"])],
        ["Client state", listed(found["client_state"], 10)],
        ["Placement", "; ".join(found["rules_used"])],
    ]
    yield from format_table([row for row in rows if row[1]])
    yield ""
    yield from format_table(
        [
            ["Stage", "MP ranks", "DP ranks", "Parameters", "Layers"],
            *(_stage(found, stage) for stage in found["stages"]),
        ]
    )
    if "tensors" in found:
        yield ""
        rows = [
            [name, str(entry["shape"]), entry["dtype"], entry["role"], entry["placement"], " ".join(entry["states"])]
            for name, entry in found["tensors"].items()
        ]
        yield from format_table([["Tensor", "Shape", "Type", "Role", "Placement", "States"], *rows])
    if details := found.get("extra_state_details"):
        yield ""
        rows = [
            [
                name,
                entry["encoding"],
                entry["recipe"] or "-",
                size(entry["bytes"]) + (" (grown)" if entry["has_grown"] else ""),
            ]
            for name, entry in details.items()
        ]
        yield from format_table([["Extra state", "Encoding", "Recipe", "Size"], *rows])
    yield from (f"\nproblem: {printable_lines(problem)}" for problem in found["problems"])


def _megatron_core(core: dict[str, Any] | None) -> Iterator[list[str]]:
    if core:
        yield ["", f"{core['virtual_stages']} virtual stages" if core["virtual_stages"] > 1 else ""]
        limit = f" ({core['limit']})" if core["limit"] else ""
        rest = "" if core["loads_by_itself"][1:] else "; all else needs `convert --to megatron-core`"
        yield ["Loads as it is", f"in Megatron-Core with other {', '.join(core['loads_by_itself'])}{limit}{rest}"]


def _group(group: dict[str, Any]) -> str:
    shown = {key: value for key, value in group["options"].items() if value is not None and value is not False}
    return f"{counted(group['tensors'], 'tensor')}; " + ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in shown.items()
    )


def _stage(found: dict[str, Any], stage: dict[str, Any]) -> list[str]:
    ranks = [
        f"{low}-{high}" if high > low else str(low) for low, high in (stage["mp_ranks"], (0, found["layout"]["dp"] - 1))
    ]
    return [str(stage["stage"]), *ranks, f"{stage['parameters']:,}", listed(stage["layers"], 8)]
