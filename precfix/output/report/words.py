"""Put figures into words, alike in the terminal and on the page."""

import math

from precfix.results import Accuracy, LabelScore, ListedRung

Line = tuple[str, str]  # a label, and its text


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def error_text(accuracy: Accuracy) -> str:
    if accuracy.error is None and accuracy.samples:
        metric = accuracy.metric
        return f"a score of {metric.score:.4g}" if metric else "no value that was compared"
    if accuracy.error is not None and math.isfinite(accuracy.error):
        return f"error {accuracy.error:.1e}"
    return "NaN or Inf" if "NaN" in (accuracy.failure or "") else "no usable output"


def share_text(share: float | None) -> str:
    if share is None:
        return ""
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def work_text(share: float) -> str:
    """Format a share of the work. Only all of the work reads as 100%, and only none as 0%."""
    if not 1e-9 < share < 1 - 1e-9:
        return f"{share:.0%}"
    return f"{share:.0%}" if 0.1 <= share <= 0.9 else f"{min(max(share, 0.001), 0.999):.1%}"


def score_text(score: LabelScore) -> str:
    return f"{score.name} {score.score:.1f}, against {score.reference:.1f} in FP32"


def rate_text(rate: float) -> str:
    """The tails are fitted, so rates far below the accepted one are not told apart."""
    return "under 0.1%" if rate < 0.001 else share_text(rate)


def basis_text(rung: ListedRung) -> str:
    unrun = "on the CPU" if rung.score else "predicted"
    return {None: unrun, "emulator": "emulated"}.get(rung.backend, "engine")
