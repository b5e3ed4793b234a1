"""Read a classifier's labels, from a table or from a folder for each class."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from precfix.checks.labels.files import as_path, lines_of, pictures_among, pictures_beside
from precfix.checks.labels.pairing import Pairs, paired
from precfix.checks.labels.truth import Classes, ClassLabels
from precfix.errors import InputError
from precfix.samples.paths import entries
from precfix.samples.pictures import IMAGES

_DELIMITERS = "\t;,|"
# What a header may call the column of classes, the likeliest first.
_HEADINGS = ("label", "labels", "classid", "classindex", "class", "target", "category", "classname")
_SPLIT = re.compile(r"(train|training|val|valid|validation|test|testing)[-_]?\d*|images", re.I)
# With only spaces between them, a file's name ends at its extension, or else at the first space.
_SPACED = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGES))})\"?|\S+)\s+(.*)", re.I)
_FORM = "Give each image a row with its file and its class, under the header `file,label`."


def read_table(path: Path, pictures: Sequence[Path] | None) -> ClassLabels:
    labels = _labels_in(path, {picture.stem for picture in pictures or ()})
    # Single letters among digits are valid classes, as in character recognition.
    words = [name for name, text in labels.items() if _number(text) is None and len(text) > 1]
    if words and sum(_number(text) is not None for text in labels.values()) > len(words):
        raise InputError(
            f"In {path}, most classes are numbers, but the class of {words[0]} is "
            f"'{labels[words[0]]}'. Give it a non-negative integer, or remove its row."
        )
    pairs = paired(path, list(labels), pictures or pictures_beside(path, list(labels)))
    return _dataset(pairs, list(labels.values()), set(labels.values()), are_folders=False)


def read_class_folders(
    folder: Path, files: Sequence[Path], pictures: Sequence[Path] | None
) -> ClassLabels:
    """Label each image with the name of the folder that contains it, directly below `folder`."""
    classes = [entry.name for entry in entries(folder) if entry.is_dir()]
    if all(map(_SPLIT.fullmatch, classes)):
        raise InputError(
            f"The folders in {folder} ({', '.join(classes)}) are splits, and not classes. Give "
            "--labels the split that contains a folder for each class."
        )
    inside = [file for file in pictures_among(files) if file.parent != folder]
    pairs = paired(folder, [file.absolute() for file in inside], pictures or inside)
    texts = [file.relative_to(folder).parts[0] for file in inside]
    return _dataset(pairs, texts, classes, are_folders=True)


def _dataset(
    pairs: Pairs, texts: Sequence[str], known: Collection[str], *, are_folders: bool
) -> ClassLabels:
    """Number the classes that are `known`. `texts` has the class of each label."""
    ordered, warnings = sorted(known), pairs.warnings()
    numbers = {text: number for text in ordered if (number := _number(text)) is not None}
    if not (are_numbers := len(numbers) == len(ordered)):
        numbers = {text: place for place, text in enumerate(ordered)}
        if not are_folders:
            warnings.append(
                f"The classes in {pairs.source} are numbered in their sorted order, unless the "
                "model names its classes. If it was trained in another order, give their numbers."
            )
    elif are_folders and list(numbers.values()) != sorted(numbers.values()):
        warnings.append(
            f"The folders in {pairs.source} are read as class numbers, unless the model names "
            "its classes. If it was trained in torchvision's order, where 10 comes before 2, "
            "rename each folder to its index in that order."
        )
    truth = [numbers[texts[label]] for label in pairs.labels.values()]
    names = {number: text for text, number in numbers.items()}
    classes = Classes("model" if are_numbers else "sorted", frozenset(truth), names)
    return ClassLabels(pairs.source, list(pairs.labels), warnings, classes, truth)


def _number(text: str) -> int | None:
    """Read a class number, which a spreadsheet or NumPy may have written as a float."""
    try:
        number = float(text.replace(",", ".").replace("_", " "))
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < 2**31 else None


def _labels_in(path: Path, stems: Collection[str]) -> dict[Path, str]:
    """Read each file's class. Rows that name no image, such as titles, are skipped."""
    rows = _rows(path)
    columns = range(len(rows[0]) if rows else 0)

    def is_picture(cell: str) -> bool:
        return cell.lower().endswith(IMAGES) or as_path(cell).name in stems

    def likeness(column: int) -> tuple[int, int]:
        cells = {row[column] for row in rows if is_picture(row[column])}
        return sum(cell.lower().endswith(IMAGES) for cell in cells), len(cells)

    files = max(columns, key=likeness, default=0)
    if not (body := {line: row for line, row in enumerate(rows, 1) if is_picture(row[files])}):
        raise InputError(f"{path} names none of the images in any column. {_FORM}")
    others = [c for c in columns if c != files and any(row[c] for row in body.values())]
    classes, labels = _class_column(path, rows[: min(body) - 1], others), dict[Path, str]()
    for line, row in body.items():
        name, text = as_path(row[files]), row[classes]
        if not text:
            raise InputError(f"{path}, line {line}: {name} has no class. Give one, or remove it.")
        if labels.setdefault(name, text) != text:
            raise InputError(
                f"{path}, line {line}: {name} is '{text}' here and '{labels[name]}' above. Give "
                "each image one class."
            )
    return labels


def _class_column(path: Path, header: Sequence[Sequence[str]], columns: Sequence[int]) -> int:
    titles = {re.sub("[^a-z]", "", row[c].lower()): c for row in header for c in columns}
    named = [titles[title] for title in _HEADINGS if title in titles]
    if not named and len(columns) > 1 and header:  # pandas saves its index with no title
        columns = [column for column in columns if header[-1][column]] or columns
    if named or len(columns) == 1:
        return (named or columns)[0]
    cause = f"{len(columns)} columns that may contain the classes" if columns else "no classes"
    raise InputError(f"{path} has {cause}. {_FORM}")


def _rows(path: Path) -> list[list[str]]:
    """Split each line into the same number of cells."""
    lines = lines_of(path)
    counts = {mark: sum(mark in line for line in lines) for mark in _DELIMITERS}
    mark = max(counts, key=counts.__getitem__)
    if 2 * counts[mark] >= sum(bool(line.strip()) for line in lines):
        try:
            rows = list(csv.reader(lines, delimiter=mark, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path} is not a table ({error}). {_FORM}") from error
    else:
        rows = [[*m.groups()] if (m := _SPACED.match(line.strip())) else [line] for line in lines]
    width = max(map(len, rows), default=0)
    return [[cell.strip().strip("\"'") for cell in row] + [""] * (width - len(row)) for row in rows]
