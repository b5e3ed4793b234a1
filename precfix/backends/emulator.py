"""Predict an engine's outputs on the CPU, by computing in FP32 and rounding where the engine does.

Running the FP16 model itself in ONNX Runtime would prove nothing. ONNX Runtime computes long chains
of nodes in FP32, which hides overflow and rounding errors.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime

from precfix.backends.base import Candidate, Subject
from precfix.backends.rounding import with_rounding
from precfix.backends.saturation import saturating
from precfix.errors import CandidateError
from precfix.model.graph.model import Model
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import REDUCED, Array, Weight
from precfix.model.legalize import with_mod_as_parsed
from precfix.model.runtime.memory import release_memory
from precfix.model.runtime.session import CpuSession, RuntimeFailure, cpu_count
from precfix.repairs.placement import with_inserted
from precfix.samples.store import SampleSet
from precfix.samples.streams import Feedback
from precfix.targets.kernels import kernels_of
from precfix.targets.platforms import Platform

_MOST_AT_ONCE = 4


class Emulator:
    """The back end that needs no GPU. It predicts the outputs of `platform`'s TensorRT."""

    name = "emulator"

    def __init__(self, platform: Platform | None = None) -> None:
        self.platform = platform or Platform()
        # Candidates share most weights, so the previous candidate's rounded weights are cached.
        self._arrays: dict[Weight, Array] = {}

    def key(self, candidate: Subject) -> str:
        runtime = onnxruntime.__version__
        return f"emulator {runtime} for {self.platform.tensorrt} {candidate.fingerprint}"

    def prepare(self, subject: Subject) -> Model:
        """Return an FP32 model that has the errors that the subject's engine would have."""
        # TensorRT-RTX 1.4 has TF32-level error in FP32 layers, even with the TF32 flag cleared.
        model, on_dla, tf32 = subject.model, set[str](), self.platform.forces_tf32
        if isinstance(subject, Candidate):
            tf32 = tf32 or subject.allows_tf32(self.platform.typings[0])
            if subject.plan.device == "dla":
                own = subject.structure.model.nodes
                on_gpu = with_inserted(model, own, subject.plan.listed_on_gpu)
                model, on_dla = saturating(model, on_gpu), model.nodes.keys() - on_gpu
        kernels = kernels_of(self.platform)
        simulated = with_rounding(without_plugins(model), kernels, on_dla, tf32=tf32)
        simulated = with_mod_as_parsed(simulated)
        self._arrays = {w: self._arrays[w] for w in simulated.weights.values() if w in self._arrays}
        return simulated

    def materialize(self, weight: Weight) -> Array:
        """Return a weight's values, and cache them for the next candidate."""
        if weight not in self._arrays:
            self._arrays[weight] = weight.array()
        return self._arrays[weight]

    def release(self) -> None:
        """Free the cached weights."""
        self._arrays = {}

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        model, feedback = candidate.model, Feedback(samples)
        reduced = [name for name in model.graph.inputs if model.dtype(name) in REDUCED]
        # ONNX Runtime runs Cast on one thread, so parallel samples make better use of the cores.
        width = 1 if samples.state else max(1, min(cpu_count(), _MOST_AT_ONCE, len(indices)))

        def run(index: int) -> Mapping[str, Any]:
            sample = {**samples.get(index), **feedback.state_for(index)}
            sample |= {k: Weight.of(sample[k]).cast(model.dtype(k)).array() for k in reduced}
            return feedback.note(session.run(sample))

        try:
            threads = cpu_count() // width
            session = CpuSession(
                self.prepare(candidate), threads=threads, materialize=self.materialize
            )
            with ThreadPoolExecutor(width) as pool:
                for start in range(0, len(indices), width):
                    yield from list(pool.map(run, indices[start : start + width]))
        except RuntimeFailure as error:
            raise CandidateError(f"it fails to run: {error}") from error
        finally:
            release_memory()
