"""Detect the format of the samples in a file, a folder or a glob, and read them."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.options import Options
from precfix.samples.check import as_array, check_input_names, only_input
from precfix.samples.exchange import read_json, read_test_data
from precfix.samples.numpy_files import open_npy, open_npz
from precfix.samples.paths import column, entries, files_below, is_recursive, matches
from precfix.samples.pictures import IMAGES, Contents, kind
from precfix.samples.raw import read_raw
from precfix.samples.stacks import InMemory, Labelled, Stack, unstacked
from precfix.storage.output_folder import holds_result, is_result_file, is_same

ARRAYS = (".npz", ".npy")
_RAW = (".bin", ".raw", ".dat")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
_FORMS = "Give .npz, .npy, Polygraphy's .json, ONNX test data or images."


@dataclass(frozen=True)
class Reader:
    """Reads samples from files and from memory. Their types are validated later.

    A sample must contain the inputs of `model`, and may contain the `optional` inputs too. A `deep`
    reader also searches the subfolders of a folder that contains samples itself. `seen` lists the
    files that have been read or that a warning has already mentioned.
    """

    model: Model
    options: Options
    optional: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)
    deep: bool = False
    wants_pictures: bool = False
    seen: set[Path] = field(default_factory=set)

    def taking(self, names: Collection[str]) -> Model:
        """Return the model, with those optional inputs added that are among `names`."""
        if not (more := [name for name in self.optional if name in names]):
            return self.model
        inputs = tuple(n for n in self.model.interface if n in (*self.model.graph.inputs, *more))
        return replace(self.model, graph=replace(self.model.graph, inputs=inputs))

    def paths(self, given: Sequence[Path]) -> Labelled:
        """Read files, folders and globs, and warn about sample files that were not read."""
        found = [(match, path) for path in given for match in matches(path)]
        chosen = [(each, path) for each, path in found if each == path or not self._is_own(each)]
        if not (paths := [each for each, _ in chosen]):
            raise InputError(f"{given[0]} matches only files that precfix wrote. {_FORMS}")
        root = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))
        root = root if root.is_dir() else root.parent
        files = [path for path in paths if not path.is_dir()]
        if strange := [file for file in files if not _is_sample(file)]:
            raise _unknown_format(strange[0])
        yield from self._files(files, root, alone=len(paths) == 1)
        for folder, path in (pair for pair in chosen if pair[0].is_dir()):
            yield from replace(self, deep=is_recursive(path))._given_folder(folder, root)
        self.warnings.extend(self._unread(each for each, _ in found))

    def _given_folder(self, folder: Path, root: Path) -> Labelled:
        files = list(files_below(folder, self._entries))
        contents = Contents.of(folder, files, (*ARRAYS, *_RAW, ".pb"))
        warnings, empty = list(contents.warnings(self.wants_pictures)), True
        self.warnings.extend(warnings)
        if contents.means_pictures(self.wants_pictures):
            self.seen.update(contents.arrays)
            yield from self._files(contents.pictures, root, alone=False)
            return
        self.seen.update(contents.pictures)
        for sample in self._folder(folder, root, ()):
            empty = False
            yield sample
        if empty:
            raise InputError(" ".join([f"{folder} contains no samples.", *warnings, _FORMS]))

    def _unread(self, paths: Iterable[Path]) -> Iterator[str]:
        """Warn about files that look like samples but were not read.

        ONNX test outputs are ignored, and so are JSON files unless some samples came from JSON.
        """
        has_json = any(kind(file) == ".json" for file in self.seen)
        unread = [
            file
            for path in paths
            for file in (files_below(path) if path.is_dir() else [path])
            if file not in self.seen and _is_sample(file) and not is_result_file(file)
            if (has_json or kind(file) != ".json") and not file.match("output_*.pb")
        ]
        if unread:
            yield (
                f"{len(unread)} of the files among the inputs were not read, such as {unread[0]}. "
                "If they are samples, add them to --inputs. DIR/** reads all subfolders."
            )

    def _is_own(self, path: Path) -> bool:
        """Whether the path is, or is inside, an output or cache folder of precfix."""
        if not path.is_dir():
            return is_result_file(path)
        named = filter(None, (self.options.output, self.options.cache))
        return holds_result(path) or any(is_same(path, folder) for folder in named)

    def _entries(self, folder: Path) -> list[Path]:
        return [path for path in entries(folder) if not self._is_own(path)]

    def columns(self, files: Mapping[str, Sequence[Path]]) -> Labelled:
        """Read samples from a list of files for each input.

        The nth sample consists of each input's nth file. A single file is used for all samples.
        """
        longest = max(files.values(), key=len)
        count = len(longest)
        if short := [name for name, column in files.items() if len(column) not in (1, count)]:
            raise InputError(
                f"The input '{short[0]}' has {len(files[short[0]])} files, but another input has "
                f"{count}. Give each input the same number of files, or one file for all samples."
            )
        root = Path(os.path.commonpath([os.path.abspath(path.parent) for path in longest]))
        for index, first in enumerate(longest):
            row = {name: column[index % len(column)] for name, column in files.items()}
            yield from self._named(_label(first, root), row, alone=count == 1)

    def stack(self, name: str, path: Path, files: ExitStack) -> Stack:
        """Open an .npy or raw file that contains the values of one input."""
        self.seen.add(path)
        if kind(path) == ".npy":
            return open_npy(path, files)
        if kind(path) in (".npz", ".json", *IMAGES, *_PICKLES):
            raise InputError(
                f"{path} is neither a raw file nor .npy, so it cannot be given for the single "
                f"input '{name}'. Give it with --inputs instead."
            )
        return InMemory(read_raw(self.model, self.options, name, path))

    def _folder(self, folder: Path, root: Path, above: tuple[Path, ...]) -> Labelled:
        """Read a folder of samples.

        Only the most likely file format is read, so that label files can be in the same folder.
        `above` lists the resolved parent folders, which prevents loops through symbolic links.
        """
        inside, trail = self._entries(folder), (*above, folder.resolve())
        folders = [path for path in inside if path.is_dir() and path.resolve() not in trail]
        files = [path for path in inside if path.is_file()]
        sets = [path for path in folders if path.name.startswith("test_data_set_")]
        if sets and not self.deep:
            folders, files = sets, []
        tensors = [path for path in files if path.match("input_*.pb")]
        arrays, raw = ([f for f in files if kind(f) in kinds] for kinds in (ARRAYS, _RAW))
        if tensors:
            self.seen.update(tensors)
            yield _label(folder, root), read_test_data(self._for_files(tensors), tensors)
        elif chosen := arrays or raw:
            yield from self._files(chosen, root, alone=len(chosen) == 1 and not above)
        elif len(self.model.graph.inputs) > 1 and (by_input := self._by_input(folders)):
            place = "" if not above and is_same(folder, root) else f"{_label(folder, root)}/"
            rows = self.columns({name: column(path) for name, path in by_input.items()})
            yield from ((place + label, sample) for label, sample in rows)
            return
        has_samples = bool(tensors or arrays or raw)
        for inner in folders if self.deep or not has_samples else ():
            for sample in self._folder(inner, root, trail):
                has_samples = True
                yield sample
        if not has_samples:
            yield from self._files([p for p in files if kind(p) == ".json"], root, alone=False)

    def _files(self, files: Sequence[Path], root: Path, *, alone: bool) -> Labelled:
        pictures = [path for path in files if kind(path) in IMAGES]
        self.seen.update(pictures)
        # With state, no batch may span two sequences.
        for _, group in groupby(pictures, lambda path: self.optional and path.parent):
            from precfix.samples.images import read_images

            images = {_label(path, root): path for path in group}
            yield from read_images(self.model, self.options, images)
        others = [path for path in files if kind(path) not in IMAGES]
        # A glob may match one folder per sample, with one file per input in each.
        apart = len(self.model.graph.inputs) + len(self.optional) > 1 and not self._by_input(others)
        for _, group in groupby(others, lambda path: apart and path.parent):
            together = list(group)
            single = [path for path in together if kind(path) in (".npy", *_RAW)]
            if named := self._by_input(single):
                label = _label(single[0].parent, root)
                yield from self._named(label, named, alone=len(named) == len(files))
            for path in (path for path in together if not (named and path in single)):
                yield from self._file(path, _label(path, root), alone=alone)

    def _for_files(self, files: Sequence[Path]) -> Model:
        return self.taking(self.optional if len(files) > len(self.model.graph.inputs) else ())

    def _by_input(self, paths: Sequence[Path]) -> dict[str, Path] | None:
        """Map each input to the path that is named after it, or return None if that is unclear."""
        found = {
            name: [
                p
                for p in paths
                if _as_file_name(p.name if p.is_dir() else p.stem) == _as_file_name(name)
            ]
            for name in (*self.model.graph.inputs, *self.optional)
        }
        found = {name: each for name, each in found.items() if each or name not in self.optional}
        if any(len(named) != 1 for named in found.values()) or len(found) == 1 < len(paths):
            return None
        return {name: named[0] for name, named in found.items()}

    def _named(self, label: str, paths: Mapping[str, Path], *, alone: bool) -> Labelled:
        check_input_names(model := self.taking(paths), label, paths)
        with ExitStack() as files:
            stacks = {name: self.stack(name, path, files) for name, path in paths.items()}
            yield from unstacked(model, self.options, label, stacks, alone=alone)

    def _file(self, path: Path, label: str, *, alone: bool) -> Labelled:
        self.seen.add(path)
        if kind(path) == ".json":
            for index, sample in enumerate(read_json(path)):
                yield f"{label}[{index}]", sample
        elif kind(path) == ".pb":
            yield label, read_test_data(self.model, [path])
        elif kind(path) == ".npz":
            with ExitStack() as files:
                stacks: Mapping[str, Stack] = open_npz(path, files)
                if list(stacks) == ["arr_0"]:  # numpy.savez's name for an unnamed array
                    stacks = {only_input(self.model, str(path)): stacks["arr_0"]}
                yield from unstacked(self.taking(stacks), self.options, label, stacks, alone=alone)
        else:
            yield from self._named(label, {only_input(self.model, str(path)): path}, alone=alone)

    def arrays(self, label: str, sample: object, *, alone: bool) -> Labelled:
        """Read a sample from memory: a mapping, or one array for a model with one input."""
        if hasattr(sample, "shape"):
            sample = {only_input(self.model, f"Sample {label}"): sample}
        if not isinstance(sample, Mapping):
            raise InputError(
                f"Sample {label} has the type {type(sample).__name__}. Give each sample as a "
                "dictionary from input names to arrays."
            )
        model = self.taking(sample)
        if sample.keys() == set(model.graph.inputs) and all(map(model.dtype, sample)):
            stacks = {name: InMemory(as_array(label, name, item)) for name, item in sample.items()}
            yield from unstacked(model, self.options, label, stacks, alone=alone)
        else:
            yield label, sample


def without_inputs(model: Model, names: Collection[str]) -> Model:
    """Return the model without these inputs. It cannot run, and is only for reading samples."""
    rest = tuple(name for name in model.graph.inputs if name not in names)
    return replace(model, graph=replace(model.graph, inputs=rest))


def _is_sample(path: Path) -> bool:
    return path.is_file() and kind(path) in (*ARRAYS, *IMAGES, *_RAW, ".json", ".pb")


def _as_file_name(name: str) -> str:
    """Replace the characters that an input's name may have but a file's may not, such as '/'."""
    return re.sub(r"[^\w.-]", "_", name)


def _label(path: Path, root: Path) -> str:
    path = Path(os.path.abspath(path))
    return path.name if path == root else path.relative_to(root).as_posix()


def _unknown_format(path: Path) -> InputError:
    if kind(path) in _PICKLES:
        return InputError(
            f"{path} is a pickle, and precfix does not load pickles. Save the arrays with "
            "numpy.savez."
        )
    if kind(path) == ".py":
        return InputError(f"{path} is a script. Give it with --data-loader-script.")
    return InputError(
        f"precfix does not recognise the format of {path}. {_FORMS} For raw bytes, use "
        "--load-inputs."
    )
