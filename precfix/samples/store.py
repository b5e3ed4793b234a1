"""Store samples and outputs on disk, so that memory use does not grow with their number."""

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
# The label of a sample that was resized from a real one starts with this.
DERIVED = "derived from "
# NumPy reads a file's header with `ast`, which Python 3.11 cannot run in two threads at once.
_LOADING = threading.Lock()


class ArrayStore:
    """A list of dictionaries of arrays, on disk. Values that .npy cannot store stay in memory."""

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
    """Validated samples, each with a unique label. `random` means that they are synthetic.

    The samples form `sequences`, in which each output in `state` feeds an input of the next step.
    The stored samples contain the FP32 model's state. Without state, each sample is a sequence of
    one step.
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
        """The number of samples that were resized from real ones."""
        return sum(label.startswith(DERIVED) for label in self.labels)

    def mark(self, index: int) -> str:
        """Return the short hash by which a plan records that it was fitted to this sample."""
        return self.digests[index][:12]

    def follows(self, index: int, earlier: int) -> bool:
        """Whether `index` is the step after `earlier` in the same sequence."""
        return 0 <= earlier == index - 1 and self._sequence_of[index] == self._sequence_of[earlier]

    def whole(self, indices: Iterable[int]) -> list[int]:
        """Return every step of the sequences that these samples belong to."""
        chosen = dict.fromkeys(self._sequence_of[index] for index in indices)
        return [step for sequence in chosen for step in self.sequences[sequence]]

    def append(self, label: str, sample: Sample, continues: bool = False) -> None:
        if not continues:
            self.sequences.append([])
        self.sequences[-1].append(len(self))
        self._sequence_of.append(len(self.sequences) - 1)
        # A file's name may contain bytes that are not UTF-8, which a report could not store.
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
