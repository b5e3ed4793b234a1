"""Families of ONNX operators, and the opsets in which some of their signatures changed."""

from precfix.model.graph.model import Model, Node

MOVEMENT = frozenset(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Gather
    GatherElements GatherND DepthToSpace SpaceToDepth Trilu Compress ReverseSequence Where
    CenterCropPad""".split()  # noqa: SIM905
)
# These only pass on their input values, so they add no rounding error.
EXACT = MOVEMENT | {"Relu", "Neg", "Abs", "Max", "Min", "MaxPool", "If", "Loop", "Scan"}
CONVS = frozenset({"Conv", "ConvTranspose"})
MATRIX_PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum"})
COMPUTE_BOUND = CONVS | MATRIX_PRODUCTS | {"Attention"}
NORMS = frozenset(
    {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
)
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
RECURRENT = frozenset({"RNN", "GRU", "LSTM"})
# The operators whose FP32 kernels may round their operands to TF32.
WITH_TF32 = COMPUTE_BOUND | RECURRENT
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)

FIRST_WITH_EXPAND, FIRST_WITH_CLIP_INPUTS, FIRST_WITH_PAD_INPUT = 8, 11, 11
FIRST_WITH_AXES_INPUT = 13  # of ReduceSum and Unsqueeze
FIRST_WITH_REDUCE_AXES_INPUT = 18  # of the other reductions
FIRST_WITH_ONE_SOFTMAX_AXIS = 13  # earlier opsets flatten all axes from `axis` on


def power_of(model: Model, node: Node) -> float | None:
    """Return p, if the node raises each element of its first operand to the fixed power p."""
    if node.kind == "Pow":
        return model.scalar(node.inputs[1])
    if node.kind == "Mul" and node.inputs[0] == node.inputs[1]:
        return 2.0
    return {"Sqrt": 0.5, "Reciprocal": -1.0}.get(node.kind)
