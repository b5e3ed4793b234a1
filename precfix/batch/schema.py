"""A JSON Schema of job files, for editors. precfix's own check of a file is stricter."""

import json
from collections.abc import Iterator
from typing import Any

from precfix.batch.settings import JOB_KEYS, NAME, OPTIONS
from precfix.options import SPECS, TYPES, Options
from precfix.options.validation import adapter

Schema = dict[str, Any]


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
    helps = {name: help for name, (_, help) in JOB_KEYS.items()}
    helps |= {name: SPECS[name].help for name in OPTIONS}
    for name, help in helps.items():
        kind = JOB_KEYS[name][0] if name in JOB_KEYS else TYPES[name]
        value = {"description": help, **adapter(kind | None).json_schema()}
        default = getattr(Options(), name, None)
        if default and isinstance(default, str | float | int | tuple):
            value["default"] = default
        yield name, value
