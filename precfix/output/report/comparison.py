"""Format the outcome of `compare` as labelled lines of text."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from precfix.output.report.words import count
from precfix.results import Comparison, Standing

_MOST_NAMES = 6


def comparison_lines(comparison: Comparison) -> Iterator[tuple[str, str]]:
    sides = comparison.old, comparison.new

    def change(label: str, text: Callable[[Standing], str | None]) -> Iterator[tuple[str, str]]:
        if any(texts := [text(side) for side in sides]):
            yield label, " -> ".join(each or "none" for each in texts)

    yield from change("Folders", lambda side: str(side.folder))
    yield from change("Verdict", _verdict)
    yield from change("Score", lambda s: None if s.score is None else f"{s.measure} {s.score:.1f}")
    yield from change("L2 error", lambda side: None if side.error is None else f"{side.error:.1e}")
    yield from change("Time", _time)
    groups = defaultdict[tuple[str, str], list[str]](list)
    for layer in comparison.moved:
        if layer.name is None:
            yield "Layers", f"{layer.old} -> {layer.new} for all layers that the plans do not list"
        else:
            groups[layer.old, layer.new].append(layer.name)
    for (old, new), names in groups.items():
        listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        yield "Layers", f"{old} -> {new} for {count(len(names), 'layer')}: {listed}"
    if not comparison.moved:
        yield "Layers", "no layer has changed its precision or its device"
    worse = "; ".join(comparison.regressions)
    yield "Result", f"REGRESSION: {worse}" if worse else "no regression"


def _verdict(side: Standing) -> str:
    return side.verdict.upper() + " (emulated)" * (side.backend == "emulator")


def _time(side: Standing) -> str | None:
    if side.latency:
        return f"{side.latency.median_ms:.3f} ms" + f" on {side.gpu}" * bool(side.gpu)
    return f"{side.estimated_cost:.2f}x plain FP16 (estimated)" if side.estimated_cost else None
