"""Prevent a non-INT8 Conv from being fused with its SiLU in a build that allows INT8.

TensorRT 8.5 fuses the two even if their tensors have no dynamic ranges. For some shapes it then
finds no kernel, and the build fails. A Relu after the Sigmoid prevents the fusion and changes no
value. Other activations, and a SiLU after Gemm or ConvTranspose, are not affected.
"""

from collections.abc import Collection, Iterator

from precfix.model.graph.model import Model, Node
from precfix.model.legalize.rounds import LegalizationRule, Legalized, with_rules

# With constant operands, the builder folds these into the Conv before them.
_FOLDED = ("BatchNormalization", "Add", "Mul")


def with_silus_unfused(model: Model, int8: Collection[str]) -> Legalized:
    """Add a Relu to the gate of each SiLU that follows a Conv whose name is not in `int8`."""

    def rules(model: Model) -> Iterator[tuple[Node, LegalizationRule]]:
        for node in model.nodes.values():
            conv = _conv_before(model, node.inputs[0]) if _is_silu_gate(model, node) else None
            if conv and conv.name not in int8:
                yield node, lambda steps: steps.end("Relu", steps.add("Sigmoid", steps.x))

    return with_rules(model, rules)


def _is_silu_gate(model: Model, node: Node) -> bool:
    readers = model.uses(node.outputs[0]) if node.kind == "Sigmoid" else ()
    return any(reader.kind == "Mul" and node.inputs[0] in reader.inputs for reader, _ in readers)


def _conv_before(model: Model, tensor: str) -> Node | None:
    node = model.producers.get(tensor)
    if not node or node.kind == "Conv":
        return node
    computed = model.computed_inputs(node)
    return _conv_before(model, computed[0]) if node.kind in _FOLDED and len(computed) == 1 else None
