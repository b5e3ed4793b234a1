"""Task checks for classes, masks and text.

A decision is right or wrong, which says nothing of the next input. So each is graded by how much
of its margin the error has used up: at 0.5, twice the error would change it. A near-tie, whose
margin is within the tolerance, may go either way.
"""

import math

import numpy as np

from precfix.checks.grades import Grade, graded
from precfix.checks.measures import Tied, as_rows, differing, is_exact
from precfix.graph.weights import Array

_JUST_BEYOND = 1 + 1e-3


def other_top(want: Array, got: Array, k: int, least: float, tolerance: float) -> Grade:
    """Grade the top classes.

    Each row's k largest must be among the reference's, or nearly tied with the last of them.
    """
    used = _rank_margins(as_rows(want), as_rows(got), k, tolerance)
    why = f"has another top {k} in {np.mean(used > 1):.1%} of its rows"
    return graded(_all_but(used, (1 - least) * len(used)), 1, why, f"top{k}")


def _rank_margins(want: Array, got: Array, k: int, tolerance: float) -> Array:
    """Find how much of its gap to the kth value any other value of a row has made up."""
    dtype = np.result_type(want, np.float32)
    want, got = np.asarray(want, dtype), np.asarray(got, dtype)
    k = max(1, min(k, want.shape[1] - 1))  # all of a short row would always agree
    middle = (want.shape[1] - 1) // 2
    ranked = np.partition(want, [middle, -k], axis=1)
    last, best = ranked[:, -k], ranked[:, -k:].max(axis=1)
    # Masked values may be most of a row, and do not widen a tie.
    spread = np.minimum(best - ranked[:, middle], np.abs(best) + np.abs(last))
    outside = want < (last - np.nan_to_num(tolerance * spread, posinf=0))[:, None]
    kth = np.partition(np.where(outside, -np.inf, got), -k, axis=1)[:, -k, None]
    used = np.nan_to_num(1 - (kth - got) / (last[:, None] - want))
    # A value that ties with the kth could be picked.
    used = np.where(got >= kth, np.maximum(used, _JUST_BEYOND), np.minimum(used, 1))
    found: Array = used.max(axis=1, where=outside, initial=0)
    return found


def _all_but(ratios: Array, spared: float) -> float:
    """The largest ratio, once so many are set aside."""
    place = len(ratios) - 1 - int(spared + 1e-9)
    return float(np.partition(ratios, place)[place]) if place >= 0 else 0.0


def other_mask(want: Array, got: Array, threshold: float, least: float, tolerance: float) -> Grade:
    """The IoU of the values above `threshold`, for each mask along the first axis."""
    grades, slack = [], tolerance * float(want.std(dtype=np.float64))
    for index, (ours, theirs) in enumerate(zip(want, got, strict=True)):
        gap, inside, found = ours - threshold, ours > threshold, theirs > threshold
        firm = np.abs(gap) > slack
        used = (ours - theirs)[firm] / gap[firm]
        used = np.where((inside != found)[firm], np.maximum(used, _JUST_BEYOND), used.clip(0, 1))
        ratio = _all_but(used, (1 - least) * np.count_nonzero(inside))
        overlap = int((inside & found).sum()) / max(1, int((inside | found).sum()))
        where = f" in channel {index}" if len(want) > 1 else ""
        grades.append(graded(ratio, 1, f"has an IoU of {overlap:.3f}{where}", "iou"))
    return max(grades, key=lambda grade: grade.ratio)


def other_labels(want: Array, got: Array, tied: Tied | None, least: float) -> Grade:
    """The IoU of each label of an integer mask. 0 is the background."""
    wrong, want, got = differing(want, got, tied), want.reshape(-1), got.reshape(-1)
    worst = Grade(0.0, rule="iou")
    for label in np.setdiff1d(np.concatenate([want[wrong], got[wrong]]), [0]):
        either = (want == label) | (got == label)
        lost = np.count_nonzero(either & wrong) / np.count_nonzero(either)
        grade = graded(lost, 1 - least + 1e-12, f"has an IoU of {1 - lost:.3f} for {label}", "iou")
        worst = max(worst, grade, key=lambda each: each.ratio)
    return worst


def other_text(want: Array, got: Array, blank: int, least: float, tolerance: float) -> Grade:
    """Greedy CTC decoding of [..., time, class] must give the same text on `least` of the lines.

    A frame may change where the text does not, as when a character ends one frame later.
    """
    want, got = (side.reshape(-1, *side.shape[-2:]) for side in (want, got))
    blank %= want.shape[-1]
    lines = zip(want, got, strict=True)
    used = np.array([_text_margin(*line, blank, tolerance) for line in lines])
    why = f"has another text in {np.count_nonzero(used > 1)} of its {len(used)} lines"
    return graded(_all_but(used, (1 - least) * len(used)), 1, why, "ctc")


def _text_margin(want: Array, got: Array, blank: int, tolerance: float) -> float:
    """Change the frames in the order in which a growing error would, until the text changes."""
    path, used = want.argmax(axis=1), _rank_margins(want, got, 1, tolerance)
    text, others = _decoded(path, blank), np.array(got, np.float64)
    others[np.arange(len(path)), path] = -math.inf
    rivals, changed = others.argmax(axis=1), used > 1
    path[changed] = rivals[changed]
    if _decoded(path, blank) != text:
        return float(used.max())
    for frame in np.argsort(-used)[np.count_nonzero(changed) :]:
        path[frame] = rivals[frame]
        if _decoded(path, blank) != text:
            return float(used[frame])
    return 0.0


def _decoded(path: Array, blank: int) -> list[int]:
    return list(path[(np.diff(path, prepend=blank) != 0) & (path != blank)])


def blank_of(outputs: list[Array]) -> tuple[int, float]:
    """The first or the last class, whichever wins more frames, and its share of them."""
    tops = [values.argmax(axis=-1).reshape(-1) for values in outputs]
    shares = {
        end: np.concatenate(
            [top == end % values.shape[-1] for top, values in zip(tops, outputs, strict=True)]
        ).mean()
        for end in (0, -1)
    }
    blank = max(shares, key=shares.__getitem__)
    return blank, float(shares[blank])


def threshold_of(outputs: list[Array]) -> float:
    """0.5 for probabilities, and 0 for logits and labels."""
    return 0.5 if not is_exact(outputs[0]) and all(map(are_probabilities, outputs)) else 0.0


def are_probabilities(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1 + 1e-5)).all())
