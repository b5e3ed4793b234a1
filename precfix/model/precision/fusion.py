"""Predict which nodes TensorRT fuses into one kernel.

Two rules say what joins a layer's kernel. `fused_groups` decides where Q/DQ goes, so it accepts
only the patterns that TensorRT is known to fuse in INT8. `pointwise_fusions` only serves the time
estimate, and accepts any chain of pointwise nodes.
"""

from collections.abc import Collection, Iterator

from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND, CONVS

# The activations that an INT8 kernel can apply to its own result.
FUSED_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip")
_WITH_EPILOGUE = CONVS | {"Gemm", "MatMul"}
POINTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "BatchNormalization", "Identity", "Erf", "Gelu"}
    | {"Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Mish", "Elu", *FUSED_ACTIVATIONS}
)
_MOST_NODES_TO_SOFTMAX = 8


def fused_groups(model: Model, names: Collection[str], *, on_dla: bool) -> list[list[Node]]:
    """Divide the named nodes into the groups that run as one INT8 kernel, in graph order.

    No tensor inside a group is quantized. If two Convs feed one Add, the later Conv is fused with
    the Add, and reads the other's output as its residual input.
    """
    nodes = [node for node in model.nodes.values() if node.name in names]
    ungrouped, tails = set(names), dict[str, list[Node]]()
    for head in reversed(nodes):
        if head.kind in _WITH_EPILOGUE or (on_dla and head.kind == "Add"):
            tails[head.name] = list(_epilogue(model, head, ungrouped, on_dla))
            ungrouped -= {head.name, *(node.name for node in tails[head.name])}
    heads = (node for node in nodes if node.name in ungrouped or node.name in tails)
    return [[head, *tails.get(head.name, ())] for head in heads]


def _epilogue(model: Model, last: Node, ungrouped: Collection[str], on_dla: bool) -> Iterator[Node]:
    """Yield the nodes that are fused after a layer: its bias, a residual Add and an activation.

    Only a Conv on the GPU is fused with a residual Add, and DLA fuses fewer activations.
    """

    def readers(*ops: str) -> list[Node]:
        found = [node for node, _ in model.uses(last.outputs[0])]
        fused = all(node.name in ungrouped and node.kind in ops for node in found)
        return found if fused and last.outputs[0] not in model.interface else []

    takes_shortcut = last.kind == "Conv" and not on_dla
    while len(found := readers("Add", "Mul", "BatchNormalization")) == 1:
        if len(given := model.computed_inputs(found[0])) > 1:
            alike = len({model.value(name).static_shape for name in given}) == 1
            if not (takes_shortcut and alike and found[0].op == "Add"):
                return
            yield (last := found[0])
            break
        yield (last := found[0])
    if len(found := readers(*FUSED_ACTIVATIONS)) == 1:
        yield (last := found[0])
        # The QuantizeLinear after such a Min saturates, which makes the Min redundant.
        if not on_dla and len(found := readers("Min")) == 1 and least_bound(model, found[0]):
            yield found[0]
    elif not on_dla and [node.op for node in readers("Sigmoid", "Mul")] == ["Sigmoid", "Mul"]:
        gate, mul = readers("Sigmoid", "Mul")
        if [node for node, _ in model.uses(gate.outputs[0])] == [mul]:
            yield from (gate, mul)


def least_bound(model: Model, node: Node | None) -> float | None:
    """Return the smallest value in a Min's constant second input, or None for any other node."""
    if not node or node.kind != "Min" or len(node.inputs) != 2:
        return None
    bounds = model.weights.get(node.inputs[1])
    return float(bounds.array().min()) if bounds and bounds.size else None


def boundary(model: Model, group: list[Node]) -> Iterator[tuple[Node, int]]:
    """Yield each node and input index at which a group reads a float activation from outside."""
    inner = {name for node in group for name in node.outputs}
    for node in group:
        for slot, name in enumerate(node.inputs):
            if model.is_float(name) and name not in model.weights and name not in inner:
                yield node, slot


def nodes_among_convs(model: Model) -> set[str]:
    """Find the Convs, and the other nodes that work on their feature maps.

    There TensorRT runs library kernels, and a change of type needs a kernel of its own. Elsewhere
    it generates kernels that contain whole chains of nodes, with the Casts between them.
    """
    found: set[str] = set()
    for node in model.nodes.values():
        follows = node.kind not in COMPUTE_BOUND and any(
            model.producers[name].name in found
            for name in node.inputs
            if name in model.producers and len(model.value(name).shape or "????") > 3
        )
        if node.kind in CONVS or follows:
            found.add(node.name)
    return found


def pointwise_fusions(model: Model, heads: Collection[str]) -> dict[str, str]:
    """Map each pointwise node among Convs to the node whose kernel it joins.

    A node joins a kernel if that kernel computes all its non-constant inputs. Only the nodes in
    `heads` can start such a kernel. A constant for each channel makes a node a layer of its own,
    unless the node is its input's only reader, and so can be folded into the weights.
    """
    among_convs, joined = nodes_among_convs(model), dict[str, str]()
    for node in (n for n in model.nodes.values() if n.name in among_convs):
        computed = model.computed_inputs(node)
        by_channel = any(model.weights[x].size > 1 for x in node.inputs if x in model.weights)
        if by_channel and any(len(model.uses(name)) > 1 for name in computed):
            continue
        producers = map(model.producers.get, computed)
        kernels = {joined.get(each.name, each.name) if each else "" for each in producers}
        if node.kind in POINTWISE and len(kernels) == 1 and (head := kernels.pop()) in heads:
            joined[node.name] = head
    return joined


def in_attention(model: Model, matmul: Node) -> bool:
    """Whether a MatMul of two activations feeds or reads a Softmax, and so is fused with it."""
    return any(_softmaxes(model, matmul, after=after) for after in (False, True))


def attention_pairs(model: Model) -> dict[str, str]:
    """Map the second MatMul of each attention block to the first, which computes the scores."""
    nodes = model.graph.nodes
    first = {name: node.name for node in nodes for name in _softmaxes(model, node, after=True)}
    return {
        node.name: first[name]
        for node in nodes
        for name in _softmaxes(model, node, after=False)
        if name in first
    }


def _softmaxes(model: Model, matmul: Node, *, after: bool) -> list[str]:
    """Return the Softmax nodes that closely follow or precede a MatMul of two activations."""
    if matmul.kind != "MatMul" or matmul.inputs[1] in model.weights:
        return []
    nodes = [matmul]
    for _ in range(_MOST_NODES_TO_SOFTMAX):
        readers = (reader for node in nodes for reader, _ in model.uses(node.outputs[0]))
        makers = (model.producers.get(node.inputs[0]) for node in nodes if node.inputs)
        nodes = [n for n in (readers if after else makers) if n and n.kind not in COMPUTE_BOUND]
        if found := [node.name for node in nodes if node.kind == "Softmax"]:
            return found
    return []
