"""The interface between the search and a back end, and the candidates that a back end measures."""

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
    """A model that is measured as it is, without applying a plan."""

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
        """Whether the plan needs full FP32 precision in a layer that could otherwise use TF32."""
        nodes = self.structure.model.nodes
        return any(nodes[name].kind in WITH_TF32 for name in self.plan.nodes_in(Precision.FP32))

    def allows_tf32(self, typing: str) -> bool:
        """Whether to set the builder's TF32 flag.

        The flag applies to all FP32 Conv and GEMM layers at once. Under weak typing it also speeds
        up the layers that the builder itself chooses to keep in FP32.
        """
        plan = self.plan
        if self.forbids_tf32:
            return False
        reduced = plan.device == "dla" or not plan.pinned.issuperset(self.structure.precisions.free)
        return bool(plan.nodes_in(Precision.TF32)) or (typing == "weak" and reduced)


@dataclass(frozen=True)
class Build:
    """The record of one built engine.

    For a DLA build, three fields come from the engine inspector. `on_gpu` lists the nodes that do
    not run on DLA, whether by plan or by GPU fallback. `loadables` is the number of DLA loadables,
    and `on_dla` lists the nodes of each one.
    """

    seconds: float
    bytes: int
    on_gpu: Sequence[str] | None = None
    loadables: int | None = None
    warnings: Sequence[str] = ()  # for example, an ignored precision constraint
    types: EngineTypes | None = None
    on_dla: Sequence[Sequence[str]] = ()


class Backend(Protocol):
    """Something that can run a candidate: the emulator, or TensorRT."""

    @property
    def name(self) -> str:
        """The string "emulator" for predictions, and any other name for real engines."""

    def key(self, candidate: Subject) -> str:
        """Return a cache key for the candidate's results, or raise CandidateError.

        Candidates with equal keys must give equal results, also in a later run of precfix.
        """

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        """Yield each sample's outputs, or raise CandidateError. The caller may stop early."""


class EngineBackend(Backend, Protocol):
    """A back end that builds real engines, and can time them."""

    @property
    def parallel_builds(self) -> int:
        """How many candidates may be built at once."""

    def built(self, candidate: Subject) -> Build | None:
        """Return the engine's record, or None if the engine has not been built yet."""

    def build(self, candidate: Subject) -> Build:
        """Build the engine unless it exists, or raise CandidateError."""

    def layer_times(
        self, candidate: Subject, samples: SampleSet, index: int
    ) -> Mapping[str, float]:
        """Return the time in milliseconds of each node that can be traced to an engine layer."""

    def time(
        self, candidates: Sequence[Subject], samples: SampleSet, index: int
    ) -> list[Latency | None]:
        """Time built engines against each other on one sample. A failed engine gives None."""
