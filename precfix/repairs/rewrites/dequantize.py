"""Remove the Q/DQ nodes from a quantized model. Unlike other rewrites, this changes its outputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import Steps
from precfix.model.graph.model import Model, Node
from precfix.model.runtime.session import CpuSession, fragment
from precfix.plan import Bounds
from precfix.repairs.rewrites.matching import Editor


def is_quantized(model: Model) -> bool:
    return any(node.kind == "DequantizeLinear" for node in model.nodes.values())


def quantizer_before(model: Model, node: Node) -> Node | None:
    """Return the Q before a DQ, if both have constant scales."""
    source = model.producers.get(node.inputs[0]) if node.kind == "DequantizeLinear" else None
    if not source or source.kind != "QuantizeLinear":
        return None
    settings = (*node.inputs[1:], *source.inputs[1:])
    return source if all(name in model.weights for name in settings if name) else None


def quantizer_limits(model: Model, quantizer: Node) -> tuple[float, float] | None:
    """Return the smallest and largest value that a per-tensor quantizer can represent."""
    step, given = model.scalar(quantizer.inputs[1]), any(quantizer.inputs[2:])
    zero = model.weights[quantizer.inputs[2]].array() if given else np.zeros((), np.uint8)
    if step is None or zero.dtype.kind not in "iu":
        return None
    whole = np.iinfo(zero.dtype)
    return (whole.min - zero.item()) * step, (whole.max - zero.item()) * step


def ranges_from_zero(model: Model) -> dict[str, Bounds]:
    """Return the range of each activation whose quantizer starts at 0, and so acts as a Relu."""
    quantizers = filter(None, (quantizer_before(model, node) for node in model.nodes.values()))
    limits = {each.inputs[0]: quantizer_limits(model, each) for each in quantizers}
    return {k: Bounds(*v) for k, v in limits.items() if v and not v[0] and k not in model.weights}


def clipping_quantizers(editor: Editor) -> Model:
    """Remove each Q/DQ, and clip where its range starts at 0, as plans of release 0.2.0 expect."""
    return without_quantizers(editor, ranges_from_zero(editor.model))


def without_quantizers(editor: Editor, activations: Mapping[str, Bounds]) -> Model:
    """Remove each Q/DQ, and restore the `activations` that the quantizer had merged into them."""
    model, sources = editor.model, dict[str, str]()

    def replacement(node: Node) -> list[Node] | None:
        steps, quantizer = Steps(editor, node), quantizer_before(model, node)
        if quantizer:
            source = sources.get(quantizer.inputs[0], quantizer.inputs[0])
            if (limits := activations.get(quantizer.inputs[0])) == Bounds(min=0):
                return steps.end("Relu", source)
            if limits:
                bounds = (
                    "" if x is None else steps.constant("bound", np.array(x, np.float32))
                    for x in (limits.min, limits.max)
                )
                return steps.end("Clip", source, *bounds)
        elif node.kind == "DequantizeLinear" and model.weights.keys() >= set(node.needs):
            (values,) = (
                CpuSession(fragment(model, (node,), {}), threads=1, lean=True).run({}).values()
            )
            source = steps.constant("weight", values)
        elif sources.keys().isdisjoint(node.inputs):
            return None
        else:
            return [replace(node, inputs=tuple(sources.get(name, name) for name in node.inputs))]
        sources[node.outputs[0]] = source
        return steps.end("Identity", source)  # in case it is an output or a subgraph reads it

    return editor.finish(replacement)
