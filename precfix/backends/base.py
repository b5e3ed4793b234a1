"""What the search asks of a back end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from precfix.model.graph.model import Model
from precfix.model.graph.operators import WITH_TF32
from precfix.model.onnx_io.export import fingerprint
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.repairs.convert import convert
from precfix.results import EngineTypes, Latency
from precfix.samples.store import SampleSet
from precfix.storage.cache import digest
from precfix.targets.precision import Precision


class Subject(Protocol):
    """A strongly typed model to measure."""

    @property
    def model(self) -> Model: ...

    @property
    def fingerprint(self) -> str: ...


@dataclass(frozen=True, eq=False)
class FixedModel:
    """A model that is measured as it was found."""

    model: Model

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.model)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plan, and the model that it applies to."""

    structure: Structure
    plan: Plan

    @cached_property
    def model(self) -> Model:
        return convert(self.structure, self.plan)

    @cached_property
    def fingerprint(self) -> str:
        moved = sorted(node.name for node in self.plan.gpu_nodes)
        return digest(fingerprint(self.model), self.plan.device, moved, self.allows_tf32("strong"))

    @property
    def forbids_tf32(self) -> bool:
        nodes = self.structure.model.nodes
        return any(nodes[name].kind in WITH_TF32 for name in self.plan.nodes_in(Precision.FP32))

    def allows_tf32(self, typing: str) -> bool:
        """Whether the builder's TF32 flag is set. It holds for all FP32 products, or for none.

        Under weak typing it also speeds up the layers that the builder itself keeps in FP32.
        """
        plan = self.plan
        if self.forbids_tf32:
            return False
        reduced = plan.device == "dla" or not plan.pinned.issuperset(self.structure.precisions.free)
        return bool(plan.nodes_in(Precision.TF32)) or (typing == "weak" and reduced)


@dataclass(frozen=True)
class Build:
    """The record of one built engine.

    `on_gpu`, `loadables` and `on_dla` are what the engine's inspector says of a build for DLA.
    `on_gpu` has the model's nodes that do not run on DLA, whether by plan or by fallback. `on_dla`
    has those of each loadable.
    """

    seconds: float
    bytes: int
    on_gpu: Sequence[str] | None = None
    loadables: int | None = None
    warnings: Sequence[str] = ()  # for the user, such as a pin that the engine did not honour
    types: EngineTypes | None = None
    on_dla: Sequence[Sequence[str]] = ()


class Backend(Protocol):
    @property
    def name(self) -> str:
        """ "emulator" for a prediction, anything else for real engines."""

    def key(self, candidate: Subject) -> str:
        """Equal keys promise equal results, on any later run too. It may raise CandidateError."""

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        """Yield each sample's outputs, or raise CandidateError. The caller may stop early."""


class EngineBackend(Backend, Protocol):
    @property
    def parallel_builds(self) -> int:
        """How many candidates may be built at once."""

    def built(self, candidate: Subject) -> Build | None:
        """The engine's record, if it exists already."""

    def build(self, candidate: Subject) -> Build:
        """Build the engine unless it exists, or raise CandidateError."""

    def layer_times(
        self, candidate: Subject, samples: SampleSet, index: int
    ) -> Mapping[str, float]:
        """The milliseconds of each node that the engine's layers can be traced to."""

    def time(
        self, candidates: Sequence[Subject], samples: SampleSet, index: int
    ) -> list[Latency | None]:
        """Time built engines against each other on one sample. None stands for a failure."""
