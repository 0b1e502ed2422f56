"""Builds an output beside its destination and moves it into place, so that a kill at any moment loses nothing.

.<name>.unickpt-partial/
    lock         held while a conversion runs
    plan         a digest of the source and the options; work is reused only under the same digest
    token        shows the other workers that they see this very folder
    new/         the output so far
    journal.*    the finished parts
    committed    what identifies `new`, written just before it moves
    old          what --force replaces, where the file system cannot swap
"""

import errno
import fcntl
import os
import shutil
import uuid
from contextlib import suppress

from unickpt.errors import OutputError
from unickpt.files import sink, source

_LONGEST_NAME = 200
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


def staging_folder(destination: str) -> str:
    parent, name = os.path.split(os.path.realpath(destination))
    return os.path.join(parent, f".{os.fsdecode(os.fsencode(name)[:_LONGEST_NAME])}.unickpt-partial")


def _identity(path: str) -> str:
    """It survives a rename. An inode alone would not do: a folder that is removed and made anew often gets the same."""
    contents = source.list_folder(path) if source.is_folder(path) else source.stamp(path)
    return ascii((os.stat(path).st_ino, contents))


class Staging:
    """`inner` names the one file in `new` that is the output, if that is no folder."""

    def __init__(self, destination: str, inner: str | None = None) -> None:
        self.destination = os.path.realpath(destination)
        self.folder = staging_folder(destination)
        self._inner = inner
        self._lock: int | None = None
        self._new_parents: list[str] = []

    @property
    def new(self) -> str:
        return self._at("new")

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
            while self._lock is None:
                os.makedirs(self.folder, exist_ok=True)
                with suppress(FileNotFoundError):  # its last owner removed the folder meanwhile
                    self._try_lock()
            if os.path.lexists(self._at("old")) and not os.path.lexists(self.destination):
                os.rename(self._at("old"), self.destination)

    def _try_lock(self) -> None:
        descriptor = os.open(self._at("lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(self._at("lock"))):
                self._lock = descriptor
        except BlockingIOError:
            raise OutputError(
                f"{self.destination}: another conversion is writing it now. Wait for that, or choose another output."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # Without locks a folder of our own keeps two conversions apart, at the price of not resuming.
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder += f"-{uuid.uuid4().hex[:12]}"
            os.makedirs(self.folder)
            self._lock = descriptor
        finally:
            if self._lock is None:
                os.close(descriptor)

    def _read(self, name: str) -> str | None:
        return source.read_text(self._at(name)) if os.path.lexists(self._at(name)) else None

    def _write(self, name: str, text: str) -> None:
        sink.replace_text(self._at(name), text, self._at(f"{name}.tmp"))

    def leave_token(self) -> str:
        self._write("token", token := uuid.uuid4().hex)
        return token

    def has_token(self, token: str) -> bool:
        return self._read("token") == token

    def was_committed(self, digest: str) -> bool:
        """Whether an earlier run of this plan moved its output into place, and was cut short after that."""
        if self._read("plan") != digest or not os.path.exists(self.destination):
            return False
        return self._read("committed") == _identity(self.destination)

    def has_unfinished_work(self) -> bool:
        return os.path.lexists(self.new) and not os.path.lexists(self._at("committed"))

    def prepare(self, digest: str) -> None:
        with sink.writing(self.folder):
            if self._read("plan") != digest or self._has_links() or self._new_is_stale():
                self._clear()
                self._write("plan", digest)
            with suppress(FileNotFoundError):
                os.unlink(self._at("committed"))
            os.makedirs(self.new, exist_ok=True)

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
        return committed is not None and (not os.path.lexists(output) or committed != _identity(output))

    def commit(self, replace: bool) -> None:
        output = self._output()
        with sink.writing(self.destination):
            for folder, _, _ in os.walk(self.new):
                sink.flush(folder)
            self._write("committed", _identity(output))
            if not replace or not os.path.lexists(self.destination) or self._inner:
                os.rename(output, self.destination)  # refuses a folder that has appeared meanwhile
            elif not sink.exchange(output, self.destination):
                os.rename(self.destination, self._at("old"))
                try:
                    os.rename(output, self.destination)
                except BaseException:
                    if not os.path.lexists(self.destination):
                        os.rename(self._at("old"), self.destination)
                    raise
        sink.flush(os.path.dirname(self.destination))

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
        if self._lock is None or (os.path.lexists(self._at("old")) and not os.path.lexists(self.destination)):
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
