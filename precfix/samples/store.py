"""Hold samples and outputs on disk, so that memory does not grow with their number."""

import copy
import hashlib
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from precfix.model.graph.model import Sample
from precfix.model.graph.weights import array_digest

Shapes = Mapping[str, tuple[int, ...]]
# The start of the label of a sample that was made from a real one.
DERIVED = "derived from "
# NumPy reads a file's header with `ast`, which Python 3.11 cannot run in two threads at once.
_LOADING = threading.Lock()


class ArrayStore:
    """A list of dictionaries of arrays. What .npy cannot hold stays in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._items: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self._items)

    def append(self, values: Mapping[str, Any]) -> None:
        self.put(len(self), values)

    def put(self, index: int, values: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        item = dict(values)
        for position, (name, value) in enumerate(values.items()):
            if (
                isinstance(value, np.ndarray)
                and value.dtype.kind in "biuf"
                and value.dtype.isbuiltin == 1
            ):
                item[name] = self._folder / f"{index}-{position}.npy"
                np.save(item[name], value)
            elif isinstance(value, np.ndarray | list):
                item[name] = copy.deepcopy(value)  # a data loader may fill the same buffer again
        self._items[index] = item

    def get(self, index: int) -> dict[str, Any]:
        with _LOADING:
            return {
                name: np.load(value) if isinstance(value, Path) else value
                for name, value in self._items[index].items()
            }


class SampleSet:
    """Checked samples, each with a label of its own. `random` says that precfix made them up.

    They form `sequences`, in which each output in `state` feeds an input of the next step. Such
    samples hold the state of the FP32 model. A plain sample is a sequence of one.
    """

    is_kept = True  # whether a host keeps the samples for the next engine

    def __init__(
        self,
        labelled: Iterable[tuple[str, Sample]],
        folder: Path,
        *,
        random: bool = False,
        state: Mapping[str, str] | None = None,
    ) -> None:
        self.random, self.state = random, state or {}
        self.sequences: list[list[int]] = []
        self._sequence_of: list[int] = []
        self.labels: list[str] = []
        self.shapes: list[Shapes] = []
        self.digests: list[str] = []
        self.warnings: list[str] = []
        self._store = ArrayStore(folder)
        self._repeats: Counter[str] = Counter()
        for label, sample in labelled:
            self.append(label, sample)

    @property
    def derived(self) -> int:
        """How many of the samples were made from others, to reach a shape."""
        return sum(label.startswith(DERIVED) for label in self.labels)

    def mark(self, index: int) -> str:
        """A short hash, by which a plan remembers the samples that it was fitted to."""
        return self.digests[index][:12]

    def follows(self, index: int, earlier: int) -> bool:
        """Whether that is the next step of the same sequence."""
        return 0 <= earlier == index - 1 and self._sequence_of[index] == self._sequence_of[earlier]

    def whole(self, indices: Iterable[int]) -> list[int]:
        """Every step of the sequences that these samples belong to."""
        chosen = dict.fromkeys(self._sequence_of[index] for index in indices)
        return [step for sequence in chosen for step in self.sequences[sequence]]

    def append(self, label: str, sample: Sample, continues: bool = False) -> None:
        if not continues:
            self.sequences.append([])
        self.sequences[-1].append(len(self))
        self._sequence_of.append(len(self.sequences) - 1)
        # A file's name may hold bytes that no report can be written with.
        label = label.encode(errors="backslashreplace").decode()
        while self._repeats[label]:
            self._repeats[label] += 1
            label = f"{label} ({self._repeats[label]})"
        self._repeats[label] = 1
        self.labels.append(label)
        self.shapes.append({k: v.shape for k, v in sample.items() if isinstance(v, np.ndarray)})
        self.digests.append(digest_of(sample))
        self._store.append(sample)

    def __len__(self) -> int:
        return len(self.labels)

    def get(self, index: int) -> Sample:
        return self._store.get(index)


def digest_of(sample: Sample) -> str:
    return hashlib.sha256(_describe(sample).encode()).hexdigest()


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return repr([(key, _describe(item)) for key, item in value.items()])
    if isinstance(value, list):
        return repr([_describe(item) for item in value])
    return array_digest(value) if isinstance(value, np.ndarray) else repr(value)
