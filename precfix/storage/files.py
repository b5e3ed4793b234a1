"""Hash files, and write them so that a crash, a kill or a full disk leaves the old content."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from precfix.errors import BackendError

# No write takes this long, so an older partial file was left by a process that was killed.
ABANDONED_SECONDS = 3600
# A folder is locked within moments of being made.
_UNLOCKED_SECONDS = 60


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while block := stream.read(2**22):
            yield block


def content_hash(path: Path) -> str:
    found = hashlib.sha256()
    for block in blocks_of(path):
        found.update(block)
    return found.hexdigest()


@contextmanager
def reported_file_errors() -> Iterator[None]:
    """Convert an OSError to a BackendError that tells the user what to check."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise BackendError(
            f"A file could not be read or written{where}: {error.strerror or error}. Check the "
            "free space and the permissions in the output folder, the cache and TMPDIR. "
            "Earlier results are intact."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder. First remove any that killed runs have left in `parent`."""
    prefix = ".precfix-scratch-"
    for leftover in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError), locked(leftover, wait=False):
            if time.time() - leftover.stat().st_mtime > _UNLOCKED_SECONDS:
                shutil.rmtree(leftover)
    made = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
    with made as name, locked(Path(name), wait=True):
        yield Path(name)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Lock a folder.

    The system releases the lock however the process ends. Without `wait`, an OSError is raised if
    the folder cannot be locked.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(*([OSError] if wait else [])):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
