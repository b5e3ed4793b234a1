"""Emulate DLA's documented overflow behaviour: it saturates where a GPU gives Inf."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.operators import FIRST_WITH_CLIP_INPUTS
from precfix.model.graph.weights import Weight
from precfix.targets.formats import FP16


def saturating(model: Model, on_gpu: Collection[str]) -> Model:
    """Clip each FP16 output of a node on DLA, which turns Inf into the largest finite value."""
    names, values = Names.beside(model), dict(model.values)
    bounds = {"min": -FP16.largest, "max": FP16.largest}
    limits = {names.fresh(key): Weight.of(np.array(v, np.float16)) for key, v in bounds.items()}
    as_inputs = model.opset >= FIRST_WITH_CLIP_INPUTS

    def rule(node: Node) -> Iterator[Node]:
        reduced = [name for name in node.outputs if model.dtype(name) == FP16.onnx_type]
        raw = {} if node.name in on_gpu else {name: names.fresh(f"{name}/raw") for name in reduced}
        yield replace(node, outputs=tuple(raw.get(name, name) for name in node.outputs))
        for name, source in raw.items():
            values[source] = Value(FP16.onnx_type)
            clip = make_node(
                "Clip", [source, *(limits if as_inputs else ())], name, names.fresh(name)
            )
            yield clip if as_inputs else clip.with_attributes(**bounds)

    graph = model.graph.expand(rule)
    return replace(model, graph=graph, values=values, weights={**model.weights, **limits})
