"""Find patterns in an FP32 model, for the rewrites."""

from collections.abc import Callable, Collection
from dataclasses import replace

from precfix.model.graph.edit import Changes, Edit, Replacement
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT, Array
from precfix.model.normalize.infer import infer

RewriteRule = Callable[["Editor", Node], Changes]


class Editor(Edit):
    """An `Edit` with methods for pattern matching, which infers shapes again after each change."""

    def __init__(self, model: Model, overlooked: Collection[str] = ()) -> None:
        """Prepare to edit a model.

        Operators in `overlooked` do not count among a tensor's readers.
        """
        super().__init__(model)
        self._overlooked = overlooked

    def on(self, model: Model, overlooked: Collection[str] = ()) -> "Editor":
        """Make an editor for another version of the model, which shares this one's refusals."""
        other = Editor(model, overlooked)
        other.refusals = self.refusals
        return other

    def origin(self, tensor: str) -> str:
        """Return the tensor's source, looking through FP32 Identity and Cast nodes."""
        while (node := self.model.producers.get(tensor)) and self._is_transparent(node):
            tensor = node.inputs[0]
        return tensor

    def _is_transparent(self, node: Node) -> bool:
        same_type = node.inputs and self.model.dtype(node.inputs[0]) == FLOAT
        return bool(same_type) and node.kind in ("Identity", "Cast") and self.is_fp32(node)

    def is_fp32(self, node: Node) -> bool:
        return self.model.dtype(node.outputs[0]) == FLOAT

    def made_by(self, tensor: str, *kinds: str) -> Node | None:
        """Return the node that produces the tensor, if its operator is one of `kinds`."""
        node = self.model.producers.get(self.origin(tensor))
        return node if node and node.kind in kinds else None

    def sole_reader(self, tensor: str, *kinds: str) -> Node | None:
        """Return the only node that reads the tensor, if its operator is one of `kinds`."""
        uses = [use for use in self.model.uses(tensor) if use[0].kind not in self._overlooked]
        if len(uses) != 1 or tensor in self.model.interface:
            return None
        node = uses[0][0]
        if self._is_transparent(node):
            return self.sole_reader(node.outputs[0], *kinds)
        return node if node.kind in kinds else None

    def with_constant(self, node: Node | None) -> tuple[str, Array] | None:
        """Split a node's two inputs into the computed one and the constant."""
        for variable, constant in either_way(node):
            if constant in self.model.weights and variable not in self.model.weights:
                return variable, self.model.weights[constant].array()
        return None

    def rank(self, tensor: str) -> int | None:
        shape = self.model.value(tensor).shape
        return None if shape is None else len(shape)

    def axes(self, reduction: Node) -> list[int] | None:
        """Return a reduction's axes, or None if they are not given or not constant."""
        if len(reduction.inputs) > 1 and reduction.inputs[1]:
            given = self.model.weights.get(reduction.inputs[1])
            return None if given is None else [int(axis) for axis in given.array().reshape(-1)]
        return list(reduction.attribute("axes", [])) or None

    def finish(self, replacement: Replacement) -> Model:
        """Apply the replacements, and infer types and shapes again."""
        changed = super().finish(replacement)
        return (
            changed if changed is self.model else infer(replace(changed, values=self.model.values))
        )


def for_each_node(rule: RewriteRule) -> Callable[[Editor], Model]:
    """Make a rewrite of a whole model from a rule for one node."""
    return lambda editor: editor.apply(rule)


def either_way(node: Node | None) -> list[tuple[str, str]]:
    """Return a commutative node's two inputs in both orders."""
    if node is None or len(node.inputs) != 2:
        return []
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]
