"""Find the images on which the plan differs most from FP32, for the report to draw."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from precfix.backends.base import Backend, Candidate
from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.detections import Detections
from precfix.checks.detectors.tables import Outputs
from precfix.checks.reference import Reference
from precfix.checks.tasks import threshold_of
from precfix.errors import CandidateError, InputError
from precfix.model.graph.weights import Array
from precfix.options import Options
from precfix.output.deployment.deepstream_task import PictureTask
from precfix.output.report.html.gallery import Box, Findings, Pair, mask_uri, picture_uri
from precfix.output.report.words import count
from precfix.results import Accuracy
from precfix.samples.images import CHANNEL_COUNTS, normalisation
from precfix.workflow.session import Session

# These keep the page to about 2 MB at most.
_MOST_RUN, _MOST_SHOWN, _MOST_BOXES, _MOST_CLASSES, _MOST_TEXT = 32, 4, 30, 3, 40
_LEAST_SCORE, _NMS_IOU = 0.25, 0.7


def gallery(
    session: Session, candidate: Candidate, backend: Backend, accuracy: Accuracy, task: PictureTask
) -> list[Pair]:
    """Run the samples with the largest errors again, and return the images that differ most."""
    samples, graph = session.complete_samples, session.structure.model.graph
    shape = samples.shapes[0][graph.inputs[0]]
    if samples.random or samples.state or CHANNEL_COUNTS.isdisjoint((shape[1], shape[3])):
        return []
    ratios = {each.index: each.ratio for each in accuracy.errors}
    indices = sorted(heapq.nlargest(_MOST_RUN, range(len(samples)), lambda i: ratios.get(i, 0)))

    threshold = (
        _threshold(session.reference, graph.outputs[0]) if task.kind == "segmentation" else 0
    )

    def compared() -> Iterator[tuple[float, str, Array, _Side, _Side]]:
        for index, made in zip(indices, backend.outputs(candidate, samples, indices), strict=True):
            batch, right = samples.get(index)[graph.inputs[0]], session.reference.outputs.get(index)
            for image, values in enumerate(batch):
                pixels = _pixels(values, session.options)
                size = pixels.shape[0], pixels.shape[1]
                fp32, plan = (_Side(task, each, image, size, threshold) for each in (right, made))
                label = samples.labels[index] + f", image {image + 1}" * (len(batch) > 1)
                yield fp32.difference(plan), label, pixels, fp32, plan

    try:
        with np.errstate(all="ignore"):
            return [
                Pair(label, picture_uri(pixels), pixels.shape[1::-1], fp32.drawn(), plan.drawn())
                for _, label, pixels, fp32, plan in heapq.nlargest(
                    _MOST_SHOWN, compared(), lambda each: each[0]
                )
            ]
    except CandidateError:  # the verdict already reports that the plan does not run
        return []


def _threshold(reference: Reference, name: str) -> float:
    """Return the threshold at which the `iou` check cuts a one-channel mask, or would cut it."""
    checked = reference.checks.mask_threshold(name)
    return threshold_of([each[name] for each in reference.examples]) if checked is None else checked


def _pixels(values: Array, options: Options) -> Array:
    """Undo the preprocessing. Where that is unknown, the values are stretched to 0..255."""
    is_first = options.image_layout != "nhwc" and values.shape[0] in CHANNEL_COUNTS
    pixels = (np.moveaxis(values, 0, -1) if is_first else values).astype(np.float32)
    try:
        mean, deviation = normalisation(options, pixels.shape[-1], required=True)
        pixels = pixels * deviation + mean
    except InputError:
        pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    order = [2, 1, 0] if options.image_order == "bgr" else [0, 1, 2]
    return np.nan_to_num(pixels[..., order if pixels.shape[-1] >= len(order) else [0, 0, 0]])


@dataclass(frozen=True)
class _Side:
    """The outputs of FP32 or of the plan, for one `image` of a batch.

    `size` is the image's height and width. `threshold` is where a one-channel mask is cut.
    """

    task: PictureTask
    outputs: Outputs
    image: int
    size: tuple[int, int]
    threshold: float

    @property
    def _is_finite(self) -> bool:
        arrays = (v for v in self.outputs.values() if isinstance(v, np.ndarray))
        return all(np.isfinite(values).all() for values in arrays if values.dtype.kind == "f")

    def _name(self, label: int) -> str:
        names = self.task.names
        return (names[label] if 0 <= label < len(names) else "")[:_MOST_TEXT] or f"class {label}"

    def _values(self) -> Array:
        """Return a classifier's probabilities, or a segmentation's class for each pixel."""
        (batch,) = self.outputs.values()
        values: Array = batch[min(self.image, len(batch) - 1)].astype(np.float32)
        if self.task.kind == "classification":
            return values.ravel() if self.task.is_usual else np.asarray(softmax(values.ravel()))
        values = values if self.task.is_usual else np.moveaxis(values, -1, 0)
        if len(values) > 1:
            return np.asarray(values.argmax(axis=0))
        return np.where(values[0] > self.threshold, 0, -1)

    def _detections(self, detector: Detector) -> Detections:
        found = detector.decode(self.outputs, _LEAST_SCORE, 100 * _MOST_BOXES)
        found = replace(detector, picture=self.size).in_pixels(found)
        found = found.taking(np.flatnonzero(found.images == self.image))
        overlap = 1 if detector.is_final else _NMS_IOU
        return found.taking(found.after_nms(_LEAST_SCORE, overlap, _MOST_BOXES))

    def difference(self, other: "_Side") -> float:
        if not other._is_finite:
            return np.inf
        if detector := self.task.detector:
            ours, theirs = self._detections(detector), other._detections(detector)
            return _unmatched(ours, theirs) + _unmatched(theirs, ours)
        right, made = self._values(), other._values()
        if self.task.kind == "segmentation":
            return float(np.mean(right != made))
        return float(np.abs(right - made).max() + (right.argmax() != made.argmax()))

    def drawn(self) -> Findings:
        if not self._is_finite:
            return Findings("NaN or Inf")
        if detector := self.task.detector:
            found = self._detections(detector)
            boxes = tuple(self._box(detector, found, row) for row in range(len(found.boxes)))
            return Findings(count(len(boxes), "detection"), boxes)
        values = self._values()
        if self.task.kind == "segmentation":
            labels, areas = np.unique(values[values >= 0], return_counts=True)
            shares, mask = (
                dict(zip(labels.tolist(), areas / values.size, strict=True)),
                mask_uri(values),
            )
        else:
            shares, mask = dict(enumerate(values)), None
        best = heapq.nlargest(_MOST_CLASSES, shares, lambda label: shares[label])
        text = ", ".join(f"{self._name(label)} {shares[label]:.1%}" for label in best)
        return Findings(text or "nothing", mask=mask)

    def _box(self, detector: Detector, found: Detections, row: int) -> Box:
        label, corners, mask = int(found.labels[row]), found.boxes[row], None
        if detector.prototypes:
            logits = detector.mask(self.outputs, self.image, found.coefficients[row], corners)
            mask = mask_uri(np.where(logits > 0, label, -1))
        seen = found.points[row][found.confidences[row] > 0.5].round(1)
        return Box(
            tuple(corners.round(1).tolist()),
            round(float(np.degrees(found.angles[row])), 1),
            label,
            f"{self._name(label)} {found.scores[row]:.2f}",
            tuple((x, y) for x, y in seen.tolist()),
            mask,
        )


def _unmatched(ours: Detections, theirs: Detections) -> float:
    """Return the total score that our detections lose against their best matches in `theirs`."""
    lost = 0.0
    for row, score in enumerate(ours.scores):
        alike = theirs.taking(np.flatnonzero(ours.alike(row, theirs)))
        kept = ours.overlap(row, alike.boxes) * np.minimum(alike.scores, score)
        lost += float(score - kept.max(initial=0))
    return lost
