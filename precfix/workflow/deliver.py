"""Write a result's files."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from precfix.backends.base import Candidate
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import CandidateError, InputError
from precfix.files import staged
from precfix.graph.export import save
from precfix.graph.model import Model
from precfix.graph.weights import numpy_type, type_name
from precfix.plan_file import dump_plan
from precfix.report.json_report import to_json
from precfix.results import Binding, Result, Verification
from precfix.samples.shapes import Profile
from precfix.workflow.session import Session

MODEL, PLAN, ENGINE, REPORT = "model.onnx", "plan.yaml", "model.engine", "report.json"
_OWNED = (MODEL, f"{MODEL}.data", PLAN, ENGINE, REPORT)


def check_output(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a folder in which the results would replace the model."""
    blocker = next((p for p in (folder, *folder.parents) if p.exists()), None)
    if blocker and not blocker.is_dir():
        raise InputError(
            f"{blocker} is a file, so results cannot go there. Choose another --output."
        )
    for source in inputs:
        if any((folder / name).exists() and (folder / name).samefile(source) for name in _OWNED):
            raise InputError(
                f"Writing to {folder} would overwrite the input {source}. Choose another --output."
            )


def describe(
    session: Session, candidate: Candidate, verification: Verification, profile: Profile
) -> Result:
    """The parts of a result that `repair` and `apply` share."""
    model, graph = candidate.structure.model, candidate.model.graph
    dynamic = [name for name in profile if model.interface[name].static_shape is None]
    bounds = enumerate(("min", "opt", "max") if dynamic else ())
    return Result(
        model_name=session.name,
        model_sha256=session.sha256,
        plan=candidate.plan,
        verification=replace(verification, strict=session.options.strict),
        environment=session.environment,
        inputs=tuple(_binding(candidate, name, profile) for name in graph.inputs),
        outputs=tuple(_binding(candidate, name, profile) for name in graph.outputs),
        shapes={key: {name: profile[name].shapes[i] for name in dynamic} for i, key in bounds},
        fixed_nodes=candidate.structure.precisions.fixed,
    )


def _binding(candidate: Candidate, name: str, profile: Profile) -> Binding:
    model = candidate.structure.model
    declared, inferred = candidate.model.interface[name], model.value(name).shape
    shape = list(declared.shape or ())
    if inferred is not None and len(inferred) == len(shape):
        for axis, (said, found) in enumerate(zip(shape, inferred, strict=True)):
            if isinstance(found, int) or (said is None and found in _largest_sizes(model, profile)):
                shape[axis] = found
    named = _largest_sizes(model, profile)
    sizes = profile[name].shapes[2] if name in profile else [named.get(d, d) for d in shape]
    known = [size for size in sizes if isinstance(size, int)]
    size = None
    if declared.dtype and declared.shape is not None and len(known) == len(sizes):
        size = math.prod(known) * numpy_type(declared.dtype).itemsize
    return Binding(
        name, type_name(declared.dtype), tuple("?" if d is None else d for d in shape), size
    )


def _largest_sizes(model: Model, profile: Profile) -> dict[object, int]:
    return {
        dimension: size
        for name, bounds in profile.items()
        for dimension, size in zip(
            model.interface[name].shape or (), bounds.shapes[2], strict=False
        )
        if isinstance(dimension, str)
    }


def deliver(
    session: Session,
    candidate: Candidate,
    result: Result,
    backend: TensorRTBackend,
    keep: Path | None = None,
) -> Result:
    """Build the engine if it is not built yet, and write everything. `keep` is left untouched."""
    session.emulator.release()
    engine, result = _engine(session, candidate, result, backend)
    folder = session.options.output
    kept = keep is not None and (folder / PLAN).exists() and (folder / PLAN).samefile(keep)
    session.progress(f"Writing {folder}")
    with staged(folder, (name for name in _OWNED if not (kept and name == PLAN))) as stage:
        names = [path.name for path in reversed(save(candidate.model, stage / MODEL))]
        if engine:
            names.append(shutil.copyfile(engine, stage / ENGINE).name)
        names += [REPORT] if kept else [PLAN, REPORT]
        files, warnings = tuple(folder / name for name in names), tuple(session.warnings)
        result = replace(result, files=files, warnings=warnings, seconds=session.seconds)
        if not kept:
            (stage / PLAN).write_text(dump_plan(result), encoding="utf-8")
        (stage / REPORT).write_text(to_json(result), encoding="utf-8")
    return result


def _engine(
    session: Session, candidate: Candidate, result: Result, backend: TensorRTBackend
) -> tuple[Path | None, Result]:
    checked, builds = result.verification, result.builds
    on_engine = checked.backend == backend.name
    if session.options.no_engine or not session.environment.builds:
        return None, result
    if on_engine and not backend.built(candidate):  # its build has failed once already
        return None, result
    if not backend.built(candidate):
        session.progress("Building the engine")
        try:
            backend.build(candidate)
        except CandidateError as error:
            session.warnings.append(f"No engine was written: {error}.")
            return None, result
        builds += 1
    ran = on_engine and checked.accuracy is not None and checked.accuracy.samples > 0
    checked = replace(checked, engine="measured" if ran else "built, not run")
    return backend.engine_file(candidate), replace(result, verification=checked, builds=builds)
