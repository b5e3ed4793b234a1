"""Labelled images, independent of the file format that the labels came from."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import ExifTags

from precfix.errors import InputError
from precfix.model.graph.weights import Array
from precfix.samples.images import opened

Task = Literal["classification", "detection", "segmentation"]
IGNORED = 255
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF's orientations that swap the width and the height


@dataclass(frozen=True)
class Classes:
    """The classes of a set of labels, by the numbers that its files use.

    `numbering` says what those numbers are: the model's own class numbers, indices into the sorted
    names, or COCO category ids. `names` may be empty, and may include classes that are not `used`.
    """

    numbering: Literal["model", "sorted", "ids"]
    used: frozenset[int]
    names: Mapping[int, str]


@dataclass(frozen=True)
class Dataset(ABC):
    """The images that can be scored, in order, with the labels that `source` gave them."""

    task: ClassVar[Task]
    source: Path
    pictures: Sequence[Path]
    warnings: Sequence[str]
    classes: Classes

    @abstractmethod
    def label(self, index: int) -> Any:
        """Return the ground truth of one image, in the form that a user's metric receives."""

    @abstractmethod
    def _content(self) -> object:
        """Return plain values that change whenever a label does."""

    @cached_property
    def digest(self) -> str:
        """A hash of the labels, and of the images' names, sizes and times."""
        classes = self.classes.numbering, sorted(self.classes.names.items())
        content = self.task, classes, _stamps(self.pictures), self._content()
        return hashlib.sha256(repr(content).encode()).hexdigest()


@dataclass(frozen=True)
class ClassLabels(Dataset):
    """A classification dataset, with one class number per image."""

    task = "classification"
    numbers: Sequence[int]

    def label(self, index: int) -> int | str:
        number = self.numbers[index]
        return number if self.classes.numbering == "model" else self.classes.names[number]

    def _content(self) -> object:
        return self.numbers


@dataclass(frozen=True)
class BoxLabels(Dataset):
    """A detection dataset. Each image's `boxes` have one row per object.

    A row contains the class, the corners normalized to the image size, and 1 for a crowd or else 0.
    """

    task = "detection"
    boxes: Sequence[Array]

    def label(self, index: int) -> Array:
        rows, size = self.boxes[index], picture_size_of(self.pictures[index])
        return np.asarray(rows[rows[:, 5] == 0, :5] * (1, *size, *size))

    def _content(self) -> object:
        return [hashlib.sha256(rows.tobytes()).digest() for rows in self.boxes]


@dataclass(frozen=True)
class MaskLabels(Dataset):
    """A segmentation dataset, with one mask file per image.

    Masks are read on demand, and `mapping` then replaces some of their values. `pixels` counts the
    pixels of each class in a subset of the masks.
    """

    task = "segmentation"
    masks: Sequence[Path]
    mapping: Mapping[int, int]
    pixels: Mapping[int, int]

    def label(self, index: int) -> Array:
        return read_mask(self.masks[index], self.mapping)

    def _content(self) -> object:
        return _stamps(self.masks), self.mapping


def picture_size_of(path: Path) -> tuple[int, int]:
    """Read an image's width and height, after applying its EXIF orientation."""
    with opened(path, "Remove it.") as stored:
        is_turned = stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return stored.size[::-1] if is_turned else stored.size


def read_mask(path: Path, mapping: Mapping[int, int]) -> Array:
    """Read each pixel's class. With a palette that is its index, whatever the colour."""
    with opened(path, "Save the mask again, as a PNG.") as stored:
        values = np.atleast_3d(np.asarray(stored))
    values = values[..., : 1 if values.shape[2] < 3 else 3]  # without transparency
    if values.dtype.kind == "f" or (values != values[..., :1]).any():
        raise InputError(
            f"{path} contains colours or fractions, and not class numbers. Save each mask as a PNG "
            "with one channel or a palette, in which a pixel's value is its class."
        )
    mask = values[..., 0].astype(np.int32)
    if not mapping:
        return mask
    return np.array([mapping.get(value, value) for value in range(mask.max() + 1)], np.int32)[mask]


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    return [(str(file), (found := file.stat()).st_size, found.st_mtime_ns) for file in files]
