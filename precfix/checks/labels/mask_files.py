"""Read index masks, in which each pixel's value is its class."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from precfix.checks.labels.pairing import paired
from precfix.checks.labels.truth import IGNORED, Classes, MaskLabels, read_mask
from precfix.errors import InputError
from precfix.samples.pictures import kind

_LOSSLESS = (".png", ".bmp", ".gif", ".pgm", ".tif", ".tiff")
_ENDING = re.compile(r"[-_.](mask|label|seg|gt)$", re.I)
# The number of masks that are read in advance to find out which classes occur.
_SURVEYED = 128


def mask_files(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if kind(file) in _LOSSLESS]


def read_mask_folder(folder: Path, files: Sequence[Path], pictures: Sequence[Path]) -> MaskLabels:
    stems = {picture.stem for picture in pictures}
    names = [file.absolute().parent / _picture_stem(file.stem, stems) for file in files]
    pairs = paired(folder, names, pictures)
    masks = {picture: files[label] for picture, label in pairs.labels.items()}
    return read_masks(folder, masks, pairs.warnings(), {}, {})


def _picture_stem(stem: str, known: set[str]) -> str:
    """Return the name of a mask's image, by removing a suffix such as `_mask`.

    Cityscapes has one suffix for images and another for masks.
    """
    if stem in known:
        return stem
    return _ENDING.sub("", stem.replace("_gtFine_labelTrainIds", "_leftImg8bit"))


def read_masks(
    source: Path,
    masks: Mapping[Path, Path],
    warnings: Sequence[str],
    names: Mapping[int, str],
    mapping: Mapping[int, int],
) -> MaskLabels:
    """Make a dataset of each image's mask. `mapping` replaces some of the masks' values."""
    files, pixels = list(masks.values()), Counter[int]()
    for file in files[:: -(-len(files) // _SURVEYED)]:
        values, counts = np.unique(read_mask(file, mapping), return_counts=True)
        pixels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    if not mapping and pixels.keys() == {0, IGNORED}:
        mapping, pixels[1] = {IGNORED: 1}, pixels[IGNORED]
        remark = (
            f"The masks in {source} contain only 0 and {IGNORED}, so {IGNORED} is read as class 1."
        )
        warnings = [*warnings, remark]
    del pixels[IGNORED]
    if not pixels:
        raise InputError(
            f"The masks in {source} contain only {IGNORED}, which is ignored. Give masks in which "
            "a pixel's value is its class."
        )
    classes = Classes("model", frozenset(pixels), names)
    return MaskLabels(source, list(masks), warnings, classes, files, mapping, pixels)
