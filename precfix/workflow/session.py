"""The state that every command needs: the model, the samples, the reference and the back ends."""

import math
import shlex
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from precfix.backends.base import Backend, Candidate
from precfix.backends.comparator import Comparator
from precfix.backends.determinism import repeats_for
from precfix.backends.emulator import Emulator
from precfix.backends.host import Host
from precfix.backends.scoring import Scoring
from precfix.backends.tensorrt import TensorRTBackend
from precfix.calibration.run import Answers, Calibration
from precfix.calibration.special_constants import SpecialConstants, find_special_constants
from precfix.calibration.statistics import Statistics
from precfix.checks.criteria import Checks
from precfix.checks.decisions import random_outputs
from precfix.checks.reference import Reference
from precfix.errors import BackendError, InputError
from precfix.model.graph.model import Model
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.graph.weights import array_digest
from precfix.model.legalize import explained, legalize, worst_refusal
from precfix.model.normalize.load import normalized, read_model
from precfix.model.precision.structure import Structure
from precfix.model.runtime.memory import release_memory
from precfix.options import Options
from precfix.plan import Plan
from precfix.progress import Progress
from precfix.repairs.rewrites import rewritten
from precfix.repairs.rewrites.dequantize import is_quantized
from precfix.samples.pictures import asks_for_pictures
from precfix.samples.read import gather, has_inputs
from precfix.samples.saved_outputs import ModelReference, SavedReference, is_model
from precfix.samples.shapes import Profile, find_profile
from precfix.samples.split import Split, split_samples
from precfix.samples.store import SampleSet
from precfix.samples.streams import likely_state, state_pairs
from precfix.storage.cache import Cache, digest
from precfix.storage.files import reported_file_errors, scratch_folder
from precfix.targets.environment import Environment
from precfix.targets.formats import TARGET_FORMATS
from precfix.targets.platforms import Platform
from precfix.workflow.assumptions import assumed_options
from precfix.workflow.bindings import check_fp16_interface, with_float_interface
from precfix.workflow.capacity import affordable_builds
from precfix.workflow.labelled import Labelled, labelled_pictures
from precfix.workflow.machine import Machine
from precfix.workflow.own_outputs import check_int32, outputs_of, outputs_on_cpu
from precfix.workflow.plugins import with_plugin_results
from precfix.workflow.prepare import at_needed_opset, dropped_quantizers, graph_hash
from precfix.workflow.preprocessing import check_score

# Where engines give the verdict, the emulator only proposes a rung, on this many labelled images.
_PICTURES_BEFORE_ENGINES = 256


class Session:
    """The state of one command. Each part is created when it is first needed.

    The model is legalized for `made_for`, the platform of an existing plan, or else for `platform`.
    The reference outputs come from the model as it was given, so an inexact rewrite shows up as an
    error.
    """

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        options: Options,
        progress: Progress,
        scratch: Path,
        cleanup: ExitStack,
        made_for: Platform | None,
    ) -> None:
        self.options, self.progress = options, progress
        self._searches, self._asks_for_pictures = False, asks_for_pictures(options)
        self.assumed: str | None = None
        self._started, self._scratch = time.monotonic(), scratch
        progress("Reading the model")
        stored = read_model(source)
        self.name, self.sha256, self.files = stored.name, stored.sha256, stored.files
        self.graph_sha256, self.warnings = graph_hash(stored.model), list(stored.warnings)
        self.model_warnings = stored.warnings
        self.is_quantized = is_quantized(stored.model)
        if self.is_quantized and is_model(options.reference) and not made_for:
            target = {"fp16": "int8", "dla": "dla-int8"}.get(options.target, options.target)
            self.options = options = replace(options, target=target)
        worker = scratch / "worker"
        self._machine = Machine(options, made_for, worker, cleanup, progress, self.warnings)
        self._given = normalized(stored.model)
        model = at_needed_opset(self._given, options)
        self._dropped = dropped_quantizers(model, options)
        legal = legalize(model, (made_for or self.platform).release, self._dropped)
        self._declared = legal.model
        self.legalized = Counter(node.op for node in dict.fromkeys(legal.origins.values()))
        model = with_float_interface(self._declared, options.io_dtype)
        self.structure = Structure(model, TARGET_FORMATS[options.target])

    def assume(self, given: Collection[str]) -> None:
        """Fill in the options that were not `given` from the metadata, before samples are read."""
        assumed, self.assumed = assumed_options(self._given, given)
        self.options = replace(self.options, **assumed)

    def take(self, planned: Mapping[str, Any]) -> None:
        """Fill in options from a plan, before samples are read."""
        self.options = replace(self.options, **planned)
        self._asks_for_pictures = asks_for_pictures(self.options)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @cached_property
    def emulator(self) -> Emulator:
        return Emulator(self.platform)

    @property
    def cache(self) -> Cache:
        return self._machine.cache

    @property
    def host(self) -> Host:
        return self._machine.host

    @property
    def environment(self) -> Environment:
        return self._machine.environment

    @property
    def platform(self) -> Platform:
        return self._machine.platform

    @property
    def runs_engines(self) -> bool:
        return self._machine.runs_engines

    @cached_property
    def _labelled(self) -> Labelled | None:
        labelled = labelled_pictures(self._given, self.options)
        self.warnings += labelled.dataset.warnings if labelled else ()
        return labelled

    @cached_property
    def samples(self) -> SampleSet:
        self.progress("Reading the samples")
        options = self._labelled.for_samples(self.options) if self._labelled else self.options
        samples = gather(self._given, options, self._scratch / "samples", self._asks_for_pictures)
        self.warnings += samples.warnings
        if samples.random:
            self.warnings.append(
                "No --inputs were given, so synthetic inputs were used. They prove little: "
                "a model can pass on them and fail on real data."
            )
        return samples

    def samples_for_timing(self) -> SampleSet:
        """Return the real samples, or else synthetic ones, which suffice to time an engine."""
        if has_inputs(self.options):
            return self.samples
        return gather(self._given, self.options, self._scratch / "timing")

    @cached_property
    def complete_samples(self) -> SampleSet:
        """The samples, with the outputs of the model's plugins added."""
        if not (plugins := plugin_nodes(self._declared)):
            return self.samples
        if not self.environment.runs:
            raise BackendError(
                f"The layer '{plugins[0].name}' ({plugins[0].kind}) is not an ONNX operator, so "
                "only TensorRT can compute it, but engines cannot run here: "
                f"{self.environment.obstacle}. Use a machine with a GPU, or --host, and load the "
                "plugin's library with --plugin."
            )
        self.progress("Running the plugins in an FP32 engine")
        legal = legalize(self._declared, self.platform.release, self._dropped).model
        structure = Structure(legal, self.structure.target)
        backend, folder = self.tensorrt(self.profile()), self._scratch / "complete"
        return with_plugin_results(structure, self.samples, backend, folder)

    @cached_property
    def specials(self) -> SpecialConstants:
        return find_special_constants(self.structure.model)

    def begin_search(self) -> None:
        """Prepare for a search. Call this before any range is measured."""
        self._searches = True

    @cached_property
    def split(self) -> Split:
        split = split_samples(self.samples)
        if not self.samples.random:
            self.warnings += split.warnings()
        return split

    @property
    def calibration(self) -> Calibration:
        options, split = self.options, self.split
        unknown = (self.samples.random and not options.input_range) or not split.counted
        seed = options.seed if unknown and self._searches else None
        samples = self.complete_samples
        return Calibration(samples, split.distinct, options.headroom, seed, self.progress)

    @cached_property
    def original(self) -> Model | None:
        """The FP32 model that --reference names, if it names a model."""
        path = self.options.reference
        return normalized(read_model(path).model) if path and is_model(path) else None

    @cached_property
    def _recorded(self) -> tuple[Reference, Statistics]:
        options, model = self.options, self.structure.model
        checks = Checks(model, options, state_pairs(self._declared, options))
        samples, saved = self.complete_samples, options.reference
        reference = Reference(samples, self.split, checks, self._scratch / "reference")
        answers: Answers | None = None
        if self.original:
            answers = ModelReference(model, self.original, samples).outputs
        elif saved:
            answers = SavedReference(model, saved, len(samples), checks.judged).outputs
        elif self._declared is not self._given:
            answers = outputs_of(self._given, samples)
        stats = self.calibration.record(
            self.structure,
            self.specials if "constants" in options.strategies else SpecialConstants(),
            reference,
            answers,
        )
        if self.platform.is_classic and not samples.random:
            check_int32(model, self.platform, reference)
        self.warnings += checks.fit(reference).warnings()
        if not options.state:
            self.warnings += _unfed_state(model, reference)
        self.warnings += [
            f"Output '{name}' is empty on every sample, so nothing about it is verified. "
            "Add samples on which it is not empty."
            for name in reference.always_empty()
        ]
        return reference, self._fitting_bindings(stats)

    def _fitting_bindings(self, stats: Statistics) -> Statistics:
        if self.options.io_dtype == "fp16":
            check_fp16_interface(stats, self.options.headroom)
        return stats

    @cached_property
    def reference(self) -> Reference:
        """The reference outputs, with the checks that apply in addition to any score on labels."""
        numeric = self._recorded[0]
        if not self.scoring:
            return numeric
        if scorer := self.scoring.scorer:
            checks = numeric.checks.leaving(scorer.outputs, scorer.detector)
        else:
            checks = numeric.checks.leaving(self.structure.model.graph.outputs, None)
        reference = numeric.under(checks)
        reference.split = replace(self.split, scored=checks.only_finite)
        return reference

    @cached_property
    def scoring(self) -> Scoring | None:
        if not self._labelled:
            return None
        numeric, run = self._recorded[0], partial(outputs_on_cpu, self.original or self._given)
        if plugin_nodes(self._declared):
            fp32 = Candidate(self.structure, Plan("fp32"))
            run = partial(self.tensorrt(self.profile()).outputs, fp32)
        scoring = self._labelled.scoring(
            self._given, self.options, numeric, run, self.cache, self.reference_id
        )
        check_score(scoring, self._given, self.options, self.progress)
        return scoring

    @property
    def stats(self) -> Statistics:
        return self._recorded[1]

    @cached_property
    def reference_id(self) -> str:
        """A cache key for the reference outputs."""
        saved = self._recorded[0].outputs
        indices = range(len(saved)) if self.options.reference else ()
        return digest(self.sha256, [[*map(array_digest, saved.get(i).values())] for i in indices])

    @property
    def repeats(self) -> int:
        """How often an engine runs each sample."""
        steady = not random_outputs(self.structure.model)
        return repeats_for(len(self.split.distinct), self.options.target) if steady else 1

    def comparator(self, backend: Backend) -> Comparator:
        repeats = 1 if backend is self.emulator else self.repeats
        most_pictures = math.inf
        if backend is self.emulator and self.scoring and self.runs_engines:
            # A plugin's results are known only for the samples.
            most_pictures = 0 if plugin_nodes(self._declared) else _PICTURES_BEFORE_ENGINES
        given = self.reference, self.cache, self.reference_id, repeats, self.scoring, most_pictures
        return Comparator(backend, *given)

    @property
    def screening(self) -> Comparator | None:
        """With --labels, the comparator that chooses the scales by their emulated numeric error."""
        if not self.scoring:
            return None
        return Comparator(self.emulator, self._recorded[0], self.cache, self.reference_id)

    def check_parser(self) -> None:
        """Refuse a model that the platform's ONNX parser cannot build correctly."""
        platform, plugins = self.platform, bool(self.options.plugin)
        model = rewritten(self._declared, "drop-quantizers") if self._dropped else self._declared
        legal = legalize(model, platform.release).model
        if refusal := worst_refusal(legal, platform.release, plugins=plugins):
            if platform.tensorrt:
                raise InputError(f"{platform} {explained(refusal)}.")
            self.warnings.append(f"TensorRT {explained(refusal)}.")

    def profile(self, *, sampled: bool = True) -> Profile:
        return find_profile(self._declared, self.options, self.samples if sampled else None)

    def tensorrt(self, profile: Profile) -> TensorRTBackend:
        at_once = self.options.parallel_builds or affordable_builds(
            self.environment, self._declared
        )
        return TensorRTBackend(
            self.host, self.environment, self.cache, profile, self.options, at_once
        )


def _unfed_state(model: Model, reference: Reference) -> Iterator[str]:
    """Warn about an output that looks like recurrent state when --state was not given."""
    if pairs := likely_state(model, reference.samples.get(0), reference.outputs.get(0)):
        flags = shlex.quote(",".join(f"{output}:{name}" for output, name in pairs.items()))
        yield (
            f"The output '{next(iter(pairs))}' looks like the next value of an input, but only "
            "single steps were checked, and errors can accumulate over a stream. If it is fed "
            f"back, give --state {flags} and samples in order."
        )


@contextmanager
def open_session(
    source: Path | onnx.ModelProto,
    options: Options,
    progress: Progress,
    made_for: Platform | None = None,
) -> Iterator[Session]:
    """Open a session, and remove its scratch files and close its host afterwards."""
    try:
        with reported_file_errors(), ExitStack() as cleanup:
            cleanup.callback(release_memory)
            scratch = cleanup.enter_context(scratch_folder())
            session = Session(source, options, progress, scratch, cleanup, made_for)
            try:
                yield session
            except InputError as error:  # a warning about the model often explains the error
                if not session.model_warnings:
                    raise
                raise InputError(" ".join([str(error), *session.model_warnings])) from error
    except MemoryError as error:
        raise BackendError(
            "Memory ran out. Use a smaller batch in the samples, or a machine with more memory."
        ) from error
