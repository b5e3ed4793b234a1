"""Read Ultralytics' dataset YAML, which names the images, the classes and the label folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from precfix.checks.labels.files import as_path, lines_of, pictures_among
from precfix.checks.labels.mask_files import read_masks
from precfix.checks.labels.pairing import Pairs, paired
from precfix.checks.labels.truth import IGNORED, Dataset
from precfix.checks.labels.yolo_files import read_yolo
from precfix.errors import InputError
from precfix.options.yaml_file import Section, read_yaml
from precfix.samples.paths import files_below, in_order

_VALIDATION = ("val", "validation", "valid")
_Mapping = dict[int, Annotated[int, Field(ge=0, lt=2**16)] | Literal["ignore_label"] | None]


def read_dataset_yaml(path: Path, pictures: Sequence[Path] | None) -> Dataset:
    """Read the validation split, or the labels of those `pictures` that any split has."""
    section = read_yaml(path, "a dataset's YAML")
    if (split := next((key for key in _VALIDATION if section.get(key)), None)) is None:
        raise section.error("there is no `val`. Name the validation images: `val: images/val`.")
    listed = _pictures(section, split, required=not pictures)
    if pictures:
        listed += [*_pictures(section, "train"), *_pictures(section, "test")]
    listed = in_order(set(listed))
    if not listed:
        raise section.error(
            "none of its images were found. Correct `path`, or give --labels their labels' folder.",
            split,
        )
    pairs = paired(path, listed, pictures or listed)
    # Unused labels get no warning, since they may belong to other splits.
    pairs = Pairs(path, pairs.labels, pairs.unlabelled, ())
    own = {picture: listed[label] for picture, label in pairs.labels.items()}
    names = _names(section)
    masks_folder = section.parsed("masks_dir", str | None, section.get("masks_dir"))
    texts = {} if masks_folder else _counterparts(own, "labels", ".txt")
    if files := texts or _counterparts(own, masks_folder or "masks", ".png"):
        missing = Pairs(path, {}, [picture for picture in own if picture not in files], ())
        if texts:
            warnings = pairs.warnings() + missing.warnings("count as background")
            return read_yolo(path, list(own), texts, warnings, names, "kpt_shape" in section)
        warnings = pairs.warnings() + missing.warnings()
        return read_masks(path, files, warnings, names, _mapping(section))
    first = next(iter(own.values()))
    wanted = _counterpart(first, masks_folder or "labels", ".png" if masks_folder else ".txt")
    raise InputError(
        f"None of the images of {path} has a label file. For {first.name}, it would be {wanted}. "
        "Put the labels there, or give their folder with --labels and the images with --inputs."
    )


def _names(section: Section) -> dict[int, str]:
    names = section.get("names") or {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    return dict(section.parsed("names", dict[int, str], names))


def _mapping(section: Section) -> dict[int, int]:
    given = section.parsed("label_mapping", _Mapping, section.get("label_mapping") or {})
    return {old: new if isinstance(new, int) else IGNORED for old, new in given.items()}


def _pictures(section: Section, split: str, *, required: bool = False) -> list[Path]:
    """List the images of a split: those in its folders, and those that its text files name."""
    given, found = section.get(split) or [], list[Path]()
    for entry in given if isinstance(given, list) else [given]:
        if not isinstance(entry, str):
            raise section.error(
                f"`{split}` must be a folder, a text file that lists images, or a list of those. "
                "Or give the images with --inputs, and the folder of their labels with --labels.",
                split,
            )
        places = [Path(os.path.abspath(place)) for place in _places(section, as_path(entry))]
        if place := next((place for place in places if place.exists()), None):
            files = files_below(place) if place.is_dir() else _listed(place, required)
            found += pictures_among(files)
        elif required:
            raise section.error(
                f"{places[0]} does not exist. Set `path` to the folder that contains {entry}.",
                split,
            )
    return found


def _places(section: Section, entry: Path) -> Iterator[Path]:
    """Yield the paths that an entry may refer to, the most likely first.

    `path` may be relative to the YAML, to the working folder or to Ultralytics' `datasets` folder,
    or it may come from another machine. Roboflow starts its entries with an extra `../`.
    """
    home = section.path.absolute().parent
    root = as_path(os.path.expanduser(section.parsed("path", str, section.get("path") or ".")))
    starts = (home, home.parent, Path(), home / "datasets", Path("datasets"))
    for base in (*(start / root for start in starts), home):
        yield base / entry
        if entry.parts[:1] == ("..",):
            yield base.joinpath(*entry.parts[1:])


def _listed(path: Path, required: bool) -> list[Path]:
    """Read a list of images, whose paths start at its own folder or at the working folder."""
    found = []
    for number, line in enumerate(lines_of(path), 1):
        places = (path.parent / as_path(line), as_path(line))
        if place := next((place for place in places if place.is_file()), None):
            found.append(Path(os.path.abspath(place)))
        elif required and line.strip():
            raise InputError(
                f"{path}, line {number}: {line.strip():.200} does not exist. Correct the path, or "
                "remove the line."
            )
    return found


def _counterparts(own: dict[Path, Path], folder: str, suffix: str) -> dict[Path, Path]:
    files = {picture: _counterpart(listed, folder, suffix) for picture, listed in own.items()}
    return {picture: file for picture, file in files.items() if file.is_file() and file != picture}


def _counterpart(picture: Path, folder: str, suffix: str) -> Path:
    """Return the path of an image's label, with `folder` in place of the last `images`."""
    head, found, tail = picture.as_posix().rpartition("/images/")
    return Path(f"{head}/{folder}/{tail}" if found else tail).with_suffix(suffix)
