"""Expand paths and globs to lists of files, in the order in which they are read."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from precfix.errors import InputError


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths by folder and then by name, in natural order: 2.npz comes before 10.npz."""

    def key(path: Path) -> list[str]:
        parts = (str(path.parent), path.name)
        return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), part) for part in parts]

    return sorted(sorted(paths), key=key)


def entries(folder: Path) -> list[Path]:
    """List a folder, without hidden files and the metadata that archivers add."""
    return in_order(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def files_below(folder: Path, listing: Callable[[Path], list[Path]] = entries) -> Iterator[Path]:
    """Yield the files in a folder and then in its subfolders, without looping on symbolic links."""
    waiting, visited = [folder], set()
    while waiting:
        if (real := (current := waiting.pop()).resolve()) not in visited:
            visited.add(real)
            inside = listing(current)
            yield from (path for path in inside if not path.is_dir())
            waiting += filter(Path.is_dir, reversed(inside))


def is_recursive(path: Path) -> bool:
    return "**" in path.parts


def matches(path: Path) -> list[Path]:
    """Expand a glob. With `**`, a match is left out if a folder above it matches too."""
    if path.exists():
        return [path]
    found = in_order(map(Path, glob.glob(str(path), recursive=True)))
    if not found:
        raise InputError(f"The inputs {path} do not exist. Check the path.")
    if not is_recursive(path):
        return found
    matched, distinct = set(found), dict[Path, Path]()
    for each in (each for each in found if matched.isdisjoint(each.parents)):
        distinct.setdefault(each.parent.resolve() / each.name, each)  # `**` follows links
    return list(distinct.values())


def column(path: Path) -> list[Path]:
    """List the files for one input, given as a file, a glob or a folder with its subfolders."""
    below = (files_below(each) if each.is_dir() else [each] for each in matches(path))
    if not (found := [file for files in below for file in files if file.is_file()]):
        raise InputError(f"{path} contains no files. Check the path.")
    return found
