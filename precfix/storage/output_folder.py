"""Manage the output folder. Only unmodified files that precfix wrote are ever replaced."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.storage.files import content_hash, locked, scratch_folder, write_atomically
from precfix.storage.weights_file import stored_hash

MODEL, ENGINE, SCALED = "model.onnx", "model.engine", "model.fp32.onnx"
# Only the build script reads these. Unlike the models to deploy, they do not end in .onnx.
FALLBACK, SCALED_FALLBACK = f"{MODEL}.fallback", f"{SCALED}.fallback"
PLAN, WEIGHTS, REPORT, PAGE = "plan.yaml", "plan.weights.npz", "report.json", "report.html"
SCRIPT, TRTEXEC, DEEPSTREAM = "build_engine.py", "trtexec.sh", "deepstream.txt"
POLYGRAPHY, TIMINGS, CALIBRATION = "polygraphy_build.py", "timing.cache", "calibration.cache"
DEEPSTREAM_LABELS = "deepstream-labels.txt"
MOST_RUNGS, RUNG_WEIGHTS = 6, "rungs.weights.npz"
RUNGS = tuple(f"rung-{number}.yaml" for number in range(1, MOST_RUNGS + 1))
NAMES = (
    *(*RUNGS, RUNG_WEIGHTS, DEEPSTREAM_LABELS),
    *(MODEL, f"{MODEL}.data", SCALED, f"{SCALED}.data", ENGINE),
    *(FALLBACK, f"{FALLBACK}.data", SCALED_FALLBACK, f"{SCALED_FALLBACK}.data"),
    *(PLAN, WEIGHTS, REPORT, PAGE, SCRIPT, TRTEXEC, DEEPSTREAM, POLYGRAPHY, TIMINGS, CALIBRATION),
)
# A failed result goes in this subfolder if the folder has a result that passed.
FAILED = "failed"
# The file that lists the hashes of the written files, and the prefix of the backup folders.
_MANIFEST, _KEPT = ".precfix.json", "kept-"
_BATCH_MANIFEST = ".precfix-batch.json"


def holds_result(folder: Path) -> bool:
    """Whether a folder contains a result that precfix wrote."""
    return (
        os.path.exists(folder / _MANIFEST) or {"precfix", "plan"} <= _json(folder / REPORT).keys()
    )


def is_result_file(path: Path) -> bool:
    """Whether a file is part of a result, or a backup of one."""
    return path.name in NAMES and holds_result(_result_folder(path.parent))


def _result_folder(folder: Path) -> Path:
    """Return the output folder that a backup folder belongs to, or else the folder itself."""
    return folder.parent if folder.name.startswith(_KEPT) else folder


def check_output(folder: Path, inputs: Iterable[Path], plan: Path | None = None) -> None:
    """Raise an error, before any work is done, if the results cannot be written to a folder.

    `plan` is the plan file that is being applied, if there is one.
    """
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()  # it has no name, so a kill leaves nothing
        for part in folder.parts:
            with suppress(FileNotFoundError):
                (nearest / part).lstat()  # fails if the name is too long
    except OSError as error:
        cause = f"{nearest} is a file" if nearest.is_file() else error.strerror
        raise InputError(
            f"Results cannot be written in {folder}: {cause}. Choose another --output."
        ) from error
    for place in (folder, folder / FAILED):
        for source in inputs:
            if any(is_same(place / name, source) for name in NAMES):
                raise InputError(
                    f"Writing to {folder} would overwrite the input {source}. "
                    "Choose another --output."
                )
    present = [n for n in NAMES if os.path.lexists(folder / n) and n not in spared(folder, plan)]
    if present and not holds_result(folder):
        raise _foreign(folder, present)


def _foreign(folder: Path, names: Iterable[str]) -> InputError:
    return InputError(
        f"{folder} contains {', '.join(names)}, which precfix did not write and would replace. "
        "Choose another --output."
    )


def is_same(path: Path, other: Path) -> bool:
    """Whether both paths exist and refer to the same file."""
    return os.path.exists(path) and os.path.exists(other) and path.samefile(other)


def spared(folder: Path, plan: Path | None) -> tuple[str, ...]:
    """Return the names of the files that `apply` must leave as they are.

    When a plan is applied in its own folder, these are the plan and the rungs of the ladder.
    """
    if plan and is_same(folder / PLAN, plan):
        return PLAN, WEIGHTS, *RUNGS, RUNG_WEIGHTS
    is_rung = plan and any(is_same(folder / name, plan) for name in RUNGS)
    return (*RUNGS, RUNG_WEIGHTS) if is_rung else ()


def destination(folder: Path, passed: bool) -> Path:
    """Return where to write a result, so that a failure never replaces a result that passed."""
    earlier = holds_result(folder) and _json(folder / REPORT).get("passed") is not False
    return folder / FAILED if earlier and not passed else folder


def files_to_keep(folder: Path, keep: Collection[str] = ()) -> list[str]:
    """List the files to back up before a folder's result is replaced.

    These are the files that the user may have modified, apart from those in `keep`. They also
    include the weights that such files, or the user's copies of a plan, refer to.
    """
    present = [name for name in NAMES if os.path.lexists(folder / name)]
    changed = _changed(folder, (n for n in present if n not in keep), _json(folder / _MANIFEST))
    plans = [folder / name for name in changed if name in (PLAN, *RUNGS)]
    copies = [path for path in folder.glob("*.y*ml") if path.name not in NAMES]
    needed = [f"{name}.data" for name in changed]  # a model's external data
    for name in (WEIGHTS, RUNG_WEIGHTS):
        if (plans or copies) and (sha256 := stored_hash(folder / name)):
            is_safe = name in keep or kept_weights(folder, name, sha256)
            users = filter(Path.is_file, plans if is_safe else plans + copies)
            needed += [name for plan in users if sha256.encode() in plan.read_bytes()]
    return [name for name in present if name in changed or name in needed]


def kept_weights(folder: Path, name: str, sha256: str) -> Path | None:
    """Find rounded weights that a later run has moved to a backup folder."""
    kept = (place / name for place in sorted(_result_folder(folder).glob(f"{_KEPT}*")))
    return next((path for path in kept if stored_hash(path) == sha256), None)


def _changed(folder: Path, present: Iterable[str], written: Mapping[str, str]) -> list[str]:
    return [
        name
        for name in present
        if not (folder / name).is_file() or written.get(name) != content_hash(folder / name)
    ]


def place_for_changed(folder: Path) -> Path:
    """Return the path of the next unused backup folder."""
    return next(p for n in count(1) if not os.path.lexists(p := folder / f"{_KEPT}{n}"))


def _set_aside(folder: Path, names: Iterable[str], keep: Collection[str] = ()) -> None:
    """Move files to a new backup folder. Those in `keep` are copied instead."""
    aside = place_for_changed(folder)
    for name in names:
        aside.mkdir(exist_ok=True)
        (shutil.copy2 if name in keep else os.rename)(folder / name, aside / name)


@contextmanager
def replacing(folder: Path, keep: Collection[str] = ()) -> Iterator[Path]:
    """Yield a folder to write in. Its files replace the earlier result once all are complete.

    Only the files in `keep` remain from the earlier result. Modified files are backed up.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as stage:
        yield stage
        hashes = {path.name: content_hash(path) for path in sorted(stage.iterdir())}
        kept = {name: value for name, value in _json(folder / _MANIFEST).items() if name in keep}
        (stage / _MANIFEST).write_text(json.dumps(hashes | kept, indent=2), encoding="utf-8")
        for path in stage.iterdir():
            with path.open("r+b") as stream:
                os.fsync(stream.fileno())
        with locked(folder, wait=True):  # two runs must not interleave their files
            _set_aside(folder, files_to_keep(folder, keep), keep)
            # The engine goes first, so that a kill never leaves it beside another model.
            for name in (ENGINE, *set(NAMES).difference(hashes, keep)):
                (folder / name).unlink(missing_ok=True)
            for name in (_MANIFEST, *sorted(hashes, key=ENGINE.__eq__)):
                (stage / name).replace(folder / name)
            _remove_result(folder / FAILED)


def clear_summaries(folder: Path, names: Sequence[str]) -> None:
    """Remove or back up the summaries of an earlier batch. The first name is the JSON file."""
    written = _json(folder / _BATCH_MANIFEST)
    present = [name for name in names if os.path.lexists(folder / name)]
    if present and not written and "jobs" not in _json(folder / names[0]):
        raise _foreign(folder, present)
    changed = _changed(folder, present, written)
    _set_aside(folder, changed)
    for name in set(present).difference(changed):
        (folder / name).unlink(missing_ok=True)


def write_summaries(folder: Path, contents: Mapping[str, bytes]) -> None:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    for name, content in {_BATCH_MANIFEST: json.dumps(hashes).encode(), **contents}.items():
        write_atomically(folder / name, content)


def _remove_result(folder: Path) -> None:
    if os.path.exists(folder / _MANIFEST) and not files_to_keep(folder):
        for name in (*NAMES, _MANIFEST):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # it contains other files too
            folder.rmdir()


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
