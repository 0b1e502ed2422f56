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

    Args:
        path: The checkpoint, or a folder above it. Of a folder with several engines, all are checked.
        tag: Which checkpoint of a save directory. By default the one that `latest` names.
        rules: A TOML file that says how TP shards the tensors, where the checkpoint does not.
        strict: False only warns where files do not seem to belong together.
        workers: The number of threads. By default from 4 to 8, or 24 for a bucket.
        progress: Show a progress bar.
        distributed: Share the work among the ranks of a torchrun or srun launch. Every rank has to make the call.
        also: Other nodes' folders with the rest of a checkpoint that was saved to node-local disks.

    Returns:
        A `Verification`, with `ok`, `problems` and `warnings`. Damage is listed there, and not raised.

    Raises:
        CheckpointNotFoundError, AmbiguousCheckpointError: The path holds no checkpoint, or several.
        StorageError: A bucket refused a request, or cannot be reached.
    """
    with open_communicator(distributed) as comm, storage_session(path, also, comm) as folder:
        return verify_all(folder, tag, rules, strict, partial(Pool, workers, "Verifying" if progress else None, comm))
