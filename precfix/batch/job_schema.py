"""The keys of a job file as pydantic models, which validate it and generate its JSON Schema."""

import glob
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    conlist,
    create_model,
    model_validator,
)
from typing_extensions import TypeAliasType

from precfix.batch.job import paths_in
from precfix.errors import InputError
from precfix.options import SPECS, TYPES, Options, flag
from precfix.options.config import parse_file_option, read_config
from precfix.options.validation import nearest, validated
from precfix.options.values import Duration, FilePath
from precfix.options.yaml_file import Section

OPTIONS = (*(name for name, spec in SPECS.items() if "repair" in spec.commands), "new_weights")
# The type and the description of each key that a job can set.
_KEYS: dict[str, tuple[Any, str]] = {
    "model": (FilePath, "The FP32 ONNX model."),
    "plan": (FilePath, "A plan.yaml to apply, instead of running a repair."),
    "config": (FilePath, "A YAML file of options, as for --config. Keys next to it override it."),
    "timeout": (Duration, "Stop the job with an error after this long, such as 90, 5m or 1h."),
    **{name: (TYPES[name], SPECS[name].help) for name in OPTIONS},
}
# These paths do not have to exist yet, or may be on a board.
_UNCHECKED = ("output", "cache", "plugin")
# A job's name must be a valid folder name on any file system, and need no quoting in a shell.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,199}")
# What to say when the value of a key has the wrong form. Any other key is an axis of a matrix.
_WRONG_FORM = {
    **dict.fromkeys(("defaults", "matrix"), "`{key}` must contain indented `key: value` lines."),
    "jobs": "`jobs` must be a list of entries such as `- model: detector.onnx`.",
    "exclude": "`exclude` must be a list of entries such as `- {{target: dla, host: null}}`.",
    "name": "The name {input!r:.80} cannot name a folder. Use only ASCII letters, digits and "
    "_ . @ + -, and start with a letter or a digit.",
}
_NOT_AN_AXIS = "In a matrix, `{key}` takes a list, such as [a, b]."


class JobFileError(InputError):
    """All the mistakes in a job file, in the order of their lines."""

    def __init__(self, errors: Iterable[InputError]) -> None:
        self.mistakes = sorted(dict.fromkeys(map(str, errors)), key=_line)
        super().__init__("\n".join(self.mistakes))


def _line(mistake: str) -> int:
    found = re.search(r", line (\d+):", mistake)
    return int(found[1]) if found else 0


@dataclass(frozen=True)
class Setting:
    """A parsed value, and the value as it was written. None restores precfix's own default."""

    value: Any
    written: Any


def _parse(name: str, written: Any, folder: Path) -> Any:
    """Parse the value of a key. The value of `config` is the options in that file."""
    if name in OPTIONS:
        value = parse_file_option(name, written, folder)
        _require_inputs({name: value}, folder)
        return value
    try:
        value = validated(_KEYS[name][0], written)
    except ValueError as error:
        raise InputError(f"`{name}` cannot be {written!r:.80}: give {error}.") from error
    if name == "timeout":
        return value
    _require(path := folder / value)
    if name != "config":
        return path
    # One config file serves all commands, so the options of other commands are ignored.
    stored = {k: v for k, v in read_config(path).items() if "repair" in SPECS[k].commands}
    _require_inputs(stored, folder)
    return stored


def _require_inputs(options: Mapping[str, Any], folder: Path) -> None:
    """Check that each path that a job reads exists, or is a glob that matches something."""
    for path in paths_in(tuple(v for name, v in options.items() if name not in _UNCHECKED)):
        base = folder if path.is_relative_to(folder) else Path(path.anchor)
        if not any(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True)):
            _require(path)


def _require(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        raise InputError(
            f"Cannot use {path}: {error.strerror}. Paths are relative to the job file."
        ) from error


def _setting_type(name: str) -> Any:
    """Return the type of one key's value. It is named, so the JSON Schema defines it only once."""

    def validate(written: Any, info: ValidationInfo) -> Setting:
        folder = info.context
        assert isinstance(folder, Path)
        try:
            return Setting(None if written is None else _parse(name, written, folder), written)
        except InputError as error:
            raise ValueError(error) from error  # pydantic collects these, and goes on

    (kind, description), default = _KEYS[name], getattr(Options(), name, None)
    is_shown = default and isinstance(default, str | float | int | tuple)
    shown = Field(
        description=description, json_schema_extra={"default": default} if is_shown else {}
    )
    parser = PlainValidator(validate, json_schema_input_type=kind | None)
    return TypeAliasType(name, Annotated[Setting, parser, shown])


_SETTING_TYPES = {name: _setting_type(name) for name in _KEYS}


def _add_hyphenated_keys(schema: dict[str, Any]) -> None:
    schema["properties"] |= {k.replace("_", "-"): v for k, v in schema["properties"].items()}


class _Mapping(BaseModel):
    """A mapping in a job file. It keeps its `section`, which has the keys' order and lines."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=_add_hyphenated_keys)
    _section: Section

    @model_validator(mode="wrap")
    @classmethod
    def _keep_section(cls, section: Any, validate: Callable[[Any], Any]) -> Any:
        mapping = validate(section)
        mapping._section = section
        return mapping

    @property
    def section(self) -> Section:
        return self._section

    @property
    def given(self) -> dict[str, Any]:
        """The settings, or in a matrix the lists of settings, in the order of the file."""
        names = (key.replace("-", "_") for key in self._section)
        return {name: getattr(self, name) for name in names if name in _KEYS}


def _with_all_keys(field_type: Callable[[Any], Any]) -> Any:
    """Create a model with an optional field for each key. Hyphens can replace underscores."""
    fields: dict[str, Any] = {}
    for name, kind in _SETTING_TYPES.items():
        spellings = map("".join, itertools.product(*("_-" if c == "_" else c for c in name)))
        optional = Field(default_factory=lambda: None, validation_alias=AliasChoices(*spellings))
        fields[name] = field_type(kind), optional
    return create_model("Keys", __base__=_Mapping, **fields)


_Values = _with_all_keys(lambda kind: kind)
_Axes = _with_all_keys(lambda kind: conlist(kind, min_length=1))
_EmptyIsNone = BeforeValidator(lambda entries: entries or None)


class Settings(_Values):  # type: ignore[misc, valid-type]
    """Options of `precfix repair`, and the other keys of a job."""


class Matrix(_Axes):  # type: ignore[misc, valid-type]
    """Lists of values. One job runs for each combination."""

    exclude: Annotated[list[Settings] | None, _EmptyIsNone] = Field(
        None, description="Leave out the jobs that have all the values of one of these entries."
    )


_Name = Annotated[
    str,
    Field(pattern=f"^{NAME.pattern}$"),
    WithJsonSchema({"type": ["string", "number"], "pattern": f"^{NAME.pattern}$"}),
]


class JobEntry(_Values):  # type: ignore[misc, valid-type]
    """A model, and the settings that differ from the defaults."""

    name: _Name | None = Field(None, description="The start of the job's name and folder name.")
    matrix: Matrix | None = None


if TYPE_CHECKING:
    _Output = Setting
else:
    _Output = _SETTING_TYPES["output"]


class Document(_Mapping):
    """Jobs for `precfix batch`. Paths are relative to this file."""

    model_config = ConfigDict(
        title="precfix job file",
        json_schema_extra={"$schema": "http://json-schema.org/draft-07/schema#"},
    )

    output: _Output = Field(
        default_factory=lambda: Setting(None, None), description="The folder for all results."
    )
    defaults: Settings | None = None
    matrix: Matrix | None = None
    jobs: Annotated[list[JobEntry] | None, _EmptyIsNone] = Field(
        None, description="The jobs. Each runs once for each combination in the matrix."
    )


def schema_text() -> str:
    """Return the JSON Schema of job files, for editors. precfix's own validation is stricter."""
    return json.dumps(Document.model_json_schema(), indent=2) + "\n"


def validate_job_file(top: Section) -> Document:
    """Validate a job file's content, or raise a JobFileError that lists every mistake."""
    try:
        return Document.model_validate(top, context=top.path.parent)
    except ValidationError as error:
        raise JobFileError(_explained(top, mistake) for mistake in error.errors()) from error


def _explained(top: Section, mistake: Mapping[str, Any]) -> InputError:
    """Convert one of pydantic's errors to a message with the line, the cause and the remedy."""
    value: Any = top
    keys: list[tuple[Section, str]] = []
    for step in mistake["loc"]:
        if isinstance(step, str):
            keys.append((value, step))
        value = value[step]
    section, key = keys[-1]
    if mistake["type"] == "extra_forbidden":
        return _unknown_key(section, key, parent=keys[-2][1] if len(keys) > 1 else None)
    if mistake["type"] == "value_error":
        return section.error(str(mistake["ctx"]["error"]), key)
    return section.error(_WRONG_FORM.get(key, _NOT_AN_AXIS).format(key=key, input=value), key)


def _unknown_key(section: Section, key: str, parent: str | None) -> InputError:
    name = key.replace("-", "_")
    if parent is None:
        hint = "Move it under `defaults`." if name in _KEYS else nearest(key, Document.model_fields)
        return section.error(f"There is no key '{key}' at the top of a job file. {hint}", key)
    if name in _KEYS:  # pydantic has taken the key's other spelling
        last = [other for other in section if other.replace("-", "_") == name][-1]
        return section.error(f"'{name}' is given twice. Keep one.", last)
    if name in SPECS:
        return section.error(f"{flag(name)} does not apply to repair. Leave it out.", key)
    model = JobEntry if parent == "jobs" else Matrix if parent == "matrix" else Settings
    return section.error(f"There is no key '{key}' here. {nearest(name, model.model_fields)}", key)
