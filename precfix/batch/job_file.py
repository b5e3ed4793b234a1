"""Read a job file, and multiply its jobs by its matrix.

From weakest to strongest, a job's settings are `defaults`, the file's matrix, the job's own keys
and the job's own matrix.
"""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.batch.job import Job
from precfix.batch.settings import (
    JOB_KEYS,
    NAME,
    OPTIONS,
    Checker,
    JobSettings,
    Setting,
    setting,
    with_config,
)
from precfix.options import SPECS, Options
from precfix.options.validation import nearest
from precfix.options.yaml_file import Section, read_yaml
from precfix.storage.cache import digest
from precfix.storage.output_folder import NAMES
from precfix.storage.plan_file import read_plan

FILE_KEYS = ("output", "defaults", "matrix", "jobs")
# The batch's own files, which lie beside the jobs' folders.
JSON, JUNIT, INDEX = "batch.json", "junit.xml", "index.html"
_MOST_JOBS = 10_000
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class JobFile:
    path: Path
    folder: Path
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class _Matrix:
    axes: Mapping[str, list[Setting]]
    excluded: list[JobSettings]


@dataclass(frozen=True)
class _Entry:
    """An item of `jobs`. Its matrix is complete, and `own` are the axes that it set itself."""

    section: Section
    settings: JobSettings
    matrix: _Matrix
    own: frozenset[str]


def read_jobs(path: Path, output: Path | None = None) -> JobFile:
    """Read a job file. Raises JobFileError with every mistake. `output` replaces the file's own."""
    path = path.absolute()  # and so is every path in it: a worker has another working directory
    root, checker = read_yaml(path, "a job file"), Checker()
    for key in (key for key in root if key not in FILE_KEYS):
        misplaced = key.replace("-", "_") in (*OPTIONS, *JOB_KEYS)
        hint = "Move it under `defaults`." if misplaced else nearest(key, FILE_KEYS)
        checker.note(root, key, f"There is no key '{key}' at the top of a job file. {hint}")
    folder = path.parent / Options().output
    with checker.noting():
        if root.get("output") is not None:
            folder = setting(root, "output", root["output"]).value
    defaults = checker.settings(checker.mapping(root, "defaults"))
    shared = _matrix(checker, root, _Matrix({}, []))
    sections = checker.mappings(root, "jobs", "model: detector.onnx")
    entries = [_entry(checker, s, shared) for s in sections or [Section(path, root.line)]]
    if sum(math.prod(map(len, entry.matrix.axes.values())) for entry in entries) > _MOST_JOBS:
        checker.note(root, "matrix", f"The file makes over {_MOST_JOBS:,} jobs. Split it.")
    checker.finish()

    folder = (output or folder).resolve()
    found = [(e.section, job) for e in entries for job in _jobs(checker, e, defaults, folder)]
    _check_apart(checker, found, folder)
    checker.finish()
    if not found:
        raise root.error("`exclude` leaves no job. Exclude less.", "matrix")
    return JobFile(path, folder, tuple(job for _, job in found))


def _entry(checker: Checker, section: Section, shared: _Matrix) -> _Entry:
    name = section.get("name")
    if name is not None and not (isinstance(name, str) and NAME.fullmatch(name)):
        checker.note(
            section,
            "name",
            f"The name {name!r:.80} cannot name a folder. Begin with a letter or digit, "
            "and go on with those and _ . @ + -",
        )
    settings = checker.settings(section, own=("name", "matrix"))
    matrix = _matrix(checker, section, shared)
    own = frozenset(name for name, axis in matrix.axes.items() if axis is not shared.axes.get(name))
    axes = {name: axis for name, axis in matrix.axes.items() if name in own or name not in settings}
    return _Entry(section, settings, _Matrix(axes, matrix.excluded), own)


def _matrix(checker: Checker, parent: Section, inherited: _Matrix) -> _Matrix:
    section, axes = checker.mapping(parent, "matrix"), dict(inherited.axes)
    for key, name in checker.keys(section, own=("exclude",)):
        axes[name] = []
        if not isinstance(section[key], list) or not section[key]:
            checker.note(section, key, f"In a matrix, `{key}` takes a list, such as [a, b].")
            continue
        for written in section[key]:
            with checker.noting():
                axes[name].append(setting(section, key, written))
    excluded = list(inherited.excluded)
    for rule in checker.mappings(section, "exclude", "{target: dla, host: null}"):
        unwanted: JobSettings = {}
        for key, name in checker.keys(rule, own=()):
            with checker.noting():
                unwanted[name] = setting(rule, key, rule[key])
        excluded.append(unwanted)
    return _Matrix(axes, excluded)


def _jobs(checker: Checker, entry: _Entry, defaults: JobSettings, folder: Path) -> Iterator[Job]:
    axes = entry.matrix.axes
    labels = {name: _labels(name, axis) for name, axis in axes.items()}
    for indices in itertools.product(*(range(len(axis)) for axis in axes.values())):
        picks = dict(zip(axes, indices, strict=True))
        cell = {name: axes[name][index] for name, index in picks.items()}
        own = with_config({name: one for name, one in cell.items() if name in entry.own})
        merged = defaults | with_config(cell) | entry.settings | own
        if any(_matches(rule, cell | merged) for rule in entry.matrix.excluded):
            continue
        options = {name: one.value for name, one in merged.items() if one.value is not None}
        if "model" not in options:
            checker.note(
                entry.section, None, "A job needs a model. Under `jobs`, write `- model: PATH`."
            )
            return
        model, timeout = options.pop("model"), options.pop("timeout", None)
        stem = entry.section.get("name") or ("" if "model" in axes else _word(_model_name(model)))
        parts = (labels[name][picks[name]] for name in sorted(picks, key=lambda n: n != "model"))
        name = "-".join(filter(None, (stem, *parts)))
        output = options.pop("output", folder / name).resolve()
        plan = options.pop("plan", None)
        with checker.noting():
            options = _beside_plan(entry, plan, options, {*entry.settings, *cell})
            yield Job(name, model, output, options, timeout, plan)


def _beside_plan(
    entry: _Entry, plan: Path | None, options: dict[str, Any], own: set[str]
) -> dict[str, Any]:
    """Keep the options that apply with this plan or with none. Defaults may serve other jobs."""
    command = "apply" if plan else "repair"
    kept = {name: value for name, value in options.items() if command in SPECS[name].commands}
    if unused := sorted(own & (options.keys() - kept.keys())):
        which = "with a `plan`, which settles it" if plan else "without a `plan`"
        raise entry.section.error(f"`{unused[0]}` does not apply to a job {which}. Leave it out.")
    return kept | {"target": read_plan(plan, with_weights=False).plan.target} if plan else kept


def _matches(rule: JobSettings, settings: JobSettings) -> bool:
    def value(name: str, one: Setting | None) -> Any:
        return getattr(Options(), name, None) if one is None or one.value is None else one.value

    return all(value(name, one) == value(name, settings.get(name)) for name, one in rule.items())


def _model_name(model: Path) -> str:
    """Exporters call every file model.onnx, and name the folder instead."""
    return Path(os.path.abspath(model)).parent.name if model.stem == "model" else model.stem


def _word(text: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_.@+-]+", "_", text).strip("_.@+-")
    return word if 0 < len(word) <= _LONGEST_LABEL else f"{word[:30]}_{digest(text)[:8]}"


def _labels(name: str, axis: list[Setting]) -> list[str]:
    """What each value adds to a job's name. It does not depend on the values' order."""

    def short(one: Setting) -> str:
        if one.value is None:
            return "local" if name == "host" else f"{name}_default"
        if name == "model":
            return _word(_model_name(one.value))
        if name == "config" or isinstance(one.value, Path):
            return _word(Path(one.written).stem)
        return _word(str(one.written) if name in ("target", "host") else f"{name} {one.written}")

    labels = [short(one) for one in axis]
    uses = Counter(labels)
    return [
        label if uses[label] == 1 else f"{label}_{digest(one.written)[:6]}"
        for label, one in zip(labels, axis, strict=True)
    ]


def _check_apart(checker: Checker, found: list[tuple[Section, Job]], folder: Path) -> None:
    """Note the jobs that share a name or a folder.

    Case is ignored, as some file systems ignore it.
    """
    reserved = {str(folder / name).lower() for name in (JSON, JUNIT, INDEX)}
    names: dict[str, int] = {}
    folders: dict[str, str] = {}
    models = {str(job.model.resolve()).lower(): job.name for _, job in found}
    for section, job in found:
        name, where = job.name.lower(), str(job.folder).lower()
        replaced = (models.get(os.path.join(where, file)) for file in NAMES)
        if owner := next(filter(None, replaced), None):
            problem = f"The job '{job.name}' would replace the model of '{owner}' in {job.folder}."
            checker.note(section, "name", f"{problem} Choose another `name` or `output`.")
        if name in names:
            problem = f"A job on line {names[name]} is called '{job.name}' too."
            checker.note(section, "name", f"{problem} Give each a `name`, and repeat no value.")
        elif where in folders:
            problem = f"The job '{folders[where]}' writes to {job.folder} too."
            checker.note(section, "output", f"{problem} Set `output` only at the top of the file.")
        elif where in reserved:
            checker.note(section, "name", f"The batch writes {job.folder}. Choose another `name`.")
        elif not NAME.fullmatch(job.name):
            checker.note(section, "name", "A job's name is too long. Use fewer axes.")
        names.setdefault(name, section.line)
        folders.setdefault(where, job.name)
