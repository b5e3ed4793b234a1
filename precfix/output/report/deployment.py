"""The summary's lines on where and how the plan runs: INT8, DLA, the platform and the engine."""

from collections.abc import Iterator, Sequence

from precfix.output.report.words import Line, binding_text, count, work_text
from precfix.results import Binding, DlaUse, EngineTypes, Int8Use, OffDla, Result
from precfix.storage.output_folder import ENGINE

_MOST_OFF_DLA, _MOST_BINDINGS = 4, 3


def int8_text(use: Int8Use) -> str:
    if use.dropped:
        return f"none, since {use.dropped}"
    layers = f"{use.layers} of {count(use.products, 'Conv or GEMM layer')}"
    return f"{layers}, with {work_text(use.share)} of the multiply-adds"


def dla_text(use: DlaUse) -> str:
    text = f"{work_text(use.share)} of the work, in {count(use.loadables, 'segment')}"
    text += " (from the engine)" if use.confirmed else " (predicted)"
    before = f"{work_text(use.share_before)} in {use.loadables_before}"
    return f"{text}; as the model was given, {before}" + " (predicted)" * use.confirmed


def off_dla_lines(groups: Sequence[OffDla]) -> Iterator[Line]:
    """Yield the main reasons why layers run on the GPU and not on DLA, with their remedies."""
    for each in groups[:_MOST_OFF_DLA]:
        layers = f"{each.nodes} {each.op}" if each.op else count(each.nodes, "layer")
        text = f"{layers}, {work_text(each.share)} of the work: {each.reason}"
        yield "On GPU", f"{text}. {each.remedy}" if each.remedy else text
    if rest := groups[_MOST_OFF_DLA:]:
        others, share = sum(each.nodes for each in rest), sum(each.share for each in rest)
        yield "On GPU", f"{count(others, 'other layer')}, {work_text(share)}: see report.html"


def platform_text(result: Result) -> str:
    """Name the TensorRT that the files are for, and the layers that were rewritten for it."""
    layers = ", ".join(f"{number} {op}" for op, number in result.legalized.items())
    return f"{result.platform}" + (f"; rewrote {layers} for its parser" if layers else "")


def engine_types_text(result: Result, types: EngineTypes) -> str:
    """Say which layers a weakly typed engine runs in FP32, as far as its inspector shows."""
    by_builder = len(set(types.fp32) - result.plan.pinned)
    text = f"{count(len(types.fp32), 'layer')} in FP32" if types.fp32 else "no layer seen in FP32"
    text += f", {by_builder} by the builder's own choice" if by_builder else ""
    if not types.unread:
        return text
    text += f"; the engine does not show the types of {count(len(types.unread), 'layer')}"
    if unseen := len(result.plan.pinned.intersection(types.unread)):
        text += f", so {count(unseen, 'precision constraint')} cannot be confirmed"
    return text


def bindings_text(bindings: Sequence[Binding]) -> str:
    shown, rest = bindings[:_MOST_BINDINGS], bindings[_MOST_BINDINGS:]
    return ", ".join(map(binding_text, shown)) + (f" and {len(rest)} more" if rest else "")


def engine_caveat(result: Result) -> str | None:
    """Warn of an engine that was not run, or that a Jetson cannot load."""
    state, is_for_jetson = result.verification.engine, result.environment.machine == "aarch64"
    if state == "absent" or (state == "measured" and is_for_jetson):
        return None
    done = f"measured on {result.environment.gpu}" if state == "measured" else "built but NOT RUN"
    return f"{ENGINE} was {done}" + ("" if is_for_jetson else ", and will not load on a Jetson")


def engine_text(result: Result) -> str:
    """Say whether an engine was written and run, and where it loads."""
    checked, environment = result.verification, result.environment
    if checked.engine == "absent":
        why = "" if environment.builds else f" ({environment.obstacle})"
        return f"none{why}. To get one, run build_engine.py or `precfix apply` on the board"
    gpus = "RTX GPUs" if environment.module == "tensorrt_rtx" else "this kind of GPU"
    tensorrt = f"{environment.module} {environment.version}"
    where = f"it loads only with {tensorrt} on {environment.machine} and {gpus}"
    if environment.machine != "aarch64":
        where += ". For a Jetson, give --jetpack, and run build_engine.py on the board"
    if checked.engine == "measured":
        return f"the one that was measured; {where}"
    return f"built but NOT RUN ({environment.obstacle or 'no check was asked for'}); {where}"
