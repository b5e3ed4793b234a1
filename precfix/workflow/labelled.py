"""Set up `--labels`: the calibration images, the scoring images and the measure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from precfix.backends.scoring import Run, Scoring
from precfix.checks.criteria import fullest
from precfix.checks.labels.dataset import Dataset, read_dataset
from precfix.checks.labels.scoring import scorer_for
from precfix.checks.reference import Reference
from precfix.checks.user import TaskMetric
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.options import Options
from precfix.samples.images import batch_size
from precfix.samples.on_demand import PictureSet
from precfix.samples.paths import files_below, matches
from precfix.samples.pictures import IMAGES, kind
from precfix.samples.saved_outputs import is_model
from precfix.storage.cache import Cache, digest
from precfix.storage.plan_options import IMAGE_OPTIONS

# Calibration uses this many images or batches, whichever is more, but at most this share of all.
_CALIBRATING_PICTURES, _CALIBRATING_BATCHES, _MOST_CALIBRATING = 32, 2, 1 / 4


@dataclass(frozen=True)
class Labelled:
    """A data set, with the indices of its calibration and scoring images, in random order."""

    dataset: Dataset
    calibrating: Sequence[int]
    scored: Sequence[int]

    def for_samples(self, options: Options) -> Options:
        """Return options that read the calibration images as the samples."""
        paths = tuple(self.dataset.pictures[index] for index in self.calibrating)
        return replace(options, inputs=paths, max_samples=None)

    def scoring(
        self, model: Model, options: Options, samples: Reference, fp32: Run, cache: Cache, name: str
    ) -> Scoring:
        """Set up the scoring, with the measure that fits the FP32 outputs on the `samples`.

        `name` identifies the FP32 model in the cache.
        """
        metric = TaskMetric(options.metric, options.metric_drop) if options.metric else None
        try:
            examples = fullest(samples, model.graph.outputs)
            scorer = scorer_for(self.dataset, model, examples, options.box_layout)
        except InputError:
            if not metric or options.max_drop:
                raise
            scorer = None  # the user's metric may read outputs that precfix cannot score
        reading = [getattr(options, each) for each in (*IMAGE_OPTIONS, "shapes", "opt_shapes")]
        key = digest(
            name, self.dataset.digest, self.scored, reading, options.box_layout, samples.checks.key
        )
        pictures = PictureSet(model, options, self.dataset.pictures, self.scored)
        budget = options.effective_max_drop
        return Scoring(self.dataset, pictures, scorer, metric, budget, fp32, cache, key)


def labelled_pictures(model: Model, options: Options) -> Labelled | None:
    """Read the labels, and draw the calibration images at random from the whole data set."""
    if not options.labels:
        if options.max_drop:
            raise InputError(
                "--max-drop limits the drop in score on labelled images. Give --labels too."
            )
        return None
    _check_options(options)
    dataset = read_dataset(options.labels, list(_given_pictures(options)) or None)
    order = np.random.default_rng(options.seed).permutation(len(dataset.pictures)).tolist()
    order = order[: options.max_samples]
    if len(order) < 2:
        raise InputError(
            "--labels needs some images to calibrate on and others to score, but there is only "
            "one. Give a few hundred."
        )
    wanted = max(_CALIBRATING_PICTURES, _CALIBRATING_BATCHES * batch_size(model, options))
    count = max(1, min(wanted, int(_MOST_CALIBRATING * len(order))))
    return Labelled(dataset, order[:count], order[count:])


def _check_options(options: Options) -> None:
    others = {
        "--load-inputs": options.load_inputs,
        "--data-loader-script": options.data_loader_script,
        "--state": options.state,
        "--observed": options.observed,
        "saved outputs as the --reference": options.reference and not is_model(options.reference),
    }
    if given := [name for name, value in others.items() if value]:
        raise InputError(
            f"--labels scores image files, so it cannot be used with {given[0]}. Remove one of "
            "them. To score other samples, give your own function with --metric."
        )


def _given_pictures(options: Options) -> Iterator[Path]:
    if options.inputs is None:
        return
    given = options.inputs if isinstance(options.inputs, tuple) else (options.inputs,)
    for path in given:
        found = matches(path) if isinstance(path, Path) else []
        files = (
            file for each in found for file in (files_below(each) if each.is_dir() else [each])
        )
        if not (pictures := [file for file in files if kind(file) in IMAGES]):
            name = path if isinstance(path, Path) else "--inputs"
            raise InputError(
                f"--labels scores image files, and {name} has none. Give a folder of images, "
                "or score other samples with your own function by giving --metric."
            )
        yield from pictures
