"""Estimate a plan's error from samples that were not used to fit its INT8 ranges or weights."""

import math
from dataclasses import replace

from precfix.backends.base import Candidate
from precfix.backends.comparator import Comparator
from precfix.checks.risk import with_risk
from precfix.results import Accuracy, SampleError

_SAMPLES_FOR_QUICK_CHECK = 4


def cross_fitted(
    comparator: Comparator,
    emulator: Comparator,
    candidate: Candidate,
    twin: Candidate | None,
    to_the_end: bool,
) -> Accuracy:
    """Check that a plan passes all samples, and estimate its failure rate on unseen inputs.

    `twin` is the same plan, fitted to the held-out samples instead. Its emulated errors show how
    the plan would do on its own fitting samples if it had not been fitted to them.
    """
    reference = comparator.reference
    seen = reference.indices_of(candidate.plan.fitted_to)
    # The labelled score decides. The samples only catch NaN early, and give the reported error.
    if reference.split.scored:
        indices = None if to_the_end else reference.split.distinct[:_SAMPLES_FOR_QUICK_CHECK]
        return comparator.check(candidate, indices, to_the_end=to_the_end)
    if not seen:
        return comparator.check(candidate, to_the_end=to_the_end)
    unseen = [index for index in reference.split.counted if index not in seen]
    held_out = comparator.check(candidate, unseen, to_the_end=to_the_end)
    if not held_out.passed and not to_the_end:
        return held_out
    accuracy = comparator.check(candidate, to_the_end=to_the_end)
    if not accuracy.passed:
        return accuracy
    errors = [each for each in held_out.errors if each.index not in seen]
    shared = held_out.shared_ratio
    if twin:
        fresh = emulator.check(twin, sorted(seen), to_the_end=True)
        emulated = emulator.check(candidate, to_the_end=to_the_end)
        own, predicted = ({e.index: e for e in found.errors} for found in (accuracy, emulated))
        for each in (each for each in fresh.errors if each.index in seen):
            errors.append(_as_if_unseen(own[each.index], predicted.get(each.index, each), each))
        shared = max(shared, fresh.shared_ratio) if fresh.samples else math.inf
    return with_risk(accuracy, errors, shared)


def _as_if_unseen(measured: SampleError, emulated: SampleError, twin: SampleError) -> SampleError:
    """Correct a measured error for the optimism of having fitted the plan to this sample.

    The correction is the difference between the squared emulated errors of the twin and the plan.
    If the measurement itself was emulated, the result is therefore the twin's error.
    """
    if not math.isfinite(twin.ratio + emulated.ratio):
        return replace(measured, ratio=max(measured.ratio, twin.ratio))
    square = measured.ratio**2 + twin.ratio**2 - emulated.ratio**2
    return replace(twin, ratio=math.sqrt(max(square, min(measured.ratio, twin.ratio) ** 2)))
