"""What TensorRT's parsers require of the number, shapes and values of inputs and outputs."""

from collections.abc import Iterator, Mapping

from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import CONVS, RECURRENT
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.targets.platforms import NEWEST, Release

_MOST_AXES, _MOST_K = 8, 3840
# The inputs that must be constant, and the first release that also accepts a computed one.
_CONSTANT: Mapping[str, tuple[str, tuple[int, ...], Release]] = {
    "Conv": ("bias", (2,), (8, 4)),
    "ConvTranspose": ("bias", (2,), (8, 5)),
    "CumSum": ("axis", (1,), (10, 8)),
    "InstanceNormalization": ("scale and bias", (1, 2), (10, 0)),
    "Pad": ("list of axes", (3,), (10, 4)),
    "Slice": ("list of axes", (3,), (10, 3)),
    "TopK": ("K", (1,), (8, 6)),
}
# Before this release, the parser mistakes an omitted last input (an empty name) for a tensor.
_COUNTS_INPUTS: Mapping[str, Release] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "Slice", "Squeeze"), NEVER),
    "LayerNormalization": (10, 0),
    "Pad": (8, 5),
}
# The inputs that set the output's shape. They may depend only on integer inputs and constants.
_SET_SHAPES: Mapping[str, tuple[int, ...]] = {
    "Resize": (2,),
    "Upsample": (1,),
    "OneHot": (1,),
    "Range": (0, 1, 2),
}
# How many of the last axes each mode of Resize can interpolate.
_INTERPOLATED = {b"linear": 3, b"cubic": 2}


def operand_refusals(model: Model, node: Node) -> Iterator[Refusal]:
    yield from _of_inputs(model, node)
    yield from _of_outputs(model, node)
    yield from _of_shapes(model, node)
    if node.op == "TopK":
        k = model.scalar(node.inputs[1]) if node.inputs[1:] else node.attribute("k")
        if k and k > _MOST_K:
            what = f"its K is {k:.0f}, and TensorRT supports at most {_MOST_K}"
            remedy = f"Export the model with a K of {_MOST_K} or less, or sort in your program"
            yield Refusal(node, "limit", NEVER, what, remedy)
    if _trains(model, node):
        remedy = "Export the model for inference, as after PyTorch's model.eval()"
        yield Refusal(node, "training", NEVER, "it does not support training mode", remedy)
    if node.op in RECURRENT and node.attribute("direction") == b"bidirectional":
        for name in ("activations", "activation_alpha", "activation_beta"):
            given = node.attribute(name, [])
            if given[: len(given) // 2] != given[len(given) // 2 :] and len(given) % 2 == 0:
                what, remedy = (
                    f"both directions must have the same {name}",
                    "Use one layer for each direction",
                )
                yield Refusal(node, "attribute", NEVER, what, remedy)


def _trains(model: Model, node: Node) -> bool:
    if node.op == "Dropout":
        return any(node.inputs[2:]) and model.scalar(node.inputs[2]) != 0
    return node.op == "BatchNormalization" and bool(node.attribute("training_mode"))


def _of_inputs(model: Model, node: Node) -> Iterator[Refusal]:
    role, slots, until = _CONSTANT.get(node.op, ("", (), NEVER))
    given = (name for slot, name in enumerate(node.inputs) if name and slot in slots)
    if any(name not in model.weights for name in given):
        what, remedy = (
            f"it supports only a constant {role}",
            f"Export the model with a fixed {role}",
        )
        yield Refusal(node, "computed input", until, what, remedy)
    sizes = [name for slot, name in enumerate(node.inputs) if slot in _SET_SHAPES.get(node.op, ())]
    if sizes and model.downstream(filter(model.is_float, model.graph.inputs)).intersection(sizes):
        what = "an output's shape must not depend on the values of a float input"
        remedy = "Export the model with constants there, or with sizes from an integer input"
        yield Refusal(node, "float sizes", NEVER, what, remedy)
    is_computed = node.op in CONVS and node.inputs[1] not in model.weights
    if is_computed and "kernel_shape" not in node.attributes:
        what, remedy = (
            "it needs kernel_shape when the weights are not constant",
            "Export the model with that attribute",
        )
        yield Refusal(node, "implied kernel", NEWEST, what, remedy)
    if node.op == "MatMul":
        first, second = (len(model.value(name).shape or ()) for name in node.inputs)
        if first == 1 and second > 2:
            what, remedy = (
                "it cannot multiply a vector by a batch of matrices",
                "Reshape the vector to one row first",
            )
            yield Refusal(node, "vector", NEVER, what, remedy)
    if node.op in _COUNTS_INPUTS and not node.inputs[-1]:
        what, remedy = (
            "it mistakes an empty input name for a tensor",
            "Remove that name from the layer's inputs",
        )
        yield Refusal(node, "empty inputs", _COUNTS_INPUTS[node.op], what, remedy)
    elif node.op == "Slice" and node.inputs[1:] and not any(node.inputs[3:4]):
        data, starts = (model.value(name).shape for name in node.inputs[:2])
        if node.inputs[4:] or (data and starts and starts[0] in range(len(data))):
            what, remedy = "it needs the list of axes", "Export the model with the Slice's axes"
            yield Refusal(node, "implied axes", NEVER, what, remedy)


def _of_outputs(model: Model, node: Node) -> Iterator[Refusal]:
    if node.op not in ("LayerNormalization", "MaxPool") or len(node.outputs) == 1:
        if not all(node.outputs):
            what = "it mistakes an empty output name for a tensor, and cannot sort the graph"
            yield Refusal(node, "empty outputs", NEWEST, what, "Give each output a name")
        return
    if not any(_is_read(model, name) for name in node.outputs[1:]):
        what, remedy = "it allows only one output", "Remove the unused outputs"
        yield Refusal(node, "unused outputs", NEVER, what, remedy)
    elif node.op == "LayerNormalization":
        what = "it does not return the mean or the inverse standard deviation"
        yield Refusal(node, "unparsed form", NEVER, what, "Compute them with ReduceMean")
    else:
        remedy = "Export the model without them, and compare the input with the upsampled output"
        yield Refusal(node, "indices", NEVER, "it does not return a MaxPool's indices", remedy)


def _is_read(model: Model, tensor: str) -> bool:
    return bool(tensor) and (bool(model.uses(tensor)) or tensor in model.graph.outputs)


def _of_shapes(model: Model, node: Node) -> Iterator[Refusal]:
    shapes = [model.value(name).shape or () for name in (*node.inputs, *node.outputs)]
    if max(map(len, shapes)) > _MOST_AXES:
        what = f"a tensor has more than {_MOST_AXES} axes"
        yield Refusal(node, "rank", NEVER, what, "Merge adjacent axes with a Reshape")
    if node.op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool") and len(shapes[0]) > 5:
        what = "it supports at most three spatial axes"
        yield Refusal(node, "rank", NEVER, what, "Merge the other axes into the batch axis")
    all_axes = node.op == "Squeeze" and not any(node.inputs[1:]) and not node.attributes
    if all_axes or node.op in ("EyeLike", "ReverseSequence"):
        # TensorRT may know a size that ONNX cannot infer, but never one that an input leaves open.
        free = {size for name in model.graph.inputs for size in model.value(name).shape or ()}
        if any(isinstance(size, str) and size in free for size in shapes[0]):
            until = {"ReverseSequence": (8, 6), "Squeeze": NEWEST}.get(node.op, NEVER)
            remedy = f"Export the model with {'its axes' if all_axes else 'fixed shapes'}"
            yield Refusal(node, "dynamic", until, "it needs the input's shape to be fixed", remedy)
    if node.op in ("Resize", "Upsample") and (most := _INTERPOLATED.get(node.attribute("mode"))):
        outer = zip(shapes[0][:-most], shapes[-1], strict=False)
        if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in outer):
            what = f"it interpolates only along the last {most} axes"
            yield Refusal(node, "rank", NEVER, what, "Transpose the resized axes to the end")
