"""Synthetic detections, written out in each layout that detectors are exported with."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

SIDE, CLASSES, POINTS, PLANES, STRIDES = 256, 20, 5, 32, (8, 16, 32)
CELLS = np.array([(x, y, s) for s in STRIDES for y in range(SIDE // s) for x in range(SIDE // s)])


@dataclass(frozen=True)
class Scene:
    """A box for each cell of the grids, of which the `objects` have a high score."""

    centres: np.ndarray
    sizes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    angles: np.ndarray
    points: np.ndarray
    confidences: np.ndarray
    coefficients: np.ndarray
    prototypes: np.ndarray
    objects: np.ndarray

    @classmethod
    def drawn(cls, seed, scores=(0.3, 0.9)):
        rng, count, strides = np.random.default_rng(seed), len(CELLS), CELLS[:, 2:]
        objects = rng.choice(np.flatnonzero(CELLS[:, :2].min(axis=1) > 2), 5, replace=False)
        centres = (CELLS[:, :2] + rng.uniform(-0.2, 1.2, (count, 2))) * strides
        sizes = rng.uniform((1.5, 3.2), (2.2, 4.5), (count, 2)) * strides
        best = rng.uniform(1e-3, 0.02, count)
        best[objects] = rng.uniform(*scores, 5)
        points = centres[:, None] + rng.uniform(-0.5, 0.5, (count, POINTS, 2)) * sizes[:, None]
        return cls(
            centres,
            sizes,
            best,
            rng.integers(CLASSES - 8, CLASSES - 1, count),
            rng.uniform(0.3, 2.0, count),
            points,
            rng.uniform(0.6, 1, (count, POINTS)),
            rng.normal(size=(count, PLANES)),
            rng.normal(size=(PLANES, SIDE // 4, SIDE // 4)),
            objects,
        )

    def changed(self, part, change):
        return replace(self, **{part: change(getattr(self, part))})

    @property
    def xywh(self):
        return np.hstack([self.centres, self.sizes])

    @property
    def xyxy(self):
        return np.hstack([self.centres - self.sizes / 2, self.centres + self.sizes / 2])

    @property
    def given_an_object(self):
        return np.where(np.arange(CLASSES) == self.labels[:, None], 0.999, 0.002)

    @property
    def table(self):
        return (self.given_an_object * self.scores[:, None]).clip(1e-6)

    @property
    def keypoints(self):
        return np.dstack([self.points, self.confidences]).reshape(len(CELLS), -1)

    @property
    def distances(self):
        middles = np.tile(CELLS[:, :2] + 0.5, 2)
        return (self.xyxy / CELLS[:, 2:] - middles) * [-1, -1, 1, 1]

    def bins(self, count):
        """Return logits whose distribution has the distances as its mean."""
        near = 1 - np.abs(self.distances.clip(0, count - 1)[..., None] - np.arange(count))
        return 6 + np.log(near.clip(2e-4)).reshape(len(CELLS), -1)

    @property
    def offsets(self):
        strides = CELLS[:, 2:]
        sizes = np.log(self.sizes.clip(1e-3) / strides)
        return np.hstack([self.centres / strides - CELLS[:, :2], sizes])

    def finished(self, *columns, rows=5, padded=0):
        """Return rows as after NMS: the objects, then other boxes, then zeros."""
        kept = [*self.objects, *np.setdiff1d(np.arange(400), self.objects)[: rows - 5]]
        return np.pad(np.column_stack(columns)[kept], ((0, padded), (0, 0)))[None]


def joined(*columns):
    return np.column_stack(columns)[None]


def transposed(*columns):
    return np.column_stack(columns).T[None]


def by_stride(name, *columns, flat=False):
    rows, found = np.column_stack(columns), {}
    for stride in STRIDES:
        level = rows[CELLS[:, 2] == stride]
        planes = level.T.reshape(1, -1, SIDE // stride, SIDE // stride)
        found[f"{name}{stride}"] = level[None] if flat else planes
    return found


def with_anchors(s):
    """Write YOLOv5's outputs before the Sigmoid. Only each cell's second anchor has a box."""
    strides = CELLS[:, 2:]
    box = np.hstack([(s.offsets[:, :2] + 0.5) / 2, np.sqrt(s.sizes / strides / 2) / 2])
    rows = logit(np.column_stack([box, s.scores, s.given_an_object]).clip(1e-4, 1 - 1e-4))
    empty = np.tile([0.1, -0.1, 0.2, 0.3, -7, *[-3] * CLASSES], (len(CELLS), 1))
    return by_stride("p", empty, rows, empty)


@dataclass(frozen=True)
class Export:
    """One export format. `parts` are the scene's fields in it besides boxes, scores and classes."""

    write: object
    layout: str
    parts: tuple = ()
    task: str = ""

    def outputs(self, scene):
        found = self.write(scene)
        found = found if isinstance(found, dict) else {"y": found}
        if "prototypes" in self.parts:
            found["protos"] = scene.prototypes[None]
        return {name: np.asarray(values, np.float32) for name, values in found.items()}


_TASKS = {
    "detect": (lambda s: (), "", ()),
    "segment": (lambda s: (s.coefficients,), ",masks:32", ("coefficients", "prototypes")),
    "pose": (lambda s: (s.keypoints,), ",keypoints:5", ("points", "confidences")),
    "obb": (lambda s: (s.angles,), ",angle", ("angles",)),
}


def _of_ultralytics(task):
    tail, words, parts = _TASKS[task]
    box = "xywh" if task == "obb" else "xyxy"

    def finished(**rows):
        return lambda s: s.finished(getattr(s, box), s.scores, s.labels, *tail(s), **rows)

    final = f"{box},score,class{words}", parts, task
    return {
        task: Export(
            lambda s: transposed(s.xywh, s.table, *tail(s)), f"xywh,scores{words}", parts, task
        ),
        f"{task} with NMS": Export(finished(padded=295), *final),
        f"{task}, end to end": Export(finished(rows=300), *final),
    }


EXPORTS = {name: each for task in _TASKS for name, each in _of_ultralytics(task).items()} | {
    "pose with no confidences": Export(
        lambda s: transposed(s.xywh, s.table, s.points.reshape(len(CELLS), -1)),
        "xywh,scores,points:5",
        ("points",),
    ),
    "YOLOv8 in rows": Export(lambda s: joined(s.xywh, s.table), "xywh,scores"),
    "YOLOv8 in 0..1": Export(lambda s: transposed(s.xywh / SIDE, s.table), "xywh,scores"),
    "YOLOv5": Export(
        lambda s: joined(s.xywh, s.scores, s.given_an_object), "xywh,objectness,scores"
    ),
    "YOLOv5-seg": Export(
        lambda s: joined(s.xywh, s.scores, s.given_an_object, s.coefficients),
        "xywh,objectness,scores,masks:32",
        ("coefficients", "prototypes"),
    ),
    "YOLOv5, cut": Export(with_anchors, "anchors,objectness,scores"),
    "YOLOX": Export(
        lambda s: joined(s.offsets, s.scores, s.given_an_object), "offsets,objectness,scores"
    ),
    "YOLOX, cut": Export(
        lambda s: by_stride("p", s.offsets, logit(s.scores.clip(1e-6)), logit(s.given_an_object)),
        "offsets,objectness,scores",
    ),
    "YOLOX, cut into three": Export(
        lambda s: (
            by_stride("box", s.offsets)
            | by_stride("object", s.scores)
            | by_stride("class", s.given_an_object)
        ),
        "offsets,objectness,scores",
    ),
    "YOLOv8, cut": Export(
        lambda s: by_stride("p", s.bins(16), logit(s.table)), "distances:16,scores", (), "detect"
    ),
    "YOLOv8, cut before DFL": Export(
        lambda s: {"box": transposed(s.bins(16)), "class": transposed(logit(s.table))},
        "distances:16,scores",
        task="detect",
    ),
    "YOLO26, cut": Export(
        lambda s: by_stride("p", s.distances, logit(s.table)), "distances,scores", (), "detect"
    ),
    "YOLO26, cut in two": Export(
        lambda s: by_stride("box", s.distances) | by_stride("class", logit(s.table)),
        "distances,scores",
        task="detect",
    ),
    "PicoDet": Export(
        lambda s: by_stride("class", s.table, flat=True) | by_stride("box", s.bins(8), flat=True),
        "distances:8,scores",
    ),
    "RT-DETR with all scores": Export(
        lambda s: s.finished(s.xywh / SIDE, s.table, rows=300), "xywh,scores", (), "detect"
    ),
    "RT-DETR": Export(
        lambda s: s.finished(s.xywh / SIDE, s.scores, s.labels, rows=300),
        "xywh,score,class",
        task="detect",
    ),
    "RT-DETR in three outputs": Export(
        lambda s: {
            "labels": s.finished(s.labels, rows=300)[..., 0],
            "boxes": s.finished(s.xyxy, rows=300),
            "scores": s.finished(s.scores, rows=300)[..., 0],
        },
        "xyxy,score,class",
    ),
    "PaddleDetection": Export(
        lambda s: s.finished(s.labels, s.scores, s.xyxy)[0], "class,score,xyxy"
    ),
    "YOLOv7 with NMS": Export(
        lambda s: s.finished(0 * s.labels, s.xyxy, s.labels, s.scores)[0], "image,xyxy,class,score"
    ),
}
