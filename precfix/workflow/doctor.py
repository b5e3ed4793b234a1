"""The `doctor` command, which checks that a machine's FP16 and DLA behave as precfix assumes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from precfix.backends.base import Candidate, FixedModel, Subject
from precfix.backends.build_config import choose_typing
from precfix.backends.probe import open_host, probe
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import CandidateError
from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.refusals import has_operator
from precfix.model.normalize.load import normalized, read_model
from precfix.model.precision.structure import Structure
from precfix.options import Options
from precfix.plan import Layer, Plan
from precfix.progress import Progress, silent
from precfix.samples.store import SampleSet
from precfix.storage.cache import Cache
from precfix.storage.files import reported_file_errors, scratch_folder
from precfix.targets.environment import Environment
from precfix.targets.formats import FP16
from precfix.targets.platforms import Platform
from precfix.workflow.probes import Probe, dla_probes, gpu_probes

Device = Literal["gpu", "dla"]
ProbeStatus = Literal["as assumed", "NOT as assumed", "noted", "not shown", "failed"]
_RUNS = 4


@dataclass(frozen=True)
class Finding:
    """The outcome of one probe.

    The status `noted` means that precfix assumes nothing here, and relies on checking the engine.
    """

    device: Device
    question: str
    outcome: str
    status: ProbeStatus
    error: float | None = None
    assumed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checkup:
    """The result of `doctor`: the machine, and the outcome of each probe."""

    environment: Environment
    typing: str | None
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        doubts = (finding.status in ("NOT as assumed", "failed") for finding in self.findings)
        return self.environment.runs and not any(doubts)


def examine(options: Options, progress: Progress = silent) -> Checkup:
    """Describe the machine, and run the probes on its GPU and DLA."""
    with reported_file_errors(), scratch_folder() as scratch:
        return _examine(options, scratch, progress)


def _examine(options: Options, scratch: Path, progress: Progress) -> Checkup:
    cache = Cache(options.cache)
    with closing(open_host(options, scratch / "worker", cache.engines, progress)) as host:
        progress("Looking for TensorRT and a GPU")
        found = probe(host)
        backend = TensorRTBackend(host, found, cache, {}, options)
        findings = []
        for index, (device, item) in enumerate(_probes(found)):
            progress(f"Probing the {device.upper()}: {item.question}")
            subject = _subject(device, item, found.platform)
            findings.append(_ask(backend, device, item, subject, scratch / str(index)))
    typing = choose_typing(found.platform, options.typing, "fp16") if found.version else None
    return Checkup(found, typing, tuple(findings))


def _probes(found: Environment) -> Iterator[tuple[Device, Probe]]:
    if found.runs:
        has_layer_norm = has_operator("LayerNormalization", found.platform.release)
        yield from (("gpu", item) for item in gpu_probes(has_layer_norm))
    if found.runs and found.dla_cores:
        yield from (("dla", item) for item in dla_probes())


def _subject(device: Device, item: Probe, platform: Platform) -> Subject:
    """Create the model that is built for a probe.

    With weak typing, the builder could run a small layer in FP32. A `FixedModel` requests FP16.
    """
    model = normalized(read_model(item.model()).model)
    structure = Structure(
        legalize_for_dla(model, platform).model if item.legalized else model, FP16
    )
    pins = tuple(Layer(name, "user") for name in item.fp32)
    candidate = Candidate(structure, Plan("dla" if device == "dla" else "fp16", layers=pins))
    return candidate if device == "dla" or pins else FixedModel(candidate.model)


def _ask(
    backend: TensorRTBackend, device: Device, item: Probe, subject: Subject, folder: Path
) -> Finding:
    """Build and run one probe, and compare its outcome with what precfix assumes."""
    samples = SampleSet([("probe", {"x": item.x.astype(np.float32)})], folder)
    try:
        if item.legalized and (left := _left_dla(backend.layers(subject))):
            return Finding(device, item.question, left, "NOT as assumed", None, item.assumed)
        if elsewhere := _elsewhere(backend.layers(subject), device, item):
            return Finding(device, item.question, elsewhere, "not shown", None, item.assumed)
        runs = [outputs["y"] for outputs in backend.outputs(subject, samples, [0] * _RUNS)]
    except CandidateError as error:
        return Finding(device, item.question, str(error), "failed", None, item.assumed)
    outcome, distance = item.outcome_of(runs)
    status: ProbeStatus = "as assumed" if outcome in item.assumed else "NOT as assumed"
    return Finding(
        device, item.question, outcome, status if item.assumed else "noted", distance, item.assumed
    )


def _left_dla(layers: list[dict[str, Any]]) -> str | None:
    """Say how the engine differs from a single DLA segment, if it does."""
    moved = [node for layer in layers if layer["device"] == "gpu" for node in layer["nodes"]]
    if moved:
        return f"the builder put '{moved[0]}' on the GPU"
    return (
        "it is split into several DLA segments"
        if sum(layer["device"] == "dla" for layer in layers) > 1
        else None
    )


def _elsewhere(layers: list[dict[str, Any]], device: Device, item: Probe) -> str | None:
    """Return the reason why the engine does not test what the probe is meant to, if any."""
    if device == "dla" and not layers:
        return "the engine's inspector cannot be read"
    if device == "dla" and not any(layer["device"] == "dla" for layer in layers):
        return "the builder put it on the GPU"
    if layers and not item.fp32 and all(layer["types"] == ["fp32"] for layer in layers):
        return "the builder chose FP32"
    return None
