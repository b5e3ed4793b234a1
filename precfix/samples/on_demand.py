"""Image samples that are read only when needed, so that thousands of them take no extra space."""

from collections.abc import Sequence
from pathlib import Path

from precfix.model.graph.model import Model, Sample
from precfix.options import Options
from precfix.samples.images import batch_size, read_batch
from precfix.samples.placement import Placement
from precfix.samples.store import SampleSet, digest_of


class PictureSet(SampleSet):
    """A sample set in which each sample is one batch of the `chosen` images.

    `batches` lists the image indices of each sample. A sample's `placements` and its digest are
    known only after it has been read.
    """

    is_kept = False

    def __init__(
        self, model: Model, options: Options, pictures: Sequence[Path], chosen: Sequence[int]
    ) -> None:
        super().__init__((), Path())
        self._model, self._options, self._pictures = model, options, pictures
        size = batch_size(model, options)
        self.batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
        self.labels = [str(pictures[batch[0]]) for batch in self.batches]
        self.digests = [""] * len(self.batches)
        self.placements: dict[int, list[Placement]] = {}

    def follows(self, index: int, earlier: int) -> bool:
        return False

    def get(self, index: int) -> Sample:
        paths = [self._pictures[each] for each in self.batches[index]]
        sample, self.placements[index] = read_batch(self._model, self._options, paths)
        self.digests[index] = self.digests[index] or digest_of(sample)
        return sample
