"""Find the images in a folder, and decide whether they or the arrays there are the samples."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from precfix.options import Options

IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tif", ".tiff"),
)
# These formats are not read. They need a decoder that Pillow lacks, or may have more than 8 bits
# per channel without Pillow reporting it.
_OTHER_IMAGES = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".exr", ".hdr", ".dcm", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
)


def kind(path: Path) -> str:
    """Return the file's extension in lower case."""
    return path.suffix.lower()


def asks_for_pictures(options: Options) -> bool:
    """Whether the options select the images in a folder that has both images and arrays."""
    return bool(options.image_std or options.image_mean or options.image_size)


@dataclass(frozen=True)
class Contents:
    """The images, arrays and unsupported images in a folder and its subfolders."""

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
        """Whether the images are the samples, and not the arrays.

        A folder of images may include a mean.npy, and a folder of arrays may include previews.
        """
        return bool(self.pictures) and bool(asked or len(self.pictures) > len(self.arrays))

    def warnings(self, asked: bool) -> Iterator[str]:
        if self.unreadable:
            yield self._skipped(self.unreadable, "images", "Save them as PNG or JPEG.")
        if self.means_pictures(asked) and self.arrays:
            remedy = "The images were read instead. To read the arrays, name them, as in DIR/*.npy."
            yield self._skipped(self.arrays, "arrays", remedy)
        elif self.pictures and not self.means_pictures(asked):
            remedy = "The arrays were read instead. To read the images, give --image-std."
            yield self._skipped(self.pictures, "images", remedy)

    def _skipped(self, files: Sequence[Path], what: str, remedy: str) -> str:
        example = os.path.relpath(files[0], self.folder)
        return f"{len(files)} {what} in {self.folder} were not read, such as {example}. {remedy}"
