"""Writing one server's files, privately and within a limit."""

import errno
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.errors import DDTreeError
from ddtree.files import atomic, write_stored
from ddtree.recordings.served.format import FORMAT, LOG_FILE, SERVER_FILE, Server

from .options import RecordOptions

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


class LimitReached(Exception):
    pass


def check_folder(folder: Path) -> None:
    """A wrong path stops the start. A full disk doesn't, since it may have room later."""
    try:
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return
        raise DDTreeError(f'"record": the folder {folder} can\'t be made: {error.strerror}') from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise DDTreeError(f'"record": this user can\'t write in {folder}')


class Log:
    """A new folder in the recording. It is made with the first frame, so an idle server leaves nothing."""

    def __init__(self, options: RecordOptions, server: Server, head: Path | None, writers: int = 1) -> None:
        """`writers` servers, such as data-parallel ranks, share what is left of the limit."""
        self.server = server
        self.head = head
        stamp = server.started[:19].replace(":", "-")
        self.folder = options.folder / f"{stamp}-{secrets.token_hex(3)}"
        self.room = (options.max_bytes - _bytes_in(options.folder)) // writers
        self.length = 0  # of the whole frames
        self.is_made = False

    def append(self, frame: bytes) -> None:
        """If this raises, the log is as it was."""
        if not self.is_made:
            self._make(len(frame))
        if self.length + len(frame) > self.room:
            raise LimitReached
        # It is opened each time, so that deleting the folder frees the disk while the server runs.
        with (self.folder / LOG_FILE).open("r+b", buffering=0) as log:
            try:
                log.seek(self.length)
                unwritten = memoryview(frame)
                while unwritten:
                    unwritten = unwritten[log.write(unwritten) :]
            except OSError:
                log.truncate(self.length)
                raise
        self.length += len(frame)

    def _make(self, frame_bytes: int) -> None:
        if frame_bytes + (self.head.stat().st_size if self.head else 0) > self.room:
            raise LimitReached
        self.folder.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        self.folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        (self.folder / LOG_FILE).touch(PRIVATE_FILE)
        if self.head:
            with atomic(self.folder / HEAD_FILE) as partial:
                partial.touch(PRIVATE_FILE)
                shutil.copyfile(self.head, partial)
        # This comes last, since readers know a folder by it.
        write_stored(self.folder / SERVER_FILE, self.server, FORMAT)
        (self.folder / SERVER_FILE).chmod(PRIVATE_FILE)
        self.room -= _bytes_in(self.folder)
        self.is_made = True


def _bytes_in(folder: Path) -> int:
    """Of the servers' files alone, in a recording or in one of its folders."""
    total = 0
    for name in (LOG_FILE, HEAD_FILE, SERVER_FILE):
        for file in (*folder.glob(name), *folder.glob(f"*/{name}")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
    return total
