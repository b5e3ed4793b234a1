"""A JSON Schema of job files, for editors. precfix's own check of a file is stricter."""

import json
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from precfix.batch.settings import JOB_KEYS, NAME, OPTIONS
from precfix.options import SPECS, Options

Schema = dict[str, Any]
_WITH_UNITS = ("TIME", "SIZE")
# By the start of an option's annotation. YAML 1.1 takes 1e-2 for text, so numbers may be text.
_TYPES = {
    "bool": ["boolean"],
    "int": ["integer"],
    "float": ["number", "string"],
    "str": ["string"],
    "pathlib.": ["string"],
    "tuple[str,": ["string", "array"],
}
_ANY = ["string", "number", "array", "object"]


def schema_text() -> str:
    single = {key: {"$ref": f"#/definitions/{name}"} for key, name in _spellings()}
    axes = {key: {"type": "array", "minItems": 1, "items": one} for key, one in single.items()}
    settings, matrix = ({"$ref": f"#/definitions/{name}"} for name in ("settings", "matrix"))
    exclude = _list("Leave out the jobs that have all the values of one entry.", settings)
    name = {
        "description": "The start of the job's name, and so of its folder's.",
        "type": ["string", "number"],
        "pattern": f"^{NAME.pattern}$",
    }
    job = _mapping("A model, and what differs for it.", {"name": name, "matrix": matrix, **single})
    top = {
        "output": {"description": "The folder for all results.", "type": "string"},
        "defaults": settings,
        "matrix": matrix,
        "jobs": _list("The jobs, before the matrix multiplies them.", job),
    }
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "precfix job file",
        **_mapping("Jobs for `precfix batch`. Paths are relative to this file.", top),
        "definitions": {
            "settings": _mapping("Options of `precfix repair`.", single),
            "matrix": _mapping("One job for each combination.", {**axes, "exclude": exclude}),
            **dict(_values()),
        },
    }
    return json.dumps(schema, indent=2) + "\n"


def _spellings() -> Iterator[tuple[str, str]]:
    for name in (*JOB_KEYS, *OPTIONS):
        yield name, name
        yield name.replace("_", "-"), name


def _mapping(description: str, properties: Schema) -> Schema:
    return {
        "description": description,
        "type": ["object", "null"],
        "additionalProperties": False,
        "properties": properties,
    }


def _list(description: str, items: Schema) -> Schema:
    return {"description": description, "type": ["array", "null"], "items": items}


def _values() -> Iterator[tuple[str, Schema]]:
    for name, help in JOB_KEYS.items():
        numeric = ["number"] if name == "timeout" else []
        yield name, {"description": help, "type": [*numeric, "string", "null"]}
    for field in (field for field in fields(Options) if field.name in OPTIONS):
        spec, annotation = SPECS[field.name], str(field.type).removeprefix("<class '")
        types = next(
            (found for start, found in _TYPES.items() if annotation.startswith(start)), _ANY
        )
        if spec.metavar in _WITH_UNITS:
            types = ["number", "string"]
        elif spec.repeatable and "array" not in types:
            types = [*types, "array"]
        elif ":" in spec.metavar and "array" in types and "object" not in types:
            types = [*types, "object"]
        value: Schema = {"description": spec.help}
        if types == ["string"] and "|" in spec.metavar and spec.metavar.islower():
            value["enum"] = [*spec.metavar.split("|"), None]
        else:
            value["type"] = [*types, "null"]
        default = getattr(Options(), field.name)
        if default and isinstance(default, str | float | int | tuple):
            value["default"] = default
        yield field.name, value
