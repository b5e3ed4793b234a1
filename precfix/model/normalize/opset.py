"""Upgrade a model to a newer opset."""

from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx.version_converter

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model, Node, is_standard
from precfix.model.normalize.infer import infer
from precfix.model.onnx_io.export import is_large, skeleton
from precfix.model.onnx_io.limits import all_nodes
from precfix.model.onnx_io.parse import from_proto

# ONNX's converter rejects unknown operators in the default domain but skips other domains, so
# plugins are moved to this one while it runs.
_PLUGIN_DOMAIN = "precfix.plugins"


def upgrade(model: Model, opset: int, purpose: str) -> Model:
    """Convert a model to at least `opset`. `purpose` tells, in an error, what needs that opset."""
    if model.opset >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(skeleton(_plugins_apart(model)), opset)
    except Exception as error:  # the converter raises whatever its C++ does
        raise InputError(
            f"The model has opset {model.opset}, but {purpose} needs {opset}, and ONNX cannot "
            f"convert it ({first_line(error)}). Export the model with opset {opset} or later."
        ) from error
    for node in all_nodes(proto.graph.node):
        node.domain = "" if node.domain == _PLUGIN_DOMAIN else node.domain
    imports = [(o.domain, o.version) for o in proto.opset_import if o.domain != _PLUGIN_DOMAIN]
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in imports)
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed)
    held = {name: weight for name, weight in model.weights.items() if is_large(weight)}
    upgraded = from_proto(proto, held=held).pruned()
    return infer(replace(upgraded, interface=model.interface, reduced_nodes=model.reduced_nodes))


def _plugins_apart(model: Model) -> Model:
    def rule(node: Node) -> Iterator[Node]:
        yield (
            node
            if node.domain or is_standard(node.op, "")
            else replace(node, domain=_PLUGIN_DOMAIN)
        )

    header = onnx.ModelProto()
    header.CopyFrom(model.header)
    header.opset_import.add(domain=_PLUGIN_DOMAIN, version=1)
    return replace(model, graph=model.graph.expand(rule), header=header)
