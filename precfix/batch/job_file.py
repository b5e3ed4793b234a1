"""Read a job file, and expand it into one job for each combination in its matrix.

From lowest to highest priority, a job's settings come from `defaults`, the file's matrix, the
job's own keys and the job's own matrix.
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
from precfix.batch.job_schema import NAME, JobFileError, Matrix, Setting, validate_job_file
from precfix.errors import InputError
from precfix.options import SPECS, Options
from precfix.options.yaml_file import Section, read_yaml
from precfix.storage.cache import digest
from precfix.storage.output_folder import NAMES
from precfix.storage.plan_file import read_plan

# The batch's own files, which are written next to the jobs' folders.
JSON, JUNIT, INDEX = "batch.json", "junit.xml", "index.html"
_MOST_JOBS = 10_000
_LONGEST_LABEL = 40

JobSettings = dict[str, Setting]


@dataclass(frozen=True)
class JobFile:
    """The jobs that a file defines, and the folder for their results."""

    path: Path
    folder: Path
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class _Entry:
    """An item of `jobs`, combined with the file's matrix.

    `own_axes` are the names of the axes that come from the item's own matrix.
    """

    section: Section
    settings: JobSettings
    axes: Mapping[str, list[Setting]]
    own_axes: frozenset[str]
    excluded: list[JobSettings]


def read_jobs(path: Path, output: Path | None = None) -> JobFile:
    """Read a job file, or raise a JobFileError that lists every mistake in it.

    `output` overrides the file's own `output`.
    """
    path = path.absolute()  # a worker has another working directory, so all paths are absolute
    top = read_yaml(path, "a job file")
    file = validate_job_file(top)
    entries = [_entry(job.section, job.given, file.matrix, job.matrix) for job in file.jobs or ()]
    entries = entries or [_entry(Section(path, top.line), {}, file.matrix, None)]
    if sum(math.prod(map(len, entry.axes.values())) for entry in entries) > _MOST_JOBS:
        too_many = top.error(f"The file defines over {_MOST_JOBS:,} jobs. Split it.", "matrix")
        raise JobFileError([too_many])

    folder = (output or file.output.value or path.parent / Options().output).resolve()
    defaults = _with_config(file.defaults.given if file.defaults else {})
    made = [(entry.section, job) for entry in entries for job in _jobs(entry, defaults, folder)]
    found = [(section, job) for section, job in made if isinstance(job, Job)]
    mistakes = [error for _, error in made if isinstance(error, InputError)]
    if mistakes := [*mistakes, *_collisions(found, folder)]:
        raise JobFileError(mistakes)
    if not found:
        raise top.error("`exclude` leaves no job. Remove some of its entries.", "matrix")
    return JobFile(path, folder, tuple(job for _, job in found))


def _entry(
    section: Section, given: JobSettings, shared: Matrix | None, own: Matrix | None
) -> _Entry:
    settings, own_axes = _with_config(given), own.given if own else {}
    axes = (shared.given if shared else {}) | own_axes
    # A job's own key replaces the file's axis of that name.
    axes = {name: axis for name, axis in axes.items() if name in own_axes or name not in settings}
    rules = [rule.given for matrix in (shared, own) if matrix for rule in matrix.exclude or ()]
    return _Entry(section, settings, axes, frozenset(own_axes), rules)


def _with_config(found: JobSettings) -> JobSettings:
    """Replace `config` with the options in its file. The keys next to it override those."""
    stored = found["config"].value or {} if "config" in found else {}
    given = {name: one for name, one in found.items() if name != "config"}
    return {name: Setting(value, value) for name, value in stored.items()} | given


def _jobs(entry: _Entry, defaults: JobSettings, folder: Path) -> Iterator[Job | InputError]:
    """Yield the job for each combination of an entry's axes, or the error that prevents it."""
    axes = entry.axes
    labels = {name: _labels(name, axis) for name, axis in axes.items()}
    for indices in itertools.product(*(range(len(axis)) for axis in axes.values())):
        picks = dict(zip(axes, indices, strict=True))
        cell = {name: axes[name][index] for name, index in picks.items()}
        own = _with_config({name: one for name, one in cell.items() if name in entry.own_axes})
        merged = defaults | _with_config(cell) | entry.settings | own
        if any(_matches(rule, cell | merged) for rule in entry.excluded):
            continue
        options = {name: one.value for name, one in merged.items() if one.value is not None}
        if "model" not in options:
            yield entry.section.error("A job needs a model. Under `jobs`, write `- model: PATH`.")
            return
        model, timeout = options.pop("model"), options.pop("timeout", None)
        stem = entry.section.get("name") or ("" if "model" in axes else _word(_model_name(model)))
        parts = (labels[name][picks[name]] for name in sorted(picks, key=lambda n: n != "model"))
        name = "-".join(filter(None, (stem, *parts)))
        output = options.pop("output", folder / name).resolve()
        plan = options.pop("plan", None)
        try:
            options = _applicable(entry, plan, options, {*entry.settings, *cell})
        except InputError as error:
            yield error
        else:
            yield Job(name, model, output, options, timeout, plan)


def _applicable(
    entry: _Entry, plan: Path | None, options: dict[str, Any], own: set[str]
) -> dict[str, Any]:
    """Return the options that `apply` takes if the job has a plan, or else those of `repair`.

    Any other option is an error if it is the job's `own`. A default may be meant for other jobs.
    """
    command = "apply" if plan else "repair"
    kept = {name: value for name, value in options.items() if command in SPECS[name].commands}
    if unused := sorted(own & (options.keys() - kept.keys())):
        which = "with a `plan`, because the plan decides it" if plan else "without a `plan`"
        raise entry.section.error(f"`{unused[0]}` does not apply to a job {which}. Leave it out.")
    return kept | {"target": read_plan(plan, with_weights=False).plan.target} if plan else kept


def _matches(rule: JobSettings, settings: JobSettings) -> bool:
    """Whether a job has all the values of an `exclude` entry. precfix's defaults count too."""
    target = settings["target"].value if "target" in settings else None
    usual = Options(target=target) if target else Options()
    defaults = vars(usual) | {"tolerance": usual.effective_tolerance}

    def value(name: str, one: Setting | None) -> Any:
        return defaults.get(name) if one is None or one.value is None else one.value

    return all(value(name, one) == value(name, settings.get(name)) for name, one in rule.items())


def _model_name(model: Path) -> str:
    """Return the model's file name, or its folder's name if the file is just model.onnx."""
    return Path(os.path.abspath(model)).parent.name if model.stem == "model" else model.stem


def _word(text: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_.@+-]+", "_", text).strip("_.@+-")
    return word if 0 < len(word) <= _LONGEST_LABEL else f"{word[:30]}_{digest(text)[:8]}"


def _labels(name: str, axis: list[Setting]) -> list[str]:
    """Return the text that each value adds to a job's name, regardless of the values' order."""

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


def _collisions(found: list[tuple[Section, Job]], folder: Path) -> Iterator[InputError]:
    """Yield an error for each job whose name or folder is already in use.

    Case is ignored, because some file systems ignore it.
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
            yield section.error(f"{problem} Choose another `name` or `output`.", "name")
        if name in names:
            problem = f"A job on line {names[name]} is called '{job.name}' too."
            yield section.error(f"{problem} Give each a `name`, and repeat no value.", "name")
        elif where in folders:
            problem = f"The job '{folders[where]}' writes to {job.folder} too."
            yield section.error(f"{problem} Set `output` only at the top of the file.", "output")
        elif where in reserved:
            yield section.error(f"The batch writes {job.folder}. Choose another `name`.", "name")
        elif not NAME.fullmatch(job.name):
            yield section.error("A job's name is too long. Use fewer axes.", "name")
        names.setdefault(name, section.line)
        folders.setdefault(where, job.name)
