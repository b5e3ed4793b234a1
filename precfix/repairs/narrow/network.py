"""Put narrow products into a model, with as few passes over the tensors between them as may be.

Writing a large tensor in FP32 and reading it again to make its pair takes longer than the Convs.
So a small Conv that ends in a Relu writes the pair itself, and a residual stream is kept as a pair.
"""

from collections.abc import Collection, Sequence
from functools import reduce

from precfix.graph.edit import Edit, Steps
from precfix.graph.model import Model, Node
from precfix.graph.weights import FLOAT
from precfix.repairs.narrow.choice import (
    adds_equal_shapes,
    is_cheap_to_repeat,
    is_strided,
    joined_convs,
    splits_for_free,
)
from precfix.repairs.narrow.pairs import halved, pair_from_copies, pair_of, restored
from precfix.repairs.narrow.parts import summed
from precfix.repairs.narrow.product import Product, channel_parts


def with_narrow_products(model: Model, narrow: Collection[str], split: Collection[str]) -> Model:
    """`narrow` are Convs in FP32, and those of them in `split` get twice the terms."""
    network = _Network(model, narrow, split)
    return network.edit.finish(network.replacement)


class _Network:
    def __init__(self, model: Model, narrow: Collection[str], split: Collection[str]) -> None:
        self.edit, self._model, self._narrow, self._split = Edit(model), model, narrow, split
        computed = {name for node in model.nodes.values() for name in node.outputs}
        self._paired = computed.intersection(model.nodes[name].inputs[0] for name in split)
        self._pairs: dict[str, str] = {}

    def replacement(self, node: Node) -> list[Node] | None:
        """A pair follows its tensor at once, so that it is in scope wherever that is."""
        steps, after = Steps(self.edit, node), Steps(self.edit, node)
        result = self._result(steps)
        for tensor in filter(self._paired.__contains__, node.outputs):
            self._pairs[tensor] = self._pair_from_conv(after) or pair_of(after, tensor)
        own = steps.end("Identity", result) if result else [node]
        return [*own, *after.nodes] if result or after.nodes else None

    def _result(self, steps: Steps) -> str | None:
        if convs := self._convs_of(steps.node):
            shape = self._model.value(steps.node.outputs[0]).static_shape
            return summed(steps, self._product(steps, convs), shape)
        shortcut = self._shortcut(steps.node)
        return self._onto_pair(steps, *shortcut) if shortcut else None

    def _convs_of(self, node: Node) -> list[Node]:
        """The narrow Convs whose sum is the node's result."""
        if node.name in self._narrow:
            return [node]
        return joined_convs(self._model, node, self._narrow)

    def _product(self, steps: Steps, convs: Sequence[Node]) -> Product:
        def alone(conv: Node) -> Product:
            source = conv.inputs[0]
            if conv.name not in self._split:
                return Product.of(steps, conv, halved(steps, source), paired=False)
            pair = self._pairs.get(source) or pair_of(steps, source)
            return Product.of(steps, conv, pair, paired=True)

        return reduce(lambda first, second: first.plus(steps, second), map(alone, convs))

    def _maker_for_one(self, tensor: str) -> Node | None:
        """The node that makes a tensor, if that has one reader and no other use."""
        alone = len(self._model.uses(tensor)) == 1 and tensor not in self._model.interface
        return self._model.producers.get(tensor) if alone else None

    def _shortcut(self, node: Node) -> tuple[Node, str] | None:
        """A widening Conv, and the paired tensor to which the node adds its result."""
        if not adds_equal_shapes(self._model, node):
            return None
        for branch, stream in node.inputs, node.inputs[::-1]:
            conv = self._maker_for_one(branch)
            if conv and conv.name in self._narrow and stream in self._paired:
                return (conv, stream) if splits_for_free(self._model, conv) else None
        return None

    def _onto_pair(self, steps: Steps, conv: Node, stream: str) -> str:
        """The branch's sum is rounded to FP16, but the stream is not.

        The Concat keeps TensorRT from fusing the Add into the Conv, which would then write FP32.
        """
        product = self._product(steps, [conv])
        joined = steps.add("Concat", self._pairs[stream], product.in_fp16(steps), axis=1)
        wide = steps.add("Cast", joined, to=FLOAT)
        first, second, branch = channel_parts(steps, wide, 3, product.bias_shape[0])
        return steps.add("Add", product.with_bias(steps, branch), restored(steps, first, second))

    def _pair_from_conv(self, steps: Steps) -> str | None:
        """For a Relu whose result is needed only as a pair."""
        relu, model = steps.node, self._model
        maker = self._maker_for_one(relu.inputs[0]) if relu.kind == "Relu" else None
        convs = self._convs_of(maker) if maker else []
        if not convs or not is_cheap_to_repeat(model, convs) or relu.outputs[0] in model.interface:
            return None
        if not all(self._reads_pair(reader) for reader, _ in model.uses(relu.outputs[0])):
            return None
        product = self._product(steps, convs)
        copies = steps.add("Relu", product.twice().in_fp32(steps))
        return pair_from_copies(steps, copies, product.bias_shape)

    def _reads_pair(self, node: Node) -> bool:
        """A strided Conv's Pad and Slices would be fused with the steps that make the pair."""
        return (node.name in self._split and not is_strided(node)) or bool(self._shortcut(node))
