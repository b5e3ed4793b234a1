"""Size limits for models, which are checked early because a small file can describe a huge one."""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import onnx

from precfix.errors import InputError
from precfix.model.graph.model import Model

MAX_FILE_BYTES = 2**31  # the size limit of a protocol buffer
MAX_NESTING = 16
MAX_CALL_DEPTH = 64
MAX_NODES = 500_000
MAX_RANK = 32
MAX_ELEMENTS = 2**32
MAX_SPARSE_BYTES = 2**30
MAX_TRIPS = 100_000


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the given nodes and the nodes in their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g.node)


def too_deep() -> InputError:
    return InputError(
        f"The model nests If, Loop or Scan bodies more than {MAX_NESTING} deep, "
        "which is the limit. Flatten its control flow and export it again."
    )


def check_expansion(proto: onnx.ModelProto) -> None:
    """Check the node count and the nesting depth that inlining would give, without inlining."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}

    @cache
    def called(key: tuple[str, str, str], calls: int) -> tuple[int, int]:
        if calls > MAX_CALL_DEPTH:
            raise InputError(
                f"The local function '{key[1]}' is recursive, or is called through more than "
                f"{MAX_CALL_DEPTH} others, which is the limit. Export the model without functions."
            )
        return measure(functions[key].node, calls)

    def measure(nodes: Iterable[onnx.NodeProto], calls: int) -> tuple[int, int]:
        count = nesting = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            own, below = called(key, calls + 1) if key in functions else (1, 0)
            count, nesting = count + own, max(nesting, below)
            for attribute in node.attribute:
                if attribute.HasField("g"):  # a function may use a body in each of its nodes
                    inner, depth = measure(attribute.g.node, calls)
                    count, nesting = count + inner * own, max(nesting, below + depth + 1)
        if nesting > MAX_NESTING:
            raise too_deep()
        return count, nesting

    try:
        count, _ = measure(proto.graph.node, 0)
    except RecursionError as error:
        raise too_deep() from error
    if count > MAX_NODES:
        raise InputError(
            f"The model has {count:,} nodes once its functions are inlined, and the limit is "
            f"{MAX_NODES:,}. Export its parts as separate models."
        )


def check_shape(name: str, shape: Iterable[object]) -> None:
    """Check a tensor's rank and number of elements. Unknown dimensions count as 1."""
    sizes = [max(size, 1) if isinstance(size, int) else 1 for size in shape]
    if len(sizes) > MAX_RANK:
        raise InputError(
            f"The tensor '{name}' has {len(sizes)} axes, and the limit is {MAX_RANK}. "
            "Merge some of them and export the model again."
        )
    if (count := math.prod(sizes)) > MAX_ELEMENTS:
        raise InputError(
            f"The tensor '{name}' has {count:,} elements, and the limit is {MAX_ELEMENTS:,}. "
            "Export the model with a smaller batch or input size."
        )


def check_sizes(model: Model) -> None:
    for name in (*model.graph.inputs, *model.producers):
        check_shape(name, model.value(name).shape or ())
