"""Builds an output beside its destination and moves it into place, so that a kill at any moment loses nothing.

.<name>.unickpt-partial/
    lock         held while a conversion runs
    plan         a digest of the source and the options; work is reused only under the same digest
    token        names the run that owns the folder, to its workers and to a rival that the lock did not keep out
    new/         the output so far; new-<digest> if another plan was here before
    journal.*    the finished parts
    committed    what identifies the output, written just before it moves
    old, old.*   what --force replaces, where one swap cannot do it
"""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress

from unickpt.errors import OutputError, busy_error
from unickpt.storage.local import sink
from unickpt.storage.local.reading import read_small, refresh, scan, stamp_of

_LONGEST_NAME = 200
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524)  # the last is the kernel's own ENOTSUPP, from Cray DVS
_UNSUPPORTED = (*_NO_LOCKS, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ESPIPE, errno.EMFILE)  # gcsfuse: the last
_LOCK_PAUSES = (0.01, 0.1, 0.5, 1.0, 2.0)  # seconds
_NAME_CACHE_SECONDS = 65.0  # by default an NFS client remembers an absent name for up to 60 s


def _folder_for(destination: str) -> str:
    parent, name = os.path.split(os.path.realpath(destination))
    return os.path.join(parent, f".{os.fsdecode(os.fsencode(name)[:_LONGEST_NAME])}.unickpt-partial")


def _identity(path: str) -> str:
    """It survives a rename. An inode alone would not do: a folder that is made again often gets the same."""
    contents = scan(path) if os.path.isdir(path) else stamp_of(path)
    return ascii((os.stat(path).st_ino, contents))


def holds_token(folder: str, token: str) -> bool:
    path = os.path.join(folder, "token")
    return os.path.lexists(path) and read_small(path) == token


def await_token(folder: str, token: str) -> bool:
    """Whether this node comes to see the staging folder that another has just made."""
    deadline = time.monotonic() + _NAME_CACHE_SECONDS
    while not holds_token(folder, token):
        if time.monotonic() > deadline:
            return False
        refresh(os.path.join(folder, "token"))
        time.sleep(min(_NAME_CACHE_SECONDS, 0.2))
    return True


class StagingFolder:
    """The hidden folder. The output is its `new`, or the file `inner` in that.

    `companions` are further files in it, with their destinations. One that is not written has its earlier version
    removed. They are replaced while the main file is absent, so that it is never beside those of another run.
    """

    def __init__(self, destination: str, inner: str | None, companions: Mapping[str, str]) -> None:
        self.destination = os.path.realpath(destination)
        self.folder = _folder_for(destination)
        self.token = ""
        self.can_be_continued = True
        self._inner = inner
        self._companions = {name: os.path.realpath(path) for name, path in companions.items()}
        self._new = "new"
        self._lock: int | None = None
        self._new_parents: list[str] = []

    @property
    def new(self) -> str:
        return self._at(self._new)

    def _at(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def acquire(self) -> None:
        parent = os.path.dirname(self.folder)
        while not os.path.lexists(parent):
            self._new_parents.append(parent)
            parent = os.path.dirname(parent)
        with sink.writing(self.destination):
            if os.path.islink(self.folder):
                raise OutputError(f"{self.folder}: is a link, where unickpt keeps its unfinished work. Remove it.")
            for pause in _LOCK_PAUSES:
                os.makedirs(self.folder, exist_ok=True)
                with suppress(FileNotFoundError):  # its last owner removed the folder meanwhile
                    self._try_lock()
                if self._lock is not None:
                    break
                time.sleep(pause)
            else:
                raise OutputError(
                    f"{self.folder}: its lock file keeps vanishing or changing. Stop what removes it, or choose "
                    "another output."
                )
            self._new = min((name for name in os.listdir(self.folder) if name.startswith("new-")), default="new")
            self._undo_commit()

    def _undo_commit(self) -> None:
        """Put everything back after a commit that did not get as far as the main file or folder."""
        if os.path.lexists(self.destination) or os.path.islink(self.new):
            return
        committed = (self._read("committed") or "").splitlines()[1:]
        for name, path in self._companions.items():
            if os.path.isdir(self.new) and os.path.exists(path) and _identity(path) in committed:
                os.rename(path, os.path.join(self.new, name))
        for aside, path in reversed(self._asides().items()):
            if os.path.lexists(aside) and not os.path.lexists(path):
                os.rename(aside, path)

    def _asides(self) -> dict[str, str]:
        """Where each destination's earlier contents wait during a commit. The main one is first."""
        companions = {self._at(f"old.{at}"): path for at, path in enumerate(self._companions.values())}
        return {self._at("old"): self.destination} | companions

    def _try_lock(self) -> None:
        descriptor = os.open(self._at("lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(self._at("lock"))):
                self._lock = descriptor
        except BlockingIOError:
            raise busy_error(self.destination) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # Without locks a folder of our own keeps two conversions apart, at the price of not resuming.
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder += f"-{uuid.uuid4().hex[:12]}"
            self.can_be_continued = False
            os.makedirs(self.folder)
            self._lock = descriptor
        finally:
            if self._lock is None:
                os.close(descriptor)

    def _read(self, name: str) -> str | None:
        return read_small(self._at(name)) if os.path.lexists(self._at(name)) else None

    def _write(self, name: str, text: str) -> None:
        sink.replace_text(self._at(name), text, self._at(f"{name}.tmp"))

    def is_taken_over(self) -> bool:
        """Whether a later run has the folder now, as it can where a lock holds on one node only."""
        return bool(self.token) and not holds_token(self.folder, self.token)

    def require_ownership(self) -> None:
        if self.is_taken_over():
            raise OutputError(
                f"{self.destination}: another conversion has begun to write it, or its unfinished work was removed. "
                "Wait for that conversion, or choose another output."
            )

    def was_committed(self, digest: str) -> bool:
        """Whether an earlier run of this plan moved its output into place, and was cut short after that."""
        if self._read("plan") != digest or not os.path.exists(self.destination):
            return False
        return (self._read("committed") or "").partition("\n")[0] == _identity(self.destination)

    def has_unfinished_work(self) -> bool:
        return os.path.lexists(self.new) and not os.path.lexists(self._at("committed"))

    def prepare(self, digest: str) -> None:
        with sink.writing(self.folder):
            earlier = self._read("plan")
            if earlier != digest or self._has_links() or self._new_is_stale():
                self._clear()
                # If the earlier run is alive on another node, its writes must not land in our files.
                self._new = "new" if earlier in (None, digest) else f"new-{digest[:12]}"
                self._write("plan", digest)
            self._write("token", token := uuid.uuid4().hex)
            self.token = token
            with suppress(FileNotFoundError):
                os.unlink(self._at("committed"))
            os.makedirs(self.new, exist_ok=True)
        self._probe()

    def _probe(self) -> None:
        """Mounted object stores may lack what the end of the work needs, so it is tried at the start."""
        first, second = self._at("probe"), self._at("probed")
        try:
            for folder in (first, second):
                shutil.rmtree(folder, ignore_errors=True)
            with sink.FileSink(os.path.join(first, "file")) as file:
                file.write(1, b"1")
                file.write(0, b"0")
            if not self._inner:
                with sink.writing(self.destination):
                    os.mkdir(second)
                    os.rename(first, os.path.join(second, "moved"))
        except OutputError as error:
            cause = error.__cause__
            if not isinstance(cause, OSError) or cause.errno not in _UNSUPPORTED:
                raise
            raise OutputError(
                f"{self.destination}: its file system cannot rename a folder or write a file out of order "
                f"({cause.strerror}), as with a mounted object store. Give its s3:// URL, or write to a disk."
            ) from cause

    def _output(self) -> str:
        return os.path.join(self.new, self._inner) if self._inner else self.new

    def _has_links(self) -> bool:
        """We make none. The folder may have come with an untrusted checkpoint, and must not lead a write elsewhere."""
        return any(
            os.path.islink(os.path.join(parent, name))
            for parent, folders, files in os.walk(self.folder)
            for name in (*folders, *files)
        )

    def _new_is_stale(self) -> bool:
        """After a swap, `new` holds the output that was replaced."""
        committed, output = self._read("committed"), self._output()
        if committed is None:
            return False
        return not os.path.lexists(output) or committed.partition("\n")[0] != _identity(output)

    def commit(self, replace: bool) -> None:
        output = self._output()
        moves = {os.path.join(self.new, name): path for name, path in self._companions.items()}
        moves = {staged: path for staged, path in moves.items() if os.path.lexists(staged)} | {output: self.destination}
        with sink.writing(self.destination):
            for folder, _, _ in os.walk(self.new):
                sink.flush(folder)
            self.require_ownership()
            self._write("committed", "\n".join(map(_identity, reversed(moves))))
            if not self._companions and (self._inner or not replace or not os.path.lexists(self.destination)):
                os.rename(output, self.destination)  # refuses a folder that has appeared meanwhile
            elif self._companions or not sink.exchange(output, self.destination):
                self._replace_in_steps(moves)
        sink.flush(os.path.dirname(self.destination))

    def _replace_in_steps(self, moves: dict[str, str]) -> None:
        try:
            for aside, path in self._asides().items():
                if os.path.lexists(path):
                    os.rename(path, aside)
            for staged, path in moves.items():
                os.rename(staged, path)
        except BaseException:
            self._undo_commit()
            raise

    def _clear(self) -> None:
        # What marks a commit goes last, so that a run killed while it cleans up is still recognised.
        last = ("plan", "committed")
        for name in sorted(os.listdir(self.folder), key=lambda name: (not name.startswith("journal"), name in last)):
            path = self._at(name)
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            elif name != "lock":
                os.unlink(path)

    def remove(self) -> None:
        is_unrestored = not os.path.lexists(self.destination) and any(map(os.path.lexists, self._asides()))
        is_anothers = self.is_taken_over() and os.path.lexists(self._at("token"))
        if self._lock is None or is_unrestored or is_anothers:
            return
        with suppress(OSError):
            self._clear()
            with suppress(FileNotFoundError):
                os.unlink(self._at("lock"))
            self.release()  # NFS keeps an open file in its folder
            for folder in (self.folder, *self._new_parents):
                os.rmdir(folder)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
