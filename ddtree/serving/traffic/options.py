"""The keys of `speculator_options` that concern recording."""

import errno
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddtree.errors import DDTreeError, true_or_false

RECORD_OPTIONS = {"record": None, "record_share": 1.0, "record_max_gb": 10.0, "record_salted": False}
PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


@dataclass(frozen=True)
class RecordOptions:
    folder: Path
    share: float  # of the requests
    max_bytes: int  # of the whole folder
    salted: bool = False  # whether requests with a `cache_salt` are recorded too

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "RecordOptions | None":
        """None if the server doesn't record."""
        folder, share, gigabytes, salted = (options[name] for name in RECORD_OPTIONS)
        if folder is None:
            for name, default in RECORD_OPTIONS.items():
                if options[name] != default:
                    raise DDTreeError(f'"{name}" does nothing without "record", the folder to record in')
            return None
        if not isinstance(folder, str) or not folder:
            raise DDTreeError(f'"record" must be the path of a folder, not {folder!r}')
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise DDTreeError(f'"record_share" must be above 0 and at most 1, not {share!r}')
        if type(gigabytes) not in (int, float) or not 0 < gigabytes < math.inf:
            raise DDTreeError(f'"record_max_gb" must be a number above 0, not {gigabytes!r}')
        salted = true_or_false('"record_salted"', salted)
        return cls(Path(folder).expanduser().absolute(), share, round(gigabytes * 1e9), salted)

    def takes(self, request_id: str, is_salted: bool) -> bool:
        """Whether to record a request. One with a `cache_salt` has asked to share nothing with others.

        The share goes by a hash, so that a request that resumes after a preemption gets the same answer.
        """
        is_in_share = zlib.crc32(request_id.encode(errors="replace")) < self.share * 2**32
        return is_in_share and (self.salted or not is_salted)

    def check_folder(self, create: bool = True) -> None:
        """A wrong path stops the start. A full disk doesn't, since it may have room later."""
        folder = self.folder
        while not create and not folder.exists():  # It can be made if the nearest one that exists allows it.
            folder = folder.parent
        try:
            folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return
            raise DDTreeError(f'"record": the folder {folder} can\'t be made: {error.strerror}') from None
        if not os.access(folder, os.W_OK | os.X_OK):
            raise DDTreeError(f'"record": this user can\'t write in {folder}')
