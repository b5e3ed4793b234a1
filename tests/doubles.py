"""A back end that stands in for a GPU, so that the search on engines can be tested anywhere."""

from dataclasses import replace

import numpy as np

from precfix.backends.base import Build
from precfix.backends.emulator import Emulator
from precfix.errors import CandidateError
from precfix.model.graph.model import make_node
from precfix.model.graph.operators import COMPUTE_BOUND
from precfix.model.graph.weights import FLOAT, Weight
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.repairs.partition import Partition
from precfix.results import Environment, Latency
from precfix.workflow.machine import Machine
from precfix.workflow.session import Session

FAKE_GPU = Environment(
    machine="x86_64",
    module="tensorrt",
    version="10.3.0",
    gpu_present=True,
    gpu="Stand-in",
    builds=True,
    runs=True,
)


class FakeEngines:
    """A back end that computes as the emulator does, apart from the faults that a test injects.

    `broken(plan)` is the relative error added to a plan's outputs, and `noisy(plan)` is how many
    runs in five get a small extra error. `unbuildable(plan)` makes the build fail.
    `milliseconds(plan)` is the engine's latency, and `layer_times(candidate)` that of each node.
    `refused` lists the nodes that the builder keeps off DLA, in addition to the documented ones.
    """

    name = "tensorrt"
    parallel_builds = 1

    def __init__(
        self,
        folder,
        broken=None,
        noisy=None,
        unbuildable=None,
        milliseconds=None,
        refused=(),
        layer_times=None,
    ):
        self._noisy, self._refused = noisy or (lambda plan: False), set(refused)
        self._rng = np.random.default_rng(0)
        self._layer_times = layer_times or (lambda candidate: {})
        self.plans = []
        self.timings = 0
        self._folder = folder
        self._broken = broken or (lambda plan: False)
        self._unbuildable = unbuildable or (lambda plan: False)
        self._milliseconds = milliseconds or (lambda plan: 1 + 0.05 * len(plan.fp32_nodes))

    def install(self, monkeypatch, environment=FAKE_GPU):
        monkeypatch.setattr(Machine, "environment", environment)
        monkeypatch.setattr(Session, "tensorrt", lambda session, layer_times: self)
        return self

    def key(self, candidate):
        return f"fake-{candidate.fingerprint}"

    def engine_file(self, candidate):
        return self._folder / f"{self.key(candidate)}.engine"

    def timings_file(self, candidate):
        return None

    def built(self, candidate):
        if not self.engine_file(candidate).exists():
            return None
        plan = candidate.plan
        on_gpu = self._refused | plan.pinned | {node.name for node in plan.gpu_nodes}
        if plan.device != "dla":
            return Build(1.0, 64)
        model = candidate.structure.model
        on_gpu |= dla_refusals(model, plan.platform).keys()
        on_dla = [part.nodes for part in Partition(model, {}).on_dla(on_gpu)]
        return Build(1.0, 64, sorted(on_gpu), len(on_dla), on_dla=on_dla)

    def build(self, candidate):
        if not self.built(candidate):
            self.plans.append(candidate.plan)
            if self._unbuildable(candidate.plan):
                raise CandidateError("the builder crashed")
            self.engine_file(candidate).write_text(repr(candidate.plan))
        return self.built(candidate)

    def outputs(self, candidate, samples, indices):
        self.build(candidate)
        distinct = sorted(set(indices))
        runs = dict(zip(distinct, self.compute(candidate, samples, distinct), strict=True))
        for index in indices:
            jolt = self._rng.random() < 0.2 * self._noisy(candidate.plan)
            factor = (1 - self._broken(candidate.plan)) * (1.004 if jolt else 1)
            yield {
                k: v if factor == 1 else np.nan_to_num(v) * factor for k, v in runs[index].items()
            }

    def compute(self, candidate, samples, indices):
        return Emulator(candidate.plan.platform).outputs(candidate, samples, indices)

    def layer_times(self, candidate, samples, index):
        return self._layer_times(candidate)

    def time(self, candidates, samples, index):
        self.timings += 1
        return [Latency(self._milliseconds(candidate.plan), 0.001) for candidate in candidates]


def with_tf32(model):
    """Round the operands of each Conv or GEMM layer to 11 bits, as TF32 kernels do."""
    weights = {"tf32": Weight.of(np.float32(2**13 + 1))}

    def rule(node):
        if node.op in COMPUTE_BOUND and model.dtype(node.outputs[0]) == FLOAT:
            rounded = [f"{node.name}/tf32/{index}" for index in (0, 1)]
            for tensor, name in zip(node.inputs, rounded, strict=False):
                yield make_node("Mul", [tensor, "tf32"], f"{name}a")
                yield make_node("Sub", [f"{name}a", tensor], f"{name}b")
                yield make_node("Sub", [f"{name}a", f"{name}b"], name)
            node = replace(node, inputs=(*rounded, *node.inputs[2:]))
        yield node

    return replace(model, graph=model.graph.expand(rule), weights={**model.weights, **weights})


class Tf32Engines(FakeEngines):
    def install(self, monkeypatch, environment=FAKE_GPU):
        return super().install(monkeypatch, replace(environment, module="tensorrt_rtx"))
