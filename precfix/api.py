"""The functions that users call. They print nothing, and raise only `PrecfixError`.

Keyword options are the command line's flags, with underscores for hyphens. Each takes the text
that its flag takes, or the equivalent Python value.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from precfix.errors import InputError
from precfix.options import Options
from precfix.options.config import given_options
from precfix.progress import Progress, silent
from precfix.results import Check, Comparison, Diagnosis, Result
from precfix.storage.plan_file import read_plan
from precfix.storage.plan_options import has_preprocessing
from precfix.targets.platforms import Platform, named_platform
from precfix.workflow import apply as applying
from precfix.workflow import comparison as comparing
from precfix.workflow import repair as repairing
from precfix.workflow import verify as verifying
from precfix.workflow.session import open_session

if TYPE_CHECKING:
    import onnx_graphsurgeon

PathLike: TypeAlias = str | os.PathLike[str]
ModelSource: TypeAlias = "PathLike | onnx.ModelProto | onnx_graphsurgeon.Graph"
Inputs: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


def repair(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    config: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Find the fastest plan that passes, and write it with its model, engine and report.

    If nothing passes, the result's `passed` is False. The best candidate is still written, but
    it never replaces a result that passed.
    """
    given = given_options("repair", config, {**options, "inputs": inputs})
    with open_session(_source(model), Options(**given), progress) as session:
        session.assume(given)
        return repairing.repair(session)


def diagnose(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    config: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Diagnosis:
    """Find the layers at which the model fails in the target precision, and the causes."""
    given = given_options("diagnose", config, {**options, "inputs": inputs})
    chosen = Options(**given)
    named = None if chosen.host else named_platform(chosen.jetpack, chosen.tensorrt)
    with open_session(_source(model), chosen, progress, named) as session:
        session.assume(given)
        return repairing.diagnose(session, named or session.platform)


def verify(
    model: ModelSource,
    candidate: ModelSource,
    inputs: Inputs = None,
    *,
    config: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Check:
    """Check any ONNX model or engine file against the FP32 model.

    If there is a plan next to the candidate, its check, preprocessing and state are the defaults.
    With `observed`, also check and explain the outputs that your own program got.
    """
    given = given_options("verify", config, {**options, "inputs": inputs})
    with open_session(_source(model), Options(**given), progress, Platform()) as session:
        return verifying.verify(session, _source(candidate), given.keys())


def apply(
    model: ModelSource,
    plan: PathLike,
    inputs: Inputs = None,
    *,
    config: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Rebuild the model and the engine from a plan file. With `inputs`, check them again.

    The plan's check, preprocessing and state are used, unless options override them.
    """
    stored = read_plan(Path(plan))
    given = given_options("apply", config, options | {"inputs": inputs})
    chosen = applying.options_for(stored, given)
    with open_session(_source(model), chosen, progress, stored.plan.platform) as session:
        if not has_preprocessing(stored.options):
            session.assume(given)
        return applying.apply(session, stored, Path(plan))


def compare(
    old: PathLike, new: PathLike, *, max_drop: float = 1.0, max_slowdown: float = 10.0
) -> Comparison:
    """Compare the results in two output folders.

    It is a regression if the verdict is worse, if the score on labelled images falls by more than
    `max_drop` points, or if the latency grows by more than `max_slowdown` percent.
    """
    return comparing.compare(Path(old), Path(new), max_drop, max_slowdown)


def _source(model: ModelSource) -> Path | onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        return model
    if isinstance(model, str | os.PathLike):
        return Path(model)
    surgeon = sys.modules.get("onnx_graphsurgeon")
    if surgeon and isinstance(model, surgeon.Graph):
        proto: onnx.ModelProto = surgeon.export_onnx(model)
        return proto
    raise InputError(
        f"The model is a {type(model).__name__}. Give a path, an onnx.ModelProto "
        "or an onnx_graphsurgeon.Graph."
    )
