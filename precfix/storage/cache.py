"""The cache of measurements and engines. Entries are named by content, so runs can share it."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.storage.files import ABANDONED_SECONDS, write_atomically

_MAX_ENGINE_BYTES = 8 * 2**30
# Another run may be about to use a file that was touched this recently.
_IN_USE_SECONDS = 6 * 3600


def digest(*parts: object) -> str:
    """Return a hash of the values' `repr`, for use as a key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _default_folder() -> Path:
    if chosen := os.environ.get("PRECFIX_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "precfix"


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        folder = folder or _default_folder()
        self.folder = folder.absolute() / "v2"
        self.engines = self.folder / "engines"
        self._records = self.folder / "records"
        try:
            self.engines.mkdir(parents=True, exist_ok=True)
            self._records.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot use {folder} as the cache: {error.strerror}. Choose another with --cache."
            ) from error

    def get(self, key: str) -> Any:
        """Read a record.

        Return None if it is missing or damaged, so that the caller measures it again.
        """
        try:
            checksum, _, text = (self._records / key).read_text().partition("\n")
        except (OSError, ValueError):
            return None
        return json.loads(text) if checksum == digest(key, text) else None

    def put(self, key: str, record: Any) -> None:
        text = json.dumps(record)
        write_atomically(self._records / key, f"{digest(key, text)}\n{text}".encode())

    def trim(self) -> None:
        """Delete the least recently used engines of a full cache, and files of killed runs."""
        entries = []
        for path in self.engines.iterdir():
            with suppress(OSError):
                entries.append((path.stat().st_mtime, path.stat().st_size, path))
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            idle = time.time() - used
            abandoned = path.suffix == ".part" and idle > ABANDONED_SECONDS
            if abandoned or (total > _MAX_ENGINE_BYTES and idle > _IN_USE_SECONDS):
                path.unlink(missing_ok=True)
                total -= size
