"""Tell what a file, a folder or a glob holds, and read the samples in it."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.options import Options
from precfix.samples.check import as_array, check_input_names, only_input
from precfix.samples.exchange import read_json, read_test_data
from precfix.samples.numpy_files import open_npy, open_npz
from precfix.samples.pictures import IMAGES, Contents, kind
from precfix.samples.raw import read_raw
from precfix.samples.stacks import InMemory, Labelled, Stack, unstacked
from precfix.storage.output_folder import NAMES, holds_result, is_same

ARRAYS = (".npz", ".npy")
_RAW = (".bin", ".raw", ".dat")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
_FORMS = "Give .npz, .npy, Polygraphy's .json, ONNX test data or images."
_DEEPEST = 8


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sort paths by their numbers. 2.npz comes before 10.npz."""

    def key(path: Path) -> str:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))

    return sorted(sorted(paths), key=key)


def entries(folder: Path) -> list[Path]:
    """List a folder, without what file managers and archivers leave behind."""
    return in_order(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))


def matches(path: Path) -> list[Path]:
    if found := [path] if path.exists() else in_order(map(Path, glob.glob(str(path)))):
        return found
    raise InputError(f"The inputs {path} do not exist. Check the path.")


@dataclass(frozen=True)
class Reader:
    """Each method yields samples whose types are yet to be checked.

    A sample must hold the inputs of `model`, and may hold the `optional` ones too.
    """

    model: Model
    options: Options
    optional: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)

    def taking(self, names: Collection[str]) -> Model:
        """The model with those optional inputs that are among `names`."""
        if not (more := [name for name in self.optional if name in names]):
            return self.model
        inputs = tuple(n for n in self.model.interface if n in (*self.model.graph.inputs, *more))
        return replace(self.model, graph=replace(self.model.graph, inputs=inputs))

    def paths(self, given: Sequence[Path]) -> Labelled:
        paths = [p for path in given for p in matches(path) if p == path or not self._is_own(p)]
        if not paths:
            raise InputError(f"{given[0]} matches only results of precfix. {_FORMS}")
        root = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))
        root = root if root.is_dir() else root.parent
        files = [path for path in paths if not path.is_dir()]
        if strange := [file for file in files if not _is_sample(file)]:
            raise _unknown(strange[0])
        yield from self._files(files, root, alone=len(paths) == 1)
        for folder in filter(Path.is_dir, paths):
            contents = Contents.of(
                folder, list(self._below(folder, set())), (*ARRAYS, *_RAW, ".pb")
            )
            warnings, empty = list(contents.warnings(self.options)), True
            self.warnings.extend(warnings)
            if contents.means_pictures(self.options):
                yield from self._files(contents.pictures, root, alone=False)
                continue
            for sample in self._folder(folder, root, 0):
                empty = False
                yield sample
            if empty:
                raise InputError(" ".join([f"{folder} holds no samples.", *warnings, _FORMS]))

    def _is_own(self, path: Path) -> bool:
        """Whether this is a result or the cache of precfix, or lies in one."""
        if not path.is_dir():
            return path.name in NAMES and holds_result(path.parent)
        named = filter(None, (self.options.output, self.options.cache))
        return holds_result(path) or any(is_same(path, folder) for folder in named)

    def _entries(self, folder: Path) -> list[Path]:
        return [path for path in entries(folder) if not self._is_own(path)]

    def _below(self, folder: Path, visited: set[Path]) -> Iterator[Path]:
        """Every file at any depth, each folder's own first. Links may form a circle."""
        visited.add(folder.resolve())
        inside = self._entries(folder)
        yield from (path for path in inside if not path.is_dir())
        for inner in inside:
            if inner.is_dir() and inner.resolve() not in visited:
                yield from self._below(inner, visited)

    def columns(self, files: Mapping[str, Sequence[Path]]) -> Labelled:
        """Read samples from a list of files for each input.

        The nth sample is made of each input's nth file. A single file serves all samples.
        """
        longest = max(files.values(), key=len)
        count = len(longest)
        if short := [name for name, column in files.items() if len(column) not in (1, count)]:
            raise InputError(
                f"The input '{short[0]}' has {len(files[short[0]])} files where another has "
                f"{count}. Give each input the same number, or one file for all samples."
            )
        root = Path(os.path.commonpath([os.path.abspath(path.parent) for path in longest]))
        for index, first in enumerate(longest):
            row = {name: column[index % len(column)] for name, column in files.items()}
            yield from self._named(_label(first, root), row, alone=count == 1)

    def stack(self, name: str, path: Path, files: ExitStack) -> Stack:
        """One input's values, from an .npy file or a raw one."""
        if kind(path) == ".npy":
            return open_npy(path, files)
        if kind(path) in (".npz", ".json", *IMAGES, *_PICKLES):
            raise InputError(
                f"{path} is neither raw nor .npy, so it cannot be given for '{name}' alone. "
                "Give it with --inputs."
            )
        return InMemory(read_raw(self.model, self.options, name, path))

    def _folder(self, folder: Path, root: Path, depth: int) -> Labelled:
        """Read a folder of samples.

        Only the likeliest kind is read, so that labels can lie beside samples.
        """
        inside = self._entries(folder)
        folders = [path for path in inside if path.is_dir()]
        files = [path for path in inside if path.is_file()]
        if sets := [path for path in folders if path.name.startswith("test_data_set_")]:
            folders, files = sets, []
        if tensors := [path for path in files if path.match("input_*.pb")]:
            yield _label(folder, root), read_test_data(self._for_files(tensors), tensors)
            return
        for kinds in (ARRAYS, _RAW):
            if chosen := [path for path in files if kind(path) in kinds]:
                below = (path for inner in folders for path in self._below(inner, set()))
                if unread := next((path for path in below if kind(path) in kinds), None):
                    self.warnings.append(
                        f"{folder} holds samples itself, so those in its folders were not read, "
                        f"such as {unread}. Give their folders with --inputs too."
                    )
                yield from self._files(chosen, root, alone=len(chosen) == 1 and not depth)
                return
        if len(self.model.graph.inputs) > 1 and (by_input := self._by_input(folders)):
            place = "" if depth == 0 and is_same(folder, root) else f"{_label(folder, root)}/"
            rows = self.columns({name: column(path) for name, path in by_input.items()})
            yield from ((place + label, sample) for label, sample in rows)
            return
        empty = True
        for inner in folders if depth < _DEEPEST else ():
            for sample in self._folder(inner, root, depth + 1):
                empty = False
                yield sample
        if empty:
            yield from self._files([p for p in files if kind(p) == ".json"], root, alone=False)

    def _files(self, files: Sequence[Path], root: Path, *, alone: bool) -> Labelled:
        pictures = (path for path in files if kind(path) in IMAGES)
        # With state, no batch may span two sequences.
        for _, group in groupby(pictures, lambda path: self.optional and path.parent):
            from precfix.samples.images import read_images

            images = {_label(path, root): path for path in group}
            yield from read_images(self.model, self.options, images)
        single = [path for path in files if kind(path) in (".npy", *_RAW)]
        if named := self._by_input(single):
            label = _label(single[0].parent, root)
            yield from self._named(label, named, alone=len(named) == len(files))
        for path in files:
            if kind(path) not in IMAGES and not (named and path in single):
                yield from self._file(path, _label(path, root), alone=alone)

    def _for_files(self, files: Sequence[Path]) -> Model:
        return self.taking(self.optional if len(files) > len(self.model.graph.inputs) else ())

    def _by_input(self, paths: Sequence[Path]) -> dict[str, Path] | None:
        """The paths that are named after the inputs, if each input has just one."""
        found = {
            name: [p for p in paths if _plain(p.name if p.is_dir() else p.stem) == _plain(name)]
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
                yield from unstacked(self.taking(stacks), self.options, label, stacks, alone=alone)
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
        model = self.taking(sample)
        if sample.keys() == set(model.graph.inputs) and all(map(model.dtype, sample)):
            stacks = {name: InMemory(as_array(label, name, item)) for name, item in sample.items()}
            yield from unstacked(model, self.options, label, stacks, alone=alone)
        else:
            yield label, sample


def column(path: Path) -> list[Path]:
    """The files of one input: a file, a glob, or all that are in a folder."""
    found = [f for p in matches(path) for f in (entries(p) if p.is_dir() else [p]) if f.is_file()]
    if not found:
        raise InputError(f"{path} holds no files. Check the path.")
    return found


def without_inputs(model: Model, names: Collection[str]) -> Model:
    """A model for readers alone, which asks for fewer inputs."""
    rest = tuple(name for name in model.graph.inputs if name not in names)
    return replace(model, graph=replace(model.graph, inputs=rest))


def _is_sample(path: Path) -> bool:
    return path.is_file() and kind(path) in (*ARRAYS, *IMAGES, *_RAW, ".json", ".pb")


def _plain(name: str) -> str:
    """Simplify a name. A file's name cannot hold all that an input's can, such as a slash."""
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
