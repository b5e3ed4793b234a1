"""Infer the settings of a task check from the model's graph and its FP32 outputs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from precfix.checks import tasks
from precfix.checks.axes import channel_axis, has_time_first
from precfix.checks.detectors.evidence import are_probabilities
from precfix.checks.detectors.recognition import find_detectors
from precfix.checks.detectors.tables import Outputs
from precfix.checks.measures import is_exact
from precfix.checks.parts import minor_parts
from precfix.checks.rules import Rule
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.options.checks import RequestedCheck

TASKS = ("top", "iou", "ctc", "boxes")
# In a CTC model's output, the blank is the top class in at least this share of the frames.
_BLANK_SHARE = 0.3


def fitted(model: Model, name: str, check: RequestedCheck, samples: Sequence[Outputs]) -> Rule:
    """Return the rule for a requested check, with all of its settings filled in.

    Raise `InputError` if the check cannot apply to the output, or if any model would pass it.
    """
    rule, values = Rule(check.kind, check.limit, check.k or 1), [s[name] for s in samples]
    numeric = isinstance(values[0], np.ndarray) and values[0].dtype.kind in "biuf"
    if check.kind in ("l2", "abs", "cosine", *TASKS) and _is_text(values[0]):
        raise InputError(
            f"--check {check} needs numbers, but '{name}' contains text. Add --check {name}=equal."
        )
    if check.kind in ("default", "l2", "abs", "cosine"):
        return replace(rule, parts=minor_parts(model, name, values))
    if check.kind not in ("top", "iou", "ctc") or (check.kind == "top" and not numeric):
        return rule
    if not numeric or (check.kind == "ctc" and (values[0].ndim < 2 or is_exact(values[0]))):
        wanted = "scores for each frame and class" if check.kind == "ctc" else "a tensor"
        raise InputError(
            f"--check {check} needs {wanted}, so it cannot apply to '{name}'. Name the output to "
            f"check, as in --check OUTPUT={check}."
        )
    shape = values[0].shape
    if check.kind == "top":
        return replace(rule, axis=_class_axis(model, name, check, values))
    if check.kind == "iou":
        threshold = tasks.threshold_of(values) if check.at is None else check.at
        return replace(rule, at=threshold, axis=_mask_axis(model, name, shape))
    if check.at is not None and check.at >= shape[-1]:
        raise InputError(
            f"--check {check} gives a blank index beyond the {shape[-1]} classes of '{name}'. "
            "Correct the index after the @, or leave it out."
        )
    blank = tasks.blank_of(values)[0] if check.at is None else check.at
    return replace(rule, at=blank, axis=1 if has_time_first(model, name, shape) else None)


def _mask_axis(model: Model, name: str, shape: tuple[int, ...]) -> int | None:
    """Return the axis that indexes the masks. In a 3-D output, it is the shorter outer axis."""
    if len(shape) == 3:
        return 0 if shape[0] <= shape[2] else 2
    return channel_axis(model, name, shape) if len(shape) > 3 else None


def _is_text(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "OUS"


def _class_axis(model: Model, name: str, check: RequestedCheck, values: Sequence[Array]) -> int:
    shape = values[0].shape
    if check.at is not None and not -len(shape) <= check.at < len(shape):
        raise InputError(
            f"--check {check} names an axis that does not exist in '{name}', whose shape is "
            f"{list(shape)}. Correct the axis after the @, or leave it out."
        )
    axis = channel_axis(model, name, shape) if check.at is None else int(check.at)
    if check.at is None and shape and shape[axis] == 1:
        axis = max((a for a, size in enumerate(shape) if size > 1), default=axis)
    if (length := max(each.shape[axis] if shape else 1 for each in values)) <= (check.k or 1):
        raise InputError(
            f"--check {check} would pass any model, as the rows of '{name}' have a length of "
            f"{length}. Choose a smaller k or another rule."
        )
    return axis


def fitting_tasks(
    model: Model, samples: Sequence[Outputs], names: Collection[str]
) -> list[RequestedCheck]:
    """Return the task checks that seem to suit the outputs with these `names`."""
    floats = [name for name in names if model.is_float(name) and samples[0][name].size]
    if len(detectors := find_detectors(model, samples, names)) == 1:
        return [
            RequestedCheck("boxes", "" if len(names) == 1 else name)
            for name in sorted(detectors[0].outputs)
        ]
    found = ((name, next(_tasks(model, name, [s[name] for s in samples]), None)) for name in floats)
    checks = [replace(c, output="" if len(names) == 1 else name) for name, c in found if c]
    # If several outputs look like CTC scores, they are a detector's heads, one per stride.
    return checks if sum(check.kind == "ctc" for check in checks) < 2 else []


def _tasks(model: Model, name: str, values: list[Array]) -> Iterator[RequestedCheck]:
    """Yield the task checks that may fit, the likeliest first."""
    if (rank := len(shape := values[0].shape)) < 2:
        return
    classes = shape[axis := channel_axis(model, name, shape)]
    scores = all(map(are_probabilities, values))
    exclusive = scores and bool(np.allclose(values[0].sum(axis), 1, atol=1e-3))
    if rank == 3 and shape[-1] > 2 and tasks.blank_of(values)[1] >= _BLANK_SHARE:
        yield RequestedCheck("ctc")
    if rank >= 3 and scores and not exclusive:
        yield RequestedCheck("iou")
    if classes > 1 and (exclusive or rank != 3 or "logit" in name.lower()):
        yield RequestedCheck("top", k=1)
