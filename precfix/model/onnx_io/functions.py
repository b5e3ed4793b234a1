"""Inline local functions, so that each call can have its own ranges, scales and precisions."""

from collections.abc import Iterable

import onnx
import onnx.inliner

from precfix.errors import InputError, first_line
from precfix.model.onnx_io.limits import all_nodes


def inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the local functions. `proto` is changed too."""
    if any(function.attribute_proto for function in proto.functions):
        _Defaults(proto).spell_out(proto.graph.node, frozenset())
    try:
        return onnx.inliner.inline_local_functions(proto, convert_version=True)
    except Exception as error:  # the inliner raises whatever its C++ does
        raise InputError(
            f"The model's local functions cannot be inlined ({first_line(error)}). "
            "Export the model without functions."
        ) from error


class _Defaults:
    """Writes default attribute values into each call, because ONNX's inliner ignores them.

    Whether a nested call needs a default depends on the attributes of its caller. Each function is
    therefore copied once for every set of attributes that it is called without.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._copies: dict[object, str] = {}

    def spell_out(self, nodes: Iterable[onnx.NodeProto], absent: frozenset[str]) -> None:
        for node in list(all_nodes(nodes)):
            key = node.domain, node.op_type, node.overload
            if (function := self._functions.get(key)) is None:
                continue
            for attribute in [a for a in node.attribute if a.ref_attr_name in absent]:
                node.attribute.remove(attribute)
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
            missing = frozenset(function.attribute) - given
            if (key, missing) not in self._copies:
                copy = self._proto.functions.add()
                copy.CopyFrom(function)
                copy.name = self._copies[key, missing] = f"{copy.name}/precfix{len(self._copies)}"
                self.spell_out(copy.node, missing)
            node.op_type = self._copies[key, missing]
