"""Tell the user what to do next, with a command that can be copied into a shell.

Words in capitals, such as SAMPLES, stand for what only the user knows.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path

from precfix.options import flag
from precfix.output.report.invocation import Invocation
from precfix.output.report.verdict import remedy_text
from precfix.output.report.words import Line, Verbatim
from precfix.results import Check, Result, Verification
from precfix.storage.output_folder import ENGINE, PAGE, SCRIPT

# The advice, and the command that carries it out.
_Step = tuple[str, Invocation | str | None]
# These options can keep the search from a plan that passes.
_RESTRICTIONS = ("strategies", "keep_fp16", "max_builds", "time_budget")
_SAMPLE_OPTIONS = ("load_inputs", "data_loader_script", "input_range", "max_samples", "observed")


def after_result(result: Result, typed: Invocation) -> Iterator[Line]:
    """Yield the lines that follow `repair` or `apply`."""
    return _lines(*_step_after_result(result, typed, result.files[0].parent))


def after_check(check: Check, typed: Invocation) -> Iterator[Line]:
    """Yield the lines that follow `verify`."""
    return _lines(*_step_after_check(check, typed))


def _lines(advice: str, command: Invocation | str | None) -> Iterator[Line]:
    yield "Next", advice + ":" * bool(command)
    if command:
        yield "", Verbatim(command)


def _step_after_result(result: Result, typed: Invocation, folder: Path) -> _Step:
    checked, page = result.verification, folder / PAGE
    restrictions = [name for name in _RESTRICTIONS if name in typed.options]
    lacks_margin = checked.verdict == "unproven" and checked.evidence and not checked.too_few_values
    if restrictions and (checked.verdict == "failed" or lacks_margin):
        advice = f"see {page}, and search again without {' and '.join(map(flag, restrictions))}"
        return advice, typed.changed(**dict.fromkeys(restrictions))
    if checked.verdict == "failed" and typed.command == "apply":
        return f"see {page}, and search for a new plan", typed.as_repair(typed.arguments[1])
    if checked.verdict == "failed":
        return "see in the report where the error begins", shlex.join(("xdg-open", str(page)))
    if step := _proof(checked, typed):
        return f"see {page}, and {step[0]}", step[1]
    if checked.proven:
        verify = _with_other_samples(typed.as_command("verify", folder / ENGINE), "NEW_SAMPLES")
        if checked.engine == "absent":  # --no-engine
            return f"see {page}, and write the engine", typed.changed(no_engine=None)
        return f"see {page}, and check the engine on new inputs before you deploy it", verify
    if checked.verdict == "unchecked":
        return f"check the result in {folder} on real samples", _with_other_samples(
            typed, "SAMPLES"
        )
    if checked.strict:
        return f"see {page}, and check the plan on the board", _on_board(typed)
    # The script replaces an engine only if it is named. Beside TensorRT-RTX's it picks a new name.
    replaces = checked.engine != "absent" and result.environment.module != "tensorrt_rtx"
    advice = f"see {page}, copy that folder to the board, and build the engine in it"
    return advice, f"python3 {SCRIPT}" + f" {ENGINE}" * replaces


def _step_after_check(check: Check, typed: Invocation) -> _Step:
    checked = check.verification
    if checked.verdict == "failed":
        return "search for a plan that passes", typed.as_repair(check.plan_file)
    if check.observed and not check.observed.passed:
        return "fix your program, save its outputs again, and check them", typed
    if step := _proof(checked, typed):
        return step
    if checked.proven:
        return "nothing is left to check on these samples", None
    return "check it on the board", _on_board(typed)


def _proof(checked: Verification, typed: Invocation) -> _Step | None:
    """Return the step that can prove an unproven verdict, or None for any other verdict."""
    if not (remedy := remedy_text(checked)):
        return None
    if checked.only_spread:
        return remedy, typed.changed(metric="METRIC.py")
    if checked.against_itself:
        return remedy, typed.changed(reference="ORIGINAL.onnx")
    return remedy, _with_other_samples(typed, "SAMPLES")


def _with_other_samples(typed: Invocation, samples: str) -> Invocation:
    labels = "LABELS" if "labels" in typed.options else None
    return typed.changed(inputs=samples, labels=labels, **dict.fromkeys(_SAMPLE_OPTIONS))


def _on_board(typed: Invocation) -> Invocation:
    host = typed.options.get("host", "USER@BOARD")
    return typed.changed(host=host, backend=None, no_engine=None)
