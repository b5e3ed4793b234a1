"""Move a model to a newer opset."""

from dataclasses import replace

import onnx
import onnx.version_converter

from precfix.errors import InputError, first_line
from precfix.graph.export import is_large, skeleton
from precfix.graph.infer import infer
from precfix.graph.model import Model
from precfix.graph.parse import from_proto


def upgrade(model: Model, opset: int, purpose: str) -> Model:
    if model.opset >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(skeleton(model), opset)
    except Exception as error:  # the converter raises whatever its C++ does
        raise InputError(
            f"The model has opset {model.opset}, {purpose} needs {opset}, and ONNX cannot convert "
            f"it ({first_line(error)}). Export the model with opset {opset} or later."
        ) from error
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed)
    held = {name: weight for name, weight in model.weights.items() if is_large(weight)}
    return infer(replace(from_proto(proto, held=held), interface=model.interface))
