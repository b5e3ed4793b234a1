"""Read the text of label files, and find the images that they name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from precfix.errors import InputError
from precfix.samples.paths import entries
from precfix.samples.pictures import IMAGES, kind

# The number of file names that are looked up to find the folder of the images.
_PROBES = 20


def lines_of(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error


def as_path(name: str) -> Path:
    """Read a path that may have been written on Windows."""
    return Path(name.strip().replace("\\", "/"))


def pictures_among(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if kind(file) in IMAGES]


def needs_inputs(labels: Path, cause: str) -> InputError:
    return InputError(f"{labels} {cause}. Give the images' folder with --inputs.")


def pictures_beside(labels: Path, names: Sequence[Path]) -> list[Path]:
    """Find the images that a file names, in its own folder or in one that is near."""
    home = labels.absolute().parent
    bases = [home, home.parent] if home.name.lower() in ("annotations", "labels") else [home]
    bases += [base / "images" for base in bases if (base / "images").is_dir()]
    near = [*bases, *(each for base in bases for each in entries(base) if each.is_dir())]
    probes = names[:: len(names) // _PROBES + 1]
    hits = {folder: sum((folder / name).is_file() for name in probes) for folder in near}
    if not (most := max(hits.values())):
        raise needs_inputs(labels, f"names images that are not beside it, such as {names[0]}")
    best = [folder for folder in hits if hits[folder] == most]
    best = [home] if home in best else [f for f in best if f.name in labels.stem] or best
    if len({folder.resolve() for folder in best}) > 1:
        raise needs_inputs(labels, f"names images that are both in {best[0]} and in {best[1]}")
    return [path for name in dict.fromkeys(names) if (path := best[0] / name).is_file()]
