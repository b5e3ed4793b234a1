"""Read the precision and the device of each layer from a built engine.

The engine inspector lists fused layers, whose names combine the network's layer names in many
different ways. So each network layer's name gets a numbered tag, which can be found in all of them.
"""

import json
import re
from typing import Any, Dict, List, Set

from .layers import LayerMap, nodes_in, outputs_of
from .network import Setup
from .trt import TensorRT

_TAG = re.compile(r"<#(\d+)>(?!_output)")  # an unnamed tensor is named after its layer
_TYPES = (
    ("bf16", "bfloat|bf16"),
    ("fp16", "fp16|half"),
    ("fp32", "fp32|float"),
    ("int8", r"\bint8"),
)
# If a node also has layers of other types, these do not decide which device it runs on.
_HELPERS = ("SHUFFLE", "IDENTITY", "CAST", "SQUEEZE", "UNSQUEEZE")


def tag_layers(trt: TensorRT, setup: Setup, layers: LayerMap) -> None:
    """Tag each layer's name with its index, and enable the detailed inspector output."""
    setup.config.profiling_verbosity = trt.api.ProfilingVerbosity.DETAILED
    for index, layer in enumerate(layers.layers):
        layer.name = f"{layers.names[index]}<#{index}>"


def untagged(name: str) -> str:
    return re.sub(r"<#\d+>", "", name)


def read_back(trt: TensorRT, setup: Setup, layers: LayerMap, engine: Any) -> Dict[str, Any]:
    """Report the precision and the device of each layer.

    `demoted` lists the nodes whose FP32 precision constraint was ignored, and `untold` lists those
    whose type is unknown. The inspector does not look inside a compiled region, and reports no
    types for dynamic shapes.
    """
    inspector = engine.create_engine_inspector()
    text = inspector.get_engine_information(trt.api.LayerInformationFormat.JSON)
    try:  # the metadata contains control characters
        entries = list(filter(_computes, json.loads(text, strict=False)["Layers"]))
    except (ValueError, KeyError, TypeError, AttributeError):  # the engine itself is still usable
        on_gpu_at_least = _nodes_on_gpu(layers, set(setup.off_dla))
        return {"unread": True, "loadables": None, "on_gpu": on_gpu_at_least}
    pinned, on_gpu, demoted, table = set(setup.pinned), set(setup.off_dla), set(), []
    in_fp32: Set[int] = set()
    untold: Set[int] = set()
    for entry in entries:
        members = _members(entry, layers)
        on_dla = "DLA" in (entry.get("LayerType"), entry.get("ParameterType"))
        tensors = entry.get("Inputs", []) + entry.get("Outputs", [])
        types = _types(tensors)
        if not on_dla and ("ForeignNode[" in entry["Name"] or "N/A" in json.dumps(tensors)):
            untold |= members
        elif types == ["fp32"]:
            in_fp32 |= members
        if on_dla:  # the builder may rewrite a layer that it had refused, such as a MatMul
            on_gpu -= members.intersection(setup.off_dla)
        else:
            on_gpu |= members
        if members <= pinned and types and "fp32" not in types:
            demoted |= members & layers.varying
        table.append(
            {
                "name": untagged(entry["Name"]),
                "device": "dla" if on_dla else "gpu",
                "types": types,
                "nodes": _nodes(layers, members & layers.varying),
            }
        )
    for warning in trt.warnings:
        if "device type to GPU" in warning or "falling back to GPU" in warning:
            on_gpu.update(map(int, _TAG.findall(warning)))
    loadables = sum(row["device"] == "dla" for row in table)
    return {
        "layers": table,
        "loadables": loadables,
        "on_gpu": _nodes_on_gpu(layers, on_gpu if loadables else layers.varying),
        "demoted": _nodes(layers, demoted),
        "fp32": _nodes(layers, in_fp32 & layers.varying),
        "untold": _nodes(layers, untold & layers.varying),
    }


def _computes(entry: Dict[str, Any]) -> bool:
    copies = entry.get("LayerType") == "Reformat" or entry["Name"].startswith("Reformatting Copy")
    return not copies


def _members(entry: Dict[str, Any], layers: LayerMap) -> Set[int]:
    """Return the indices of the network layers that were fused into one engine layer.

    A compiled region is named `{ForeignNode[first...last]}`.
    """
    tags = [int(tag) for tag in _TAG.findall(entry["Name"])]
    members = set(tags)
    if "ForeignNode[" in entry["Name"] and len(tags) == 2:
        members = layers.between(*tags)
    if "ForeignNode[" in entry["Name"] or not tags:
        for node in nodes_in(entry.get("Metadata", "")):
            members.update(layers.of_node.get(node, ()))
    return members


def _types(tensors: List[Dict[str, Any]]) -> List[str]:
    found = set()
    for tensor in tensors:
        text = (tensor.get("Format/Datatype") or tensor.get("Datatype") or "").lower()
        found.update([name for name, words in _TYPES if re.search(words, text)][:1])
    return sorted(found)


def _nodes(layers: LayerMap, indices: Set[int]) -> List[str]:
    return list(dict.fromkeys(node for i in sorted(indices) for node in layers.owners[i]))


def _nodes_on_gpu(layers: LayerMap, on_gpu: Set[int]) -> List[str]:
    """List the nodes that run on the GPU.

    Constants and shapes are computed before inference, so they count for neither device.
    """
    found = []
    for node, indices in layers.of_node.items():
        running = [
            index
            for index in indices
            if index in layers.varying
            and not all(tensor.is_shape_tensor for tensor in outputs_of(layers.layers[index]))
        ]
        main = [index for index in running if layers.layers[index].type.name not in _HELPERS]
        if on_gpu.intersection(main or running):
            found.append(node)
    return found
