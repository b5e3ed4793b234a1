"""Read the task, the classes and the image size from an Ultralytics export's ONNX metadata."""

import ast
from dataclasses import dataclass
from typing import Any

from precfix.model.graph.model import Model


@dataclass(frozen=True)
class Export:
    """The metadata of an Ultralytics export.

    `keypoints` is the number of key points and the number of values per point. `size` is the height
    and width that the model was exported for.
    """

    task: str
    names: tuple[str, ...]
    keypoints: tuple[int, int] | None
    size: tuple[int, int] | None = None
    is_rt_detr: bool = False


def export_of(model: Model) -> Export | None:
    """Return the model's metadata, or None unless it names a task and the classes."""
    given = {entry.key: entry.value for entry in model.header.metadata_props}
    names, shape = _literal(given.get("names")), _literal(given.get("kpt_shape"))
    names = list(names.values()) if isinstance(names, dict) else names
    if "task" not in given or not isinstance(names, list) or not names:
        return None
    keypoints = size = None
    match shape:
        case [int(points), 2 | 3 as depth] if 0 < points < 10**6:
            keypoints = points, depth
    match _literal(given.get("imgsz")):
        case [int(height), int(width)] if min(height, width) > 0:
            size = height, width
    model_kind = f"{given.get('head')} {given.get('description')}".lower().replace("-", "")
    return Export(given["task"], tuple(map(str, names)), keypoints, size, "rtdetr" in model_kind)


def _literal(text: str | None) -> Any:
    """Parse the text of a Python list or dictionary. Nothing in it is run."""
    try:
        return ast.literal_eval(text or "None")
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return None
