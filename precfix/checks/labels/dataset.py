"""Read labels in whichever format they have, and pair them with their images."""

from collections.abc import Sequence
from pathlib import Path

from precfix.checks.labels.class_files import read_class_folders, read_table
from precfix.checks.labels.coco_json import read_coco
from precfix.checks.labels.dataset_yaml import read_dataset_yaml
from precfix.checks.labels.files import needs_inputs, pictures_among
from precfix.checks.labels.mask_files import mask_files, read_mask_folder
from precfix.checks.labels.truth import Dataset
from precfix.checks.labels.yolo_files import label_files, read_yolo_folder
from precfix.errors import InputError
from precfix.samples.paths import files_below, in_order
from precfix.samples.pictures import kind

__all__ = ["Dataset", "read_dataset"]

_FORMATS = (
    "Give a `file,label` table as CSV, a folder with a folder for each class, a folder of YOLO's "
    "text files or of PNG masks, COCO's JSON, or Ultralytics' dataset YAML."
)


def read_dataset(labels: Path, pictures: Sequence[Path] | None) -> Dataset:
    """Read the labels of these images, or with None, of the images that the labels name."""
    if pictures is not None and not (pictures := in_order(set(pictures))):
        raise InputError("--labels needs images, but --inputs has none. Give a folder of images.")
    try:
        if labels.is_dir():
            return _read_folder(labels, pictures)
        if kind(labels) in (".yaml", ".yml"):
            return read_dataset_yaml(labels, pictures)
        if kind(labels) == ".json":
            return read_coco(labels, pictures)
        if kind(labels) in (".csv", ".tsv", ".txt", "") or not labels.exists():
            return read_table(labels, pictures)
    except OSError as error:
        raise InputError(
            f"Cannot read the labels {error.filename}: {error.strerror}. Check the path and its "
            "permissions."
        ) from error
    raise InputError(f"precfix cannot read labels from a {kind(labels)} file. {_FORMATS}")


def _read_folder(folder: Path, pictures: Sequence[Path] | None) -> Dataset:
    """Read a folder of YOLO labels, masks or class folders, whichever its files are."""
    files = list(files_below(folder))
    images = pictures_among(files)
    stems = {picture.stem for picture in pictures or images}
    texts = label_files(files, stems)
    if texts and (not images or any(text.stem in stems for text in texts)):
        if pictures is None:
            raise needs_inputs(folder, "has YOLO labels, which do not say where the images are")
        return read_yolo_folder(folder, texts, pictures)
    given = {picture.resolve() for picture in pictures or ()}
    own = {image for image in images if image.resolve() in given}
    masks = mask_files([image for image in images if image not in own])
    # Class folders contain the input images themselves, or copies that cannot be masks.
    sorted_in = own or (images if pictures is None or not masks else ())
    if any(image.parent != folder for image in sorted_in):
        return read_class_folders(folder, files, pictures)
    if not masks:
        raise InputError(f"{folder} contains no labels that precfix can read. {_FORMATS}")
    if pictures is None:
        raise needs_inputs(folder, "may contain masks, which do not say where the images are")
    return read_mask_folder(folder, masks, pictures)
