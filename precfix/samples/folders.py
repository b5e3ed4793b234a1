"""Tell what a file, a folder or a glob holds, and read the samples in it."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.options import Options
from precfix.samples.check import as_array, check_names, only_input
from precfix.samples.exchange import read_json, read_test_data
from precfix.samples.numpy_files import open_npy, open_npz
from precfix.samples.raw import read_raw
from precfix.samples.stacks import InMemory, Labelled, Stack, unstacked

ARRAYS = (".npz", ".npy")
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff")
_RAW = (".bin", ".raw", ".dat")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
_FORMS = "Give .npz, .npy, Polygraphy's .json, ONNX test data or images."
_DEEPEST = 8


def in_order(paths: Iterable[Path]) -> list[Path]:
    """2.npz comes before 10.npz."""

    def key(path: Path) -> str:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))

    return sorted(sorted(paths), key=key)


def entries(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    return in_order(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def matches(path: Path) -> list[Path]:
    if found := [path] if path.exists() else in_order(map(Path, glob.glob(str(path)))):
        return found
    raise InputError(f"The inputs {path} do not exist. Check the path.")


@dataclass(frozen=True)
class Reader:
    """Each method yields samples whose types are yet to be checked."""

    model: Model
    options: Options

    def paths(self, given: Sequence[Path]) -> Labelled:
        paths = [found for path in given for found in matches(path)]
        root = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))
        root = root if root.is_dir() else root.parent
        files = [path for path in paths if not path.is_dir()]
        if strange := [file for file in files if not _is_sample(file)]:
            raise _unknown(strange[0])
        yield from self._files(files, root, alone=len(paths) == 1)
        for folder in filter(Path.is_dir, paths):
            empty = True
            for sample in self._folder(folder, root, 0):
                empty = False
                yield sample
            if empty:
                raise InputError(f"{folder} holds no samples. {_FORMS}")

    def columns(self, files: Mapping[str, Sequence[Path]]) -> Labelled:
        """The nth sample is made of each input's nth file. A single file serves all samples."""
        longest = max(files.values(), key=len)
        count = len(longest)
        if short := [name for name, column in files.items() if len(column) not in (1, count)]:
            raise InputError(
                f"The input '{short[0]}' has {len(files[short[0]])} files where another has "
                f"{count}. Give each input the same number, or one file for all samples."
            )
        for index, first in enumerate(longest):
            row = {name: column[index % len(column)] for name, column in files.items()}
            yield from self._named(first.name, row, alone=count == 1)

    def stack(self, name: str, path: Path, files: ExitStack) -> Stack:
        """One input's values, from an .npy file or a raw one."""
        if kind(path) == ".npy":
            return open_npy(path, files)
        if kind(path) in (".npz", ".json", *_IMAGES, *_PICKLES):
            raise InputError(
                f"{path} is neither raw nor .npy, so it cannot be given for '{name}' alone. "
                "Give it with --inputs."
            )
        return InMemory(read_raw(self.model, self.options, name, path))

    def _folder(self, folder: Path, root: Path, depth: int) -> Labelled:
        """Only the likeliest kind is read, so that labels and previews can lie beside samples."""
        inside = entries(folder)
        folders = [path for path in inside if path.is_dir()]
        files = [path for path in inside if path.is_file()]
        if sets := [path for path in folders if path.name.startswith("test_data_set_")]:
            folders, files = sets, []
        if tensors := [path for path in files if path.match("input_*.pb")]:
            yield _label(folder, root), read_test_data(self.model, tensors)
            return
        for kinds in (ARRAYS, _IMAGES, _RAW):
            if chosen := [path for path in files if kind(path) in kinds]:
                yield from self._files(chosen, root, alone=len(chosen) == 1 and not depth)
                return
        if len(self.model.graph.inputs) > 1 and (by_input := self._by_input(folders)):
            yield from self.columns({name: column(path) for name, path in by_input.items()})
            return
        empty = True
        for inner in folders if depth < _DEEPEST else ():
            for sample in self._folder(inner, root, depth + 1):
                empty = False
                yield sample
        if empty:
            yield from self._files([p for p in files if kind(p) == ".json"], root, alone=False)

    def _files(self, files: Sequence[Path], root: Path, *, alone: bool) -> Labelled:
        if images := {_label(path, root): path for path in files if kind(path) in _IMAGES}:
            from precfix.samples.images import read_images

            yield from read_images(self.model, self.options, images)
        single = [path for path in files if kind(path) in (".npy", *_RAW)]
        if named := self._by_input(single):
            label = _label(single[0].parent, root)
            yield from self._named(label, named, alone=len(named) == len(files))
        for path in files:
            if kind(path) not in _IMAGES and not (named and path in single):
                yield from self._file(path, _label(path, root), alone=alone)

    def _by_input(self, paths: Sequence[Path]) -> dict[str, Path] | None:
        """The paths that are named after the inputs, if each input has just one."""
        found = {
            name: [p for p in paths if _plain(p.name if p.is_dir() else p.stem) == _plain(name)]
            for name in self.model.graph.inputs
        }
        if any(len(named) != 1 for named in found.values()) or len(found) == 1 < len(paths):
            return None
        return {name: named[0] for name, named in found.items()}

    def _named(self, label: str, paths: Mapping[str, Path], *, alone: bool) -> Labelled:
        check_names(self.model, label, paths)
        with ExitStack() as files:
            stacks = {name: self.stack(name, path, files) for name, path in paths.items()}
            yield from unstacked(self.model, self.options, label, stacks, alone=alone)

    def _file(self, path: Path, label: str, *, alone: bool) -> Labelled:
        if kind(path) == ".json":
            for index, sample in enumerate(read_json(path)):
                yield f"{label}[{index}]", sample
        elif kind(path) == ".pb":
            yield label, read_test_data(self.model, [path])
        elif kind(path) == ".npz":
            with ExitStack() as files:
                stacks: Mapping[str, Stack] = open_npz(path, files)
                if list(stacks) == ["arr_0"]:  # numpy.savez names an array so if it has no name
                    stacks = {only_input(self.model, str(path)): stacks["arr_0"]}
                yield from unstacked(self.model, self.options, label, stacks, alone=alone)
        else:
            yield from self._named(label, {only_input(self.model, str(path)): path}, alone=alone)

    def arrays(self, label: str, sample: object, *, alone: bool) -> Labelled:
        """A sample in memory: a mapping, or one array for a model with one input."""
        if hasattr(sample, "shape"):
            sample = {only_input(self.model, f"Sample {label}"): sample}
        if not isinstance(sample, Mapping):
            raise InputError(
                f"Sample {label} is a {type(sample).__name__}. "
                "Give each sample as a dictionary from input names to arrays."
            )
        if sample.keys() == set(self.model.graph.inputs) and all(map(self.model.dtype, sample)):
            stacks = {name: InMemory(as_array(label, name, item)) for name, item in sample.items()}
            yield from unstacked(self.model, self.options, label, stacks, alone=alone)
        else:
            yield label, sample


def column(path: Path) -> list[Path]:
    """The files of one input: a file, a glob, or all that are in a folder."""
    found = [f for p in matches(path) for f in (entries(p) if p.is_dir() else [p]) if f.is_file()]
    if not found:
        raise InputError(f"{path} holds no files. Check the path.")
    return found


def kind(path: Path) -> str:
    return path.suffix.lower()


def _is_sample(path: Path) -> bool:
    return path.is_file() and kind(path) in (*ARRAYS, *_IMAGES, *_RAW, ".json", ".pb")


def _plain(name: str) -> str:
    """A file's name cannot hold all that an input's can, such as a slash."""
    return re.sub(r"[^\w.-]", "_", name)


def _label(path: Path, root: Path) -> str:
    path = Path(os.path.abspath(path))
    return path.name if path == root else path.relative_to(root).as_posix()


def _unknown(path: Path) -> InputError:
    if kind(path) in _PICKLES:
        return InputError(f"{path} is a pickle, and precfix loads none. Save it with numpy.savez.")
    if kind(path) == ".py":
        return InputError(f"{path} is a script. Give it with --data-loader-script.")
    return InputError(
        f"precfix cannot tell what {path} holds. {_FORMS} For raw bytes, use --load-inputs."
    )
