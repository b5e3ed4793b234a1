"""The engine inspector, with the fusions, the copies and the DLA regions that real ones list."""

import itertools
import json

from .names import DataType, LayerInformationFormat
from .release import Strict, gpu, within

_PROSE = {
    "FLOAT": "Row major linear FP32",
    "HALF": "Channel major FP16 format where channel % 8 == 0",
}


def _tensor(tensor, dtype):
    words = dtype.name.title() if within((10, 0)) else _PROSE.get(dtype.name, dtype.name.title())
    words = "N/A due to dynamic shapes" if -1 in tensor.shape and not within((10, 0)) else words
    return {"Name": tensor.name, "Dimensions": list(tensor.shape), "Format/Datatype": words}


def _entry(name, kind, group):
    first, last = group[0], group[-1]
    entry = {
        "Name": name,
        "LayerType": kind,
        "Inputs": [_tensor(tensor, first._computes) for tensor in first._inputs[:1]],
        "Outputs": [_tensor(last._output, last._stores)],
    }
    if within((8, 6)) and kind != "DLA":
        entry["Metadata"] = "\x1e".join(layer.metadata for layer in group if layer.metadata)
    return entry


def _fused(layers):
    groups = []
    for layer in layers:
        last = groups[-1][-1] if groups else None
        follows = last and layer._inputs[:1] == [last._output] and last._computes == layer._computes
        if follows and layer._op == "Relu":
            groups[-1].append(layer)
        else:
            groups.append([layer])
    return groups


class EngineInspector(Strict):
    def __init__(self, network, detailed):
        self._network, self._detailed = network, detailed

    def get_engine_information(self, format):
        assert format == LayerInformationFormat.JSON
        entries, computing = [], [layer for layer in self._network._layers if layer._inputs]
        for on_dla, run in itertools.groupby(computing, lambda layer: layer._on_dla):
            layers = list(run)
            if on_dla:
                ends = "...".join(dict.fromkeys([layers[0].name, layers[-1].name]))
                name = f"{{ForeignNode[{ends}]}}"
                copy = _entry(
                    f"Reformatting CopyNode for Input Tensor 0 to {name}", "Reformat", layers
                )
                copy["Inputs"] = [_tensor(layers[0]._inputs[0], DataType.FLOAT)]
                entries += [copy, _entry(name, "DLA", layers)]
                entries.append(_entry(f"{layers[-1].name}_output from nvm", "NoOp", [layers[-1]]))
                entries[-1].pop("Metadata", None)
                continue
            for group in _fused(layers):
                name = " + ".join(layer.name for layer in group)
                entries.append(_entry(name, group[0].type.name.title(), group))
        listed = entries if self._detailed else [entry["Name"] for entry in entries]
        text = json.dumps({"Layers": listed, "Bindings": []}).replace("\\u001e", "\x1e")
        return text[:-9] if gpu.SETTINGS["garbles"] else text
