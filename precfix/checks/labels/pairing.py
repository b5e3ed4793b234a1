"""Pair labels with images by their names, and by their folders where names repeat."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from precfix.errors import InputError
from precfix.samples.paths import in_order
from precfix.samples.pictures import IMAGES, kind

# The folders in which an image's path and its label's differ.
_KINDS = frozenset(("images", "labels", "masks", "annotations"))
_Key = tuple[str, ...]


@dataclass(frozen=True)
class Pairs:
    """The result of pairing labels with images.

    `labels` maps each image to the index of its label, in the order of the images.
    """

    source: Path
    labels: dict[Path, int]
    unlabelled: Sequence[Path]
    unused: Sequence[Path]

    def warnings(self, fate: str = "are not scored") -> list[str]:
        """Return warnings about unpaired images and labels.

        `fate` says what happens to an image without a label.
        """
        found = []
        if self.unlabelled:
            found.append(
                f"Images with no label in {self.source} {fate}: {len(self.unlabelled)}, such as "
                f"{self.unlabelled[0].name}."
            )
        if self.unused:
            found.append(
                f"Labels in {self.source} that match no image are not used: {len(self.unused)}, "
                f"such as the label of {self.unused[0].name}."
            )
        return found


def paired(source: Path, names: Sequence[Path], pictures: Sequence[Path]) -> Pairs:
    """Pair each image with the label whose name shares the longest suffix with its path.

    A label's name may have a different extension than the image, or none.
    """
    pictures, index = in_order(set(pictures)), defaultdict[_Key, list[int]](list)
    whole = {name for picture in pictures for name in (picture.name, picture.stem)}
    for number, name in enumerate(names):
        leaf = name.name if name.name in whole or kind(name) not in IMAGES else name.stem
        for key in _ends(name, leaf):
            index[key].append(number)
    folders = {folder for name in names for folder in _folders(name)[-1:]}
    claims = defaultdict[int, list[tuple[int, Path]]](list)
    for picture in pictures:
        path = Path(os.path.abspath(picture))
        keys = (key for leaf in (path.name, path.stem) for key in _ends(path, leaf))
        if (best := next((key for key in keys if key in index), None)) is None:
            continue
        if len(best) == 1 and folders.intersection(_folders(path)[-1:]):
            # Its folder has its own labels, so ignore those of a file with the same name elsewhere.
            numbers = [number for number in index[best] if not _folders(names[number])]
        else:
            numbers = index[best]
        if len(numbers) > 1:
            raise InputError(
                f"In {source}, the labels of {names[numbers[0]]} and of {names[numbers[1]]} both "
                f"fit the image {picture}. Give only the labels of these images, or keep the "
                "images in folders that are named like those of their labels."
            )
        for number in numbers:
            claims[number].append((len(best), picture))
    owners = {_owner(source, names[number], rivals): number for number, rivals in claims.items()}
    if not owners:
        raise InputError(
            f"The labels in {source} match no image: they have names such as {names[0].name}, and "
            f"the images have names such as {pictures[0].name}. Give the labels of these images, "
            "each named after its image."
        )
    return Pairs(
        source,
        {picture: owners[picture] for picture in pictures if picture in owners},
        [picture for picture in pictures if picture not in owners],
        [name for number, name in enumerate(names) if number not in claims],
    )


def _owner(source: Path, name: Path, rivals: list[tuple[int, Path]]) -> Path:
    """Pick the image that shares the most of its path with a label."""
    most = max(length for length, _ in rivals)
    first, *others = (picture for length, picture in rivals if length == most)
    if others:
        raise InputError(
            f"In {source}, the label of {name} fits both {first} and {others[0]}. Rename one of "
            "them, or name their folders in the labels too."
        )
    return first


def _folders(path: Path) -> _Key:
    return tuple(part for part in path.parts[:-1] if part.lower() not in _KINDS)


def _ends(path: Path, leaf: str) -> Iterator[_Key]:
    """Yield each suffix of a path's components, the longest first."""
    parts = (*_folders(path), leaf)
    return (parts[start:] for start in range(len(parts)))
