"""Read YOLO's text files, which have a row for each object: its class, then a box or a polygon."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from precfix.checks.labels.files import lines_of
from precfix.checks.labels.pairing import paired
from precfix.checks.labels.truth import BoxLabels, Classes
from precfix.errors import InputError
from precfix.model.graph.weights import Array
from precfix.samples.pictures import kind

_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_OTHER_TEXT = re.compile(r"classes|labels|train|val|valid|test|readme.*|licen[cs]e", re.I)
# Normalized boxes may extend a little beyond the image. Much larger values are pixels.
_LARGEST, _SLACK = 1.5, 0.05
# A row is kept as its class, its corners if it starts with a box, its corners if it is a polygon,
# its length, and whether each third value after the box is a key point's visibility.
_AS_BOX, _AS_POLYGON, _LENGTH, _HAS_VISIBILITY = slice(1, 5), slice(5, 9), 9, 10


def label_files(files: Sequence[Path], stems: Collection[str]) -> list[Path]:
    """Keep the text files, apart from lists and notes that are named after none of the images."""
    texts = (file for file in files if kind(file) == ".txt")
    return [text for text in texts if text.stem in stems or not _OTHER_TEXT.fullmatch(text.stem)]


def read_yolo_folder(folder: Path, files: Sequence[Path], pictures: Sequence[Path]) -> BoxLabels:
    pairs = paired(folder, [file.absolute().with_suffix("") for file in files], pictures)
    if pairs.unused and len(pairs.unlabelled) > len(pairs.labels):
        raise InputError(
            f"Most images have no label in {folder}, such as {pairs.unlabelled[0].name}, while "
            f"{len(pairs.unused)} labels match no image, such as {pairs.unused[0].name}.txt. "
            "Give the labels of these images, each named after its image."
        )
    found = {picture: files[label] for picture, label in pairs.labels.items()}
    lists = (base / name for base in (folder, folder.absolute().parent) for name in _NAME_FILES)
    listed = next((lines_of(path) for path in lists if path.is_file()), [])
    names = dict(enumerate(filter(None, map(str.strip, listed))))
    return read_yolo(folder, pictures, found, pairs.warnings("count as background"), names)


def read_yolo(
    source: Path,
    pictures: Sequence[Path],
    files: Mapping[Path, Path],
    warnings: Sequence[str],
    names: Mapping[int, str],
    has_keypoints: bool | None = None,
) -> BoxLabels:
    """Read the file of each image that has one. The others show no object."""
    tables = [_table(files.get(picture)) for picture in pictures]
    rows = np.concatenate(tables)
    if not len(rows):
        raise InputError(f"The labels in {source} have no objects. Give images with objects.")
    if has_keypoints is None:
        has_keypoints = _has_keypoints(source, rows[_may_be_polygon(rows)], len(rows))
    is_polygon = _may_be_polygon(rows) & (not has_keypoints)
    corners = np.where(is_polygon[:, None], rows[:, _AS_POLYGON], rows[:, _AS_BOX])
    ends = np.cumsum([len(table) for table in tables[:-1]], dtype=int)
    boxes = np.split(np.column_stack([rows[:, 0], corners, np.zeros(len(rows))]), ends)
    classes = Classes("model", frozenset(rows[:, 0].astype(int).tolist()), names)
    return BoxLabels(source, pictures, warnings, classes, boxes)


def _may_be_polygon(rows: Array) -> Array:
    return np.asarray((rows[:, _LENGTH] > 5) & (rows[:, _LENGTH] % 2 == 1))


def _has_keypoints(source: Path, rows: Array, total: int) -> bool:
    """Whether rows that have the length of polygons are boxes with key points."""
    if len(rows) < total or len(set(rows[:, _LENGTH])) > 1:
        return False
    if rows[:, _HAS_VISIBILITY].all():
        return True
    if np.abs(rows[:, _AS_BOX] - 0.5).max() > 0.5 + _SLACK:
        return False
    raise InputError(
        f"Each row in {source} has {rows[0, _LENGTH]:.0f} numbers, which may be a polygon or a box "
        "with key points. Give --labels the dataset's YAML, where `kpt_shape` marks key points."
    )


def _table(path: Path | None) -> Array:
    rows = []
    for number, line in enumerate(lines_of(path) if path else (), 1):
        if text := line.partition("#")[0].strip():
            try:
                rows.append(_row(text))
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: {error}. A row has a class number, then the box's "
                    "centre and size as fractions of the image size, as in `0 0.5 0.5 0.2 0.3`."
                ) from error
    return np.array(rows, float).reshape(-1, _HAS_VISIBILITY + 1)


def _row(text: str) -> list[float]:
    cells = text.split()
    cells = cells if len(cells) >= 5 else re.split(r"\s*;\s*" if ";" in text else r"\s*,\s*", text)
    try:
        label, *values = (float(cell.rstrip(",;").replace(",", ".")) for cell in cells)
    except ValueError:
        label, values = math.nan, []
    if len(values) < 4 or not all(map(math.isfinite, values)):
        raise ValueError(f"`{text:.60}` is not five or more numbers")
    if not (label.is_integer() and 0 <= label < 2**31):
        raise ValueError(f"{label:g} is not a class number")
    x, y, width, height = values[:4]
    if max(values[:4]) > _LARGEST:
        raise ValueError(f"{max(values[:4]):g} looks like pixels")
    if len(values) < 6 and min(width, height) < 0:
        raise ValueError("the box has a negative size")
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    xs, ys = values[::2], values[1::2]
    has_visibility = len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
    return [label, *box, min(xs), min(ys), max(xs), max(ys), len(cells), has_visibility]
