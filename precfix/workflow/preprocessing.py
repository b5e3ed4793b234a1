"""Stop a run whose FP32 model scores near chance, and suggest the right preprocessing flags."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from precfix.backends.scoring import FIRST_LOOK, Scoring
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.options import Options
from precfix.progress import Progress
from precfix.samples.on_demand import PictureSet
from precfix.storage.plan_options import as_flags

# A score must exceed chance by this many points, and by this many standard deviations of guessing.
_LEAST_POINTS, _DEVIATIONS = 2.0, 2.5
# On a few images, a weak model may score no better than guessing, so up to this many are tried.
_MOST_PICTURES, _PICTURES_FOR_A_HINT = 256, 32
_USUAL_SCALES: tuple[Mapping[str, Any], ...] = (
    {"image_mean": None, "image_std": (255,)},
    {"image_mean": None, "image_std": (1,)},
    {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
    {"image_mean": (127.5,), "image_std": (127.5,)},
)


def check_score(scoring: Scoring, model: Model, options: Options, progress: Progress) -> None:
    """Refuse an FP32 score that is so low that any plan would stay within the budget."""
    if not (scorer := scoring.scorer):
        return
    for wanted in (FIRST_LOOK, _MOST_PICTURES):
        score, pictures = scoring.fp32_score(wanted, progress)
        if _is_above_chance(score, scorer.chance, pictures):
            break
    else:
        progress("Trying other preprocessing")
        best, flags = max(_other_scores(scoring, model, options), default=(0.0, ""))
        advice = (
            f"With {flags} it scores {best:.1f}, so give these flags."
            if _is_above_chance(best, max(score, scorer.chance), _PICTURES_FOR_A_HINT)
            else "Check --image-std, --image-mean, --image-order and --image-fit against how the "
            "model was trained, and that the labels number the classes as it does."
        )
        raise InputError(
            f"The FP32 model's {scorer.name} is only {score:.1f} on {pictures} images, which is "
            f"near chance, so any plan would stay within the budget. {advice}"
        )
    if score - scoring.budget <= scorer.chance:
        raise InputError(
            f"--max-drop {scoring.budget:g} would pass any plan, since the FP32 model's "
            f"{scorer.name} is {score:.1f}. Give a smaller --max-drop."
        )


def _is_above_chance(score: float, chance: float, pictures: int) -> bool:
    """Whether a score is clearly above chance. Halfway from chance to 100 is always enough."""
    deviation = math.sqrt(chance * (100 - chance) / pictures)
    return score - chance > min(max(_LEAST_POINTS, _DEVIATIONS * deviation), (100 - chance) / 2)


def _other_scores(scoring: Scoring, model: Model, options: Options) -> Iterator[tuple[float, str]]:
    """Yield the FP32 model's score with each common preprocessing, and the flags that select it."""
    assert scoring.scorer
    chosen = [index for batch in scoring.pictures.batches for index in batch][:_PICTURES_FOR_A_HINT]
    for scale, order in product(_USUAL_SCALES, ("rgb", "bgr")):
        other = replace(options, **scale, image_order=order)
        pictures, records = PictureSet(model, other, scoring.dataset.pictures, chosen), []
        try:
            for index, outputs in enumerate(scoring.reference(pictures, range(len(pictures)))):
                batch, placements = pictures.batches[index], pictures.placements[index]
                records += scoring.scorer.records(batch, outputs, placements)
        except InputError:  # the input has a different number of channels, or takes integers
            continue
        given = {name: value for name, value in scale.items() if value} | {"image_order": order}
        unwanted = " and no --image-mean" if options.image_mean and not other.image_mean else ""
        yield scoring.scorer.score(records), " ".join(as_flags(given)) + unwanted
