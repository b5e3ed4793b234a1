"""Find the pictures in a folder, and tell whether they or the arrays beside them are meant."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from precfix.options import Options

IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff"),
)
# These may hold more than 8 bits without saying so, or need a decoder that Pillow lacks.
_OTHER_IMAGES = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".hdr", ".dcm", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
)


def kind(path: Path) -> str:
    return path.suffix.lower()


def asks_for_pictures(options: Options) -> bool:
    """Tell whether the user's own options choose the pictures where arrays lie beside them."""
    return bool(options.image_std or options.image_mean or options.image_size)


@dataclass(frozen=True)
class Contents:
    """The files in a folder and in all below it."""

    folder: Path
    pictures: Sequence[Path]
    arrays: Sequence[Path]
    unreadable: Sequence[Path]

    @staticmethod
    def of(folder: Path, files: Sequence[Path], arrays: Sequence[str]) -> "Contents":
        groups = (
            [f for f in files if kind(f) in kinds] for kinds in (IMAGES, arrays, _OTHER_IMAGES)
        )
        return Contents(folder, *groups)

    def means_pictures(self, asked: bool) -> bool:
        """Tell whether the pictures in a folder are the samples.

        A mean.npy may lie beside pictures, and previews beside arrays.
        """
        return bool(self.pictures) and bool(asked or len(self.pictures) > len(self.arrays))

    def warnings(self, asked: bool) -> Iterator[str]:
        if self.unreadable:
            yield self._skipped(self.unreadable, "pictures", "Save them as PNG or JPEG.")
        if self.means_pictures(asked) and self.arrays:
            remedy = "The pictures were. To read the arrays, name them, as in DIR/*.npy."
            yield self._skipped(self.arrays, "arrays", remedy)
        elif self.pictures and not self.means_pictures(asked):
            remedy = "The arrays were. To read the pictures, give --image-std."
            yield self._skipped(self.pictures, "pictures", remedy)

    def _skipped(self, files: Sequence[Path], what: str, remedy: str) -> str:
        example = os.path.relpath(files[0], self.folder)
        return f"{len(files)} {what} in {self.folder} were not read, such as {example}. {remedy}"
