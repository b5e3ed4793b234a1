"""What counts as correct for one model under the user's options."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from precfix.analysis.decisions import counted, random_outputs, shaped_by_chance
from precfix.analysis.metrics import DEFAULT, RANDOM, Comparison, Criteria
from precfix.analysis.user_checks import OutputFunction, TaskMetric
from precfix.errors import InputError
from precfix.graph.model import Model, Node
from precfix.graph.weights import type_name
from precfix.options import Options, nearest
from precfix.options.checks import Check

# These rules do not compare rows by place.
_WHOLE = {"finite", "function"}


class Checks:
    """`described` gives the rules of each output that does not get the default check.

    `judged` are the outputs that are not ignored.
    `only_spread` says that every output is random, so that no value can be compared.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.tolerance = options.tolerance
        outputs, random = model.graph.outputs, random_outputs(model)
        _check_names(options.check, outputs)
        usual = {name: (RANDOM if name in random else DEFAULT,) for name in outputs}
        given = {name: found for name in outputs if (found := _rules_for(name, options.check))}
        for name, found in given.items():
            _check_fit(model, name, found)
        kept = {
            name: tuple(r for r in found if r.kind != "ignore") for name, found in given.items()
        }
        rules = {**usual, **kept}
        if not options.metric and not any(rules.values()):
            raise InputError(
                "--check ignores every output, so any model would pass. "
                "Check one, or give --metric."
            )
        by_chance = shaped_by_chance(model) & random.keys() if random else set()
        whole = {name for name, found in kept.items() if {r.kind for r in found} <= _WHOLE}
        default = Criteria(self.tolerance, usual, any_length=frozenset(by_chance))
        self._criteria = replace(
            default,
            rules=rules,
            functions={
                name: tuple(OutputFunction(r.function, self.tolerance) for r in found if r.function)
                for name, found in kept.items()
            },
            any_length=default.any_length | (whole & counted(model)),
            metric=TaskMetric(options.metric, options.metric_drop) if options.metric else None,
            fallback=default if options.metric and given else None,
        )
        self.judged = {name for name, found in rules.items() if found}
        self.described = {name: ", ".join(map(str, found)) for name, found in given.items()}
        self.only_spread = random.keys() >= set(outputs) and not given and not options.metric
        self.warnings = tuple(self._warnings(random, given))
        uses_code = options.metric or any(rule.function for rule in options.check)
        self._run = uuid.uuid4().hex if uses_code else None

    @property
    def key(self) -> object:
        """Differs, in its repr, between any two checks that could give different verdicts.

        A user's function may read any file or module, so its verdicts hold for one run only.
        """
        return self.tolerance, self._run or self._criteria.rules

    def comparison(self, uncounted: Collection[str] = ()) -> Comparison:
        return Comparison(self._criteria, uncounted)

    def _warnings(self, random: dict[str, Node], given: Collection[str]) -> Iterator[str]:
        for name, node in sorted(random.items()):
            if name not in given:
                yield (
                    f"Output '{name}' depends on the random node '{node.name}' ({node.op}), so "
                    "only its shape, finiteness and spread were checked, not its values. "
                    "Export the model with the noise as an input to check it in full."
                )
        kinds = {rule.kind for found in self._criteria.rules.values() for rule in found}
        if kinds == {"finite"} and not self._criteria.metric:
            yield "No output's values were checked, and many faults are finite."


def _rules_for(name: str, checks: Sequence[Check]) -> tuple[Check, ...]:
    """A name wins over a glob, and a glob over a rule for all outputs."""
    named = tuple(check for check in checks if check.output == name)
    globbed = tuple(check for check in checks if fnmatchcase(name, check.output))
    return named or globbed or tuple(check for check in checks if not check.output)


def _check_names(checks: Sequence[Check], outputs: Sequence[str]) -> None:
    for pattern in (check.output for check in checks if check.output):
        if not any(name == pattern or fnmatchcase(name, pattern) for name in outputs):
            raise InputError(
                f"--check names '{pattern}', which is no output of the model. "
                f"{nearest(pattern, outputs)}"
            )


def _check_fit(model: Model, name: str, rules: Sequence[Check]) -> None:
    """Refuse a rule that every model would pass."""
    lengths = [size for size in model.value(name).shape or () if size != 1]
    length = lengths[-1] if lengths else None if model.value(name).shape is None else 1
    for rule in rules:
        if rule.k and isinstance(length, int) and rule.k >= length:
            raise InputError(
                f"--check {rule} would pass any model, as the rows of '{name}' have a length of "
                f"{length}. Choose a smaller k or another rule."
            )
        if type_name(model.dtype(name)) == "object" and rule.kind in ("l2", "abs", "cosine", "top"):
            raise InputError(
                f"--check {rule} needs numbers, but '{name}' holds text. Add --check {name}=equal."
            )
