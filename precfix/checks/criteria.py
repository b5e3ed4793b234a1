"""Choose the accuracy checks for each output of a model, from the user's options."""

import copy
import heapq
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from precfix.checks.boxes import LEAST_IOU, THRESHOLD, BoxCheck
from precfix.checks.comparison import Comparison, Criteria
from precfix.checks.decisions import counted, random_outputs, shaped_by_chance
from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.recognition import find_detectors, the_detector
from precfix.checks.detectors.tables import Outputs
from precfix.checks.fitting import fitted
from precfix.checks.rules import FINITE, RANDOM, Rule
from precfix.checks.user import OutputFunction, Recording, TaskMetric
from precfix.checks.weights import weights_of
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.options import Options
from precfix.options.checks import RequestedCheck
from precfix.options.validation import nearest
from precfix.samples.store import DERIVED

# These rules do not compare rows by position, so the number of rows may differ.
_WHOLE = {"finite", "function", "boxes"}
_EXAMPLES = 8
_DEFAULT = RequestedCheck("default")


class Checks:
    """The accuracy checks of one model.

    The constructor validates the options, and `fit` must be called before any comparison. `judged`
    are the outputs that are not ignored. `only_spread` means that every output is random, so no
    value can be compared. `state` are the outputs that are fed back as inputs.
    """

    def __init__(self, model: Model, options: Options, state: Collection[str] = ()) -> None:
        self.tolerance, self._layout = options.effective_tolerance, options.box_layout
        self._model, outputs = model, model.graph.outputs
        _check_names(options.check, outputs)
        self._random = random_outputs(model)
        self._given = {
            name: found for name in outputs if (found := _rules_for(name, options.check))
        }
        # A rule for all outputs applies to the model's results, not to its recurrent state.
        for name in state if set(outputs) - set(state) else ():
            if name in self._given and not self._given[name][0].output:
                self._given[name] = (RequestedCheck("finite"),)
        kinds = {name: {check.kind for check in found} for name, found in self._given.items()}
        self.judged = {name for name in outputs if kinds.get(name) != {"ignore"}}
        if not (options.metric or options.labels) and not self.judged:
            raise InputError(
                "--check ignores every output, so any model would pass. "
                "Check at least one output, or give --metric."
            )
        self._whole = {name for name, found in kinds.items() if found - {"ignore"} <= _WHOLE}
        self._functions = {
            name: tuple(OutputFunction(c.function, self.tolerance) for c in found if c.function)
            for name, found in self._given.items()
        }
        self._metric = None
        if options.metric and not options.labels:  # with --labels, it scores those images
            self._metric = TaskMetric(options.metric, options.metric_drop)
        self._has_tolerance, self._is_scored = bool(options.tolerance), bool(options.labels)
        all_random = self._random.keys() >= set(outputs)
        self.only_spread = all_random and not self._given and not options.metric
        uses_code = options.metric or any(rule.function for rule in options.check)
        self._run = uuid.uuid4().hex if uses_code else None
        self._criteria, self.unexercised = Criteria(self.tolerance), list[str]()

    def fit(self, reference: Mapping[str, Outputs]) -> "Checks":
        """Complete the rules from the FP32 outputs of each sample, and reject unsuitable rules.

        Afterwards, `unexercised` lists the outputs in which a task check finds nothing to check.
        """
        model, examples = self._model, examples_of(reference)
        boxes = self._box_check(reference)
        usual = {
            n: (RANDOM if n in self._random else fitted(model, n, _DEFAULT, examples),)
            for n in model.graph.outputs
        }
        rules = usual | {
            name: tuple(fitted(model, name, c, examples) for c in found if c.kind != "ignore")
            for name, found in self._given.items()
        }
        by_chance = shaped_by_chance(model) & self._random.keys() if self._random else set()
        default = Criteria(self.tolerance, usual, any_length=frozenset(by_chance))
        self._criteria = replace(
            default,
            rules=rules,
            functions=self._functions,
            any_length=default.any_length | (self._whole & self._given.keys() & counted(model)),
            boxes=(boxes,) if boxes else tuple(self._default_box_checks(rules, examples)),
            metric=self._metric,
            fallback=default if self._metric and self._given else None,
        )
        self._try_users_code(reference)
        self.unexercised = list(_unexercised(rules, boxes, reference))
        return self

    def leaving(self, scored: Collection[str], detector: Detector | None) -> "Checks":
        """Return checks that leave the `scored` outputs to their score on labelled images.

        An output keeps its rules if the user gave it a rule or gave a tolerance. A detector's
        masks, key points and angles are still compared, because box mAP does not cover them.
        """
        left = set() if self._has_tolerance else set(scored) - self._given.keys()
        criteria, other = self._criteria, copy.copy(self)
        boxes = [each for each in criteria.boxes if each.detector.main not in left]
        if detector and detector.main in left:
            boxes.append(replace(BoxCheck.by_default(detector, self.tolerance), is_scored=True))
        rules = {**criteria.rules, **dict.fromkeys(left, (FINITE,))}
        other._criteria = replace(criteria, rules=rules, boxes=tuple(boxes))
        return other

    @property
    def only_finite(self) -> bool:
        """Whether the outputs are only checked for shape, NaN and Inf."""
        kinds = {rule.kind for rules in self._criteria.rules.values() for rule in rules}
        return kinds <= {"finite"} and not any(each.compares for each in self._criteria.boxes)

    @property
    def described(self) -> dict[str, str]:
        """The rules of each output that does not get the default check."""
        return {name: ", ".join(map(str, found)) for name, found in self._given.items()}

    @property
    def key(self) -> object:
        """A cache key, whose repr differs between any two checks that could disagree.

        A user's function may read any file or module, so its verdicts are valid for one run only.
        """
        return self.tolerance, self._run or self._criteria.rules, self._criteria.boxes

    def comparison(self, places: Mapping[str, tuple[int, int | None]] | None = None) -> Comparison:
        return Comparison(self._criteria, places)

    def weights(self, outputs: Outputs) -> dict[str, Array]:
        """Return the error weight of each value, for the outputs whose weights are not uniform."""
        return weights_of(self._criteria, outputs)

    def mask_threshold(self, name: str) -> float | None:
        """Return the threshold of an output's `iou` check, or None if it has no such check."""
        return next((rule.at for rule in self._criteria.rules[name] if rule.kind == "iou"), None)

    def warnings(self) -> Iterator[str]:
        """Yield a warning for each output that is checked less than the user may expect."""
        for name, node in sorted(self._random.items()):
            if name not in self._given:
                yield (
                    f"Output '{name}' depends on the random layer '{node.name}' ({node.op}), so "
                    "its values were not compared. It was only checked for its shape, NaN, Inf "
                    "and its run-to-run spread. To check it in full, export the model with the "
                    "noise as an input."
                )
        for name in self.unexercised:
            yield (
                f"No sample has anything in '{name}' for {self.described[name]} to check. Add "
                "samples on which the model finds something, or lower the threshold with "
                "--check RULE@THRESHOLD."
            )
        rules = {rule for found in self._criteria.rules.values() for rule in found}
        if rules == {FINITE} and not (self._metric or self._is_scored):
            yield (
                "The outputs were only checked for their shapes, NaN and Inf, so wrong values "
                "would go unnoticed. Choose another --check to compare the values."
            )

    def _box_check(self, reference: Mapping[str, Outputs]) -> BoxCheck | None:
        """Create the check for `--check boxes`, if it was requested.

        An output that is not part of the detections keeps the default check. Naming such an output
        explicitly is an error.
        """
        asked = {n: c for n, found in self._given.items() for c in found if c.kind == "boxes"}
        if not asked:
            return None
        examples = fullest(reference, asked)
        detector = the_detector(self._model, examples, asked, self._layout, "--check boxes")
        for name in (name for name in asked if name not in detector.outputs):
            if asked[name].output == name:
                raise InputError(
                    f"--check boxes finds no decoded boxes, scores or masks in '{name}', which is "
                    f"not part of the detections in '{detector.main}'. Give it a different rule."
                )
            self._given[name] = tuple(c for c in self._given[name] if c.kind != "boxes")
            if not self._given[name]:
                del self._given[name]
        check = asked[detector.main]
        return BoxCheck(detector, check.at or THRESHOLD, check.limit or LEAST_IOU, self.tolerance)

    def _default_box_checks(
        self, rules: Mapping[str, tuple[Rule, ...]], examples: Sequence[Outputs]
    ) -> Iterator[BoxCheck]:
        """Yield the detection checks that the default check adds, one per possible layout.

        An undecoded head with separate outputs needs none: each output already has its own scale,
        and its boxes are relative to their grid cells.
        """
        limits = {
            name: rule.limit or self.tolerance
            for name, found in rules.items()
            for rule in found
            if rule.kind in ("default", "l2")
        }
        for each in find_detectors(self._model, examples, limits, self._layout) if limits else ():
            is_apart = each.is_on_grid and len(each.table.levels[0]) > 1
            if not is_apart and each.outputs <= limits.keys():
                yield BoxCheck.by_default(each, max(limits[name] for name in each.outputs))

    def _try_users_code(self, reference: Mapping[str, Outputs]) -> None:
        """Run the user's functions and metric on the reference, to reject unusable ones early."""
        recording = Recording()
        for label in reference if self._run else ():
            outputs = reference[label]
            for name, functions in self._functions.items():
                for function in functions:
                    function.check_reference(name, label, outputs[name])
            if self._metric and not label.startswith(DERIVED):
                recording.add(label, outputs)
        if self._metric:
            self._metric.check_direction(recording)


def examples_of(reference: Mapping[str, Outputs]) -> list[Outputs]:
    """Return the outputs of a few evenly spaced samples, enough to infer their layout."""
    return [reference[label] for label in list(reference)[:: -(-len(reference) // _EXAMPLES)]]


def fullest(reference: Mapping[str, Outputs], names: Collection[str]) -> list[Outputs]:
    """Return the samples with the most nonzero values in these outputs.

    An output of NMS may be empty on other samples, which then do not show its layout.
    """

    def count(outputs: Outputs) -> int:
        arrays = (outputs[name] for name in names if isinstance(outputs[name], np.ndarray))
        return sum(int(np.count_nonzero(each)) for each in arrays)

    return heapq.nlargest(_EXAMPLES, reference.values(), key=count)


def _unexercised(
    rules: Mapping[str, tuple[Rule, ...]], boxes: BoxCheck | None, reference: Mapping[str, Outputs]
) -> Iterator[str]:
    """Yield the outputs in which no sample has a detection, a mask or a text to check."""
    if boxes and not any(map(boxes.finds_any, reference.values())):
        yield boxes.detector.main
    for name, rule in ((name, rule) for name, found in rules.items() for rule in found):
        if rule.kind in ("iou", "ctc") and not any(
            rule.finds_any(outputs[name]) for outputs in reference.values()
        ):
            yield name


def _rules_for(name: str, checks: Sequence[RequestedCheck]) -> tuple[RequestedCheck, ...]:
    """Return the rules for one output.

    An exact name takes precedence over a glob, and a glob over a rule for all outputs.
    """
    named = tuple(check for check in checks if check.output == name)
    globbed = tuple(check for check in checks if fnmatchcase(name, check.output))
    return named or globbed or tuple(check for check in checks if not check.output)


def _check_names(checks: Sequence[RequestedCheck], outputs: Sequence[str]) -> None:
    for pattern in (check.output for check in checks if check.output):
        if not any(name == pattern or fnmatchcase(name, pattern) for name in outputs):
            raise InputError(
                f"--check names '{pattern}', which is not an output of the model. "
                f"{nearest(pattern, outputs)}"
            )
