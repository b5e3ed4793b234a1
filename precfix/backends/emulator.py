"""Predict an engine on the CPU: compute in FP32, and round each reduced-precision tensor.

Running the FP16 file itself in ONNX Runtime would prove nothing, since it computes long runs of
nodes in FP32 and so hides the faults. The emulator cannot see faults inside a kernel.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnxruntime

from precfix.backends.base import Candidate, Subject
from precfix.backends.saturation import saturating
from precfix.errors import CandidateError
from precfix.graph.model import Model, Names, Node, make_node
from precfix.graph.operators import MOVEMENT
from precfix.graph.plugins import without_plugins
from precfix.graph.weights import FLOAT, REDUCED, Array, Weight
from precfix.normalize.types import retype
from precfix.repairs.placement import with_inserted
from precfix.runtime.session import CpuSession, RuntimeFailure
from precfix.samples.store import SampleSet
from precfix.samples.streams import Feedback

# These return only values that they were given, which are rounded already.
_EXACT = MOVEMENT | {"Relu", "Neg", "Abs", "Max", "Min", "MaxPool", "If", "Loop", "Scan"}


def with_fake_casts(model: Model) -> Model:
    """An FP32 model that rounds wherever `model` stores a tensor in reduced precision."""
    names = Names.beside(model)

    def with_rounding(node: Node) -> Iterator[Node]:
        reduced = [name for name in node.outputs if model.dtype(name) in REDUCED]
        unrounded = {} if node.kind in _EXACT else {n: names.fresh(f"{n}/exact") for n in reduced}
        yield replace(node, outputs=tuple(unrounded.get(name, name) for name in node.outputs))
        for name, exact in unrounded.items():
            rounded = names.fresh(f"{name}/rounded")
            yield make_node("Cast", [exact], rounded, to=model.dtype(name))
            yield make_node("Cast", [rounded], name, names.fresh(name), to=FLOAT)

    widened = with_exact_activations(model)
    return replace(widened, graph=widened.graph.expand(with_rounding))


def with_exact_activations(model: Model) -> Model:
    """An FP32 model that keeps only the rounding of the weights."""
    weights = {k: w.cast(FLOAT) if w.dtype in REDUCED else w for k, w in model.weights.items()}
    return replace(retype(replace(model, weights={}), REDUCED, FLOAT), weights=weights)


def with_exact_weights(model: Model) -> Model:
    """A model for the emulator alone, which keeps only the rounding of the activations."""
    reduced = {name: weight for name, weight in model.weights.items() if weight.dtype in REDUCED}
    exact = {name: replace(weight, types=()).cast(FLOAT) for name, weight in reduced.items()}
    return replace(model, weights={**model.weights, **exact})


def as_computed(subject: Subject) -> Model:
    """The typed model, with what its device does beyond rounding."""
    if isinstance(subject, Candidate) and subject.plan.device == "dla":
        moved, own = subject.plan.listed_on_gpu, subject.structure.model.nodes
        return saturating(subject.model, with_inserted(subject.model, own, moved))
    return subject.model


class Emulator:
    name = "emulator"

    def __init__(self) -> None:
        # Candidates differ in few weights, so the last one's rounded weights are kept.
        self._arrays: dict[Weight, Array] = {}

    def key(self, candidate: Subject) -> str:
        return f"emulator {onnxruntime.__version__} {candidate.fingerprint}"

    def prepare(self, model: Model) -> Model:
        """Return the model with fake casts, and forget the weights that it does not share."""
        simulated = with_fake_casts(without_plugins(model))
        self._arrays = {w: self._arrays[w] for w in simulated.weights.values() if w in self._arrays}
        return simulated

    def materialize(self, weight: Weight) -> Array:
        if weight not in self._arrays:
            self._arrays[weight] = weight.array()
        return self._arrays[weight]

    def release(self) -> None:
        self._arrays = {}

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        return self.run(as_computed(candidate), samples, indices)

    def run(
        self, model: Model, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        try:
            session = CpuSession(self.prepare(model), materialize=self.materialize)
            feedback = Feedback(samples)
            for index in indices:
                sample = {**samples.get(index), **feedback.state_for(index)}
                for name in (name for name in model.graph.inputs if model.dtype(name) in REDUCED):
                    sample[name] = Weight.of(sample[name]).cast(model.dtype(name)).array()
                yield feedback.note(session.run(sample))
        except RuntimeFailure as error:
            raise CandidateError(f"it fails to run: {error}") from error
