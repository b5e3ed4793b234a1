"""Write files so that a crash, a kill or a full disk leaves what was there before."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING_PREFIX = ".precfix-staging-"
# No write takes this long, so an older leftover belongs to a process that was killed.
ABANDONED_SECONDS = 3600


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged(folder: Path, owned: Iterable[str]) -> Iterator[Path]:
    """Yield a folder to write in. Its files replace those in `folder` only once all are whole.

    Files named in `owned` that were not written again are removed, so that none is left stale.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as name:
        yield Path(name)
        written = sorted(Path(name).iterdir())
        for path in written:
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
        for stale in set(owned) - {path.name for path in written}:
            (folder / stale).unlink(missing_ok=True)
        for path in written:
            path.replace(folder / path.name)
