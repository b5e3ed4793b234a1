"""Predict an engine on the CPU: compute in FP32, and round each tensor that is typed narrow.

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
from precfix.graph.weights import FLOAT, NARROW, Array, Weight
from precfix.normalize.types import retype
from precfix.repairs.placement import with_inserted
from precfix.runtime.session import RuntimeFailure, Session
from precfix.samples.store import SampleSet
from precfix.samples.streams import Feedback

# These return only values that they were given, which are rounded already.
_EXACT = MOVEMENT | {"Relu", "Neg", "Abs", "Max", "Min", "MaxPool", "If", "Loop", "Scan"}


def rounding_twin(model: Model) -> Model:
    """An FP32 model that rounds wherever `model` stores a narrow tensor."""
    names = Names.beside(model)

    def with_rounding(node: Node) -> Iterator[Node]:
        narrow = [name for name in node.outputs if model.dtype(name) in NARROW]
        wide = {} if node.kind in _EXACT else {n: names.fresh(f"{n}/exact") for n in narrow}
        yield replace(node, outputs=tuple(wide.get(name, name) for name in node.outputs))
        for name, exact in wide.items():
            rounded = names.fresh(f"{name}/rounded")
            yield make_node("Cast", [exact], rounded, to=model.dtype(name))
            yield make_node("Cast", [rounded], name, names.fresh(name), to=FLOAT)

    widened = with_exact_activations(model)
    return replace(widened, graph=widened.graph.expand(with_rounding))


def with_exact_activations(model: Model) -> Model:
    """An FP32 model that keeps only the rounding of the weights."""
    weights = {k: w.cast(FLOAT) if w.dtype in NARROW else w for k, w in model.weights.items()}
    return replace(retype(replace(model, weights={}), NARROW, FLOAT), weights=weights)


def with_exact_weights(model: Model) -> Model:
    """A model for the emulator alone, which keeps only the rounding of the activations."""
    narrow = {name: weight for name, weight in model.weights.items() if weight.dtype in NARROW}
    exact = {name: replace(weight, types=()).cast(FLOAT) for name, weight in narrow.items()}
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
        """Return the model's twin, and forget the weights that it does not share."""
        twin = rounding_twin(without_plugins(model))
        self._arrays = {w: self._arrays[w] for w in twin.weights.values() if w in self._arrays}
        return twin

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
            session = Session(self.prepare(model), materialize=self.materialize)
            feedback = Feedback(samples)
            for index in indices:
                sample = {**samples.get(index), **feedback.state_for(index)}
                for name in (name for name in model.graph.inputs if model.dtype(name) in NARROW):
                    sample[name] = Weight.of(sample[name]).cast(model.dtype(name)).array()
                yield feedback.note(session.run(sample))
        except RuntimeFailure as error:
            raise CandidateError(f"it fails to run: {error}") from error
