"""The `verify` command: compare an ONNX file, an engine or a program's outputs with FP32."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from precfix.backends.base import FixedModel
from precfix.backends.comparator import compare
from precfix.errors import BackendError, CandidateError, InputError
from precfix.model.graph.model import Sample
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import numpy_type, type_name
from precfix.model.legalize import explained, worst_refusal
from precfix.model.normalize.load import read_model
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.options import Options, flag
from precfix.output.diagnosis.buffers import as_read, explain, impossible_values
from precfix.results import Binding, Check, Verification
from precfix.samples.saved_outputs import read_outputs
from precfix.samples.shapes import timing_sample
from precfix.storage.output_folder import PLAN
from precfix.storage.plan_file import read_plan
from precfix.storage.plan_options import as_flags, defaults_from, has_preprocessing, lacks_labels
from precfix.workflow.bindings import binding
from precfix.workflow.measure import measure, verified
from precfix.workflow.session import Session

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_ENGINE_STARTS = (b"ftrt", b"ptrt")


def verify(session: Session, candidate: Path | onnx.ModelProto, given: Collection[str]) -> Check:
    """Check a candidate. Options that are not `given` come from a plan in the same folder."""
    plan_file = candidate.parent / PLAN if isinstance(candidate, Path) else None
    taken = _planned_options(session, plan_file, given) if plan_file else {}
    session.take(taken)
    if not has_preprocessing(taken):
        session.assume(given)
    try:
        if isinstance(candidate, Path) and _is_engine(candidate):
            verification, bindings = _engine(session, candidate)
        else:
            verification, bindings = _onnx(session, FixedModel(read_model(candidate).model))
    except CandidateError as error:
        raise BackendError(
            f"The candidate cannot be run: {error}. An engine loads only with the TensorRT "
            "release and the kind of GPU that built it."
        ) from error
    graph = session.structure.model.graph
    check = Check(
        verification=replace(verification, strict=session.options.strict),
        environment=session.environment,
        inputs=tuple(bindings[name] for name in graph.inputs),
        outputs=tuple(bindings[name] for name in graph.outputs),
        plan_file=plan_file if taken else None,
        assumed=session.assumed,
        from_plan=tuple(as_flags(taken)),
    )
    if session.options.observed:
        check = _with_observed(session, check, session.options.observed)
    return replace(check, warnings=tuple(session.warnings))


def _planned_options(session: Session, path: Path, given: Collection[str]) -> dict[str, Any]:
    """Read the options that a plan was checked with, if there is one for this model."""
    if not path.is_file():
        return {}
    try:
        stored = read_plan(path, with_weights=False)
    except InputError as error:
        session.warnings.append(f"No option was taken from the plan beside the candidate. {error}")
        return {}
    if stored.model_sha256 != session.sha256 and stored.graph_sha256 != session.graph_sha256:
        session.warnings.append(f"{path} is for another model, so no option was taken from it.")
        return {}
    session.warnings += [
        f"The plan was checked with your function {function}, but precfix never runs code that "
        f"only a plan names. To repeat that check, give {flag(name)} again."
        for name, function in stored.functions.items()
        if name not in given
    ]
    if lacks_labels(stored.options, given):
        session.warnings.append(
            "The plan was chosen by its score on labelled images, and may fail the default "
            "check. To repeat that check, give --labels again."
        )
    usual = {"tolerance": Options(target=stored.plan.target).effective_tolerance}
    return defaults_from(stored.options if "labels" in given else usual | {**stored.options}, given)


def _is_engine(path: Path) -> bool:
    if not path.is_file():
        raise InputError(f"The candidate {path} is not a file. Give an .onnx file or an engine.")
    with path.open("rb") as stream:
        return stream.read(4) in _ENGINE_STARTS or path.suffix.lower() in _ENGINE_SUFFIXES


def _same_interface(session: Session, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph = session.structure.model.graph
    if set(inputs) != set(graph.inputs) or not set(outputs) >= set(graph.outputs):
        raise InputError(
            f"The candidate maps ({', '.join(inputs)}) to ({', '.join(outputs)}), but the model "
            f"maps ({', '.join(graph.inputs)}) to ({', '.join(graph.outputs)}). Give a candidate "
            "that was made from this model."
        )


def _onnx(session: Session, given: FixedModel) -> tuple[Verification, dict[str, Binding]]:
    model, profile = given.model, session.profile()
    _same_interface(session, model.graph.inputs, model.graph.outputs)
    platform, plugins = session.platform, bool(session.options.plugin)
    if platform.tensorrt and (refusal := worst_refusal(model, platform.release, plugins=plugins)):
        raise InputError(
            f"As the candidate is written, {platform} {explained(refusal)}. `precfix repair` "
            "rewrites the layers that it can for that release, so run it and verify the engine "
            "that it builds."
        )
    verification = measure(session, given, session.tensorrt(profile))
    return verification, {name: binding(model, name, profile) for name in model.interface}


def _engine(session: Session, path: Path) -> tuple[Verification, dict[str, Binding]]:
    model, profile, samples = session.structure.model, session.profile(), session.samples
    bindings = {name: binding(model, name, profile) for name in model.interface}
    if not session.runs_engines:
        why = session.environment.obstacle or "--backend emulator was given"
        if not session.options.observed:
            raise BackendError(
                f"{path} is an engine, which cannot be run here: {why}. Verify it on the board "
                "or with --host, or give the ONNX file that it was built from."
            )
        session.warnings.append(
            f"The engine was not run ({why}); its bindings are assumed to match the model's."
        )
        return Verification("unchecked"), bindings
    backend = session.tensorrt(profile)
    found = backend.bindings(engine := backend.adopt(path))
    inputs = [entry["name"] for entry in found if entry["is_input"]]
    _same_interface(session, inputs, [entry["name"] for entry in found if not entry["is_input"]])
    for entry in (entry for entry in found if entry["name"] in bindings):
        old, dtype = bindings[entry["name"]], np.dtype(entry["type"])
        items = old.bytes and old.bytes // numpy_type(model.interface[old.name].dtype).itemsize
        bindings[old.name] = replace(old, type=dtype.name, bytes=items and items * dtype.itemsize)
    reference, everything = session.reference, range(len(samples))
    session.progress("Running the engine")
    run = partial(backend.run, engine, samples)
    accuracy = compare(reference, reference.comparison(), everything, run, session.repeats)
    if session.scoring and not accuracy.broken:
        on_pictures = partial(backend.run, engine)
        accuracy = session.scoring.judged(accuracy, on_pictures, None, session.progress)
    (latency,) = backend.time_engines(
        [engine], samples.get(timing_sample(samples, session.options))
    )
    return replace(verified(session, backend.name, accuracy, latency), engine="measured"), bindings


def _with_observed(session: Session, check: Check, path: Path) -> Check:
    """Check the outputs of the user's program on the first sample, and explain any mismatch."""
    model, reference = session.structure.model, session.reference
    if session.samples.random:
        raise InputError(
            "--observed needs the input that gave those outputs. Give it with --inputs."
        )
    observed, expected = read_outputs(model, path), reference.expected(0)
    types = {
        b.name: np.dtype(b.type) for b in (*check.inputs, *check.outputs) if b.type != type_name(0)
    }
    if others := [name for name in observed if name not in types]:
        raise InputError(
            f"--observed reads tensors only, and the output '{others[0]}' is a sequence, a map "
            f"or optional. Leave it out of {path}."
        )
    seen = {
        name: as_read(got, types[name], expected.outputs[name]) for name, got in observed.items()
    }
    comparison = reference.checks.comparison()
    comparison.add(session.samples.labels[0], expected, {**expected.outputs, **seen})
    accuracy = comparison.result()
    if accuracy.passed:
        return replace(check, observed=accuracy)
    cpu = CpuSession(without_plugins(model))

    def run(sample: Sample) -> Mapping[str, Any] | None:
        try:
            return cpu.run(sample)
        except RuntimeFailure:  # misread bytes can give an index that is out of range
            return None

    findings = explain(session.complete_samples.get(0), observed, types, run)
    for name, values in seen.items():
        if values is None:
            findings.append(
                f"The observed '{name}' has {observed[name].nbytes:,} bytes, and its binding has "
                f"{expected.outputs[name].size * types[name].itemsize:,}."
            )
        elif impossible := impossible_values(model, name, values):
            findings.append(impossible)
    if not findings:
        findings.append(
            "No mix-up of buffer types reproduces the observed outputs. Compare the program's "
            "preprocessing, layout and binding order with the sample's."
        )
    return replace(check, observed=accuracy, findings=tuple(findings))
