"""Run a model's plugins in an FP32 engine, since the CPU cannot compute them."""

from dataclasses import replace
from pathlib import Path

from precfix.backends.base import Candidate, FixedModel
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError, CandidateError, InputError
from precfix.model.graph.model import Value
from precfix.model.graph.plugins import plugin_nodes, recorded_results
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.samples.store import SampleSet


def with_plugin_results(
    structure: Structure, samples: SampleSet, backend: TensorRTBackend, folder: Path
) -> SampleSet:
    """Add the plugins' FP32 outputs to each sample.

    The rest of the model can then run on the CPU, where every tensor can be observed.
    """
    plugins = plugin_nodes(structure.model)
    if nested := [node for node in plugins if node not in structure.model.graph.nodes]:
        raise InputError(
            f"The plugin layer '{nested[0].name}' is inside an If or a loop, where its outputs "
            "cannot be read. Move it to the top level of the model."
        )
    fp32 = Candidate(structure, Plan("fp32")).model
    results = {k: v for node in plugins for k, v in recorded_results(node).items()}
    types = {
        name: Value(structure.model.dtype(name)) for name in results if name not in fp32.interface
    }
    graph = replace(fp32.graph, outputs=(*fp32.graph.outputs, *types))
    marked = FixedModel(replace(fp32, graph=graph, interface={**fp32.interface, **types}))
    try:
        runs = enumerate(backend.outputs(marked, samples, range(len(samples))))
        joined = (
            (
                samples.labels[index],
                {**samples.get(index), **{key: run[name] for name, key in results.items()}},
            )
            for index, run in runs
        )
        return SampleSet(joined, folder, random=samples.random)
    except CandidateError as error:
        raise BackendError(
            f"The FP32 engine that computes the outputs of '{plugins[0].name}' ({plugins[0].op}) "
            f"failed: {error}. Load the library that provides it with --plugin."
        ) from error
