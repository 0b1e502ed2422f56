"""`unickpt.convert`."""

import os

from unickpt.api import opening
from unickpt.api.destination import check_tag_name, is_universal_output
from unickpt.api.opening import PathLike
from unickpt.api.writing import Result, Writing
from unickpt.readers.locate import absolute
from unickpt.transfer.pool import Pool
from unickpt.writers import universal
from unickpt.writers.stock_loader import parse_version


def convert(
    src: PathLike,
    dst: PathLike | None = None,
    *,
    tag: str | None = None,
    rules: PathLike | None = None,
    force: bool = False,
    strict: bool = True,
    weights_only: bool = False,
    for_deepspeed: str | None = None,
    workers: int | None = None,
    progress: bool = False,
    dry_run: bool = False,
) -> Result:
    """Write `src` in DeepSpeed's universal format to the tag folder `dst`, then `latest_universal` beside it.

    The arguments are the command's flags; see docs/commands.md.
    """
    version = None if for_deepspeed is None else parse_version(for_deepspeed)
    pool = Pool(workers, "Converting" if progress else None)
    writing = Writing(
        pool, lambda: opening.open_index(src, tag, rules, strict, weights_only, workers), force, strict, dry_run
    )
    destination = f"{writing.index.path}_universal" if dst is None else absolute(dst)
    check_tag_name(destination)
    plan = universal.plan(writing.index, os.path.basename(destination), version)
    return writing.run(plan, destination, ("universal", version, weights_only), is_universal_output)
