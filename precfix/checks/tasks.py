"""Task checks for classes, masks and text.

Whether a prediction is unchanged says little about the next input. So the error/tolerance ratio of
a prediction is the fraction of its margin that the error has used up: at 0.5, twice the error would
change the prediction. A near-tie, whose margin is within the tolerance, may change, as long as few
predictions change in total.
"""

import math

import numpy as np

from precfix.checks.detectors.evidence import are_probabilities
from precfix.checks.measures import Tied, as_rows, differing, is_exact
from precfix.checks.ratios import MOST_TIES, WIDEST_TIE, ErrorRatio, Tally, ratio_of
from precfix.model.graph.weights import Array

_JUST_BEYOND = 1 + 1e-3
# At any tolerance, a pixel is a near-tie only within this fraction of the mask's standard deviation
# from the threshold.
_WIDEST_PIXEL_TIE = 0.01
# A map whose minimum is below 0 by less than this fraction of its peak does not contain logits.
_UNDERSHOOT = 0.01


def top_k_ratio(want: Array, got: Array, k: int, least: float, tolerance: float) -> ErrorRatio:
    """Return the error/tolerance ratio of the top-k check.

    Each row's k largest classes must be among the reference's, or nearly tied with the last of
    them.
    """
    want, got = as_rows(want), as_rows(got)
    used = _rank_margins(want, got, k, tolerance)
    why = f"has a different top-{k} prediction in {np.mean(used > 1):.1%} of its rows"
    k = min(k, want.shape[1])
    picked = np.take_along_axis(want, np.argpartition(got, -k, axis=1)[:, -k:], axis=1)
    changed = picked.min(axis=1) < np.partition(want, -k, axis=1)[:, -k]
    tally = _tally(f"has a different top-{k} prediction in {{}} rows", changed, least)
    result = ratio_of(_all_but(used, (1 - least) * len(used)), 1, why, f"top-{k} agreement")
    return result._replace(tallies=(tally,))


def _tally(what: str, changed: Array, least: float) -> Tally:
    return Tally(what, int(np.count_nonzero(changed)), len(changed), 1 - least + MOST_TIES * least)


def _rank_margins(want: Array, got: Array, k: int, tolerance: float) -> Array:
    """Return, for each row, the largest fraction of a gap to the kth value that has closed."""
    dtype = np.result_type(want, np.float32)
    want, got = np.asarray(want, dtype), np.asarray(got, dtype)
    k = max(1, min(k, want.shape[1] - 1))  # all of a short row would always agree
    middle = (want.shape[1] - 1) // 2
    ranked = np.partition(want, [middle, -k], axis=1)
    last, best = ranked[:, -k], ranked[:, -k:].max(axis=1)
    # Most of a row may be masked values, which must not widen the near-tie margin.
    spread = np.minimum(best - ranked[:, middle], np.abs(best) + np.abs(last))
    slack = np.nan_to_num(min(tolerance, WIDEST_TIE) * spread, posinf=0)
    outside = want < (last - slack)[:, None]
    kth = np.partition(np.where(outside, -np.inf, got), -k, axis=1)[:, -k, None]
    used = np.nan_to_num(1 - (kth - got) / (last[:, None] - want))
    # A value that ties with the kth could be picked.
    used = np.where(got >= kth, np.maximum(used, _JUST_BEYOND), np.minimum(used, 1))
    found: Array = used.max(axis=1, where=outside, initial=0)
    return found


def _all_but(ratios: Array, spared: float) -> float:
    """Return the largest ratio after ignoring the `spared` largest ones."""
    place = len(ratios) - 1 - int(spared + 1e-9)
    return float(np.partition(ratios, place)[place]) if place >= 0 else 0.0


def iou_ratio(
    want: Array, got: Array, threshold: float, least: float, tolerance: float
) -> ErrorRatio:
    """Return the error/tolerance ratio of the IoU check on masks along the first axis.

    A mask consists of the values above `threshold`.
    """
    results = []
    for index, (ours, theirs) in enumerate(zip(want, got, strict=True)):
        inside, found = ours > threshold, theirs > threshold
        overlap = int((inside & found).sum()) / max(1, int((inside | found).sum()))
        where = f" in channel {index}" if len(want) > 1 else ""
        ratio = mask_ratio(ours, theirs, threshold, least, tolerance)
        results.append(ratio_of(ratio, 1, f"has an IoU of {overlap:.3f}{where}", "mask IoU"))
    return max(results, key=lambda result: result.ratio)


def mask_ratio(want: Array, got: Array, threshold: float, least: float, tolerance: float) -> float:
    """Return the fraction of the margin to an IoU of `least` that the error has used up.

    Every pixel counts, including near-ties. The exception is a mask that is too small to lose any
    pixel, which may lose one near-tie.
    """
    want, got = want.reshape(-1), got.reshape(-1)
    gap, inside = want - threshold, want > threshold
    used = np.nan_to_num((want - got) / np.where(gap == 0, np.nan, gap))
    used = np.where(inside != (got > threshold), np.maximum(used, _JUST_BEYOND), used.clip(0, 1))
    spared = (1 - least) * np.count_nonzero(inside)
    if spared < 1:
        slack = min(tolerance, _WIDEST_PIXEL_TIE) * float(want.std(dtype=np.float64))
        if (ties := np.flatnonzero(np.abs(gap) <= slack)).size:
            used[ties[used[ties].argmax()]] = 0
    return _all_but(used, spared)


def label_iou_ratio(want: Array, got: Array, tied: Tied | None, least: float) -> ErrorRatio:
    """Return the ratio of the label with the worst IoU in an integer mask. 0 is the background."""
    wrong, want, got = differing(want, got, tied), want.reshape(-1), got.reshape(-1)
    worst = ErrorRatio(0.0, rule="mask IoU")
    for label in np.setdiff1d(np.concatenate([want[wrong], got[wrong]]), [0]):
        either = (want == label) | (got == label)
        lost = np.count_nonzero(either & wrong) / np.count_nonzero(either)
        why = f"has an IoU of {1 - lost:.3f} for label {label}"
        result = ratio_of(lost, 1 - least + 1e-12, why, "mask IoU")
        worst = max(worst, result, key=lambda each: each.ratio)
    return worst


def ctc_ratio(want: Array, got: Array, blank: int, least: float, tolerance: float) -> ErrorRatio:
    """Return the error/tolerance ratio of the CTC check on scores of shape [..., time, class].

    Greedy decoding must give the same text on the share `least` of the lines. A frame may change if
    the text does not, as when a character ends one frame later.
    """
    want, got = (side.reshape(-1, *side.shape[-2:]) for side in (want, got))
    blank %= want.shape[-1]
    lines = zip(want, got, strict=True)
    used = np.array([_text_margin(*line, blank, tolerance) for line in lines])
    why = f"decodes to different text in {np.count_nonzero(used > 1)} of its {len(used)} lines"
    paths = zip(want.argmax(axis=2), got.argmax(axis=2), strict=True)
    changed = np.array([_decoded(ours, blank) != _decoded(theirs, blank) for ours, theirs in paths])
    tally = _tally("decodes to different text in {} lines", changed, least)
    return ratio_of(_all_but(used, (1 - least) * len(used)), 1, why, "CTC text agreement")._replace(
        tallies=(tally,)
    )


def _text_margin(want: Array, got: Array, blank: int, tolerance: float) -> float:
    """Return the fraction of one line's margin that the error has used up.

    Frames are changed in the order in which a growing error would change them, until the text
    changes.
    """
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
    """Infer the CTC blank, and return it with the share of frames in which it is the top class.

    The blank is the first or the last class, whichever is the top class more often.
    """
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
    """Infer a mask threshold: 0.5 for probabilities, 0 for logits and labels, or else mid-range."""
    finite = [values[np.isfinite(values)] for values in outputs]
    if is_exact(outputs[0]) or not any(map(np.size, finite)):
        return 0.0
    if all(map(are_probabilities, finite)):
        return 0.5
    low = min(float(values.min(initial=math.inf)) for values in finite)
    high = max(float(values.max(initial=-math.inf)) for values in finite)
    if math.log(0.5) < high <= 0:
        return math.log(0.5)  # the logarithms of probabilities
    return 0.0 if low < -_UNDERSHOOT * high else (low + high) / 2
