"""Read the boxes of a JSON file in COCO's format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from precfix.checks.labels.files import as_path, pictures_beside
from precfix.checks.labels.pairing import paired
from precfix.checks.labels.truth import BoxLabels, Classes, picture_size_of
from precfix.errors import InputError, first_line
from precfix.samples.limits import MAX_JSON_BYTES

_FORM = "Give COCO's instances file, with `images`, `categories`, and `annotations` with a `bbox`."
_Id = Annotated[int | str, Field(union_mode="left_to_right")]
_Number = Annotated[int, Field(ge=0, lt=2**31)]


class _Image(BaseModel):
    id: _Id
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Annotation(BaseModel):
    image_id: _Id
    category_id: _Number
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = False


class _Category(BaseModel):
    id: _Number
    name: str | int


class _Instances(BaseModel):
    images: Annotated[list[_Image], Field(min_length=1)]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(path: Path, pictures: Sequence[Path] | None) -> BoxLabels:
    content = _instances(path)
    files = [as_path(image.file_name) for image in content.images]
    pairs = paired(path, files, pictures or pictures_beside(path, files))
    names = {category.id: str(category.name) for category in content.categories}
    objects = defaultdict[int | str, list[tuple[float, ...]]](list)
    for each in content.annotations:
        if each.category_id not in names:
            raise InputError(
                f"{path} has boxes of the category {each.category_id}, which its `categories` do "
                "not list. Add it there."
            )
        x, y, width, height = each.bbox
        row = each.category_id, x, y, x + width, y + height, bool(each.iscrowd)
        objects[each.image_id].append(row)
    boxes = []
    for picture, label in pairs.labels.items():
        image = content.images[label]
        size = (image.width, image.height) if image.width and image.height else None
        size = size or picture_size_of(picture)
        boxes.append(np.array(objects[image.id], float).reshape(-1, 6) / (1, *size, *size, 1))
    if not (used := frozenset(int(row[0]) for rows in boxes for row in rows if not row[5])):
        raise InputError(f"{path} has no objects in these images. Give images with objects.")
    return BoxLabels(path, list(pairs.labels), pairs.warnings(), Classes("ids", used, names), boxes)


def _instances(path: Path) -> _Instances:
    def without_outlines(item: dict[str, Any]) -> dict[str, Any]:
        return {key: item[key] for key in item if key not in ("segmentation", "keypoints")}

    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"{path} is over {MAX_JSON_BYTES >> 30} GiB. Give a file with a subset of the images."
        )
    try:
        content = json.loads(path.read_bytes(), object_hook=without_outlines)
        return _Instances.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = f"at {place}: {first['msg'].lower()}" if place else "it is a list or a single value"
        raise InputError(f"{path} is not in COCO's format ({cause}). {_FORM}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}). {_FORM}") from error
