"""`unickpt.verify`."""

from functools import partial

from unickpt.checkpoint.session import Also, storage_session
from unickpt.checkpoint.verify import Verification, verify_all
from unickpt.distributed.launch import open_communicator
from unickpt.storage.source import PathLike
from unickpt.transfer.pool import Pool


def verify(
    path: PathLike,
    tag: str | None = None,
    *,
    rules: PathLike | None = None,
    strict: bool = True,
    workers: int | None = None,
    progress: bool = False,
    distributed: bool = False,
    also: Also = (),
) -> Verification:
    """Check that a checkpoint is complete, that its files belong together, every checksum, and that it is finite.

    Of a folder with several engines it checks all. It lists every problem, and raises only if it cannot tell which
    checkpoint is meant.
    """
    with open_communicator(distributed) as comm, storage_session(path, also, comm) as folder:
        return verify_all(folder, tag, rules, strict, partial(Pool, workers, "Verifying" if progress else None, comm))
