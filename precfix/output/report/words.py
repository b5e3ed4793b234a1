"""Format numbers as text, in the same way for the terminal and for the HTML report."""

import math

from precfix.results import Accuracy, Binding, ErrorCause

Line = tuple[str, str]  # a label, and its text


class Verbatim(str):
    """Text that must not be wrapped, such as a command or a row of a table."""


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 layer" or "3 layers"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def error_text(accuracy: Accuracy) -> str:
    """Format the worst relative L2 error, or say why there is none."""
    if accuracy.error is None and accuracy.samples:
        metric = accuracy.metric
        return f"a score of {metric.score:.4g}" if metric else "no value that was compared"
    if accuracy.error is not None and math.isfinite(accuracy.error):
        return f"error {accuracy.error:.1e}"
    return "NaN or Inf" if "NaN" in (accuracy.failure or "") else "no usable output"


def share_text(share: float | None) -> str:
    """Format a share as a percentage, with two significant digits below 10%."""
    if share is None:
        return ""
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def ratio_text(ratio: float) -> str:
    """Format an error/tolerance ratio as a percentage.

    A ratio above 1 is rounded up, so that an error beyond the limit never reads as 100%.
    """
    if not ratio < 100:
        return "over 10,000%"
    if 0 < ratio < 0.01:
        return "under 1%"
    return f"{math.ceil(round(100 * ratio, 9)) if ratio > 1 else round(100 * ratio):,}%"


def work_text(share: float) -> str:
    """Format a share of the work. Only all of the work reads as 100%, and only none as 0%."""
    if not 1e-9 < share < 1 - 1e-9:
        return f"{share:.0%}"
    return f"{share:.0%}" if 0.1 <= share <= 0.9 else f"{min(max(share, 0.001), 0.999):.1%}"


def rate_text(rate: float) -> str:
    """Format an estimated failure rate.

    The rate comes from a fitted distribution, which is not accurate far below the accepted 1%.
    """
    return "under 0.1%" if rate < 0.001 else share_text(rate)


def rounded_text(cause: ErrorCause) -> str:
    """Name the values whose rounding causes an error."""
    return "FP16 accumulator" if cause == "running sum" else cause


def binding_text(binding: Binding) -> str:
    """Format the name, type, shape and buffer size of an input or output."""
    size = "" if binding.bytes is None else f" {binding.bytes:,} B"
    return f"{binding.name} {binding.type}[{', '.join(map(str, binding.shape))}]{size}"
