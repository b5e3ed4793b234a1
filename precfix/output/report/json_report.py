"""Convert results to JSON, for report.json and --json."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from precfix import __version__

FORMAT = 1
# Properties that are written like fields.
_DERIVED = ("passed", "fp32_nodes", "gpu_nodes", "drop")


def to_json(result: object) -> str:
    """Return a result as JSON text.

    JSON has no infinity, so an infinite figure is null, like one that was not measured.
    """
    document = {"format": FORMAT, "precfix": __version__, **plain_data(result)}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def plain_data(value: Any) -> Any:
    """Convert dataclasses, enums and paths to the types that JSON has."""
    if is_dataclass(value):
        names = [field.name for field in fields(value) if field.repr]
        names += [name for name in _DERIVED if hasattr(value, name)]
        return {name: plain_data(getattr(value, name)) for name in names}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
