"""Read and write job.json, the record of a finished job that lets a later run skip it."""

import glob
import json
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from precfix import __version__
from precfix.batch.job import LOCK, RECORD, Job, Outcome
from precfix.errors import InputError
from precfix.model.onnx_io.tensors import external_files
from precfix.options import Options
from precfix.storage.cache import digest
from precfix.storage.files import content_hash, write_atomically

# These change how long a job takes, but not its result.
_INCIDENTAL = ("cache", "host_cache", "parallel_builds", "output")
_LIBRARIES = ("onnxruntime", "tensorrt", "tensorrt-rtx")


def fingerprint(job: Job) -> str:
    """Hash everything that a job's result depends on.

    Files are hashed by content, so a fresh checkout or a moved folder gives the same hash.
    """
    options = Options(**job.options)
    given = {f.name: getattr(options, f.name) for f in fields(options) if f.name not in _INCIDENTAL}
    model = _content((job.model, *_weight_files(job.model)))
    plan = [content_hash(job.plan)] if job.plan else []  # it includes its weights' hash
    return digest(_software(), model, _content(given), *plan)


def finished(job: Job, key: str) -> Outcome | None:
    """Return the recorded outcome, if the fingerprint matches and its files are unchanged."""
    if job.options.get("data_loader_script"):
        return None  # only running it would show whether its samples have changed
    if (labels := job.options.get("labels")) and labels.is_file():
        is_dataset = labels.suffix.lower() in (".yaml", ".yml")
        if is_dataset or job.options.get("inputs") is None:
            return None  # the files that it names are not in the fingerprint
    try:
        record = json.loads((job.folder / RECORD).read_bytes())
        stored = record["outcome"]
        outcome = Outcome(**stored | {k: tuple(v) for k, v in stored.items() if type(v) is list})
        if record["fingerprint"] == key and record["hashes"] == _hashes(job, outcome):
            return replace(outcome, reused=True)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass  # the job has not run, or its record is damaged
    return None


def remember(job: Job, key: str, outcome: Outcome) -> None:
    """Record a job's outcome, with its fingerprint and the hashes of the files that it wrote."""
    record = {"fingerprint": key, "hashes": _hashes(job, outcome), "outcome": asdict(outcome)}
    write_atomically(job.folder / RECORD, json.dumps(record, indent=2).encode())


def _hashes(job: Job, outcome: Outcome) -> dict[str, str]:
    return {name: content_hash(job.folder / name) for name in outcome.files}


def _content(value: Any) -> object:
    if isinstance(value, Path):
        return _path_content(value)
    if is_dataclass(value):
        return [_content(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, Mapping):
        return sorted((str(key), _content(item)) for key, item in value.items())
    return [_content(item) for item in value] if isinstance(value, list | tuple) else value


def _path_content(path: Path) -> object:
    if path.is_file():
        return content_hash(path)
    if not path.is_dir():
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        return [_path_content(match) for match in matches if match != path]
    found = []
    for folder, inner, names in os.walk(path, followlinks=True):
        # Results may be inside an input folder, and must not count as changed inputs.
        inner[:] = [name for name in inner if not Path(folder, name, LOCK).exists()]
        files = (Path(folder, name) for name in names)
        found += [
            (str(file.relative_to(path)), content_hash(file)) for file in files if file.is_file()
        ]
    return sorted(found)


def _weight_files(model: Path) -> list[Path]:
    try:
        return external_files(onnx.ModelProto.FromString(model.read_bytes()), model)
    except (OSError, DecodeError, InputError):
        return []  # the repair will report what is wrong with the model


def _software() -> list[str]:
    found = [__version__, platform.machine(), os.environ.get("PRECFIX_TENSORRT", "")]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{library} {metadata.version(library)}")
    return found
