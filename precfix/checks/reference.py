"""The reference outputs that every candidate is compared with."""

import copy
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from precfix.checks.comparison import Comparison, Expected
from precfix.checks.criteria import Checks, examples_of
from precfix.samples.split import Split
from precfix.samples.store import ArrayStore, SampleSet


class Reference(Mapping[str, Mapping[str, Any]]):
    """The reference outputs by sample label. They are stored on disk to limit memory use."""

    def __init__(self, samples: SampleSet, split: Split, checks: Checks, folder: Path) -> None:
        self.samples, self.split, self.checks = samples, split, checks
        self.outputs, self.ties = ArrayStore(folder / "outputs"), ArrayStore(folder / "ties")
        self._indices = {label: index for index, label in enumerate(samples.labels)}

    def __getitem__(self, label: str) -> Mapping[str, Any]:
        return self.outputs.get(self._indices[label])

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def examples(self) -> list[Mapping[str, Any]]:
        return examples_of(self)

    def under(self, checks: Checks) -> "Reference":
        """Return the same reference with different checks."""
        other = copy.copy(self)
        other.checks = checks
        return other

    def comparison(self) -> Comparison:
        """Start a comparison with this reference.

        If no sample counts as evidence, as with synthetic inputs, all samples are counted, so that
        a plan must still pass with some margin.
        """
        units = self.split.counted or {index: index for index in self._indices.values()}
        return self.checks.comparison({k: (i, units.get(i)) for k, i in self._indices.items()})

    def indices_of(self, marks: Collection[str]) -> frozenset[int]:
        """Return the indices of the samples that have these marks."""
        known = frozenset(marks)
        return frozenset(i for i in self._indices.values() if self.samples.mark(i) in known)

    def always_empty(self) -> list[str]:
        """Return the outputs that are empty on every sample, as when nothing is detected."""
        empty = [*self.outputs.get(0)]
        for index in range(len(self.outputs)):
            outputs = self.outputs.get(index) if empty else {}
            empty = [name for name in empty if getattr(outputs[name], "size", 1) == 0]
        return empty

    def expected(self, index: int) -> Expected:
        return Expected(self.outputs.get(index), self.ties.get(index) if len(self.ties) else {})
